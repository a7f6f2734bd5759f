//! Finalizing: putting new definitions in code memory, and sending calls to them.
//!
//! 1. Each function gets a block, so that all addresses are known.
//! 2. Each has its fixups filled in, and is written. Its sends, and its calls of functions that can
//!    change, are attached to their sites.
//! 3. Each data object has its fixups filled in.
//! 4. The code is published.
//! 5. The module takes it all, and switches each function to its new definition.
//!
//! Nothing that runs is changed before step 5, so a failure only has to drop what was made.

use std::collections::BTreeMap;

use cranelift_module::{DataId, FuncId, ModuleError, ModuleResult};
use picache::{Attachment, Code, Sequence, Watchpoint};
use rustc_hash::FxHashMap;

use crate::compile::{Start, UnlinkedFunction};
use crate::data::UnlinkedData;
use crate::definition::Definition;
use crate::error::Error;
use crate::fixup::{self, FAR_ENTRY_BYTES, Fixup, Form, Target};
use crate::functions::Route;
use crate::isa::{self, TRAP_BYTE};
use crate::module::JITModule;
use crate::padding::{self, GATE};
use crate::perf_map;
use crate::pointer::{END_BYTES, Pointer};

/// The alignment that every block of code memory has.
const BLOCK_ALIGNMENT: usize = 16;

/// All that has been defined since the module was last finalized.
#[derive(Default)]
pub struct Pending {
    pub functions: BTreeMap<FuncId, UnlinkedFunction>,
    pub data: BTreeMap<DataId, UnlinkedData>,
}

/// A function's block, which holds its code, then its far entries, and then any foot.
struct Block {
    code: Code,
    /// The offset of the function in the block. The offsets below count from the function.
    start: usize,
    /// The length of all that the block holds.
    len: usize,
    /// The offset of the far entry for each target and addend that may need one.
    far_entries: FxHashMap<(Target, i64), usize>,
    /// The offset of the foot, if the function's pointer is to be this block's gate.
    foot: Option<usize>,
    calls: Vec<Attachment>,
    gate: Option<Watchpoint>,
    /// The module's functions that it refers to.
    uses: Vec<FuncId>,
}

impl Block {
    fn address(&self) -> usize {
        self.code.start().addr() + self.start
    }
}

/// One run of steps 1 to 4.
struct Linker<'a> {
    module: &'a mut JITModule,
    /// How calls are to reach each function that is being defined.
    routes: FxHashMap<FuncId, Route>,
    /// The pointer of each function that is being defined, and the address of each such data object.
    addresses: FxHashMap<Target, usize>,
}

impl JITModule {
    /// Makes all that has been defined since the last time ready to use, on any thread. Once it returns,
    /// every call of a redefined function that starts later runs the new definition.
    ///
    /// It fails if something that they refer to is defined nowhere, or if code memory is full. Then none
    /// of them is kept, and each function is as it was before.
    pub fn finalize_definitions(&mut self) -> ModuleResult<()> {
        let mut pending = std::mem::take(&mut self.pending);
        let mut linker = Linker::new(self, &pending)?;
        let mut blocks = Vec::with_capacity(pending.functions.len());
        for (&id, function) in &pending.functions {
            blocks.push(linker.allocate(id, function)?);
        }
        for ((&id, function), block) in pending.functions.iter().zip(&mut blocks) {
            linker.link_function(id, function, block)?;
        }
        let mut used_by_data = Vec::new();
        for data in pending.data.values_mut() {
            linker.link_data(data, &mut used_by_data)?;
        }
        // One barrier covers every block.
        if let Some(block) = blocks.first() {
            block.code.publish().map_err(Error::from)?;
        }

        // Step 5.
        let loaded = &mut self.loaded;
        for id in used_by_data {
            loaded.functions.hold(id);
        }
        loaded.data.extend(pending.data.into_iter().map(|(id, data)| (id, data.object)));
        let mut changes = Vec::with_capacity(blocks.len());
        for ((id, function), block) in pending.functions.into_iter().zip(blocks) {
            changes.push((id, Some(block.address())));
            self.may_redefine.remove(&id);
            self.add_definition(id, function, block);
        }
        Ok(self.loaded.switch(&changes)?)
    }

