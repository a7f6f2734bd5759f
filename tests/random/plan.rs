//! The kind of engine and of program that a seed gets.

use picache::{Engine, EngineBuilder};

/// Seeds take the kinds of plan in turn, so a short run has them all.
pub const KINDS: u64 = 9;

/// The largest budget at which an engine with one thread tidies after every 4 KiB of garbage. It has
/// room for all the code of a small program.
const TIDYING_BUDGET: usize = 1 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    pub steps: usize,
    /// How many sites the program starts with.
    pub sites: usize,
    /// In each family.
    pub selectors: usize,
    /// A budget that is small enough to fill.
    pub tight_budget: Option<usize>,
    /// A limit on each family's hashed answers that is small enough to reach.
    pub hashed_limit: Option<usize>,
    /// Garbage is left to pile up until caching stops.
    pub hoards: bool,
    /// Only aligned calls in the engine's memory. They need no thunk and no second arena, which the
    /// engine may keep, so stub memory must return exactly.
    pub direct_calls_only: bool,
    pub lookup_only: bool,
    pub single_threaded: bool,
    /// The engine has one thread and a small budget, and so reclaims by itself at the end of a miss or
    /// a change. Such a plan has a hook, since only events tell that a site has then forgotten cases.
    pub tidies: bool,
    pub avoid_memfd: bool,
    pub has_hook: bool,
    /// Families take the kinds of guard in turn, from this one.
    pub first_guard: usize,
}

impl Plan {
    pub fn of(seed: u64) -> Plan {
        let mut random = fastrand::Rng::with_seed(!seed);
        let page = region::page::size();
        let small = Plan {
            steps: 540,
            sites: random.usize(1..24),
            selectors: random.usize(1..8),
            avoid_memfd: random.u8(..4) == 0,
            has_hook: random.u8(..4) > 0,
            hashed_limit: (seed % 5 == 2).then(|| random.usize(1..32)),
            first_guard: ((seed + seed / KINDS) % 3) as usize,
            ..Plan::default()
        };
        let (sites, selectors) = (random.usize(300..2500), random.usize(16..256));
        let crowded = Plan { steps: 130, sites, selectors, ..small };
        let tidying = Plan { single_threaded: true, tidies: true, has_hook: true, ..small };
        match seed % KINDS {
            0 => Plan { has_hook: true, ..small },
            1 => Plan { selectors: 1, ..small },
            2 => Plan { single_threaded: true, ..small },
            3 => Plan { lookup_only: true, ..small },
            4 => Plan { direct_calls_only: true, ..if random.bool() { small } else { crowded } },
            5 => {
                let rest = if seed / KINDS % 3 == 2 { tidying } else { small };
                Plan { tight_budget: Some(page * random.usize(1..4)), ..rest }
            }
            6 => Plan { tight_budget: Some(page * 16), hoards: true, selectors, ..small },
            7 => crowded,
            _ => tidying,
        }
    }

    /// Whether there is memory enough to cache every answer.
    pub fn is_roomy(&self) -> bool {
        self.tight_budget.is_none()
    }

    /// The budget, unless it is the default.
    pub fn budget(&self) -> Option<usize> {
        self.tight_budget.or(self.tidies.then_some(TIDYING_BUDGET))
    }

    pub fn builder(&self) -> EngineBuilder {
        // On aarch64, a missing landing pad then fails the test.
        let mut builder = Engine::builder().branch_protection(true);
        if let Some(bytes) = self.budget() {
            builder = builder.budget(bytes);
        }
        if self.avoid_memfd {
            builder = builder.avoid_memfd();
        }
        if self.single_threaded {
            // SAFETY: the test has one thread.
            builder = unsafe { builder.single_threaded() };
        }
        builder
    }
}
