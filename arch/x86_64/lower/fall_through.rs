//! Guards whose hit takes no branch, but falls through into the code after them. In an inline slot
//! that is the action, and in a prefix it is the callee.

use super::Emitter;
use super::immediates::Accepted;
use crate::arch::outcome::{Arm, Outcome};
use crate::arch::tags;
use crate::arch::x86_64::encode::{JumpCondition, JumpTarget, Label};
use crate::stubs::key::{Immediate, Keys};
use crate::stubs::slot::Admits;

/// Where a receiver goes if it fails one of a row of checks, the last of which ends in `jne miss`.
#[derive(Clone, Copy)]
pub(super) struct Failure {
    pub miss: JumpTarget,
    /// The place of that `jne`. A jump to it is short, and a jump to `miss` is usually long.
    pub last_jump: Label,
}

impl Failure {
    /// Where to send a receiver that the test for an immediate has accepted.
    pub(super) fn target_after(self, accepted: Accepted) -> JumpTarget {
        if accepted.flags_say_unequal { JumpTarget::Label(self.last_jump) } else { self.miss }
    }
}

impl Emitter<'_> {
    /// Emits a guard that falls through if the receiver has `key`, and otherwise jumps to `miss`.
    pub(super) fn guard_falling_through(&mut self, key: Keys, miss: JumpTarget) {
        // The first word comes last, since its compare may leave the field base behind.
        if let Some(second) = &self.layout.second_key {
            self.key_layout = second;
            self.word_falling_through(key.second, miss);
            self.key_layout = &self.layout.key;
        }
        self.word_falling_through(key.first, miss);
    }

    /// Emits the part of such a guard that checks one word of the key.
    fn word_falling_through(&mut self, word: u64, miss: JumpTarget) {
        let immediates = &self.key_layout.immediates;
        if self.admits == Admits::OnlyImmediates
            && let Some(tests) = tags::admitting_only(immediates, word)
        {
            return self.immediates_falling_through(&tests, word, miss);
        }
        let hit = self.asm.label();
        let failure = Failure { miss, last_jump: self.asm.label() };
        let branch = |emitter: &mut Self, accepted: Accepted, is_hit: bool| {
            let target =
                if is_hit { JumpTarget::Label(hit) } else { failure.target_after(accepted) };
            emitter.asm.jump_if(accepted.condition, target);
        };
        self.test_immediates(immediates, |key| key == word, branch);
        self.object_falling_through(word, miss, Some(failure.last_jump));
        self.asm.bind(hit);
        // An immediate that has jumped to the hit has computed no field base.
        if immediates.iter().any(|immediate| immediate.key == word) {
            self.field_base = None;
        }
    }

    /// Emits the end of such a check, which only objects come to. Its jump to `miss` gets the label
    /// `last_jump`.
    pub(super) fn object_falling_through(
        &mut self,
        word: u64,
        miss: JumpTarget,
        last_jump: Option<Label>,
    ) {
        // The arm's outcome is not used, since the last branch is emitted here.
        let check = self.emit_checks(&[Arm { key: word, outcome: Outcome::Miss }]);
        if let Some(label) = last_jump {
            self.asm.bind(label);
        }
        match check {
            Some(_) => self.asm.jump_if(JumpCondition::NOT_EQUAL, miss),
            // No object can have this key.
            None => self.asm.jump(miss),
        }
        self.is_untagged = false;
    }

    /// Emits a guard that admits only immediates, and so loads no class. `tests` are from
    /// [`tags::admitting_only`].
    fn immediates_falling_through(&mut self, tests: &[Immediate], word: u64, miss: JumpTarget) {
        let hit = self.asm.label();
        let branch = |emitter: &mut Self, accepted: Accepted, is_hit: bool| {
            let target = if is_hit { JumpTarget::Label(hit) } else { miss };
            emitter.asm.jump_if(accepted.condition, target);
        };
        self.test_immediates(tests, |key| key == word, branch);
        self.asm.bind(hit);

        // The tests may have opened a NaN box, and its contents may be the field base. That does
        // not hold for a receiver that has jumped to the hit from the middle of the tests.
        let is_untagged = std::mem::take(&mut self.is_untagged);
        let base = &self.layout.field_base;
        let has_field_base = is_untagged
            && tests.iter().all(|test| test.key != word)
            && base.argument == self.key_layout.path.argument
            && base.steps == self.key_layout.path.steps[..1];
        self.field_base = has_field_base.then_some(self.work);
    }
}
