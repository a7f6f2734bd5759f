//! Data caches in compiled code. Each site is specialised for what the interpreter saw there.

use std::mem::offset_of;

use picache::Engine;

use super::{Cache, DataCaches, Entry, Way};
use crate::bytecode::Access;
use crate::dispatch::{Dispatch, MOST_CASES, resolve};
use crate::heap::value::{SHAPE, Value, word};
use crate::jit::masm::{
    ARGUMENT, DATA, Installed, Label, Masm, Mem, NOT_OBJECT, RECEIVER, RESULT, SPARE, TEMP, VM,
};
use crate::vm::Vm;

pub struct CompiledCode {
    /// Only for its executable memory.
    pub engine: Engine,
    /// The handlers and the routine for misses, once the JIT has started.
    shared: Option<Installed>,
    /// Takes a site's cache in `DATA`, fills it, and goes on to the target.
    miss: usize,
}

impl CompiledCode {
    pub fn new(wants_code: bool) -> Result<CompiledCode, String> {
        // SAFETY: the VM has one thread.
        let builder = unsafe { Engine::builder().single_threaded() };
        let engine = if wants_code { builder.build() } else { builder.build_for_lookups() };
        Ok(CompiledCode { engine: engine.map_err(|it| it.to_string())?, shared: None, miss: 0 })
    }
}

unsafe extern "C" fn miss(vm: &mut Vm<DataCaches>, receiver: Value, cache: &Cache) -> *const Entry {
    // SAFETY: compiled code passes a live receiver.
    let shape = unsafe { receiver.shape() };
    vm.dispatch.add(cache, shape, resolve(&mut vm.heap.shapes, vm.program, cache.selector, shape));
    cache.probe(shape)
}

/// Carries out a way that is no call, with an offset in `TEMP`, and a new shape in `DATA`.
fn access_field(masm: &mut Masm, way: Way) {
    let mut slots = RECEIVER;
    if matches!(way, Way::LoadOverflow | Way::StoreOverflow | Way::AddOverflow) {
        masm.load(RESULT, Mem(RECEIVER, word(0)));
        slots = RESULT;
    }
    match way {
        Way::Load | Way::LoadOverflow => masm.load_indexed(RESULT, slots, TEMP),
        _ => masm.store_indexed(slots, TEMP, ARGUMENT),
    }
    if matches!(way, Way::Add | Way::AddOverflow) {
        masm.store32(Mem(RECEIVER, SHAPE), DATA);
    }
}

/// An entry of the front, or with `None` the table's, and how it is to be carried out.
type Attempt = (Option<usize>, Way);

/// Carries out the entry, if it is for the shape in `TEMP` and for that way.
fn attempt(masm: &mut Masm, cache: &Cache, (front, way): Attempt, otherwise: Label) {
    let entry = if let Some(index) = front {
        masm.address(&cache.front[index], SPARE)
    } else {
        let Mem(base, start) = masm.address(cache, SPARE);
        let in_cache = |offset: usize| Mem(base, start + offset as i32);
        masm.load32(RESULT, in_cache(offset_of!(Cache, mask)));
        masm.load(SPARE, in_cache(offset_of!(Cache, table)));
        masm.and(RESULT, TEMP);
        masm.shift_left(RESULT, size_of::<Entry>().ilog2());
        masm.add(SPARE, RESULT);
        Mem(SPARE, 0)
    };
    let field = |offset: usize| Mem(entry.0, entry.1 + offset as i32);
    let key =
        if way == Way::Call { offset_of!(Entry, shape) } else { offset_of!(Entry, inline_shape) };
    masm.jump_unless_equal32(TEMP, field(key), otherwise);
    let data = offset_of!(Entry, data);
    match way {
        Way::Constant => masm.load(RESULT, field(data)),
        Way::Call => {
            masm.load(DATA, field(data));
            masm.call_through(field(offset_of!(Entry, code)));
            masm.note_return();
        }
        _ => {
            masm.load32(TEMP, field(data));
            if matches!(way, Way::Add | Way::AddOverflow) {
                masm.load32(DATA, field(data + 4));
            }
            access_field(masm, way);
        }
    }
}

