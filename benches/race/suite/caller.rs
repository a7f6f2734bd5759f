//! A workload's loop in machine code. Competitors differ only in the instructions that dispatch.

use picache::{Attachment, Code, CodePtr, Family, Site, SiteOptions, SiteState};
use picache_testkit::asm::Assembler;
use picache_testkit::block::Block;

use super::hand::{self, Fallback, LIMIT, Stubs};
use super::hash_table::HashTable;
use super::isa::{self, LINE};
use super::timing::{Effort, Side, interleave, time};
use super::workload::{Order, Workload};
use super::world::{Object, World};

/// Room for a site that is one call, with its receiver and result.
const SITE_BYTES: usize = 24;

/// A workload's receivers in one world, which every competitor is given.
pub struct Course<'a> {
    pub world: &'a World,
    pub workload: &'a Workload,
    pub receivers: Vec<&'a Object>,
    sum: u64,
}

/// How a site of ours dispatches when it has many classes, or that it loads a field.
#[derive(Clone, Copy)]
pub enum Route {
    Vtable,
    Itable,
    Hashed,
    Field,
}

/// What a peer's code reads or calls.
#[derive(Default)]
pub struct Kept {
    /// The address that the loop keeps in a register.
    pub data: u64,
    pub _blocks: Vec<Block>,
    pub _tables: Vec<HashTable>,
}

pub struct Caller<'a> {
    course: &'a Course<'a>,
    /// Ahead of `code`, so that they are dropped first.
    attachments: Vec<Attachment>,
    pub sites: Vec<Site>,
    /// The offsets of the calls to attach.
    branches: Vec<usize>,
    code: Block,
    kept: Kept,
}

impl<'a> Course<'a> {
    pub fn new(world: &'a World, workload: &'a Workload) -> Course<'a> {
        Course::among(world, workload, &world.objects)
    }

    /// `objects` stand in for the world's.
    pub fn among(world: &'a World, workload: &'a Workload, objects: &'a [Object]) -> Course<'a> {
        let receivers = workload.classes.iter().map(|&class| &objects[class]).collect();
        Course { world, workload, receivers, sum: world.sum(workload) }
    }

    /// Our competitor: attached sites that have met all their classes.
    pub fn ours(&self, route: Route) -> Caller<'_> {
        self.ours_with(route, SiteOptions::new())
    }

    pub fn ours_with(&self, route: Route, options: SiteOptions) -> Caller<'_> {
        self.unattached().linked(route, options)
    }

    pub fn unattached(&self) -> Caller<'_> {
        let mut branches = Vec::with_capacity(self.workload.sends.len());
        let block = self.world.our_code(self.loop_bytes(SITE_BYTES));
        let asm = self.emit(&block, |asm, _| branches.push(asm.patchable_call()));
        self.caller(block.holding(&asm.finish()), Kept::default()).with_branches(branches)
    }

    /// The peers' callee at a monomorphic site.
    pub fn only_callee(&self, site: usize) -> u64 {
        let send = &self.workload.sends[site];
        self.world.peer_case(send.selector, send.classes[0]).callee
    }

    /// Calls to the one callee of each site, with no check.
    pub fn direct(&self) -> Caller<'_> {
        self.peer(Kept::default(), |asm, site| asm.call(self.only_callee(site)))
    }

    pub fn inline_vtable(&self) -> Caller<'_> {
        assert!(self.world.has_vtables());
        let sends = &self.workload.sends;
        self.peer(Kept::default(), |asm, site| {
            isa::vtable_call(asm, 8 * sends[site].selector as u32)
        })
    }

    pub fn hand_emitted(&self, fallback: Fallback) -> Caller<'_> {
        self.through(hand::stubs(self.world, self.workload, fallback))
    }

    pub fn through(&self, Stubs { entries, kept }: Stubs) -> Caller<'_> {
        self.peer(kept, |asm, site| asm.call(entries[site]))
    }

    fn peer(&self, kept: Kept, dispatch: impl FnMut(&mut Assembler, usize)) -> Caller<'_> {
        let block = self.world.peer_code(self.loop_bytes(SITE_BYTES));
        let asm = self.emit(&block, dispatch);
        self.caller(block.holding(&asm.finish()), kept)
    }

    pub fn loop_bytes(&self, site_bytes: usize) -> usize {
        4 * LINE + self.workload.sends.len() * site_bytes
    }

    /// The loop for `block`, with `dispatch` emitting each site's call.
    pub fn emit(
        &self,
        block: &Block,
        mut dispatch: impl FnMut(&mut Assembler, usize),
    ) -> Assembler {
        let Workload { sends, inner, .. } = self.workload;
        let mut asm = block.assembler();
        let mut emit_sites = |asm: &mut Assembler, sites: std::ops::Range<usize>| {
            for site in sites {
                isa::next_receiver(asm);
                dispatch(asm, site);
                isa::add_result(asm);
            }
        };
        asm.bytes(Code::landing_pad());
        isa::enter(&mut asm);
        let lap = asm.align(LINE);
        if inner.sites > 0 {
            isa::set_counter(&mut asm, inner.repeats as u32);
            let again = asm.align(16);
            emit_sites(&mut asm, 0..inner.sites);
            isa::count_down(&mut asm, again);
            asm.align(16);
        }
        emit_sites(&mut asm, inner.sites..sends.len());
        isa::repeat_or_leave(&mut asm, lap);
        asm
    }

    /// `code` holds a loop from [`emit`](Self::emit), and `kept` all that it needs.
    pub fn caller(&self, code: Block, kept: Kept) -> Caller<'_> {
        code.publish().expect("a barrier");
        let (attachments, sites, branches) = Default::default();
        Caller { course: self, attachments, sites, branches, code, kept }
    }

    /// Each caller's nanoseconds per call, with `others` taking turns too. No call may miss.
    pub fn race(&self, effort: &Effort, callers: &[Caller<'_>], others: &[Side<'_>]) -> Vec<f64> {
        let rounds: Vec<_> = callers.iter().map(|caller| || caller.round()).collect();
        let mut sides: Vec<_> = rounds.iter().map(|round| round as Side<'_>).collect();
        sides.extend(others);
        let misses = self.world.engine.stats().misses;
        let times = interleave(effort.rounds, &sides);
        assert_eq!(self.world.engine.stats().misses, misses, "a timed call missed");
        times
    }
}

