// An inline slot whose argument, result and scratch registers all differ from its family's.
#include "foreign.h"
#include "slot.h"

// The family has its result in register 2. The slot has its receiver in register 8, and its result in
// register 0, which must not be taken for the default. Two of the family's scratch registers hold 100
// and 200 across the slot, and the function adds them to the result.
enum { FAMILY_RESULT = 2, RECEIVER = 8, KEPT = 300, SLOT_LEN = 160 };

#ifdef _WIN32
#define FIRST_ARGUMENT "%rcx"
#else
#define FIRST_ARGUMENT "%rdi"
#endif

#ifdef __x86_64__
static const uint8_t scratch[] = {PICACHE_RCX, PICACHE_R9};
__asm__(".text\n"
        ".balign 16\n"
        "get_field: sub $40, %rsp\n"
        "mov " FIRST_ARGUMENT ", %r8\n"
        "xor " FIRST_ARGUMENT ", " FIRST_ARGUMENT "\n"
        "mov $100, %r10d\n"
        "mov $200, %r11d\n"
        ".balign 8\n"
        "slot_gate: .byte 0xe9, 0, 0, 0, 0\n"
        ".fill 155, 1, 0xcc\n"
        "1: add %r10, %rax\n"
        "add %r11, %rax\n"
        "add $40, %rsp\n"
        "ret\n"
        "slot_fallback: mov %r8, " FIRST_ARGUMENT "\n"
        ".balign 8\n"
        "fallback_call: call get_field\n"
        "lea 1000(%rdx), %rax\n"
        "mov $100, %r10d\n"
        "mov $200, %r11d\n"
        "jmp 1b\n");
#else
static const uint8_t scratch[] = {PICACHE_X3, PICACHE_X4, PICACHE_X5, PICACHE_X16, PICACHE_X17};
__asm__(".text\n"
        ".balign 16\n"
        "get_field: hint 34\n"
        "stp x29, x30, [sp, -16]!\n"
        "mov x8, x0\n"
        "mov x0, 0\n"
        "mov x9, 100\n"
        "mov x10, 200\n"
        "slot_gate: b slot_fallback\n"
        ".fill 39, 4, 0\n"
        "1: add x0, x0, x9\n"
        "add x0, x0, x10\n"
        "ldp x29, x30, [sp], 16\n"
        "ret\n"
        "slot_fallback: mov x0, x8\n"
        "fallback_call: bl get_field\n"
        "add x0, x2, 1000\n"
        "mov x9, 100\n"
        "mov x10, 200\n"
        "b 1b\n");
#endif
uint64_t get_field(uint64_t receiver) LOCAL(get_field);
void slot_gate(void) LOCAL(slot_gate);
void slot_fallback(void) LOCAL(slot_fallback);
void fallback_call(void) LOCAL(fallback_call);

// An object's key is the index of the word that has its field.
static void find_field(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    OK(picache_miss_answer(miss, ACTION(FIELD64, .offset = 8 * (int32_t)question->key)));
}

int main(void) {
    picache_engine *engine = new_engine(NULL);
    picache_convention *convention = SIZED(convention, .result_in = PICACHE_IN_REGISTER, .result = FAMILY_RESULT);
    picache_site *site = new_site(FAMILY(engine, .resolver = find_field, .convention = convention), 100, NULL);
    picache_slot_options *options =
        SIZED(slot_options, .arguments = (uint8_t[]){RECEIVER}, .arguments_len = 1, .scratch = scratch,
              .scratch_len = LEN(scratch), .result_in = PICACHE_IN_REGISTER, .result = 0);

    uintptr_t gate = (uintptr_t)slot_gate, branch = (uintptr_t)fallback_call;
    picache_slot *slot;
    picache_attachment *attachment;
    int writes = 0;
    OK(picache_site_attach_slot_foreign_with(site, gate, SLOT_LEN, (uintptr_t)slot_fallback, write_text, &writes,
                                             options, &slot));
    OK(picache_site_attach_foreign(site, branch, write_text, &writes, &attachment));
    OK(picache_engine_publish(engine, gate, branch + 8 - gate));

    uint64_t first[] = {1, 11, 0}, second[] = {2, 0, 22};
    CHECK(get_field((uintptr_t)first) == 11 + KEPT + BY_FALLBACK);
    CHECK(get_field((uintptr_t)first) == 11 + KEPT);
    CHECK(get_field((uintptr_t)second) == 22 + KEPT + BY_FALLBACK);
    reclaim(engine);
    CHECK(get_field((uintptr_t)first) == 11 + KEPT && get_field((uintptr_t)second) == 22 + KEPT);
    picache_slot_free(slot);
    picache_attachment_free(attachment);
}
