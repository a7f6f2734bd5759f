//! A function's *pointer*: the one address at which the VM, and all code that has its address, calls
//! it, whatever it is defined as.
//!
//! Usually that is the start of the first definition, as with cranelift-jit. The definition then begins
//! with a gate, and its block ends with a *forwarder*, which is a tail call through the function's site:
//!
//! ```text
//!            head          body (freed by a reclaim)          foot
//!          ┌──────┬───────────────────────────────────────┬───────────┐
//! pointer ─▶ gate   the first definition …                  forwarder ─▶ the present definition
//!          └──┬───┴───────────────────────────────────────┴─────▲─────┘
//!             └────────── once the function is redefined ───────┘
//! ```
//!
//! The gate is a watchpoint: a no-op until it is dropped, and then a jump to the forwarder.

use picache::{Attachment, Code, Error, Site, Watchpoint};

use crate::functions::Route;

/// The length of a head, and of a foot. A block can be split at any multiple of this.
pub const END_BYTES: usize = 16;

pub enum Pointer {
    /// The start of a first definition that has a gate.
    Gated(Gated),
    /// The entry of the function's site, for one that needed a pointer before it had a definition.
    Entry(usize),
    /// The start of a definition with no gate, which therefore lasts as long as the module.
    Fixed(usize),
}

pub struct Gated {
    address: usize,
    /// `None` once it is closed.
    gate: Option<Watchpoint>,
    /// `None` until the gate is about to be closed, so that most functions need no site for it.
    forwarder: Option<Attachment>,
    head: Code,
    foot: Code,
}

impl Pointer {
    /// Takes the two ends of `code`, and leaves it the body. The definition is at the offset `start`,
    /// and its open `gate` leads to the offset `foot`.
    pub fn gated(code: &mut Code, start: usize, foot: usize, gate: Watchpoint) -> Pointer {
        const INSIDE: &str = "a multiple of 16 that is inside the block";
        let address = code.start().addr() + start;
        let foot = code.split_off(foot).expect(INSIDE);
        let body = code.split_off(start + END_BYTES).expect(INSIDE);
        let head = std::mem::replace(code, body);
        Pointer::Gated(Gated { address, gate: Some(gate), forwarder: None, head, foot })
    }

    pub fn address(&self) -> usize {
        match *self {
            Pointer::Gated(Gated { address, .. })
            | Pointer::Entry(address)
            | Pointer::Fixed(address) => address,
        }
    }

    pub fn route(&self) -> Route {
        match self {
            Pointer::Fixed(_) => Route::Pointer,
            Pointer::Gated(Gated { gate: Some(_), .. }) => Route::Either,
            Pointer::Gated(_) | Pointer::Entry(_) => Route::Site,
        }
    }

    /// Attaches any forwarder to the function's `site`. This is the part of closing a gate that can
    /// fail.
    pub fn prepare_to_forward(&mut self, site: &Site) -> Result<(), Error> {
        if let Pointer::Gated(Gated { forwarder: forwarder @ None, foot, .. }) = self {
            *forwarder = Some(site.attach(foot, 0)?);
            foot.publish()?;
        }
        Ok(())
    }

    /// Closes any gate, so that calls go through the site once there has been a barrier.
    pub fn forward(&mut self) {
        if let Pointer::Gated(gated) = self {
            gated.gate = None;
        }
    }

    /// Frees any head and foot at once.
    ///
    /// # Safety
    /// No thread is at the pointer, or will call it.
    pub unsafe fn free_now(self) {
        if let Pointer::Gated(Gated { head, foot, .. }) = self {
            // SAFETY: the only way into either is the pointer, and neither has an inline slot.
            unsafe {
                head.free_now();
                foot.free_now();
            }
        }
    }
}