impl Caller<'_> {
    pub fn with_branches(self, branches: Vec<usize>) -> Self {
        Caller { branches, ..self }
    }

    /// Attaches sites, and has them meet all their classes.
    pub fn linked(mut self, route: Route, options: SiteOptions) -> Self {
        let Course { world, workload, .. } = *self.course;
        let family = match route {
            Route::Field => world.properties(),
            _ => world.methods(),
        };
        self.attach_with(&family, |selector| match route {
            Route::Vtable => options.vtable(selector as u32),
            Route::Itable => options.itable(world.design.interface(selector), selector as u32),
            Route::Hashed => options,
            Route::Field => options.bound_to_key(selector as u64),
        });
        // The second pass fills in the classes that a site met before it was megamorphic.
        self.pass();
        self.pass();
        if workload.order == Order::Skewed {
            // A pass may be too short to bring a site its rarest classes.
            let in_turn = workload.in_turn();
            let course = Course::new(world, &in_turn);
            (0..2).for_each(|_| self.check(&course));
        }
        if world.design.attaches_again {
            self.attach_again();
        }
        for (site, send) in self.sites.iter().zip(&workload.sends) {
            let state = match (send.classes.len(), route) {
                (_, Route::Field) => SiteState::Bound,
                (1, _) => SiteState::Monomorphic,
                (..=LIMIT, _) => SiteState::Polymorphic,
                (_, Route::Vtable) => SiteState::Vtable,
                (_, Route::Itable) => SiteState::Itable,
                (_, Route::Hashed) => SiteState::Hashed,
            };
            assert_eq!(site.profile().state, state);
        }
        self
    }

    /// Makes a site of `family`, which is one of the world's, for each call, and attaches it.
    pub fn attach(&mut self, family: &Family) {
        self.attach_with(family, |_| SiteOptions::new());
    }

    fn attach_with(&mut self, family: &Family, options: impl Fn(usize) -> SiteOptions) {
        self.sites.reserve_exact(self.branches.len());
        self.attachments.reserve_exact(self.branches.len());
        for (send, &branch) in self.course.workload.sends.iter().zip(&self.branches) {
            let site = family.site_with(send.selector as u64, options(send.selector));
            let site = site.expect("a site");
            // SAFETY: `&mut self` keeps the loop from running, and attachments are dropped first.
            let attachment = unsafe { self.code.attach(&site, branch) };
            self.attachments.push(attachment.expect("an attachment"));
            self.sites.push(site);
        }
        self.code.publish().expect("a barrier");
    }

    /// Leaves only the stubs that are in use, in the order of their sites.
    fn attach_again(&mut self) {
        let engine = &self.course.world.engine;
        self.attachments.clear();
        // SAFETY: no loop is running, and attachments are dropped before the code.
        unsafe {
            engine.reclaim(engine.epoch().expect("a barrier")).expect("our own epoch");
            let attach = |(site, &branch)| self.code.attach(site, branch).expect("an attachment");
            self.attachments.extend(self.sites.iter().zip(&self.branches).map(attach));
        }
        self.code.publish().expect("a barrier");
    }

    /// Calls with every receiver once, and checks the results.
    pub fn pass(&self) {
        self.check(self.course);
    }

    /// `course` has the same world and sites as the caller's own.
    pub fn check(&self, course: &Course<'_>) {
        assert_eq!(self.run(&course.receivers), course.sum, "a wrong callee ran");
    }

    /// Nanoseconds per call, once caches and predictors have got over the last competitor.
    pub fn round(&self) -> f64 {
        let Course { workload, receivers, .. } = self.course;
        let warm_up = (1_usize << 15).next_multiple_of(workload.lap.len());
        self.run(&receivers[..warm_up.min(receivers.len())]);
        time(workload.calls_in_round(), || (0..workload.passes).for_each(|_| self.pass())).0
    }

    fn run(&self, laps: &[&Object]) -> u64 {
        type Loop<'a> = unsafe extern "C" fn(*const &'a Object, *const &'a Object, u64) -> u64;
        assert_eq!(self.attachments.len(), self.branches.len());
        let (laps, start) = (laps.as_ptr_range(), CodePtr::from(self.code.start() as *const u8));
        // SAFETY: the code is published and attached, `laps` holds whole laps of the receivers that
        // it was made for, and all that it reads or calls belongs to `self` or the world.
        unsafe { start.cast::<Loop<'_>>()(laps.start, laps.end, self.kept.data) }
    }
}
