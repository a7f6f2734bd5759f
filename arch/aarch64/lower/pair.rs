//! Guards of two words.
//!
//! They form a tree: a chain on the first word, in which each arm leads to a chain on the second. A
//! key that matches no case has its two words folded into one, for the probe.

use super::{Emitter, WORK};
use crate::arch::aarch64::encode::{JumpTarget, Op, Reg, instruction};
use crate::arch::outcome::{Arm, Outcome, first_arms, second_arms};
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
        self.end_chain(last_check, otherwise);
    }

    /// Emits the way of a call that has matched no case. It goes on as for a key of one word, and
    /// the probe computes the second. This code is emitted once, and after that is jumped to.
    pub(super) fn unguarded_pair(&mut self) {
        if let Some(emitted) = self.deferred.unguarded {
            return self.asm.jump(JumpTarget::Label(emitted));
        }
        let start = self.asm.label();
        self.deferred.unguarded = Some(start);
        self.asm.bind(start);
        self.key_layout = &self.layout.key;
        self.branch_on_immediates(Outcome::Key);
        self.route_and_probe();
    }

    /// Puts the second word in [`WORK`], whether its argument is an object or an immediate.
    pub(super) fn load_second_key(&mut self) {
        self.key_layout = self.second_key();
        let immediates = &self.key_layout.immediates;
        let done = self.asm.label();
        let labels: Vec<_> = immediates.iter().map(|_| self.asm.label()).collect();
        // Immediates that have the same key share the label of the first of them.
        let first_with =
            |key| immediates.iter().position(|other| other.key == key).expect("an immediate's key");
        self.test_immediates(immediates, first_with, |emitter, accepted, index| {
            emitter.asm.jump_if(accepted, JumpTarget::Label(labels[index]));
        });
        self.load_key();
        for (index, immediate) in immediates.iter().enumerate() {
            if first_with(immediate.key) == index {
                self.asm.jump(JumpTarget::Label(done));
                self.asm.bind(labels[index]);
                self.asm.constant(WORK, immediate.key);
            }
        }
        self.asm.bind(done);
        self.key_layout = &self.layout.key;
    }

    /// Puts the word that `key` computes in [`WORK`], and sends immediates to `elsewhere`.
    pub(super) fn load_key_of_object(&mut self, key: &'a KeyLayout, elsewhere: JumpTarget) {
        self.key_layout = key;
        self.turn_away_immediates(elsewhere);
        self.load_key();
        self.key_layout = &self.layout.key;
    }

    /// Folds the second word into the first, which is in [`WORK`]. Returns the register that has
    /// the second word: its argument's, or `temp3`. With `turn_away`, a second argument that is
    /// an immediate goes there instead.
    pub(super) fn fold(&mut self, pairing: Pairing, turn_away: Option<JumpTarget>) -> Reg {
        let Pairing { salt, rotation } = pairing;
        let mut first = WORK;
        let mut second = self.argument(self.second_key().path.argument).base;
        if !self.second_key().is_bare() {
            // The second word is computed in `WORK` too, so the first waits elsewhere.
            first = self.temp2;
            second = self.temp3;
            self.asm.mov(first, WORK);
            match turn_away {
                Some(elsewhere) => self.load_key_of_object(self.second_key(), elsewhere),
                None => self.load_second_key(),
            }
            self.asm.mov(second, WORK);
        }
        let mut mixed = second;
        if pairing != Pairing::SUM {
            mixed = self.temp;
            self.asm.constant(mixed, salt as u64);
            self.asm.emit(instruction::multiply(mixed, mixed, second));
        }
        if rotation != 0 {
            self.asm.emit(instruction::rotate_left(mixed, mixed, rotation));
        }
        self.asm.emit(instruction::registers(Op::Add, WORK, first, mixed, 0));
        second
    }
}
