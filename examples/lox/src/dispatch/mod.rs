//! What a site does for a receiver, and the two ways of caching that.

mod cache;
mod patched;

pub use cache::DataCaches;
pub use patched::Patched;

use crate::bytecode::{Access, Program, Selector, Shortcut};
use crate::heap::Moves;
use crate::heap::shapes::{ShapeId, Shapes, Slot};
use crate::heap::value::Value;
#[cfg(jit)]
use crate::jit::masm::Masm;
use crate::syntax::{INIT, Name};

/// The shapes that a site compares one by one. A class has several, so this is twice the usual limit.
const MOST_CASES: usize = 16;

/// The answer for a selector and a shape.
#[derive(Clone, Copy, PartialEq)]
pub enum Target {
    /// A field, or a method that only returns one.
    Load(Slot),
    /// A method that only returns this.
    Constant(Value),
    Store(Slot),
    /// A store to a new field, after which the receiver has this shape.
    Add(Slot, ShapeId),
    /// A closure whose function is not compiled.
    Interpret(Value),
    /// The same, for the initializer of the class that is called.
    Construct(Value),
    /// An entry of compiled code, with its closure, or `nil` if it needs none.
    Compiled(usize, Value),
    /// An error, or something rare: see `Vm::slow_path`.
    Slow,
}

/// The machine code for the targets that leave compiled code.
#[derive(Clone, Copy)]
pub struct Routines {
    pub interpret: usize,
    pub construct: usize,
    pub slow: usize,
}

impl Routines {
    /// Until a JIT starts they are never called, and only need to differ.
    pub const ABSENT: Routines = Routines { interpret: 1, construct: 2, slow: 3 };
}

/// A site in compiled code.
#[cfg(jit)]
pub struct SiteUse<S: 'static> {
    pub site: &'static S,
    pub selector: Selector,
    /// The global that the receiver was read from, if that has never changed.
    pub constant_global: Option<Name>,
}

/// A way of caching targets, for both tiers. Errors are for the user to read.
pub trait Dispatch: Sized + 'static {
    /// One pointer, in an instruction.
    type Site;

    fn new(wants_code: bool) -> Result<Self, String>;

    /// Whether this host lets it make machine code.
    fn can_run_code(&self) -> Result<(), String>;

    fn site(&mut self, selector: Selector) -> Self::Site;

    /// The cached target, for the interpreter. `access` is the site's, or `Call` for any kind of call.
    fn peek(&self, site: &Self::Site, access: Access, shape: ShapeId) -> Option<Target>;

    /// Caches the target that a peek did not find.
    fn learn(&self, site: &Self::Site, shape: ShapeId, resolve: impl FnOnce(Selector) -> Target);

    /// Follows what the collector has moved, and forgets what has died.
    ///
    /// # Safety
    /// It has been called for each collection before this one.
    unsafe fn relocate(&mut self, moves: &Moves);

    fn global_changed(&mut self, name: Name);

    fn sites_by_state(&self) -> Vec<(String, u64)>;

    /// Comes before any lookup.
    #[cfg(jit)]
    fn start_jit(&mut self, routines: Routines) -> Result<(), String>;

    /// Caches `new` in place of `old`, which does the same: at this site, and perhaps at others.
    #[cfg(jit)]
    fn replace(&mut self, site: &Self::Site, old: Target, new: Target);

    /// Emits code that is like a call: see `jit::masm` for its registers.
    #[cfg(jit)]
    fn emit_site(&mut self, masm: &mut Masm, site: SiteUse<Self::Site>);

    /// Starts a piece of code, in the executable memory that suits this kind of dispatch.
    #[cfg(jit)]
    fn code_builder(&self) -> picache::CodeBuilder<'static>;
}

/// The lookup that both kinds of cache save.
#[cold]
pub fn resolve<S>(
    shapes: &mut Shapes,
    program: &Program<S>,
    Selector { access, name, arguments }: Selector,
    shape: ShapeId,
) -> Target {
    // SAFETY: methods are live, since the table of shapes is up to date.
    let function = |closure: Value| program.function(unsafe { closure.shape() });
    let fits = |closure: &Value| function(*closure).is_some_and(|it| it.arity == arguments);
    let target = match access {
        Access::Get => shapes.field(shape, name).map(Target::Load),
        Access::Set => shapes.assign(shape, name).and_then(|(slot, next)| match next == shape {
            true => Some(Target::Store(slot)),
            false => slot.outgrows().is_none().then_some(Target::Add(slot, next)),
        }),
        Access::Call if shapes.class(shape).is_some() => {
            let initializer = shapes.method(shape, INIT).or(Some(program.functions[0].prototype));
            initializer.filter(fits).map(Target::Construct)
        }
        Access::Call => {
            program.function(shape).map(|it| it.prototype).filter(fits).map(Target::Interpret)
        }
        Access::Super => shapes.method(shape, name).filter(fits).map(Target::Interpret),
        // A field hides a method.
        Access::Invoke if shapes.layout(shape).is_none() || shapes.field(shape, name).is_some() => {
            None
        }
        Access::Invoke => shapes.method(shape, name).filter(fits).map(|closure| {
            let shortcut = function(closure).and_then(|it| match it.shortcut? {
                Shortcut::Getter(field) => shapes.field(shape, field).map(Target::Load),
                Shortcut::Constant(value) => Some(Target::Constant(value)),
            });
            shortcut.unwrap_or(Target::Interpret(closure))
        }),
    };
    // SAFETY: as for `function`.
    unsafe { prefer_compiled(program, target.unwrap_or(Target::Slow)) }
}

/// A target that does the same, in compiled code if there is some.
///
/// # Safety
/// The target's closure is live.
pub unsafe fn prefer_compiled<S>(program: &Program<S>, target: Target) -> Target {
    let (Target::Interpret(closure) | Target::Construct(closure)) = target else { return target };
    // SAFETY: the caller's promise.
    let function = program.function(unsafe { closure.shape() }).expect("a closure");
    function.entries.get().map_or(target, |entries| {
        let entry =
            if let Target::Construct(_) = target { entries.construct } else { entries.call };
        Target::Compiled(entry, if function.needs_closure() { closure } else { Value::NIL })
    })
}
