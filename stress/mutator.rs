//! What the other threads do meanwhile: change methods, classes and sites, and reclaim.

use std::sync::atomic::Ordering;
use std::time::Duration;

use fastrand::Rng;
use picache::{Case, Error, Scope};

use crate::caller::SendSite;
use crate::method::Definition;
use crate::vm::{CLASSES, FINAL, ROOT, SELECTORS, UNLOADED, Vm};

/// Sleeping leaves callers time to link, and waking interrupts them at any instruction.
pub const PAUSE: Duration = Duration::from_micros(500);

pub fn step(vm: &Vm, sends: &[SendSite], random: &mut Rng) -> Result<(), Error> {
    std::thread::sleep(PAUSE);
    let site = &sends[random.usize(..sends.len())].site;
    match random.u8(..100) {
        0 => unload(vm, random.usize(ROOT + 1..CLASSES))?,
        1..=4 => site.set_counting(random.bool()),
        5..=8 => site.reorder(),
        9..=12 => _ = vm.family.invalidate(Scope::site(site))?,
        13..=30 => _ = site.reset()?,
        _ => {
            let selector = random.usize(..SELECTORS);
            let class = if selector == FINAL { ROOT } else { random.usize(..CLASSES) };
            redefine(vm, class, selector, random)?;
        }
    }
    Ok(())
}

/// A calling thread may redefine only the root's methods. Any other class may be locked by a thread that
/// unloads it, which waits for a handshake.
pub fn redefine(vm: &Vm, class: usize, selector: usize, random: &mut Rng) -> Result<(), Error> {
    let mut definitions = vm.heap.loaded[class].definitions.lock().unwrap();
    let holder = vm.heap.loaded[class].identity.load(Ordering::Relaxed);
    let new = match random.bool() {
        true => Definition::compiled(vm.engine(), holder, selector as u64)?,
        false => Definition::interpreted(holder, selector as u64),
    };
    // Some vtable slots are left empty, so that calls fall through to the hashed table.
    if random.u8(..4) == 0 {
        vm.heap.methods.define_hidden(class, selector, new.method.address());
    } else {
        vm.heap.methods.define(class, selector, new.method.address());
    }
    let old = std::mem::replace(&mut definitions[selector], new);
    withdraw(vm, class, selector, &old, &definitions[selector], random)?;
    vm.retired.lock().unwrap().push(old.retire());
    Ok(())
}

/// Removes every cached use of `old`, by one of the means that covers them all.
fn withdraw(
    vm: &Vm,
    class: usize,
    selector: usize,
    old: &Definition,
    new: &Definition,
    random: &mut Rng,
) -> Result<(), Error> {
    let family = &vm.family;
    let action = old.method.action();
    let token = vm.heap.token(class, selector);
    // A bound site knows the final method under the key of whichever receiver came first.
    let has_one_key = selector != FINAL;
    let selector = selector as u64;
    let is_old = |case: &Case| case.action == action;
    match (random.u8(..100), &old.code, &new.code) {
        (0, ..) => family.invalidate(Scope::all()),
        (1..=4, ..) => family.invalidate(Scope::selector(selector)),
        (5..=9, ..) => family.invalidate(Scope::matching(&is_old)),
        (10..=19, ..) if has_one_key => family.invalidate(Scope::key(vm.heap.key(class))),
        (20..=44, ..) if has_one_key => {
            family.invalidate(Scope::pair(selector, vm.heap.key(class)))
        }
        (45..=64, Some(code), _) => family.invalidate(Scope::target(code.start())),
        (65..=84, Some(old), Some(new)) => family.retarget(old.start(), new.start()),
        (85.., ..) => family.replace(action, new.method.action()),
        _ => family.invalidate(Scope::token(token)),
    }
    .map(drop)
}

/// Puts another class at the same address, once no object of this one is left.
fn unload(vm: &Vm, class: usize) -> Result<(), Error> {
    let mut definitions = vm.heap.loaded[class].definitions.lock().unwrap();
    vm.heap.loaded[class].identity.store(UNLOADED, Ordering::Release);
    vm.safepoints.handshake();
    vm.family.invalidate(Scope::key(vm.heap.key(class)))?;
    vm.retired.lock().unwrap().extend(definitions.drain(..).map(Definition::retire));
    vm.load(class, &mut definitions);
    Ok(())
}

pub fn reclaim(vm: &Vm) -> Result<(), Error> {
    std::thread::sleep(PAUSE);
    let methods = std::mem::take(&mut *vm.retired.lock().unwrap());
    let epoch = vm.engine().epoch()?;
    vm.safepoints.handshake();
    if !vm.is_running() {
        // After a wrong dispatch, calls may still reach these.
        vm.retired.lock().unwrap().extend(methods);
        return Ok(());
    }
    vm.counts.peak_code_bytes.fetch_max(vm.engine().stats().committed_bytes, Ordering::Relaxed);
    // SAFETY: every calling thread has since been between calls or in a callee, and no other thread calls.
    unsafe { vm.engine().reclaim(epoch)? };
    vm.counts.reclaims.fetch_add(1, Ordering::Relaxed);
    Ok(())
}
