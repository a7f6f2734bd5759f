//! An inline slot that is sized for one case holds every case whose numbers have no more bits, on
//! both ISAs.

use fastrand::Rng;

use super::isa::{self, Isa};
use super::random::{self, pick};
use super::scenario::Scenario;
use super::seeds;
use super::space::Space;
use crate::arch::{aarch64, x86_64};
use crate::stubs::action::{Action, Handler};
use crate::stubs::key::{KeyLayout, Keys};
use crate::stubs::plan::Layout;
use crate::stubs::slot::{Admits, Fallback, InlineCase, SlotPlace, SlotStep};

const SEEDS: u64 = 600;
/// How many smaller cases are tried in each slot.
const CASES: usize = 48;

/// Sizes a slot for the first case, checks that it holds each of the others, and returns how many
/// of its bytes none of them needed. `None` if the handler has too many forms to measure.
type SpareBytes = fn(&Layout, InlineCase, &[(InlineCase, Fallback)]) -> Option<usize>;

/// The [`SpareBytes`] of a backend. The backends have the same methods, but share no trait.
macro_rules! spare_bytes {
    ($backend:ident) => {
        |layout, largest, cases| {
            let mut lowering = $backend::lower::Lowering::new(layout.clone().into());
            let room = lowering.longest_slot(largest)?;
            let mut longest = 0;
            for &(case, fallback) in cases {
                let body = &[SlotStep::Case { case, admits: Admits::OnlyImmediates }];
                let place =
                    SlotPlace { start: 0, len: room, fallback, can_change_whole_gate: true };
                assert!(
                    lowering.lower_slot(body, place).is_some(),
                    "{room} bytes for {largest:x?} do not hold {case:x?} in {layout:x?}\n{}",
                    $backend::disassemble(lowering.bytes(), 0)
                );
                longest = longest.max(lowering.shortest_slot(body, fallback, 0));
            }
            Some(room - longest)
        }
    };
}

const BACKENDS: [(Isa, SpareBytes); 2] =
    [(isa::X86_64, spare_bytes!(x86_64)), (isa::AARCH64, spare_bytes!(aarch64))];

#[test]
#[cfg_attr(target_arch = "aarch64", ignore = "it is the same on every host, and slow under QEMU")]
fn a_slot_holds_every_smaller_case() {
    let space = Space::new();
    let seeds = seeds(SEEDS);
    for (isa, spare_bytes) in BACKENDS {
        let mut filled = 0;
        for seed in seeds.clone() {
            space.reset();
            let rng = &mut Rng::with_seed(seed);
            let Scenario { layout, mut handlers, .. } = Scenario::random_for(&isa, rng, &space);
            handlers.retain(|&id| layout.handlers.program(id).target.is_none());
            handlers.push(pick(rng, &[Handler::CONSTANT, Handler::FIELD32, Handler::FIELD64]));

            let second = if layout.second_key.is_some() { random::word(rng) } else { 0 };
            let keys = Keys { first: random::word(rng), second };
            let words = [random::word(rng), random::word(rng)];
            let action =
                Action { handler: pick(rng, &handlers), offset: random::offset(rng), words };
            let largest = InlineCase { key: Some(keys), action };

            let mut cases = vec![(largest, Fallback::Next), (largest, Fallback::At(0))];
            for _ in 0..CASES {
                let fallback = pick(rng, &[Fallback::Next, Fallback::At(0)]);
                cases.push((smaller_case(rng, &layout, keys, action), fallback));
            }
            filled += u64::from(spare_bytes(&layout, largest, &cases) == Some(0));
        }
        // The length is not merely generous: most slots are filled to the last byte by some case.
        assert!(filled > seeds.end * 3 / 4, "only {filled} slots were filled, for seeds {seeds:?}");
    }
}

#[test]
fn a_key_that_is_a_tag_in_a_register_is_not_measured_as_zero() {
    for (isa, spare_bytes) in BACKENDS {
        let mut layout = Layout::bare(isa.abi.registers());
        layout.registers.tags = vec![(isa.abi.names.len() as u8 - 4, 1)];
        let case = InlineCase { key: Some(1.into()), action: Action::constant(5) };
        assert_eq!(
            spare_bytes(&layout, case, &[(case, Fallback::Next), (case, Fallback::At(0))]),
            Some(0)
        );
    }
}

/// A case with the handler of `action`, and numbers with no more bits than `keys` and `action`
/// have.
fn smaller_case(rng: &mut Rng, layout: &Layout, keys: Keys, action: Action) -> InlineCase {
    let first = smaller_key(rng, &layout.key, keys.first);
    let second = layout.second_key.as_ref().map_or(0, |key| smaller_key(rng, key, keys.second));
    let is_bound = rng.u8(..16) == 0;
    let words = action.words.map(|word| smaller_word(rng, word));
    let action = Action { words, offset: smaller_offset(rng, action.offset), ..action };
    InlineCase { key: (!is_bound).then_some(Keys { first, second }), action }
}

/// A key with no more bits than `largest`. It is often that of an immediate.
fn smaller_key(rng: &mut Rng, layout: &KeyLayout, largest: u64) -> u64 {
    let of_immediate = rng.choice(&layout.immediates).map(|immediate| immediate.key);
    match of_immediate {
        Some(key) if key.leading_zeros() >= largest.leading_zeros() && rng.bool() => key,
        _ => smaller_word(rng, largest),
    }
}

/// A word with no more bits than `largest`.
fn smaller_word(rng: &mut Rng, largest: u64) -> u64 {
    let ones = u64::MAX.checked_shr(largest.leading_zeros()).unwrap_or(0);
    let choices = [0, ones, rng.u64(..), rng.u64(..), rng.u64(..) & !7, random::word(rng)];
    pick(rng, &choices) & ones
}

/// An offset of either sign with no more bits than `largest`.
fn smaller_offset(rng: &mut Rng, largest: i32) -> i32 {
    let magnitude = if largest < 0 { !largest } else { largest };
    let offset = smaller_word(rng, magnitude as u64) as i32;
    if largest != 0 && rng.bool() { !offset } else { offset }
}
