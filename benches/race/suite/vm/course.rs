//! The operands that every side is given, and the results that it must get from them.

use fastrand::Rng;

use super::operation::Member;
use super::world::World;
use crate::suite::workload::Workload;

pub struct Course<'a> {
    pub world: &'a World,
    pub workload: &'a Workload,
    /// The operands of one pass, in the order in which the sites load them.
    pub operands: Vec<u64>,
    /// The sum of the results of one pass.
    pub sum: u64,
    /// The fields and elements after a pass that began with all of them cleared, if the sites
    /// store.
    stored: Option<Vec<u64>>,
}

impl<'a> Course<'a> {
    /// Works out the results by carrying out one pass in Rust.
    pub fn new(world: &'a World, workload: &'a Workload) -> Course<'a> {
        let operation = world.design.operation;
        let stores = operation.stores();
        if stores {
            world.clear_stored_words();
        }
        let mut rng = Rng::with_seed(3);
        let mut loaded = Vec::new();
        let mut sum = 0_u64;
        for (call, (site, class)) in workload.calls().enumerate() {
            let receiver = world.receiver(class, if stores { call } else { 0 });
            let operands = world.operands(class, receiver, &mut rng);
            if !site.keeps_receiver {
                loaded.push(operands[0]);
            }
            if operation.has_two_operands() {
                loaded.push(operands[1]);
            }
            match operation.member(site.selector, class) {
                // The value that a site stores is the number of calls so far.
                Member::Field(field) if stores => receiver.set_field(field, call as u64 + 1),
                Member::Field(field) => sum = sum.wrapping_add(receiver.field(field)),
                Member::Method(body) => {
                    sum = sum.wrapping_add(body.result(world, receiver, operands))
                }
                // Here the sum itself counts the calls.
                Member::Element if stores => {
                    sum += 1;
                    world.arrays.unboxed(operands[0]).set(operands[1], sum);
                }
                Member::Element => {
                    sum = sum.wrapping_add(world.arrays.unboxed(operands[0]).get(operands[1]))
                }
            }
        }
        let stored = if stores { Some(world.stored_words()) } else { None };
        Course { world, workload, operands: loaded, sum, stored }
    }

    /// Runs `passes`, which makes one or more whole passes, and checks what they stored.
    pub fn checking_stores<T>(&self, passes: impl FnOnce() -> T) -> T {
        let Some(stored) = &self.stored else { return passes() };
        self.world.clear_stored_words();
        let result = passes();
        assert!(self.world.stored_words() == *stored, "a wrong store");
        result
    }
}
