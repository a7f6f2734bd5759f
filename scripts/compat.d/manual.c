// The VM that the C manual's code declares and leaves to the reader, so that the code can run.
#include "manual.h" // Every C block of the release's manual.

#include "check.h"

enum { SIZE = 100, USER_WORD = 7 };

struct vm {
    uint64_t (*method)(uint64_t);
    int resolutions, deoptimisations, safepoints;
};

static uint64_t twice(uint64_t receiver) { return 2 * receiver; }
static uint64_t thrice(uint64_t receiver) { return 3 * receiver; }

uintptr_t vm_find(vm *machine, uint64_t selector, uint64_t class_word) {
    machine->resolutions++;
    return selector == SIZE && class_word == SMALL_INTEGER ? (uintptr_t)machine->method : 0;
}

_Noreturn void vm_throw(vm *machine, const char *message) {
    (void)machine;
    fprintf(stderr, "the manual's VM threw: %s\n", message);
    exit(1);
}

void vm_deoptimise(void *machine, uint64_t site_id, uint64_t user_word) {
    (void)site_id;
    CHECK(user_word == USER_WORD);
    ((vm *)machine)->deoptimisations++;
}

void vm_safepoint(vm *machine) { machine->safepoints++; }

int main(void) {
    vm machine = {.method = twice};
    picache_engine *engine;
    picache_family *methods;
    OK(picache_engine_new(NULL, &engine));
    OK(describe(engine, &machine, &methods));
    picache_site_options options = {.size = sizeof options, .user_word = USER_WORD};
    picache_site *site = new_site(methods, SIZE, &options);
    CHECK(send(&machine, site, 5, SMALL_INTEGER) == 10);

    picache_code *code;
    picache_attachment *attachment;
    size_t at = 0;
    OK(picache_code_new(engine, 64, &code));
    OK(emit_send(code, &at, site, &attachment));
    CHECK(at > 0 && stats_of(engine).links == 1);

    machine.method = thrice;
    OK(redefined(&machine, engine, methods, SIZE));
    CHECK(((uint64_t (*)(uint64_t))entry_of(site))(5) == 15);
    CHECK(machine.resolutions == 2 && machine.deoptimisations == 1 && machine.safepoints == 1);
}
