//! A stub's main path: immediates, the chain of guards, and what follows it.

use super::Emitter;
use crate::arch::chain::{Arm, Chain, Check, Outcome, arms, probed, reads_receiver, small};
use crate::arch::tags;
use crate::arch::x86_64::encode::Operand::{Immediate, Memory, Register};
use crate::arch::x86_64::encode::{Condition, Op, Operand, Target};
use crate::stubs::key::{self, Keys, Step, Width};
use crate::stubs::plan::{Admits, Fallback, InlineCase, Otherwise};

/// What a chain compares: a register, or memory that has not been loaded yet.
struct Word {
    operand: Operand,
    width: Width,
}

impl Emitter<'_> {
    pub(super) fn stub(&mut self) {
        if self.layout.has_jump_erratum {
            self.asm.keep_jumps_off_boundaries(self.at);
        }
        match self.layout.second_key {
            Some(_) => self.first_word(),
            None => self.only_word(),
        }
        self.emit_deferred();
    }

    fn only_word(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        if reads_receiver(plan, tables) {
            let outcome = |key| Outcome::of_immediate(plan, key);
            self.immediates(&self.key.immediates, outcome, |emitter, _, outcome| {
                emitter.target(outcome)
            });
        }
        let last_check = self.checks(&arms(plan.guards));
        match Outcome::after_guards(plan, tables) {
            Outcome::Unguarded => {
                last_check.into_iter().for_each(|(passed, outcome)| self.branch(passed, outcome));
                self.route_and_probe();
            }
            otherwise => self.end_chain(last_check, otherwise),
        }
    }

    /// For a receiver that is not an immediate.
    pub(super) fn route_and_probe(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        self.has_field_base = false;
        if let Otherwise::Megamorphic(route) = plan.otherwise {
            self.route(route, plan.remainder);
            self.probe_all(probed(route, tables), plan.remainder);
        } else {
            self.load_key();
            self.probe_all(tables.iter(), None);
        }
    }

    /// A last hit that needs code of its own falls into that, if all else misses.
    pub(super) fn end_chain(
        &mut self,
        last_check: Option<(Condition, Outcome)>,
        otherwise: Outcome,
    ) {
        if let Some((passed, outcome)) = last_check {
            if otherwise == Outcome::Miss && self.direct(outcome).is_none() {
                self.branch(passed.inverted(), Outcome::Miss);
                return self.fall_into(outcome);
            }
            self.branch(passed, outcome);
        }
        self.has_field_base = false;
        self.fall_into(otherwise);
    }

    pub(super) fn slot(&mut self, case: Option<InlineCase>, fallback: Fallback) {
        let (Some(InlineCase { key, action }), end) = (case, self.asm.label()) else { return };
        let miss = fallback.address().map_or(Target::Label(end), Target::Address);
        key.into_iter().for_each(|key| self.guard_falling_through(key, miss));
        self.fall_into(Outcome::Action(action, None));
        if fallback == Fallback::Next {
            self.asm.swallow_call();
        }
        self.asm.bind(end);
    }

    pub(super) fn guard_falling_through(&mut self, key: Keys, miss: Target) {
        // The first word comes last, since its compare may leave the field base behind.
        if let Some(second) = &self.layout.second_key {
            self.key = second;
            self.word_falling_through(key.second, miss);
            self.key = &self.layout.key;
        }
        self.word_falling_through(key.first, miss);
    }

    fn word_falling_through(&mut self, word: u64, miss: Target) {
        if self.admits == Admits::OnlyImmediates
            && let Some(tests) = tags::admitting_only(&self.key.immediates, word)
        {
            return self.immediates_falling_through(&tests, word, miss);
        }
        let [hit, last_jump] = [(); 2].map(|()| self.asm.label());
        self.immediates(
            &self.key.immediates,
            |key| key == word,
            |_, is_unequal, is_hit| match is_hit {
                true => Target::Label(hit),
                // The guard's own jump is then taken too, and is nearer.
                false if is_unequal => Target::Label(last_jump),
                false => miss,
            },
        );
        let check = self.checks(&[(word, Outcome::Miss)]);
        self.asm.bind(last_jump);
        match check {
            Some(_) => self.asm.jump_if(Condition::NOT_EQUAL, miss),
            None => self.asm.jump(miss),
        }
        self.asm.bind(hit);
        self.is_untagged = false;
        self.has_field_base &= self.key.immediates.iter().all(|immediate| immediate.key != word);
    }

    /// A guard that loads no class. `tests` are from [`tags::admitting_only`].
    fn immediates_falling_through(&mut self, tests: &[key::Immediate], word: u64, miss: Target) {
        let hit = self.asm.label();
        let target = |_: &mut Self, _, is_hit| if is_hit { Target::Label(hit) } else { miss };
        self.immediates(tests, |key| key == word, target);
        self.asm.bind(hit);

        // The tests may have opened a NaN box, but not for a receiver that jumped here from among them.
        let is_untagged = std::mem::take(&mut self.is_untagged);
        let base = &self.layout.field_base;
        self.has_field_base = is_untagged
            && tests.iter().all(|test| test.key != word)
            && base.argument == self.key.path.argument
            && base.steps == self.key.path.steps[..1];
    }

    /// Emits the chain up to its last branch, and returns that branch's condition and outcome.
    pub(super) fn checks(&mut self, arms: &[Arm]) -> Option<(Condition, Outcome)> {
        self.has_field_base = false;
        let mut chain = Chain::new(&self.key.path.steps, arms);
        let (mut check, mut outcome) = chain.next()?;
        let mut word = self.word(&chain);
        loop {
            let passed = self.check(&mut word, check, chain.is_finished());
            let Some(next) = chain.next() else {
                self.has_field_base = self.is_at_field_base(&chain, &word, check);
                return Some((passed, outcome));
            };
            self.branch(passed, outcome);
            (check, outcome) = next;
        }
    }

    /// Whether `first` has the field base after `check` of `word`, which it does as the key's object.
    fn is_at_field_base(&self, chain: &Chain<'_>, word: &Word, check: Check) -> bool {
        let (base, Check::Equal(value)) = (&self.layout.field_base, check) else { return false };
        let [steps @ .., Step::Load { offset, .. }] = chain.steps else { return false };
        // A wide constant may have taken the register, and an addition may have been put off.
        let is_disturbed =
            word.width == Width::Bits64 && small(value).is_none() && self.second_is_taken;
        matches!(steps.last(), Some(Step::And(_) | Step::Load { .. }))
            && word.operand == Memory(self.first, *offset)
            && !is_disturbed
            && (self.key.path.argument, steps) == (base.argument, &base.steps[..])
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
