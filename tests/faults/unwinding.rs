//! Leaving the resolver by panic, by C++ `throw` and by `longjmp`.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use picache::Action;
use picache_testkit::asm::Forwarder;
use picache_testkit::grid::{before_each_miss, redefine};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::World;

use crate::frames::Frames;

const THROWN: c_int = 7;

/// Has the resolver call `leave` under `catch`, which returns what it caught.
fn leaves_cleanly(
    leave: impl Fn() + Copy + Send + Sync + 'static,
    catch: impl Fn(&dyn Fn()) -> c_int,
) {
    let heaps = std::cell::RefCell::new(Vec::new());
    before_each_miss(&Way::ALL, |world: &World, site, way, class| {
        let port = Port::open(&site, way);
        let has_frame = matches!(way, Way::Attached | Way::Unaligned | Way::Foreign);
        let len = Forwarder::aligned().bytes.len();
        let _info = port.function.filter(|_| has_frame).map(|at| Frames::register(&[at], len));

        let cases = site.profile().cases;
        world.intercept(move |_, _| -> Action {
            leave();
            unreachable!("the resolver was left")
        });
        for _ in 0..3 {
            assert_eq!(catch(&|| _ = world.call(&port, class)), THROWN);
        }
        assert_eq!(site.profile().cases, cases);

        world.intercept(|_, action| action);
        assert_eq!(world.call(&port, class), class as u64);
        let resolutions = world.resolutions();
        assert_eq!(world.call(&port, class), class as u64);
        assert_eq!(world.resolutions(), resolutions, "the site links again");
        redefine(world, 100).unwrap();
        assert_eq!(world.call(&port, class), 100 + class as u64);
        heaps.borrow_mut().push(Arc::downgrade(&world.heap));
    });
    // The resolver owns the heap, so a handle that was skipped over would keep it alive.
    assert!(heaps.take().iter().all(|heap| heap.strong_count() == 0));
}

#[test]
fn by_panic() {
    leaves_cleanly(
        || resume_unwind(Box::new(THROWN)),
        |body| *catch_unwind(AssertUnwindSafe(body)).unwrap_err().downcast().unwrap(),
    );
}

/// A static program cannot load a library.
#[cfg(not(target_feature = "crt-static"))]
mod from_cpp {
    use std::ffi::{CStr, CString, c_int, c_void};
    use std::process::Command;
    use std::sync::LazyLock;

    use picache::CodePtr;

    use super::{THROWN, leaves_cleanly};

    /// A function of `escapes.cpp`, which is compiled at first use.
    fn foreign_function(name: &CStr) -> CodePtr {
        static LIBRARY: LazyLock<usize> = LazyLock::new(|| {
            let for_target = format!("CXX_{}_unknown_linux_gnu", std::env::consts::ARCH);
            let compiler =
                std::env::var(for_target).or(std::env::var("CXX")).unwrap_or("c++".into());
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/faults/escapes.cpp");
            let library =
                format!("{}/escapes-{}.so", env!("CARGO_TARGET_TMPDIR"), std::process::id());
            let status =
                Command::new(&compiler).args(["-shared", "-fPIC", source, "-o", &library]).status();
            assert!(
                status.is_ok_and(|status| status.success()),
                "{compiler} must compile {source}"
            );
            let path = CString::new(library.clone()).unwrap();
            // SAFETY: the path is a C string, and the library has no initialisers.
            let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
            std::fs::remove_file(library).unwrap();
            assert!(!handle.is_null(), "the library did not load");
            handle as usize
        });
        // SAFETY: the handle is open, and the name is a C string.
        let function = unsafe { libc::dlsym(*LIBRARY as *mut c_void, name.as_ptr()) };
        assert!(!function.is_null());
        function.into()
    }

    fn leaves_through_foreign_code(leave: &CStr, catch: &CStr) {
        type Body = extern "C-unwind" fn(&&dyn Fn());
        extern "C-unwind" fn run(body: &&dyn Fn()) {
            body();
        }
        // SAFETY: these are the signatures in `escapes.cpp`.
        let (leave, catch): (
            extern "C-unwind" fn(c_int),
            extern "C" fn(Body, &&dyn Fn()) -> c_int,
        ) = unsafe { (foreign_function(leave).cast(), foreign_function(catch).cast()) };
        leaves_cleanly(move || leave(THROWN), |body| catch(run, &body));
    }

    #[test]
    fn by_throw() {
        leaves_through_foreign_code(c"leave_by_throw", c"catch_throw");
    }

    #[test]
    fn by_longjmp() {
        leaves_through_foreign_code(c"leave_by_longjmp", c"catch_longjmp");
    }
}