impl DataCaches {
    pub(super) fn install_handlers(&mut self) -> Result<(), String> {
        use Way::{Add, AddOverflow, Constant, Load, LoadOverflow, Store, StoreOverflow};
        let mut masm = Masm::new(0, self.code_builder());
        let ways = [Load, LoadOverflow, Store, StoreOverflow, Add, AddOverflow, Constant];
        let handlers = ways.map(|way| {
            let handler = masm.entry();
            if way == Constant {
                masm.copy(RESULT, DATA);
            } else {
                masm.split(TEMP, DATA);
                access_field(&mut masm, way);
            }
            masm.ret();
            handler
        });

        let on_miss = masm.entry();
        masm.push_frame();
        masm.push_pair(RECEIVER, ARGUMENT);
        masm.copy(ARGUMENT, RECEIVER);
        masm.copy(RECEIVER, VM);
        masm.call_rust(miss as *const ());
        masm.pop_pair(RECEIVER, ARGUMENT);
        masm.pop_frame();
        masm.load(DATA, Mem(RESULT, offset_of!(Entry, data) as i32));
        masm.jump_through(Mem(RESULT, offset_of!(Entry, code) as i32));

        let code = masm.install().map_err(|cause| cause.to_string())?;
        self.handlers = handlers.map(|handler| code.address(handler));
        self.code.miss = code.address(on_miss);
        self.code.shared = Some(code);
        Ok(())
    }

    /// What a site tries in line, and what it then tries out of line.
    fn plan(&self, cache: &Cache) -> (Vec<Attempt>, Vec<Attempt>) {
        let seen = Vec::from_iter(cache.cases().into_iter().map(|it| self.way(it.1).0));
        let is_uniform = seen.iter().all(|way| *way == seen[0]);
        let usual = match (cache.selector.access, seen.first()) {
            (Access::Get, None) => Way::Load,
            (Access::Set, None) => Way::Add,
            (Access::Get | Access::Set, Some(first)) => *first,
            (_, Some(first)) if is_uniform => *first,
            _ => Way::Call,
        };
        // With a compare for each case, each indirect call keeps to one target. Fields that are all
        // alike do better in the table, where no branch depends on the shape.
        let inline = match seen.len() {
            0 | 1 => vec![(Some(0), usual)],
            2..=MOST_CASES if usual == Way::Call || !is_uniform => {
                (0..).map(Some).zip(seen).collect()
            }
            _ => vec![(None, usual)],
        };
        let mut cold = vec![(None, usual), (None, Way::Call)];
        cold.dedup();
        cold.retain(|it| !inline.contains(it));
        (inline, cold)
    }

    pub(super) fn emit(&mut self, masm: &mut Masm, cache: &'static Cache) {
        let (inline, cold) = self.plan(cache);
        // A call suits any entry, so it needs no mark.
        for &(front, way) in inline.iter().chain(&cold).filter(|it| it.1 != Way::Call) {
            front.map_or(&cache.table_way, |index| &cache.front_ways[index]).set(way);
        }
        self.refill(cache, |shape, &target| Some((shape, target)));

        let (done, on_miss) = (masm.label(), self.code.miss);
        let missed = masm.cold(move |masm| {
            masm.constant(DATA, &raw const *cache as u64);
            masm.call(on_miss);
            masm.note_return();
            masm.jump(done);
        });
        let otherwise = cold.into_iter().rfold(missed, |otherwise, tried| {
            masm.cold(move |masm| {
                attempt(masm, cache, tried, otherwise);
                masm.jump(done);
            })
        });
        masm.jump_if_any(true, RECEIVER, NOT_OBJECT, missed);
        masm.load32(TEMP, Mem(RECEIVER, SHAPE));
        let (&last, earlier) = inline.split_last().expect("an attempt in line");
        for &tried in earlier {
            let next = masm.label();
            attempt(masm, cache, tried, next);
            masm.jump(done);
            masm.bind(next);
        }
        attempt(masm, cache, last, otherwise);
        masm.bind(done);
    }
}
