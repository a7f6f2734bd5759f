// A function that is being assembled in a buffer, with a builder to record what it calls.
#pragma once
#include "slot.h"

typedef struct {
    picache_builder *builder;
    size_t at;
    uint8_t bytes[2048];
} assembler;

static inline void put(assembler *to, const void *bytes, size_t len) {
    CHECK(len <= sizeof to->bytes - to->at);
    memcpy(to->bytes + to->at, bytes, len);
    to->at += len;
}
#define PUT(to, array) put(to, array, sizeof array)

static inline void put_bytes(assembler *to, picache_bytes bytes) { put(to, bytes.start, bytes.len); }

static inline assembler new_assembler(const picache_engine *engine, uint32_t flags) {
    assembler made = {0};
    OK(picache_builder_new(engine, flags, &made.builder));
    put_bytes(&made, picache_landing_pad());
    return made;
}

static inline void put_call(assembler *to, const picache_site *site) {
    picache_bytes bytes;
    OK(picache_builder_call(to->builder, site, to->at, &bytes));
    put_bytes(to, bytes);
}

// Gives the number of bytes.
static inline size_t put_slot(assembler *to, const picache_site *site, const picache_slot_options *options) {
    picache_bytes bytes;
    OK(picache_builder_slot(to->builder, site, to->at, options, &bytes));
    put_bytes(to, bytes);
    return bytes.len;
}

static inline picache_label new_label(assembler *to) {
    picache_label label;
    OK(picache_builder_label(to->builder, &label));
    return label;
}

// Gives the label of its target, which is not bound yet.
static inline picache_label put_watchpoint(assembler *to, const picache_watch *watch) {
    picache_label target = new_label(to);
    picache_bytes bytes;
    OK(picache_builder_watchpoint(to->builder, watch, to->at, target, &bytes));
    put_bytes(to, bytes);
    return target;
}

static inline picache_built_code *finish(assembler *from) {
    picache_built_code *code;
    OK(picache_builder_finish(from->builder, from->bytes, from->at, &code));
    return code;
}

static inline uintptr_t start_of(const picache_built_code *code) {
    uintptr_t start;
    OK(picache_built_code_start(code, &start));
    return start;
}

static inline uint64_t run(const picache_built_code *code, uint64_t receiver) {
    return ((method *)start_of(code))(receiver, 0);
}
