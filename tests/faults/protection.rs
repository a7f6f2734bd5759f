//! Landing pads, and no memory that is both writable and executable.

use std::ffi::{c_int, c_void};

use picache::{Action, Code, Engine, EngineBuilder, Key};
use picache_testkit::asm;
use picache_testkit::grid::{Grid, OWN_WAYS};
use picache_testkit::port::{COLD_CALLS, Port, Way};
use picache_testkit::world::{SELECTOR, STAGES, World};

use crate::interpose;
use crate::process::{Child, emulator, isolated, mappings};

fn has_bti() -> bool {
    const HWCAP2_BTI: u64 = 1 << 17;
    // SAFETY: it only reads a value.
    cfg!(target_arch = "aarch64") && unsafe { libc::getauxval(libc::AT_HWCAP2) } & HWCAP2_BTI != 0
}

#[test]
fn every_entry_starts_with_a_landing_pad() {
    let (endbr64, bti_c) = ([0xf3, 0x0f, 0x1e, 0xfa], 0xd503_245f_u32.to_le_bytes());
    let pad = if cfg!(target_arch = "x86_64") { endbr64 } else { bti_c };
    assert_eq!(Code::landing_pad(), pad);
    let world = World::new();
    // More than are made in one batch.
    Grid::with(&world, &[Way::Entry; 6], |grid| {
        assert_eq!(grid.ports.len(), 6 * STAGES.len());
        for (port, _) in &grid.ports {
            // SAFETY: code memory is readable, and a patch never changes these bytes.
            assert_eq!(unsafe { *port.function.unwrap().as_ptr().cast::<[u8; 4]>() }, pad);
        }
        grid.check(0);
    });
}

/// Calls code with a landing pad and code with none, in each kind of code memory.
fn assert_bti_is_enforced(is_expected: bool, configure: impl Fn(EngineBuilder) -> EngineBuilder) {
    let emulates_bti = emulator().and(std::env::var("QEMU_CPU").ok());
    assert!(has_bti() || !emulates_bti.is_some_and(|cpu| cpu.starts_with("max")));
    for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
        let engine = configure(builder).build().unwrap();
        let padded = asm::returning(5);
        let bare = &padded[Code::landing_pad().len()..];
        let run = |code: &Code| {
            // SAFETY: the code takes nothing and returns a word.
            assert_eq!(unsafe { code.start().cast::<extern "C" fn() -> u32>() }(), 5);
        };
        run(&asm::install(&engine, &padded).unwrap());
        let bare = asm::install(&engine, bare).unwrap();
        // In a child, so this also shows that its copy is protected as the original is.
        let child = Child::start(|| run(&bare));
        if is_expected && has_bti() { child.dies_of(libc::SIGILL) } else { child.succeeds() }
    }
}

/// Makes this process look as if it had been linked with the BTI property. Stable Rust cannot build
/// such a program, since its code has no landing pads.
fn mark_program_for_bti() {
    const PT_GNU_PROPERTY: u32 = 0x6474_e553;
    /// What a linker writes: a GNU note of type 5, with aarch64's features, of which BTI is the first.
    static NOTE: [u32; 8] = [4, 16, 5, u32::from_ne_bytes(*b"GNU\0"), 0xc000_0000, 4, 1, 0];

    /// The first object that the loader lists is the program.
    unsafe extern "C" fn mark(program: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader describes its headers, and has no more use for the one that is replaced.
        unsafe {
            let program = &*program;
            let headers = (0..program.dlpi_phnum).map(|it| program.dlpi_phdr.add(it.into()));
            let is_spare = |kind| kind == PT_GNU_PROPERTY || kind == libc::PT_GNU_STACK;
            for header in headers.filter(|&it| is_spare((*it).p_type)).map(|it| it.cast_mut()) {
                region::protect(header, 1, region::Protection::READ_WRITE_EXECUTE).unwrap();
                (*header).p_type = PT_GNU_PROPERTY;
                (*header).p_vaddr = NOTE.as_ptr() as u64 - program.dlpi_addr;
                (*header).p_memsz = size_of_val(&NOTE) as u64;
            }
        }
        1
    }
    // SAFETY: the callback takes no data.
    unsafe { libc::dl_iterate_phdr(Some(mark), std::ptr::null_mut()) };
}

#[test]
fn in_a_program_without_bti_a_jit_needs_no_pads_unless_it_asks() {
    isolated(|| {
        assert_bti_is_enforced(false, |builder| builder);
        assert_bti_is_enforced(true, |builder| builder.branch_protection(true));
    });
}

#[test]
fn in_a_program_with_bti_a_jit_needs_pads_unless_it_declines() {
    isolated(|| {
        mark_program_for_bti();
        // musl's loader does not enforce BTI for a dynamic program.
        let is_heeded = cfg!(any(target_env = "gnu", target_feature = "crt-static"));
        assert_bti_is_enforced(is_heeded, |builder| builder);
        assert_bti_is_enforced(false, |builder| builder.branch_protection(false));
    });
}

/// A miss reaches its callee, and the code that loads a field, through a register.
#[test]
fn every_action_is_reached_with_bti_enforced() {
    let engine = Engine::builder().branch_protection(true).build().unwrap();
    let callee = asm::install(&engine, &asm::returning(5)).unwrap();
    let objects = [[1_u64, 5], [2, 5]];
    let actions =
        [Action::call(callee.start()), Action::constant(5), Action::field64(8), Action::field32(8)];
    for (action, way) in actions.into_iter().flat_map(|it| Way::MACHINE.map(|way| (it, way))) {
        let family = engine.family(Key::arg(0).load64(0), move |_| action).build().unwrap();
        let site = family.site(SELECTOR);
        let port = Port::open(&site, way);
        // A stub for one case, the cold stub and then a stub for both each run the action.
        for object in &objects {
            for _ in 0..COLD_CALLS + 3 {
                // SAFETY: the object has a key and a field.
                assert_eq!(unsafe { port.call(object.as_ptr() as u64, 0) }, 5);
            }
        }
    }
}

#[test]
fn no_mapping_is_ever_both_writable_and_executable() {
    isolated(|| {
        interpose::set_policy(|request| {
            assert!(!request.maps_code() || request.mode & libc::PROT_WRITE == 0, "{request:?}");
            None
        });
        for builder in [Engine::builder(), Engine::builder().avoid_memfd()] {
            let world = World::on(builder.build().unwrap());
            Grid::with(&world, &OWN_WAYS, |grid| {
                let check = || {
                    grid.relink(100);
                    assert!(!mappings().iter().any(|it| it.is_writable() && it.is_executable()));
                    let code = region::query(grid.ports[0].0.function.unwrap().as_ptr()).unwrap();
                    assert_eq!(code.protection(), region::Protection::READ_EXECUTE);
                };
                check();
                Child::start(check).succeeds();
            });
        }
    });
}
