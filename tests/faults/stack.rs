//! A stack that overflows in a miss does so before any lock is taken.

use std::hint::black_box;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use picache::{Action, Engine, Family, Key, SiteOptions};
use picache_testkit::port::{Port, Way};

use crate::process::{Child, isolated};

/// What the manual promises to be enough.
const ENOUGH: usize = if cfg!(debug_assertions) { 64 << 10 } else { 16 << 10 };
const BEFORE_THE_MISS: i32 = 10;
const IN_THE_MISS: i32 = 11;

static ENGINE: OnceLock<Engine> = OnceLock::new();
static WAS_ASKED: AtomicBool = AtomicBool::new(false);

extern "C" fn on_overflow(_: i32) {
    let outcome = if WAS_ASKED.load(Ordering::Relaxed) { IN_THE_MISS } else { BEFORE_THE_MISS };
    // SAFETY: the calls only set a timer and end the process.
    unsafe {
        libc::alarm(20);
        // It takes every lock.
        ENGINE.get().unwrap().stats();
        libc::_exit(outcome);
    }
}

/// Runs `body` with a guard page about `room` bytes below it.
fn with_room(room: usize, body: &dyn Fn()) {
    #[inline(never)]
    fn descend(floor: usize, body: &dyn Fn()) {
        let here = 0_u8;
        if black_box(&raw const here) as usize > floor {
            descend(floor, body)
        } else {
            body()
        }
        black_box(&here);
    }
    let (page, here) = (region::page::size(), 0_u8);
    let guard = (&raw const here as usize - 4 * ENOUGH - page) / page * page;
    descend(guard - page, &|| ());
    let spare = vec![0_u8; 1 << 20].leak();
    // SAFETY: the handler has a stack of its own, and the guard is in the unused part of ours.
    unsafe {
        let stack =
            libc::stack_t { ss_sp: spare.as_mut_ptr().cast(), ss_flags: 0, ss_size: 1 << 20 };
        assert_eq!(libc::sigaltstack(&stack, std::ptr::null_mut()), 0);
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (on_overflow as *const () as usize, libc::SA_ONSTACK);
        assert_eq!(libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut()), 0);
        assert_eq!(libc::mprotect(guard as *mut _, page, libc::PROT_NONE), 0);
    }
    descend(guard + page + room, body);
}

/// The selector chooses among answers that make each shape of stub.
fn family(engine: &Engine, two_words: bool) -> Family {
    let builder = engine.family(Key::arg(0), |miss| {
        WAS_ASKED.store(true, Ordering::Relaxed);
        match miss.selector() {
            0 => Action::constant(0),
            1 => Action::constant(miss.key()),
            _ if miss.key() % 3 == 0 => Action::constant(miss.key()),
            _ => Action::call_with(identity as *const (), miss.key()),
        }
    });
    extern "C" fn identity(key: u64) -> u64 {
        key
    }
    if two_words { builder.second_key(Key::arg(1)) } else { builder }.build().unwrap()
}

/// How a child ends that takes sites from unlinked to megamorphic with `room` bytes of stack.
fn outcome(way: Way, room: usize) -> i32 {
    let child = Child::start(|| {
        let engine = ENGINE.get_or_init(|| Engine::builder().perf_map(true).build().unwrap());
        std::fs::remove_file(format!("/tmp/perf-{}.map", std::process::id())).unwrap();
        let mut sites = Vec::new();
        for family in [family(engine, false), family(engine, true)] {
            let site = |selector| family.site_with(selector, SiteOptions::new().limit(16)).unwrap();
            sites.extend((0..3).map(site));
        }
        let ports: Vec<_> = sites.iter().map(|site| Port::open(site, way)).collect();
        with_room(room, &|| {
            for (port, index) in ports.iter().flat_map(|port| (0..40).map(move |it| (port, it))) {
                // SAFETY: the keys are the arguments, and every action returns a word.
                unsafe { port.call(index * index * 0x1_0000_0011, index % 3) };
            }
        });
    });
    let status = child.wait();
    status.code().unwrap_or_else(|| panic!("{way:?} with {room} bytes ended with {status}"))
}

#[test]
fn room_for_the_first_miss_is_room_for_all() {
    isolated(|| {
        for way in [Way::Entry, Way::Attached, Way::Foreign, Way::Lookup] {
            let (mut short, mut enough) = (0, ENOUGH);
            assert_eq!(outcome(way, enough), 0, "{way:?}");
            while enough - short > 64 {
                let room = (short + enough) / 2;
                match outcome(way, room) {
                    0 => enough = room,
                    BEFORE_THE_MISS => short = room,
                    other => panic!("{way:?} with {room} bytes ended with {other}"),
                }
            }
            println!("{way:?} needs {enough} bytes");
        }
    });
}
