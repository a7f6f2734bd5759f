//! A whole JIT on [dynasm](https://docs.rs/dynasm), for x86-64 and aarch64. It compiles
//! `shape.size + shape.area()`, with an inline cache for the property and one for the method.
//!
//! ```text
//! cargo run --example dynasm
//! ```

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod vm {
    use std::cell::RefCell;
    use std::collections::HashMap;
    use std::mem::offset_of;
    use std::rc::Rc;

    use dynasmrt::{DynasmApi, VecAssembler, dynasm};
    use picache::{Action, BuiltCode, Code, Engine, Family, Key, Miss, Scope, SlotOptions};

    type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

    /// An object. Its class says which field a property is in.
    #[repr(C)]
    struct Shape {
        class: u32,
        first: u64,
        second: u64,
    }

    // The classes.
    const SQUARE: u32 = 1;
    const RECTANGLE: u32 = 2;
    const TRIANGLE: u32 = 3;
    // The names of their members.
    const SIZE: u64 = 1;
    const AREA: u64 = 2;

    extern "C" fn first_squared(shape: &Shape) -> u64 {
        shape.first * shape.first
    }

    extern "C" fn product(shape: &Shape) -> u64 {
        shape.first * shape.second
    }

    extern "C" fn half_product(shape: &Shape) -> u64 {
        shape.first * shape.second / 2
    }

    /// Compiles a function that takes a shape, and adds up its members with these names.
    fn compile_sum(family: &Family, names: &[u64]) -> Result<BuiltCode> {
        let mut builder = family.engine().code_builder();
        let options = SlotOptions::new().may_call(true);
        let mut ops = VecAssembler::<Relocation>::new(0);
        ops.extend(Code::landing_pad());
        emit_prologue(&mut ops);
        for &name in names {
            emit_pass_shape(&mut ops);
            // The slot is like a call of a C function: it takes the shape, and gives the member.
            ops.extend(builder.slot(family.site(name), ops.offset().0, &options)?);
            emit_add_result(&mut ops);
        }
        emit_epilogue(&mut ops);
        Ok(builder.finish(&ops.finalize()?)?)
    }

    pub fn run() -> Result<()> {
        // The VM's own table of members, by class and name.
        let members = Rc::new(RefCell::new(HashMap::from([
            ((SQUARE, SIZE), Action::field64(offset_of!(Shape, first) as i32)),
            ((SQUARE, AREA), Action::call(first_squared as *const ())),
            ((RECTANGLE, SIZE), Action::field64(offset_of!(Shape, second) as i32)),
            ((RECTANGLE, AREA), Action::call(product as *const ())),
            ((TRIANGLE, SIZE), Action::field64(offset_of!(Shape, first) as i32)),
            ((TRIANGLE, AREA), Action::call(product as *const ())),
        ])));

        // The resolver runs only when a site meets a class for which it has no answer.
        let table = Rc::clone(&members);
        let resolver = move |miss: &mut Miss| table.borrow()[&(miss.key() as u32, miss.selector())];
        let class = Key::arg(0).load32(offset_of!(Shape, class) as i32);
        // SAFETY: the VM has one thread.
        let engine = unsafe { Engine::builder().single_threaded() }.build()?;
        let family = engine.local_family(class, resolver).build()?;

        let code = compile_sum(&family, &[SIZE, AREA])?;
        // SAFETY: the function and the methods have this signature, and `code` outlives the calls.
        let sum: extern "C" fn(&Shape) -> u64 = unsafe { code.start().cast() };
        let shapes =
            [SQUARE, RECTANGLE, TRIANGLE].map(|class| Shape { class, first: 4, second: 6 });
        let check = |story: &str, expected: [u64; 3], expected_misses: u64| {
            let sums = shapes.each_ref().map(|shape| sum(shape));
            let misses = engine.stats().misses;
            println!("{story}: {sums:?}, with {misses} misses so far");
            assert_eq!(sums, expected);
            assert_eq!(misses, expected_misses);
        };
        check("size + area of a square, a rectangle and a triangle", [20, 30, 28], 6);
        check("the same again, from the caches", [20, 30, 28], 6);

        // A redefinition changes the VM's table first, and then invalidates.
        members.borrow_mut().insert((TRIANGLE, AREA), Action::call(half_product as *const ()));
        family.invalidate(Scope::pair(AREA, TRIANGLE.into()))?;
        check("once the triangle's area is put right", [20, 30, 16], 7);
        Ok(())
    }

    #[cfg(target_arch = "x86_64")]
    type Relocation = dynasmrt::x64::X64Relocation;
    #[cfg(target_arch = "aarch64")]
    type Relocation = dynasmrt::aarch64::Aarch64Relocation;

    /// Makes a frame. The shape and the sum are kept in registers that a call preserves.
    fn emit_prologue(ops: &mut VecAssembler<Relocation>) {
        #[cfg(target_arch = "x86_64")]
        dynasm!(ops; .arch x64; push rbx; push r12; sub rsp, 8; mov rbx, rdi; xor r12d, r12d);
        #[cfg(target_arch = "aarch64")]
        dynasm!(ops; .arch aarch64; stp x19, x20, [sp, -32]!; str x30, [sp, 16]; mov x19, x0; mov x20, xzr);
    }

    fn emit_pass_shape(ops: &mut VecAssembler<Relocation>) {
        #[cfg(target_arch = "x86_64")]
        dynasm!(ops; .arch x64; mov rdi, rbx);
        #[cfg(target_arch = "aarch64")]
        dynasm!(ops; .arch aarch64; mov x0, x19);
    }

    fn emit_add_result(ops: &mut VecAssembler<Relocation>) {
        #[cfg(target_arch = "x86_64")]
        dynasm!(ops; .arch x64; add r12, rax);
        #[cfg(target_arch = "aarch64")]
        dynasm!(ops; .arch aarch64; add x20, x20, x0);
    }

    /// Returns the sum.
    fn emit_epilogue(ops: &mut VecAssembler<Relocation>) {
        #[cfg(target_arch = "x86_64")]
        dynasm!(ops; .arch x64; mov rax, r12; add rsp, 8; pop r12; pop rbx; ret);
        #[cfg(target_arch = "aarch64")]
        dynasm!(ops; .arch aarch64; mov x0, x20; ldr x30, [sp, 16]; ldp x19, x20, [sp], 32; ret);
    }

    #[test]
    fn it_gives_the_sums_that_it_expects() {
        run().unwrap();
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    #[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
    vm::run()?;
    #[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
    println!("This example needs machine code, which it has only for Linux on x86-64 and aarch64.");
    Ok(())
}
