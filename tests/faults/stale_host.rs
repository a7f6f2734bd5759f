//! A host that goes on running old code after a patch, as QEMU 7.2 does.

use picache::{CodePtr, Engine, Error};
use picache_testkit::grid::exercise;

use crate::interpose;
use crate::process::isolated;

/// Set by whoever runs the tests on such a host:
///
/// ```text
/// PICACHE_STALE_HOST=1 PICACHE_QEMU=qemu-aarch64 scripts/aarch64 test --test faults stale_host::this_host
/// ```
const EXPECTATION: &str = "PICACHE_STALE_HOST";

#[test]
fn this_host_is_judged_rightly() {
    let engine = Engine::new().unwrap();
    let is_stale = std::env::var_os(EXPECTATION).is_some();
    assert_eq!(engine.patching(), if is_stale { Err(Error::PatchesIgnored) } else { Ok(()) });
    exercise(engine);
}

/// Replaces the first page at `code` with a private copy, which later patches do not reach.
fn freeze(code: CodePtr) {
    let (at, len) = (code.as_ptr().cast_mut(), region::page::size());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the page is code that nothing is running, and it gets the same bytes back.
    unsafe {
        let bytes = std::slice::from_raw_parts(at, len).to_vec();
        assert_eq!(libc::mmap(at.cast(), len, libc::PROT_WRITE, flags, -1, 0), at.cast());
        at.copy_from(bytes.as_ptr(), len);
        region::protect(at, len, region::Protection::READ_EXECUTE).unwrap();
    }
}

#[test]
fn a_host_made_to_ignore_patches_gets_lookup_only() {
    isolated(|| {
        let mut code = None;
        interpose::set_policy(move |request| {
            if request.maps_code() {
                code = Some(CodePtr::from(request.address as *const u8));
            } else if let Some(code) = code.take_if(|_| request.call == "membarrier") {
                freeze(code);
            }
            None
        });
        let engine = Engine::new().unwrap();
        assert_eq!(engine.patching(), Err(Error::PatchesIgnored));
        exercise(engine);
    });
}
