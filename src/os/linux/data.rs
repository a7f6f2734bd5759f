//! Private pages for the engine's own data.

use std::ops::Range;
use std::sync::atomic::AtomicU8;

use super::page_size;
use super::pages::{PRIVATE, Pages, READ_WRITE};
use crate::error::Error;
use crate::os::DataMapping;

/// Anonymous memory, which reads as zeros wherever it has no page.
pub struct Data(Pages);

impl DataMapping for Data {
    fn zeroed(len: usize) -> Result<Data, Error> {
        Pages::map(0, len as u64, READ_WRITE, PRIVATE, -1).map(Data)
    }

    #[inline]
    fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: the pages are readable and writable until `self` is dropped.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len as usize) }
    }

    unsafe fn release(&self, zeros: Range<usize>) {
        let page = page_size() as usize;
        let whole_pages = zeros.start.next_multiple_of(page)..zeros.end / page * page;
        if whole_pages.is_empty() {
            return;
        }
        let bytes = &self.bytes()[whole_pages];
        // SAFETY: the pages are ours, and read as zeros both before and after. A refusal, as for
        // locked memory, only leaves them resident.
        unsafe {
            libc::madvise(bytes.as_ptr().cast_mut().cast(), bytes.len(), libc::MADV_DONTNEED)
        };
    }
}
