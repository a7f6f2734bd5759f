//! The family that our sites belong to, and its resolver.

use std::sync::{Arc, OnceLock};

use picache::{
    Action, Answer, Convention, Family, FamilyBuilder, Handler, Key, Operand, Program, Value,
};
use rustc_hash::FxHashMap;

use crate::suite::isa;
use crate::suite::vm::boxes::{self, OBJECT_TAG};
use crate::suite::vm::closures::{CLOSURE_CLASS_WORD, CODE};
use crate::suite::vm::heap::{FIELDS, OTHER_SPACE, field_offset};
use crate::suite::vm::operation::Operation;
use crate::suite::vm::world::{Target, World};

/// What the resolver knows of a selector and a key.
struct Case {
    target: Target,
    is_for_every_receiver: bool,
}

/// A new family for the world's operation.
pub fn family(world: &World) -> Family {
    match world.design.operation {
        Operation::GetElement | Operation::SetElement => super::elements::family(world),
        Operation::Closure => closure_family(world),
        _ => family_with(world, |builder| builder),
    }
}

/// The registers that every side has.
pub(super) fn convention(world: &World) -> Convention {
    isa::convention()
        .tag_in(isa::TAG_REGISTER, OBJECT_TAG)
        .base_in(isa::BASE_REGISTER, world.base())
}

/// A family whose key is the code of a closure. All the world's code is near its base, so the low
/// half of the address is enough, and the key has 32 bits as in the other rows.
fn closure_family(world: &World) -> Family {
    const NOT_CALLABLE: u64 = 1;
    let key = Key::arg(0)
        .immediate_range(0..=OBJECT_TAG - 1, NOT_CALLABLE)
        .mask(!OBJECT_TAG)
        .load32(0)
        .require(CLOSURE_CLASS_WORD.into(), NOT_CALLABLE)
        .mask(!OBJECT_TAG)
        .load32(CODE as i32);
    let base = world.base();
    let builder = world.engine.family(key, move |miss| {
        let distance = miss.key().wrapping_sub(base) as i32;
        Action::call(base.wrapping_add_signed(distance.into()) as *const ())
    });
    builder.convention(convention(world)).build().expect("a family")
}

/// A family for methods or fields, with the settings that `adjust` gives it. Its resolver looks its
/// answer up in a hash map.
pub fn family_with(world: &World, adjust: impl FnOnce(FamilyBuilder) -> FamilyBuilder) -> Family {
    let operation = world.design.operation;
    let mut cases = FxHashMap::default();
    for &(selector, class) in &world.meetings {
        let target = world.target(selector, class);
        let case = Case { target, is_for_every_receiver: world.is_unguarded(selector) };
        cases.insert((selector as u64, world.keys(class)), case);
    }
    // The handler belongs to the family, so it can only be made after the resolver.
    let store = Arc::new(OnceLock::new());
    let store_in_resolver = Arc::clone(&store);
    let key = if operation.is_boxed() { boxes::key(0) } else { Key::arg(0).load32(0) };
    let builder = world.engine.family(key, move |miss| {
        // A class has the same answers wherever a collection has put it.
        let key = miss.key() & !u64::from(OTHER_SPACE);
        let second_key = if operation.has_two_keys() { miss.second_key() } else { 0 };
        let case = &cases[&(miss.selector(), [key, second_key])];
        let action = action(case.target, *store_in_resolver.get().expect("a handler"));
        if case.is_for_every_receiver {
            action.for_every_receiver(miss.selector())
        } else {
            Answer::from(action)
        }
    });
    let builder = match operation {
        Operation::TinyMethods => builder.tables(world.heap.classes.tables()),
        Operation::Keyed => builder.second_selector(Key::arg(1)),
        Operation::Operator => builder.second_key(boxes::key(1)),
        _ => builder,
    };
    let family =
        adjust(builder.convention(convention(world)).relink_limit(0)).build().expect("a family");
    store.get_or_init(|| store_handler(&family));
    family
}

/// The action that a JIT sizes a cold site's slot for: a call if there are any, or else an access
/// to the last field.
pub fn largest_action(world: &World, family: &Family) -> Action {
    let last_offset = field_offset(FIELDS - 1);
    let target = match world.design.operation {
        Operation::Set => Target::Store(last_offset),
        operation if operation.calls() => {
            let (selector, class) = world.meetings[0];
            Target::Call(world.method(selector, class))
        }
        _ => Target::Load(last_offset),
    };
    action(target, store_handler(family))
}

/// The handler that stores the second operand in a field.
fn store_handler(family: &Family) -> Handler {
    let field = Value::field_base().plus(Operand::Offset);
    family.handler(&Program::new().store64(&field, 0, Value::arg(1))).expect("a handler")
}

fn action(target: Target, store: Handler) -> Action {
    match target {
        Target::Call(callee) => Action::call(callee as *const ()),
        Target::Load(offset) => Action::field64(offset as i32),
        Target::Store(offset) => Action::handler(store).offset(offset as i32),
    }
}
