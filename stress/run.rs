//! Starts the threads, and judges what they did.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use picache::Error;
use picache_testkit::port::Way;

use crate::caller::{self, SendSite};
use crate::calling_slots::CallingSlots;
use crate::neighbours::Neighbours;
use crate::property::Properties;
use crate::vm::Vm;
use crate::{Options, collector, method, mutator, report, waves};

const MUTATORS: usize = 2;
const SHARED_SITES: usize = 120;
const PROGRESS_LINES: u32 = 10;
/// A shorter run, on a slow or busy host, may not come to everything.
const SECONDS_FOR_EVERY_FEATURE: u64 = 3;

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
    let sends = &sends;
    let ports = &ports;

    println!("{} threads call and {MUTATORS} redefine, for {} s", options.threads, options.seconds);
    std::thread::scope(|scope| {
        let mut moves = random.fork();
        let collect = move || vm.work(|| collector::cycle(vm, properties, &mut moves));
        let mut threads = vec![scope.spawn(collect)];
        for index in 0..options.threads as usize {
            let mut random = random.fork();
            threads.push(scope.spawn(move || {
                let presence = vm.safepoints.enter(index);
                let _inhabitant = vm.world.enter();
                vm.work(|| {
                    match random.u8(..12) {
                        0..=2 => properties.burst(&vm.counts.slots, &mut random),
                        3..=6 => calling_slots.burst(vm, &presence, &mut random)?,
                        7 => neighbours.burst(vm, &mut random),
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
                    properties.change(&mut random)
                })
            }));
        }
        watch(vm, Duration::from_secs(options.seconds));
        vm.stop();
        for thread in threads {
            thread.join().expect("a thread panicked")?;
        }
        Ok::<_, Error>(())
    })?;
    report::summary(vm, &properties.counts);
    if method::WRONG_DISPATCHES.load(Ordering::Relaxed) > 0 {
        return Ok(false);
    }
    if vm.counts.relocations.load(Ordering::Relaxed) == 0 {
        eprintln!("stress: never relocated");
        return Ok(false);
    }
    let mut unexercised = vm.counts.slots.unexercised();
    unexercised.extend(properties.counts.unexercised().into_iter().map(String::from));
    if vm.world.parked_in_resolvers.load(Ordering::Relaxed) == 0 {
        unexercised.push("relocation with a thread in a resolver".into());
    }
    if options.seconds >= SECONDS_FOR_EVERY_FEATURE && !unexercised.is_empty() {
        eprintln!("stress: never exercised: {}", unexercised.join(", "));
        return Ok(false);
    }
    Ok(true)
}

fn watch(vm: &Vm, duration: Duration) {
    let start = Instant::now();
    report::heading();
    for line in 1..=PROGRESS_LINES {
        while vm.is_running() && start.elapsed() < duration * line / PROGRESS_LINES {
            std::thread::sleep(Duration::from_millis(10));
        }
        if vm.is_running() {
            report::progress(vm, start.elapsed());
        }
    }
}
