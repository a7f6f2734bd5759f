//! Symbols, libcalls, data objects and addresses.

use cranelift_codegen::ir::types::{I8, I64};
use cranelift_codegen::ir::{GlobalValueData, InstBuilder, MemFlagsData, Value};
use cranelift_module::{
    DataDescription, DataId, Linkage, Module, ModuleReloc, ModuleRelocTarget, default_libcall_names,
};
use picache_cranelift::{JITBuilder, JITModule};

use crate::support::*;

extern "C" fn triple(x: i64) -> i64 {
    3 * x
}

fn address_of(body: &mut Body<JITModule>, data: DataId) -> Value {
    let symbol = body.module.declare_data_in_func(data, body.builder.func);
    body.builder.ins().symbol_value(I64, symbol)
}

/// A word in memory of its own, which the system maps far from the program and its code.
fn far_word(value: i64) -> &'static i64 {
    let words = vec![value; 1 << 20].leak();
    &words[777]
}

#[test]
fn symbols_are_found_in_the_table_then_by_the_last_lookup_then_in_the_process() {
    let mut builder = JITBuilder::new(default_libcall_names()).unwrap();
    builder.symbols([("given", 9 as *const u8)]).symbol("given", 2 as *const u8);
    builder.symbol_lookup_fn(Box::new(|name| name.starts_with('g').then_some(3 as _)));
    builder.symbol_lookup_fn(Box::new(|name| (name == "got").then_some(4 as _)));
    let mut module = JITModule::new(builder);
    let signature = words(&module, 1);
    let mut address = |name, linkage| {
        let id = module.declare_function(name, linkage, &signature).unwrap();
        module.get_address(&id.into())
    };
    let found = ["given", "gone", "got"].map(|name| address(name, Linkage::Import) as usize);
    assert_eq!(found, [2, 3, 4]);
    assert_eq!(unary_at(address("llabs", Linkage::Import))(-5), 5);
    assert!(address("missing", Linkage::Preemptible).is_null());
}

#[test]
fn the_host_is_reached_at_any_distance_even_if_it_is_said_to_be_near() {
    for setup in Setup::all() {
        for colocated in [false, true] {
            let word = far_word(1000);
            let mut builder = setup.builder();
            builder.symbol("triple", triple as *const u8).symbol("word", (&raw const *word).cast());
            // No call goes there, and no code could be near it.
            builder.symbol("nowhere", (1_usize << 62) as *const u8);
            let mut module = JITModule::new(builder);
            let signature = words(&module, 1);
            let [triple, llabs, nowhere] = ["triple", "llabs", "nowhere"]
                .map(|name| module.declare_function(name, Linkage::Import, &signature).unwrap());
            let word = module.declare_data("word", Linkage::Import, false, false).unwrap();

            let id = declare(&mut module, "f");
            define(&mut module, id, |body, x| {
                let imports = [triple, llabs, nowhere].map(|id| body.import(id));
                for import in imports {
                    body.builder.func.dfg.ext_funcs[import].colocated = colocated;
                }
                let word = body.module.declare_data_in_func(word, body.builder.func);
                let GlobalValueData::Symbol { colocated: is_near, .. } =
                    &mut body.builder.func.global_values[word]
                else {
                    unreachable!()
                };
                *is_near = colocated;

                let x = body.call_ref(imports[0], &[x]);
                let x = body.call_ref(imports[1], &[x]);
                let word = body.builder.ins().symbol_value(I64, word);
                let word = body.builder.ins().load(I64, MemFlagsData::trusted(), word, 0);
                let nowhere = body.builder.ins().func_addr(I64, imports[2]);
                let x = body.builder.ins().iadd(x, word);
                body.builder.ins().iadd(x, nowhere)
            });
            module.finalize_definitions().unwrap();
            assert_eq!(unary(&module, id)(-7), (1 << 62) + 1021);
        }
    }
}

#[test]
fn a_libcall_goes_to_the_c_library() {
    for setup in Setup::all() {
        for colocated in ["false", "true"] {
            let isa = setup.isa(&[("use_colocated_libcalls", colocated)]);
            let mut module = JITModule::new(JITBuilder::with_isa(isa, default_libcall_names()));
            let id = declare(&mut module, "fill");
            define(&mut module, id, |body, buffer| {
                let byte = body.builder.ins().iconst(I8, 9);
                let len = body.builder.ins().iconst(I64, 3);
                body.builder.call_memset(body.module.target_config(), buffer, byte, len);
                buffer
            });
            module.finalize_definitions().unwrap();
            let mut buffer = [0_u8; 4];
            unary(&module, id)(buffer.as_mut_ptr() as i64);
            assert_eq!(buffer, [9, 9, 9, 0]);
        }
    }
}

