//! Dispatch by inline data caches, the peer that picache is measured against. No code is patched.
//!
//! A site keeps its first few cases in order, for compiled code to compare one by one. It also has
//! them all in a table of its own, which the low bits of a shape index. That grows until none collide,
//! so a hit takes one compare and no search.

#[cfg(jit)]
mod emit;

use std::cell::{Cell, RefCell};

#[cfg(jit)]
use super::SiteUse;
use super::{Dispatch, MOST_CASES, Routines, Target};
use crate::bytecode::{Access, Selector};
use crate::heap::Moves;
use crate::heap::shapes::{ShapeId, Slot};
#[cfg(jit)]
use crate::jit::masm::Masm;
use crate::syntax::Name;

/// In a table this long, a case evicts the one that it collides with.
const MOST_ENTRIES: usize = 1024;
const NO_SHAPE: ShapeId = ShapeId::MAX;

/// How machine code carries out a target. Each can be done in line, or by a call to a shared handler.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Load,
    LoadOverflow,
    Store,
    StoreOverflow,
    Add,
    AddOverflow,
    Constant,
    Call,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Entry {
    shape: ShapeId,
    /// The same if the site's compiled code does this target in line, and otherwise `NO_SHAPE`.
    inline_shape: ShapeId,
    /// To be called with `data`: a closure, a constant, or an offset with a new shape above it.
    code: usize,
    data: u64,
    target: Target,
}

const EMPTY: Entry =
    Entry { shape: NO_SHAPE, inline_shape: NO_SHAPE, code: 0, data: 0, target: Target::Slow };

pub struct Cache {
    front: [Cell<Entry>; MOST_CASES],
    /// The start of `entries`, and one less than their number.
    table: Cell<*const Entry>,
    mask: Cell<u32>,
    entries: RefCell<Vec<Entry>>,
    /// What compiled code does in line for each entry of `front`, and for those of the table.
    front_ways: [Cell<Way>; MOST_CASES],
    table_way: Cell<Way>,
    selector: Selector,
}

impl Cache {
    /// Those in front come first.
    fn cases(&self) -> Vec<(ShapeId, Target)> {
        let (front, entries) = (self.front.each_ref().map(Cell::get), self.entries.borrow());
        let others = entries.iter().filter(|it| front.iter().all(|own| own.shape != it.shape));
        let all = front.iter().chain(others).filter(|it| it.shape != NO_SHAPE);
        all.map(|it| (it.shape, it.target)).collect()
    }

    #[inline(always)]
    fn probe(&self, shape: ShapeId) -> *const Entry {
        self.table.get().wrapping_add((shape & self.mask.get()) as usize)
    }
}

/// A function that gives the case which replaces a cached one, or `None` to remove that case.
///
/// It takes the target by reference to avoid a fault in the compiler, which Rust 1.95 has:
/// <https://github.com/rust-lang/rust/issues/155241>. In an optimised build, a closure that takes a
/// large argument by value can overwrite the caller's copy of it. `update` would then compare the new
/// target with itself, and keep a stale case.
trait Change: Fn(ShapeId, &Target) -> Option<(ShapeId, Target)> {}

impl<F: Fn(ShapeId, &Target) -> Option<(ShapeId, Target)>> Change for F {}

pub struct DataCaches {
    caches: Vec<&'static Cache>,
    routines: Routines,
    /// By `Way`, but for calls.
    handlers: [usize; Way::Call as usize],
    #[cfg(jit)]
    code: emit::CompiledCode,
}

impl DataCaches {
    /// With its code and data.
    fn way(&self, target: Target) -> (Way, usize, u64) {
        let handle = |way, data| (way, self.handlers[way as usize], data);
        let field = |slot, inline, overflow, shape: ShapeId| match slot {
            Slot::Inline(offset) => handle(inline, u64::from(shape) << 32 | offset as u64),
            Slot::Overflow(offset) => handle(overflow, u64::from(shape) << 32 | offset as u64),
        };
        match target {
            Target::Load(slot) => field(slot, Way::Load, Way::LoadOverflow, 0),
            Target::Store(slot) => field(slot, Way::Store, Way::StoreOverflow, 0),
            Target::Add(slot, shape) => field(slot, Way::Add, Way::AddOverflow, shape),
            Target::Constant(value) => handle(Way::Constant, value.0),
            Target::Interpret(closure) => (Way::Call, self.routines.interpret, closure.0),
            Target::Construct(closure) => (Way::Call, self.routines.construct, closure.0),
            Target::Compiled(entry, closure) => (Way::Call, entry, closure.0),
            Target::Slow => (Way::Call, self.routines.slow, 0),
        }
    }

    fn entry(&self, shape: ShapeId, target: Target, inline_way: Way) -> Entry {
        let (mut way, code, mut data) = self.way(target);
        // Code that adds a field can also overwrite one, if the new shape is the old one.
        if (way, inline_way) == (Way::Store, Way::Add) {
            (way, data) = (Way::Add, data | u64::from(shape) << 32);
        }
        let inline_shape = if way == inline_way { shape } else { NO_SHAPE };
        Entry { shape, inline_shape, code, data, target }
    }

