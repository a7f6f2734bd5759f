//! The search over a model's executions.
//!
//! Loom chooses the order of the threads. A loop around loom chooses which version of the code each
//! instruction fetch finds: it runs the whole of loom's search once for each *script* of such
//! choices.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread::{self, JoinHandle};

use super::memory::CodeHistory;
use crate::stubs::table::Probe;

/// The stack size of a model's thread. Loom's default is too small for an unoptimised encoder, or
/// to print a backtrace.
const STACK_WORDS: usize = 1 << 16;
/// How many steps loom allows in one execution. Its default is too few for the loads of a table
/// that grows.
const MAX_BRANCHES: usize = 10_000;

// Loom runs all the threads of a model on the one that called `explore`.
thread_local! {
    static EXECUTION: RefCell<Option<Execution>> = const { RefCell::new(None) };
    static CHOICES: RefCell<Choices> = RefCell::default();
}

/// One execution of the model.
struct Execution {
    memory: CodeHistory,
    /// An atomic that each [`step`] touches, to show loom that the order of two steps matters.
    steps: Rc<AtomicU64>,
    /// An atomic that carries the ordering from a stub's writer to its callers: see
    /// [`order_table`].
    tables: Rc<AtomicU64>,
    /// How many fetches have had a choice.
    choices_made: usize,
    /// Whether the script asked for a version that was not there. Another script then covers this
    /// execution.
    is_off_script: bool,
}

/// The script that is being followed, and what its executions have shown of other scripts.
#[derive(Default)]
struct Choices {
    /// For each fetch that has a choice, the age of the version that it finds. Zero is the newest,
    /// which is also what fetches past the end of the script find.
    script: Vec<usize>,
    /// For each such fetch, the most versions that it had to choose from in any execution.
    widths: Vec<usize>,
}

impl Choices {
    /// The scripts that go on from this one with one more stale fetch.
    fn successors(&self) -> Vec<Vec<usize>> {
        let mut successors = Vec::new();
        for fetch in self.script.len()..self.widths.len() {
            for age in 1..self.widths[fetch] {
                let mut script = self.script.clone();
                script.resize(fetch, 0);
                script.push(age);
                successors.push(script);
            }
        }
        successors
    }
}

/// A guard that ends the exploration even if the model panics, and then prints the script that
/// failed.
struct Exploring;

impl Drop for Exploring {
    fn drop(&mut self) {
        EXECUTION.set(None);
        let script = CHOICES.take().script;
        if std::thread::panicking() && !script.is_empty() {
            eprintln!(
                "picache: the fetches that had a choice were this many versions old: {script:?}"
            );
        }
    }
}

/// Runs `model` under loom with every script.
pub fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut loom = loom::model::Builder::new();
    loom.max_branches = loom.max_branches.max(MAX_BRANCHES);
    let model = Arc::new(model);
    let _exploring = Exploring;
    let mut scripts = vec![Vec::new()];
    while let Some(script) = scripts.pop() {
        CHOICES.set(Choices { script, widths: Vec::new() });
        let model = Arc::clone(&model);
        loom.check(move || {
            EXECUTION.set(Some(Execution {
                memory: CodeHistory::new(),
                steps: Rc::new(AtomicU64::new(0)),
                tables: Rc::new(AtomicU64::new(0)),
                choices_made: 0,
                is_off_script: false,
            }));
            let model = Arc::clone(&model);
            // Loom's first thread has too small a stack, so the model gets a thread of its own.
            spawn(move || model()).join().expect("loom passes a panic on by itself");
        });
        CHOICES.with_borrow(|choices| scripts.extend(choices.successors()));
    }
}

/// Starts a thread of the model, with a stack that is large enough for a miss.
pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(STACK_WORDS).spawn(body).expect("loom makes no real thread")
}

/// Whether this thread is inside [`explore`].
pub fn is_exploring() -> bool {
    EXECUTION.with_borrow(Option::is_some)
}

fn with_execution<T>(operation: impl FnOnce(&mut Execution) -> T) -> T {
    EXECUTION.with_borrow_mut(|execution| {
        operation(execution.as_mut().expect("outside `picache::model::check`"))
    })
}

/// Runs an operation on code memory whose order among threads makes no difference.
pub fn with_memory<T>(operation: impl FnOnce(&mut CodeHistory) -> T) -> T {
    with_execution(|execution| operation(&mut execution.memory))
}

/// Runs an operation on code memory, and lets loom switch threads just before it.
pub fn step<T>(operation: impl FnOnce(&mut CodeHistory) -> T) -> T {
    // This is relaxed, so that it orders none of the engine's data.
    with_execution(|execution| Rc::clone(&execution.steps)).fetch_add(1, Ordering::Relaxed);
    with_memory(operation)
}

/// Shows loom that a stub sees what was stored in its `tables` before the stub was written.
///
/// Writing the stub is a release, and running it is an acquire: the flush completes all earlier
/// stores, and a load cannot run before it is fetched. A stub with no tables reads none of the
/// engine's data.
pub fn order_table(tables: &[Probe], ordering: Ordering) {
    if !tables.is_empty() {
        order_any_table(ordering);
    }
}

/// As [`order_table`], for a routine that is known to have a table, as a cold stub has.
pub fn order_any_table(ordering: Ordering) {
    with_execution(|execution| Rc::clone(&execution.tables)).fetch_add(1, ordering);
}

/// Returns the one of `versions` that the script asks for. They come newest first. Over the whole
/// exploration, each distinct one is returned.
pub fn choose<T: PartialEq>(versions: impl IntoIterator<Item = T>) -> T {
    let mut distinct = Vec::new();
    for version in versions {
        if !distinct.contains(&version) {
            distinct.push(version);
        }
    }
    let age = if distinct.len() > 1 {
        with_execution(|execution| execution.next_age(distinct.len()))
    } else {
        0
    };
    distinct.swap_remove(age)
}

impl Execution {
    /// The age of the version that the next fetch finds, out of `width` versions.
    fn next_age(&mut self, width: usize) -> usize {
        let fetch = self.choices_made;
        self.choices_made += 1;
        CHOICES.with_borrow_mut(|Choices { script, widths }| {
            let age = script.get(fetch).copied().unwrap_or(0);
            self.is_off_script |= age >= width;
            if self.is_off_script {
                return 0;
            }
            widths.resize(widths.len().max(fetch + 1), 0);
            widths[fetch] = widths[fetch].max(width);
            age
        })
    }
}
