//! Compiled code that has folded a constant into each site.

use fastrand::Rng;
use picache::{Action, Engine, Watch};

use super::runner::{self, Draft, Runner, Times};
use super::script::Script;
use super::values::{self, Heap};
use crate::suite::callees::salt;
use crate::suite::isa::{self, js};
use crate::suite::timing::Effort;
use crate::suite::workload::{SELECTORS, Workload};

/// One build of a cell.
pub fn race(effort: &Effort, workload: &Workload, seed: u64) -> Times {
    let mut rng = Rng::with_seed(seed);
    let heap = Heap::new([], &mut rng);
    let operands = workload.classes.iter().map(|_| values::int(&mut rng)).collect();
    let script = Script::new(workload, &heap, operands, |at, operands| {
        let name = workload.sends[at % workload.sends.len()].selector;
        (operands[0] as u32 ^ constant(name)).into()
    });

    let engine = Engine::new().expect("an engine");
    let family = engine.family(values::key(0), |_| Action::constant(0)).build().expect("a family");
    let watch = |name| {
        let watch = engine.watch(name);
        watch.add_token(&family, name).expect("our own family");
        watch
    };
    let watches: Vec<_> = (0..SELECTORS as u64).map(watch).collect();
    let ours = compile(&engine, &script, Some(&watches));
    let peer = ("no check".into(), compile(&engine, &script, None));
    runner::race(effort, &engine, &script, &[ours], &[peer])
}

fn constant(name: usize) -> u32 {
    salt(name, 0)
}

/// With `watches`, which are by name, a gate comes before each use of a constant.
fn compile(engine: &Engine, script: &Script<'_>, watches: Option<&[Watch]>) -> Runner {
    let sends = &script.workload.sends;
    let mut draft = Draft::new(engine, script);
    let mut gates = Vec::new();
    for (site, send) in sends.iter().enumerate() {
        gates.extend(watches.map(|watches| (&watches[send.selector], draft.asm.gate())));
        js::combine_operand(&mut draft.asm, 8 * site as u32, constant(send.selector));
        isa::add_result(&mut draft.asm);
    }
    // Once a lap, since a step at each site would be work that hides the gate.
    js::advance(&mut draft.asm, 8 * sends.len() as u32);
    draft.end_lap();
    let deoptimise = draft.runtime as *const ();
    let mut runner = draft.finish(Vec::new());
    for (watch, gate) in gates {
        let watchpoint = watch.attach(&runner.code, gate, deoptimise);
        runner.watchpoints.push(watchpoint.expect("a watchpoint"));
    }
    runner.ready(script)
}
