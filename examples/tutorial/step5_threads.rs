//! Step 5: one thread redefines a method while another calls it, and frees what is replaced.

use std::sync::RwLock;
use std::thread;

use picache::{Engine, Error};

use crate::step1_lookup::method_family;
use crate::step2_redefine::redefine;
use crate::step3_compile::compile;
use crate::vm::{DOG, LEGS, Method, Object, Vm, returns};

/// A thread holds this for reading while it runs the program, and lets go at each safepoint.
pub type Running = RwLock<()>;

/// Frees what the engine has replaced so far.
///
/// # Safety
/// Every other thread holds `running` while it uses a site or compiled code.
pub unsafe fn reclaim(engine: &Engine, running: &Running) -> Result<(), Error> {
    let epoch = engine.epoch()?;
    drop(running.write().unwrap());
    // SAFETY: we had the write lock, so each thread has been at a safepoint since the epoch.
    unsafe { engine.reclaim(epoch) }
}

pub fn run() -> Result<(), Error> {
    let vm = Vm::new();
    let engine = Engine::new()?;
    let methods = method_family(&engine, &vm)?;
    let code = compile(&methods.site(LEGS))?;
    // SAFETY: the function has the methods' signature, and `code` outlives the calls.
    let legs: Method = unsafe { code.start().cast() };
    let dog = Object::new(DOG);
    let running = Running::default();
    assert_eq!(legs(&dog), 4);

    thread::scope(|scope| {
        // This thread calls until it sees the new method. Each call gets the old one or the new.
        scope.spawn(|| {
            loop {
                let _running = running.read().unwrap();
                match legs(&dog) {
                    4 => continue,
                    3 => break,
                    other => panic!("a dog has {other} legs"),
                }
            }
        });

        redefine(&vm, &methods, DOG, LEGS, returns::<3>)?;
        assert_eq!(legs(&dog), 3);
        // The slot has the old method, and another thread could be inside it. So it stays closed.
        assert!(!code.slots()[0].is_armed());

        // SAFETY: the other thread holds `running` for each call.
        unsafe { reclaim(&engine, &running) }?;
        assert!(code.slots()[0].is_armed());
        Ok(())
    })
}
