// Inline slots, in the engine's memory and in the program's own text.
#define _GNU_SOURCE
#include <signal.h>
#include <ucontext.h>

#include "foreign.h"
#include "slot.h"

enum { TEXT_SLOT_LEN = 96 };
__asm__(".pushsection .text\n"
        ".balign 16\n"
        "text_method:\n"
#ifdef __x86_64__
        "push %rax\n"
        "text_gate: .byte 0xe9, 0, 0, 0, 0\n"
        ".fill 91, 1, 0xcc\n"
        "1: pop %rcx\n"
        "ret\n"
        ".balign 8\n"
        "text_fallback: call text_method\n"
        "jmp 1b\n"
#else
        "hint 34\n"
        "stp x29, x30, [sp, -16]!\n"
        "text_gate: b text_fallback\n"
        ".fill 23, 4, 0\n"
        "1: ldp x29, x30, [sp], 16\n"
        "ret\n"
        "text_fallback: bl text_method\n"
        "b 1b\n"
#endif
        ".popsection");
uint64_t text_method(uint64_t, uint64_t) LOCAL(text_method);
void text_gate(void) LOCAL(text_gate);
void text_fallback(void) LOCAL(text_fallback);

static picache_engine *engine;
static picache_family *family;
static picache_action action;
static volatile uint64_t faulted_site, faulted_word;

// Makes the faulting send return 404. The fallback would only fault again.
static size_t to_end;
static void on_fault(int number, siginfo_t *info, void *context) {
    mcontext_t *m = &((ucontext_t *)context)->uc_mcontext;
    uint64_t site, word;
    uintptr_t fallback;
    if (info->si_addr || !picache_engine_faulting_slot(engine, m->PC, &site, &word, &fallback)) _exit(number);
    faulted_site = site, faulted_word = word;
    m->PC = fallback - to_end, m->RESULT = 404;
}

static void exercise(picache_site *site, picache_slot *slot, method *send) {
    action.offset = 8;
    CHECK(!is_armed(slot) && send(OBJECT(1, 11), 0) == 11);
    CHECK(is_armed(slot) && send(OBJECT(1, 12), 0) == 12);
    uint64_t id;
    OK(picache_site_id(site, &id));
    CHECK(send(0, 0) == 404 && faulted_site == id && faulted_word == 43);

    OK(picache_family_invalidate(family, SCOPE(KEY, .key = 1), NULL, NULL));
    CHECK(!is_armed(slot));
    // A thread could still be in the old body, so the new one waits.
    action.offset = 0;
    CHECK(send(OBJECT(1, 13), 0) == 1 && !is_armed(slot));
    reclaim(engine);
    CHECK(is_armed(slot) && send(OBJECT(1, 14), 0) == 1);

    // The body is still right for the first shape, so it stays open. The second takes the fallback.
    CHECK(send(OBJECT(2, 15), 0) == 2 && is_armed(slot));
    reclaim(engine);
    CHECK(is_armed(slot) && send(OBJECT(1, 15), 0) == 1 && send(OBJECT(2, 15), 0) == 2);
    picache_slot_free(slot);
    CHECK(send(OBJECT(1, 16), 0) == 1 && profile_of(site).misses == 3);
}

static void in_our_memory(void) {
    picache_site *site = new_site(family, 100, SIZED(site_options, .user_word = 43));
    uint8_t bytes[256 + 7];
    size_t slot_len, len, branch;
    CHECK(!picache_family_slot_len(family, 1, 0, ACTION(CALL, .code = 8), &slot_len) && slot_len == 0);
    action.offset = 8;
    CHECK(!picache_family_slot_len(family, 1, 0, &action, &slot_len) && slot_len > 0);

    emitter to = new_function(engine);
    emit(&to, prologue, sizeof prologue);
    FAILS(OUT_OF_RANGE, "length", picache_slot_sequence(0, to.at, bytes, sizeof bytes, &len, NULL));
    FAILS(OUT_OF_RANGE, "length", picache_slot_sequence(260, to.at, bytes, sizeof bytes, &len, NULL));
    FAILS(BUFFER_TOO_SMALL, "needs", picache_slot_sequence(slot_len, to.at, NULL, 0, &len, NULL));
    OK(picache_slot_sequence(slot_len, to.at, bytes, len, &len, &branch));
    CHECK(len == branch + slot_len);
    size_t gate = to.at + branch;
    emit(&to, bytes, len);
    emit(&to, epilogue, sizeof epilogue);
    size_t fallback = to.at, call_at = emit_sequence(&to, PICACHE_SEQUENCE_CALL);
    emit(&to, epilogue, sizeof epilogue);

    picache_slot *slot, *refused;
    picache_attachment *attachment;
    FAILS(INVALID_GATE, "not a direct jump", picache_site_attach_slot(site, to.code, 0, 8, fallback, &refused));
    FAILS(INVALID_GATE, "itself", picache_site_attach_slot(site, to.code, gate, slot_len, gate, &refused));
    FAILS(OUT_OF_RANGE, "end", picache_site_attach_slot(site, to.code, gate, SIZE_MAX, fallback, &refused));
    FAILS(OUT_OF_RANGE, "end", picache_site_attach_slot(site, to.code, SIZE_MAX, 8, fallback, &refused));
    OK(picache_site_attach_slot(site, to.code, gate, slot_len, fallback, &slot));
    FAILS(ALREADY_ATTACHED, "attached", picache_site_attach_slot(site, to.code, gate, slot_len, fallback, &refused));
    OK(picache_site_attach(site, to.code, call_at, &attachment));
    OK(picache_code_publish(to.code));
    CHECK(picache_engine_faulting_slot(engine, to.start + gate, NULL, NULL, NULL));
    CHECK(!picache_engine_faulting_slot(engine, to.start + gate + slot_len, NULL, NULL, NULL));

    to_end = fallback - (gate + slot_len);
    exercise(site, slot, (method *)to.start);
    picache_attachment_free(attachment);
    picache_code_free(to.code);
}

static size_t longest_write;
static void write_and_measure(void *writes, uintptr_t address, size_t len, const picache_patch *patch) {
    if (len > longest_write) longest_write = len;
    write_text(writes, address, len, patch);
}

static void in_foreign_memory(void) {
    picache_site *site = new_site(family, 200, SIZED(site_options, .user_word = 43));
    uintptr_t gate = (uintptr_t)text_gate, fallback = (uintptr_t)text_fallback;
    picache_slot *slot;
    picache_attachment *attachment;
    int writes = 0;
    OK(picache_site_attach_slot_foreign(site, gate, TEXT_SLOT_LEN, fallback, write_and_measure, &writes, &slot));
    OK(picache_site_attach_foreign(site, fallback, write_text, &writes, &attachment));
    OK(picache_engine_publish(engine, gate, fallback + 8 - gate));
    to_end = fallback - (gate + TEXT_SLOT_LEN);
    exercise(site, slot, text_method);
    CHECK(longest_write > 4);
    picache_attachment_free(attachment);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .resolver = fixed, .context = &action);
    action.kind = new_handler(family, OPS(PICACHE_FIELD_BASE(), PICACHE_OFFSET(), PICACHE_ADD(0, 1),
                                          PICACHE_LOAD64(2, 0), PICACHE_RETURN(3)));
    CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL));
    in_our_memory();
    in_foreign_memory();
}
