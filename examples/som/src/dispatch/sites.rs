//! All of the VM's use of picache's sites.
//!
//! 1. [`Sites::new`] describes the objects and supplies [`resolve`].
//! 2. [`Sites::emit_call`] makes a site for a send, and declares it to the JIT's module, which attaches
//!    the call.
//! 3. [`Sites::invalidate`] makes sites forget a method that was replaced.

use std::cell::RefCell;
use std::sync::Arc;

use cranelift_codegen::ir::{self, InstBuilder};
use picache::{Action, ActionKind, Engine, Family, Miss, Scope, Site};
use picache::{Handler, Operand, Program, SiteOptions, SiteState};

use super::{CASE_LIMIT, Polymorphism};
use crate::jit::Assembler;
use crate::tree::{Message, Shortcut};
use crate::value::{Key, Value, WORD, slot_offset};
use crate::vm::{fail, vm};

pub struct Sites {
    sends: Family,
    setter: Handler,
    /// Every site, for the statistics. None is ever dropped.
    sites: RefCell<Vec<Arc<Site>>>,
}

impl Sites {
    pub fn new() -> Result<Sites, picache::Error> {
        // SAFETY: only this thread runs SOM. So calls need no alignment and patches no barrier.
        let engine = unsafe { Engine::builder().single_threaded() }.build()?;
        engine.patching()?;
        // The receiver is the first argument: a tagged integer, or an object led by a 32-bit key.
        let key = picache::Key::arg(0).immediate(1, 1, Key::SMALL_INTEGER.0.into()).load32(0);
        let sends = engine.family(key, resolve).build()?;
        let [receiver, argument] = [0, 1].map(picache::Value::arg);
        let store = Program::new().store64(receiver.plus(Operand::Offset), 0, argument);
        let setter = sends.handler(&store.returns(receiver))?;
        Ok(Sites { sends, setter, sites: RefCell::default() })
    }

    pub fn engine(&self) -> &Engine {
        self.sends.engine()
    }

    fn new_site(&self, message: Message) -> Arc<Site> {
        let options = match message.bound_to {
            Some(superclass) => SiteOptions::new().bound_to_key(superclass.0.into()),
            None => SiteOptions::new().limit(CASE_LIMIT as _),
        };
        let site = Arc::new(check(self.sends.site_with(message.selector.bits(), options)));
        self.sites.borrow_mut().push(Arc::clone(&site));
        site
    }

    /// A send is one `call` or `BL`, with no check in front of it.
    pub fn emit_call(
        &self,
        asm: &mut Assembler,
        message: Message,
        operands: &[ir::Value],
    ) -> ir::Value {
        asm.send(self.new_site(message), operands)
    }

    /// Forgets the cached answers for one selector, in whichever class, or for all.
    pub fn invalidate(&self, selector: Option<Value>) {
        let scope = selector.map_or(Scope::all(), |selector| Scope::selector(selector.bits()));
        check(self.sends.invalidate(scope));
        let epoch = check(self.engine().epoch());
        // SAFETY: the only thread is here, in a callee or in the resolver, and so is in no stub.
        // No code or attachment is ever dropped.
        check(unsafe { self.engine().reclaim(epoch) });
    }

    /// A send that patches nothing: it asks the site for the action, as an interpreter would.
    pub fn emit_lookup(
        &self,
        asm: &mut Assembler,
        message: Message,
        operands: &[ir::Value],
    ) -> ir::Value {
        extern "C" fn lookup(receiver: Value, argument: Value, site: &Site) -> Found {
            Found::new(site.lookup(receiver.key().0.into()), &[receiver, argument])
        }
        let site = asm.address(Arc::as_ptr(&self.new_site(message)) as usize);
        let lookup = asm.address(lookup as *const () as usize);
        let argument = *operands.get(1).unwrap_or(&operands[0]);
        let found = asm.call_with_results(lookup, &[operands[0], argument, site], 2);
        let (code, result) = (found[0], found[1]);
        let (call, join) = (asm.block(), asm.join_block());
        asm.ins().brif(code, call, &[], join, &[result.into()]);
        asm.enter(call);
        let result = asm.call_indirect(code, operands);
        asm.jump_with(join, result);
        asm.enter_join(join)
    }

    /// For `perform:`, which has no site and uses the family's hashed table.
    pub fn lookup(&self, selector: Value, operands: &[Value]) -> Found {
        Found::new(self.sends.lookup(selector.bits(), operands[0].key().0.into()), operands)
    }

    pub(super) fn profiles(&self) -> Vec<(Polymorphism, u64)> {
        let summarize = |site: &Arc<Site>| {
            let profile = site.profile();
            let polymorphism = match profile.state {
                SiteState::Bound => Polymorphism::Bound,
                state if state.is_megamorphic() => Polymorphism::Megamorphic,
                _ => Polymorphism::Cases(profile.cases.len()),
            };
            (polymorphism, profile.misses)
        };
        self.sites.borrow().iter().map(summarize).collect()
    }
}

/// picache asks this when a site meets a key for the first time.
fn resolve(miss: &mut Miss<'_>) -> Action {
    // SAFETY: a selector is a symbol that is pinned, or that a running `perform:` holds.
    let selector = unsafe { Value::from_bits(miss.selector()) };
    let function = vm().classes.resolve(selector, Key(miss.key() as u32));
    match function.shortcut() {
        // Literals are pinned and objects never move, so the collector need not visit the cases.
        Some(Shortcut::Constant(value)) => Action::constant(value.bits()),
        Some(Shortcut::Field(index)) => Action::field64(slot_offset(index)),
        Some(Shortcut::SetField(index)) => {
            Action::handler(vm().dispatch.sites.setter).offset(slot_offset(index))
        }
        // A method is so compiled at its first call.
        None => Action::call(vm().jit.code(function) as *const u8),
    }
}

/// An action carried out as far as Rust can: code to call, or else zero and the result.
#[repr(C)]
pub struct Found {
    pub code: usize,
    pub result: Value,
}

impl Found {
    #[inline]
    fn new(action: Action, operands: &[Value]) -> Found {
        let field = |offset: i32| &operands[0].slots()[offset as usize / WORD - 1];
        let result = match action.kind() {
            ActionKind::Call(code) => {
                return Found { code: code.addr(), result: Value::NONE };
            }
            // SAFETY: `resolve` makes constants out of pinned values.
            ActionKind::Constant(bits) => unsafe { Value::from_bits(bits) },
            ActionKind::Field64(offset) => field(offset).get(),
            ActionKind::Handler(_, setter) => {
                field(setter.offset).set(operands[1]);
                operands[0]
            }
            _ => unreachable!("`resolve` gives no other kind of action"),
        };
        Found { code: 0, result }
    }
}

/// The VM cannot go on without code memory.
fn check<T>(result: Result<T, picache::Error>) -> T {
    result.unwrap_or_else(|error| fail(format!("picache: {error}")))
}
