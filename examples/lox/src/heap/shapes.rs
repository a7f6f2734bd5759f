//! Hidden classes. A shape says all that a site needs to know of an object: an instance's class and
//! fields, a class's methods, or a closure's function. So an answer for a shape is never wrong later.

use rustc_hash::FxHashMap;

use super::value::{Value, word};
use crate::syntax::Name;

/// A shape's place in the table of shapes: a compressed pointer, which the collector changes.
pub type ShapeId = u32;

// These shapes need no description and never move. Nor do those of closures, one for each function.
pub const IMMEDIATE: ShapeId = 0;
/// The object has moved, and in place of its size is its new place.
pub const FORWARDED: ShapeId = 1;
pub const STRING: ShapeId = 2;
pub const CELL: ShapeId = 3;
pub const OVERFLOW: ShapeId = 4;
pub const BOUND_METHOD: ShapeId = 5;
pub const CLOCK: ShapeId = 6;
pub const FIRST_FUNCTION: ShapeId = 7;

/// A field's offset in its instance, or in that instance's overflow object.
#[derive(Clone, Copy, PartialEq)]
pub enum Slot {
    Inline(i32),
    Overflow(i32),
}

impl Slot {
    /// If an instance has no room yet for a new field here, how many slots its overflow object needs.
    pub fn outgrows(self) -> Option<usize> {
        let Slot::Overflow(offset) = self else { return None };
        match ((offset - word(0)) / 8) as usize {
            0 => Some(4),
            index => (index >= 4 && index.is_power_of_two()).then_some(2 * index),
        }
    }
}

pub enum Shape {
    Class(Class),
    Instance(Layout),
    /// Left behind by the collector.
    Moved(ShapeId),
}

pub struct Class {
    pub name: Name,
    /// Closures, with those that it inherits.
    pub methods: FxHashMap<Name, Value>,
    pub inline_slots: usize,
}

pub struct Layout {
    pub class: ShapeId,
    /// The last field, and the shape that it was added to.
    pub last: Option<(Name, ShapeId)>,
    pub fields: usize,
    pub inline_slots: usize,
    /// The shape that each further field has led to.
    pub transitions: FxHashMap<Name, ShapeId>,
}

impl Layout {
    fn slot(&self, index: usize) -> Slot {
        match index.checked_sub(self.inline_slots) {
            None => Slot::Inline(word(1 + index)),
            Some(index) => Slot::Overflow(word(index)),
        }
    }
}

/// The shapes that move.
pub struct Shapes {
    pub(super) first: ShapeId,
    pub(super) table: Vec<Shape>,
}

impl Shapes {
    pub(super) fn add(&mut self, shape: Shape) -> ShapeId {
        self.table.push(shape);
        self.first + self.table.len() as ShapeId - 1
    }

    pub fn get(&self, id: ShapeId) -> Option<&Shape> {
        self.table.get(id.checked_sub(self.first)? as usize)
    }

    pub(super) fn get_mut(&mut self, id: ShapeId) -> Option<&mut Shape> {
        self.table.get_mut(id.checked_sub(self.first)? as usize)
    }

    pub fn class(&self, id: ShapeId) -> Option<&Class> {
        if let Some(Shape::Class(class)) = self.get(id) { Some(class) } else { None }
    }

    pub fn layout(&self, id: ShapeId) -> Option<&Layout> {
        if let Some(Shape::Instance(layout)) = self.get(id) { Some(layout) } else { None }
    }

    /// The shapes of the class, and of its new instances.
    pub fn add_class(&mut self, class: Class) -> (ShapeId, ShapeId) {
        let inline_slots = class.inline_slots;
        let class = self.add(Shape::Class(class));
        let transitions = FxHashMap::default();
        let empty = Layout { class, last: None, fields: 0, inline_slots, transitions };
        (class, self.add(Shape::Instance(empty)))
    }

    pub fn field(&self, mut instance: ShapeId, name: Name) -> Option<Slot> {
        loop {
            let layout = self.layout(instance)?;
            match layout.last? {
                (last, _) if last == name => return Some(layout.slot(layout.fields - 1)),
                (_, parent) => instance = parent,
            }
        }
    }

    /// A method of a class, or of an instance's class.
    pub fn method(&self, id: ShapeId, name: Name) -> Option<Value> {
        let class = self.layout(id).map_or(id, |layout| layout.class);
        self.class(class)?.methods.get(&name).copied()
    }

    /// Where an assignment to a field goes, and the shape after it. `None` unless `id` is an instance's.
    pub fn assign(&mut self, id: ShapeId, name: Name) -> Option<(Slot, ShapeId)> {
        if let Some(slot) = self.field(id, name) {
            return Some((slot, id));
        }
        let unused = self.first + self.table.len() as ShapeId;
        let Shape::Instance(layout) = self.get_mut(id)? else { return None };
        let (slot, next) =
            (layout.slot(layout.fields), *layout.transitions.entry(name).or_insert(unused));
        if next == unused {
            let (last, fields) = (Some((name, id)), layout.fields + 1);
            let longer = Layout { last, fields, transitions: FxHashMap::default(), ..*layout };
            self.add(Shape::Instance(longer));
        }
        Some((slot, next))
    }
}
