//! Step 4: objects gain properties, and the JIT caches their loads and stores.

use std::mem::offset_of;

use picache::{Action, Engine, Error, Family, Miss, Operand, Program, Role, Value};

use crate::step1_lookup::class_of_receiver;
use crate::step3_compile::compile;
use crate::vm::{AGE, Class, DOG, Object, Vm, WEIGHT};

pub type Getter = extern "C" fn(&Object) -> u64;
pub type Setter = extern "C" fn(&Object, u64);

impl Vm {
    /// Where in an object of this class the property is, if it has it.
    fn find_offset(&self, class: u64, name: u64) -> Option<i32> {
        let classes = self.classes.lock().unwrap();
        let index = classes[class as usize].properties.iter().position(|&other| other == name)?;
        Some((offset_of!(Object, fields) + 8 * index) as i32)
    }

    /// The class that an object moves to when it gains a property. It is made on first use.
    fn class_with(&self, class: u64, name: u64) -> u64 {
        let mut classes = self.classes.lock().unwrap();
        let parent = Some(class);
        let properties = [&classes[class as usize].properties[..], &[name]].concat();
        assert!(properties.len() <= 4, "an object has four fields");
        let is_wanted = |other: &Class| other.parent == parent && other.properties == properties;
        if let Some(index) = classes.iter().position(is_wanted) {
            return index as u64;
        }
        classes.push(Class { parent, properties, ..Class::default() });
        classes.len() as u64 - 1
    }
}

/// Makes the family for `object.name`. A property that the object lacks reads as zero.
pub fn get_family(engine: &Engine, vm: &Vm) -> Result<Family, Error> {
    let vm = vm.clone();
    let resolver = move |miss: &mut Miss| match vm.find_offset(miss.key(), miss.selector()) {
        Some(offset) => Action::field64(offset),
        None => Action::constant(0),
    };
    engine.family(class_of_receiver(), resolver).build()
}

/// Makes the family for `object.name = value`.
pub fn set_family(engine: &Engine, vm: &Vm) -> Result<Family, Error> {
    // Stores the call's second argument in the object, at an offset that each answer chooses.
    let object = Value::field_base();
    let overwrite = Program::new().store64(object.plus(Operand::Offset), 0, Value::arg(1));
    // Does the same, and then stores a class that each answer chooses.
    let add = overwrite
        .clone()
        .store64(object, offset_of!(Object, class) as i32, Operand::First)
        .role(Operand::First, Role::Key);

    let vm = vm.clone();
    let resolver = move |miss: &mut Miss| {
        let class = miss.key();
        let name = miss.selector();
        // The family compiles each program once, and from then on gives the same handler.
        let handler = |program| miss.family().handler(program).expect("the program is valid");
        if let Some(offset) = vm.find_offset(class, name) {
            return Action::handler(handler(&overwrite)).offset(offset);
        }
        let new_class = vm.class_with(class, name);
        let offset = vm.find_offset(new_class, name).expect("the new class has the property");
        Action::handler(handler(&add)).offset(offset).first(new_class)
    };
    engine.family(class_of_receiver(), resolver).build()
}

pub fn run() -> Result<(), Error> {
    let vm = Vm::new();
    let engine = Engine::new()?;
    let gets = get_family(&engine, &vm)?;
    let sets = set_family(&engine, &vm)?;

    let get_age_code = compile(&gets.site(AGE))?;
    let set_age_code = compile(&sets.site(AGE))?;
    let set_weight_code = compile(&sets.site(WEIGHT))?;
    // SAFETY: each function takes what its family's actions use, and its code outlives the calls.
    let get_age: Getter = unsafe { get_age_code.start().cast() };
    // SAFETY: as above.
    let set_age: Setter = unsafe { set_age_code.start().cast() };
    // SAFETY: as above.
    let set_weight: Setter = unsafe { set_weight_code.start().cast() };

    // Two dogs gain the same properties in different orders, and so end in different classes.
    let puppy = Object::new(DOG);
    set_age(&puppy, 1);
    set_weight(&puppy, 5);
    let hound = Object::new(DOG);
    set_weight(&hound, 30);
    set_age(&hound, 8);
    assert_ne!(puppy.class(), hound.class());

    set_age(&puppy, 2);
    assert_eq!(get_age(&puppy), 2);
    assert_eq!(get_age(&hound), 8);

    // A third dog that is built like the first takes only cached paths.
    let misses = engine.stats().misses;
    let twin = Object::new(DOG);
    set_age(&twin, 3);
    set_weight(&twin, 6);
    assert_eq!(get_age(&twin), 3);
    assert_eq!(engine.stats().misses, misses);
    Ok(())
}
