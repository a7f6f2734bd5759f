//! Step 6: a collector frees the classes that no object needs, and moves the others.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering;

use picache::{Engine, Error, Family, WordRole};

use crate::step3_compile::compile;
use crate::step4_property::{Getter, Setter, get_family, set_family};
use crate::step5_threads::Running;
use crate::vm::{AGE, BIRD, DOG, Object, Vm};

impl Vm {
    /// Keeps only the classes that these objects need, and slides them to the front of the list.
    /// Returns the new number of each class that is kept, by its old number.
    fn compact_classes(&self, objects: &[&Object]) -> HashMap<u64, u64> {
        let mut classes = self.classes.lock().unwrap();
        let mut live = BTreeSet::new();
        for object in objects {
            let mut next = Some(object.class());
            while let Some(class) = next {
                live.insert(class);
                next = classes[class as usize].parent;
            }
        }
        let forwarding: HashMap<u64, u64> = live.into_iter().zip(0..).collect();

        for (old_number, mut class) in (0..).zip(std::mem::take(&mut *classes)) {
            if forwarding.contains_key(&old_number) {
                class.parent = class.parent.map(|parent| forwarding[&parent]);
                classes.push(class);
            }
        }
        for object in objects {
            object.class.store(forwarding[&object.class()], Ordering::Relaxed);
        }
        forwarding
    }
}

/// Collects classes, and brings the caches up to date.
///
/// # Safety
/// Every other thread holds `running` while it uses a site or compiled code.
unsafe fn collect(
    vm: &Vm,
    objects: &[&Object],
    families: &[&Family],
    running: &Running,
) -> Result<(), Error> {
    let _world_is_stopped = running.write().unwrap();
    let forwarding = vm.compact_classes(objects);
    let moved = |role, word| match role {
        WordRole::Key => forwarding.get(&word).copied(), // `None` says that the class has died.
        _ => Some(word),
    };
    for family in families {
        // SAFETY: the world is stopped.
        unsafe { family.relocate(moved) }?;
    }
    let engine = families[0].engine();
    // SAFETY: every thread is at a safepoint already, so there is nothing to wait for.
    unsafe { engine.reclaim(engine.epoch()?) }
}

pub fn run() -> Result<(), Error> {
    let vm = Vm::new();
    let engine = Engine::new()?;
    let gets = get_family(&engine, &vm)?;
    let sets = set_family(&engine, &vm)?;
    let get_site = gets.site(AGE);
    let get_code = compile(&get_site)?;
    let set_code = compile(&sets.site(AGE))?;
    // SAFETY: each function takes what its family's actions use, and its code outlives the calls.
    let get_age: Getter = unsafe { get_code.start().cast() };
    // SAFETY: as above.
    let set_age: Setter = unsafe { set_code.start().cast() };

    let dog = Object::new(DOG);
    let bird = Object::new(BIRD);
    for (animal, age) in [(&dog, 8), (&bird, 2)] {
        set_age(animal, age);
        assert_eq!(get_age(animal), age);
    }
    assert_eq!(get_site.profile().cases.len(), 2);

    // Only the bird survives, and its class gets a new number.
    let old_class = bird.class();
    // SAFETY: there is no other thread.
    unsafe { collect(&vm, &[&bird], &[&gets, &sets], &Running::default()) }?;
    assert_ne!(bird.class(), old_class);

    // The dog's case has gone, and the bird's is still a hit.
    let misses = engine.stats().misses;
    assert_eq!(get_site.profile().cases.len(), 1);
    assert_eq!(get_age(&bird), 2);
    assert_eq!(engine.stats().misses, misses);
    Ok(())
}
