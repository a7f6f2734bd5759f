//! Starts the threads, and judges what they did.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use picache::Error;
use picache_testkit::port::Way;

use crate::caller::{self, SendSite};
use crate::calling_slots::CallingSlots;
use crate::neighbours::Neighbours;
use crate::property::Properties;
use crate::recovery::Recovery;
use crate::vm::Vm;
use crate::{Options, collector, method, mutator, report, waves};

const MUTATORS: usize = 2;
const SHARED_SITES: usize = 120;
const PROGRESS_LINES: u32 = 10;
/// A run of this length must come to every feature. A shorter one need not.
const SECONDS_FOR_EVERY_FEATURE: u64 = 3;
/// How much longer such a run may go on in order to do so. On a slow or busy host, the rarest
/// features happen only about once in a few seconds.
const OVERTIME: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(10);

/// Returns whether every dispatch was right, and every feature was exercised.
pub fn run(options: &Options) -> Result<bool, Error> {
    if options.waves > 0 {
        return waves::run(options.waves, options.threads, options.seed);
    }
    let mut random = fastrand::Rng::with_seed(options.seed);
    let vm = &Vm::new(options.threads as usize)?;
    let sends: Vec<_> =
        (0..SHARED_SITES).map(|_| SendSite::random(vm, &mut random)).collect::<Result<_, _>>()?;
    let ports: Vec<_> = (sends.iter().flat_map(|send| Way::ALL.map(|way| send.open(way))))
        .collect::<Result<_, _>>()?;
    let properties = &Properties::new(vm, &mut random)?;
    let calling_slots = &CallingSlots::new(vm, &mut random)?;
    let neighbours = &Neighbours::new(vm, &mut random)?;
    let recovery = &Recovery::new(vm)?;
    let sends = &sends;
    let ports = &ports;
    let needs_every_feature = options.seconds >= SECONDS_FOR_EVERY_FEATURE;

    println!("{} threads call and {MUTATORS} redefine, for {} s", options.threads, options.seconds);
    std::thread::scope(|scope| {
        let mut moves = random.fork();
        let collect = move || vm.work(|| collector::cycle(vm, properties, recovery, &mut moves));
        let mut threads = vec![scope.spawn(collect)];
        for index in 0..options.threads as usize {
            let mut random = random.fork();
            threads.push(scope.spawn(move || {
                let presence = vm.safepoints.enter(index);
                let _inhabitant = vm.world.enter();
                vm.work(|| {
                    match random.u8(..15) {
                        0..=2 => properties.burst(&vm.counts.slots, &mut random),
                        3..=6 => calling_slots.burst(vm, &presence, &mut random)?,
                        7 => neighbours.burst(vm, &mut random),
                        8..=10 => recovery.burst(vm, &mut random)?,
                        _ => caller::burst(vm, ports, &mut random)?,
                    }
                    presence.poll();
                    vm.world.poll();
                    Ok(())
                })
            }));
        }
        for mut random in [(); MUTATORS].map(|()| random.fork()) {
            threads.push(scope.spawn(move || {
                vm.work(|| {
                    let _step = vm.world.step();
                    mutator::step(vm, sends, &mut random)?;
                    calling_slots.change(&mut random)?;
                    neighbours.change(&mut random)?;
                    recovery.change(&mut random)?;
                    properties.change(&mut random)
                })
            }));
        }
        watch(vm, Duration::from_secs(options.seconds));
        let deadline = Instant::now() + OVERTIME;
        let is_unfinished =
            || needs_every_feature && !unexercised(vm, properties, recovery).is_empty();
        while vm.is_running() && is_unfinished() && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
        vm.stop();
        for thread in threads {
            thread.join().expect("a thread panicked")?;
        }
        Ok::<_, Error>(())
    })?;
    report::summary(vm, &properties.counts, &recovery.counts);
    if method::WRONG_DISPATCHES.load(Ordering::Relaxed) > 0 {
        return Ok(false);
    }
    if vm.counts.relocations.load(Ordering::Relaxed) == 0 {
        eprintln!("stress: never relocated");
        return Ok(false);
    }
    let unexercised = unexercised(vm, properties, recovery);
    if needs_every_feature && !unexercised.is_empty() {
        eprintln!("stress: never exercised: {}", unexercised.join(", "));
        return Ok(false);
    }
    Ok(true)
}

/// The features that the run has not yet come to.
fn unexercised(vm: &Vm, properties: &Properties, recovery: &Recovery) -> Vec<String> {
    let mut features = vm.counts.slots.unexercised();
    let others =
        [properties.counts.unexercised(), recovery.counts.unexercised(), vm.counts.unexercised()];
    features.extend(others.concat().into_iter().map(String::from));
    if vm.world.parked_in_resolvers.load(Ordering::Relaxed) == 0 {
        features.push("relocation with a thread in a resolver".into());
    }
    features
}

fn watch(vm: &Vm, duration: Duration) {
    let start = Instant::now();
    report::heading();
    for line in 1..=PROGRESS_LINES {
        while vm.is_running() && start.elapsed() < duration * line / PROGRESS_LINES {
            std::thread::sleep(POLL);
        }
        if vm.is_running() {
            report::progress(vm, start.elapsed());
        }
    }
}
