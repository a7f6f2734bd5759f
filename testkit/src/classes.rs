//! Classes as a stub reads them: a vtable and an itable each, at places in one array of words.
//!
//! A class is known by its number, which never changes. Its key names the place where it is now.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use picache::Tables;

const WORD_BYTES: usize = size_of::<u64>();
/// An itable row is the word that names an interface, and the address of its methods.
const ROW_WORDS: usize = 2;

/// The shape of every class.
#[derive(Clone, Copy, Debug)]
pub struct ClassLayout {
    pub vtable_slots: usize,
    /// The number of itable rows, not counting the row of zeros that ends them.
    pub interfaces: usize,
    /// Whether the itable comes before the vtable.
    pub itable_first: bool,
}

impl ClassLayout {
    /// The size of a class, in words.
    pub fn words(self) -> usize {
        self.vtable_slots + self.itable_words()
    }

    /// The first word of each of `count` places, with `gap` unused words after each place.
    pub fn even_places(self, count: usize, gap: usize) -> Vec<usize> {
        (0..count).map(|place| place * (self.words() + gap)).collect()
    }

    fn itable_words(self) -> usize {
        ROW_WORDS * (self.interfaces + 1)
    }

    fn vtable_start(self) -> usize {
        if self.itable_first { self.itable_words() } else { 0 }
    }

    fn row_start(self, row: usize) -> usize {
        let itable_start = if self.itable_first { 0 } else { self.vtable_slots };
        itable_start + ROW_WORDS * row
    }
}

/// How a key names a place.
#[derive(Clone, Copy, Debug)]
pub enum KeyFormat {
    /// The key is the address of the place.
    Address,
    /// The key is `first`, plus the place's offset in bytes shifted right by `shift`.
    Compressed { first: u64, shift: u32 },
}

pub struct Classes {
    layout: ClassLayout,
    format: KeyFormat,
    words: Vec<AtomicU64>,
    /// The first word of each place, in rising order.
    starts: Vec<usize>,
    /// The place of each class.
    places: Vec<AtomicUsize>,
    /// The class that came to each place last.
    occupants: Vec<AtomicUsize>,
}

impl Classes {
    /// Makes `count` classes with empty tables, in the first `count` places. `starts` has the first
    /// word of each place, in rising order.
    pub fn new(
        layout: ClassLayout,
        format: KeyFormat,
        count: usize,
        starts: Vec<usize>,
    ) -> Classes {
        assert!(count <= starts.len(), "every class needs a place");
        let len = starts.last().map_or(0, |last| last + layout.words());
        Classes {
            layout,
            format,
            words: (0..len).map(|_| AtomicU64::new(0)).collect(),
            places: (0..count).map(AtomicUsize::new).collect(),
            occupants: (0..starts.len()).map(AtomicUsize::new).collect(),
            starts,
        }
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    pub fn layout(&self) -> ClassLayout {
        self.layout
    }

    /// The description that lets a family's stubs find these vtables and itables from a key.
    pub fn tables(&self) -> Tables {
        let tables = Tables::new()
            .vtable_inline((self.layout.vtable_start() * WORD_BYTES) as i32)
            .itable_inline((self.layout.row_start(0) * WORD_BYTES) as i32);
        match self.format {
            KeyFormat::Address => tables,
            KeyFormat::Compressed { first, shift } => {
                tables.compressed_classes(self.base().wrapping_sub(first << shift), shift)
            }
        }
    }

    /// The address of the array of words.
    pub fn base(&self) -> u64 {
        self.words.as_ptr() as u64
    }

    pub fn key(&self, class: usize) -> u64 {
        self.key_of_place(self.place(class))
    }

    /// The class that has `key`, or that had it last.
    pub fn class_at(&self, key: u64) -> usize {
        self.occupants[self.place_at(key)].load(Ordering::Relaxed)
    }

    pub fn place(&self, class: usize) -> usize {
        self.places[class].load(Ordering::Relaxed)
    }

    pub fn key_of_place(&self, place: usize) -> u64 {
        let offset = (self.starts[place] * WORD_BYTES) as u64;
        match self.format {
            KeyFormat::Address => self.base() + offset,
            KeyFormat::Compressed { first, shift } => first + (offset >> shift),
        }
    }

    /// The place that `key` names. It panics if there is none.
    pub fn place_at(&self, key: u64) -> usize {
        let offset = match self.format {
            KeyFormat::Address => key.wrapping_sub(self.base()),
            KeyFormat::Compressed { first, shift } => key.wrapping_sub(first) << shift,
        };
        let found = self.starts.binary_search_by_key(&offset, |start| (start * WORD_BYTES) as u64);
        found.unwrap_or_else(|_| panic!("{key:#x} is not the key of a class"))
    }

    /// The address of a slot in the vtable of `class`.
    pub fn slot_address(&self, class: usize, slot: usize) -> u64 {
        let start = self.words_of(class).as_ptr() as u64;
        start + ((self.layout.vtable_start() + slot) * WORD_BYTES) as u64
    }

    /// Writes a slot of the vtable. Zero empties it, which sends a call on to the hashed table.
    pub fn set_slot(&self, class: usize, slot: usize, word: u64) {
        assert!(slot < self.layout.vtable_slots);
        self.words_of(class)[self.layout.vtable_start() + slot].store(word, Ordering::Release);
    }

    /// Writes a row of the itable. `methods` is a [slot's address](Self::slot_address) in the same
    /// class, or zero for an interface that no site may call.
    pub fn set_interface(&self, class: usize, row: usize, interface: u64, methods: u64) {
        assert!(row < self.layout.interfaces);
        let row = &self.words_of(class)[self.layout.row_start(row)..];
        row[0].store(interface, Ordering::Relaxed);
        row[1].store(methods, Ordering::Relaxed);
    }

    /// Moves each class to its place in `destinations`, as a collector would. No call may be running,
    /// unless it waits in a resolver. A place that is left empty keeps its old words.
    pub fn move_to(&self, destinations: &[usize]) {
        assert_eq!(destinations.len(), self.count());
        // A class may take another's place, so all are read before any is written.
        let mut copies = Vec::new();
        for (class, &place) in destinations.iter().enumerate() {
            copies.push(self.copy_for(class, place));
        }
        for (class, &place) in destinations.iter().enumerate() {
            self.places[class].store(place, Ordering::Relaxed);
            self.occupants[place].store(class, Ordering::Relaxed);
            for (word, &value) in self.words_of(class).iter().zip(&copies[class]) {
                word.store(value, Ordering::Relaxed);
            }
        }
    }

    /// The words that `class` would have at `place`. Its itable points into its own vtable, so those
    /// addresses change.
    fn copy_for(&self, class: usize, place: usize) -> Vec<u64> {
        let words = self.words_of(class);
        let new_address = self.words[self.starts[place]].as_ptr() as u64;
        let distance = new_address.wrapping_sub(words.as_ptr() as u64);
        let mut copy: Vec<_> = words.iter().map(|word| word.load(Ordering::Relaxed)).collect();
        for row in 0..self.layout.interfaces {
            let methods = &mut copy[self.layout.row_start(row) + 1];
            if *methods != 0 {
                *methods = methods.wrapping_add(distance);
            }
        }
        copy
    }

    fn words_of(&self, class: usize) -> &[AtomicU64] {
        &self.words[self.starts[self.place(class)]..][..self.layout.words()]
    }
}
