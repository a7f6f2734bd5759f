//! Address space that is reserved and not used must cost little, whatever counts it.
//!
//! Under QEMU the limits, the locks and the figures would be the emulator's, so these do nothing.

use std::ops::Range;

use picache::Engine;
use picache_testkit::grid::{Grid, OWN_WAYS};
use picache_testkit::world::World;

use crate::process::{Child, emulator, isolated, limit};

const MIB: u64 = 1 << 20;

fn natively(body: impl FnOnce()) {
    if emulator().is_none() {
        isolated(body);
    }
}

pub fn status_bytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|word| *word != field);
    words.nth(1).unwrap().parse::<u64>().unwrap() << 10
}

fn leave_address_space(bytes: u64) {
    limit(libc::RLIMIT_AS, status_bytes("VmSize:") + bytes);
}

#[test]
fn an_address_space_limit_leaves_room_for_code_the_heap_and_a_fork() {
    natively(|| {
        for spare in [4, 9, 17, 33, 64, 65, 97, 129].map(|mib| mib * MIB) {
            for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
                Child::start(|| {
                    leave_address_space(spare);
                    Grid::with(&World::on(builder.build().unwrap()), &OWN_WAYS, |grid| {
                        assert_eq!(grid.refusals, []);
                        let _heap =
                            region::alloc(spare as usize / 4, region::Protection::NONE).unwrap();
                        Child::start(|| grid.relink(100)).succeeds();
                    });
                })
                .succeeds();
            }
        }
    });
}

#[test]
fn a_fork_needs_address_space_only_for_the_code_in_use() {
    natively(|| {
        let engines = [Engine::builder(), Engine::builder().avoid_memfd()];
        let worlds = engines.map(|builder| World::on(builder.build().unwrap()));
        leave_address_space(MIB);
        for world in &worlds {
            Grid::with(world, &OWN_WAYS, |grid| Child::start(|| grid.relink(100)).succeeds());
        }
    });
}

/// What the kernel says of one of the process's shared mappings.
#[derive(Default)]
struct SharedMapping {
    range: Range<u64>,
    resident_bytes: u64,
    is_in_core_dump: bool,
}

fn shared_mappings() -> Vec<SharedMapping> {
    let mut mappings = Vec::new();
    let mut current = SharedMapping::default();
    // A mapping's lines start with its range, and end with its flags.
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        if let Some((start, end)) = line.split(' ').next().unwrap().split_once('-') {
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            current.range = start..end;
        } else if let Some(size) = line.strip_prefix("Rss:") {
            let kibibytes: u64 = size.trim_end_matches("kB").trim().parse().unwrap();
            current.resident_bytes = kibibytes << 10;
        } else if line.starts_with("VmFlags:") && line.contains(" sh") {
            current.is_in_core_dump = !line.contains(" dd");
            mappings.push(std::mem::take(&mut current));
        }
    }
    mappings
}

/// The resident bytes of the process's shared mappings. `RssShmem` would also count the test program
/// itself, if that is in a file system in memory.
fn resident_in_shared_mappings() -> u64 {
    let total = shared_mappings().iter().map(|mapping| mapping.resident_bytes).sum();
    assert_ne!(total, 0, "an engine's code memory is shared");
    total
}

#[test]
fn locking_memory_does_not_fill_the_arena() {
    natively(|| {
        // SAFETY: it takes no pointer.
        if unsafe { libc::mlockall(libc::MCL_FUTURE) } != 0 {
            return println!("this user may not lock memory");
        }
        let world = World::new();
        Grid::with(&world, &OWN_WAYS, |grid| assert_eq!(grid.refusals, []));
        assert!(resident_in_shared_mappings() < MIB);
        // Anonymous memory is filled as it is mapped, so only its budget keeps it small.
        let small = Engine::builder().avoid_memfd().budget(64 << 10).build().unwrap();
        assert_eq!(small.patching(), Ok(()));
        assert!(resident_in_shared_mappings() < 3 * MIB);
    });
}

/// The shared memory that a core dump would have.
pub fn dumped() -> Vec<Range<u64>> {
    let in_dump = shared_mappings().into_iter().filter(|mapping| mapping.is_in_core_dump);
    in_dump.map(|mapping| mapping.range).collect()
}

#[test]
fn a_core_dump_has_all_code_and_little_more() {
    natively(|| {
        for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
            let (engine, mut blocks) = (builder.build().unwrap(), Vec::new());
            for (len, most) in [(MIB, 4 * MIB), (4 * MIB, 8 * MIB), (5 * MIB, 16 * MIB)] {
                let code = engine.allocate(len as usize).unwrap();
                let start = code.start().as_ptr() as u64;
                blocks.push(code);
                let check = || {
                    let [range] = &dumped()[..] else { panic!("{:x?}", dumped()) };
                    assert!(range.start < start && start + len <= range.end);
                    assert!(range.end - range.start <= most);
                };
                check();
                Child::start(check).succeeds();
            }
        }
    });
}
