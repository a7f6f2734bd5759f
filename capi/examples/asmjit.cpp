// A send in x86-64 code that asmjit assembles into picache's code memory. scripts/recipes runs it.
#include <asmjit/x86.h>

#include "toy_vm.hpp"

using namespace asmjit;

struct ExitOnError : ErrorHandler {
    void handleError(Error, const char *message, BaseEmitter *) override { fail(message); }
};

static void must_assemble(Error error) {
    if (error) fail(DebugUtils::errorAsString(error));
}

static void embed(x86::Assembler &assembler, picache_bytes bytes) { assembler.embed(bytes.start, bytes.len); }

// Stands in for JitRuntime::add, and uses up the builder.
static picache_built_code *install(picache_builder *builder, CodeHolder &holder) {
    must_assemble(holder.flatten());
    must_assemble(holder.resolveUnresolvedLinks());

    auto fill = [](void *context, uintptr_t start, uint8_t *buffer, size_t len) {
        auto &holder = *static_cast<CodeHolder *>(context);
        must_assemble(holder.relocateToBase(start));
        must_assemble(holder.copyFlattenedData(buffer, len));
    };
    picache_built_code *code;
    must(picache_builder_finish_with(builder, holder.codeSize(), fill, &holder, &code));
    return code;
}

// A function of the VM's runtime: calling it takes a relocation.
static uint64_t add_one(uint64_t number) { return number + 1; }

int main() {
    ToyVm vm;
    ExitOnError errors;
    CodeHolder holder;
    must_assemble(holder.init(Environment::host()));
    holder.setErrorHandler(&errors);

    x86::Assembler assembler(&holder);
    picache_builder *builder;
    must(picache_builder_new(vm.engine, 0, &builder));

    embed(assembler, picache_landing_pad());
    assembler.push(x86::rbp); // Aligns the stack. The receiver is in rdi already.
    picache_slot_options options{.size = sizeof options, .flags = PICACHE_SLOT_MAY_CALL};
    picache_bytes send;
    must(picache_builder_slot(builder, vm.area_site, assembler.offset(), &options, &send));
    embed(assembler, send);
    assembler.mov(x86::rdi, x86::rax);
    assembler.call(imm(add_one));
    assembler.pop(x86::rbp);
    assembler.ret();

    picache_built_code *code = install(builder, holder);
    uintptr_t entry;
    must(picache_built_code_start(code, &entry));
    vm.check(reinterpret_cast<Method>(entry));
    picache_built_code_free(code);
}
