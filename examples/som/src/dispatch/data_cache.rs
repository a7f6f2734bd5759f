//! The peer that picache is measured against: inline caches kept in data, with no patching.
//!
//! A send compares the receiver's key with the site's first entry and calls through that entry.
//! On a mismatch it goes through the site's other entries and then a global cache, all in generated
//! code. Rust is called only when none of them knows the key.

use std::cell::{Cell, RefCell};
use std::mem::offset_of;

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{self, Block, InstBuilder};
use rustc_hash::FxHashMap;

use super::{CASE_LIMIT, Dispatch, Polymorphism};
use crate::jit::Assembler;
use crate::memory::{Statics, address_of};
use crate::tree::Message;
use crate::value::{Key, Value};
use crate::vm::vm;

const GLOBAL_ENTRIES: usize = 1 << 12;

#[derive(Default)]
#[repr(C)]
struct Entry {
    /// Zero while the entry is empty.
    key: Cell<u32>,
    /// The selector's number, in the global cache and in the entry that ends a megamorphic site's
    /// search. Other sites must not hit in the global cache, or they would never fill their own.
    selector: Cell<u32>,
    code: Cell<usize>,
}

const ENTRY_SIZE: i64 = size_of::<Entry>() as i64;

struct Site {
    message: Message,
    /// Apart from the others, so that the entries of monomorphic sites share cache lines.
    first: &'static Entry,
    /// The last one is always empty, and ends the search.
    others: [Entry; CASE_LIMIT],
    /// Calls [`miss`], and then the code that it gives.
    miss_code: usize,
    misses: Cell<u64>,
}

impl Site {
    fn is_megamorphic(&self) -> bool {
        self.others[0].selector.get() != 0
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        std::iter::once(self.first).chain(&self.others)
    }
}

pub struct DataCache {
    global: &'static [Entry; GLOBAL_ENTRIES],
    /// The site that is about to call [`miss`].
    missing: &'static Cell<Option<&'static Site>>,
    /// Unused first entries, taken from the statics in blocks.
    first_entries: Cell<&'static [Entry]>,
    sites: RefCell<Vec<&'static Site>>,
    selector_numbers: RefCell<FxHashMap<Value, u32>>,
    miss_code_by_arity: RefCell<FxHashMap<usize, usize>>,
}

impl DataCache {
    pub fn new(statics: &Statics) -> DataCache {
        DataCache {
            global: statics.place(std::array::from_fn(|_| Entry::default())),
            missing: statics.place(Cell::new(None)),
            first_entries: Cell::new(&[]),
            sites: RefCell::default(),
            selector_numbers: RefCell::default(),
            miss_code_by_arity: RefCell::default(),
        }
    }

    pub fn emit_send(
        &self,
        asm: &mut Assembler,
        message: Message,
        operands: &[ir::Value],
    ) -> ir::Value {
        let site = self.new_site(message, operands.len());
        let (mismatch, found) = (asm.cold_block(), asm.join_block());
        let key = message.bound_to.is_none().then(|| asm.key(message, operands[0]));
        let first = asm.address(address_of(site.first));
        let cached_key = asm.load32(first, offset_of!(Entry, key) as i32);
        // A super send has no key to check: any entry will do.
        let is_hit = key.map_or(cached_key, |key| asm.ins().icmp(IntCC::Equal, key, cached_key));
        asm.require(is_hit, mismatch);
        call_through(asm, first, found);

        asm.enter(mismatch);
        if let Some(key) = key {
            self.emit_search(asm, site, key, found);
        }
        let (missing, this_site) =
            (asm.address(address_of(self.missing)), asm.address(address_of(site)));
        asm.store(this_site, missing, 0);
        let miss_code = asm.address(site.miss_code);
        asm.jump_with(found, miss_code);

        let code = asm.enter_join(found);
        asm.call_indirect(code, operands)
    }

    /// Searches the other entries and the global cache. Goes on only if neither has the key.
    fn emit_search(&self, asm: &mut Assembler, site: &'static Site, key: ir::Value, found: Block) {
        let (search, mismatch) = (asm.join_block(), asm.block());
        let second = asm.address(address_of(&site.others));
        asm.jump_with(search, second);
        let entry = asm.enter_join(search);
        let cached_key = asm.load32(entry, offset_of!(Entry, key) as i32);
        let is_hit = asm.ins().icmp(IntCC::Equal, key, cached_key);
        asm.require(is_hit, mismatch);
        call_through(asm, entry, found);
        asm.enter(mismatch);
        let (next, global, unknown) =
            (asm.ins().iadd_imm_u(entry, ENTRY_SIZE), asm.block(), asm.block());
        asm.ins().brif(cached_key, search, &[next.into()], global, &[]);

        asm.enter(global);
        let number = self.number(site.message.selector);
        let key = asm.ins().uextend(I64, key);
        let hash = asm.ins().bxor_imm_u(key, spread(number) as i64);
        let index = asm.ins().band_imm_u(hash, GLOBAL_ENTRIES as i64 - 1);
        let (offset, table) =
            (asm.ins().imul_imm_u(index, ENTRY_SIZE), asm.address(address_of(self.global)));
        let selector = asm.load(entry, 0);
        let entry = asm.ins().iadd(table, offset);
        let (cached, wanted) = (asm.load(entry, 0), asm.ins().bor(selector, key));
        let is_hit = asm.ins().icmp(IntCC::Equal, wanted, cached);
        asm.require(is_hit, unknown);
        call_through(asm, entry, found);
        asm.enter(unknown);
    }

