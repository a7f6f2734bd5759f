//! Step 1: an interpreter caches its method lookups.

use std::mem::offset_of;

use picache::{Action, Engine, Error, Family, Key, Miss, Site, SiteState};

use crate::vm::{BIRD, DOG, LEGS, Method, Object, Vm};

/// Where the class is: in the object that a call's first argument points to.
pub fn class_of_receiver() -> Key {
    Key::arg(0).load64(offset_of!(Object, class) as i32)
}

/// Makes the family that all of the VM's method calls belong to.
pub fn method_family(engine: &Engine, vm: &Vm) -> Result<Family, Error> {
    let vm = vm.clone();
    let resolver = move |miss: &mut Miss| {
        let method = vm.find_method(miss.key(), miss.selector());
        Action::call(method as *const ())
    };
    engine.family(class_of_receiver(), resolver).build()
}

/// What the interpreter does for `object.name()`.
pub fn send(site: &Site, object: &Object) -> u64 {
    let action = site.lookup(object.class());
    let code = action.code().expect("the resolver answers only with calls");
    // SAFETY: the resolver made this address from a `Method`.
    let method: Method = unsafe { code.cast() };
    method(object)
}

pub fn run() -> Result<(), Error> {
    let vm = Vm::new();
    let engine = Engine::new()?;
    let methods = method_family(&engine, &vm)?;

    let legs = methods.site(LEGS);
    assert_eq!(legs.profile().state, SiteState::Unlinked);

    let dog = Object::new(DOG);
    assert_eq!(send(&legs, &dog), 4); // A miss.
    assert_eq!(send(&legs, &dog), 4); // A hit.
    assert_eq!(legs.profile().state, SiteState::Monomorphic);

    let bird = Object::new(BIRD);
    assert_eq!(send(&legs, &bird), 2); // Another miss.
    assert_eq!(legs.profile().state, SiteState::Polymorphic);
    assert_eq!(legs.profile().misses, 2);
    Ok(())
}
