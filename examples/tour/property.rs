//! `point.x`, as in JavaScript: an object has a shape, and keeps its properties out of line.

use std::sync::{Arc, OnceLock};

use memoffset::offset_of;
use picache::{Action, Engine, Error, Handler, Key, Operand, Program, Site, Value};

const X: u64 = 0x78;
pub const POINT: u64 = 7;
/// Where a point's shape says that `x` is.
const OFFSET_OF_X: i32 = 8;

#[repr(C, align(8))]
pub struct Object {
    shape: u64,
    slots: u64,
}

/// Points whose `x` is their index.
pub struct Points {
    pub objects: Vec<Object>,
    _slots: Vec<[u64; 2]>,
}

impl Points {
    pub fn new(count: u64) -> Points {
        let _slots = Vec::from_iter((0..count).map(|x| [u64::MAX, x]));
        let point = |slots: &[u64; 2]| Object { shape: POINT, slots: slots.as_ptr() as u64 };
        Points { objects: _slots.iter().map(point).collect(), _slots }
    }
}

/// A site that gets `x`.
pub fn site(engine: &Engine) -> Result<Site, Error> {
    // A handler belongs to a family, so it is made after the resolver that uses it.
    let load = Arc::new(OnceLock::<Handler>::new());
    let for_resolver = Arc::clone(&load);
    let shape = Key::arg(0).load64(offset_of!(Object, shape) as i32);
    let gets =
        engine.family(shape, move |_| Action::handler(*for_resolver.wait()).offset(OFFSET_OF_X));
    let gets = gets.build()?;
    let slots = Value::field_base().load64(offset_of!(Object, slots) as i32);
    let handler = gets.handler(&Program::new().returns(slots.plus(Operand::Offset).load64(0)))?;
    load.get_or_init(|| handler);
    Ok(gets.site(X))
}
