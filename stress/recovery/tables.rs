//! Lookups that tell when a table has hidden an answer, and when it has evicted one.

use std::sync::atomic::Ordering;

use picache::{Error, Site, SiteOptions};
use picache_testkit::port;

use super::Counts;
use super::family::{CLASSES, CalmFamily, Room, SELECTORS};
use crate::vm::Vm;

/// No other site has it, so that no other call shows one of its answers again.
pub const SELECTOR: usize = SELECTORS - 1;
/// An answer that is left alone for this many reclaims is hidden and then evicted.
const RECLAIMS_TO_EVICT: u64 = 66;

/// An answer that a lookup has found in the table.
#[derive(Clone, Copy)]
struct Sighting {
    version: u64,
    reclaims: u64,
}

/// It looks up the even classes all the time, and the odd ones only after a long wait.
pub struct TableUser {
    family: CalmFamily,
    /// A megamorphic site, whose peeks show what the table has not hidden. It counts between bursts, so
    /// that it has no trials.
    window: Site,
    sightings: [Option<Sighting>; CLASSES],
}

impl TableUser {
    pub fn new(family: &CalmFamily) -> Result<TableUser, Error> {
        let options = SiteOptions::new().limit(1).counting(true);
        let window = family.family.site_with(SELECTOR as u64, options)?;
        for class in 0..2 {
            window.lookup(family.key(class));
        }
        Ok(TableUser { family: family.clone(), window, sightings: [None; CLASSES] })
    }

    pub fn burst(&mut self, vm: &Vm, counts: &Counts) {
        self.window.set_counting(false);
        let is_shown: [bool; CLASSES] =
            std::array::from_fn(|class| self.window.peek(self.family.key(class)).is_some());
        self.window.set_counting(true);

        let reclaims = vm.counts.reclaims.load(Ordering::Relaxed);
        for (class, is_shown) in is_shown.into_iter().enumerate() {
            let last = self.sightings[class];
            if class % 2 == 1 && last.is_some_and(|it| reclaims < it.reclaims + RECLAIMS_TO_EVICT) {
                continue;
            }
            let oldest =
                self.family.classes[class].methods[SELECTOR].oldest.load(Ordering::Acquire);
            let (version, has_asked) = self.look_up(vm, class);
            // With the same version, no invalidation has touched the answer.
            if last.is_some_and(|it| it.version == version) {
                match (has_asked, self.family.room) {
                    (true, Room::Ample) => counts.aged_answers.add(1),
                    (true, Room::Scarce) => counts.crowded_answers.add(1),
                    (false, _) => counts.hidden_answers.add((!is_shown).into()),
                }
            }
            // A later version may yet be removed by the invalidation of the one before.
            let is_settled = !has_asked && version == oldest;
            self.sightings[class] = is_settled.then_some(Sighting { version, reclaims });
        }
    }

    /// Returns the version that it found, and whether it asked the resolver.
    fn look_up(&self, vm: &Vm, class: usize) -> (u64, bool) {
        let family = &self.family.family;
        let mut has_asked = false;
        let version = self.family.send(SELECTOR, class, |object| {
            let action = family.lookup_with(SELECTOR as u64, self.family.key(class), |miss| {
                has_asked = true;
                self.family.resolve(vm, miss)
            });
            // SAFETY: each action is a constant or calls a method.
            unsafe { port::interpret(family, action, [object, 0]) }
        });
        (version, has_asked)
    }
}
