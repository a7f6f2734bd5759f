//! The VM's state, and how it starts and stops.

use std::cell::{Cell, RefCell};
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::path::Path;
use std::time::Instant;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Options;
use crate::class::Classes;
use crate::dispatch::Dispatch;
use crate::heap::Heap;
use crate::jit::Jit;
use crate::loader::Loader;
use crate::memory::{self, Statics, address_of, stack_position};
use crate::value::{Key, Value};

/// The stack that programs may use.
const PROGRAM_STACK: usize = 64 << 20;
/// The rest is for the parser and the compiler, which can be called at any depth.
pub const THREAD_STACK: usize = 2 * PROGRAM_STACK;

thread_local! {
    static VM: Cell<Option<&'static Vm>> = const { Cell::new(None) };
}

/// The VM of this thread. Compiled code, primitives and picache's resolver all get at it here.
#[inline]
pub fn vm() -> &'static Vm {
    VM.get().expect("the VM runs on this thread")
}

/// Ends the program with an error message. SOM has no exceptions, so no error can be handled.
#[cold]
pub fn fail(message: String) -> ! {
    if let Some(vm) = VM.get() {
        vm.flush();
    }
    eprintln!("som: {message}");
    std::process::exit(1)
}

pub struct Vm {
    pub nil: Value,
    pub true_: Value,
    pub false_: Value,
    pub heap: Heap,
    pub statics: Statics,
    pub classes: Classes,
    pub loader: Loader,
    pub jit: Jit,
    pub dispatch: Dispatch,
    pub started: Instant,
    /// Weak: a symbol that nothing else holds is dropped.
    symbols: RefCell<FxHashMap<Box<str>, Value>>,
    globals: RefCell<FxHashMap<Value, &'static Cell<Value>>>,
    /// Objects whose addresses are in machine code or in Rust's tables.
    pinned: RefCell<FxHashSet<Value>>,
    stack_base: usize,
    output: RefCell<BufWriter<Stdout>>,
    output_is_terminal: bool,
    prints_stats: bool,
}

/// Runs a program on this thread, which needs a stack of [`THREAD_STACK`] bytes.
pub fn run(options: Options) -> ! {
    let result = Vm::new(&options, stack_position()).and_then(|vm| {
        VM.set(Some(Box::leak(Box::new(vm))));
        self::vm().start(&options)
    });
    match result {
        Ok(()) => vm().exit(0),
        Err(message) => fail(message),
    }
}

impl Vm {
    fn new(options: &Options, stack_base: usize) -> Result<Vm, String> {
        let (statics, heap) = memory::reserve(options.heap_size)?;
        let [nil, true_, false_] = [Key::NIL, Key::TRUE, Key::FALSE].map(|key| {
            // SAFETY: a header with no slots is a whole object, and statics are never freed.
            unsafe { Value::from_bits(address_of(statics.place(key.header(0))) as u64) }
        });
        let dispatch = Dispatch::new(options.mode, &statics)?;
        Ok(Vm {
            nil,
            true_,
            false_,
            heap: Heap::new(&statics, heap),
            classes: Classes::default(),
            loader: Loader::new(options.class_path.clone()),
            jit: Jit::new(dispatch.sites.engine())?,
            dispatch,
            statics,
            started: Instant::now(),
            symbols: RefCell::default(),
            globals: RefCell::default(),
            pinned: RefCell::default(),
            stack_base,
            output: RefCell::new(BufWriter::new(io::stdout())),
            output_is_terminal: io::stdout().is_terminal(),
            prints_stats: options.stats,
        })
    }

    /// Not inlined, so that every value it holds is in the part of the stack that gets scanned.
    #[inline(never)]
    fn start(&self, options: &Options) -> Result<(), String> {
        self.loader.load_core()?;
        let system = self.classes.core("System");
        let system = Value::object(system.key, system.fields.len());
        let globals = [("nil", self.nil), ("true", self.true_), ("false", self.false_)];
        for (name, value) in globals.into_iter().chain([("system", system)]) {
            self.global_cell(self.selector(name)).set(value);
        }
        let program = &options.program;
        let class = if program.contains(['/', '.']) {
            self.loader.load_file(Path::new(program))?
        } else {
            self.loader.load(program)?.ok_or(format!("class {program} is not on the class path"))?
        };
        let words: Vec<&String> = [&class.name].into_iter().chain(&options.arguments).collect();
        let arguments = Value::array(Key::ARRAY, words.iter().map(|word| Value::string(word)));
        self.dispatch.send(self.selector("initialize:"), &[system, arguments]);
        Ok(())
    }

    pub fn exit(&self, status: i32) -> ! {
        self.flush();
        if self.prints_stats {
            let (collections, peak) = self.heap.usage();
            eprint!("{}{}", self.dispatch.report(), self.jit.report());
            eprintln!("heap: {} KiB at most, {collections} collections", peak >> 10);
        }
        std::process::exit(status)
    }

    pub fn print(&self, text: &str) {
        check_output(self.output.borrow_mut().write_all(text.as_bytes()));
        if self.output_is_terminal {
            self.flush();
        }
    }

    pub fn flush(&self) {
        check_output(self.output.borrow_mut().flush());
    }

    /// Compiled code and reflective calls stop the program when the stack goes below this.
    pub fn stack_limit(&self) -> usize {
        self.stack_base - PROGRAM_STACK
    }

    pub fn symbol(&self, text: &str) -> Value {
        if let Some(&symbol) = self.symbols.borrow().get(text) {
            return symbol;
        }
        let symbol = Value::text(Key::SYMBOL, &[text]);
        self.symbols.borrow_mut().insert(symbol.name().into(), symbol);
        symbol
    }

    /// A symbol that stays for good, so that its address can identify it in caches.
    pub fn selector(&self, text: &str) -> Value {
        self.pin(self.symbol(text))
    }

    pub fn pin(&self, value: Value) -> Value {
        self.pinned.borrow_mut().insert(value);
        value
    }

    pub fn unpin(&self, value: Value) {
        self.pinned.borrow_mut().remove(&value);
    }

    pub fn global(&self, name: Value) -> Option<Value> {
        self.globals.borrow().get(&name).map(|cell| cell.get()).filter(|&v| v != Value::NONE)
    }

    /// Where a global's value is kept. It holds [`Value::NONE`] until the global is bound.
    pub fn global_cell(&self, name: Value) -> &'static Cell<Value> {
        let mut globals = self.globals.borrow_mut();
        globals.entry(self.pin(name)).or_insert_with(|| self.statics.place(Cell::new(Value::NONE)))
    }

    pub fn collect_garbage(&self) {
        self.heap.collect(|space| {
            // SAFETY: `run` took `stack_base` on this thread, and never returns.
            unsafe { memory::scan_stack(self.stack_base, |word| space.mark(word)) };
            let (pinned, globals) = (self.pinned.borrow(), self.globals.borrow());
            for root in pinned.iter().copied().chain(globals.values().map(|cell| cell.get())) {
                space.mark(root.bits() as usize);
            }
            self.symbols.borrow_mut().retain(|_, symbol| space.is_marked(symbol.bits() as usize));
        });
    }
}

fn check_output(result: io::Result<()>) {
    if let Err(cause) = result {
        if cause.kind() != io::ErrorKind::BrokenPipe {
            eprintln!("som: cannot write the output: {cause}");
        }
        std::process::exit(1);
    }
}
