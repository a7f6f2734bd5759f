//! Names for selectors and keys, and for the stubs that are made of them.

use super::core::FamilyCore;
use crate::debug::Named;
use crate::engine::EngineCore;
use crate::memory::{Generated, stub_kind};
use crate::stubs::plan::Plan;

impl FamilyCore {
    pub fn set_name(&self, engine: &EngineCore, named: Named, name: &str) {
        engine.linker.lock().names().set(self.id(), named, name);
    }

    pub fn name(&self, engine: &EngineCore, named: Named) -> Option<String> {
        engine.linker.lock().names().get(self.id(), named).map(str::to_owned)
    }

    /// Tells the tools of a stub that no word leads to yet. `plan` is the site's, with all its guards.
    #[cold]
    pub(crate) fn name_stub(
        &self,
        engine: &EngineCore,
        code: Generated,
        selector: u64,
        plan: &Plan<'_>,
    ) {
        let mut linker = engine.linker.lock();
        let subject = linker.names().of_stub(self.id(), selector, plan, self.second_word());
        linker.memory().name(code.range(), &format!("{}{subject}", stub_kind(plan)));
    }
}
