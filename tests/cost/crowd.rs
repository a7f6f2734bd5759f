//! An engine full of bystanders: records of every kind, which the measured operations should leave alone.

use std::mem::forget;

use picache::{
    Action, Answer, Attachment, Code, Engine, Family, FamilyBuilder, InlineSlot, Key, Miss,
    Operand, Program, Scope, Site, SiteOptions, Value,
};
use picache_testkit::asm::{Call, GateCode, SlotCode};
use picache_testkit::{gates, grid};

/// The key that most bystanders have cached.
pub const COMMON_KEY: u64 = 7;
/// The selector of a crowded hashed table.
pub const COMMON_SELECTOR: u64 = 8;
/// The selector of many megamorphic sites that have no cases.
pub const EMPTY_SELECTOR: u64 = 9;
/// The code that many bystanders call, each with a data word of its own. Nothing runs it.
pub const COMMON_CODE: *const u8 = 0x7000 as *const u8;

/// The bystanders' own words start here, and the operations' words lie below.
const FIRST_WORD: u64 = 1 << 32;
/// They are this far apart. It is a Fibonacci number, the worst stride for the usual multiplicative hash.
const STRIDE: u64 = 14_930_352;

pub struct Crowd {
    pub engine: Engine,
    /// A family with one word, which has most of the bystanders.
    pub family: Family,
    /// A family whose second word is a selector. One key has many such selectors.
    pub by_name: Family,
    /// A family whose second word is a key. `COMMON_KEY` is cached under many selectors.
    pub by_operands: Family,
    /// A site with an entry, and then many attachments and inline slots.
    pub busy_site: Site,
    /// The latest slot of `busy_site`.
    pub busy_slot: InlineSlot,
}

/// Each answer is a constant, and depends on a token. Both are the selector.
fn resolver(miss: &mut Miss<'_>) -> Answer {
    Action::constant(miss.selector()).depends_on(miss.selector())
}

/// It does not recover, since the bystanders are idle, and would be tried and evicted.
pub fn family(engine: &Engine) -> FamilyBuilder {
    engine.family(Key::arg(0), resolver).relink_limit(0).recovery(false)
}

/// Makes a lookup twice, since a large table takes an answer only when it is asked for again.
pub fn twice(lookup: impl Fn() -> Action) {
    lookup();
    lookup();
}

/// A handler that differs for each `number`.
pub fn program(number: u64) -> Program {
    Program::new().returns(Value::from(Operand::First).plus(number))
}

/// A block of code with an inline slot and the call that it falls back to, and nothing attached.
pub struct Function {
    pub code: Code,
    pub layout: SlotCode,
}

impl Function {
    pub fn new(engine: &Engine) -> Function {
        Function::of(engine, SlotCode::new(64, Call::Next))
    }

    pub fn with_room_for_probe(engine: &Engine) -> Function {
        Function::of(engine, SlotCode::new(128, Call::OutOfLine))
    }

    fn of(engine: &Engine, layout: SlotCode) -> Function {
        Function { code: unpublished(engine, &layout.bytes), layout }
    }

    pub fn attach_call(&self, site: &Site) -> Attachment {
        site.attach(&self.code, self.layout.branch).unwrap()
    }

    pub fn attach_slot(&self, site: &Site) -> InlineSlot {
        site.attach_slot(&self.code, self.layout.slot.clone(), self.layout.fallback).unwrap()
    }

    pub fn slot_body(&self) -> Vec<u8> {
        // SAFETY: the function keeps its block.
        unsafe { gates::slot_body(self.code.start(), &self.layout.slot) }
    }

    pub fn slot_address(&self) -> usize {
        self.code.start().as_ptr() as usize + self.layout.slot.start
    }
}

/// A block of code with a gate, and the offsets of the gate and of its target.
pub fn gate(engine: &Engine) -> (Code, usize, usize) {
    let layout = GateCode::probe(0);
    let code = unpublished(engine, &layout.bytes);
    (code, layout.gate, layout.target)
}

