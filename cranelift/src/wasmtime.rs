//! Exception tables in the format of Wasmtime's unwinder.

use wasmtime_unwinder::{ExceptionTable, ExceptionTableBuilder};

use crate::definition::Tables;
use crate::module::JITModule;

impl JITModule {
    /// The start and the exception table of the [definition](Self::definition_at) that `pc` is in.
    pub fn lookup_wasmtime_exception_data(&self, pc: usize) -> Option<(usize, ExceptionTable<'_>)> {
        let definition = self.definition_at(pc)?;
        Some((definition.start, ExceptionTable::parse(&definition.tables.for_wasmtime).ok()?))
    }
}

impl Tables {
    /// The `try_call`s of `compiled`, for [`ExceptionTable::parse`].
    pub(crate) fn encode_for_wasmtime(compiled: &cranelift_codegen::CompiledCode) -> Vec<u8> {
        let mut table = ExceptionTableBuilder::default();
        table.add_func(0, compiled.buffer.call_sites()).expect("the only function in its table");
        table.to_vec()
    }
}
