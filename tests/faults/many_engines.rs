//! A host with a thousand engines, as one with an engine for each isolate or tenant has.
//!
//! Everything is judged by counts. Run with `--nocapture` to see them.

use std::sync::Barrier;

use picache::{Action, Attachment, CodePtr, CodeWriter, Engine, Family, Scope, Site};
use picache_testkit::asm::Forwarder;
use picache_testkit::block::Memory;
use picache_testkit::numbers;
use picache_testkit::port::{Caller, Method};

use crate::footprint::{dumped, status_bytes};
use crate::heap::{heap_bytes, requested_by};
use crate::interpose;
use crate::process::{Child, emulator, isolated, mapping_count, mappings};

const ENGINES: usize = 1000;
const KIB: u64 = 1 << 10;

/// One mapping of the host's own, with a function for each engine.
/// It is never unmapped, so it outlives every attachment.
struct Jit {
    start: usize,
}

impl Jit {
    const FUNCTION_BYTES: usize = 64;

    fn new() -> Jit {
        // On x86-64 the kernel chooses the place. Where it would on aarch64, QEMU's own memory and the
        // threads' heaps can fill the whole branch range, with no engine's help.
        let hint = if cfg!(target_arch = "x86_64") { 0 } else { 300_usize << 30 };
        let protection = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let len = ENGINES * Jit::FUNCTION_BYTES;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without `MAP_FIXED` no existing mapping is touched.
        let start = unsafe { libc::mmap(hint as *mut _, len, protection, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Jit { start: start as usize }
    }

    /// Writes the function with this number, and attaches its call to `site`.
    fn compile(&self, number: usize, site: &Site) -> (CodePtr, Attachment) {
        let Forwarder { bytes, branch } = Forwarder::aligned();
        assert!(number < ENGINES && bytes.len() <= Jit::FUNCTION_BYTES);
        // SAFETY: the bytes are this function's alone. They are writable, and outlive the attachment.
        unsafe {
            let start = (self.start + number * Jit::FUNCTION_BYTES) as *const u8;
            start.cast_mut().copy_from(bytes.as_ptr(), bytes.len());
            let writer = CodeWriter::new(|patch| patch.store(patch.address().cast_mut()));
            let attached = site.attach_foreign(start.add(branch), &writer);
            let attachment = attached.unwrap_or_else(|error| panic!("engine {number}: {error}"));
            site.family().engine().publish(start, bytes.len()).unwrap();
            (start.into(), attachment)
        }
    }
}

/// An engine with one site, whose answer is the key plus the tenant's number.
struct Tenant {
    number: usize,
    /// Each is a way into the site.
    functions: Vec<CodePtr>,
    /// The calls in the host's mapping.
    attachments: Vec<Attachment>,
    _caller: Caller,
    site: Site,
    family: Family,
}

impl Tenant {
    /// It has an entry, and a call that is attached in the engine's code memory.
    fn new(number: usize) -> Tenant {
        // Under QEMU anonymous code memory is a System V segment, of which the system has few.
        let is_anonymous = number % 2 == 1 && emulator().is_none();
        let builder =
            if is_anonymous { Engine::builder().avoid_memfd() } else { Engine::builder() };
        let engine = builder.build().unwrap();
        let family = numbers::adding(&engine, number as u64).build().unwrap();
        let site = family.site(0);
        let caller = Caller::install(&site, &Forwarder::aligned(), Memory::Ours).unwrap();
        let functions = vec![site.entry().unwrap(), caller.start];
        let tenant =
            Tenant { number, functions, attachments: Vec::new(), _caller: caller, site, family };
        tenant.check();
        tenant
    }

    fn attach_in(&mut self, jit: &Jit) {
        let (function, attachment) = jit.compile(self.number, &self.site);
        self.functions.push(function);
        self.attachments.push(attachment);
        self.check();
    }

    fn check(&self) {
        for function in &self.functions {
            for key in [1, 2, 1, 2] {
                // SAFETY: the key is the argument, and every action is a constant.
                let result = unsafe { function.cast::<Method>()(key, 0) };
                assert_eq!(result, key + self.number as u64);
            }
        }
    }

    fn relink(&self) {
        self.family.invalidate(Scope::all()).unwrap();
        self.check();
    }
}

#[test]
fn all_attach_in_one_mapping_that_was_made_among_them() {
    isolated(|| {
        let mut tenants: Vec<_> = (0..ENGINES / 2).map(Tenant::new).collect();
        let jit = Jit::new();
        tenants.extend((ENGINES / 2..ENGINES).map(Tenant::new));
        for tenant in &mut tenants {
            tenant.attach_in(&jit);
        }
        let relink_all = || {
            for tenant in &tenants {
                tenant.relink();
            }
        };
        Child::start(relink_all).succeeds();
        relink_all();
    });
}

#[test]
fn the_last_hundred_cost_no_more_than_the_second() {
    isolated(|| {
        let jit = Jit::new();
        let mut tenants = Vec::with_capacity(ENGINES);
        let mut add_a_hundred = || {
            for _ in 0..100 {
                let mut tenant = Tenant::new(tenants.len());
                tenant.attach_in(&jit);
                tenants.push(tenant);
            }
        };
        // Reading the process's map shows as bytes of heap, since each line is allocated.
        let costs = [(); ENGINES / 100].map(|()| {
            let mut system_calls = 0;
            let bytes = requested_by(|| system_calls = interpose::record(&mut add_a_hundred).len());
            (system_calls, bytes)
        });
        println!("system calls and bytes of heap for each hundred engines: {costs:?}");
        let [_, (early_calls, early_bytes), .., (late_calls, late_bytes)] = costs;
        assert!(late_calls <= early_calls + early_calls / 10, "{costs:?}");
        assert!(late_bytes <= early_bytes + early_bytes / 10, "{costs:?}");
        assert!(late_calls <= 40 * 100, "{costs:?}");
    });
}

#[test]
fn each_takes_little_and_leaves_nothing() {
    isolated(|| {
        // The first engine builds the encoder's tables, which stay.
        drop(Tenant::new(0));
        let before = mapping_count();
        let heap = heap_bytes();
        let [address_space, resident] = ["VmSize:", "VmRSS:"].map(status_bytes);

        let tenants: Vec<_> = (0..ENGINES).map(Tenant::new).collect();
        let each = |total: u64| total / ENGINES as u64;
        let mappings_each = each((mapping_count() - before) as u64);
        assert!(mappings_each <= 4, "{mappings_each} mappings");
        // Under QEMU these figures would be the emulator's.
        if emulator().is_none() {
            let space_each = each(status_bytes("VmSize:") - address_space) / KIB;
            let resident_each = each(status_bytes("VmRSS:") - resident) / KIB;
            let dumped_each =
                each(dumped().iter().map(|range| range.end - range.start).sum()) / KIB;
            println!(
                "each engine: {mappings_each} mappings, {space_each} KiB of address space, \
                 {resident_each} KiB resident, {dumped_each} KiB of code in a core dump"
            );
            assert!(space_each <= 65 * 1024);
            assert!(resident_each <= 96 + 8 * region::page::size() as u64 / KIB);
            assert!(dumped_each <= 64);
        }

        drop(tenants);
        assert!(heap_bytes() - heap <= 1024, "{} bytes are left", heap_bytes() - heap);
        // The C library's allocator may keep a mapping or two that it has grown into.
        assert!(mapping_count() <= before + 4, "{before}, then {}", mapping_count());
    });
}

#[test]
fn threads_make_and_drop_them_while_another_forks() {
    const THREADS: usize = 4;
    isolated(|| {
        let jit = Jit::new();
        let all_exist = Barrier::new(THREADS);
        let own = Tenant::new(0);
        let run = |first: usize| {
            let mut tenants = Vec::new();
            for number in (first..ENGINES).step_by(THREADS) {
                let mut tenant = Tenant::new(number);
                tenant.attach_in(&jit);
                tenants.push(tenant);
            }
            all_exist.wait();
            for tenant in tenants {
                tenant.relink();
            }
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..THREADS).map(|first| scope.spawn(move || run(first))).collect();
            for _ in 0..20 {
                let in_child = || {
                    own.relink();
                    Tenant::new(1).relink();
                };
                Child::start(in_child).succeeds();
                if threads.iter().all(|thread| thread.is_finished()) {
                    break;
                }
            }
        });
    });
}

