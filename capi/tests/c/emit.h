// What a JIT needs to know of each processor, and a block that is written from start to end.
#pragma once
#include "vm.h"

#ifdef _WIN32
// The frame has a callee's home space.
static const uint8_t prologue[] = {0x48, 0x83, 0xec, 40};       // sub
static const uint8_t epilogue[] = {0x48, 0x83, 0xc4, 40, 0xc3}; // add, ret
#elif defined(__x86_64__)
static const uint8_t prologue[] = {0x50}, epilogue[] = {0x59, 0xc3}; // push; pop, ret
static const uint8_t bare_jump[] = {0xe9, 0, 0, 0, 0};               // jmp rel32
#define PC gregs[REG_RIP]
#define SP gregs[REG_RSP]
#define LINK gregs[REG_RAX]
#define RESULT gregs[REG_RAX]
#else
static const uint32_t prologue[] = {0xa9bf7bfd}, epilogue[] = {0xa8c17bfd, 0xd65f03c0}; // stp; ldp, ret
static const uint32_t bare_jump[] = {0x14000001};                                 // b
#define PC pc
#define SP sp
#define LINK regs[30]
#define RESULT regs[0]
#endif

typedef struct {
    picache_code *code;
    uintptr_t start;
    size_t at;
} emitter;

static inline void emit(emitter *to, const void *bytes, size_t len) {
    OK(picache_code_write(to->code, to->at, bytes, len));
    to->at += len;
}

// Gives the offset of the branch.
static inline size_t emit_sequence(emitter *to, uint32_t kind) {
    uint8_t bytes[32];
    size_t len, branch;
    OK(picache_sequence(kind, to->at, bytes, sizeof bytes, &len, &branch));
    emit(to, bytes, len);
    return to->at - len + branch;
}

static inline emitter new_function(const picache_engine *engine) {
    emitter to = {0};
    OK(picache_code_new(engine, 512, &to.code));
    OK(picache_code_start(to.code, &to.start));
    emit_sequence(&to, PICACHE_SEQUENCE_LANDING_PAD);
    return to;
}
