//! A process that detaches itself, or that a service manager hardens.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, IntoRawFd};

use picache::{Engine, EngineBuilder};
use picache_testkit::grid::{Grid, OWN_WAYS, exercise};
use picache_testkit::world::World;

use crate::interpose;
use crate::process::{Child, emulator, isolated};

fn builders() -> [EngineBuilder; 2] {
    [Engine::builder(), Engine::builder().avoid_memfd()]
}

fn perf_map_path() -> String {
    format!("/tmp/perf-{}.map", std::process::id())
}

pub fn close_from(first: i32) {
    // SAFETY: the process is a child of the test's, and no `File` of the test's is open.
    (first..256).for_each(|fd| _ = unsafe { libc::close(fd) });
}

fn is_open(file: &File) -> bool {
    file.metadata().is_ok()
}

/// Files with the lowest free numbers, which are the ones that were just closed.
pub fn empty_files() -> [File; 4] {
    std::array::from_fn(|index| {
        let path = format!("{}/log-{}-{index}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        let file = File::create(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        file
    })
}

pub fn assert_untouched(files: &[File]) {
    files.iter().for_each(|file| assert_eq!(file.metadata().unwrap().len(), 0));
}

#[test]
fn files_that_take_closed_numbers_are_left_alone_and_names_go_on() {
    isolated(|| {
        close_from(3);
        let world = World::on(Engine::builder().perf_map(true).build().unwrap());
        let files = Grid::with(&world, &OWN_WAYS, |grid| {
            let earlier = std::fs::read(perf_map_path()).unwrap();
            let has_more_names = || {
                let names = std::fs::read(perf_map_path()).unwrap();
                std::fs::remove_file(perf_map_path()).unwrap();
                assert!(names.starts_with(&earlier) && names.len() > earlier.len());
            };
            close_from(3);
            let files = empty_files();
            let relink = || {
                grid.relink(100);
                has_more_names();
                assert_untouched(&files);
            };
            Child::start(relink).succeeds();
            relink();
            files
        });
        drop(world);
        assert_untouched(&files);
    });
}

#[test]
fn the_hosts_own_descriptor_for_the_perf_map_is_not_closed() {
    isolated(|| {
        close_from(3);
        let engine = Engine::builder().perf_map(true).build().unwrap();
        close_from(3);
        let own = OpenOptions::new().append(true).open(perf_map_path()).unwrap();
        std::fs::remove_file(perf_map_path()).unwrap();
        drop(engine);
        assert!(is_open(&own));
    });
}

#[test]
fn a_pipe_in_the_place_of_the_perf_map_is_refused() {
    isolated(|| {
        let path = std::ffi::CString::new(perf_map_path()).unwrap();
        // SAFETY: the path is a C string.
        assert_eq!(unsafe { libc::mkfifo(path.as_ptr(), 0o600) }, 0);
        let built = Engine::builder().perf_map(true).build();
        std::fs::remove_file(perf_map_path()).unwrap();
        assert!(matches!(built, Err(picache::Error::Os { errno: libc::EEXIST, .. })), "{built:?}");
    });
}

#[test]
fn no_standard_stream_is_taken() {
    isolated(|| {
        Child::start(|| {
            close_from(0);
            let _engine = Engine::builder().perf_map(true).build().unwrap();
            std::fs::remove_file(perf_map_path()).unwrap();
            let files = empty_files();
            assert!(files.iter().map(File::as_raw_fd).take(3).eq(0..3));
        })
        .succeeds();
    });
}

#[test]
fn an_earlier_fork_handler_may_close_every_descriptor() {
    extern "C" fn in_child() {
        close_from(3);
        let _ = empty_files().map(File::into_raw_fd);
    }
    isolated(|| {
        // SAFETY: the handler takes nothing, and the child has one thread.
        assert_eq!(unsafe { libc::pthread_atfork(None, None, Some(in_child)) }, 0);
        Grid::with(&World::new(), &OWN_WAYS, |grid| {
            Child::start(|| {
                grid.check(0);
                grid.relink(100);
                // SAFETY: it only moves a file's position.
                (3..7).for_each(|fd| assert_eq!(unsafe { libc::lseek(fd, 0, libc::SEEK_END) }, 0));
            })
            .succeeds();
        });
    });
}

/// `deny` is called between two engines, which must both work on, in a child too.
fn works_after(deny: impl Fn()) {
    for (first, second) in builders().into_iter().zip(builders()) {
        Child::start(|| {
            let earlier = first.build().unwrap();
            deny();
            for engine in [earlier, second.build().unwrap()] {
                let check = || {
                    assert_eq!(engine.patching(), Ok(()));
                    exercise(engine.clone());
                };
                Child::start(check).succeeds();
                check();
            }
        })
        .succeeds();
    }
}

#[test]
fn the_kernel_may_forbid_memory_to_become_executable() {
    const PR_SET_MDWE: i32 = 65;
    const PR_GET_MDWE: i32 = 66;
    // SAFETY: neither request takes a pointer.
    let ask = |request, flags: u64| unsafe { libc::prctl(request, flags, 0_u64, 0_u64, 0_u64) };
    // It needs Linux 6.3, and QEMU does not pass it on.
    if ask(PR_GET_MDWE, 0) >= 0 {
        isolated(|| works_after(|| assert_eq!(ask(PR_SET_MDWE, 1), 0)));
    }
}

/// As systemd does on older kernels.
#[test]
fn a_filter_may_forbid_memory_to_become_executable() {
    let is_forbidden =
        |it: interpose::Request| it.call == "shmat" || it.call == "mprotect" && it.maps_code();
    // QEMU's only anonymous code memory is a segment.
    if emulator().is_none() {
        let deny = || interpose::set_policy(move |it| is_forbidden(it).then_some(libc::EPERM));
        isolated(|| works_after(deny));
    }
}
