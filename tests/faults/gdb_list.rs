//! The list that GDB reads, when the VM defines it and has entries of its own there.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicI64, AtomicPtr, AtomicU32, Ordering::SeqCst};

use picache::{Action, Engine, Key, SiteState};
use picache_testkit::grid::{Grid, OWN_WAYS, reclaim, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::World;

use crate::process::{Child, isolated};

#[repr(C)]
struct Descriptor {
    version: u32,
    action: AtomicU32,
    relevant: AtomicPtr<Entry>,
    first: AtomicPtr<Entry>,
}

#[derive(Default)]
#[repr(C)]
struct Entry {
    next: AtomicPtr<Entry>,
    previous: AtomicPtr<Entry>,
    object: usize,
    len: usize,
}

#[unsafe(export_name = "__jit_debug_descriptor")]
static LIST: Descriptor = Descriptor {
    version: 1,
    action: AtomicU32::new(0),
    relevant: AtomicPtr::new(null_mut()),
    first: AtomicPtr::new(null_mut()),
};
/// How many entries a debugger would have been told of.
static ANNOUNCED: AtomicI64 = AtomicI64::new(0);

#[unsafe(no_mangle)]
extern "C" fn __jit_debug_register_code() {
    ANNOUNCED.fetch_add(if LIST.action.load(SeqCst) == 1 { 1 } else { -1 }, SeqCst);
}

fn follow<'a>(link: &AtomicPtr<Entry>) -> Option<&'a Entry> {
    // SAFETY: no entry is freed while the test looks at it.
    unsafe { link.load(SeqCst).as_ref() }
}

/// Has an entry of the VM's in the list while `body` runs, as LLVM would put it there.
fn with_own_entry(body: impl FnOnce()) {
    let entry = Entry { next: LIST.first.load(SeqCst).into(), ..Entry::default() };
    let address = std::ptr::from_ref(&entry).cast_mut();
    follow(&entry.next).inspect(|next| next.previous.store(address, SeqCst));
    LIST.first.store(address, SeqCst);
    body();
    follow(&entry.next).inspect(|next| next.previous.store(entry.previous.load(SeqCst), SeqCst));
    follow(&entry.previous)
        .map_or(&LIST.first, |it| &it.next)
        .store(entry.next.load(SeqCst), SeqCst);
}

/// How many entries name `routine`. It checks the links, and that each of ours was announced.
fn listed(routine: &str) -> usize {
    let all: Vec<_> = std::iter::successors(follow(&LIST.first), |it| follow(&it.next)).collect();
    assert!(all.windows(2).all(|pair| std::ptr::eq(pair[1].previous.load(SeqCst), pair[0])));
    // SAFETY: each points to its object file.
    let object =
        |it: &&Entry| unsafe { std::slice::from_raw_parts(it.object as *const u8, it.len) };
    let ours: Vec<_> = all.iter().filter(|it| it.len > 0).map(object).collect();
    assert_eq!(ours.len() as i64, ANNOUNCED.load(SeqCst));
    ours.into_iter().filter(|object| String::from_utf8_lossy(object).contains(routine)).count()
}

fn engine() -> Engine {
    // SAFETY: each test has its own process, and edits the list only on this thread.
    unsafe { Engine::builder().gdb(true) }.build().unwrap()
}

fn world() -> World {
    World::on(engine())
}

#[test]
fn an_entry_lasts_as_long_as_its_stub() {
    isolated(|| {
        Grid::with(&World::new(), &OWN_WAYS, |_| assert!(follow(&LIST.first).is_none()));
        with_own_entry(|| {
            let world = world();
            let site = world.site_for(SiteState::Polymorphic);
            world.warm(&Port::open(&site, Way::Entry), SiteState::Polymorphic);
            let follows_reclaims = || {
                let counts = || {
                    ["monomorphic", "cold", "polymorphic"]
                        .map(|kind| listed(&format!("picache::{kind}")))
                };
                assert_eq!(counts(), [1, 1, 1]);
                reclaim(&world.engine);
                assert_eq!(counts(), [0, 1, 1]);
            };
            Child::start(follows_reclaims).succeeds();
            follows_reclaims();
        });
        assert_eq!(listed("picache::"), 0);
    });
}

#[test]
fn a_retired_family_leaves_no_entry_and_no_name() {
    isolated(|| {
        let engine = engine();
        for _the_same_id in 0..2 {
            let family = engine.family(Key::arg(0), |_| Action::constant(0)).build().unwrap();
            assert!(!family.site(1).dump().contains("area"));
            family.name_selector(1, "area").unwrap();
            // SAFETY: the key loads nothing, and the action is a constant.
            unsafe { Port::open(&family.site(1), Way::Entry).call(0, 0) };
            assert_eq!((listed("picache::entry"), listed("picache::monomorphic area")), (1, 1));
            // SAFETY: its only call has ended.
            unsafe { family.retire() }.unwrap();
            reclaim(&engine);
            assert_eq!(listed("picache::"), 0);
        }
    });
}

#[test]
fn the_vm_and_two_engines_edit_it_at_once_with_no_common_lock() {
    isolated(|| {
        with_own_entry(|| {
            let relink = |world: World| {
                let site = world.site_for(SiteState::Unlinked);
                let port = Port::open(&site, Way::Entry);
                for base in 0..200 {
                    redefine(&world, base).unwrap();
                    site.reset().unwrap();
                    reclaim(&world.engine);
                    assert_eq!(world.call(&port, 0), base);
                }
            };
            let threads = [world(), world()].map(|world| std::thread::spawn(move || relink(world)));
            while !threads.iter().all(|thread| thread.is_finished()) {
                with_own_entry(|| {});
            }
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            assert_eq!(listed("picache::"), 0);
        });
    });
}