    /// Keeps a function's linked `block`, and gives the function its pointer if it has none.
    fn add_definition(&mut self, id: FuncId, function: UnlinkedFunction, block: Block) {
        let start = block.address();
        let Block { mut code, calls, mut uses, .. } = block;
        let functions = &mut self.loaded.functions;
        if let (Some(gate), Some(foot)) = (block.gate, block.foot) {
            functions
                .set_pointer(id, Pointer::gated(&mut code, block.start, block.start + foot, gate));
        } else if functions.pointer(id).is_none() {
            functions.set_pointer(id, Pointer::Fixed(start));
        }
        uses.push(id);
        uses.sort_unstable();
        uses.dedup();
        for &used in &uses {
            functions.hold(used);
        }
        let UnlinkedFunction { bytes, tables, .. } = function;
        let definition =
            Definition { function: id, start, len: bytes.len(), tables, uses, calls, code };
        if self.has_perf_map {
            perf_map::add(&definition, &self.function_name(id));
        }
        self.loaded.definitions.insert(start, definition);
    }
}

impl Linker<'_> {
    fn new<'a>(module: &'a mut JITModule, pending: &Pending) -> ModuleResult<Linker<'a>> {
        let mut routes = FxHashMap::default();
        let mut addresses = FxHashMap::default();
        for (&id, function) in &pending.functions {
            let route = match function.start {
                Start::Gate if module.loaded.functions.pointer(id).is_none() => Route::Either,
                Start::Fixed if module.loaded.functions.pointer(id).is_none() => Route::Pointer,
                _ => {
                    // Since this was defined, a lazy compiler may have defined the function too, or a
                    // reclaim may have ended its pointer.
                    module.check_can_change(id)?;
                    let functions = &mut module.loaded.functions;
                    functions.ensure_pointer(id).map_err(Error::from)?;
                    functions.prepare_to_switch(id).map_err(Error::from)?;
                    let pointer = functions.pointer(id).expect("the pointer made above");
                    addresses.insert(Target::Function(id), pointer.address());
                    Route::Site
                }
            };
            routes.insert(id, route);
        }
        for (&id, data) in &pending.data {
            if module.loaded.data.contains_key(&id) {
                return Err(ModuleError::DuplicateDefinition(module.data_name(id)));
            }
            addresses.insert(Target::Data(id), data.object.address());
        }
        Ok(Linker { module, routes, addresses })
    }

    /// Step 1.
    fn allocate(&mut self, id: FuncId, function: &UnlinkedFunction) -> Result<Block, Error> {
        // Even the shortest function has a body between its head and its foot.
        let mut len = function.bytes.len().next_multiple_of(END_BYTES).max(2 * END_BYTES);
        let mut far_entries = FxHashMap::default();
        for fixup in &function.fixups {
            if fixup.form.may_need_far_entry() && !self.may_attach(fixup) {
                far_entries.entry((fixup.target, fixup.addend)).or_insert_with(|| {
                    len += FAR_ENTRY_BYTES;
                    len - FAR_ENTRY_BYTES
                });
            }
        }
        let route = self.routes[&id];
        let mut foot = None;
        if route == Route::Either {
            foot = Some(len);
            len += END_BYTES;
        }

        let slack = function.alignment.saturating_sub(BLOCK_ALIGNMENT);
        let engine = self.module.loaded.engine();
        // Only a send puts a guard in front of its callee, and so gains by the room for a long one.
        let code = match self.module.has_sends() {
            true => engine.allocate(slack + len)?,
            false => engine.allocate_packed(slack + len)?,
        };
        let address = code.start().addr().next_multiple_of(function.alignment);
        if route != Route::Site {
            self.addresses.insert(Target::Function(id), address);
        }
        let start = address - code.start().addr();
        Ok(Block {
            code,
            start,
            len,
            far_entries,
            foot,
            calls: Vec::new(),
            gate: None,
            uses: Vec::new(),
        })
    }

    /// Step 2.
    fn link_function(
        &mut self,
        id: FuncId,
        function: &UnlinkedFunction,
        block: &mut Block,
    ) -> Result<(), Error> {
        let mut bytes = function.bytes.clone();
        bytes.resize(block.len, TRAP_BYTE);
        let mut to_attach = Vec::new();
        for fixup in &function.fixups {
            if !self.may_attach(fixup) {
                self.fill_in(id, fixup, &mut bytes, block)?;
            } else if !self.aim_at_pointer(fixup, &mut bytes, block.address())? {
                to_attach.push(fixup);
            }
            block.uses.extend(self.function_of_module(fixup.target));
        }
        let functions = &mut self.module.loaded.functions;
        if let Some(foot) = block.foot {
            let forwarder = Sequence::tail_call_for(functions.family(), foot);
            for (offset, sequence) in [(GATE, Sequence::gate(GATE)), (foot, forwarder)] {
                bytes[offset..][..sequence.bytes().len()].copy_from_slice(sequence.bytes());
            }
        }
        block.code.write(block.start, &bytes)?;

        if let Some(foot) = block.foot {
            block.gate = Some(functions.watch.attach(
                &block.code,
                block.start + GATE,
                block.start + foot,
            )?);
        }
        for fixup in to_attach {
            let site = match fixup.target {
                Target::Send(number) => &function.sends[&number],
                Target::Function(callee) => functions.site(callee),
                _ => unreachable!("only sends and calls of functions are attached"),
            };
            block.calls.push(site.attach(&block.code, block.start + fixup.offset)?);
        }
        Ok(())
    }

    /// Step 3. The module's functions that `data` has the address of are added to `uses`.
    fn link_data(&self, data: &mut UnlinkedData, uses: &mut Vec<FuncId>) -> Result<(), Error> {
        let start = data.object.address();
        for fixup in std::mem::take(&mut data.fixups) {
            let address = self.address_of(fixup.target)?.wrapping_add_signed(fixup.addend as isize);
            fixup.apply(data.bytes(), start, address, None);
            uses.extend(self.function_of_module(fixup.target));
        }
        Ok(())
    }

    /// Fills in a fixup of the function `id` whose target never moves. `bytes` will go in `block`.
    fn fill_in(
        &self,
        id: FuncId,
        fixup: &Fixup,
        bytes: &mut [u8],
        block: &Block,
    ) -> Result<(), Error> {
        let address = match fixup.target {
            Target::Own(offset) => block.address() + offset as usize,
            target => self.address_of(target)?,
        };
        let address = address.wrapping_add_signed(fixup.addend as isize);
        let far_entry = block.far_entries.get(&(fixup.target, fixup.addend)).copied();
        if fixup.apply(bytes, block.address(), address, far_entry) {
            return Ok(());
        }
        let why = format!("its relocation at offset {} cannot reach {address:#x}", fixup.offset);
        Err(Error::unsupported(self.module.function_name(id), why))
    }

    /// Points a branch that [may be attached](Self::may_attach) at its callee's pointer, if that is the
    /// quicker way. It is so for one that could not be patched in place, and would need a thunk, while
    /// the callee's code is at its pointer. `bytes` will be at `start`. Returns whether it did.
    fn aim_at_pointer(&self, fixup: &Fixup, bytes: &mut [u8], start: usize) -> Result<bool, Error> {
        let Target::Function(callee) = fixup.target else { return Ok(false) };
        let is_patched_in_place = fixup.form == Form::Call
            && (self.module.loaded.engine().is_single_threaded()
                || padding::is_aligned(fixup.offset));
        if is_patched_in_place || self.route(callee) != Some(Route::Either) {
            return Ok(false);
        }
        let distance = fixup::distance(start + fixup.offset, self.address_of(fixup.target)?);
        Ok(isa::aim_branch(bytes, fixup.offset, distance))
    }

    /// Whether the fixup is of a send, or of a branch to a function that can change.
    fn may_attach(&self, fixup: &Fixup) -> bool {
        match fixup.target {
            Target::Send(_) => true,
            Target::Function(callee) if fixup.form.is_branch() && fixup.addend == 0 => {
                matches!(self.route(callee), Some(Route::Site | Route::Either))
            }
            _ => false,
        }
    }

    /// How calls are to reach a function. `None` if the module has no definition of it.
    fn route(&self, id: FuncId) -> Option<Route> {
        if let Some(&route) = self.routes.get(&id) {
            return Some(route);
        }
        Some(self.module.loaded.callable_pointer(id)?.route())
    }

    /// The function that `target` is, if it is one that the module defines.
    fn function_of_module(&self, target: Target) -> Option<FuncId> {
        let Target::Function(id) = target else { return None };
        self.route(id).and(Some(id))
    }

    fn address_of(&self, target: Target) -> Result<usize, Error> {
        match self.addresses.get(&target) {
            Some(&address) => Ok(address),
            None => self.module.address_of(target),
        }
    }
}
