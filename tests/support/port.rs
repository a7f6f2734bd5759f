//! One interface to every way into a site.

use picache::{ActionKind, Attachment, Code, CodePtr, Ending, Error, Site};

#[cfg(machine_code)]
use super::asm::{self, Forwarder};
#[cfg(machine_code)]
use super::foreign::ForeignCode;

/// The signature of every method: a receiver, and an argument or data word.
pub type Method = unsafe extern "C-unwind" fn(u64, u64) -> u64;

/// A test that names a way which the target lacks must be gated, or it does not compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    #[cfg(machine_code)]
    Attached,
    /// Through a thunk on x86-64.
    #[cfg(machine_code)]
    Unaligned,
    #[cfg(machine_code)]
    Tail,
    #[cfg(machine_code)]
    TailInPlace,
    /// Attached in the VM's own memory.
    #[cfg(machine_code)]
    Foreign,
    #[cfg(machine_code)]
    Entry,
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
    /// One of each kind, for tests that are too slow to try all.
    pub const USUAL: [Way; 3] = [Way::Attached, Way::Entry, Way::Lookup];
}

#[cfg(not(machine_code))]
impl Way {
    pub const ALL: [Way; 2] = [Way::Lookup, Way::Evaluated];
    pub const FASTEST: Way = Way::Lookup;
    pub const USUAL: [Way; 1] = [Way::Lookup];
}

impl Way {
    /// Those that are given a receiver, and find its key and its tables for themselves.
    pub fn by_receiver() -> impl Iterator<Item = Way> {
        Way::ALL.into_iter().filter(|&way| way != Way::Lookup)
    }
}

/// Fields drop in order, so the call is detached before its memory goes.
pub struct Port<'a> {
    pub site: &'a Site,
    way: Way,
    /// `None` for the ways that run no machine code.
    pub function: Option<CodePtr>,
    attachment: Option<Attachment>,
    code: Option<Code>,
    #[cfg(machine_code)]
    foreign: Option<ForeignCode>,
}

impl<'a> Port<'a> {
    pub fn open(site: &'a Site, way: Way) -> Port<'a> {
        Port::try_open(site, way).expect("a way into the site")
    }

    #[cfg(not(machine_code))]
    pub fn try_open(site: &'a Site, way: Way) -> Result<Port<'a>, Error> {
        Ok(Port::closed(site, way))
    }

    #[cfg(machine_code)]
    pub fn try_open(site: &'a Site, way: Way) -> Result<Port<'a>, Error> {
        let engine = site.family().engine();
        let mut port = Port::closed(site, way);
        match way {
            Way::Attached => return Port::through(site, &Forwarder::aligned()),
            Way::Unaligned => return Port::through(site, &Forwarder::unaligned()),
            Way::Tail => return Port::through(site, &Forwarder::tail()),
            Way::TailInPlace => return Port::through(site, &Forwarder::tail_for(site.family())),
            Way::Foreign => {
                engine.patching()?;
                let Forwarder { bytes, branch } = Forwarder::aligned();
                let memory = port.foreign.insert(ForeignCode::new(bytes.len()));
                memory.write(engine, 0, &bytes);
                // SAFETY: the port drops the attachment before the memory, which has yet to run.
                unsafe {
                    port.attachment =
                        Some(site.attach_foreign(memory.address(branch), &memory.writer())?);
                    engine.publish(memory.address(0), bytes.len())?;
                }
                port.function = Some(memory.address(0).into());
            }
            Way::Entry => port.function = Some(site.entry()?),
            Way::Lookup | Way::Evaluated => {}
        }
        Ok(port)
    }

    /// Attaches `forwarder` in the engine's own code memory.
    #[cfg(machine_code)]
    pub fn through(site: &'a Site, forwarder: &Forwarder) -> Result<Port<'a>, Error> {
        let code = asm::install(site.family().engine(), &forwarder.bytes)?;
        let attachment = Some(site.attach(&code, forwarder.branch)?);
        let function = Some(code.publish()?);
        Ok(Port { function, attachment, code: Some(code), ..Port::closed(site, Way::Attached) })
    }

    fn closed(site: &'a Site, way: Way) -> Port<'a> {
        Port {
            site,
            way,
            function: None,
            attachment: None,
            code: None,
            #[cfg(machine_code)]
            foreign: None,
        }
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
                _ => {
                    let mut arguments = [receiver, argument];
                    match family.run(action, &mut arguments, &[]).unwrap() {
                        Ending::Return(value) => value.unwrap_or(0),
                        Ending::Jump(code, data) => {
                            code.cast::<Method>()(arguments[0], data.unwrap_or(arguments[1]))
                        }
                        other => panic!("{other:?} is new"),
                    }
                }
            }
        }
    }
}
