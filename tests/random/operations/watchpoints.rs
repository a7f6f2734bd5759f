//! Watchpoints, which are open just while they are attached to a watch that has not fired.

use std::cell::RefCell;
use std::rc::Rc;

use picache::{Code, CodePtr, Watchpoint};
use picache_testkit::asm::GateCode;

use super::watches;
use crate::assumptions::Watcher;
use crate::coverage::{self, Seen};
use crate::gated;
use crate::vm::Vm;

const MAX_POINTS: usize = 12;

/// A [probe](GateCode::probe) whose gate is a watchpoint, or has been.
pub struct Point {
    pub watcher: Rc<Watcher>,
    pub watchpoint: RefCell<Option<Watchpoint>>,
    /// `None` if it is in foreign memory, or has been dropped.
    pub code: RefCell<Option<Code>>,
    function: CodePtr,
    is_foreign: bool,
}

impl Point {
    pub fn holds_its_watch(&self) -> bool {
        self.watchpoint.borrow().is_some()
    }

    fn check(&self) {
        if !self.is_foreign && self.code.borrow().is_none() {
            return;
        }
        // SAFETY: it is a probe, and its memory is still held.
        let is_closed = unsafe { self.function.cast::<extern "C" fn() -> u32>()() } == 0;
        let (has_fired, is_attached) = (self.watcher.has_fired.get(), self.holds_its_watch());
        assert_eq!(is_closed, has_fired || !is_attached, "fired: {has_fired}, held: {is_attached}");
        coverage::note(Seen::Watchpoint { is_foreign: self.is_foreign, has_fired, is_attached });
    }
}

pub fn check_all(vm: &Vm) {
    vm.points.all().iter().for_each(|point| point.check());
}

pub fn attach(vm: &Vm) -> Option<()> {
    if vm.points.len() >= MAX_POINTS {
        let point = vm.points.any(&vm.dice)?;
        vm.points.remove(&point);
        watches::forget_if_gone(vm, &point.watcher);
    }
    let watcher = watches::any_watcher(vm)?;
    let watch = watcher.watch()?;
    let GateCode { bytes, gate, target } = GateCode::probe(vm.dice.below(8));
    let is_foreign = !vm.plan.direct_calls_only && vm.dice.one_in(2);
    let (code, function) = gated::install(vm, &bytes, is_foreign)?;
    let (start, target) = (function.as_ptr(), function.as_ptr().wrapping_add(target));
    let watchpoint = match &code {
        Some(code) => watch.attach(code, gate, target).inspect(|_| _ = code.publish().unwrap()),
        // SAFETY: the probe has that part of the foreign memory, which outlives every watchpoint.
        None => unsafe {
            (watch.attach_foreign(start.add(gate), target, &gated::foreign_writer(vm)))
                .inspect(|_| vm.engine().publish(start, bytes.len()).unwrap())
        },
    };
    coverage::note_if(watcher.has_fired.get(), Seen::WatchpointOnAFiredWatch);
    let (watchpoint, code) = (RefCell::new(Some(watchpoint.unwrap())), RefCell::new(code));
    vm.points.add(Point { watcher, watchpoint, code, function, is_foreign }).check();
    Some(())
}

pub fn drop_watchpoint(vm: &Vm) -> Option<()> {
    let point = vm.points.any(&vm.dice)?;
    drop(point.watchpoint.take()?);
    check_all(vm);
    watches::forget_if_gone(vm, &point.watcher);
    Some(())
}

/// Neither firing nor dropping the watchpoint may then write to the memory, which is used again.
pub fn drop_code(vm: &Vm) -> Option<()> {
    let point = vm.points.find(|point| point.holds_its_watch() && point.code.borrow().is_some())?;
    point.code.take().map(drop)
}
