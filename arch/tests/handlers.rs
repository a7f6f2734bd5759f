//! Snapshots of the VM's own handlers, and of guards of two words.

use super::*;
use crate::stubs::action::{Handler, Role};
use crate::stubs::handlers::HandlerCode;
use crate::stubs::key::{Immediate, KeyLayout, Path, Test};
use crate::stubs::operator::Operator;
use crate::stubs::program::{Access, CheckedProgram, Extension, Node, Size};
use crate::stubs::table::Pairing;

/// The id of [`add_property`], which is the first handler that its family adds.
const ADD: Handler = Handler::new(0, [Role::Plain; 2], Handler::FIRST_OF_VM);

/// A handler that stores argument 1 in a field of an object's out-of-line storage, and then gives
/// the object a new shape.
fn add_property() -> CheckedProgram {
    let access = |size, base, offset| Access { size, base, offset };
    let nodes = vec![
        Node::FieldBase,
        Node::Load(access(Size::Bits64, 0, 8), Extension::Zero),
        Node::Operand(Operand::Offset),
        Node::Arithmetic(Operator::Add, 1, 2),
        Node::Argument(1),
        Node::Operand(Operand::First),
    ];
    let stores = vec![(access(Size::Bits64, 3, 0), 4), (access(Size::Bits32, 0, 4), 5)];
    CheckedProgram {
        nodes: nodes.into(),
        stores: stores.into(),
        ..CheckedProgram::leaf(&[], &[], None)
    }
}

/// As [`boxed`], with the unboxed object as the field base, and with the handler [`ADD`].
pub fn properties(abi: &Abi) -> Layout {
    let mut layout = boxed(abi);
    layout.field_base.steps = layout.key.path.steps[..1].into();
    layout.handlers.add(0, 0, add_property(), HandlerCode::default());
    layout
}

/// As [`properties`], but objects have the highest tag, which the VM keeps in a register.
pub fn pinned_tag(abi: &Abi) -> Layout {
    let mut layout = properties(abi);
    let tag = 0xffff << 48;
    layout.key.immediates = vec![Immediate { test: Test::Range { low: 0, high: tag - 1 }, key: 1 }];
    layout.registers.tags = vec![(abi.names.len() as u8 - 4, tag)];
    layout
}

/// Keys have two words: the keys of an operator's two operands.
fn operators(abi: &Abi) -> Layout {
    let mut layout = boxed(abi);
    let mut second = layout.key.clone();
    second.path.argument = 1;
    layout.second_key = Some(second);
    layout
}

/// Keys have two words: an object's key, and the name of a property in argument 1.
pub fn keyed(abi: &Abi) -> Layout {
    let name = KeyLayout::of_objects(Path { argument: 1, steps: vec![] });
    Layout { second_key: Some(name), ..properties(abi) }
}

/// The action that adds a property at offset 24, which leads to shape 9.
pub const TRANSITION: Action = Action { handler: ADD, offset: 24, words: [9, 0] };

#[test]
fn a_handler_has_its_operands_baked_in_or_as_data() {
    check("handler", properties, cache(&[case(7, TRANSITION)]));
    let program = &add_property();
    check(
        "handler_for_records",
        properties,
        Routine::Handler { program, source: OperandSource::InRecord },
    );
    check(
        "handler_after_miss",
        properties,
        Routine::Handler { program, source: OperandSource::ByMiss },
    );
}

#[test]
fn guards_of_two_words() {
    let case = |first, second, code| CachedCase { key: Keys { first, second }, ..call(0, code) };
    check(
        "two_words",
        operators,
        cache(&[case(1, 1, NEAR), case(1, 7, NEAR + 16), case(7, 2, NEAR + 32)]),
    );
    let payload = Payload::Operand(Action::field(Width::Bits64, 0), Operand::Offset);
    let pairing = Some(Pairing { salt: 0x1234_5679, rotation: 25 });
    let tables = &[Probe { pairing, may_collide: true, ..table(payload, false) }];
    check_megamorphic("two_words_hashed", keyed, Route::Hashed, tables);
    check("cold_two_words", operators, cold_stub(OriginSource::ReturnAddress));
}
