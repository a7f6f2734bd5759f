// Code memory, attached calls, reclamation, and a null receiver caught by signal.
#define _GNU_SOURCE
#include <signal.h>
#include <ucontext.h>

#include "emit.h"
#include "foreign.h"

static picache_engine *engine;
static picache_family *family;

// Not one of PICACHE_SEQUENCE_*.
enum { IN_PLACE };

static picache_status sequence(uint32_t kind, size_t at, uint8_t *bytes, size_t room, size_t *len, size_t *branch) {
    return kind == IN_PLACE ? picache_family_tail_call(family, at, bytes, room, len, branch)
                            : picache_sequence(kind, at, bytes, room, len, branch);
}

static void attached(uint32_t kind) {
    picache_site *site = new_site(family, 100, NULL);
    picache_code *code;
    uint8_t bytes[32];
    size_t at, len, branch;
    OK(kind == IN_PLACE ? picache_code_new_packed(engine, 64, &code) : picache_code_new(engine, 64, &code));
    OK(picache_sequence(PICACHE_SEQUENCE_LANDING_PAD, 0, bytes, sizeof bytes, &at, NULL));
    OK(picache_code_write(code, 0, bytes, at));
    if (kind == PICACHE_SEQUENCE_CALL) {
        OK(picache_code_write(code, at, prologue, sizeof prologue));
        at += sizeof prologue;
    }
    FAILS(BUFFER_TOO_SMALL, "needs", sequence(kind, at, NULL, 0, &len, NULL));
    OK(sequence(kind, at, bytes, len, &len, &branch));
    OK(picache_code_write(code, at, bytes, len));
    OK(picache_code_write(code, at + len, epilogue, sizeof epilogue));

    picache_attachment *attachment, *refused;
    FAILS(NOT_A_CALL, "no direct call", picache_site_attach(site, code, 0, &refused));
    OK(picache_site_attach(site, code, at + branch, &attachment));
    FAILS(ALREADY_ATTACHED, "attached", picache_site_attach(site, code, at + branch, &refused));
    FAILS(ALREADY_ATTACHED, "attached", picache_code_write(code, at, bytes, len));
    FAILS(OUT_OF_RANGE, "end", picache_code_write(code, SIZE_MAX, bytes, len));
    OK(picache_code_publish(code));

    uintptr_t start;
    OK(picache_code_start(code, &start));
    questions = 0;
    for (uint64_t i = 0; i < 6; i++) CHECK(((method *)start)(OBJECT(i % 3), 0) == 100 + i % 3);
    CHECK(questions == 3 && !picache_engine_is_stub(engine, start));
    CHECK(kind != PICACHE_SEQUENCE_CALL || asked.return_address == start + at + len);
    picache_attachment_free(attachment);
    picache_code_free(code);
    picache_site_free(site);
}

// A tail call as a compiler emits it: a jump with no padding, and no instruction of picache's in front.
static void attached_bare_jump(void) {
    picache_site *site = new_site(family, 100, NULL);
    emitter function = new_function(engine);
    size_t branch = function.at;
    emit(&function, bare_jump, sizeof bare_jump);
    picache_attachment *attachment;
    OK(picache_site_attach(site, function.code, branch, &attachment));
    OK(picache_code_publish(function.code));

    questions = 0;
    for (uint64_t i = 0; i < 6; i++) CHECK(((method *)function.start)(OBJECT(i % 3), 0) == 100 + i % 3);
    CHECK(questions == 3);
    picache_attachment_free(attachment);
    picache_code_free(function.code);
    picache_site_free(site);
}

static void reclaiming(void) {
    picache_epoch *epoch;
    OK(picache_epoch_new(engine, &epoch));
    picache_epoch_free(epoch);
    CHECK(stats_of(engine).code_bytes > 0);
    OK(picache_epoch_new(engine, &epoch));
    OK(picache_engine_reclaim(engine, epoch));
    CHECK(stats_of(engine).code_bytes == 0);
}

static void foreign(void) {
    picache_site *site = new_site(family, 100, NULL);
    int writes = 0;
    picache_attachment *attachment = attach_foreign(engine, site, &writes);
    int before = writes;
    questions = 0;
    for (uint64_t i = 0; i < 4; i++) CHECK(foreign_caller(OBJECT(i % 2)) == 100 + i % 2);
    CHECK(questions == 2 && writes == before + 2);
    picache_attachment_free(attachment);
}

// Makes the faulting call return 404.
static void on_fault(int number, siginfo_t *info, void *context) {
    mcontext_t *m = &((ucontext_t *)context)->uc_mcontext;
    uintptr_t pc, sp;
    if (!picache_engine_is_stub(engine, m->PC) || info->si_addr ||
        !picache_engine_faulting_caller(engine, m->PC, m->SP, m->LINK, &pc, &sp)) {
        _exit(number);
    }
    m->PC = pc, m->SP = sp, m->RESULT = 404;
}

static void null_receiver(void) {
    picache_site *site = new_site(family, 100, NULL);
    CHECK(!sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, NULL));
    CHECK(call(site, 0) == 404 && call(site, OBJECT(1)) == 101 && call(site, 0) == 404);
    uintptr_t pc, sp = (uintptr_t)&pc;
    CHECK(!picache_engine_faulting_caller(engine, (uintptr_t)on_fault, sp, 0, &pc, &sp));
    CHECK(!picache_engine_faulting_caller(engine, entry_of(site), sp, 0, NULL, &sp));
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .context = NULL);
    attached(PICACHE_SEQUENCE_CALL);
    attached(IN_PLACE);
    attached_bare_jump();
    reclaiming();
    foreign();
    null_receiver();
}