/// An engine among many starts with little room near the host's code, and must be able to grow.
#[test]
fn one_among_many_can_still_make_many_stubs() {
    isolated(|| {
        let jit = Jit::new();
        let mut tenants: Vec<_> = (0..32).map(Tenant::new).collect();
        for tenant in &mut tenants {
            tenant.attach_in(&jit);
        }
        let engine = tenants[31].family.engine();
        let site = tenants[31].family.site(1);
        let (function, _attachment) = jit.compile(32, &site);
        // Each arena has one writable view.
        let arenas =
            || mappings().iter().filter(|view| view.is_shared() && view.is_writable()).count();
        let before = arenas();
        // Each answer needs a stub of its own, and none is reclaimed.
        for value in 0..20_000 {
            site.reset().unwrap();
            site.lookup_with(0, |_| Action::constant(value));
            // SAFETY: the key is the argument, and the action is a constant.
            assert_eq!(unsafe { function.cast::<Method>()(0, 0) }, value);
        }
        assert!(site.dump().contains("stub at"), "{}", site.dump());
        let added = (arenas() - before) as u32;
        let used = engine.stats().committed_bytes;
        println!("{added} more arenas for {used} bytes");
        assert!(used >= 512 * KIB);
        // Each one triples the room, and the last was mapped only when all that was used.
        assert!(added > 0 && 64 * KIB * 3_u64.pow(added - 1) < used);
    });
}
