//! A stub's main path: immediates, the chain of guards, and what follows it.

use super::Emitter;
use crate::arch::chain::{Check, Checks, as_i32};
use crate::arch::outcome::{Arm, Outcome, arms, probed, reads_receiver};
use crate::arch::tags;
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Memory, Register};
use crate::arch::x86_64::encode::{Condition, MachineOperand, Op, Target};
use crate::stubs::key::{self, Keys, Step, Width};
use crate::stubs::plan::{Admits, Fallback, InlineCase, Otherwise};

/// What a chain compares: a register, or memory that has not been loaded yet.
struct ChainOperand {
    operand: MachineOperand,
    width: Width,
}

impl Emitter<'_> {
    pub(super) fn stub(&mut self) {
        match self.layout.second_key {
            Some(_) => self.switch_on_first_word(),
            None => self.dispatch_one_word(),
        }
        self.emit_deferred();
    }

    fn dispatch_one_word(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        if reads_receiver(plan, tables) {
            let outcome = |key| Outcome::of_immediate(plan, key);
            self.test_immediates(&self.key_layout.immediates, outcome, |emitter, _, outcome| {
                emitter.target(outcome)
            });
        }
        let last_check = self.emit_checks(&arms(plan.guards));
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
            self.try_vtables(route, plan.remainder);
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
            if otherwise == Outcome::Miss && self.direct_address(outcome).is_none() {
                self.branch(passed.inverted(), Outcome::Miss);
                return self.fall_into(outcome);
            }
            self.branch(passed, outcome);
        }
        self.has_field_base = false;
        self.fall_into(otherwise);
    }

    /// Emits the body of an inline slot: a guard, and then a handler that runs on into the VM's
    /// code.
    ///
    /// ```text
    /// cmp  dword [rdi + 4], 7
    /// jne  call
    /// mov  rax, [rdi + 16]
    /// ```
    pub(super) fn slot_body(
        &mut self,
        case: Option<InlineCase>,
        admits: Admits,
        fallback: Fallback,
    ) {
        let Some(InlineCase { key, action }) = case else { return };
        self.is_slot_body = true;
        self.admits = admits;
        let end = self.asm.label();
        let miss = fallback.address().map_or(Target::Label(end), Target::Address);
        if let Some(key) = key {
            self.guard_falling_through(key, miss);
        }
        self.fall_into(Outcome::Action(action, None));
        if fallback == Fallback::Next {
            self.asm.swallow_call();
        }
        self.asm.bind(end);
    }

    pub(super) fn guard_falling_through(&mut self, key: Keys, miss: Target) {
        // The first word comes last, since its compare may leave the field base behind.
        if let Some(second) = &self.layout.second_key {
            self.key_layout = second;
            self.word_falling_through(key.second, miss);
            self.key_layout = &self.layout.key;
        }
        self.word_falling_through(key.first, miss);
    }

    fn word_falling_through(&mut self, word: u64, miss: Target) {
        if self.admits == Admits::OnlyImmediates
            && let Some(tests) = tags::admitting_only(&self.key_layout.immediates, word)
        {
            return self.immediates_falling_through(&tests, word, miss);
        }
        let [hit, last_jump] = [(); 2].map(|()| self.asm.label());
        self.test_immediates(
            &self.key_layout.immediates,
            |key| key == word,
            |_, is_unequal, is_hit| match is_hit {
                true => Target::Label(hit),
                // The guard's own jump is then taken too, and is nearer.
                false if is_unequal => Target::Label(last_jump),
                false => miss,
            },
        );
        let check = self.emit_checks(&[Arm { key: word, outcome: Outcome::Miss }]);
        self.asm.bind(last_jump);
        match check {
            Some(_) => self.asm.jump_if(Condition::NOT_EQUAL, miss),
            None => self.asm.jump(miss),
        }
        self.asm.bind(hit);
        self.is_untagged = false;
        self.has_field_base &=
            self.key_layout.immediates.iter().all(|immediate| immediate.key != word);
    }

    /// A guard that loads no class. `tests` are from [`tags::admitting_only`].
    fn immediates_falling_through(&mut self, tests: &[key::Immediate], word: u64, miss: Target) {
        let hit = self.asm.label();
        let target = |_: &mut Self, _, is_hit| if is_hit { Target::Label(hit) } else { miss };
        self.test_immediates(tests, |key| key == word, target);
        self.asm.bind(hit);

        // The tests may have opened a NaN box, but not for a receiver that jumped here from among them.
        let is_untagged = std::mem::take(&mut self.is_untagged);
        let base = &self.layout.field_base;
        self.has_field_base = is_untagged
            && tests.iter().all(|test| test.key != word)
            && base.argument == self.key_layout.path.argument
            && base.steps == self.key_layout.path.steps[..1];
    }

    /// Emits the chain up to its last branch, and returns that branch's condition and outcome.
    pub(super) fn emit_checks(&mut self, arms: &[Arm]) -> Option<(Condition, Outcome)> {
        self.has_field_base = false;
        let mut chain = Checks::new(&self.key_layout.path.steps, arms);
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

    /// Whether `work` has the field base after `check` of `word`, which it does as the key's object.
    fn is_at_field_base(&self, chain: &Checks<'_>, word: &ChainOperand, check: Check) -> bool {
        let (base, Check::Equal(value)) = (&self.layout.field_base, check) else { return false };
        let [steps @ .., Step::Load { offset, .. }] = chain.steps else { return false };
        // A wide constant may have taken the register, and an addition may have been put off.
        let is_disturbed =
            word.width == Width::Bits64 && as_i32(value).is_none() && self.temp_is_taken;
        matches!(steps.last(), Some(Step::And(_) | Step::Load { .. }))
            && word.operand == Memory(self.work, *offset)
            && !is_disturbed
            && (self.key_layout.path.argument, steps) == (base.argument, &base.steps[..])
    }

    fn word(&mut self, chain: &Checks<'_>) -> ChainOperand {
        let (receiver, steps) = self.start_key(chain.steps);
        let operand = if let [steps @ .., Step::Load { offset, .. }] = steps {
            let object = self.follow(receiver, steps);
            self.memory(object, (*offset).into())
        } else {
            let word = self.follow(receiver, steps);
            Register(self.in_register(word))
        };
        ChainOperand {
            operand,
            width: if chain.is_narrow() { Width::Bits32 } else { Width::Bits64 },
        }
    }

    fn check(&mut self, word: &mut ChainOperand, check: Check, is_last: bool) -> Condition {
        let work = Register(self.work);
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
                    word.operand = work;
                } else {
                    self.load_word(word);
                    self.asm.op(Op::Add, word.width, work, Immediate(by.wrapping_neg() as i32));
                }
                if span == 0 {
                    return Condition::EQUAL;
                }
                self.compare(word.width, work, span);
                Condition::BELOW_OR_EQUAL
            }
        }
    }

    fn load_word(&mut self, word: &mut ChainOperand) {
        let work = Register(self.work);
        if word.operand != work {
            self.asm.op(Op::Mov, word.width, work, word.operand);
            word.operand = work;
        }
    }
}