#[test]
fn data_holds_the_addresses_of_data_and_functions() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let id = declare(&mut module, "count");
        let counter = module.declare_anonymous_data(true, false).unwrap();
        let table = module.declare_data("table", Linkage::Local, false, false).unwrap();
        let empty = module.declare_anonymous_data(false, false).unwrap();

        let mut description = DataDescription::new();
        description.define(vec![1; 20].into());
        let function = module.declare_func_in_data(id, &mut description);
        let data = module.declare_data_in_data(counter, &mut description);
        description.write_function_addr(1, function);
        description.write_data_addr(12, data, 8);
        module.define_data(table, &description).unwrap();
        description.clear();
        description.define_zeroinit(1 << 22);
        description.set_align(4096);
        module.define_data(counter, &description).unwrap();
        description.clear();
        description.define(Box::new([]));
        module.define_data(empty, &description).unwrap();

        define(&mut module, id, |body, x| {
            let counter = address_of(body, counter);
            let old = body.builder.ins().load(I64, MemFlagsData::trusted(), counter, 0);
            let new = body.builder.ins().iadd(old, x);
            body.builder.ins().store(MemFlagsData::trusted(), new, counter, 0);
            new
        });
        module.finalize_definitions().unwrap();

        assert_eq!([5, 6].map(|x| unary(&module, id)(x)), [5, 11]);
        assert_eq!(module.get_finalized_data(empty).1, 0);
        let (counter, _) = module.get_finalized_data(counter);
        assert_eq!(counter as usize % 4096, 0);
        let (table, len) = module.get_finalized_data(table);
        let function = (module.get_finalized_function(id) as usize).to_le_bytes();
        let expected =
            [&[1][..], &function, &[1; 3], &(counter as usize + 8).to_le_bytes()].concat();
        // SAFETY: the data object has that many bytes.
        assert_eq!(unsafe { std::slice::from_raw_parts(table, len) }, expected);
    }
}

#[test]
fn a_function_has_one_address_and_starts_there() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let id = declare(&mut module, "own_address");
        let context = define(&mut module, id, |body, _| {
            let own = body.import(id);
            body.builder.ins().func_addr(I64, own)
        });
        module.finalize_definitions().unwrap();
        let pointer = module.get_finalized_function(id);
        assert_eq!(unary(&module, id)(0), pointer as i64);
        assert_eq!(module.get_address(&id.into()), pointer);
        assert_eq!(
            module.get_address(&ModuleRelocTarget::FunctionOffset(id, 4)),
            pointer.wrapping_add(4)
        );
        assert_eq!(pointer as usize % if setup == Setup::Aligned { 256 } else { 16 }, 0);

        let definition = module.definition(id).unwrap();
        let len = context.compiled_code().unwrap().code_buffer().len();
        assert_eq!(
            (definition.function(), definition.start(), definition.size()),
            (id, pointer, len)
        );
        let has = |offset: isize| {
            module.definition_at(pointer.wrapping_offset(offset) as usize).is_some()
        };
        assert_eq!([-1, 0, len as isize - 1, len as isize].map(has), [false, true, true, false]);
        // The IR is the VM's again, with none of the module's calls in it.
        assert!(!context.func.display().to_string().contains("call fn"));
    }
}

#[test]
fn code_that_was_compiled_elsewhere_is_linked_by_its_relocations() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let [callee, fixed, changing] =
            ["callee", "fixed", "changing"].map(|it| declare(&mut module, it));
        set_adder(&mut module, callee, 1);
        let define_by_bytes = |module: &mut JITModule, id, number| {
            let mut context = build(module, id, |body| {
                let x = body.call(callee, body.arguments[0]);
                let x = body.plus(x, number);
                body.return_(x);
            });
            context.compile(module.isa(), &mut Default::default()).unwrap();
            let buffer = &context.compiled_code().unwrap().buffer;
            let relocs = buffer
                .relocs()
                .iter()
                .map(|it| ModuleReloc::from_mach_reloc(it, &context.func, id));
            module.define_function_bytes(id, 64, buffer.data(), &Vec::from_iter(relocs)).unwrap();
            module.finalize_definitions().unwrap();
        };
        define_by_bytes(&mut module, fixed, 10);
        module.prepare_for_function_redefine(changing).unwrap();
        define_by_bytes(&mut module, changing, 20);
        assert_eq!(module.get_finalized_function(fixed), module.definition(fixed).unwrap().start());
        assert_eq!(module.get_finalized_function(fixed) as usize % 64, 0);
        let chained = chain(&mut module, fixed);
        let functions = [fixed, changing, chained].map(|id| unary(&module, id));
        assert_eq!(functions.map(|function| function(0)), [11, 21, 16 * 11]);

        set_adder(&mut module, callee, 2);
        module.prepare_for_function_redefine(changing).unwrap();
        define_by_bytes(&mut module, changing, 30);
        reclaim(&mut module);
        assert_eq!(functions.map(|function| function(0)), [12, 32, 16 * 12]);
    }
}

