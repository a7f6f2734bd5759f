//! Giving a family handlers.

use picache::{Error, Family, Operand, Role};

use crate::coverage::{self, Seen};
use crate::handlers::Recipe;
use crate::oracle::Table;
use crate::vm::Vm;

pub fn handler(vm: &Vm) -> Option<()> {
    let table = vm.any_send().0;
    add_handler(vm, &table.family()?, &table)
}

pub fn add_handler(vm: &Vm, family: &Family, table: &Table) -> Option<()> {
    let recipe = vm.dice.pick(&Recipe::ALL);
    let known = table.handlers.borrow().iter().find(|it| it.1 == recipe).map(|it| it.0);
    let before = vm.engine().stats().stub_bytes;
    let outcome = family.handler(&recipe.program());
    let bytes = vm.engine().stats().stub_bytes - before;
    if let Some(known) = known {
        assert_eq!((outcome, bytes), (Ok(known), 0), "{recipe:?} was made twice");
        coverage::note(Seen::SameHandlerAgain);
        return Some(());
    }
    table.lasting_stub_bytes.update(|total| total + bytes);
    let handler = match outcome {
        Err(Error::BudgetExhausted { .. }) if !vm.plan.is_roomy() => return None,
        other => other.unwrap(),
    };
    assert_eq!(family.find_handler(handler.number()), Some(handler));
    let is_code = [Operand::First, Operand::Second].map(|it| handler.role(it) == Role::Code);
    assert_eq!(is_code, recipe.code_operands());
    table.handlers.borrow_mut().push((handler, recipe));
    Some(())
}
