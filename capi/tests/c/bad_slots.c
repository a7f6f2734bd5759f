// Slot options that are malformed or impossible.
#include "foreign.h"
#include "slot.h"

enum { SLOT_LEN = 64 };
#ifdef __x86_64__
enum { RESERVED = PICACHE_RSP, BASE = PICACHE_RBX, FAMILY_SCRATCH = PICACHE_R10 };
#else
enum { RESERVED = PICACHE_X18, BASE = PICACHE_X19, FAMILY_SCRATCH = PICACHE_X9 };
#endif

static picache_engine *engine;
static picache_family *family;
static picache_site *site;
static sender function;
static picache_slot *slot;
static size_t len;
static int writes;

// Each function that takes options refuses these with `error`, and with `text` in its message.
#define REFUSES(error, text, options)                                                                        \
    do {                                                                                                     \
        uintptr_t start = (uintptr_t)function.send;                                                          \
        FAILS(error, text, picache_site_slot_len(site, options, &len));                                      \
        FAILS(error, text, picache_family_cold_slot_len(family, ACTION(CONSTANT, ), options, &len));         \
        FAILS(error, text, picache_site_attach_slot_with(site, function.code, function.gate, SLOT_LEN,       \
                                                         function.fallback, options, &slot));                \
        FAILS(error, text, picache_site_attach_slot_foreign_with(site, start + function.gate, SLOT_LEN,      \
                                                                 start + function.fallback, write_text,      \
                                                                 &writes, options, &slot));                  \
        CHECK(!slot && !writes);                                                                             \
    } while (0)
#define OPTIONS(...) SIZED(slot_options, __VA_ARGS__)
#define REGISTERS(field, ...) .field = (uint8_t[]){__VA_ARGS__}, .field##_len = LEN(((uint8_t[]){__VA_ARGS__}))
#define RESULT_IN(number) .result_in = PICACHE_IN_REGISTER, .result = number

static void malformed(void) {
    REFUSES(INVALID_ARGUMENT, "`options->size`", &(picache_slot_options){0});
    REFUSES(INVALID_ARGUMENT, "not a known slot flag", OPTIONS(.flags = 1u << 31));
    REFUSES(INVALID_ARGUMENT, "reserved", OPTIONS(.reserved = 1));
    REFUSES(INVALID_ARGUMENT, "`arguments` is null", OPTIONS(.arguments_len = 1));
    REFUSES(INVALID_ARGUMENT, "`scratch` is null", OPTIONS(.scratch_len = 1));
    REFUSES(INVALID_ARGUMENT, "not a known place", OPTIONS(.result_in = PICACHE_IN_ARG));
    REFUSES(OUT_OF_RANGE, "register", OPTIONS(RESULT_IN(256)));
    struct {
        picache_slot_options options;
        uint64_t later[8];
    } newer = {{.size = sizeof newer}, {[7] = 1}};
    REFUSES(NEWER_OPTION, "`options`", &newer.options);
    FAILS(INVALID_ARGUMENT, "not a known", picache_family_cold_slot_len(family, ACTION(NONE, ), NULL, &len));
}

static void impossible_registers(void) {
    REFUSES(INVALID_CONVENTION, "may call", OPTIONS(.flags = PICACHE_SLOT_MAY_CALL, RESULT_IN(0)));
    REFUSES(INVALID_CONVENTION, "reserved", OPTIONS(RESULT_IN(RESERVED)));
    REFUSES(INVALID_CONVENTION, "does not exist", OPTIONS(REGISTERS(arguments, 1, 200)));
    REFUSES(INVALID_CONVENTION, "the base", OPTIONS(RESULT_IN(BASE)));
    REFUSES(INVALID_CONVENTION, "argument and scratch", OPTIONS(REGISTERS(arguments, 1, FAMILY_SCRATCH)));
    REFUSES(INVALID_CONVENTION, "twice", OPTIONS(REGISTERS(scratch, 10, 11, 10)));
    REFUSES(INVALID_CONVENTION, "too few", OPTIONS(REGISTERS(scratch, 10)));
    REFUSES(INVALID_CONVENTION, "argument of a key", OPTIONS(REGISTERS(arguments, 1)));
#ifdef __aarch64__
    REFUSES(INVALID_CONVENTION, "must be scratch", OPTIONS(REGISTERS(scratch, 9, 10, 11, 12, 13)));
    REFUSES(INVALID_CONVENTION, "cannot carry", OPTIONS(RESULT_IN(17)));
#endif
}

static void fallback_in_line(void) {
    size_t gate = function.gate, end = gate + SLOT_LEN;
    FAILS(INVALID_GATE, "out of line",
          picache_site_attach_slot_with(site, function.code, gate, SLOT_LEN, end, MAY_CALL, &slot));
    FAILS(INVALID_GATE, "out of line",
          picache_site_attach_slot_with(site, function.code, gate, SLOT_LEN, end, OPTIONS(RESULT_IN(2)), &slot));
}

static void no_machine_code(void) {
    picache_engine *for_lookups = new_engine(SIZED(engine_options, .flags = PICACHE_ENGINE_LOOKUP_ONLY));
    picache_family *lookups = FAMILY(for_lookups, .context = NULL);
    picache_site *looked_up = new_site(lookups, 100, NULL);
    FAILS(LOOKUP_ONLY, "lookup-only", picache_site_slot_len(looked_up, NULL, &len));
    FAILS(LOOKUP_ONLY, "lookup-only", picache_family_cold_slot_len(lookups, ACTION(CONSTANT, ), NULL, &len));
    CHECK(!picache_site_return_addresses(looked_up, NULL, 0, &len) && len == 0);
}

int main(void) {
    engine = new_engine(NULL);
    // The receiver is the second argument, so a slot must name two.
    picache_step key[] = {PICACHE_KEY_ARG(1), PICACHE_KEY_LOAD64(0)};
    family = FAMILY(engine, .key = key, .key_len = LEN(key),
                    .convention = SIZED(convention, .base_in = PICACHE_IN_REGISTER, .base = BASE));
    site = new_site(family, 100, NULL);
    function = emit_sender(engine, site, SLOT_LEN);
    malformed();
    impossible_registers();
    fallback_in_line();
    no_machine_code();

    // No refusal has taken the bytes, and two arguments may share a register.
    OK(picache_site_attach_slot_with(site, function.code, function.gate, SLOT_LEN, function.fallback,
                                     OPTIONS(REGISTERS(arguments, 1, 1)), &slot));
}
