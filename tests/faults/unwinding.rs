//! Leaving the resolver, or a callee that an inline slot has called, by panic, by C++ `throw` and by
//! `longjmp`.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use picache::{Action, Engine};
use picache_testkit::asm::Forwarder;
use picache_testkit::grid::{before_each_miss, each_calling_slot, redefine};
use picache_testkit::port::Way;
use picache_testkit::world::{self, DefinitionWord, World};

use crate::frames::Frames;

const THROWN: c_int = 7;

thread_local! {
    /// What the next method to run does in place of returning. It has no destructor for `longjmp` to skip.
    static IN_METHOD: Cell<Option<&'static dyn Fn()>> = const { Cell::new(None) };
}

extern "C-unwind" fn method(receiver: u64, definition: DefinitionWord) -> u64 {
    if let Some(leave) = IN_METHOD.take() {
        leave();
    }
    world::run(receiver, definition)
}

/// Has the VM's code call `leave` under `catch`, which returns what it caught.
fn leaves_cleanly(
    leave: impl Fn() + Copy + Send + Sync + 'static,
    catch: impl Fn(&dyn Fn()) -> c_int,
) {
    leaves_resolver(leave, &catch);
    leaves_callee_of_slot(Box::leak(Box::new(leave)), &catch);
}

fn leaves_callee_of_slot(leave: &'static dyn Fn(), catch: impl Fn(&dyn Fn()) -> c_int) {
    let engine = Engine::builder().branch_protection(true).build().unwrap();
    each_calling_slot(&engine, method as *const () as u64, |world, site, code, class| {
        let _info = Frames::register(&[code.start], code.layout.bytes.len());
        // A site that counts closes its slot, so the same function then makes the attached call.
        for is_served in [true, false] {
            site.set_counting(!is_served);
            let mark = Cell::new(0_u64);
            // SAFETY: the object suits the family, and the fallback sets the mark.
            let call = || unsafe { code.call(world.receiver(class), mark.as_ptr() as u64) };
            for _ in 0..3 {
                IN_METHOD.set(Some(leave));
                assert_eq!(catch(&|| _ = call()), THROWN);
            }
            assert_eq!((call(), mark.get() == 0), (class as u64, is_served));
        }
    });
}

fn leaves_resolver(
    leave: impl Fn() + Copy + Send + Sync + 'static,
    catch: impl Fn(&dyn Fn()) -> c_int,
) {
    let heaps = std::cell::RefCell::new(Vec::new());
    before_each_miss(&Way::ALL, |world: &World, site, approach, class| {
        let port = approach.open(&site);
        let has_frame = matches!(approach.way, Way::Attached | Way::Unaligned | Way::Foreign);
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