#[test]
fn the_code_of_a_defined_function_can_be_cached_and_defined_again() {
    for setup in Setup::all() {
        let mut module = setup.module();
        let [callee, first, copy] = ["callee", "first", "copy"].map(|it| declare(&mut module, it));
        set_adder(&mut module, callee, 0);
        set_adder(&mut module, callee, 1);
        let context = define(&mut module, first, |body, x| body.call(callee, x));
        let buffer = &context.compiled_code().unwrap().buffer;
        let relocs =
            buffer.relocs().iter().map(|it| ModuleReloc::from_mach_reloc(it, &context.func, copy));
        module.define_function_bytes(copy, 16, buffer.data(), &Vec::from_iter(relocs)).unwrap();
        let caller = chain(&mut module, copy);
        assert_eq!(unary(&module, caller)(0), 16);
    }
}

#[test]
fn functions_in_arenas_that_are_far_apart_reach_each_other() {
    let mut module = Setup::Default.module();
    let callee = declare(&mut module, "callee");
    set_adder(&mut module, callee, 1);
    // These fill more than aarch64's branches can cross.
    let engine = module.engine().clone();
    let _filler = [(); 3].map(|()| engine.allocate(60 << 20).unwrap());
    let mut rest = Vec::new();
    let mut caller = chain(&mut module, callee);
    let distance = |module: &JITModule, caller| {
        (module.get_finalized_function(caller) as usize)
            .abs_diff(module.get_finalized_function(callee) as usize)
    };
    for len in [4 << 20, 1 << 16, 1 << 8] {
        while let Ok(block) = engine.allocate(len)
            && (block.start().addr()).abs_diff(module.get_finalized_function(callee) as usize)
                < 32 << 20
        {
            rest.push(block);
        }
        caller = chain(&mut module, callee);
    }
    assert!(distance(&module, caller) > 16 << 20);
    assert_eq!(unary(&module, caller)(0), 16);
    set_adder(&mut module, callee, 2);
    assert_eq!([callee, caller].map(|id| unary(&module, id)(0)), [2, 32]);
}

#[test]
fn pointers_outlive_a_module_that_is_dropped_and_it_may_go_to_another_thread() {
    let mut module = JITModule::new(JITBuilder::new(default_libcall_names()).unwrap());
    let callee = declare(&mut module, "callee");
    set_adder(&mut module, callee, 1);
    let caller = chain(&mut module, callee);
    let caller = unary(&module, caller);
    std::thread::spawn(move || drop(module)).join().unwrap();
    assert_eq!(caller(0), 16);
}

#[test]
#[cfg(target_os = "linux")]
fn perf_is_told_each_definition_on_a_line_of_its_own() {
    let child = in_child(|| {
        // SAFETY: no other thread of the child reads the environment.
        unsafe { std::env::set_var("PERF_BUILDID_DIR", "") };
        let mut module = JITModule::new(JITBuilder::new(default_libcall_names()).unwrap());
        let id = declare(&mut module, "two\nlines");
        let lines = [1, 2].map(|number| {
            set_adder(&mut module, id, number);
            let definition = module.definition(id).unwrap();
            format!("{:x} {:x} two\\nlines", definition.start() as usize, definition.size())
        });
        let path = format!("/tmp/perf-{}.map", std::process::id());
        let map = std::fs::read_to_string(&path).unwrap();
        std::fs::remove_file(path).unwrap();
        assert_eq!(Vec::from_iter(map.lines().filter(|line| line.contains("lines"))), lines);
    });
    assert!(child.status.success(), "{child:?}");
}
