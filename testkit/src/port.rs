//! One interface to every way into a site.

#[cfg(machine_code)]
use picache::Attachment;
use picache::{Action, ActionKind, CodePtr, Ending, Error, Family, Site};

#[cfg(machine_code)]
use crate::asm::{Call, Forwarder, LONGEST_SLOT, SlotCode};
#[cfg(machine_code)]
use crate::block::{Block, Memory};
#[cfg(machine_code)]
use crate::gates::Inlined;

/// The calls with one key that the cold stub serves. The next gives the call a stub of its own.
pub const COLD_CALLS: usize = 128;

/// Whether any call of the site goes to the cold stub.
pub fn is_cold(site: &Site) -> bool {
    site.dump().contains("cold stub")
}

/// Makes a site hot. `call` calls it once, always by the same way and with the same cached key.
pub fn heat<T>(mut call: impl FnMut() -> T) {
    for _ in 0..=COLD_CALLS {
        call();
    }
}

/// The signature of every method: a receiver, and an argument or data word.
pub type Method = unsafe extern "C-unwind" fn(u64, u64) -> u64;

/// A way into a site. A test that names a way which the target lacks must be gated, or it does
/// not compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// An attached call that is aligned as picache asks.
    #[cfg(machine_code)]
    Attached,
    /// An attached call that is not aligned, and so goes through a thunk on x86-64.
    #[cfg(machine_code)]
    Unaligned,
    /// An attached bare jump.
    #[cfg(machine_code)]
    Tail,
    /// An attached tail call that is patched in place.
    #[cfg(machine_code)]
    TailInPlace,
    /// An attached call in the VM's own memory.
    #[cfg(machine_code)]
    Foreign,
    /// `Site::entry`.
    #[cfg(machine_code)]
    Entry,
    /// An inline slot with room for any body, in front of an attached call. Its calls may never
    /// reach a stub, so it is not among [`ALL`](Self::ALL).
    #[cfg(machine_code)]
    Slot,
    /// `Site::lookup`.
    Lookup,
    /// `Site::dispatch`.
    Evaluated,
}

#[cfg(machine_code)]
impl Way {
    pub const MACHINE: [Way; 6] =
        [Way::Attached, Way::Unaligned, Way::Tail, Way::TailInPlace, Way::Foreign, Way::Entry];
    pub const ALL: [Way; 8] = {
        let [a, b, c, d, e, f] = Way::MACHINE;
        [a, b, c, d, e, f, Way::Lookup, Way::Evaluated]
    };
    pub const FASTEST: Way = Way::Attached;
    /// One way of each kind, for tests that are too slow to try all.
    pub const USUAL: [Way; 3] = [Way::Attached, Way::Entry, Way::Lookup];
    pub const USUAL_AND_SLOT: [Way; 4] = [Way::Attached, Way::Entry, Way::Lookup, Way::Slot];
}

#[cfg(not(machine_code))]
impl Way {
    pub const ALL: [Way; 2] = [Way::Lookup, Way::Evaluated];
    pub const FASTEST: Way = Way::Lookup;
    pub const USUAL: [Way; 1] = [Way::Lookup];
    pub const USUAL_AND_SLOT: [Way; 1] = Way::USUAL;
}

impl Way {
    /// The ways that are given a receiver, and find its key and its tables for themselves.
    pub fn by_receiver() -> impl Iterator<Item = Way> {
        Way::ALL.into_iter().filter(|&way| way != Way::Lookup)
    }
}

/// A [`Forwarder`] that is attached and ready to run. Fields drop in order, so the call is detached
/// before its memory goes.
#[cfg(machine_code)]
pub struct Caller {
    pub start: CodePtr,
    _attachment: Attachment,
    _block: Block,
}

#[cfg(machine_code)]
impl Caller {
    pub fn install(site: &Site, forwarder: &Forwarder, memory: Memory) -> Result<Caller, Error> {
        let block = Block::install(site.family().engine(), memory, &forwarder.bytes)?;
        // SAFETY: the block holds the forwarder and has yet to run, and the attachment is dropped
        // before it.
        let attachment = unsafe { block.attach(site, forwarder.branch) }?;
        let start = block.publish()?;
        Ok(Caller { start, _attachment: attachment, _block: block })
    }
}

