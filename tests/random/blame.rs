//! Names the seed however the test ends: by a panic, a crash in generated code, or a deadlock.

use std::backtrace::Backtrace;
use std::cell::Cell;
use std::io::{Cursor, Write};
use std::sync::atomic::{AtomicU64, Ordering};

/// A seed that takes this long has deadlocked.
const PATIENCE_SECONDS: u32 = 240;

/// Not thread-local, since any thread may get the alarm.
static SEED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static STEP: Cell<usize> = const { Cell::new(0) };
    static OPERATION: Cell<&'static str> = const { Cell::new("") };
}

pub fn seed(seed: u64) {
    SEED.store(seed, Ordering::Relaxed);
    step(0);
    operation("the start");
    system::restart_timer();
}

pub fn step(step: usize) {
    STEP.set(step);
}

/// Returns the operation that this one interrupts.
pub fn operation(name: &'static str) -> &'static str {
    OPERATION.replace(name)
}

/// It takes no lock and allocates nothing, for the signal handler's sake.
fn tell() {
    let mut line = Cursor::new([0; 200]);
    let _ = write!(line, "failed with PICACHE_SEEDS={}", SEED.load(Ordering::Relaxed));
    let _ = match OPERATION.get() {
        "" => writeln!(line),
        operation => writeln!(line, ", at step {}, in {operation}", STEP.get()),
    };
    // SAFETY: that much of the buffer has been written.
    unsafe { libc::write(2, line.get_ref().as_ptr().cast(), line.position() as _) };
}

pub fn on_failure(body: impl FnOnce()) {
    system::tell_of_crashes();
    let usual = std::panic::take_hook();
    // A panic under generated code aborts, which would lose what the harness had captured.
    std::panic::set_hook(Box::new(|panic| {
        let _ = writeln!(std::io::stderr(), "\n{}\n{panic}", Backtrace::capture());
        tell();
    }));
    body();
    std::panic::set_hook(usual);
}

#[cfg(unix)]
mod system {
    use libc::{SIGABRT, SIGALRM, SIGBUS, SIGILL, SIGSEGV, SIGTRAP};

    pub fn restart_timer() {
        // SAFETY: it only sets a timer.
        unsafe { libc::alarm(super::PATIENCE_SECONDS) };
    }

    extern "C" fn on_signal(signal: i32) {
        super::tell();
        // SAFETY: the default action ends the process, as the signal would have.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }

    pub fn tell_of_crashes() {
        for signal in [SIGABRT, SIGALRM, SIGBUS, SIGILL, SIGSEGV, SIGTRAP] {
            // SAFETY: the handler does only what is safe in one.
            unsafe { libc::signal(signal, on_signal as *const () as usize) };
        }
    }
}

#[cfg(windows)]
mod system {
    use std::sync::LazyLock;
    use std::sync::mpsc::{Sender, channel};
    use std::time::Duration;

    use windows_sys::Win32::Foundation::{
        EXCEPTION_ACCESS_VIOLATION, EXCEPTION_BREAKPOINT, EXCEPTION_ILLEGAL_INSTRUCTION,
    };
    use windows_sys::Win32::System::Diagnostics::Debug::{
        AddVectoredExceptionHandler, EXCEPTION_CONTINUE_SEARCH, EXCEPTION_POINTERS,
    };

    pub fn restart_timer() {
        static WATCHDOG: LazyLock<Sender<()>> = LazyLock::new(|| {
            let (sender, restarts) = channel();
            std::thread::spawn(move || {
                let patience = Duration::from_secs(super::PATIENCE_SECONDS.into());
                while restarts.recv_timeout(patience).is_ok() {}
                super::tell();
                std::process::abort();
            });
            sender
        });
        WATCHDOG.send(()).unwrap();
    }

    unsafe extern "system" fn on_exception(exception: *mut EXCEPTION_POINTERS) -> i32 {
        // SAFETY: the system passes a valid record.
        let code = unsafe { (*(*exception).ExceptionRecord).ExceptionCode };
        if let EXCEPTION_ACCESS_VIOLATION | EXCEPTION_BREAKPOINT | EXCEPTION_ILLEGAL_INSTRUCTION =
            code
        {
            super::tell();
        }
        EXCEPTION_CONTINUE_SEARCH
    }

    pub fn tell_of_crashes() {
        // SAFETY: the handler changes nothing.
        unsafe { AddVectoredExceptionHandler(1, Some(on_exception)) };
    }
}
