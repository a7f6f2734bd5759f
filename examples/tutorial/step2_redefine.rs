//! Step 2: a method changes while sites have it cached.

use picache::{Engine, Error, Family, Scope};

use crate::step1_lookup::{method_family, send};
use crate::vm::{ANIMAL, DOG, LEGS, Method, Object, Vm, returns};

pub fn redefine(
    vm: &Vm,
    methods: &Family,
    class: u64,
    name: u64,
    method: Method,
) -> Result<(), Error> {
    vm.define(class, name, method);
    methods.invalidate(Scope::selector(name))?;
    Ok(())
}

pub fn run() -> Result<(), Error> {
    let vm = Vm::new();
    let methods = method_family(&Engine::new()?, &vm)?;
    let legs = methods.site(LEGS);
    let dog = Object::new(DOG);
    assert_eq!(send(&legs, &dog), 4);

    // A change that the family is not told of leaves the cache stale.
    vm.define(ANIMAL, LEGS, returns::<6>);
    assert_eq!(send(&legs, &dog), 4);

    redefine(&vm, &methods, ANIMAL, LEGS, returns::<6>)?;
    assert_eq!(send(&legs, &dog), 6);
    Ok(())
}