/// A block that holds `bytes`. Nothing runs a bystander, so it is spared the barrier of publishing.
fn unpublished(engine: &Engine, bytes: &[u8]) -> Code {
    let mut code = engine.allocate(bytes.len()).unwrap();
    code.write(0, bytes).unwrap();
    code
}

impl Crowd {
    /// Makes `count` bystanders of each common kind, and a fixed share of that of the other kinds.
    /// They are never dropped.
    pub fn new(count: u64) -> Crowd {
        let engine = Engine::new().unwrap();
        let by_name = family(&engine).second_selector(Key::arg(1)).build().unwrap();
        let by_operands = family(&engine).second_key(Key::arg(1)).build().unwrap();
        let main_family = family(&engine).build().unwrap();
        let busy_site = main_family.site(1);
        busy_site.lookup(COMMON_KEY);
        busy_site.entry().unwrap();

        // A family spreads its sites over several shards as they come. With this many, it has all.
        for _ in 0..2048 {
            let site = main_family.site(2);
            site.lookup(COMMON_KEY);
            forget(site);
        }

        let words = |count| (0..count).map(|index| FIRST_WORD + index * STRIDE);
        for _ in 0..count / 4 {
            forget(megamorphic_site(&main_family, EMPTY_SELECTOR));
        }
        main_family.invalidate(Scope::selector(EMPTY_SELECTOR)).unwrap();
        for word in words(count) {
            add_compiled_site(&main_family, word);
            main_family.name_selector(word, "bystander").unwrap();
            twice(|| {
                main_family.lookup_with(COMMON_SELECTOR, word, |_| {
                    Action::call_with(COMMON_CODE, word).depends_on(word)
                })
            });
            twice(|| by_name.lookup2(COMMON_SELECTOR, COMMON_KEY, word));
        }
        for word in words(count / 4) {
            by_operands.lookup2(word, COMMON_KEY, COMMON_KEY);
            add_watch(&main_family, word);
            forget(probing_site(&main_family, word));
            let function = Function::new(&engine);
            forget((function.attach_call(&busy_site), function.attach_slot(&busy_site), function));
        }
        for word in words(count / 50) {
            let idle = family(&engine).build().unwrap();
            idle.lookup(word, COMMON_KEY);
            forget(megamorphic_site(&idle, word));
            main_family.handler(&program(word)).unwrap();
        }

        assert!(engine.stats().hashed_answers > 2 * count);

        let function = Function::new(&engine);
        let busy_slot = function.attach_slot(&busy_site);
        forget(function);
        let crowd =
            Crowd { engine, family: main_family, by_name, by_operands, busy_site, busy_slot };
        crowd.reclaim();
        crowd
    }

    pub fn reclaim(&self) {
        grid::reclaim(&self.engine);
    }
}

pub fn megamorphic_site(family: &Family, selector: u64) -> Site {
    let site = family.site_with(selector, SiteOptions::new().limit(1)).unwrap();
    site.lookup(COMMON_KEY);
    site.lookup(COMMON_KEY + 1);
    site
}

/// A monomorphic site with a selector, a stub, an attachment and an inline slot of its own.
fn add_compiled_site(family: &Family, selector: u64) {
    let site = family.site(selector);
    site.lookup(COMMON_KEY);
    let function = Function::new(family.engine());
    forget((function.attach_call(&site), function.attach_slot(&site), function, site));
}

/// A polymorphic site, whose inline slot probes a table that no other has.
pub fn probing_site(family: &Family, word: u64) -> (Site, Function, InlineSlot) {
    let site = family.site(word);
    site.lookup(COMMON_KEY);
    site.lookup(word);
    let function = Function::with_room_for_probe(family.engine());
    let slot = function.attach_slot(&site);
    (site, function, slot)
}

/// A watch with a token and a watchpoint.
fn add_watch(family: &Family, token: u64) {
    let watch = family.engine().watch(token);
    watch.add_token(family, token).unwrap();
    let (code, offset, target) = gate(family.engine());
    forget((watch.attach(&code, offset, target).unwrap(), code, watch));
}
