// Compressed pointers, whose base every caller has in a register.
#include "foreign.h"
#include "slot.h"

#ifdef __x86_64__
enum { BASE = 3, RESERVED = 4, SCRATCH = 11 };
#else
enum { BASE = 19, RESERVED = 18, SCRATCH = 11 };
#endif

// Calls `send(receiver)` with `base` in the register BASE.
uint64_t call_with_base(uint64_t receiver, method *send, const void *base) LOCAL(call_with_base);
__asm__(".text\n"
        ".balign 16\n"
        "call_with_base:\n"
#ifdef _WIN32
        "push %rbx\n"
        "sub $32, %rsp\n"
        "mov %r8, %rbx\n"
        "call *%rdx\n"
        "add $32, %rsp\n"
        "pop %rbx\n"
#elif defined(__x86_64__)
        "push %rbx\n"
        "mov %rdx, %rbx\n"
        "call *%rsi\n"
        "pop %rbx\n"
#else
        "hint 34\n"
        "stp x19, x30, [sp, -16]!\n"
        "mov x19, x2\n"
        "blr x1\n"
        "ldp x19, x30, [sp], 16\n"
#endif
        "ret\n");

static picache_engine *engine;
static object heap[] = {{1, 11}, {2, 22}};
static picache_action get_field = {.kind = PICACHE_ACTION_FIELD64, .offset = 8};

// A site whose receivers are offsets in `heap`.
static picache_site *compressed_site(const picache_convention *convention) {
    picache_step key[] = {PICACHE_KEY_OFFSET((uintptr_t)heap), PICACHE_KEY_LOAD64(0)};
    picache_family *family = FAMILY(engine, .resolver = fixed, .context = &get_field, .key = key,
                                    .key_len = LEN(key), .convention = convention);
    return new_site(family, 100, NULL);
}

#define BASE_IN(number) .base_in = PICACHE_IN_REGISTER, .base = number, .base_address = (uintptr_t)heap

static void keys_use_the_register(void) {
    picache_site *pinned = compressed_site(SIZED(convention, BASE_IN(BASE)));
    sender it = new_sender(engine, pinned, 128, NULL);
    CHECK(call_with_base(0, it.send, heap) == 11 + BY_FALLBACK && call_with_base(0, it.send, heap) == 11);

    // With no such register the code must build the address, which takes more bytes.
    picache_site *plain = compressed_site(NULL);
    CHECK(call(plain, 0) == 11 && slot_len_of(pinned, NULL) < slot_len_of(plain, NULL));

    CHECK(call_with_base(sizeof(object), it.send, heap) == 22 + BY_FALLBACK);
    reclaim(engine);
    CHECK(call_with_base(0, it.send, heap) == 11 && call_with_base(sizeof(object), it.send, heap) == 22);
}

static void refusals(void) {
    picache_family *refused;
#define CONVENTION(...)                                                                                      \
    picache_family_new(engine, SIZED(family_options, .resolver = sum, .convention = SIZED(convention, __VA_ARGS__)), \
                       &refused)
    FAILS(INVALID_ARGUMENT, "not a known place for the base", CONVENTION(.base_in = PICACHE_IN_ARG));
    FAILS(OUT_OF_RANGE, "register", CONVENTION(BASE_IN(256)));
    FAILS(INVALID_CONVENTION, "reserved", CONVENTION(BASE_IN(RESERVED)));
    FAILS(INVALID_CONVENTION, "twice", CONVENTION(BASE_IN(SCRATCH)));
    // Zero is a register too, and has the result.
    FAILS(INVALID_CONVENTION, "the base cannot carry", CONVENTION(BASE_IN(0)));
}

int main(void) {
    engine = new_engine(NULL);
    keys_use_the_register();
    refusals();
}
