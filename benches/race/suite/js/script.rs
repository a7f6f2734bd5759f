//! The operands that every competitor is given, and what it must make of them.

use super::values::Heap;
use crate::suite::timing::time;
use crate::suite::workload::Workload;

/// Runs whole laps of operands, and returns the sum of the results.
pub type Laps<'a> = &'a dyn Fn(&[u64]) -> u64;

pub struct Script<'a> {
    pub workload: &'a Workload,
    heap: &'a Heap,
    /// The same number for each operation in a pass.
    operands: Vec<u64>,
    sum: u64,
    before: Vec<u64>,
    after: Vec<u64>,
    /// A pass changes shapes, so the next needs the objects reset.
    uses_up_objects: bool,
}

impl<'a> Script<'a> {
    /// `model` carries out the operation with that number on the heap, and returns its result.
    pub fn new(
        workload: &'a Workload,
        heap: &'a Heap,
        operands: Vec<u64>,
        model: impl Fn(usize, &[u64]) -> u64,
    ) -> Script<'a> {
        let before = heap.contents();
        let operations = operands.chunks(operands.len() / workload.classes.len()).enumerate();
        let sum = operations.map(|(at, operands)| model(at, operands)).fold(0, u64::wrapping_add);
        let after = heap.contents();
        Script { workload, heap, operands, sum, before, after, uses_up_objects: false }
    }

    pub fn using_up_objects(self, uses_up_objects: bool) -> Self {
        Script { uses_up_objects, ..self }
    }

    /// Nanoseconds per operation in `passes` passes. Resetting and checking the heap are not timed.
    pub fn passes(&self, passes: usize, run: Laps<'_>) -> f64 {
        self.heap.restore(&self.before);
        let pass = |_| assert_eq!(run(&self.operands), self.sum, "a wrong result");
        let operations = passes * self.workload.classes.len();
        let (nanoseconds, ()) = time(operations, || (0..passes).for_each(pass));
        assert!(self.heap.holds(&self.after), "a wrong store");
        nanoseconds
    }

    /// Nanoseconds per operation, once caches and predictors have got over the last competitor.
    pub fn round(&self, run: Laps<'_>) -> f64 {
        let Workload { lap, classes, passes, .. } = self.workload;
        let warm_up = (1_usize << 15).next_multiple_of(lap.len()).min(classes.len());
        self.heap.restore(&self.before);
        run(&self.operands[..warm_up * (self.operands.len() / classes.len())]);
        if self.uses_up_objects {
            return (0..*passes).map(|_| self.passes(1, run)).sum::<f64>() / *passes as f64;
        }
        self.passes(*passes, run)
    }
}
