//! A stub's main path: the tests for immediates, the chain of guards, and what follows the chain.
//!
//! ```text
//! test dil, 1               an immediate goes straight to its outcome
//! jne  miss
//! mov  r10d, [rdi + 4]      the key
//! cmp  r10d, 7              a guard for each case
//! je   first_callee
//! cmp  r10d, 9
//! je   second_callee
//! jmp  miss                 or the VM's tables, and the probes
//! ```

use super::Emitter;
use crate::arch::chain::{Check, Checks, as_i32};
use crate::arch::outcome::{Arm, Outcome, arms, probed, reads_receiver};
use crate::arch::x86_64::encode::MachineOperand::{Immediate, Memory, Register};
use crate::arch::x86_64::encode::{JumpCondition, MachineOperand, Op};
use crate::stubs::key::{Step, Width};
use crate::stubs::plan::{Otherwise, Plan};
use crate::stubs::table::Probe;

/// Where the word is that a chain compares: in a register, or in memory if it has not been loaded.
struct ChainOperand {
    operand: MachineOperand,
    width: Width,
}

/// The last check of a chain, which has set the flags but has not been branched on. Which way to
/// branch depends on what follows the chain.
#[derive(Clone, Copy)]
pub(super) struct LastCheck {
    /// The condition under which the check has passed.
    passed: JumpCondition,
    outcome: Outcome,
}

impl<'a> Emitter<'a> {
    /// Emits a whole stub.
    pub(super) fn stub(&mut self, plan: Plan<'a>, tables: &'a [Probe]) {
        self.plan = plan;
        self.tables = tables;
        match self.layout.second_key {
            Some(_) => self.switch_on_first_word(),
            None => self.dispatch_one_word(),
        }
        self.emit_deferred();
    }

    /// Emits the main path of a stub whose keys have one word.
    fn dispatch_one_word(&mut self) {
        let Emitter { plan, tables, .. } = *self;
        if reads_receiver(plan, tables) {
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
        self.field_base = None;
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
            if otherwise == Outcome::Miss && self.direct_address(outcome).is_none() {
                self.branch(passed.inverted(), Outcome::Miss);
                return self.fall_into(outcome);
            }
            self.branch(passed, outcome);
        }
        self.field_base = None;
        self.fall_into(otherwise);
    }

    /// Emits the chain for `arms`, all but its last branch. Returns `None` if no object can match
    /// any arm, in which case nothing is emitted.
    pub(super) fn emit_checks(&mut self, arms: &[Arm]) -> Option<LastCheck> {
        self.field_base = None;
        let mut chain = Checks::new(&self.key_layout.path.steps, arms);
        let (mut check, mut outcome) = chain.next()?;
        let mut word = self.compute_chain_operand(&chain);
        loop {
            let passed = self.check(&mut word, check, chain.is_finished());
            let Some(next) = chain.next() else {
                self.field_base = self.is_at_field_base(&chain, &word, check).then_some(self.work);
                return Some(LastCheck { passed, outcome });
            };
            self.branch(passed, outcome);
            (check, outcome) = next;
        }
    }

    /// Whether `work` holds the field base after `check` of `word`. It does if the key is compared
    /// in memory, at an offset from an object whose path is that of the field base.
    fn is_at_field_base(&self, chain: &Checks<'_>, word: &ChainOperand, check: Check) -> bool {
        let Check::Equal(value) = check else { return false };
        let [to_object @ .., Step::Load { offset, .. }] = chain.steps else { return false };
        let base = &self.layout.field_base;
        let is_same_path =
            base.argument == self.key_layout.path.argument && base.steps == to_object;
        // An addition may have been put off, and then `work` does not hold the object itself.
        let is_in_work = !to_object.is_empty() && word.operand == Memory(self.work, *offset);
        // To compare with a literal, the key has been loaded into `work`.
        let is_overwritten =
            word.width == Width::Bits64 && as_i32(value).is_none() && self.temp_is_taken;
        is_same_path && is_in_work && !is_overwritten
    }

    /// Emits the steps to the word that `chain` compares. A last load is left for the compare to
    /// do.
    fn compute_chain_operand(&mut self, chain: &Checks<'_>) -> ChainOperand {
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

    /// Emits one check, and returns the condition under which it has passed. A word that later
    /// checks need too is loaded first.
    fn check(&mut self, word: &mut ChainOperand, check: Check, is_last: bool) -> JumpCondition {
        let work = Register(self.work);
        match check {
            Check::Equal(value) => {
                if !is_last && !matches!(word.operand, Register(_)) {
                    self.load_word(word);
                }
                self.compare(word.width, word.operand, value);
                JumpCondition::EQUAL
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
                    return JumpCondition::EQUAL;
                }
                self.compare(word.width, work, span);
                JumpCondition::BELOW_OR_EQUAL
            }
        }
    }

    /// Moves the chain's word to `work`, unless it is there.
    fn load_word(&mut self, word: &mut ChainOperand) {
        let work = Register(self.work);
        if word.operand != work {
            self.asm.op(Op::Mov, word.width, work, word.operand);
            word.operand = work;
        }
    }
}
