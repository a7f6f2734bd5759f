//! Stands between this binary and the C library, to watch and to fail the calls that the engine
//! makes. Unlike seccomp it works under QEMU too. Everything here is per thread.

use std::arch::asm;
use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_long, c_uint};
use std::mem::ManuallyDrop;
use std::rc::Rc;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// The system call, as errors name it.
    pub call: &'static str,
    pub address: usize,
    /// The protection, advice or command.
    pub mode: c_int,
}

impl Request {
    pub fn maps_code(&self) -> bool {
        matches!(self.call, "mmap" | "mprotect") && self.mode & libc::PROT_EXEC != 0
    }
}

type Policy = Box<dyn FnMut(Request) -> Option<c_int>>;

thread_local! {
    /// With no destructor, since threads unmap memory as they exit.
    static POLICY: RefCell<ManuallyDrop<Option<Policy>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
    static PAGE_SIZE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// From now on a request fails with the `errno` that `policy` gives, if any.
pub fn set_policy(policy: impl FnMut(Request) -> Option<c_int> + 'static) {
    POLICY.with_borrow_mut(|current| **current = Some(Box::new(policy)));
}

pub fn allow_all() {
    set_policy(|_| None);
}

/// The requests that `body` makes.
pub fn record(body: impl FnOnce()) -> Vec<Request> {
    let requests = Rc::new(RefCell::new(Vec::new()));
    let log = Rc::clone(&requests);
    set_policy(move |request| {
        log.borrow_mut().push(request);
        None
    });
    body();
    allow_all();
    requests.take()
}

/// Which requests for memory to fail, counting from zero.
#[derive(Clone, Copy, Debug)]
pub enum Shortage {
    Only(usize),
    From(usize),
}

impl Shortage {
    /// Runs `scenario` with every shortage that it is long enough to meet, and returns how many
    /// requests that makes. It returns whether a request failed.
    pub fn each(mut scenario: impl FnMut(Shortage) -> bool) -> usize {
        (0..).take_while(|&n| scenario(Shortage::Only(n)) && scenario(Shortage::From(n))).count()
    }

    /// Returns a flag that is set once a request has failed.
    pub fn begin(self) -> Rc<Cell<bool>> {
        let (struck, mut count) = (Rc::new(Cell::new(false)), 0);
        let flag = Rc::clone(&struck);
        set_policy(move |request| {
            if matches!(request.call, "munmap" | "membarrier") {
                return None;
            }
            let fails = match self {
                Shortage::Only(n) => count == n,
                Shortage::From(n) => count >= n,
            };
            count += 1;
            flag.set(flag.get() || fails);
            fails.then_some(libc::ENOMEM)
        });
        struck
    }
}

/// Acts as a kernel with larger pages: mappings are aligned to them, and addresses must be.
pub fn pretend_page_size(bytes: usize) {
    PAGE_SIZE.set(Some(bytes));
}

fn refuses(call: &'static str, address: usize, mode: c_int) -> bool {
    let places = matches!(call, "mmap" | "mprotect" | "shmat");
    let misaligned = places && PAGE_SIZE.get().is_some_and(|page| !address.is_multiple_of(page));
    let request = Request { call, address, mode };
    // A policy's own requests find it borrowed, and pass.
    let verdict = POLICY.with(|policy| policy.try_borrow_mut().ok()?.as_mut()?(request));
    let Some(errno) = verdict.or(misaligned.then_some(libc::EINVAL)) else { return false };
    set_errno(errno);
    true
}

fn set_errno(errno: c_int) {
    // SAFETY: this thread's `errno` is always writable.
    unsafe { *libc::__errno_location() = errno };
}

/// Asks the kernel directly, and fails as the C library does. In a static program that library's own
/// function cannot be reached once we have defined its name.
///
/// # Safety
/// As for that system call.
unsafe fn kernel(number: c_long, given: &[usize]) -> isize {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    let result: isize;
    // SAFETY: these are the kernel's registers, and the caller vouches for the call.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", inlateout("rax") number as isize => result, in("rdi") a, in("rsi") b,
            in("rdx") c, in("r10") d, in("r8") e, in("r9") f, lateout("rcx") _, lateout("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, inlateout("x0") a => result, in("x1") b, in("x2") c,
            in("x3") d, in("x4") e, in("x5") f);
    }
    if !(-4095..0).contains(&result) {
        return result;
    }
    set_errno(-result as c_int);
    -1
}

