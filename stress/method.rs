//! Methods that know when they are the wrong one.

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use memoffset::offset_of;
use picache::{Action, Code, Engine, Error};
use picache_testkit::asm::{self, Assembler};

/// Ticks each time a method is retired.
static CLOCK: AtomicU64 = AtomicU64::new(0);
pub static WRONG_DISPATCHES: AtomicU64 = AtomicU64::new(0);

/// What every method returns.
const RAN: u64 = 0x600d;

/// An object made for one call, which says what that call must reach.
#[repr(C)]
pub struct Receiver<'a> {
    /// A resolver that waits for a collection brings it up to date.
    pub key: Cell<u64>,
    /// The identity of the class whose method it must be. Unlike the key, it is never reused.
    holder: u64,
    selector: u64,
    began: u64,
    /// A word that a slot's fallback sets to other than zero.
    pub fell_back: Cell<u64>,
    /// What the method does after its check, if a slot has called it.
    pub in_slots_callee: Option<&'a dyn Fn()>,
}

impl<'a> Receiver<'a> {
    #[inline]
    pub fn new(key: u64, holder: u64, selector: u64) -> Receiver<'a> {
        Receiver {
            key: Cell::new(key),
            holder,
            selector,
            began: CLOCK.load(Ordering::Acquire),
            fell_back: Cell::new(0),
            in_slots_callee: None,
        }
    }

    #[inline]
    pub fn send(key: u64, holder: u64, selector: u64, call: impl FnOnce(u64) -> u64) {
        Receiver::new(key, holder, selector).pass_to(call);
    }

    /// Has `call` send to the object at the address that it is given, and checks the result.
    #[inline]
    pub fn pass_to(&self, call: impl FnOnce(u64) -> u64) {
        let result = call(std::ptr::from_ref(self) as u64);
        if result != RAN {
            wrong(self, &result);
        }
    }
}

impl fmt::Debug for Receiver<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("key", &self.key.get())
            .field("holder", &self.holder)
            .field("selector", &self.selector)
            .field("began", &self.began)
            .field("fell_back", &(self.fell_back.get() != 0))
            .finish_non_exhaustive()
    }
}

/// What a vtable slot points to.
#[repr(C)]
#[derive(Debug)]
pub struct Method {
    pub code: u64,
    holder: u64,
    selector: u64,
    retired: AtomicU64,
}

const _: () = assert!(offset_of!(Method, code) == 0, "as a method table requires");

/// The method is a pointer, since it may be freed while a callee lingers.
unsafe extern "C-unwind" fn run(receiver: &Receiver<'_>, method: *const Method) -> u64 {
    // SAFETY: a method is freed only after a handshake, and this thread has made none in this call.
    let method = unsafe { &*method };
    if (method.holder, method.selector) != (receiver.holder, receiver.selector)
        || method.retired.load(Ordering::Relaxed) <= receiver.began
    {
        wrong(receiver, method);
    }
    if let Some(linger) = receiver.in_slots_callee
        && receiver.fell_back.get() == 0
    {
        linger();
    }
    RAN
}

#[cold]
pub fn wrong(receiver: &dyn fmt::Debug, reached: &dyn fmt::Debug) {
    if WRONG_DISPATCHES.fetch_add(1, Ordering::Relaxed) == 0 {
        eprintln!("wrong dispatch: {receiver:?} reached {reached:?}");
    }
}

impl Method {
    /// Interpreted methods share their code, and differ in their data word.
    pub fn action(&self) -> Action {
        if self.code == run as *const () as u64 {
            Action::call_with(run as *const (), self.address())
        } else {
            Action::call(self.code as *const ())
        }
    }

    pub fn address(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

/// A method, with its own code if it is compiled.
pub struct Definition {
    pub method: Box<Method>,
    pub code: Option<Code>,
}

impl Definition {
    pub fn interpreted(holder: u64, selector: u64) -> Definition {
        let code = run as *const () as u64;
        let retired = AtomicU64::new(u64::MAX);
        Definition { method: Box::new(Method { code, holder, selector, retired }), code: None }
    }

    /// The code names its own method, so a jump to a block that has been reused is noticed.
    pub fn compiled(engine: &Engine, holder: u64, selector: u64) -> Result<Definition, Error> {
        let mut method = Definition::interpreted(holder, selector).method;
        let mut function = Assembler::function();
        function.set_argument(1, method.address());
        function.jump_far(method.code);
        let code = asm::install(engine, &function.finish())?;
        method.code = code.start().as_ptr() as u64;
        Ok(Definition { method, code: Some(code) })
    }

    /// Once it has been invalidated: no call that begins from now on may reach it. Frees the code,
    /// and returns what must outlive the calls under way.
    pub fn retire(self) -> Box<Method> {
        self.method.retired.store(CLOCK.fetch_add(1, Ordering::AcqRel) + 1, Ordering::Relaxed);
        self.method
    }
}