/// A site, and one way to call it.
pub struct Port<'a> {
    pub site: &'a Site,
    way: Way,
    /// The function to call, or `None` for the ways that run no machine code.
    pub function: Option<CodePtr>,
    #[cfg(machine_code)]
    _caller: Option<Caller>,
    #[cfg(machine_code)]
    _inlined: Option<Inlined>,
}

impl<'a> Port<'a> {
    pub fn open(site: &'a Site, way: Way) -> Port<'a> {
        Port::try_open(site, way).expect("a way into the site")
    }

    #[cfg(not(machine_code))]
    pub fn try_open(site: &'a Site, way: Way) -> Result<Port<'a>, Error> {
        Ok(Port { site, way, function: None })
    }

    #[cfg(machine_code)]
    pub fn try_open(site: &'a Site, way: Way) -> Result<Port<'a>, Error> {
        let bare = Port { site, way, function: None, _caller: None, _inlined: None };
        match way {
            Way::Attached => Port::through(site, &Forwarder::aligned()),
            Way::Unaligned => Port::through(site, &Forwarder::unaligned()),
            Way::Tail => Port::through(site, &Forwarder::tail()),
            Way::TailInPlace => Port::through(site, &Forwarder::tail_for(site.family())),
            Way::Foreign => Port::attached(site, &Forwarder::aligned(), Memory::Foreign),
            Way::Entry => Ok(Port { function: Some(site.entry()?), ..bare }),
            Way::Slot => {
                let inlined = Inlined::calling(site, SlotCode::new(LONGEST_SLOT, Call::OutOfLine))?;
                Ok(Port { function: Some(inlined.start), _inlined: Some(inlined), ..bare })
            }
            Way::Lookup | Way::Evaluated => Ok(bare),
        }
    }

    /// Attaches `forwarder` in the engine's own code memory.
    #[cfg(machine_code)]
    pub fn through(site: &'a Site, forwarder: &Forwarder) -> Result<Port<'a>, Error> {
        Port::attached(site, forwarder, Memory::Ours)
    }

    #[cfg(machine_code)]
    fn attached(site: &'a Site, forwarder: &Forwarder, memory: Memory) -> Result<Port<'a>, Error> {
        let caller = Caller::install(site, forwarder, memory)?;
        let function = Some(caller.start);
        Ok(Port { site, way: Way::Attached, function, _caller: Some(caller), _inlined: None })
    }

    /// Calls the site. Lookups act as an interpreter would for a family whose receiver and field
    /// base are argument 0 and whose data word or second key is argument 1.
    ///
    /// # Safety
    /// The receiver suits the family, and the site's actions suit a [`Method`].
    pub unsafe fn call(&self, receiver: u64, argument: u64) -> u64 {
        let family = self.site.family();
        // SAFETY: the caller vouches for the receiver and for the actions.
        unsafe {
            let action = match (self.function, self.way) {
                (Some(function), _) => return function.cast::<Method>()(receiver, argument),
                (None, Way::Evaluated) => self.site.dispatch2(receiver, argument),
                (None, _) => {
                    self.site.lookup2(family.key_of(receiver), family.second_key_of(argument))
                }
            };
            let field = |offset: i32| receiver.wrapping_add_signed(offset.into());
            match action.kind() {
                ActionKind::Call(code) => code.cast::<Method>()(receiver, argument),
                ActionKind::CallWith(code, data) => code.cast::<Method>()(receiver, data),
                ActionKind::Constant(value) => value,
                ActionKind::Field64(offset) => *(field(offset) as *const u64),
                ActionKind::Field32(offset) => (*(field(offset) as *const u32)).into(),
                _ => interpret(family, action, [receiver, argument]),
            }
        }
    }
}

/// Has the family carry out `action`, as an interpreter would, and makes the call that it ends with.
///
/// # Safety
/// The arguments suit the action, and any code that it names is a [`Method`].
pub unsafe fn interpret(family: &Family, action: Action, mut arguments: [u64; 2]) -> u64 {
    // SAFETY: the caller vouches for the arguments and for the code.
    unsafe {
        match family.run(action, &mut arguments, &[]).unwrap() {
            Ending::Return(value) => value.unwrap_or(0),
            Ending::Jump(code, data) => {
                code.cast::<Method>()(arguments[0], data.unwrap_or(arguments[1]))
            }
            other => panic!("{other:?} is new"),
        }
    }
}
