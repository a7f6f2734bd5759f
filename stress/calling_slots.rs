//! Sends through inline slots that end in a call.
//!
//! Now and then a callee *lingers*: it changes the site that called it, and waits at a safepoint until
//! another thread has rewritten the slot. It then returns to the slot's end.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use fastrand::Rng;
use memoffset::offset_of;
use picache::{Error, Site, SiteOptions, SiteState};
use picache_testkit::asm::{Form, LONGEST_SLOT, NOP, SlotFunction};
use picache_testkit::block::MEMORIES;
use picache_testkit::gates::Inlined;

use crate::forms::SlotKind;
use crate::method::Receiver;
use crate::mutator;
use crate::safepoint::Presence;
use crate::vm::{CLASSES, FINAL, INTERFACE, ROOT, SELECTORS, UNLOADED, Vm};

const CALLS_PER_BURST: usize = 64;
const LIMIT: usize = 4;
/// The numbers of classes that make a site monomorphic, polymorphic and megamorphic.
const SPREADS: [usize; 3] = [1, 3, 2 * LIMIT];
/// A callee gives up after this many reclaims. The first may be of an epoch from before its change.
const PATIENCE_RECLAIMS: u64 = 3;
/// Once a kind of slot has been rewritten, a callee lingers after one burst in this many.
const LINGERING_ODDS: u32 = 64;

/// A site, with a calling slot in the engine's memory and another in the VM's.
struct SlotSite {
    site: Site,
    selector: usize,
    /// It was made bound, and so needs no answer for every receiver.
    is_made_bound: bool,
    slots: Vec<Inlined>,
    /// The number of classes that it is called with, for most of its life.
    usual_spread: usize,
    /// Its receivers are now `spread` classes from `first` on.
    first: AtomicUsize,
    spread: AtomicUsize,
    has_lingerer: AtomicBool,
}

pub struct CallingSlots {
    sites: Vec<SlotSite>,
}

impl CallingSlots {
    pub fn new(vm: &Vm, random: &mut Rng) -> Result<CallingSlots, Error> {
        let [one, few, many] = SPREADS;
        let plain = SiteOptions::new().limit(LIMIT);
        let mut sites = vec![
            SlotSite::new(vm, FINAL, plain, few, random)?,
            SlotSite {
                is_made_bound: true,
                ..SlotSite::new(vm, FINAL, plain.bound(), few, random)?
            },
        ];
        for selector in FINAL + 1..SELECTORS {
            let (options, spread) = match selector {
                1 => (plain, one),
                2 => (plain, few),
                3 => (plain.vtable(selector as u32), many),
                4 => (plain.itable(INTERFACE, selector as u32), many),
                _ => (plain, many),
            };
            sites.push(SlotSite::new(vm, selector, options, spread, random)?);
        }
        Ok(CallingSlots { sites })
    }

    pub fn burst(&self, vm: &Vm, presence: &Presence<'_>, random: &mut Rng) -> Result<(), Error> {
        let site = &self.sites[random.usize(..self.sites.len())];
        let slot = &site.slots[random.usize(..site.slots.len())];
        let mut served = Vec::new();
        for _ in 0..CALLS_PER_BURST {
            let class = random.usize(site.classes());
            if site.send(vm, slot, class, None) {
                served.push(class);
            }
        }
        vm.counts.calls.fetch_add(CALLS_PER_BURST as u64, Ordering::Relaxed);
        let Some(kind) = site.kind_that_served(&served) else { return Ok(()) };
        vm.counts.slots.note_served(kind, served.len() as u64);

        let is_due = vm.counts.slots.rewritten(kind) == 0 || random.u32(..LINGERING_ODDS) == 0;
        if !is_due || site.has_lingerer.swap(true, Ordering::Acquire) {
            return Ok(());
        }
        let outcome = Cell::new(Ok(()));
        let seed = random.u64(..);
        let linger =
            || outcome.set(site.linger(vm, presence, slot, kind, &mut Rng::with_seed(seed)));
        site.send(vm, slot, served[0], Some(&linger));
        site.has_lingerer.store(false, Ordering::Release);
        outcome.into_inner()
    }

    /// A mutator's step. Without it, a site that had gone megamorphic in a storm might stay so.
    pub fn change(&self, random: &mut Rng) -> Result<(), Error> {
        let site = &self.sites[random.usize(..self.sites.len())];
        if site.usual_spread <= LIMIT && site.site.profile().state.is_megamorphic() {
            site.move_to(site.usual_spread, random)?;
        }
        Ok(())
    }
}

