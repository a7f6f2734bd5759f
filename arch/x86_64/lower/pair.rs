//! Guards of two words.

use super::Emitter;
use crate::arch::outcome::{Arm, Outcome, first_arms, second_arms};
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Register};
use crate::arch::x86_64::encode::{MachineOperand, Op, Target};
use crate::stubs::key::KeyLayout;
use crate::stubs::table::Pairing;

impl<'a> Emitter<'a> {
    fn second_key(&self) -> &'a KeyLayout {
        self.layout.second_key.as_ref().expect("a family with two words")
    }

    pub(super) fn switch_on_first_word(&mut self) {
        self.switch(&self.layout.key, &first_arms(self.plan.guards));
    }

    pub(super) fn switch_on_second_word(&mut self, first: u64) {
        self.switch(self.second_key(), &second_arms(self.plan.guards, first));
    }

    fn switch(&mut self, key: &'a KeyLayout, arms: &[Arm]) {
        let otherwise = Outcome::after_guards(self.plan, self.tables);
        self.key_layout = key;
        if !arms.is_empty() {
            let outcome = |key| Outcome::among(arms, key).unwrap_or(otherwise);
            self.test_immediates(&self.key_layout.immediates, outcome, |emitter, _, outcome| {
                emitter.target(outcome)
            });
        }
        let last_check = self.emit_checks(arms);
        self.is_untagged = false;
        self.end_chain(last_check, otherwise);
    }

    /// Puts the second key aside, and goes on as for one word.
    pub(super) fn unguarded_pair(&mut self) {
        if let Some(emitted) = self.deferred.unguarded {
            return self.asm.jump(Target::Label(emitted));
        }
        let start = *self.deferred.unguarded.insert(self.asm.label());
        self.asm.bind(start);
        if !self.second_key().is_bare() {
            self.load_second_key();
            self.mov(self.kept_second_key(), Register(self.work));
        }
        self.key_layout = &self.layout.key;
        self.test_immediates(&self.key_layout.immediates, Outcome::Key, |emitter, _, outcome| {
            emitter.target(outcome)
        });
        self.route_and_probe();
    }

    /// Into `first`.
    pub(super) fn load_second_key(&mut self) {
        self.key_layout = self.second_key();
        let (done, immediates) = (self.asm.label(), &self.key_layout.immediates);
        let labels = Vec::from_iter(immediates.iter().map(|_| self.asm.label()));
        let position = |key| immediates.iter().position(|it| it.key == key).unwrap_or_default();
        self.test_immediates(&self.key_layout.immediates, position, |_, _, position| {
            Target::Label(labels[position])
        });
        self.load_key();
        for (index, it) in immediates.iter().enumerate().filter(|(at, it)| position(it.key) == *at)
        {
            self.asm.jump(Target::Label(done));
            self.asm.bind(labels[index]);
            self.asm.constant(self.work, it.key);
        }
        self.asm.bind(done);
        self.key_layout = &self.layout.key;
    }

    /// Where the second key waits for the probe.
    pub(super) fn kept_second_key(&self) -> MachineOperand {
        match self.second_key() {
            key if key.is_bare() => Register(self.layout.registers.arguments[key.path.argument]),
            _ => self.spilled(|area| area.key),
        }
    }

    /// Folds the second key into the first, which is in `first`. Changes `second`.
    pub(super) fn fold(&mut self, Pairing { salt, rotation }: Pairing) {
        self.asm.multiply64(self.temp, self.kept_second_key(), salt);
        if rotation != 0 {
            self.op(Op::Rol, Register(self.temp), Immediate(rotation.into()));
        }
        self.op(Op::Add, Register(self.work), Register(self.temp));
    }
}