/// Defines a function that fails if `refused`, and otherwise makes that system call.
macro_rules! interpose {
    ($number:ident, $name:ident($($argument:ident: $type:ty),*), $refused:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> isize {
            // SAFETY: the caller's arguments go to the call that it meant to make.
            if $refused { -1 } else { unsafe { kernel(libc::$number, &[$($argument as usize),*]) } }
        }
    };
}

interpose!(SYS_memfd_create, memfd_create(name: *const c_char, flags: c_uint),
    refuses("memfd_create", 0, 0));
// The standard library's name for it depends on the C library.
#[cfg(target_env = "gnu")]
interpose!(SYS_ftruncate, ftruncate64(fd: c_int, len: i64), refuses("ftruncate", 0, 0));
#[cfg(not(target_env = "gnu"))]
interpose!(SYS_ftruncate, ftruncate(fd: c_int, len: i64), refuses("ftruncate", 0, 0));
interpose!(SYS_mprotect, mprotect(at: usize, len: usize, protection: c_int),
    refuses("mprotect", at, protection));
interpose!(SYS_madvise, madvise(at: usize, len: usize, advice: c_int),
    refuses("madvise", at, advice));
interpose!(SYS_shmget, shmget(key: c_int, len: usize, flags: c_int), refuses("shmget", 0, 0));
interpose!(SYS_shmat, shmat(id: c_int, at: usize, flags: c_int), refuses("shmat", at, 0));
interpose!(SYS_munmap, munmap(at: usize, len: usize), refuses("munmap", at, 0));

// On both ISAs, variadic integers are passed as fixed ones are.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(at: usize, old: usize, len: usize, flags: c_int, to: usize) -> isize {
    let to = (flags & libc::MREMAP_FIXED != 0).then_some(to);
    if refuses("mremap", to.unwrap_or(at), 0) {
        return -1;
    }
    // SAFETY: it is the caller's own request.
    unsafe { kernel(libc::SYS_mremap, &[at, old, len, flags as usize, to.unwrap_or(0)]) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    if number == libc::SYS_membarrier && refuses("membarrier", 0, a as c_int) {
        return -1;
    }
    // SAFETY: it is the caller's own request.
    unsafe { kernel(number, &[a, b, c, d, e, f]) }
}

/// It knows only the size of a page. The standard library does without the rest.
#[unsafe(no_mangle)]
extern "C" fn sysconf(name: c_int) -> c_long {
    if name != libc::_SC_PAGESIZE {
        set_errno(libc::EINVAL);
        return -1;
    }
    // SAFETY: it only reads what the kernel gave the process.
    PAGE_SIZE.get().unwrap_or_else(|| unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize)
        as c_long
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: usize,
    len: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> usize {
    const FAILED: usize = usize::MAX;
    if refuses("mmap", at, protection) {
        return FAILED;
    }
    // SAFETY: the caller's own request is made, at most moved to pages that were just reserved.
    unsafe {
        let map = |at, len, protection: c_int, flags: c_int, fd: c_int, offset: i64| {
            let [protection, flags, fd] = [protection, flags, fd].map(|int| int as usize);
            kernel(libc::SYS_mmap, &[at, len, protection, flags, fd, offset as usize]) as usize
        };
        let unmap = |at, len| kernel(libc::SYS_munmap, &[at, len]);
        let start = map(at, len, protection, flags, fd, offset);
        let Some(page) = PAGE_SIZE.get().filter(|page| start != FAILED && start % page != 0) else {
            return start;
        };
        unmap(start, len);
        let room = map(0, len + page, 0, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        unmap(room, len + page);
        map(room.next_multiple_of(page), len, protection, flags | libc::MAP_FIXED, fd, offset)
    }
}