impl SlotSite {
    fn new(
        vm: &Vm,
        selector: usize,
        options: SiteOptions,
        spread: usize,
        random: &mut Rng,
    ) -> Result<SlotSite, Error> {
        let site = vm.family.site_with(selector as u64, options)?;
        let mut slots = Vec::new();
        for memory in MEMORIES {
            let function = SlotFunction {
                form: Form::Calling,
                len: LONGEST_SLOT / 2 + NOP.len() * random.usize(..16),
                // On x86-64 this gives both kinds of gate.
                remainder: Some(4 * random.usize(..2)),
                mark: (0, offset_of!(Receiver, fell_back) as u32),
            };
            slots.push(Inlined::of(&site, &function, memory)?);
        }
        Ok(SlotSite {
            site,
            selector,
            is_made_bound: false,
            slots,
            usual_spread: spread,
            first: AtomicUsize::new(0),
            spread: AtomicUsize::new(spread),
            has_lingerer: AtomicBool::new(false),
        })
    }

    fn classes(&self) -> Range<usize> {
        let first = self.first.load(Ordering::Relaxed);
        first..first + self.spread.load(Ordering::Relaxed)
    }

    /// Sends to an object of `class`, unless that is unloaded. Returns whether the slot served it.
    fn send(&self, vm: &Vm, slot: &Inlined, class: usize, in_callee: Option<&dyn Fn()>) -> bool {
        let identity = |class: usize| vm.heap.loaded[class].identity.load(Ordering::Acquire);
        let own = identity(class);
        if own == UNLOADED {
            return false;
        }
        let holder = if self.selector == FINAL { identity(ROOT) } else { own };
        let mut receiver = Receiver::new(vm.heap.key(class), holder, self.selector as u64);
        receiver.in_slots_callee = in_callee;
        // SAFETY: a receiver starts with its class's address, and every action calls a method.
        receiver.pass_to(|address| unsafe { slot.call(address, 0) });
        receiver.fell_back.get() == 0
    }

    /// What a slot holds that has just served these classes. `None` if they do not show that.
    fn kind_that_served(&self, served: &[usize]) -> Option<SlotKind> {
        let first = served.first()?;
        let has_several = served.iter().any(|class| class != first);
        match (self.site.profile().state, has_several) {
            (SiteState::Bound, true) if self.is_made_bound => Some(SlotKind::BoundCall),
            (SiteState::Bound, true) => Some(SlotKind::CallForEveryReceiver),
            (SiteState::Monomorphic, false) => Some(SlotKind::CallOfOneCase),
            (SiteState::Polymorphic, true) => Some(SlotKind::CallByProbe),
            (SiteState::Vtable, true) => Some(SlotKind::VtableCall),
            (SiteState::Itable, true) => Some(SlotKind::ItableCall),
            (SiteState::Hashed, true) => Some(SlotKind::HashedCall),
            _ => None,
        }
    }

    /// Gives the site other receivers, and has it forget the old ones.
    fn move_to(&self, spread: usize, random: &mut Rng) -> Result<(), Error> {
        let [.., widest] = SPREADS;
        self.first.store(random.usize(..CLASSES - widest), Ordering::Relaxed);
        self.spread.store(spread, Ordering::Relaxed);
        self.site.reset()?;
        Ok(())
    }

    /// What a lingering callee does. It holds no object and no method any more, so it may poll.
    fn linger(
        &self,
        vm: &Vm,
        presence: &Presence<'_>,
        slot: &Inlined,
        kind: SlotKind,
        random: &mut Rng,
    ) -> Result<(), Error> {
        let body = slot.body();
        if self.selector == FINAL {
            mutator::redefine(vm, ROOT, FINAL, random)?;
        } else {
            // A megamorphic site would come back with the same body, so it has one case for a while.
            self.move_to(if self.usual_spread > LIMIT { 1 } else { self.usual_spread }, random)?;
        }

        let reclaims = || vm.counts.reclaims.load(Ordering::Relaxed);
        let last_reclaim = reclaims() + PATIENCE_RECLAIMS;
        let poll = || {
            presence.poll();
            if vm.world.poll() {
                vm.counts.slots.note_relocated_under_callee();
            }
            std::thread::sleep(mutator::PAUSE);
        };
        while vm.is_running() && reclaims() < last_reclaim {
            // The site needs a case, or the reclaim would have nothing to write.
            self.send(vm, slot, random.usize(self.classes()), None);
            poll();
            if slot.body() != body {
                vm.counts.slots.note_rewritten(kind);
                break;
            }
        }
        self.spread.store(self.usual_spread, Ordering::Relaxed);

        // On a slow host relocations are few, so the first callees wait for one.
        while vm.is_running() && vm.counts.slots.relocations_under_callee() == 0 {
            poll();
        }
        Ok(())
    }
}
