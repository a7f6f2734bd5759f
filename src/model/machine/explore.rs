//! Loom chooses the order of threads; the loop around it chooses what each fetch finds.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread::{self, JoinHandle};

use super::memory::Memory;
use crate::stubs::table::Probe;

/// Loom's default is too small for an unoptimised encoder, or to print a backtrace.
const STACK_WORDS: usize = 1 << 16;
/// Loom's default is too few for the loads of a table that grows.
const MAX_BRANCHES: usize = 10_000;

// Loom runs all the threads of a model on the one that called `explore`.
thread_local! {
    static RUN: RefCell<Option<Run>> = const { RefCell::new(None) };
    static CHOICES: RefCell<Choices> = RefCell::default();
}

/// One execution of the model.
struct Run {
    memory: Memory,
    /// Touching it shows loom that the order of two operations on `memory` matters.
    clock: Rc<AtomicU64>,
    /// See [`order_table`].
    tables: Rc<AtomicU64>,
    /// How many fetches have had a choice.
    forks: usize,
    /// The script asked for a version that was not there, so another script covers this run.
    is_off_script: bool,
}

#[derive(Default)]
struct Choices {
    /// The age of the version that each fetch with a choice finds. Past the end, the newest.
    script: Vec<usize>,
    /// The most versions that each of those had to choose from, in any run of this script.
    widths: Vec<usize>,
}

impl Choices {
    /// The scripts that go on from this one with one more stale fetch.
    fn successors(&self) -> impl Iterator<Item = Vec<usize>> {
        self.widths.iter().enumerate().skip(self.script.len()).flat_map(move |(fork, &width)| {
            (1..width).map(move |age| {
                let mut script = self.script.clone();
                script.resize(fork, 0);
                script.push(age);
                script
            })
        })
    }
}

/// Ends the exploration even if the model panics.
struct Exploring;

impl Drop for Exploring {
    fn drop(&mut self) {
        RUN.set(None);
        let script = CHOICES.take().script;
        if std::thread::panicking() && !script.is_empty() {
            eprintln!(
                "picache: the fetches that had a choice were this many versions old: {script:?}"
            );
        }
    }
}

pub fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut loom = loom::model::Builder::new();
    loom.max_branches = loom.max_branches.max(MAX_BRANCHES);
    let (model, _exploring) = (Arc::new(model), Exploring);
    let mut scripts = vec![Vec::new()];
    while let Some(script) = scripts.pop() {
        CHOICES.set(Choices { script, widths: Vec::new() });
        let model = Arc::clone(&model);
        loom.check(move || {
            let [clock, tables] = [0; 2].map(|zero| Rc::new(AtomicU64::new(zero)));
            let memory = Memory::new();
            RUN.set(Some(Run { memory, clock, tables, forks: 0, is_off_script: false }));
            let model = Arc::clone(&model);
            spawn(move || model()).join().expect("loom passes a panic on by itself");
        });
        CHOICES.with_borrow(|choices| scripts.extend(choices.successors()));
    }
}

pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(STACK_WORDS).spawn(body).expect("loom makes no real thread")
}

pub fn is_exploring() -> bool {
    RUN.with_borrow(Option::is_some)
}

fn with_run<T>(operation: impl FnOnce(&mut Run) -> T) -> T {
    RUN.with_borrow_mut(|run| operation(run.as_mut().expect("outside `picache::model::check`")))
}

/// An operation whose order among threads makes no difference.
pub fn peek<T>(operation: impl FnOnce(&mut Memory) -> T) -> T {
    with_run(|run| operation(&mut run.memory))
}

/// An operation before which loom may switch threads.
pub fn step<T>(operation: impl FnOnce(&mut Memory) -> T) -> T {
    // Relaxed, so as to order none of the engine's data.
    with_run(|run| Rc::clone(&run.clock)).fetch_add(1, Ordering::Relaxed);
    peek(operation)
}

/// Writing a stub releases its tables, and running it acquires them: the flush completes
/// all earlier stores, and a load cannot run before it is fetched. No other stub reads our data.
pub fn order_table(tables: &[Probe], ordering: Ordering) {
    if !tables.is_empty() {
        with_run(|run| Rc::clone(&run.tables)).fetch_add(1, ordering);
    }
}

/// One of `versions`, which come newest first. Over the whole exploration, each of them.
pub fn choose<T: PartialEq>(versions: impl IntoIterator<Item = T>) -> T {
    let mut distinct = Vec::new();
    for version in versions {
        if !distinct.contains(&version) {
            distinct.push(version);
        }
    }
    let age = if distinct.len() > 1 { with_run(|run| run.fork(distinct.len())) } else { 0 };
    distinct.swap_remove(age)
}

impl Run {
    fn fork(&mut self, width: usize) -> usize {
        let fork = self.forks;
        self.forks += 1;
        CHOICES.with_borrow_mut(|Choices { script, widths }| {
            let age = script.get(fork).copied().unwrap_or(0);
            self.is_off_script |= age >= width;
            if self.is_off_script {
                return 0;
            }
            widths.resize(widths.len().max(fork + 1), 0);
            widths[fork] = widths[fork].max(width);
            age
        })
    }
}
