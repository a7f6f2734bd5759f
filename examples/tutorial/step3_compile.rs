//! Step 3: a JIT compiles a call, and the cache becomes machine code.

use picache::{BuiltCode, Code, Engine, Error, Site, SlotOptions};

use crate::frame::{ENTER, LEAVE};
use crate::step1_lookup::{method_family, send};
use crate::step2_redefine::redefine;
use crate::vm::{BIRD, DOG, LEGS, Method, Object, Vm, returns};

/// Compiles a function that passes its arguments to `site`, and returns the result.
pub fn compile(site: &Site) -> Result<BuiltCode, Error> {
    let mut builder = site.family().engine().code_builder();
    let options = SlotOptions::new().may_call(true);

    let mut bytes = Code::landing_pad().to_vec();
    bytes.extend(ENTER);
    bytes.extend(builder.slot(site, bytes.len(), &options)?);
    bytes.extend(LEAVE);
    builder.finish(&bytes)
}

pub fn run() -> Result<(), Error> {
    let vm = Vm::new();
    let methods = method_family(&Engine::new()?, &vm)?;
    let site = methods.site(LEGS);
    let dog = Object::new(DOG);
    let bird = Object::new(BIRD);

    // The interpreter has run this call, so the compiled code starts with its case.
    send(&site, &dog);
    let code = compile(&site)?;
    // SAFETY: the function has the methods' signature, and `code` outlives the calls.
    let legs: Method = unsafe { code.start().cast() };
    assert_eq!(legs(&dog), 4);
    assert_eq!(site.profile().misses, 1);
    println!("{}", site.dump());

    // A miss and a redefinition work as they did in the interpreter.
    assert_eq!(legs(&bird), 2);
    redefine(&vm, &methods, DOG, LEGS, returns::<3>)?;
    assert_eq!(legs(&dog), 3);
    Ok(())
}
