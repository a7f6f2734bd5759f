//! A stub's main path: the tests for immediates, the chain of guards, and what follows the chain.
//!
//! ```text
//! tbnz w0, #0, miss         an immediate goes straight to its outcome
//! ldr  w17, [x0, #4]        the key
//! cmp  x17, #7              a guard for each case
//! b.eq first_callee
//! cmp  x17, #9
//! b.eq second_callee
//! b    miss                 or the VM's tables, and the probes
//! ```

use super::{Emitter, WORK};
use crate::arch::aarch64::encode::{self, JumpCondition, JumpTarget, Op, Reg};
use crate::arch::chain::{Check, Checks};
use crate::arch::outcome::{Arm, Outcome, arms, probed, reads_receiver};
use crate::stubs::plan::{Otherwise, Plan};
use crate::stubs::table::Probe;

/// The most guards in a chain whose guards may *hop*.
///
/// A conditional branch reaches only 1 MiB, so a guard needs a `B` for a callee that is further
/// away. If the guard hops over that `B` when it fails, every later guard costs a taken branch
/// more. If the `B` is out of line, only this guard does. With so few guards, hopping is no worse
/// on average.
const HOPPING_GUARDS: usize = 3;

/// A check that has been emitted, but has not been branched on. For the last in a chain, which way
/// to branch depends on what follows the chain.
#[derive(Clone, Copy)]
pub(super) struct LastCheck {
    /// The condition under which the check has passed.
    pub passed: JumpCondition,
    outcome: Outcome,
}

impl<'a> Emitter<'a> {
    /// Emits a whole stub.
    pub(super) fn stub(&mut self, plan: Plan<'a>, tables: &'a [Probe]) {
        self.plan = plan;
        self.tables = tables;
        let bound =
            if let Otherwise::Action(action) = plan.otherwise { Some(action) } else { None };
        let actions = plan.cases.iter().map(|case| case.action).chain(bound);
        self.keeps_first_word = self.must_keep_first_word(actions);
        self.is_keyed = reads_receiver(plan, tables);
        match self.layout.second_key {
            Some(_) => self.switch_on_first_word(),
            None => self.dispatch_one_word(),
        }
        self.emit_deferred();
    }

    /// Emits the main path of a stub whose keys have one word.
    fn dispatch_one_word(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        if self.is_keyed {
            self.branch_on_immediates(|key| Outcome::of_immediate(plan, key));
        }
        let last_check = self.emit_checks(&arms(plan.cases));
        match Outcome::after_guards(plan, tables) {
            Outcome::Unguarded => {
                if let Some(LastCheck { passed, outcome }) = last_check {
                    self.branch(passed, outcome);
                }
                self.route_and_probe();
            }
            otherwise => self.end_chain(last_check, otherwise),
        }
    }

    /// Emits the way of an object that no guard has matched: the VM's table if the plan has a
    /// route, then the hashed tables, and then the miss.
    pub(super) fn route_and_probe(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        if let Otherwise::Megamorphic(route) = plan.otherwise {
            self.miss_if_sampling();
            self.try_vtables(route, plan.remainder);
            self.probe_all(probed(route, tables), plan.remainder);
        } else {
            self.load_key();
            self.probe_all(tables.iter(), None);
        }
    }

    /// Emits the last branch of a chain, and `otherwise` for a key that has passed no check.
    ///
    /// If such a key misses, and the last case needs code of its own, the branch is turned around.
    /// The hit then falls into that code, and takes no branch.
    pub(super) fn end_chain(&mut self, last_check: Option<LastCheck>, otherwise: Outcome) {
        if let Some(LastCheck { passed, outcome }) = last_check {
            if otherwise == Outcome::Miss && self.direct_address(passed, outcome).is_none() {
                self.branch(passed.inverted(), Outcome::Miss);
                return self.fall_into(outcome);
            }
            self.branch(passed, outcome);
        }
        self.fall_into(otherwise);
    }

    /// Emits the chain for `arms`, all but its last branch. Returns `None` if no object can match
    /// any arm, in which case nothing is emitted.
    pub(super) fn emit_checks(&mut self, arms: &[Arm]) -> Option<LastCheck> {
        let path = &self.key_layout.path;
        let chain = Checks::new(&path.steps, arms);
        if chain.is_finished() {
            return None;
        }
        let word = self.follow(self.argument(path.argument), chain.steps);
        let mut word = self.in_register(word);
        let is_first_word = std::ptr::eq(self.key_layout, &self.layout.key);
        if self.keeps_first_word && is_first_word {
            self.asm.mov(self.temp2, word);
        }
        let mut last_check = None;
        for (check, outcome) in chain {
            if let Some(LastCheck { passed, outcome }) = last_check {
                if arms.len() <= HOPPING_GUARDS {
                    self.branch_or_hop(passed, outcome);
                } else {
                    self.branch(passed, outcome);
                }
            }
            last_check = Some(LastCheck { passed: self.check(&mut word, check), outcome });
        }
        last_check
    }

    /// Emits one check of the register `word`, and returns the condition under which it has passed.
    fn check(&mut self, word: &mut Reg, check: Check) -> JumpCondition {
        match check {
            Check::Equal(value) => self.test_equal(*word, value),
            Check::Rebase { by, span } => {
                self.asm.op(Op::Subs, WORK, *word, by, self.temp);
                *word = WORK;
                if span == 0 {
                    return JumpCondition::EQUAL;
                }
                self.compare(WORK, span);
                JumpCondition::LOWER_OR_SAME
            }
        }
    }

    /// Branches to `outcome` if `passed` holds. If only a `B` reaches the outcome, emits one here,
    /// and hops over it otherwise.
    fn branch_or_hop(&mut self, passed: JumpCondition, outcome: Outcome) {
        if let Some(address) = outcome.address(self.miss)
            && self.direct_address(passed, outcome).is_none()
            && encode::branch(None, self.distance(address).wrapping_sub(4)).is_some()
        {
            let next = self.asm.label();
            self.asm.jump_if(passed.inverted(), JumpTarget::Label(next));
            self.asm.jump(JumpTarget::Address(address));
            self.asm.bind(next);
        } else {
            self.branch(passed, outcome);
        }
    }
}
