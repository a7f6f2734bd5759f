// A send in x86-64 code that asmjit assembles into picache's code memory. scripts/recipes runs it.
#include <asmjit/x86.h>

#include <vector>

#include "toy_vm.hpp"

using namespace asmjit;

struct ExitOnError : ErrorHandler {
    void handleError(Error, const char *message, BaseEmitter *) override { fail(message); }
};

static void must_assemble(Error error) {
    if (error) fail(DebugUtils::errorAsString(error));
}

// Returns the offset of the branch to attach.
static size_t emit_sequence(x86::Assembler &assembler, uint32_t kind) {
    uint8_t bytes[32];
    size_t start = assembler.offset(), len, branch;
    must(picache_sequence(kind, start, bytes, sizeof bytes, &len, &branch));
    assembler.embed(bytes, len);
    return start + branch;
}

// Stands in for JitRuntime::add.
static picache_code *install(const picache_engine *engine, CodeHolder &holder) {
    must_assemble(holder.flatten());
    must_assemble(holder.resolveUnresolvedLinks());

    picache_code *code;
    uintptr_t start;
    must(picache_code_new(engine, holder.codeSize(), &code));
    must(picache_code_start(code, &start));
    must_assemble(holder.relocateToBase(start));

    // The block is not writable at its own address, so the bytes go through a buffer.
    std::vector<uint8_t> bytes(holder.codeSize());
    must_assemble(holder.copyFlattenedData(bytes.data(), bytes.size()));
    must(picache_code_write(code, 0, bytes.data(), bytes.size()));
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
    emit_sequence(assembler, PICACHE_SEQUENCE_LANDING_PAD);
    assembler.push(x86::rbp); // Aligns the stack. The receiver is in rdi already.
    size_t send = emit_sequence(assembler, PICACHE_SEQUENCE_CALL);
    assembler.mov(x86::rdi, x86::rax);
    assembler.call(imm(add_one));
    assembler.pop(x86::rbp);
    assembler.ret();

    picache_code *code = install(vm.engine, holder);
    picache_attachment *attachment;
    must(picache_site_attach(vm.area_site, code, send, &attachment));
    must(picache_code_publish(code));

    uintptr_t entry;
    must(picache_code_start(code, &entry));
    vm.check(reinterpret_cast<Method>(entry));

    picache_attachment_free(attachment);
    picache_code_free(code);
}