    fn add(&self, cache: &Cache, shape: ShapeId, target: Target) {
        let has_room = |it: &Cell<Entry>| [NO_SHAPE, shape].contains(&it.get().shape);
        if let Some(index) = cache.front.iter().position(has_room) {
            cache.front[index].set(self.entry(shape, target, cache.front_ways[index].get()));
        }
        let entries = &mut *cache.entries.borrow_mut();
        let index = |shape, entries: &[Entry]| shape as usize & (entries.len() - 1);
        while ![NO_SHAPE, shape].contains(&entries[index(shape, entries)].shape)
            && entries.len() < MOST_ENTRIES
        {
            let old = std::mem::replace(entries, vec![EMPTY; 2 * entries.len()]);
            for entry in old.into_iter().filter(|it| it.shape != NO_SHAPE) {
                let index = index(entry.shape, entries);
                entries[index] = entry;
            }
        }
        let index = index(shape, entries);
        entries[index] = self.entry(shape, target, cache.table_way.get());
        cache.table.set(entries.as_ptr());
        cache.mask.set(entries.len() as u32 - 1);
    }

    /// Fills a cache again with what `change` makes of each of its cases.
    fn refill(&self, cache: &Cache, change: impl Change) {
        let cases = cache.cases();
        cache.front.iter().for_each(|it| it.set(EMPTY));
        cache.entries.borrow_mut().fill(EMPTY);
        for (shape, target) in &cases {
            if let Some((shape, target)) = change(*shape, target) {
                self.add(cache, shape, target);
            }
        }
    }

    /// As `refill`, for each cache that this would change.
    fn update(&self, change: impl Change) {
        let is_stale = |it: &Entry| {
            it.shape != NO_SHAPE && change(it.shape, &it.target) != Some((it.shape, it.target))
        };
        for cache in &self.caches {
            let mut front = cache.front.iter().map(Cell::get).take_while(|it| it.shape != NO_SHAPE);
            if front.any(|it| is_stale(&it)) || cache.entries.borrow().iter().any(is_stale) {
                self.refill(cache, &change);
            }
        }
    }
}

impl Dispatch for DataCaches {
    type Site = &'static Cache;

    fn new(_wants_code: bool) -> Result<DataCaches, String> {
        Ok(DataCaches {
            caches: Vec::new(),
            routines: Routines::ABSENT,
            handlers: Default::default(),
            #[cfg(jit)]
            code: emit::CompiledCode::new(_wants_code)?,
        })
    }

    fn can_run_code(&self) -> Result<(), String> {
        #[cfg(jit)]
        self.code.engine.patching().map_err(|cause| cause.to_string())?;
        Ok(())
    }

    fn site(&mut self, selector: Selector) -> &'static Cache {
        let entries = vec![EMPTY];
        let cache = Box::leak(Box::new(Cache {
            front: [EMPTY; MOST_CASES].map(Cell::new),
            table: Cell::new(entries.as_ptr()),
            mask: Cell::new(0),
            entries: RefCell::new(entries),
            front_ways: [Way::Call; MOST_CASES].map(Cell::new),
            table_way: Cell::new(Way::Call),
            selector,
        }));
        self.caches.push(cache);
        cache
    }

    #[inline(always)]
    fn peek(&self, cache: &&'static Cache, _: Access, shape: ShapeId) -> Option<Target> {
        // SAFETY: a probe stays within the table, and nothing is writing an entry.
        let entry = unsafe {
            let first = &*cache.front[0].as_ptr();
            if first.shape == shape { first } else { &*cache.probe(shape) }
        };
        (entry.shape == shape).then_some(entry.target)
    }

    fn learn(&self, cache: &Self::Site, shape: ShapeId, resolve: impl FnOnce(Selector) -> Target) {
        self.add(cache, shape, resolve(cache.selector));
    }

    unsafe fn relocate(&mut self, moves: &Moves) {
        // SAFETY: what the caches hold has been kept up to date until this collection.
        let value = |old| unsafe { moves.value(old) };
        self.update(|shape, &target| {
            let target = match target {
                Target::Add(slot, next) => Target::Add(slot, moves.shape(next)?),
                Target::Interpret(closure) => Target::Interpret(value(closure)?),
                Target::Construct(closure) => Target::Construct(value(closure)?),
                Target::Compiled(entry, closure) => Target::Compiled(entry, value(closure)?),
                Target::Load(_) | Target::Store(_) | Target::Constant(_) | Target::Slow => target,
            };
            Some((moves.shape(shape)?, target))
        });
    }

    /// A data cache assumes nothing of globals.
    fn global_changed(&mut self, _: Name) {}

    fn sites_by_state(&self) -> Vec<(String, u64)> {
        let mut states = ["unlinked", "monomorphic", "polymorphic"].map(|it| (it.to_owned(), 0));
        self.caches.iter().for_each(|cache| states[cache.cases().len().min(2)].1 += 1);
        states.into()
    }

    #[cfg(jit)]
    fn start_jit(&mut self, routines: Routines) -> Result<(), String> {
        self.routines = routines;
        self.install_handlers()
    }

    #[cfg(jit)]
    fn replace(&mut self, cache: &Self::Site, old: Target, new: Target) {
        self.refill(cache, |shape, &target| {
            Some((shape, if target == old { new } else { target }))
        });
    }

    #[cfg(jit)]
    fn emit_site(&mut self, masm: &mut Masm, site: SiteUse<&'static Cache>) {
        self.emit(masm, site.site);
    }

    #[cfg(jit)]
    fn code_builder(&self) -> picache::CodeBuilder<'static> {
        self.code.engine.code_builder().packed(true)
    }
}
