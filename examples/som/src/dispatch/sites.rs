//! All of the VM's use of picache.
//!
//! 1. [`Sites::new`] describes the objects and supplies [`resolve`].
//! 2. [`Sites::emit_call`] makes a send a direct call to a symbol that nothing defines.
//! 3. [`Sites::install`] copies the code to executable memory, and attaches a site to each such
//!    call in place of applying its relocation.
//! 4. [`compile_and_retarget`] moves sites from a method's lazy entry to its compiled code.
//! 5. [`Sites::invalidate`] makes sites forget a method that was replaced.

use std::cell::RefCell;
use std::collections::BTreeMap;

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{self, InstBuilder};
use picache::{Action, ActionKind, Attachment, Code, Engine, Family, Miss, Scope, Site};
use picache::{Handler, Operand, Program, SiteOptions, SiteState};
use rustc_hash::FxHashMap;

use super::{CASE_LIMIT, Polymorphism};
use crate::jit::{Assembler, Compiled};
use crate::memory::address_of;
use crate::tree::{Function, Message, Shortcut};
use crate::value::{Key, Value, WORD, slot_offset};
use crate::vm::{fail, vm};

pub struct Sites {
    engine: Engine,
    sends: Family,
    setter: Handler,
    sites: RefCell<Vec<&'static Site>>,
    /// By start address. Dropping either part would detach the calls, so both are kept for good.
    installed: RefCell<BTreeMap<usize, Installed>>,
    /// For each arity, a lazy entry that lacks only the address of its function.
    lazy_templates: RefCell<FxHashMap<usize, Compiled>>,
}

struct Installed {
    code: Code,
    _attachments: Vec<Attachment>,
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
        let (sites, installed, lazy_templates) = Default::default();
        Ok(Sites { engine, sends, setter, sites, installed, lazy_templates })
    }

    fn new_site(&self, message: Message) -> &'static Site {
        let options = match message.bound_to {
            Some(superclass) => SiteOptions::new().bound_to_key(superclass.0.into()),
            None => SiteOptions::new().limit(CASE_LIMIT as _),
        };
        let site = check(self.sends.site_with(message.selector.bits(), options));
        let site = Box::leak(Box::new(site));
        self.sites.borrow_mut().push(site);
        site
    }

    /// A send is one `call` or `BL`, with no check in front of it. Its site is made by
    /// [`install`](Self::install), because Cranelift drops calls that cannot be reached.
    pub fn emit_call(
        &self,
        asm: &mut Assembler,
        message: Message,
        operands: &[ir::Value],
    ) -> ir::Value {
        let callee = asm.import(Some(message), operands.len(), true);
        let call = asm.ins().call(callee, operands);
        asm.builder.inst_results(call)[0]
    }

    /// Makes code executable, and gives its address. Each function gets a block of its own, so
    /// that a monomorphic site's guard can sit in front of it and fall through.
    pub fn install(&self, compiled: &Compiled) -> usize {
        let mut code = check(self.engine.allocate(compiled.bytes.len()));
        check(code.write(0, &compiled.bytes));
        let sends = compiled.relocations.iter().filter_map(|relocation| {
            let site = self.new_site(relocation.message?);
            let instruction = match relocation.kind {
                // The relocation is at the displacement, which follows the opcode.
                Reloc::X86CallPCRel4 => relocation.offset - 1,
                Reloc::Arm64Call => relocation.offset,
                other => unreachable!("a send was compiled to {other}, not to a direct call"),
            };
            Some(check(site.attach(&code, instruction)))
        });
        let _attachments = sends.collect();
        let start = check(code.publish()).addr();
        self.installed.borrow_mut().insert(start, Installed { code, _attachments });
        start
    }

    pub fn is_installed(&self, address: usize) -> bool {
        let installed = self.installed.borrow();
        let before = installed.range(..=address).next_back();
        before.is_some_and(|(_, installed)| installed.code.contains(address))
    }

    /// Code that compiles `function` and runs it. Each function needs an address of its own,
    /// since that is what `retarget` goes by.
    fn lazy_entry(&self, function: &'static Function) -> usize {
        *function.lazy_entry.get_or_init(|| {
            let mut templates = self.lazy_templates.borrow_mut();
            let template = templates.entry(function.arity).or_insert_with(|| {
                vm().jit.forwarder(function.arity, |asm, _receiver| {
                    let symbol = asm.import(None, 0, false);
                    let function = asm.ins().func_addr(I64, symbol);
                    asm.call_rust(compile_and_retarget as _, &[function])
                })
            });
            let mut entry = template.clone();
            let hole = &template.relocations[0];
            assert_eq!(hole.kind, Reloc::Abs8);
            entry.bytes[hole.offset..][..WORD].copy_from_slice(&address_of(function).to_le_bytes());
            self.install(&entry)
        })
    }

    /// Forgets the cached answers for one selector, in whichever class, or for all.
    pub fn invalidate(&self, selector: Option<Value>) {
        let scope = selector.map_or(Scope::all(), |selector| Scope::selector(selector.bits()));
        check(self.sends.invalidate(scope));
        let epoch = check(self.engine.epoch());
        // SAFETY: the only thread is here, in a callee or in the resolver, and so is in no stub.
        // No code or attachment is ever dropped.
        check(unsafe { self.engine.reclaim(epoch) });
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
        let site = asm.address(address_of(self.new_site(message)));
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
        let summarize = |site: &&Site| {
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
            vm().dispatch.sites.setter.action(0, 0, slot_offset(index))
        }
        None => {
            let code =
                function.code.get().unwrap_or_else(|| vm().dispatch.sites.lazy_entry(function));
            Action::call(code as *const u8)
        }
    }
}

/// Runs at a function's first call. The sites that were linked to it keep their cases.
extern "C" fn compile_and_retarget(function: &'static Function) -> usize {
    let sites = &vm().dispatch.sites;
    let code = vm().jit.code(function);
    check(sites.sends.retarget(sites.lazy_entry(function) as *const u8, code as *const u8));
    code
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
