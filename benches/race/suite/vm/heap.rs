//! Classes, and a few objects of each.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use fastrand::Rng;
use memoffset::offset_of;
use picache_testkit::classes::{ClassLayout, Classes, KeyFormat};

/// As many fields as an 8-bit offset reaches.
pub const FIELDS: usize = 14;

/// The lowest class word. It is large, so that no guard gets by with a short constant.
const FIRST_CLASS_WORD: u64 = 1 << 28;
/// A collection flips this bit of every class word.
pub const OTHER_SPACE: u32 = 1 << 29;

/// The parts that are atomic are written through shared references, mostly by machine code.
#[repr(C, align(64))]
pub struct Object {
    /// A compressed class, as in HotSpot. It is never zero, which marks an empty bucket.
    class_word: AtomicU32,
    /// The place where a realistic method stores its result.
    last_result: AtomicU32,
    /// A full pointer, as in C++. Only the inline vtable call reads it, to be spared the decoding.
    vtable: u64,
    fields: [AtomicU64; FIELDS],
}

pub const LAST_RESULT: u32 = offset_of!(Object, last_result) as u32;
pub const VTABLE: u32 = offset_of!(Object, vtable) as u32;

pub const fn field_offset(field: usize) -> u32 {
    (offset_of!(Object, fields) + field * size_of::<u64>()) as u32
}

impl Object {
    pub fn address(&self) -> u64 {
        std::ptr::from_ref(self).expose_provenance() as u64
    }

    pub fn class_word(&self) -> u32 {
        self.class_word.load(Relaxed)
    }

    pub fn field(&self, field: usize) -> u64 {
        self.fields[field].load(Relaxed)
    }

    pub fn set_field(&self, field: usize, value: u64) {
        self.fields[field].store(value, Relaxed);
    }
}

pub struct Heap {
    pub classes: Classes,
    objects: Vec<Object>,
}

impl Heap {
    /// `count` classes with empty vtables, and `instances` objects of each. Every field is a random
    /// number that is positive as an `i32`.
    pub fn new(count: usize, instances: usize, vtable_slots: usize, rng: &mut Rng) -> Heap {
        let layout = ClassLayout { vtable_slots, interfaces: 0, itable_first: false };
        // The gaps are uneven, because evenly spaced keys flatter a hash function.
        let mut places = Vec::new();
        let mut end = 0;
        for _ in 0..count {
            let start = end + rng.usize(1..32);
            places.push(start);
            end = start + layout.words();
        }
        let format = KeyFormat::Compressed { first: FIRST_CLASS_WORD, shift: 0 };
        let classes = Classes::new(layout, format, count, places);

        let mut objects = Vec::new();
        for class in (0..count).cycle().take(count * instances) {
            objects.push(Object {
                class_word: AtomicU32::new(classes.key(class) as u32),
                last_result: AtomicU32::new(0),
                vtable: classes.slot_address(class, 0),
                fields: std::array::from_fn(|_| AtomicU64::new(rng.u64(..1 << 31))),
            });
        }
        Heap { classes, objects }
    }

    /// An object of `class`. Any number will do for `instance`, since the instances come round again.
    pub fn object(&self, class: usize, instance: usize) -> &Object {
        &self.objects[(instance * self.classes.count() + class) % self.objects.len()]
    }

    pub fn class_word(&self, class: usize) -> u32 {
        self.objects[class].class_word()
    }

    /// Every field of every object.
    pub fn fields(&self) -> impl Iterator<Item = &AtomicU64> {
        self.objects.iter().flat_map(|object| &object.fields)
    }

    /// Gives each object the class word that it has after a collection.
    pub fn move_classes(&self) {
        self.move_first_classes(self.classes.count());
    }

    /// As [`move_classes`](Self::move_classes), for a collection that moves only the first `count`.
    pub fn move_first_classes(&self, count: usize) {
        for instances in self.objects.chunks(self.classes.count()) {
            for object in &instances[..count] {
                object.class_word.fetch_xor(OTHER_SPACE, Relaxed);
            }
        }
    }
}
