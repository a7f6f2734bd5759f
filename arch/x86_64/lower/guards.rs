//! A stub's main path: immediates, the chain of guards, and what follows it.

use super::Emitter;
use crate::arch::chain::{Chain, Check, Outcome, reads_receiver};
use crate::arch::x86_64::encode::Operand::{Immediate, Register};
use crate::arch::x86_64::encode::{Condition, Op, Operand, Target};
use crate::stubs::key::{Step, Width};
use crate::stubs::plan::{Guard, Otherwise, Plan};

/// What a chain compares: a register, or memory that has not been loaded yet.
struct Word {
    operand: Operand,
    width: Width,
}

impl Emitter<'_> {
    pub(super) fn stub(&mut self, plan: Plan<'_>) {
        if reads_receiver(plan) {
            self.immediates(|emitter, key| emitter.target(Outcome::of_immediate(plan, key)));
        }
        let last_check = self.guards(plan.guards);
        if let Some((passed, outcome)) = last_check {
            if plan.otherwise == Otherwise::Miss && self.direct(outcome).is_none() {
                self.branch(passed.inverted(), Outcome::Miss);
                self.fall_into(outcome);
                return self.emit_deferred();
            }
            self.branch(passed, outcome);
        }
        match plan.otherwise {
            Otherwise::Miss => self.fall_into(Outcome::Miss),
            Otherwise::Exit(exit) => self.fall_into(Outcome::Exit(exit, plan.remainder)),
            Otherwise::Megamorphic { route, table } => {
                self.route(route, plan.remainder);
                self.probe(table, plan.remainder);
            }
        }
        self.emit_deferred();
    }

    pub(super) fn prefix(&mut self, guard: Guard) {
        let (hit, miss) = (self.asm.label(), Target::Address(self.miss));
        self.immediates(|_, found| if found == guard.key { Target::Label(hit) } else { miss });
        match self.guards(&[guard]) {
            Some((passed, _)) => self.asm.jump_if(passed.inverted(), miss),
            None => self.asm.jump(miss),
        }
        self.asm.bind(hit);
    }

    /// Emits the chain up to its last branch, and returns that branch's condition and outcome.
    fn guards(&mut self, guards: &[Guard]) -> Option<(Condition, Outcome)> {
        let mut chain = Chain::new(&self.layout.key.path.steps, guards);
        let (mut check, mut outcome) = chain.next()?;
        let mut word = self.word(&chain);
        loop {
            let passed = self.check(&mut word, check, chain.is_finished());
            let Some(next) = chain.next() else { return Some((passed, outcome)) };
            self.branch(passed, outcome);
            (check, outcome) = next;
        }
    }

    fn word(&mut self, chain: &Chain<'_>) -> Word {
        let receiver = self.receiver().into();
        let operand = if let [steps @ .., Step::Load { offset, .. }] = chain.steps {
            let object = self.follow(receiver, steps);
            self.memory(object, (*offset).into())
        } else {
            let word = self.follow(receiver, chain.steps);
            Register(self.settle(word))
        };
        Word { operand, width: if chain.is_narrow() { Width::Bits32 } else { Width::Bits64 } }
    }

    fn check(&mut self, word: &mut Word, check: Check, is_last: bool) -> Condition {
        let first = Register(self.first);
        match check {
            Check::Equal(value) => {
                if !is_last && !matches!(word.operand, Register(_)) {
                    self.load_word(word);
                }
                self.compare(word.width, word.operand, value);
                Condition::EQUAL
            }
            Check::Rebase { by, span } => {
                if word.width == Width::Bits64 {
                    self.combine(Op::Add, word.operand, by.wrapping_neg());
                    word.operand = first;
                } else {
                    self.load_word(word);
                    self.asm.op(Op::Add, word.width, first, Immediate(by.wrapping_neg() as i32));
                }
                if span == 0 {
                    return Condition::EQUAL;
                }
                self.compare(word.width, first, span);
                Condition::BELOW_OR_EQUAL
            }
        }
    }

    fn load_word(&mut self, word: &mut Word) {
        let first = Register(self.first);
        if word.operand != first {
            self.asm.op(Op::Mov, word.width, first, word.operand);
            word.operand = first;
        }
    }
}
