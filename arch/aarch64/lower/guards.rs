//! A stub's main path: immediates, the chain of guards, and what follows it.

use super::{Emitter, FIRST};
use crate::arch::aarch64::encode::{self, Condition, Op, Reg, Target};
use crate::arch::chain::{Chain, Check, Outcome, probed, reads_receiver};
use crate::stubs::action::Exit;
use crate::stubs::plan::{Guard, Otherwise, Plan};
use crate::stubs::table::Probe;

/// A guard that hops over its own `B` costs every later guard a taken branch, and one whose `B` is
/// out of line costs itself one. Up to this many guards, hopping is no worse on average.
const HOPPING_GUARDS: usize = 3;

impl Emitter<'_> {
    pub(super) fn stub(&mut self, plan: Plan<'_>, tables: &[Probe]) {
        if reads_receiver(plan, tables) {
            self.immediates(|key| Outcome::of_immediate(plan, key), Self::branch);
        }
        let then_misses = plan.otherwise == Otherwise::Miss && tables.is_empty();
        match self.guards(plan.guards) {
            Some((passed, outcome)) if then_misses && self.direct(passed, outcome).is_none() => {
                self.branch(passed.inverted(), Outcome::Miss);
                self.fall_into(outcome);
                return self.emit_deferred();
            }
            Some((passed, outcome)) => self.branch(passed, outcome),
            None => {}
        }
        match plan.otherwise {
            Otherwise::Megamorphic(route) => {
                self.route(route, plan.remainder);
                self.probe_all(probed(route, tables), plan.remainder);
            }
            Otherwise::Exit(exit) => self.fall_into(Outcome::Exit(exit, plan.remainder)),
            Otherwise::Miss if tables.is_empty() => self.fall_into(Outcome::Miss),
            Otherwise::Miss => {
                self.load_key();
                self.probe_all(tables.iter(), None);
            }
        }
        self.emit_deferred();
    }

    /// Returns the entry's offset. A relay is a `B` in front of it, for a miss entry that
    /// conditional branches do not reach.
    pub(super) fn prefix(&mut self, key: u64, callee: u64, with_relay: bool) -> usize {
        let mut miss = Target::Address(self.miss);
        if with_relay {
            let relay = self.asm.label();
            self.asm.bind(relay);
            self.asm.jump(miss);
            miss = Target::Label(relay);
        }
        let (entry, hit) = (self.asm.bytes().len(), self.asm.label());
        self.immediates(
            |found| found == key,
            |emitter, accepted, is_hit| {
                emitter.asm.jump_if(accepted, if is_hit { Target::Label(hit) } else { miss });
            },
        );
        match self.guards(&[Guard { key, exit: Exit::Call { code: callee }, counter: None }]) {
            Some((passed, _)) => self.asm.jump_if(passed.inverted(), miss),
            None => self.asm.jump(miss),
        }
        self.asm.bind(hit);
        entry
    }

    /// Emits the chain up to its last branch, and returns that branch's condition and outcome.
    fn guards(&mut self, guards: &[Guard]) -> Option<(Condition, Outcome)> {
        let path = &self.layout.key.path;
        let chain = Chain::new(&path.steps, guards);
        if chain.is_finished() {
            return None;
        }
        let word = self.follow(self.argument(path.argument), chain.steps);
        let mut word = self.settle(word);
        let mut pending = None;
        for (check, outcome) in chain {
            match pending {
                Some((passed, outcome)) if guards.len() <= HOPPING_GUARDS => {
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
                self.asm.op(Op::Subs, FIRST, *word, by, self.second);
                *word = FIRST;
                if span == 0 {
                    return Condition::EQUAL;
                }
                self.compare(FIRST, span);
                Condition::LOWER_OR_SAME
            }
        }
    }

    fn branch_or_hop(&mut self, passed: Condition, outcome: Outcome) {
        match outcome.address(self.miss) {
            Some(address)
                if self.direct(passed, outcome).is_none()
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
