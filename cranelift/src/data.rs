//! Data objects, which are on the heap.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;

use cranelift_codegen::binemit::Reloc;
use cranelift_module::{DataDescription, Init, ModuleError, ModuleResult};

use crate::error::Error;
use crate::fixup::Fixup;

/// The least alignment of a data object, which suits any type that Cranelift loads.
const ALIGNMENT: u64 = 16;

/// The bytes of a data object. Generated code has their address, so Rust makes no reference to them
/// once they are finalized.
pub struct DataObject {
    start: NonNull<u8>,
    /// Its size is one byte for an empty object.
    layout: Layout,
    pub len: usize,
}

// SAFETY: it owns its bytes, as a `Box<[u8]>` would.
unsafe impl Send for DataObject {}

/// A data object that has been defined, and still lacks the addresses in it.
pub struct UnlinkedData {
    pub object: DataObject,
    pub fixups: Vec<Fixup>,
}

impl UnlinkedData {
    pub fn new(name: &str, description: &DataDescription) -> ModuleResult<UnlinkedData> {
        let (len, contents) = match &description.init {
            Init::Uninitialized => {
                return Err(Error::unsupported(name, "it has no contents").into());
            }
            Init::Zeros { size } => (*size, &[][..]),
            Init::Bytes { contents } => (contents.len(), &contents[..]),
        };
        let alignment = description.align.unwrap_or(1).max(ALIGNMENT);
        let object =
            DataObject::zeroed(len, alignment).map_err(|err| ModuleError::Allocation { err })?;
        let mut data = UnlinkedData { object, fixups: Vec::new() };
        data.bytes()[..contents.len()].copy_from_slice(contents);
        for reloc in description.all_relocs(Reloc::Abs8) {
            let fixup = Fixup::new(&reloc, data.bytes(), None);
            data.fixups.push(fixup.map_err(|why| Error::unsupported(name, why))?);
        }
        Ok(data)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and no code that can run has their address yet.
        unsafe { std::slice::from_raw_parts_mut(self.object.start.as_ptr(), self.object.len) }
    }
}

impl DataObject {
    fn zeroed(len: usize, alignment: u64) -> io::Result<DataObject> {
        let layout =
            Layout::from_size_align(len.max(1), alignment as usize).map_err(io::Error::other)?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        Ok(DataObject { start: start.ok_or(io::ErrorKind::OutOfMemory)?, layout, len })
    }

    pub fn address(&self) -> usize {
        self.start.as_ptr() as usize
    }
}

impl Drop for DataObject {
    fn drop(&mut self) {
        // SAFETY: the bytes were allocated with this layout, and are freed only here.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}
