//! One interface to every way into a site.

use picache::{ActionKind, Attachment, Code, CodePtr, Ending, Error, Site};

use super::asm::{self, Forwarder};
use super::foreign::ForeignCode;

/// The signature of every method: a receiver, and an argument or data word.
pub type Method = unsafe extern "C-unwind" fn(u64, u64) -> u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Attached,
    /// Through a thunk on x86-64.
    Unaligned,
    Tail,
    TailInPlace,
    /// Attached in the VM's own memory.
    Foreign,
    Entry,
    Lookup,
    /// `Site::dispatch`.
    Evaluated,
}

impl Way {
    pub const MACHINE: [Way; 6] =
        [Way::Attached, Way::Unaligned, Way::Tail, Way::TailInPlace, Way::Foreign, Way::Entry];
    pub const ALL: [Way; 8] = {
        let [a, b, c, d, e, f] = Way::MACHINE;
        [a, b, c, d, e, f, Way::Lookup, Way::Evaluated]
    };
}

/// Fields drop in order, so the call is detached before its memory goes.
pub struct Port<'a> {
    pub site: &'a Site,
    way: Way,
    /// `None` for the ways that run no machine code.
    pub function: Option<CodePtr>,
    attachment: Option<Attachment>,
    code: Option<Code>,
    foreign: Option<ForeignCode>,
}

impl<'a> Port<'a> {
    pub fn open(site: &'a Site, way: Way) -> Port<'a> {
        Port::try_open(site, way).expect("a way into the site")
    }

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
    pub fn through(site: &'a Site, forwarder: &Forwarder) -> Result<Port<'a>, Error> {
        let code = asm::install(site.family().engine(), &forwarder.bytes)?;
        let attachment = Some(site.attach(&code, forwarder.branch)?);
        let function = Some(code.publish()?);
        Ok(Port { function, attachment, code: Some(code), ..Port::closed(site, Way::Attached) })
    }

    fn closed(site: &'a Site, way: Way) -> Port<'a> {
        Port { site, way, function: None, attachment: None, code: None, foreign: None }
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
