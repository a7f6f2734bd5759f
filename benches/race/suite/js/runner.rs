//! A script's loop in machine code.

use picache::{Attachment, Code, Engine, Family, InlineSlot, Site, SiteOptions, Watchpoint};
use picache_testkit::asm::Assembler;

use super::script::Script;
use crate::suite::isa::{self, LINE};
use crate::suite::timing::{Effort, Side, interleave};
use crate::suite::workload::Send;

/// Room for any site on either ISA, with its out-of-line code.
const SITE_BYTES: usize = 384;

/// A competitor and its name.
pub type Peer = (String, Runner);

pub struct Runner {
    /// These three are ahead of `code`, so that they are dropped first.
    pub slots: Vec<InlineSlot>,
    pub watchpoints: Vec<Watchpoint>,
    attachments: Vec<Attachment>,
    pub sites: Vec<Site>,
    pub code: Code,
    /// A peer's caches, whose address the loop keeps in a register.
    data: Vec<u64>,
}

/// A loop that is being emitted.
pub struct Draft {
    pub asm: Assembler,
    /// Stands for the runtime's slow path, which no timed operation needs. It traps.
    pub runtime: u64,
    code: Code,
    lap: u64,
}

impl Draft {
    /// The sites come next.
    pub fn new(engine: &Engine, script: &Script<'_>) -> Draft {
        let len = 4 * LINE + script.workload.sends.len() * SITE_BYTES;
        let code = engine.allocate(len).expect("code memory");
        let start = code.start().addr() as u64;
        let mut asm = Assembler::at(start);
        asm.bytes(Code::landing_pad());
        isa::enter(&mut asm);
        isa::js::pin_tag(&mut asm);
        let lap = asm.align(LINE);
        // A new block is full of traps.
        Draft { asm, runtime: start + (len - LINE) as u64, code, lap }
    }

    /// Out-of-line code comes next.
    pub fn end_lap(&mut self) {
        isa::repeat_or_leave(&mut self.asm, self.lap);
    }

    pub fn finish(self, data: Vec<u64>) -> Runner {
        let Draft { asm, runtime, mut code, .. } = self;
        assert!(asm.here() <= runtime, "too little capacity");
        code.write(0, &asm.finish()).expect("enough capacity");
        let (slots, watchpoints, attachments, sites) = Default::default();
        Runner { slots, watchpoints, attachments, sites, code, data }
    }
}

impl Runner {
    /// Makes a site for each selector, and attaches it to the call at that offset.
    pub fn attach(
        &mut self,
        family: &Family,
        options: SiteOptions,
        calls: impl Iterator<Item = (usize, usize)>,
    ) {
        for (selector, offset) in calls {
            let site = family.site_with(selector as u64, options).expect("a site");
            self.attachments.push(site.attach(&self.code, offset).expect("an attachment"));
            self.sites.push(site);
        }
    }

    /// Publishes the code, and has its sites meet all their operands.
    pub fn ready(self, script: &Script<'_>) -> Runner {
        self.code.publish().expect("a barrier");
        // The second pass fills in the classes that a site met before it was megamorphic.
        for _ in 0..2 {
            script.passes(1, &|laps| self.run(laps));
        }
        self
    }

    fn run(&self, laps: &[u64]) -> u64 {
        type Loop = unsafe extern "C" fn(*const u64, *const u64, *const u64) -> u64;
        let (laps, start) = (laps.as_ptr_range(), self.code.start());
        // SAFETY: the code is published and attached, and `laps` holds whole laps of the operands
        // that it was made for. The script keeps their heap, and each cell keeps its callees.
        unsafe { start.cast::<Loop>()(laps.start, laps.end, self.data.as_ptr()) }
    }
}

/// Our competitor, where a site is an attached call with two operands.
pub fn binary_calls(family: &Family, script: &Script<'_>, selector: fn(&Send) -> usize) -> Runner {
    let mut draft = Draft::new(family.engine(), script);
    let mut calls = Vec::new();
    for send in &script.workload.sends {
        isa::js::next_operands(&mut draft.asm);
        calls.push((selector(send), draft.asm.patchable_call()));
        isa::add_result(&mut draft.asm);
    }
    draft.end_lap();
    let mut runner = draft.finish(Vec::new());
    runner.attach(family, SiteOptions::new(), calls.into_iter());
    runner.ready(script)
}

/// One build's nanoseconds per operation: for each of ours, and then for each of the named peers.
pub struct Times {
    pub sides: Vec<f64>,
    pub peers: Vec<String>,
}

/// All are [ready](Runner::ready), and no timed operation may miss.
pub fn race(
    effort: &Effort,
    engine: &Engine,
    script: &Script<'_>,
    ours: &[Runner],
    peers: &[Peer],
) -> Times {
    let runners = ours.iter().chain(peers.iter().map(|(_, runner)| runner));
    let rounds: Vec<_> = runners.map(|runner| || script.round(&|laps| runner.run(laps))).collect();
    let sides: Vec<_> = rounds.iter().map(|round| round as Side<'_>).collect();
    let misses = engine.stats().misses;
    let sides = interleave(effort.rounds, &sides);
    assert_eq!(engine.stats().misses, misses, "a timed call missed");
    Times { sides, peers: peers.iter().map(|(name, _)| name.clone()).collect() }
}
