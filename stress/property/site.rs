//! A site that gets or sets, and the code that has been made for it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use picache::{Error, Site, SiteOptions};
use picache_testkit::asm::{Form, LONGEST_SLOT, OwnRegisters};
use picache_testkit::block::{MEMORIES, Memory};
use picache_testkit::gates::{Gated, Inlined};

use super::access::Operation;
use super::code;
use super::family::{Definitions, Property, PropertyFamily};
use crate::forms::LastBody;

pub struct Slot {
    pub function: Inlined,
    pub form: Form,
    pub last_body: LastBody,
}

pub struct Compiled {
    pub function: Gated,
    /// Among those of the site's operation.
    pub property: usize,
}

pub struct PropertySite {
    pub site: Site,
    pub definitions: Arc<Definitions>,
    operation: Operation,
    /// Its usual properties are `spread` from this one on. It moves, so a slot's guard changes too.
    pub first: AtomicUsize,
    spread: usize,
    /// The first two are plain and have room for one case, in the engine's memory and in the VM's. The
    /// others have room for a probe.
    pub slots: Vec<Slot>,
    /// A caller holds the code while it may be running it.
    pub compiled: Mutex<Option<Arc<Compiled>>>,
}

impl PropertySite {
    pub fn new(of: &PropertyFamily, index: usize, random: &mut Rng) -> Result<PropertySite, Error> {
        let operation = [Operation::Get, Operation::Set][index % 2];
        // The sites are megamorphic, polymorphic and monomorphic.
        let (spread, limit) = match index {
            0 | 1 => (16, 2),
            2..=4 => (3, 4),
            _ => (1, 4),
        };
        let site = of.family.site_with(operation as u64, SiteOptions::new().limit(limit))?;
        let definitions = Arc::clone(&of.definitions);
        let properties = definitions.of(operation);
        let first = random.usize(..properties.len());
        let last = &properties[properties.len() - 1];
        let (shape, second) = last.keys();
        let len = of.family.slot_len(shape, second, definitions.action(last, 0));
        let len = len.expect("a get or a set fits a slot");
        let slot = |form: Form, len, memory| {
            let function = code::slotted(&site, form.clone(), len, memory)?;
            Ok::<_, Error>(Slot { function, form, last_body: LastBody::default() })
        };
        let mut slots = vec![
            slot(Form::Plain, len + 4 * random.usize(..8), Memory::Ours)?,
            slot(Form::Plain, len, Memory::Foreign)?,
        ];
        let own = OwnRegisters::choose(|end| random.usize(..end));
        let shared = OwnRegisters::choose(|end| random.usize(..end)).sharing_receiver_with(2);
        for form in [Form::Plain, Form::Calling, Form::Own(own), Form::Own(shared)] {
            slots.push(slot(form, LONGEST_SLOT / 2, MEMORIES[random.usize(..MEMORIES.len())])?);
        }
        let first = AtomicUsize::new(first);
        let compiled = Mutex::default();
        Ok(PropertySite { site, definitions, operation, first, spread, slots, compiled })
    }

    pub fn properties(&self) -> &[Property] {
        self.definitions.of(self.operation)
    }

    pub fn usual_property(&self, random: &mut Rng) -> &Property {
        let index = self.first.load(Ordering::Relaxed) + random.usize(..self.spread);
        &self.properties()[index % self.properties().len()]
    }
}
