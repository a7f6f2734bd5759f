//! A family of property sites, its handlers, and the versions that its resolver reads.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use picache::{
    Action, ActionKind, Answer, Engine, Error, Family, Handler, Key, Miss, Operand, Program, Value,
};

use super::access::{self, Operation, Stamp};

const SHAPES: usize = 4;
/// For each operation. A family with one word has the first [`SHAPES`] only.
const PAIRS: usize = SHAPES * SHAPES;
const FIRST_SHAPE: u64 = 0x7000_0000_1000;
/// After the operations, which are selectors too.
const FIRST_NAME: u64 = 2;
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
    pub shape: u64,
    pub second: u64,
    pub version: AtomicU64,
    /// Each older version has been invalidated, and the invalidation has returned.
    pub oldest: AtomicU64,
    /// Whoever redefines it holds this until the change is complete.
    pub changing: Mutex<()>,
}

struct Handlers {
    get: Handler,
    set: Handler,
    jump: Handler,
}

pub struct Definitions {
    pub guard: Guard,
    /// Gets, and then sets.
    properties: Vec<Property>,
    handlers: OnceLock<Handlers>,
}

impl Definitions {
    fn new(guard: Guard) -> Definitions {
        let property = |index: usize| Property {
            number: 1 + guard as usize * 2 * PAIRS + index,
            operation: if index < PAIRS { Operation::Get } else { Operation::Set },
            shape: FIRST_SHAPE + (index % SHAPES) as u64,
            second: match (guard, (index % PAIRS / SHAPES) as u64) {
                (Guard::Shape, _) => 0,
                (Guard::TwoShapes, second) => FIRST_SHAPE + second,
                (Guard::ShapeAndName, second) => FIRST_NAME + second,
            },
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

    fn resolve(&self, miss: &Miss<'_>) -> Answer {
        let asked = (miss.selector(), miss.key(), miss.second_key());
        let mut all = self.properties.iter();
        let property = all.find(|it| (it.operation as u64, it.shape, it.second) == asked);
        let property = property.expect("the resolver is asked about a property");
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
    pub fn new(engine: &Engine, guard: Guard) -> Result<PropertyFamily, Error> {
        let definitions = Arc::new(Definitions::new(guard));
        let resolver = Arc::clone(&definitions);
        // With a limit, every site would soon be megamorphic and no slot armed.
        let builder = engine
            .family(Key::arg(0).load64(0), move |miss| resolver.resolve(miss))
            .relink_limit(0);
        let family = match guard {
            Guard::Shape => builder,
            Guard::TwoShapes => builder.second_key(Key::arg(1).load64(0)),
            Guard::ShapeAndName => builder.second_selector(Key::arg(1)),
        }
        .build()?;

        let (field, stamp) = (Value::field_base().plus(Operand::Offset), Operand::First);
        let handlers = Handlers {
            get: family.handler(&Program::new().returns(field.load64(0).plus(stamp)))?,
            set: family.handler(&Program::new().store64(&field, 0, Value::arg(2).plus(stamp)))?,
            jump: family.handler(&Program::new().set_arg(1, stamp).jumps_to(Operand::Second))?,
        };
        definitions.handlers.get_or_init(|| handlers);
        Ok(PropertyFamily { family, definitions })
    }
}
