//! A family of property sites, its handlers, and the versions that its resolver reads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use picache::{
    Action, ActionKind, Answer, Error, Family, Handler, Key, Miss, Operand, Program, Value,
};

use super::access::{self, Object, Operation, Stamp};
use crate::vm::Vm;
use crate::world::World;

const SHAPES: usize = 4;
/// For each operation. A family with one word has the first [`SHAPES`] only.
const PAIRS: usize = SHAPES * SHAPES;
pub const FIRST_SHAPE: u64 = 0x7000_0000_1000;
/// After the operations, which are selectors too.
pub const FIRST_NAME: u64 = 2;
/// An access that stores this is from a stranger. Its answer is not cached, so it fails a slot's
/// guard and leaves the slot armed.
pub const UNCACHED: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    Shape,
    /// The second argument is an object too.
    TwoShapes,
    /// The second argument is a name.
    ShapeAndName,
}

/// What has an answer: an operation, and the words of a guard.
#[derive(Debug)]
pub struct Property {
    pub number: usize,
    pub operation: Operation,
    /// These two change only while the world is stopped.
    pub shape: AtomicU64,
    pub second: AtomicU64,
    pub version: AtomicU64,
    /// Each older version has been invalidated, and the invalidation has returned.
    pub oldest: AtomicU64,
    /// Whoever redefines it holds this until the change is complete.
    pub changing: Mutex<()>,
}

impl Property {
    pub fn keys(&self) -> (u64, u64) {
        (self.shape.load(Ordering::Relaxed), self.second.load(Ordering::Relaxed))
    }
}

struct Handlers {
    get: Handler,
    set: Handler,
    jump: Handler,
}

pub struct Definitions {
    pub guard: Guard,
    /// Gets, and then sets.
    pub properties: Vec<Property>,
    handlers: OnceLock<Handlers>,
}

impl Definitions {
    fn new(guard: Guard) -> Definitions {
        let property = |index: usize| Property {
            number: 1 + guard as usize * 2 * PAIRS + index,
            operation: if index < PAIRS { Operation::Get } else { Operation::Set },
            shape: AtomicU64::new(FIRST_SHAPE + (index % SHAPES) as u64),
            second: AtomicU64::new(match (guard, (index % PAIRS / SHAPES) as u64) {
                (Guard::Shape, _) => 0,
                (Guard::TwoShapes, second) => FIRST_SHAPE + second,
                (Guard::ShapeAndName, second) => FIRST_NAME + second,
            }),
            version: AtomicU64::new(0),
            oldest: AtomicU64::new(0),
            changing: Mutex::new(()),
        };
        let properties = (0..2 * PAIRS).map(property).collect();
        Definitions { guard, properties, handlers: OnceLock::new() }
    }

    pub fn of(&self, operation: Operation) -> &[Property] {
        let count = if self.guard == Guard::Shape { SHAPES } else { PAIRS };
        &self.properties[operation as usize * PAIRS..][..count]
    }

    /// Versions differ in kind, so a slot's next body has another length, or it can have none.
    pub fn action(&self, property: &Property, version: u64) -> Action {
        let Handlers { get, set, jump } = self.handlers.get().expect("the family is complete");
        let stamp = Stamp::new(property.number, version);
        match (version % 5, property.operation) {
            (4, _) => jump.action(stamp.0, access::accessor as *const () as u64, 0),
            (1, Operation::Get) => Action::constant(stamp.gotten()),
            (_, Operation::Get) => get.action(stamp.0, 0, stamp.offset()),
            (_, Operation::Set) => set.action(stamp.0, 0, stamp.offset()),
        }
    }

    fn resolve(&self, world: &World, miss: &mut Miss<'_>) -> Answer {
        let asked = (miss.selector(), (miss.key(), miss.second_key()));
        let mut all = self.properties.iter();
        let property = all.find(|property| (property.operation as u64, property.keys()) == asked);
        let property = property.expect("the resolver is asked about a property");
        if world.poll_in_resolver() && fastrand::bool() {
            self.refresh(property, miss);
        }
        let action = self.action(property, property.version.load(Ordering::Acquire));
        if miss.arg(2) == Some(UNCACHED) {
            return action.once();
        }
        // Now and then, dawdle so that an invalidation can overtake the answer.
        if fastrand::u8(..32) == 0 {
            std::thread::yield_now();
        }
        action.depends_on(property.number as u64)
    }

    /// After a collection. Without it, the answer must not be cached under the old words.
    fn refresh(&self, property: &Property, miss: &mut Miss<'_>) {
        let (shape, second) = property.keys();
        let Some(object) = miss.arg(0) else { return miss.refresh_with(shape, second) };
        if let Some(name) = miss.arg_mut(1).filter(|_| self.guard == Guard::ShapeAndName) {
            *name = second;
        }
        // SAFETY: the object was made for this call, and any other is the property's second word.
        unsafe {
            (*(object as *mut Object)).shape = shape;
            miss.refresh();
        }
    }
}

/// What a compiler learns from a case.
pub fn stamp_of(action: Action) -> Stamp {
    match action.kind() {
        ActionKind::Handler(_, operands) => Stamp(operands.first),
        ActionKind::Constant(gotten) => Stamp::in_result(gotten),
        other => unreachable!("no resolver answered {other:?}"),
    }
}

#[derive(Clone)]
pub struct PropertyFamily {
    pub family: Family,
    pub definitions: Arc<Definitions>,
}

impl PropertyFamily {
    pub fn new(vm: &Vm, guard: Guard) -> Result<PropertyFamily, Error> {
        let definitions = Arc::new(Definitions::new(guard));
        let resolver = Arc::clone(&definitions);
        let world = Arc::clone(&vm.world);
        // With a limit, every site would soon be megamorphic and no slot armed.
        let builder = vm
            .engine()
            .family(Key::arg(0).load64(0), move |miss| resolver.resolve(&world, miss))
            .relink_limit(0);
        let family = match guard {
            Guard::Shape => builder,
            Guard::TwoShapes => builder.second_key(Key::arg(1).load64(0)),
            Guard::ShapeAndName => builder.second_selector(Key::arg(1)),
        }
        .build()?;

        let field = Value::field_base().plus(Operand::Offset);
        let stamp = Operand::First;
        let handlers = Handlers {
            get: family.handler(&Program::new().returns(field.load64(0).plus(stamp)))?,
            set: family.handler(&Program::new().store64(&field, 0, Value::arg(2).plus(stamp)))?,
            jump: family.handler(&Program::new().set_arg(1, stamp).jumps_to(Operand::Second))?,
        };
        definitions.handlers.get_or_init(|| handlers);
        Ok(PropertyFamily { family, definitions })
    }
}