    fn new_site(&self, message: Message, arity: usize) -> &'static Site {
        let miss_code = *self.miss_code_by_arity.borrow_mut().entry(arity).or_insert_with(|| {
            let find = |asm: &mut Assembler, receiver| asm.call_rust(miss as _, &[receiver]);
            vm().jit.forwarder(arity, find)
        });
        if self.first_entries.get().is_empty() {
            let block: [Entry; 256] = std::array::from_fn(|_| Entry::default());
            self.first_entries.set(vm().statics.place(block));
        }
        let (first, rest) = self.first_entries.get().split_at(1);
        self.first_entries.set(rest);
        let (others, misses) = Default::default();
        let site = Site { message, first: &first[0], others, miss_code, misses };
        let site = vm().statics.place(site);
        self.sites.borrow_mut().push(site);
        site
    }

    fn number(&self, selector: Value) -> u32 {
        let mut numbers = self.selector_numbers.borrow_mut();
        let next = numbers.len() as u32 + 1;
        *numbers.entry(selector).or_insert(next)
    }

    /// The global cache's answer, for reflective sends and megamorphic sites.
    pub fn lookup(&self, selector: Value, key: Key) -> usize {
        let number = self.number(selector);
        let entry = &self.global[(key.0 ^ spread(number)) as usize % GLOBAL_ENTRIES];
        if (entry.key.get(), entry.selector.get()) != (key.0, number) {
            entry.code.set(resolve(selector, key));
            entry.key.set(key.0);
            entry.selector.set(number);
        }
        entry.code.get()
    }

    pub fn invalidate(&self, selector: Option<Value>) {
        self.global.iter().for_each(|entry| entry.key.set(0));
        for site in self.sites.borrow().iter() {
            if selector.is_none_or(|selector| selector == site.message.selector) {
                site.entries().for_each(|entry| entry.key.set(0));
            }
        }
    }

    pub fn profiles(&self) -> Vec<(Polymorphism, u64)> {
        let profile = |site: &&Site| {
            let cases = site.entries().filter(|entry| entry.key.get() != 0).count();
            let polymorphism = match cases {
                _ if site.is_megamorphic() => Polymorphism::Megamorphic,
                1 if site.message.bound_to.is_some() => Polymorphism::Bound,
                _ => Polymorphism::Cases(cases),
            };
            (polymorphism, site.misses.get())
        };
        self.sites.borrow().iter().map(profile).collect()
    }
}

fn call_through(asm: &mut Assembler, entry: ir::Value, found: Block) {
    let code = asm.load(entry, offset_of!(Entry, code) as i32);
    asm.jump_with(found, code);
}

/// Keys are consecutive, so selectors are spread out to keep their entries apart.
fn spread(selector_number: u32) -> u32 {
    selector_number.wrapping_mul(0x9E37_79B9) >> (32 - GLOBAL_ENTRIES.ilog2())
}

fn resolve(selector: Value, key: Key) -> usize {
    vm().jit.code(vm().classes.resolve(selector, key))
}

extern "C" fn miss(receiver: Value) -> usize {
    let Dispatch { data_cache: Some(cache), .. } = &vm().dispatch else {
        unreachable!("only the data cache's sends come here");
    };
    let site = cache.missing.take().expect("a send names its site before it misses");
    site.misses.set(site.misses.get() + 1);
    let Message { selector, bound_to, .. } = site.message;
    let key = bound_to.unwrap_or(receiver.key());
    let free = site.entries().take(CASE_LIMIT).find(|entry| entry.key.get() == 0);
    match free {
        Some(entry) if !site.is_megamorphic() => {
            entry.code.set(resolve(selector, key));
            entry.key.set(key.0);
            entry.code.get()
        }
        _ => {
            // From now on a mismatch goes straight to the global cache.
            site.others.iter().for_each(|entry| entry.key.set(0));
            site.others[0].selector.set(cache.number(selector));
            cache.lookup(selector, key)
        }
    }
}
