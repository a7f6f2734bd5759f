//! A moving collector: with the world stopped, classes and shapes get other keys.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use picache::{Error, Family, Fate, Report, WordRole};

use crate::heap::PLACES;
use crate::mutator;
use crate::property::Properties;
use crate::recovery::Recovery;
use crate::vm::{CLASSES, SELECTORS, Vm};

const RECLAIMS_PER_COLLECTION: usize = 8;

/// One collection, and the reclaims before the next.
pub fn cycle(
    vm: &Vm,
    properties: &Properties,
    recovery: &Recovery,
    random: &mut Rng,
) -> Result<(), Error> {
    vm.world.stopped(|| {
        // SAFETY: each other thread is between steps, between calls, or in a resolver or a callee.
        unsafe {
            move_classes(vm, random)?;
            properties.move_shapes(random)?;
            recovery.collect(random)
        }
    })?;
    vm.counts.relocations.fetch_add(1, Ordering::Relaxed);
    for _ in 0..RECLAIMS_PER_COLLECTION {
        mutator::reclaim(vm)?;
    }
    Ok(())
}

/// Relocates a family in which no word dies or grows old, so that a minor collection does as well as a
/// full one.
///
/// # Safety
/// The world is stopped.
pub unsafe fn relocate_either_way(
    family: &Family,
    moved: impl Fn(WordRole, u64) -> u64,
    random: &mut Rng,
) -> Result<Report, Error> {
    // SAFETY: the caller's promise is the same, and no word is ever said to be old.
    unsafe {
        if random.bool() {
            family.relocate(|role, word| Some(moved(role, word)))
        } else {
            family.relocate_young(|role, word| Fate::Young(moved(role, word)))
        }
    }
}

/// Where each of `places` goes: a few pairs swap, or all are shuffled.
pub fn permuted<T: Copy>(places: &[T], random: &mut Rng) -> Vec<T> {
    let mut moved = places.to_vec();
    match random.usize(..4) {
        0 => random.shuffle(&mut moved),
        swaps => {
            for _ in 0..swaps {
                moved.swap(random.usize(..places.len()), random.usize(..places.len()));
            }
        }
    }
    moved
}

/// # Safety
/// The world is stopped.
unsafe fn move_classes(vm: &Vm, random: &mut Rng) -> Result<(), Error> {
    let heap = &vm.heap;
    let words = |class| {
        let tokens = (0..SELECTORS).map(|selector| (WordRole::Token, heap.token(class, selector)));
        Vec::from_iter(tokens.chain([(WordRole::Key, heap.key(class))]))
    };
    let old = Vec::from_iter((0..CLASSES).flat_map(words));
    let classes = &heap.methods.classes;
    let new_places = permuted(&Vec::from_iter(0..PLACES), random);
    classes.move_to(&Vec::from_iter((0..CLASSES).map(|class| new_places[classes.place(class)])));
    let forwarded: HashMap<_, _> = old.into_iter().zip((0..CLASSES).flat_map(words)).collect();
    let moved = |role, word| match role {
        WordRole::Key | WordRole::Token => forwarded[&(role, word)].1,
        _ => word,
    };
    // SAFETY: the caller's promise is the same.
    let report = unsafe { relocate_either_way(&vm.family, moved, random) }?;
    assert!(report.sites.is_empty(), "no class died, but {report:?}");
    Ok(())
}
