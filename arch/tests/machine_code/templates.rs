//! A lowering may keep templates, which must give the very bytes that it would have chosen.

use crate::address::CodePtr;
use std::sync::Arc;

use fastrand::Rng;

use super::random::{self, pick};
use super::scenario::Scenario;
use super::space::Space;
use crate::arch::host::lower::Lowering;
use crate::stubs::action::Action;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, Origin, Otherwise, Plan, Routine};

#[test]
fn what_was_lowered_before_makes_no_difference() {
    let space = Space::new();
    for seed in 0..250 {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let Scenario { layout, keys, answers, .. } = Scenario::random(&mut rng, &space);
        let (layout, at) = (Arc::new(layout), space.callee(3).next_multiple_of(4096));
        let mut used = Lowering::new(Arc::clone(&layout));
        for _ in 0..40 {
            let (key, word) = (pick(&mut rng, &keys).first, random::word(&mut rng));
            let key = pick(&mut rng, &[key, key, key, word, key & 0x7f, key & 0xffff]);
            let keys = Keys { first: key, ..pick(&mut rng, &keys) };
            let (code, data) = (at + 16 * rng.u64(..9), pick(&mut rng, &[word, key, 1, 0xff]));
            let actions = [
                Action::call(CodePtr(code)),
                Action::call_with(CodePtr(code), data),
                Action::constant(data),
            ];
            let action =
                if rng.bool() { pick(&mut rng, &actions) } else { pick(&mut rng, &answers) };
            let guards = &[CachedCase { key: keys, action, counter: None }];
            let plan = Plan { guards, otherwise: Otherwise::Miss, remainder: None };
            let origin = pick(&mut rng, &[Origin::ReturnAddress, Origin::Register]);
            let (miss, at) = (at + 16 * rng.u64(..9), at + 16 * rng.u64(..999));
            let room = pick(&mut rng, &[16, 32]);
            let [from_used, from_new] =
                [&mut used, &mut Lowering::new(Arc::clone(&layout))].map(|it| {
                    let prefix = it
                        .lower_prefix(keys, origin, miss, code, room)
                        .map(|prefix| prefix.bytes.to_vec());
                    (
                        prefix,
                        it.lower(Routine::Stub { plan, tables: &[], origin, miss }, at).to_vec(),
                    )
                });
            assert_eq!(from_used, from_new, "seed {seed}: {guards:x?}");
        }
    }
}
