//! Broken promises that the engine can notice stop the process, rather than run a wrong method.

use picache::CodeWriter;
use picache_testkit::asm::{self, Forwarder};
use picache_testkit::foreign::ForeignCode;
use picache_testkit::grid::reclaim;
use picache_testkit::port::Method;
use picache_testkit::world::{SELECTOR, World};

use crate::process::{Child, isolated};

#[test]
fn a_writer_that_skips_its_store_or_panics() {
    isolated(|| {
        for writer in [CodeWriter::new(|_| {}), CodeWriter::new(|_| panic!("no store"))] {
            Child::start(|| {
                let (world, Forwarder { bytes, branch }) = (World::new(), Forwarder::aligned());
                let (site, memory) = (world.family.site(SELECTOR), ForeignCode::new(bytes.len()));
                memory.write(&world.engine, 0, &bytes);
                // SAFETY: the code is mapped, and never runs.
                drop(unsafe { site.attach_foreign(memory.address(branch), &writer) });
            })
            .dies_of(libc::SIGABRT);
        }
    });
}

#[test]
fn a_call_that_was_detached_and_reclaimed() {
    isolated(|| {
        Child::start(|| {
            let (world, Forwarder { bytes, branch }) = (World::new(), Forwarder::aligned());
            let code = asm::install(&world.engine, &bytes).unwrap();
            drop(world.family.site(SELECTOR).attach(&code, branch).unwrap());
            reclaim(&world.engine);
            // SAFETY: this breaks the contract on purpose, in a process of its own.
            unsafe { code.publish().unwrap().cast::<Method>()(world.receiver(0), 0) };
        })
        .dies_of(libc::SIGABRT);
    });
}
