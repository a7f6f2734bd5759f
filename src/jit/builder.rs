//! Building a function with any assembler: recording its calls, inline slots and watchpoints as they
//! are emitted, and then installing it in one step.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::built_code::BuiltCode;
use super::sequence::Sequence;
use crate::address::CodePtr;
use crate::arch::host::site::{self, BRANCH_BYTES, TRAP_BYTE};
use crate::describe::SlotOptions;
use crate::engine::Engine;
use crate::error::Error;
use crate::site::Site;
use crate::watch::Watch;

/// Records the calls, inline slots and watchpoints of one function while a JIT emits it.
///
/// Each method that records one is told the offset that the assembler has come to, and returns the
/// bytes to emit there. [`finish`](Self::finish) then takes all of the function's bytes. The
/// assembler must not move code once it has been emitted.
///
/// A site may be given as a `&Site`, a `Site`, or an `Rc` or `Arc` of one. The code does not need the
/// handle once it is finished.
#[must_use]
pub struct CodeBuilder<'a> {
    engine: Engine,
    /// A number that no other builder has, by which it knows its own labels.
    serial: u64,
    is_packed: bool,
    parts: Vec<Part<'a>>,
    /// The offset of each label, once it is bound.
    labels: Vec<Option<usize>>,
    /// The parts before this one have all the fallbacks that the builder is to make for them.
    first_without_fallback: usize,
}

/// A place in a function's code, from [`CodeBuilder::label`]. It can be used before it is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The serial number of the builder that made it.
    builder: u64,
    index: usize,
}

/// Some bytes that the builder has given out, and what is to be attached to them.
struct Part<'a> {
    placed: Placed,
    kind: PartKind<'a>,
}

