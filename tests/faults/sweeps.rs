//! Long sweeps: what goes on meanwhile, and that short ones stay short.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use picache::{Action, Attachment, CodeWriter, Engine, Family, Key, Scope, Site, SiteOptions};
use picache_testkit::asm::Forwarder;
use picache_testkit::foreign::ForeignCode;
use picache_testkit::port::{Port, Way};

use crate::heap::requested_by;
use crate::process::{Child, emulator, isolated};

/// Enough for every shard to have several steps.
const SITES: usize = 4096;
const CALLER_BYTES: usize = 32;

fn echoing(engine: &Engine) -> Family {
    let family = engine.family(Key::arg(0), |miss| Action::constant(miss.key()));
    family.relink_limit(0).build().unwrap()
}

/// Sites that are linked, in the VM's memory. Fields drop in order.
struct Population {
    _attachments: Vec<Attachment>,
    sites: Vec<Site>,
    _memory: ForeignCode,
}

/// `in_writer` runs before each patch.
fn populate(family: &Family, in_writer: impl Fn() + Send + Sync + 'static) -> Population {
    let (memory, mut caller) = (ForeignCode::new(SITES * CALLER_BYTES), Forwarder::aligned());
    caller.bytes.resize(CALLER_BYTES, 0);
    memory.write(family.engine(), 0, &caller.bytes.repeat(SITES));
    let store = memory.store();
    let writer = CodeWriter::new(move |patch| (in_writer(), store(patch)).1);
    let sites: Vec<_> = (0..SITES as u64).map(|selector| family.site(selector)).collect();
    let attach = |(index, site): (usize, &Site)| {
        site.lookup(1);
        // SAFETY: the attachments are dropped before the memory, which never runs.
        unsafe {
            site.attach_foreign(memory.address(index * CALLER_BYTES + caller.branch), &writer)
        }
    };
    let _attachments = sites.iter().enumerate().map(attach).collect::<Result<_, _>>().unwrap();
    Population { _attachments, sites, _memory: memory }
}

fn wait_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::yield_now();
    }
}

#[test]
fn a_miss_in_another_family_patches_in_the_middle_of_a_sweep() {
    let engine = Engine::new().unwrap();
    let (swept, other) = (echoing(&engine), echoing(&engine));
    let (is_slow, patches) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let _population = populate(&swept, {
        let (is_slow, patches) = (Arc::clone(&is_slow), Arc::clone(&patches));
        move || {
            if is_slow.load(SeqCst) {
                patches.fetch_add(1, SeqCst);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    });
    let site = other.site(0);
    let port = Port::open(&site, Way::Attached);
    is_slow.store(true, SeqCst);
    std::thread::scope(|scope| {
        scope.spawn(|| swept.invalidate(Scope::matching(&|_| true)).unwrap());
        wait_until(|| patches.load(SeqCst) > 0);
        // SAFETY: the key is the argument, and every action is a constant.
        assert_eq!(unsafe { port.call(7, 0) }, 7);
        is_slow.store(false, SeqCst);
    });
    assert!(site.dump().contains("stub at"));
    assert!(patches.load(SeqCst) < SITES / 2, "it waited for {patches:?} patches");
}

#[test]
fn a_visit_shares_no_lock_with_another_familys_patch() {
    let engine = Engine::new().unwrap();
    let (visited, patched) = (echoing(&engine), echoing(&engine));
    let [should_wait, is_waiting] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let _visited = populate(&visited, || ());
    let population = populate(&patched, {
        let (should_wait, is_waiting) = (Arc::clone(&should_wait), Arc::clone(&is_waiting));
        move || {
            is_waiting.store(should_wait.load(SeqCst), SeqCst);
            wait_until(|| !should_wait.load(SeqCst));
        }
    });
    should_wait.store(true, SeqCst);
    std::thread::scope(|scope| {
        scope.spawn(|| population.sites[0].lookup(2));
        wait_until(|| is_waiting.load(SeqCst));
        let (sender, receiver) = std::sync::mpsc::channel();
        scope.spawn(move || visited.visit(|case| _ = sender.send(case.key)));
        let shown = receiver.recv_timeout(Duration::from_secs(60));
        should_wait.store(false, SeqCst);
        assert_eq!(shown, Ok(1));
    });
}

#[test]
fn an_engines_writers_run_one_at_a_time() {
    static RUNNING: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);
    let engine = Engine::new().unwrap();
    let start = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                start.wait();
                let family = echoing(&engine);
                let _population = populate(&family, || {
                    MOST.fetch_max(RUNNING.fetch_add(1, SeqCst) + 1, SeqCst);
                    std::hint::black_box([0_u8; 4096]);
                    RUNNING.fetch_sub(1, SeqCst);
                });
                family.invalidate(Scope::all()).unwrap();
            });
        }
    });
    assert_eq!(MOST.load(SeqCst), 1);
}

