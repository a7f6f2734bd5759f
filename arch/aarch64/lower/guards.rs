//! A stub's main path: immediates, the chain of guards, and what follows it.

use super::{Emitter, WORK};
use crate::arch::aarch64::encode::{self, Condition, Op, Reg, Target};
use crate::arch::chain::{Check, Checks};
use crate::arch::outcome::{Arm, Outcome, arms, probed, reads_receiver};
use crate::arch::tags;
use crate::stubs::key::Keys;
use crate::stubs::plan::{Admits, Fallback, InlineCase, Otherwise};

/// A guard that hops over its own `B` costs every later guard a taken branch, and one whose `B` is
/// out of line costs itself one. Up to this many guards, hopping is no worse on average.
const HOPPING_GUARDS: usize = 3;

impl Emitter<'_> {
    pub(super) fn stub(&mut self) {
        let plan = self.plan;
        let bound =
            if let Otherwise::Action(action) = plan.otherwise { Some(action) } else { None };
        let actions = plan.guards.iter().map(|guard| guard.action).chain(bound);
        self.keeps_first_word = self.must_keep_first_word(actions);
        self.is_keyed = reads_receiver(plan, self.tables);
        match self.layout.second_key {
            Some(_) => self.switch_on_first_word(),
            None => self.dispatch_one_word(),
        }
        self.emit_deferred();
    }

    fn dispatch_one_word(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        if self.is_keyed {
            self.test_immediates(
                &self.key_layout.immediates,
                |key| Outcome::of_immediate(plan, key),
                Self::branch,
            );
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
            if otherwise == Outcome::Miss && self.direct_address(passed, outcome).is_none() {
                self.branch(passed.inverted(), Outcome::Miss);
                return self.fall_into(outcome);
            }
            self.branch(passed, outcome);
        }
        self.fall_into(otherwise);
    }

    /// Emits the body of an inline slot: a guard, and then a handler that runs on into the VM's
    /// code.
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
        self.keeps_first_word = self.must_keep_first_word([action].into_iter());
        self.is_keyed = key.is_some();
        if let Some(key) = key {
            self.guard_falling_through(key, miss);
        }
        self.fall_into(Outcome::Action(action, None));
        if fallback == Fallback::Next {
            // A hit steps over the call.
            self.asm.emit(encode::branch(None, 8).expect("two instructions ahead"));
        }
        self.asm.bind(end);
    }

    /// Returns the entry's offset. A relay is a `B` in front of it, for a miss entry that
    /// conditional branches do not reach.
    pub(super) fn prefix(&mut self, key: Keys, with_relay: bool) -> usize {
        let mut miss = Target::Address(self.miss);
        if with_relay {
            let relay = self.asm.label();
            self.asm.bind(relay);
            self.asm.jump(miss);
            miss = Target::Label(relay);
        }
        let entry = self.asm.bytes().len();
        self.guard_falling_through(key, miss);
        entry
    }

    fn guard_falling_through(&mut self, key: Keys, miss: Target) {
        self.word_falling_through(key.first, miss);
        if let Some(second) = &self.layout.second_key {
            self.key_layout = second;
            self.word_falling_through(key.second, miss);
        }
    }

    fn word_falling_through(&mut self, word: u64, miss: Target) {
        let short_guard = match self.admits {
            Admits::OnlyImmediates => tags::admitting_only(&self.key_layout.immediates, word),
            Admits::WholeKey => None,
        };
        let hit = self.asm.label();
        self.test_immediates(
            short_guard.as_ref().unwrap_or(&self.key_layout.immediates),
            |found| found == word,
            |emitter, accepted, is_hit| {
                emitter.asm.jump_if(accepted, if is_hit { Target::Label(hit) } else { miss });
            },
        );
        // A receiver that gets past a short guard's tests is a hit, so no class is loaded.
        if short_guard.is_none() {
            match self.emit_checks(&[Arm { key: word, outcome: Outcome::Miss }]) {
                Some((passed, _)) => self.asm.jump_if(passed.inverted(), miss),
                None => self.asm.jump(miss),
            }
        }
        self.asm.bind(hit);
    }

    /// Emits the chain up to its last branch, and returns that branch's condition and outcome.
    pub(super) fn emit_checks(&mut self, arms: &[Arm]) -> Option<(Condition, Outcome)> {
        let path = &self.key_layout.path;
        let chain = Checks::new(&path.steps, arms);
        if chain.is_finished() {
            return None;
        }
        let word = self.follow(self.argument(path.argument), chain.steps);
        let mut word = self.in_register(word);
        if self.keeps_first_word && std::ptr::eq(self.key_layout, &self.layout.key) {
            self.asm.mov(self.temp2, word);
        }
        let mut pending = None;
        for (check, outcome) in chain {
            match pending {
                Some((passed, outcome)) if arms.len() <= HOPPING_GUARDS => {
                    self.branch_or_hop(passed, outcome);
                }
                Some((passed, outcome)) => self.branch(passed, outcome),
                None => {}
            }
            pending = Some((self.check(&mut word, check), outcome));
        }
        pending
    }

    fn check(&mut self, word: &mut Reg, check: Check) -> Condition {
        match check {
            Check::Equal(value) => self.test_equal(*word, value),
            Check::Rebase { by, span } => {
                self.asm.op(Op::Subs, WORK, *word, by, self.temp);
                *word = WORK;
                if span == 0 {
                    return Condition::EQUAL;
                }
                self.compare(WORK, span);
                Condition::LOWER_OR_SAME
            }
        }
    }

    fn branch_or_hop(&mut self, passed: Condition, outcome: Outcome) {
        match outcome.address(self.miss) {
            Some(address)
                if self.direct_address(passed, outcome).is_none()
                    && encode::branch(None, self.distance(address).wrapping_sub(4)).is_some() =>
            {
                let next = self.asm.label();
                self.asm.jump_if(passed.inverted(), Target::Label(next));
                self.asm.jump(Target::Address(address));
                self.asm.bind(next);
            }
            _ => self.branch(passed, outcome),
        }
    }
}
