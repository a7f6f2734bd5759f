//! Guards of two words.

use super::{Emitter, WORK};
use crate::arch::aarch64::encode::{Op, Reg, Target, instruction};
use crate::arch::outcome::{Arm, Outcome, first_arms, second_arms};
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
            self.test_immediates(
                &self.key_layout.immediates,
                |key| Outcome::among(arms, key).unwrap_or(otherwise),
                Self::branch,
            );
        }
        let last_check = self.emit_checks(arms);
        self.end_chain(last_check, otherwise);
    }

    /// Goes on as for one word. The probe computes the second.
    pub(super) fn unguarded_pair(&mut self) {
        if let Some(emitted) = self.deferred.unguarded {
            return self.asm.jump(Target::Label(emitted));
        }
        let start = *self.deferred.unguarded.insert(self.asm.label());
        self.asm.bind(start);
        self.key_layout = &self.layout.key;
        self.test_immediates(&self.key_layout.immediates, Outcome::Key, Self::branch);
        self.route_and_probe();
    }

    /// Into [`WORK`].
    pub(super) fn load_second_key(&mut self) {
        self.key_layout = self.second_key();
        let (done, immediates) = (self.asm.label(), &self.key_layout.immediates);
        let labels = Vec::from_iter(immediates.iter().map(|_| self.asm.label()));
        let position = |key| immediates.iter().position(|it| it.key == key).unwrap_or_default();
        self.test_immediates(
            &self.key_layout.immediates,
            position,
            |emitter, accepted, position| {
                emitter.asm.jump_if(accepted, Target::Label(labels[position]));
            },
        );
        self.load_key();
        for (index, it) in immediates.iter().enumerate().filter(|(at, it)| position(it.key) == *at)
        {
            self.asm.jump(Target::Label(done));
            self.asm.bind(labels[index]);
            self.asm.constant(WORK, it.key);
        }
        self.asm.bind(done);
        self.key_layout = &self.layout.key;
    }

    /// Folds the second key into the first, which is in [`WORK`]. Returns the register that has
    /// the second: an argument's, or `fourth`.
    pub(super) fn fold(&mut self, Pairing { salt, rotation }: Pairing) -> Reg {
        let (mut first, mut second) = (WORK, self.argument(self.second_key().path.argument).base);
        if !self.second_key().is_bare() {
            (first, second) = (self.temp2, self.temp3);
            self.asm.mov(first, WORK);
            self.load_second_key();
            self.asm.mov(second, WORK);
        }
        let mixed = self.temp;
        self.asm.constant(mixed, salt as u64);
        self.asm.emit(instruction::multiply(mixed, mixed, second));
        if rotation != 0 {
            self.asm.emit(instruction::rotate_left(mixed, mixed, rotation));
        }
        self.asm.emit(instruction::registers(Op::Add, WORK, first, mixed, 0));
        second
    }
}
