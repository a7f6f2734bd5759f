//! Dropping what a call is in the middle of using.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use picache::{Attachment, Code, CodeWriter, Site};
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::grid::{before_each_miss, reclaim};
use picache_testkit::port::{Method, Port, Way};
use picache_testkit::world::{SELECTOR, STAGES, World};

use crate::process::isolated;

const FORWARDERS: [fn() -> Forwarder; 3] =
    [Forwarder::aligned, Forwarder::unaligned, Forwarder::tail];

fn attach(site: &Site, forwarder: &Forwarder) -> (Code, Attachment, Method) {
    let code = asm::install(site.family().engine(), &forwarder.bytes).unwrap();
    let attachment = site.attach(&code, forwarder.branch).unwrap();
    // SAFETY: a forwarder has the signature of the methods that it calls.
    let function = unsafe { code.publish().unwrap().cast() };
    (code, attachment, function)
}

/// Calls `function`, whose resolver drops `doomed` and makes a site that takes its place.
fn call_and_drop(
    world: &World,
    function: Method,
    class: usize,
    doomed: impl Send + 'static,
    reclaims: bool,
) {
    let (doomed, successor) = (Mutex::new(Some(doomed)), Arc::new(Mutex::new(None)));
    let made = Arc::clone(&successor);
    world.intercept(move |miss, action| {
        drop(doomed.lock().unwrap().take().expect("one miss"));
        let family = miss.family();
        if reclaims {
            reclaim(family.engine());
        }
        let site = family.site(SELECTOR + 1);
        site.entry().unwrap();
        *made.lock().unwrap() = Some(site);
        action
    });
    // SAFETY: the object suits the family, and the code returned to is not reclaimed.
    assert_eq!(unsafe { function(world.receiver(class), 0) }, class as u64);
    world.intercept(|_, action| action);
    let successor = successor.lock().unwrap().take().expect("the resolver ran");
    assert_eq!(successor.profile().cases, [], "the answer was for another site");
    assert_eq!(world.call(&Port::open(&successor, Way::Entry), 2), 2);
}

#[test]
fn the_resolver_drops_and_reclaims_the_entry() {
    before_each_miss(&[Way::Entry], |world, site, approach, class| {
        // SAFETY: an entry has the signature of the methods.
        let entry = unsafe { site.entry().unwrap().cast() };
        approach.after_attaching(&site);
        call_and_drop(world, entry, class, site, true);
        assert_eq!(world.engine.stats().links, 0);
    });
}

#[test]
fn the_resolver_drops_the_site_the_attachment_or_the_code() {
    for (forwarder, choice) in FORWARDERS.into_iter().flat_map(|it| (1..8).map(move |n| (it, n))) {
        before_each_miss(&[Way::Attached], |world, site, approach, class| {
            let (code, attachment, function) = attach(&site, &forwarder());
            approach.after_attaching(&site);
            let parts: [Box<dyn Send>; 3] = [Box::new(site), Box::new(attachment), Box::new(code)];
            let (doomed, kept): (Vec<_>, Vec<_>) =
                parts.into_iter().enumerate().partition(|(index, _)| choice >> index & 1 == 1);
            // The call returns to the code, which therefore must not be reclaimed meanwhile.
            call_and_drop(world, function, class, doomed, choice & 0b100 == 0);
            drop(kept);
            reclaim(&world.engine);
            let stats = world.engine.stats();
            assert_eq!(
                (stats.links, stats.stubs, stats.code_bytes, stats.garbage_bytes),
                (0, 0, 0, 0)
            );
        });
    }
}

#[test]
fn calls_go_on_while_another_thread_detaches() {
    for (forwarder, stage) in FORWARDERS.into_iter().flat_map(|it| STAGES.map(|stage| (it, stage)))
    {
        let world = World::new();
        let site = world.site_for(stage.state);
        let warm = || world.warm_to(&Port::open(&site, Way::Lookup), stage).max(1);
        // A call is cold only if its site grows after it is attached.
        if !stage.is_cold {
            warm();
        }
        let (code, attachment, function) = attach(&site, &forwarder());
        let classes = warm();
        let call_each = || {
            for class in 0..classes {
                // SAFETY: the object suits the family, and nothing is reclaimed.
                assert_eq!(unsafe { function(world.receiver(class), 0) }, class as u64);
            }
        };
        let (calling, detached) = (std::sync::Barrier::new(2), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                calling.wait();
                while !detached.load(Ordering::Acquire) {
                    call_each();
                }
                call_each();
            });
            calling.wait();
            for _ in 0..20 {
                site.reset().unwrap();
            }
            drop((attachment, site, code));
            detached.store(true, Ordering::Release);
        });
        assert_eq!(world.engine.stats().links, 0);
    }
}

#[test]
fn a_tail_call_takes_the_place_of_a_call_that_is_on_its_way_to_a_miss() {
    static ON_FAULT: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);
    extern "C" fn handler(_signal: i32) {
        ON_FAULT.lock().unwrap().take().expect("one fault")();
    }
    isolated(|| {
        let (world, forwarder) = (World::new(), Forwarder::aligned());
        let site = world.family.site(SELECTOR);
        let (mut code, attachment, function) = attach(&site, &forwarder);
        // The miss entry stops at its load of the key, with no lock held.
        let mut page = region::alloc(8, region::Protection::NONE).unwrap();
        let (object, key) = (page.as_mut_ptr::<u64>() as usize, world.key(3));
        *ON_FAULT.lock().unwrap() = Some(Box::new(move || {
            drop(attachment);
            code.write(forwarder.branch, asm::JUMP).unwrap();
            std::mem::forget((site.attach(&code, forwarder.branch).unwrap(), code));
            // SAFETY: the page is ours.
            unsafe {
                region::protect(object as *const u64, 8, region::Protection::READ_WRITE).unwrap();
                (object as *mut u64).write(key);
            }
        }));
        // SAFETY: the handler makes the receiver an object of the family.
        unsafe {
            libc::signal(libc::SIGSEGV, handler as *const () as usize);
            assert_eq!(function(object as u64, 0), 3);
        }
    });
}

#[test]
fn an_attachment_keeps_its_writer_which_may_own_the_memory() {
    for forwarder in FORWARDERS {
        let (world, Forwarder { bytes, branch }) = (World::new(), forwarder());
        let memory = Arc::new(ForeignCode::new(bytes.len()));
        memory.write(&world.engine, 0, &bytes);
        let (address, store, mapped) =
            (memory.address(branch), memory.store(), Arc::downgrade(&memory));
        let writer = CodeWriter::new(move |patch| {
            let _owned = &memory;
            store(patch)
        });
        // SAFETY: the writer keeps the memory, which never runs.
        let attachment = unsafe { world.family.site(SELECTOR).attach_foreign(address, &writer) };
        drop(writer);
        assert_eq!(mapped.strong_count(), 1);
        drop(attachment.unwrap());
        assert_eq!(mapped.strong_count(), 0);
    }
}