enum PartKind<'a> {
    Call(AnySite<'a>),
    TailCall(AnySite<'a>),
    Slot { site: AnySite<'a>, options: SlotOptions, fallback: Fallback },
    Watchpoint { watch: Watch, target: Label },
}

type AnySite<'a> = Box<dyn Borrow<Site> + 'a>;

/// Where a slot sends the calls that it does not serve.
enum Fallback {
    /// To a call that the builder has yet to give out.
    Wanted,
    /// To this call of the builder's, after which comes a jump back to the slot's end.
    Made { call: Placed, jump_back: [u8; BRANCH_BYTES] },
    /// To code of the VM's.
    At(Label),
}

/// A sequence, and the offset at which the VM has been asked to emit it.
struct Placed {
    offset: usize,
    sequence: Sequence,
}

impl Placed {
    /// The offsets of its branch or its slot, which is all of it but the padding.
    fn unpadded(&self) -> Range<usize> {
        self.offset.saturating_add(self.sequence.branch_offset())..self.end()
    }

    fn end(&self) -> usize {
        self.offset.saturating_add(self.sequence.bytes().len())
    }

    /// Fails unless the function's `bytes` have the sequence where it should be.
    fn check(&self, bytes: &[u8]) -> Result<(), Error> {
        check_emitted(bytes, self.offset, self.sequence.bytes())
    }
}

/// Fails unless the function's `bytes` have `expected` at `offset`.
fn check_emitted(bytes: &[u8], offset: usize, expected: &[u8]) -> Result<(), Error> {
    if bytes.get(offset..).is_some_and(|rest| rest.starts_with(expected)) {
        return Ok(());
    }
    let why = "the bytes that the builder gave for this offset are not there";
    Err(Error::InvalidCode { why, offset })
}

impl Engine {
    /// Starts a function.
    pub fn code_builder<'a>(&self) -> CodeBuilder<'a> {
        static BUILDERS: AtomicU64 = AtomicU64::new(0);
        CodeBuilder {
            engine: self.clone(),
            serial: BUILDERS.fetch_add(1, Ordering::Relaxed),
            is_packed: false,
            parts: Vec::new(),
            labels: Vec::new(),
            first_without_fallback: 0,
        }
    }
}

impl<'a> CodeBuilder<'a> {
    /// Whether the code is to be [packed](Engine::allocate_packed). The default is off.
    pub fn packed(self, on: bool) -> CodeBuilder<'a> {
        CodeBuilder { is_packed: on, ..self }
    }

    /// The bytes of a call through `site`, with no inline slot.
    #[must_use = "emit these bytes"]
    pub fn call(&mut self, site: impl Borrow<Site> + 'a, offset: usize) -> Vec<u8> {
        let sequence = Sequence::call(self.alignment(offset));
        self.record(offset, sequence, PartKind::Call(Box::new(site)))
    }

    /// The bytes of a tail call through `site`. They write one of its family's scratch registers.
    #[must_use = "emit these bytes"]
    pub fn tail_call(&mut self, site: impl Borrow<Site> + 'a, offset: usize) -> Vec<u8> {
        let sequence = Sequence::tail_call_for(site.borrow().family(), self.alignment(offset));
        self.record(offset, sequence, PartKind::TailCall(Box::new(site)))
    }

    /// The bytes of an [inline slot](crate::InlineSlot) for `site`, which the code around it treats as
    /// a call. Its fallback is the builder's to make: see [`fallbacks`](Self::fallbacks).
    ///
    /// A warm site gets the length that its cases need, and a cold one room for what it is
    /// [likely](SlotOptions::expects) to need. If a slot would serve no call, the bytes are a plain
    /// call. It fails if the options are impossible or name registers, and if the engine is not
    /// [patching](Engine::patching).
    pub fn slot(
        &mut self,
        site: impl Borrow<Site> + 'a,
        offset: usize,
        options: &SlotOptions,
    ) -> Result<Vec<u8>, Error> {
        if options.has_own_registers() {
            let why = "it has registers of its own, and so needs a fallback of the VM's";
            return Err(Error::InvalidGate { why });
        }
        match site.borrow().best_slot_len(options)? {
            Some(len) => self.record_slot(Box::new(site), offset, len, options, Fallback::Wanted),
            None => Ok(self.call(site, offset)),
        }
    }

    /// As [`slot`](Self::slot), with a fallback that the VM emits at a label, as a slot with registers
    /// of its own needs. That code makes a [`call`](Self::call) through the same site, and jumps back to
    /// the end of these bytes. If a slot would serve no call, the bytes only jump there.
    pub fn slot_with_fallback(
        &mut self,
        site: impl Borrow<Site> + 'a,
        offset: usize,
        options: &SlotOptions,
        fallback: Label,
    ) -> Result<Vec<u8>, Error> {
        let len = site.borrow().best_slot_len(options)?.unwrap_or(BRANCH_BYTES);
        self.record_slot(Box::new(site), offset, len, options, Fallback::At(fallback))
    }

    /// The bytes of a [watchpoint](Watch::attach), which does nothing until `watch` fires and from then
    /// on jumps to `target`.
    #[must_use = "emit these bytes"]
    pub fn watchpoint(&mut self, watch: &Watch, offset: usize, target: Label) -> Vec<u8> {
        let sequence = Sequence::gate(self.alignment(offset));
        self.record(offset, sequence, PartKind::Watchpoint { watch: watch.clone(), target })
    }

    /// A new label, for this builder only. Another cannot bind it, or finish code that uses it.
    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label { builder: self.serial, index: self.labels.len() - 1 }
    }

    /// Says that `label` is at `offset`. If a label is bound twice, the later offset counts.
    pub fn bind(&mut self, label: Label, offset: usize) {
        if label.builder == self.serial {
            self.labels[label.index] = Some(offset);
        }
    }

    /// The bytes of the fallbacks for the [slots](Self::slot) since the last time. Each is a call and a
    /// jump back, and no code may fall into them.
    ///
    /// [`finish`](Self::finish) puts any that are left after the function. Emit them yourself if
    /// unwind information must cover them, or on aarch64 if a slot would be 1,000 KiB from the end.
    pub fn fallbacks(&mut self, offset: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        for index in self.first_without_fallback..self.parts.len() {
            let start = offset.saturating_add(bytes.len());
            let alignment = self.alignment(start);
            let Part { placed: slot, kind } = &mut self.parts[index];
            let PartKind::Slot {
                fallback: fallback @ (Fallback::Wanted | Fallback::Made { .. }),
                ..
            } = kind
            else {
                continue;
            };
            let call = Placed { offset: start, sequence: Sequence::call(alignment) };
            let Some(jump_back) = jump(call.end(), slot.end()) else {
                let why = "no jump leads from the slot's fallback back to its end";
                return Err(Error::InvalidCode { why, offset: slot.offset });
            };
            bytes.extend(call.sequence.bytes());
            bytes.extend(jump_back);
            *fallback = Fallback::Made { call, jump_back };
        }
        self.first_without_fallback = self.parts.len();
        Ok(bytes)
    }

    /// Puts the function's `bytes` in code memory, attaches all that was recorded, and publishes it.
    ///
    /// It fails if some bytes are not at their offset or a label is not bound among them, and as
    /// [`Engine::allocate`] and [`Site::attach`] do. Then nothing stays attached.
    pub fn finish(self, bytes: &[u8]) -> Result<BuiltCode, Error> {
        self.finish_with(bytes.len(), |_, buffer| buffer.copy_from_slice(bytes))
    }

    /// As [`finish`](Self::finish), for `len` bytes that depend on where they will be. `fill` is told
    /// that address, and writes the bytes into a buffer.
    pub fn finish_with(
        mut self,
        len: usize,
        fill: impl FnOnce(CodePtr, &mut [u8]),
    ) -> Result<BuiltCode, Error> {
        // The function may end with data of any length.
        let end = (len..=usize::MAX).find(|&end| site::is_aligned(end as u64)).unwrap_or(len);
        let fallbacks = self.fallbacks(end)?;
        let total = end.saturating_add(fallbacks.len());
        let mut code = match self.is_packed {
            true => self.engine.allocate_packed(total)?,
            false => self.engine.allocate(total)?,
        };
        let mut bytes = vec![TRAP_BYTE; total];
        fill(code.start(), &mut bytes[..len]);
        bytes[end..].copy_from_slice(&fallbacks);
        code.write(0, &bytes)?;

        let mut built = BuiltCode::new(code);
        for part in &self.parts {
            self.attach(part, &bytes, len, &mut built)?;
        }
        built.code.publish()?;
        Ok(built)
    }

    /// Attaches one part of `built`, whose code is `bytes`. The VM emitted the first `len` of them.
    fn attach(
        &self,
        part: &Part<'_>,
        bytes: &[u8],
        len: usize,
        built: &mut BuiltCode,
    ) -> Result<(), Error> {
        let Part { placed, kind } = part;
        placed.check(bytes)?;
        let Range { start, end } = placed.unpadded();
        let offset_of = |label: &Label| {
            let why = match self.labels.get(label.index).copied().flatten() {
                _ if label.builder != self.serial => "its label belongs to another builder",
                Some(offset) if offset < len => return Ok(offset),
                Some(_) => "its label is past the end of the function",
                None => "its label has not been bound",
            };
            Err(Error::InvalidCode { why, offset: placed.offset })
        };
        match kind {
            PartKind::Call(site) => {
                built.calls.push(handle(site).attach(&built.code, start)?);
                built.returns.push((end, end));
            }
            PartKind::TailCall(site) => built.calls.push(handle(site).attach(&built.code, start)?),
            PartKind::Slot { site, options, fallback } => {
                let site = handle(site);
                let fallback = match fallback {
                    Fallback::Wanted => unreachable!("the last fallbacks have just been made"),
                    Fallback::Made { call, jump_back } => {
                        call.check(bytes)?;
                        check_emitted(bytes, call.end(), jump_back)?;
                        let branch = call.unpadded().start;
                        built.calls.push(site.attach(&built.code, branch)?);
                        built.returns.push((call.end(), end));
                        branch
                    }
                    Fallback::At(label) => offset_of(label)?,
                };
                built.slots.push(site.attach_slot_with(
                    &built.code,
                    start..end,
                    fallback,
                    options,
                )?);
                if options.may_call {
                    built.returns.push((end, end));
                }
            }
            PartKind::Watchpoint { watch, target } => {
                built.watchpoints.push(watch.attach(&built.code, start, offset_of(target)?)?);
            }
        }
        Ok(())
    }

    /// The offset to pad a sequence for, if it will be at `offset`. With one thread no patch can
    /// tear, so each sequence is made as for offset zero, where it needs no padding.
    fn alignment(&self, offset: usize) -> usize {
        if self.engine.is_single_threaded() { 0 } else { offset }
    }

    fn record_slot(
        &mut self,
        site: AnySite<'a>,
        offset: usize,
        len: usize,
        options: &SlotOptions,
        fallback: Fallback,
    ) -> Result<Vec<u8>, Error> {
        let sequence = Sequence::slot(self.alignment(offset), len)?;
        let kind = PartKind::Slot { site, options: options.clone(), fallback };
        Ok(self.record(offset, sequence, kind))
    }

    /// Adds a part, and returns its bytes.
    fn record(&mut self, offset: usize, sequence: Sequence, kind: PartKind<'a>) -> Vec<u8> {
        let bytes = sequence.bytes().to_vec();
        self.parts.push(Part { placed: Placed { offset, sequence }, kind });
        bytes
    }
}

fn handle<'a>(site: &'a AnySite<'_>) -> &'a Site {
    (**site).borrow()
}

/// The jump at the offset `from` that goes to the offset `to`, if there is one.
fn jump(from: usize, to: usize) -> Option<[u8; BRANCH_BYTES]> {
    // An offset that is far too great must not overflow in the encoder.
    site::closed_gate(u32::try_from(from).ok()?.into(), to as u64)
}

impl fmt::Debug for CodeBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeBuilder").field("parts", &self.parts.len()).finish_non_exhaustive()
    }
}
