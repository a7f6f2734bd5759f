//! Globals, class loading, input, output and time.

use super::{Outcome, small_integer, symbol, text};
use crate::memory::return_addresses;
use crate::value::Value;
use crate::vm::vm;

primitives! {
    "System" "global:" |_system, name| Ok(vm().global(symbol(name)?).unwrap_or(vm().nil));
    "System" "hasGlobal:" |_system, name| Ok(Value::boolean(vm().global(symbol(name)?).is_some()));
    "System" "global:put:" |system, name, value| {
        vm().global_cell(symbol(name)?).set(value);
        Ok(system)
    };
    "System" "load:" |_system, name| match vm().loader.load(symbol(name)?.name()) {
        Ok(class) => Ok(class.map_or(vm().nil, |class| class.object)),
        Err(in_the_file) => crate::vm::fail(in_the_file),
    };
    "System" "loadFile:" |_system, path| {
        Ok(std::fs::read_to_string(text(&path)?).map_or(vm().nil, |text| Value::string(&text)))
    };
    "System" "exit:" |_system, status| match small_integer(status)? {
        status @ 0..=255 => vm().exit(status as i32),
        status => Err(format!("an exit status is from 0 to 255, not {status}")),
    };
    "System" "printString:" |system, string| {
        vm().print(text(&string)?);
        Ok(system)
    };
    "System" "printNewline" |system| {
        vm().print("\n");
        Ok(system)
    };
    "System" "errorPrint:" |system, string| print_error(system, string, "");
    "System" "errorPrintln:" |system, string| print_error(system, string, "\n");
    "System" "time" |_system| Ok(Value::integer(vm().started.elapsed().as_millis() as i64));
    "System" "ticks" |_system| Ok(Value::integer(vm().started.elapsed().as_micros() as i64));
    "System" "fullGC" |_system| {
        vm().collect_garbage();
        Ok(vm().true_)
    };
}

fn print_error(system: Value, string: Value, end: &str) -> Outcome {
    vm().flush();
    eprint!("{}{end}", text(&string)?);
    Ok(system)
}

/// Prints the running methods, innermost first, as far as the last reflective send.
///
/// # Safety
/// `frame` must be the frame pointer of the generated code that calls this.
pub unsafe extern "C" fn print_stack_trace(system: Value, frame: usize) -> Value {
    // SAFETY: the caller vouches for the frame, and generated code keeps frame pointers.
    let addresses = unsafe { return_addresses(frame, |at| vm().jit.is_generated(at)) };
    for function in addresses.into_iter().filter_map(|address| vm().jit.function_at(address)) {
        vm().print(&format!("{}\n", function.name));
    }
    system
}
