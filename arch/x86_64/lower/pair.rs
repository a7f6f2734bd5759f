//! Guards of two words.
//!
//! They form a tree: a chain on the first word, in which each arm leads to a chain on the second. A
//! key that matches no case has its two words folded into one, for the probe.

use super::Emitter;
use crate::arch::outcome::{Arm, Outcome, first_arms, second_arms};
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Register};
use crate::arch::x86_64::encode::{JumpTarget, MachineOperand, Op};
use crate::stubs::key::KeyLayout;
use crate::stubs::table::Pairing;

impl<'a> Emitter<'a> {
    fn second_key(&self) -> &'a KeyLayout {
        self.layout.second_key.as_ref().expect("a family with two words")
    }

    /// Emits the root of the tree.
    pub(super) fn switch_on_first_word(&mut self) {
        self.switch(&self.layout.key, &first_arms(self.plan.cases));
    }

    /// Emits the chain for the cases whose first word is `first`.
    pub(super) fn switch_on_second_word(&mut self, first: u64) {
        self.switch(self.second_key(), &second_arms(self.plan.cases, first));
    }

    /// Emits the tests for immediates and the chain, for the word that `key` computes.
    fn switch(&mut self, key: &'a KeyLayout, arms: &[Arm]) {
        let otherwise = Outcome::after_guards(self.plan, self.tables);
        self.key_layout = key;
        if !arms.is_empty() {
            self.branch_on_immediates(|key| Outcome::among(arms, key).unwrap_or(otherwise));
        }
        let last_check = self.emit_checks(arms);
        self.is_untagged = false;
        self.end_chain(last_check, otherwise);
    }

    /// Emits the way of a call that has matched no case. It puts the second word aside, and goes on
    /// as for a key of one word. This code is emitted once, and after that is jumped to.
    pub(super) fn unguarded_pair(&mut self) {
        if let Some(emitted) = self.deferred.unguarded {
            return self.asm.jump(JumpTarget::Label(emitted));
        }
        let start = self.asm.label();
        self.deferred.unguarded = Some(start);
        self.asm.bind(start);
        self.keep_second_key();
        self.key_layout = &self.layout.key;
        self.branch_on_immediates(Outcome::Key);
        self.route_and_probe();
    }

    /// Puts the second word in `work`, whether its argument is an object or an immediate.
    pub(super) fn load_second_key(&mut self) {
        self.key_layout = self.second_key();
        let immediates = &self.key_layout.immediates;
        let done = self.asm.label();
        let labels: Vec<_> = immediates.iter().map(|_| self.asm.label()).collect();
        // Immediates that have the same key share the label of the first of them.
        let first_with =
            |key| immediates.iter().position(|other| other.key == key).expect("an immediate's key");
        self.test_immediates(immediates, first_with, |emitter, accepted, index| {
            emitter.asm.jump_if(accepted.condition, JumpTarget::Label(labels[index]));
        });
        self.load_key();
        for (index, immediate) in immediates.iter().enumerate() {
            if first_with(immediate.key) == index {
                self.asm.jump(JumpTarget::Label(done));
                self.asm.bind(labels[index]);
                self.asm.constant(self.work, immediate.key);
            }
        }
        self.asm.bind(done);
        self.key_layout = &self.layout.key;
    }

    /// Puts the second word in its [place](Self::kept_second_key).
    pub(super) fn keep_second_key(&mut self) {
        if !self.second_key().is_bare() {
            self.load_second_key();
            self.mov(self.kept_second_key(), Register(self.work));
        }
    }

    /// Where the second word waits for the probe: in its argument if it is that, and otherwise
    /// spilled.
    pub(super) fn kept_second_key(&self) -> MachineOperand {
        let second = self.second_key();
        if second.is_bare() {
            Register(self.layout.registers.arguments[second.path.argument])
        } else {
            self.spilled(|area| area.key)
        }
    }

    /// Folds the second word into the first, which is in `work`. May overwrite `temp`.
    pub(super) fn fold(&mut self, pairing: Pairing) {
        let Pairing { salt, rotation } = pairing;
        if pairing == Pairing::SUM {
            return self.op(Op::Add, Register(self.work), self.kept_second_key());
        }
        self.asm.multiply64(self.temp, self.kept_second_key(), salt);
        if rotation != 0 {
            self.op(Op::Rol, Register(self.temp), Immediate(rotation.into()));
        }
        self.op(Op::Add, Register(self.work), Register(self.temp));
    }
}