#[test]
fn a_fork_in_the_middle_of_a_sweep() {
    isolated(|| {
        let version = Arc::new(AtomicU64::new(0));
        let current = Arc::clone(&version);
        let family = Engine::new().unwrap();
        let family = family.family(Key::arg(0), move |_| Action::constant(current.load(SeqCst)));
        let family = family.relink_limit(0).build().unwrap();
        let sites: Vec<_> = (0..SITES as u64).map(|selector| family.site(selector % 9)).collect();
        let ports: Vec<_> = sites.iter().map(|site| Port::open(site, Way::Entry)).collect();
        // SAFETY: the key is the argument, and every action is a constant.
        let results = || ports.iter().map(|port| unsafe { port.call(0, 0) });
        let is_sweeping = AtomicBool::new(false);
        let advance = || {
            let now = version.fetch_add(1, SeqCst) + 1;
            is_sweeping.store(true, SeqCst);
            family.invalidate(Scope::key(0)).unwrap();
            is_sweeping.store(false, SeqCst);
            assert!(results().all(|result| result == now));
        };
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| wait_until(|| (advance(), done.load(SeqCst)).1));
            let fork = |_| {
                wait_until(|| is_sweeping.load(SeqCst));
                let child = Child::start(|| {
                    // Some sites have been swept, and the thread that was to do the rest is gone.
                    let now = version.load(SeqCst);
                    assert!(results().all(|result| result == now || result + 1 == now));
                    advance();
                });
                child.wait()
            };
            let statuses: Vec<_> =
                (0..if emulator().is_some() { 2 } else { 8 }).map(fork).collect();
            done.store(true, SeqCst);
            assert!(statuses.iter().all(|status| status.success()), "{statuses:?}");
        });
    });
}

/// Time is for benchmarks. Whatever a sweep looks at it lists first, so its memory tells as much.
#[test]
fn a_sweep_lists_only_what_it_may_remove() {
    let scopes: [fn(&Site) -> Scope<'_>; 4] =
        [|site| Scope::site(site), |_| Scope::pair(1, 1), |_| Scope::pair(0, 2), |_| Scope::key(2)];
    for scope in scopes {
        let [among_few, among_many] = [30, 10_000].map(|count| {
            let family = echoing(&Engine::new().unwrap());
            // Counting sites share no case set. All but two have selector 0 and key 1.
            let site = |(selector, key)| {
                let site = family.site_with(selector, SiteOptions::new().counting(true)).unwrap();
                site.lookup(key);
                site
            };
            let pairs = [(1, 1), (0, 2)].into_iter().chain(std::iter::repeat_n((0, 1), count));
            let sites: Vec<_> = pairs.map(site).collect();
            requested_by(|| assert_eq!(family.invalidate(scope(&sites[2])).unwrap().sites.len(), 1))
        });
        assert!(among_many <= among_few + 2048, "{among_few} bytes, then {among_many}");
    }
}
