//! An action's loads come after the key's (rule `key-before-action`).

use std::sync::Arc;

use picache::model::loom::sync::atomic::{AtomicU64, Ordering};
use picache::{Action, Ending, Engine, Key, model};

use crate::vm::SELECTOR;

const EMPTY: u64 = 1;
const POINT: u64 = 2;

struct Object {
    shape: AtomicU64,
    slot: AtomicU64,
}

/// Loom cannot see the load that `Family::run` makes, so the model loads the slot itself straight
/// afterwards. A test in `stubs/run.rs` checks that the fence is before the action's own loads too.
#[test]
fn running_an_action_against_an_added_property() {
    model::check(|| {
        let family = Engine::new().unwrap().family(Key::arg(0), |miss| match miss.key() {
            POINT => Action::field64(0),
            _ => Action::constant(0),
        });
        let family = family.build().unwrap();
        // The site has both cases already, since the locks of a miss could order the threads.
        let site = family.site(SELECTOR);
        site.lookup(EMPTY);
        site.lookup(POINT);

        let object = Arc::new(Object { shape: AtomicU64::new(EMPTY), slot: AtomicU64::new(0) });
        let shared = Arc::clone(&object);
        let adder = model::spawn(move || {
            shared.slot.store(42, Ordering::Relaxed);
            shared.shape.store(POINT, Ordering::Release);
        });
        let reader = model::spawn(move || {
            let action = site.lookup(object.shape.load(Ordering::Relaxed));
            let field = 7_u64;
            // SAFETY: the action loads nothing but `field`.
            let ending = unsafe { family.run(action, &mut [&raw const field as u64], &[]) };
            if ending.unwrap() == Ending::Return(Some(field)) {
                assert_eq!(object.slot.load(Ordering::Relaxed), 42, "a new shape with an old slot");
            }
        });
        adder.join().unwrap();
        reader.join().unwrap();
    });
}
