//! A stub's main path: immediates, the chain of guards, and what follows it.

use super::Emitter;
use crate::arch::chain::{Chain, Check, Outcome, probed, reads_receiver};
use crate::arch::x86_64::encode::Operand::{Immediate, Register};
use crate::arch::x86_64::encode::{Condition, Op, Operand, Target};
use crate::stubs::key::{Step, Width};
use crate::stubs::plan::{Guard, Otherwise, Plan};
use crate::stubs::table::Probe;

/// What a chain compares: a register, or memory that has not been loaded yet.
struct Word {
    operand: Operand,
    width: Width,
}

impl Emitter<'_> {
    pub(super) fn stub(&mut self, plan: Plan<'_>, tables: &[Probe]) {
        if self.layout.has_jump_erratum {
            self.asm.keep_jumps_off_boundaries(self.at);
        }
        if reads_receiver(plan, tables) {
            let outcome = |key| Outcome::of_immediate(plan, key);
            self.immediates(outcome, |emitter, _, outcome| emitter.target(outcome));
        }
        let last_check = self.guards(plan.guards);
        if let Some((passed, outcome)) = last_check {
            if plan.otherwise == Otherwise::Miss
                && tables.is_empty()
                && self.direct(outcome).is_none()
            {
                self.branch(passed.inverted(), Outcome::Miss);
                self.fall_into(outcome);
                return self.emit_deferred();
            }
            self.branch(passed, outcome);
        }
        match plan.otherwise {
            Otherwise::Miss if tables.is_empty() => self.fall_into(Outcome::Miss),
            Otherwise::Miss => {
                self.load_key();
                self.probe_all(tables.iter(), None);
            }
            Otherwise::Exit(exit) => self.fall_into(Outcome::Exit(exit, plan.remainder)),
            Otherwise::Megamorphic(route) => {
                self.route(route, plan.remainder);
                self.probe_all(probed(route, tables), plan.remainder);
            }
        }
        self.emit_deferred();
    }

    pub(super) fn prefix(&mut self, guard: Guard) {
        let ([hit, last_jump], miss) =
            ([(); 2].map(|()| self.asm.label()), Target::Address(self.miss));
        self.immediates(
            |key| key == guard.key,
            |_, accepted, is_hit| match is_hit {
                true => Target::Label(hit),
                // The guard's own jump is then taken too, and is nearer.
                false if accepted.implies_unequal() => Target::Label(last_jump),
                false => miss,
            },
        );
        let check = self.guards(&[guard]);
        self.asm.bind(last_jump);
        match check {
            Some(_) => self.asm.jump_if(Condition::NOT_EQUAL, miss),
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
        let (receiver, steps) = self.start_key(chain.steps);
        let operand = if let [steps @ .., Step::Load { offset, .. }] = steps {
            let object = self.follow(receiver, steps);
            self.memory(object, (*offset).into())
        } else {
            let word = self.follow(receiver, steps);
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
