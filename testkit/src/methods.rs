//! A method for each class and vtable slot, which threads may replace while others call.

use std::sync::atomic::{AtomicU64, Ordering};

use picache::{Answer, Convention, Engine, FamilyBuilder, Key, Miss};

use crate::classes::Classes;

/// A method is the address of a record whose first word is the address of its code. The code takes
/// the receiver and the record. The rest of the record is the user's, who must keep it alive.
pub struct MethodTable {
    pub classes: Classes,
    /// The records, by class and then by slot. The resolver reads these, since a vtable may have gaps.
    records: Vec<AtomicU64>,
}

impl MethodTable {
    /// A table with no methods yet.
    pub fn new(classes: Classes) -> MethodTable {
        let len = classes.count() * classes.layout().vtable_slots;
        MethodTable { classes, records: (0..len).map(|_| AtomicU64::new(0)).collect() }
    }

    /// A family whose receiver is argument 0, and starts with the key of its class.
    pub fn family(
        &self,
        engine: &Engine,
        resolver: impl Fn(&mut Miss<'_>) -> Answer + Send + Sync + 'static,
    ) -> FamilyBuilder {
        engine
            .family(Key::arg(0).load64(0), resolver)
            .convention(Convention::c().data_in_arg(1))
            .tables(self.classes.tables().method_records(0).pass_record())
    }

    /// The address of the method's record.
    pub fn get(&self, class: usize, slot: usize) -> u64 {
        self.entry(class, slot).load(Ordering::Acquire)
    }

    /// Replaces a method, in the vtable too. It invalidates nothing.
    pub fn define(&self, class: usize, slot: usize, record: u64) {
        self.entry(class, slot).store(record, Ordering::Release);
        self.classes.set_slot(class, slot, record);
    }

    /// Replaces a method and empties its vtable slot, so that only the resolver can find it.
    pub fn define_hidden(&self, class: usize, slot: usize, record: u64) {
        self.entry(class, slot).store(record, Ordering::Release);
        self.classes.set_slot(class, slot, 0);
    }

    fn entry(&self, class: usize, slot: usize) -> &AtomicU64 {
        &self.records[class * self.classes.layout().vtable_slots + slot]
    }
}
