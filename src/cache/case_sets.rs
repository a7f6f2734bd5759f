//! Shapes, interned by content.

use std::ops::Deref;
use std::sync::Arc;

use crate::cache::index::Holder;
use crate::runtime::reclaim::{Item, Retirement};
use crate::runtime::state::State;
use crate::stubs::plan::Otherwise;
use crate::types::case_set::Shape;
use crate::types::interner::{Digest, Interner};
use crate::types::slab::{Listed, NONE, Node, Slab};

/// A shape that lookups may be reading with no lock.
pub struct Published {
    pub id: u32,
    shape: Shape,
}

impl Deref for Published {
    type Target = Shape;

    #[inline]
    fn deref(&self) -> &Shape {
        &self.shape
    }
}

/// The shape of every unlinked site. It is in no index, since nothing can be removed from it.
pub static UNLINKED: Published = Published { id: NONE, shape: Shape::UNLINKED };

pub struct Interned {
    pub shape: Arc<Published>,
    digest: Digest,
    pub first_site: u32,
    /// Among the shapes in use with the same family and selector.
    node: Node,
    pub retirement: Retirement,
}

impl Listed for Interned {
    fn node(&self) -> Node {
        self.node
    }

    fn node_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}

/// A shape that no site has stays here until it is reclaimed, and may be taken up again. So the
/// shapes that sites pass through are made once, even if the VM never reclaims.
#[derive(Default)]
pub struct Shapes {
    pub all: Slab<Interned>,
    by_content: Interner,
}

impl Shapes {
    pub fn intern(&mut self, draft: &Shape) -> u32 {
        if draft.is_unlinked() {
            return NONE;
        }
        let digest = Digest::of(draft);
        let all = &mut self.all;
        if let Some(id) = self.by_content.find(digest, |id| all[id].shape.shape == *draft) {
            return id;
        }
        let shape = Arc::new(Published { id: all.next_index(), shape: draft.clone() });
        let retirement = Retirement::default();
        let id =
            all.insert(Interned { shape, digest, first_site: NONE, node: Node::ALONE, retirement });
        self.by_content.insert(digest, id);
        id
    }

    pub fn get(&self, id: u32) -> &Published {
        if id == NONE { &UNLINKED } else { &self.all[id].shape }
    }

    pub fn free(&mut self, id: u32) {
        self.by_content.remove(self.all.remove(id).digest, id);
    }
}

impl State {
    /// Moves `site` from the shape `old` to another, `new`.
    pub(crate) fn move_site(&mut self, site: u32, old: u32, new: u32) {
        if old != NONE {
            self.sites.records.unlist(&mut self.shapes.all[old].first_site, site);
        }
        if new != NONE {
            if self.shapes.all[new].first_site == NONE {
                self.set_in_use(new, true);
            }
            self.sites.records.push_front(&mut self.shapes.all[new].first_site, site);
        }
        self.sites.cell(site).publish(self.shapes.get(new));
        if old != NONE && self.shapes.all[old].first_site == NONE {
            self.set_in_use(old, false);
            let interned = &mut self.shapes.all[old];
            let bytes = interned.shape.heap_bytes();
            self.garbage.retire_once(&mut interned.retirement, Item::Shape(old), bytes);
        }
    }

    /// Only shapes in use are found by invalidations and collectors, and keep their table alive.
    fn set_in_use(&mut self, id: u32, in_use: bool) {
        let shape = &self.shapes.all[id].shape;
        let family = &mut self.families[usize::from(shape.family)];
        let tokens = shape.tokens.iter().map(|&(_, token)| token);
        family.index.set(in_use, Holder::Shape(id), shape.selector, shape.answers(), tokens);
        if let Otherwise::Megamorphic { .. } = shape.otherwise {
            family.tables.set_used(shape.selector, in_use, &mut self.garbage);
        }
        let selector = shape.selector;
        let first = family.first_shapes.entry(selector).or_insert(NONE);
        if in_use {
            self.shapes.all.push_front(first, id);
        } else {
            self.shapes.all.unlist(first, id);
        }
        if *first == NONE {
            family.first_shapes.remove(&selector);
        }
    }
}
