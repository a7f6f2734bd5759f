//! A site whose receivers change with the count of reclaims.

use std::sync::atomic::Ordering;

use fastrand::Rng;
use memoffset::offset_of;
use picache::{Error, Site, SiteOptions};
use picache_testkit::asm::{Form, Forwarder, LONGEST_SLOT, SlotFunction};
use picache_testkit::block::{MEMORIES, Memory};
use picache_testkit::gates::Inlined;
use picache_testkit::port::{Caller, Method, Port, Way};

use super::Counts;
use super::family::{CLASSES, CalmFamily, Object, SELECTORS};
use crate::vm::Vm;

const LIMIT: usize = 4;
/// Long enough for a site's first trial and its verdict.
const RECLAIMS_PER_PHASE: u64 = 12;
/// A site with a few receivers becomes hot in the second or third burst through one patch point.
const CALLS_PER_BURST: u64 = 192;
/// One burst in this many looks at its site's dump, which is slow to make.
const LOOKING_ODDS: u32 = 16;

pub struct PhasedSite {
    slot: Inlined,
    caller: Caller,
    pub site: Site,
    pub family: CalmFamily,
    selector: usize,
    /// The number of its receivers in every other phase. In the rest it has one or two.
    widest: usize,
    /// It is added to the count of reclaims, so that sites change phase at different times.
    lead: u64,
}

impl PhasedSite {
    pub fn new(family: &CalmFamily, index: usize) -> Result<PhasedSite, Error> {
        // The tables' user has the last selector to itself.
        let selector = index % (SELECTORS - 1);
        let site = family.family.site_with(selector as u64, SiteOptions::new().limit(LIMIT))?;
        let function = SlotFunction {
            form: Form::Calling,
            len: LONGEST_SLOT / 2,
            remainder: None,
            mark: (0, offset_of!(Object, mark) as u32),
        };
        Ok(PhasedSite {
            slot: Inlined::of(&site, &function, MEMORIES[index / 2 % MEMORIES.len()])?,
            caller: Caller::install(&site, &Forwarder::aligned(), Memory::Ours)?,
            site,
            family: family.clone(),
            selector,
            widest: if index.is_multiple_of(2) { LIMIT - 1 } else { 3 * LIMIT },
            lead: 5 * index as u64,
        })
    }

    /// A receiver of the present phase.
    fn any_class(&self, vm: &Vm, random: &mut Rng) -> usize {
        let reclaims = vm.counts.reclaims.load(Ordering::Relaxed);
        let phase = ((reclaims + self.lead) / RECLAIMS_PER_PHASE) as usize;
        let spread = if phase.is_multiple_of(2) { self.widest } else { 1 + phase / 2 % 2 };
        (phase / 2 * 5 + random.usize(..spread)) % CLASSES
    }

    pub fn burst(&self, vm: &Vm, counts: &Counts, random: &mut Rng) -> Result<(), Error> {
        let before = (random.u32(..LOOKING_ODDS) == 0).then(|| self.site.dump());
        let lookup = Port::try_open(&self.site, Way::Lookup)?;
        let function =
            random.choice([Some(self.slot.start), Some(self.caller.start), None]).flatten();
        for _ in 0..CALLS_PER_BURST {
            // SAFETY: an object starts with its key, and each action is a constant or calls a method.
            self.family.send(self.selector, self.any_class(vm, random), |object| unsafe {
                match function {
                    Some(function) => function.cast::<Method>()(object, 0),
                    None => lookup.call(object, 0),
                }
            });
        }
        counts.calls.add(CALLS_PER_BURST);

        let Some(before) = before else { return Ok(()) };
        counts.bursts_on_trial.add(before.contains("on trial").into());
        // These count only a burst that came to a patch point, when both of them were cold.
        let cold_points = |dump: &str| dump.matches("cold stub").count();
        if function == Some(self.caller.start) && cold_points(&before) == 2 {
            counts.cold_bursts.add(1);
            let after = self.site.dump();
            counts
                .heating_bursts
                .add((cold_points(&after) == 1 && after.contains("stub at")).into());
        }
        Ok(())
    }

    /// Redefines one of its selector's methods, which is often one that it has cached.
    pub fn redefine(&self, random: &mut Rng) -> Result<(), Error> {
        let cases = self.site.profile().cases;
        let cached = random
            .choice(cases)
            .and_then(|case| (0..CLASSES).find(|&class| self.family.key(class) == case.key));
        let class = cached.filter(|_| random.bool()).unwrap_or_else(|| random.usize(..CLASSES));
        self.family.redefine(self.selector, class, random)
    }
}
