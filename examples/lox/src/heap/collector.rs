//! Cheney's copying collector. Objects and shapes both move, in the order that it finds them.

use std::mem::{replace, swap, take};
use std::ops::Range;

use super::shapes::{self, Shape, ShapeId, Shapes};
use super::value::{SIZE, Value, word};
use super::{Heap, size_for};

/// A collection leaves this much free, or twice what is live if that is more.
const LEAST_FREE: usize = 4 << 20;
const MOST_LIVE: usize = 1 << 30;

pub struct OutOfMemory;

/// Where everything went in a collection, for the caches, whose references are weak.
pub struct Moves {
    old_space: Range<u64>,
    old_shapes: Shapes,
    new_space: usize,
}

impl Moves {
    /// `None` if it died.
    pub fn shape(&self, id: ShapeId) -> Option<ShapeId> {
        match self.old_shapes.get(id) {
            None => Some(id),
            Some(Shape::Moved(new)) => Some(*new),
            Some(_) => None,
        }
    }

    /// `None` if it died.
    ///
    /// # Safety
    /// The value was live until this collection.
    pub unsafe fn value(&self, value: Value) -> Option<Value> {
        if !self.old_space.contains(&value.0) {
            return Some(value);
        }
        // SAFETY: the old space is intact until the collection ends.
        let (shape, place) = unsafe { (value.shape(), value.size()) };
        (shape == shapes::FORWARDED).then(|| Value((self.new_space + place) as u64))
    }
}

struct Collector {
    moves: Moves,
    top: usize,
    shapes: Shapes,
}

impl Heap {
    /// Makes room for `size` bytes. `update_caches` is called once all has moved.
    ///
    /// # Safety
    /// The roots are live, and no other value from before is used afterwards.
    pub unsafe fn collect<'a>(
        &mut self,
        size: usize,
        roots: impl Iterator<Item = &'a mut Value>,
        update_caches: impl FnOnce(&Moves),
    ) -> Result<(), OutOfMemory> {
        let old_space = self.space.as_ptr() as u64..self.top as u64;
        let used = (old_space.end - old_space.start) as usize;
        let most_live = used.min(MOST_LIVE);
        let capacity = used.max(most_live + free_after(most_live, size.min(MOST_LIVE))) / 8;
        if self.spare.capacity() < capacity {
            self.spare = Vec::new();
            self.spare.try_reserve_exact(capacity + capacity / 4).map_err(|_| OutOfMemory)?;
        }
        swap(&mut self.space, &mut self.spare);
        self.collections += 1;

        // A test wants every shape to move, even if they are found in the same order as last time.
        let shift = if self.collects_always { self.collections % 3 } else { 0 };
        let shapes = Shapes { first: self.fixed_shapes + shift, table: Vec::new() };
        let old_shapes = Shapes { first: self.shapes.first, table: take(&mut self.shapes.table) };
        let new_space = self.space.as_mut_ptr() as usize;
        let moves = Moves { old_space, old_shapes, new_space };
        let mut collector = Collector { moves, top: new_space, shapes };
        // SAFETY: the roots are live, and the new space has room for all of the old.
        unsafe {
            roots.for_each(|root| collector.forward(root));
            collector.scan();
        }
        update_caches(&collector.moves);
        (self.top, self.limit, self.shapes) = (collector.top, collector.top, collector.shapes);

        let live = self.top - new_space;
        if live.saturating_add(size) > MOST_LIVE {
            return Err(OutOfMemory);
        }
        if self.collects_always {
            // SAFETY: these bytes are the old space's. A stale pointer will now find nonsense.
            unsafe { self.spare.as_mut_ptr().write_bytes(0xf0, used / 8) };
        }
        self.limit += if self.collects_always { size } else { free_after(live, size) };
        Ok(())
    }
}

fn free_after(live: usize, wanted: usize) -> usize {
    (2 * live).clamp(LEAST_FREE, MOST_LIVE).max(wanted)
}

impl Collector {
    /// # Safety
    /// The value was live until this collection, and has not been forwarded yet.
    unsafe fn forward(&mut self, place: &mut Value) {
        let (old, new) = (*place, Value(self.top as u64));
        // SAFETY: the object is whole, and each is copied only once, so there is room.
        unsafe {
            *place = self.moves.value(old).unwrap_or_else(|| {
                let size = old.size();
                new.at::<u8>(0).copy_from_nonoverlapping(old.at(0), size);
                old.set_shape(shapes::FORWARDED);
                *old.at(SIZE) = (self.top - self.moves.new_space) as u32;
                self.top += size;
                new
            });
        }
    }

    fn forward_shape(&mut self, id: &mut ShapeId) {
        *id = self.moves.shape(*id).unwrap_or_else(|| {
            let new = self.shapes.first + self.shapes.table.len() as ShapeId;
            let old = self.moves.old_shapes.get_mut(*id).expect("a shape that has yet to move");
            self.shapes.add(replace(old, Shape::Moved(new)))
        });
    }

    /// Forwards what the copies refer to, until there is nothing new.
    ///
    /// # Safety
    /// What has been copied was live.
    unsafe fn scan(&mut self) {
        let (mut next_object, mut next_shape) = (self.moves.new_space, 0);
        // SAFETY: what a live object or shape refers to is live.
        unsafe {
            while next_object < self.top || next_shape < self.shapes.table.len() {
                if next_shape < self.shapes.table.len() {
                    self.scan_shape(next_shape);
                    next_shape += 1;
                    continue;
                }
                let object = Value(next_object as u64);
                next_object += object.size();
                self.forward_shape(&mut *object.at(0));
                let words = match self.shapes.layout(object.shape()) {
                    // Slots that are not yet in use hold rubbish.
                    Some(layout) => 1 + layout.fields.min(layout.inline_slots),
                    None if object.shape() == shapes::STRING => 0,
                    None => (object.size() - size_for(0)) / 8,
                };
                (0..words).for_each(|index| self.forward(&mut *object.at(word(index))));
            }
        }
    }

    /// # Safety
    /// As for `scan`.
    unsafe fn scan_shape(&mut self, index: usize) {
        // It is taken out meanwhile, since the table grows.
        let mut shape = replace(&mut self.shapes.table[index], Shape::Moved(0));
        match &mut shape {
            // SAFETY: a live class's methods are live.
            Shape::Class(it) => it.methods.values_mut().for_each(|it| unsafe { self.forward(it) }),
            Shape::Instance(layout) => {
                self.forward_shape(&mut layout.class);
                let parent = layout.last.as_mut().map(|(_, parent)| parent);
                let related = parent.into_iter().chain(layout.transitions.values_mut());
                related.for_each(|id| self.forward_shape(id));
            }
            Shape::Moved(_) => unreachable!("each shape is scanned once"),
        }
        self.shapes.table[index] = shape;
    }
}
