//! Calls with little or no free address space within branch range.

use picache::{Action, CodeWriter, Error};
use picache_testkit::asm::{self, RANGE};
use picache_testkit::port::{Port, Way};
use picache_testkit::world::{SELECTOR, World};

use crate::process::isolated;

#[test]
#[cfg_attr(target_env = "musl", ignore = "its allocator maps single pages, and takes the gap")]
fn no_room_is_refused_and_small_gaps_are_used_in_turn() {
    isolated(|| {
        let (world, page) = (World::new(), region::page::size());
        let mut desert = region::alloc(2 * RANGE + 4 * page, region::Protection::NONE).unwrap();
        let middle = desert.as_mut_ptr::<u8>().wrapping_add(desert.len() / 2);
        let site = world.family.site(SELECTOR);
        // SAFETY: the pages are ours, the call never runs, and it is detached before they go.
        unsafe {
            region::protect(middle, page, region::Protection::READ_WRITE).unwrap();
            middle.copy_from(asm::CALL.as_ptr(), asm::CALL.len());
            let writer = CodeWriter::new(|patch| patch.store(patch.address().cast_mut()));
            let refusal = site.attach_foreign(middle, &writer).unwrap_err();
            assert!(
                matches!(refusal, Error::OutOfReach { address, .. } if address == middle as usize)
            );
            assert_eq!(std::slice::from_raw_parts(middle, asm::CALL.len()), asm::CALL);

            let open_gap = |gap: *mut u8| assert_eq!(libc::munmap(gap.cast(), page), 0);
            open_gap(middle.add(RANGE / 2));
            let _attachment = site.attach_foreign(middle, &writer).unwrap();
            // Each answer needs a stub of its own, and none is reclaimed.
            let mut stubs = (0..).map(|value| {
                site.reset().unwrap();
                site.lookup_with(0, |_| Action::constant(value));
                site.dump().contains("stub at")
            });
            let fitted = stubs.position(|has_stub| !has_stub).unwrap();
            assert!((page / 64..page / 32).contains(&fitted), "{fitted} stubs in a page");

            open_gap(middle.sub(RANGE / 2));
            let epoch = world.engine.epoch().unwrap();
            world.engine.reclaim(epoch).unwrap();
            assert!(stubs.take(fitted * 3 / 2).all(|has_stub| has_stub));
        }
        // The engine's arenas now lie in it.
        std::mem::forget(desert);
        assert_eq!(world.call(&Port::open(&world.family.site(SELECTOR), Way::Attached), 2), 2);
    });
}

#[test]
#[cfg_attr(target_env = "musl", ignore = "its allocator maps single pages, and takes the gap")]
fn a_gap_is_found_whatever_the_mapped_files_are_called() {
    isolated(|| {
        let (world, page) = (World::new(), region::page::size());
        let mut desert = region::alloc(2 * RANGE + 4 * page, region::Protection::NONE).unwrap();
        let middle = desert.as_mut_ptr::<u8>().wrapping_add(desert.len() / 2);
        let site = world.family.site(SELECTOR);
        // SAFETY: the pages are ours, the call never runs, and it is detached before they go.
        unsafe {
            let file = libc::memfd_create(c"\xff-\xfe 0-1".as_ptr(), 0);
            let (at, flags) = (middle.sub(page).cast(), libc::MAP_SHARED | libc::MAP_FIXED);
            assert_eq!(libc::mmap(at, page, libc::PROT_READ, flags, file, 0), at);
            region::protect(middle, page, region::Protection::READ_WRITE).unwrap();
            middle.copy_from(asm::CALL.as_ptr(), asm::CALL.len());
            assert_eq!(libc::munmap(middle.add(37 * page).cast(), page), 0);
            let writer = CodeWriter::new(|patch| patch.store(patch.address().cast_mut()));
            drop(site.attach_foreign(middle, &writer).unwrap());
        }
        // The engine's arena now lies in it.
        std::mem::forget(desert);
    });
}
