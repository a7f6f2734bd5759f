//! The three ways to send a message. They share the compiler, and differ only in what is here.

mod data_cache;
pub mod sites;

use std::collections::BTreeMap;

use cranelift_codegen::ir;

use crate::jit::Assembler;
use crate::memory::Statics;
use crate::tree::Message;
use crate::value::Value;
use crate::vm::vm;
use data_cache::DataCache;
use sites::Sites;

/// The most keys that a site caches before it goes megamorphic, in every mode.
const CASE_LIMIT: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// A direct call that picache patches.
    Patched,
    /// An inline cache in data.
    Cache,
    /// A call to picache's lookup, then an indirect call.
    Lookup,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Polymorphism {
    Bound,
    Cases(usize),
    Megamorphic,
}

pub struct Dispatch {
    /// Its engine has the executable memory, in every mode.
    pub sites: Sites,
    data_cache: Option<DataCache>,
    mode: Mode,
}

impl Dispatch {
    pub fn new(mode: Mode, statics: &Statics) -> Result<Dispatch, String> {
        let sites = Sites::new().map_err(|error| format!("picache cannot start: {error}"))?;
        let data_cache = (mode == Mode::Cache).then(|| DataCache::new(statics));
        Ok(Dispatch { sites, data_cache, mode })
    }

    /// Emits a send, and gives its result.
    pub fn emit_send(
        &self,
        asm: &mut Assembler,
        message: Message,
        operands: &[ir::Value],
    ) -> ir::Value {
        match &self.data_cache {
            Some(cache) => cache.emit_send(asm, message, operands),
            None if self.mode == Mode::Lookup => self.sites.emit_lookup(asm, message, operands),
            None => self.sites.emit_call(asm, message, operands),
        }
    }

    /// Sends a message from Rust. `operands` are the receiver and as many arguments as the
    /// selector takes. The result is [`Value::NONE`] if a non-local return is passing through.
    pub fn send(&self, selector: Value, operands: &[Value]) -> Value {
        assert_eq!(operands.len(), 1 + crate::syntax::argument_count(selector.name()));
        let code = match &self.data_cache {
            Some(cache) => cache.lookup(selector, operands[0].key()),
            None => match self.sites.lookup(selector, operands) {
                sites::Found { code: 0, result } => return result,
                found => found.code,
            },
        };
        // SAFETY: the code was looked up for this receiver, and takes the selector's arguments.
        unsafe { vm().jit.invoke(code, operands) }
    }

    /// Makes every send of `selector`, or every send at all, look its method up again.
    pub fn invalidate(&self, selector: Option<Value>) {
        match &self.data_cache {
            Some(cache) => cache.invalidate(selector),
            None => self.sites.invalidate(selector),
        }
    }

    /// A histogram of the sites by the number of keys that they cache.
    pub fn report(&self) -> String {
        let profiles =
            self.data_cache.as_ref().map_or_else(|| self.sites.profiles(), DataCache::profiles);
        let mut counts = BTreeMap::new();
        for (polymorphism, _) in &profiles {
            *counts.entry(*polymorphism).or_insert(0) += 1;
        }
        let misses: u64 = profiles.iter().map(|(_, misses)| misses).sum();
        let mut report = format!("send sites: {}, with {misses} misses\n", profiles.len());
        for (polymorphism, count) in counts {
            let label = match polymorphism {
                Polymorphism::Bound => "bound (super)".into(),
                Polymorphism::Cases(0) => "unlinked".into(),
                Polymorphism::Cases(1) => "monomorphic".into(),
                Polymorphism::Cases(cases) => format!("polymorphic, {cases} keys"),
                Polymorphism::Megamorphic => "megamorphic".into(),
            };
            report += &format!("{count:>7}  {label}\n");
        }
        report
    }
}
