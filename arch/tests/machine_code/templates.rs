//! A lowering may keep templates, which must give the very bytes that it would have assembled.

use std::sync::Arc;

use fastrand::Rng;

use super::random::{self, pick};
use super::scenario::Scenario;
use super::space::Space;
use crate::address::CodePtr;
use crate::arch::host::lower::Lowering;
use crate::stubs::action::Action;
use crate::stubs::key::Keys;
use crate::stubs::plan::{CachedCase, OriginSource, Otherwise, Plan, Routine};

#[test]
fn what_was_lowered_before_makes_no_difference() {
    let space = Space::new();
    for seed in 0..250 {
        space.reset();
        let mut rng = Rng::with_seed(seed);
        let Scenario { layout, keys, answers, .. } = Scenario::random(&mut rng, &space);
        let layout = Arc::new(layout);
        let base = space.callee(3).next_multiple_of(4096);
        let mut used = Lowering::new(Arc::clone(&layout));
        for _ in 0..40 {
            // Keys, data and addresses are often equal, so that a hole could be mistaken for
            // another.
            let key = pick(&mut rng, &keys).first;
            let word = random::word(&mut rng);
            let key = pick(&mut rng, &[key, key, key, word, key & 0x7f, key & 0xffff]);
            let keys = Keys { first: key, ..pick(&mut rng, &keys) };
            let code = base + 16 * rng.u64(..9);
            let data = pick(&mut rng, &[word, key, 1, 0xff]);
            let actions = [
                Action::call(CodePtr(code)),
                Action::call_with(CodePtr(code), data),
                Action::constant(data),
            ];
            let action =
                if rng.bool() { pick(&mut rng, &actions) } else { pick(&mut rng, &answers) };
            let cases = &[CachedCase { key: keys, action, counter: None }];
            let plan = Plan { cases, otherwise: Otherwise::Miss, remainder: None };
            let origin = pick(&mut rng, &[OriginSource::ReturnAddress, OriginSource::Register]);
            let miss = base + 16 * rng.u64(..9);
            let at = base + 16 * rng.u64(..999);
            let room = pick(&mut rng, &[16, 32]);
            let prefix_and_stub = |lowering: &mut Lowering| {
                let prefix = lowering.lower_prefix(keys, origin, miss, code, room);
                let prefix = prefix.map(|prefix| prefix.bytes.to_vec());
                let stub = lowering.lower(Routine::Stub { plan, tables: &[], origin, miss }, at);
                (prefix, stub.to_vec())
            };
            let mut fresh = Lowering::new(Arc::clone(&layout));
            assert_eq!(
                prefix_and_stub(&mut used),
                prefix_and_stub(&mut fresh),
                "seed {seed}: {plan:x?}"
            );
        }
    }
}
