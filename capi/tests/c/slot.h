// A function in the engine's memory that is one send through an inline slot, and helpers for slots.
#pragma once
#include "emit.h"

#define MAY_CALL SIZED(slot_options, .flags = PICACHE_SLOT_MAY_CALL)

// The fallback adds this to its result, so that a test can tell which way a send went.
enum { BY_FALLBACK = 1000 };
#ifdef __x86_64__
static const uint8_t mark_result[] = {0x48, 0x05, 0xe8, 0x03, 0, 0}; // add rax, 1000
#else
static const uint32_t mark_result[] = {0x910fa000}; // add x0, x0, 1000
#endif

typedef struct {
    picache_code *code;
    method *send;
    // The offsets in `code` of the slot and of its fallback, which is out of line.
    size_t gate, fallback;
    // The addresses that follow the slot and the fallback's call.
    uintptr_t slot_end, call_end;
    picache_slot *slot;
    picache_attachment *attachment;
} sender;

// Emits the function and attaches its call, but not its slot.
static inline sender emit_sender(const picache_engine *engine, const picache_site *site, size_t slot_len) {
    emitter to = new_function(engine);
    sender made = {.code = to.code, .send = (method *)to.start};
    uint8_t bytes[256 + 7];
    size_t len, branch;
    emit(&to, prologue, sizeof prologue);
    OK(picache_slot_sequence(slot_len, to.at, bytes, sizeof bytes, &len, &branch));
    made.gate = to.at + branch;
    emit(&to, bytes, len);
    made.slot_end = to.start + to.at;
    emit(&to, epilogue, sizeof epilogue);

    made.fallback = to.at;
    size_t call_at = emit_sequence(&to, PICACHE_SEQUENCE_CALL);
    made.call_end = to.start + to.at;
    emit(&to, mark_result, sizeof mark_result);
    emit(&to, epilogue, sizeof epilogue);
    OK(picache_site_attach(site, to.code, call_at, &made.attachment));
    return made;
}

static inline sender new_sender(const picache_engine *engine, const picache_site *site, size_t slot_len,
                                const picache_slot_options *options) {
    sender made = emit_sender(engine, site, slot_len);
    OK(picache_site_attach_slot_with(site, made.code, made.gate, slot_len, made.fallback, options, &made.slot));
    OK(picache_code_publish(made.code));
    return made;
}

static inline void free_sender(sender *it) {
    picache_slot_free(it->slot);
    picache_attachment_free(it->attachment);
    picache_code_free(it->code);
}

static inline bool is_armed(const picache_slot *slot) {
    bool armed;
    OK(picache_slot_is_armed(slot, &armed));
    return armed;
}

static inline size_t slot_len_of(const picache_site *site, const picache_slot_options *options) {
    size_t len;
    OK(picache_site_slot_len(site, options, &len));
    return len;
}

static inline size_t cold_slot_len(const picache_family *family, const picache_action *like,
                                   const picache_slot_options *options) {
    size_t len;
    OK(picache_family_cold_slot_len(family, like, options, &len));
    return len;
}

// The tests have one thread, which is at a safepoint here.
static inline void reclaim(picache_engine *engine) {
    picache_epoch *epoch;
    OK(picache_epoch_new(engine, &epoch));
    OK(picache_engine_reclaim(engine, epoch));
}
