//! A generational collector. A minor collection moves the young classes, and a full one moves all.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use picache::{Error, Fate, WordRole};

use super::family::{CalmFamily, Class, KEYS};
use super::{Counts, Recovery};
use crate::collector::permuted;

/// One collection in this many is full.
const FULL_ODDS: u32 = 6;
/// Of the classes that a collection may move, one in this many dies. A young class takes its place.
const DEATH_ODDS: u32 = 12;
/// Of the young classes that survive a minor collection, one in this many becomes old.
const PROMOTION_ODDS: u32 = 3;

impl Recovery {
    /// # Safety
    /// The world is stopped.
    pub unsafe fn collect(&self, random: &mut Rng) -> Result<(), Error> {
        let is_minor = random.u32(..FULL_ODDS) > 0;
        for family in &self.families {
            let fates = move_classes(family, is_minor, random);
            // SAFETY: the caller's promise is the same, and a minor collection has moved no old class.
            unsafe { relocate(family, is_minor, &fates, &self.counts) }?;
        }
        self.counts.minor_collections.add(is_minor.into());
        Ok(())
    }
}

/// Gives the classes their new keys, and returns what has become of each old key.
fn move_classes(family: &CalmFamily, is_minor: bool, random: &mut Rng) -> HashMap<u64, Fate> {
    let is_pinned = |class: &&Class| is_minor && class.is_old.load(Relaxed);
    let (pinned, movable): (Vec<_>, Vec<_>) = family.classes.iter().partition(is_pinned);
    let pinned = pinned.iter().map(|class| class.key.load(Relaxed));
    let mut fates = HashMap::from_iter(pinned.map(|key| (key, Fate::Old(key))));
    let places = Vec::from_iter(KEYS.filter(|key| !fates.contains_key(key)));
    let forwarded: HashMap<_, _> = places.iter().copied().zip(permuted(&places, random)).collect();

    for class in movable {
        let old = class.key.load(Relaxed);
        let new = forwarded[&old];
        class.key.store(new, Relaxed);
        let fate = if random.u32(..DEATH_ODDS) == 0 {
            replace(class);
            Fate::Dead
        } else if is_minor && random.u32(..PROMOTION_ODDS) == 0 {
            class.is_old.store(true, Relaxed);
            Fate::Old(new)
        } else {
            Fate::Young(new)
        };
        fates.insert(old, fate);
    }
    fates
}

/// Makes `class` a young one, none of whose methods has been cached.
fn replace(class: &Class) {
    class.is_old.store(false, Relaxed);
    for versions in &class.methods {
        versions.oldest.store(versions.latest.fetch_add(1, Relaxed) + 1, Relaxed);
    }
}

/// # Safety
/// The world is stopped. If the collection `is_minor`, `fates` leaves each old key as it is.
unsafe fn relocate(
    family: &CalmFamily,
    is_minor: bool,
    fates: &HashMap<u64, Fate>,
    counts: &Counts,
) -> Result<(), Error> {
    // Only keys are addresses.
    let fate = |role, word| if role == WordRole::Key { fates[&word] } else { Fate::Old(word) };
    if !is_minor {
        let moved = |role, word| match fate(role, word) {
            Fate::Dead => None,
            Fate::Young(new) | Fate::Old(new) => Some(new),
        };
        // SAFETY: the caller's promise is the same.
        return unsafe { family.family.relocate(moved) }.map(drop);
    }
    let counted_fate = |role, word| {
        let fate = fate(role, word);
        match fate {
            Fate::Dead => counts.dead_keys.add(1),
            Fate::Young(new) if new != word => counts.moved_keys.add(1),
            Fate::Old(new) if new != word => counts.promoted_keys.add(1),
            Fate::Young(_) | Fate::Old(_) => {}
        }
        fate
    };
    // SAFETY: the caller's promise is the same.
    unsafe { family.family.relocate_young(counted_fate) }.map(drop)
}
