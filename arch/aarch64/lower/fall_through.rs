//! Guards whose hit takes no branch, but falls through into the code after them. In an inline slot
//! that is the action, and in a prefix it is the callee.

use super::Emitter;
use crate::arch::aarch64::encode::JumpTarget;
use crate::arch::outcome::{Arm, Outcome};
use crate::arch::tags;
use crate::stubs::key::Keys;
use crate::stubs::slot::Admits;

impl Emitter<'_> {
    /// Emits a prefix, and returns the offset of its entry.
    ///
    /// A *relay* is a `B` to the miss entry in front of the guard. It is needed if the guard's
    /// conditional branches do not reach that far.
    pub(super) fn prefix(&mut self, key: Keys, with_relay: bool) -> usize {
        let mut miss = JumpTarget::Address(self.miss);
        if with_relay {
            let relay = self.asm.label();
            self.asm.bind(relay);
            self.asm.jump(miss);
            miss = JumpTarget::Label(relay);
        }
        let entry = self.asm.bytes().len();
        self.guard_falling_through(key, miss);
        entry
    }

    /// Emits a guard that falls through if the receiver has `key`, and otherwise jumps to `miss`.
    pub(super) fn guard_falling_through(&mut self, key: Keys, miss: JumpTarget) {
        self.word_falling_through(key.first, miss);
        if let Some(second) = &self.layout.second_key {
            self.key_layout = second;
            self.word_falling_through(key.second, miss);
        }
    }

    /// Emits the part of such a guard that checks one word of the key.
    fn word_falling_through(&mut self, word: u64, miss: JumpTarget) {
        let immediates_only = match self.admits {
            Admits::OnlyImmediates => tags::admitting_only(&self.key_layout.immediates, word),
            Admits::WholeKey => None,
        };
        let hit = self.asm.label();
        self.test_immediates(
            immediates_only.as_ref().unwrap_or(&self.key_layout.immediates),
            |found| found == word,
            |emitter, accepted, is_hit| {
                emitter.asm.jump_if(accepted, if is_hit { JumpTarget::Label(hit) } else { miss });
            },
        );
        // If the guard admits only immediates, a receiver that gets past its tests is a hit.
        if immediates_only.is_none() {
            self.object_falling_through(word, miss);
        }
        self.asm.bind(hit);
    }

    /// Emits the end of such a check, which only objects come to.
    pub(super) fn object_falling_through(&mut self, word: u64, miss: JumpTarget) {
        // The arm's outcome is not used, since the last branch is emitted here.
        match self.emit_checks(&[Arm { key: word, outcome: Outcome::Miss }]) {
            Some(check) => self.asm.jump_if(check.passed.inverted(), miss),
            // No object can have this key.
            None => self.asm.jump(miss),
        }
    }
}
