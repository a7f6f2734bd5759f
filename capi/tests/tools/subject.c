// The VM that the tools look at. Its first argument says what to do.
#define _GNU_SOURCE
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../c/vm.h"

static picache_engine *engine;
static picache_family *family;

#ifdef OWN_JIT
// This VM uses GDB's JIT interface itself, to describe the object file that OWN_JIT names.
struct entry {
    struct entry *next, *previous;
    const char *object;
    uint64_t len;
};
struct {
    uint32_t version, action;
    struct entry *relevant, *first;
} __jit_debug_descriptor = {.version = 1};
void __jit_debug_register_code(void) {}

static void describe_own_code(void) {
    static char object[1 << 16];
    static struct entry entry = {.object = object};
    FILE *file = fopen(OWN_JIT, "rb");
    CHECK(file && (entry.len = fread(object, 1, sizeof object, file)));
    if ((entry.next = __jit_debug_descriptor.first)) entry.next->previous = &entry;
    __jit_debug_descriptor.first = __jit_debug_descriptor.relevant = &entry;
    __jit_debug_descriptor.action = 1;
    __jit_debug_register_code();
}
#else
static void describe_own_code(void) {}
#endif

static void start(const picache_engine_options *options) {
    engine = new_engine(options);
    OK(picache_engine_patching(engine));
    family = FAMILY(engine, .flags = 0);
    OK(picache_family_name_key(family, 1, "Circle"));
    OK(picache_family_name_key(family, 2, "Square"));
}

uint64_t stepped_call(uintptr_t entry, uint64_t receiver) { return ((method *)entry)(receiver, 0); }

// The calls with one key after which a polymorphic site leaves the cold stub for a stub of its own.
enum { COLD_CALLS = 128 };

// gdb stops here, by when the site's own stub has a name to break at.
void last_call(const picache_site *site) { CHECK(call(site, OBJECT(2)) == 12); }

static void make_hot(const picache_site *site, uint64_t key) {
    for (int i = 0; i <= COLD_CALLS; i++) CHECK(call(site, OBJECT(key)) == 10 + key);
}

// A hit, a miss and a hit in the cold stub to step through, and a hit for a breakpoint.
static void be_debugged(void) {
    start(SIZED(engine_options, .flags = PICACHE_ENGINE_GDB));
    OK(picache_family_name_selector(family, 10, "area"));
    picache_site *site = new_site(family, 10, NULL);
    CHECK(call(site, OBJECT(1)) == 11);
    describe_own_code();
    CHECK(stepped_call(entry_of(site), OBJECT(1)) == 11);
    CHECK(stepped_call(entry_of(site), OBJECT(2)) == 12);
    CHECK(stepped_call(entry_of(site), OBJECT(2)) == 12);
    make_hot(site, 2);
    last_call(site);
}

// A class is its itable. Ours is the last interface, so nearly all the time goes to the stub's search.
enum { ROWS = 4096, INTERFACE = 2 };
static uint64_t itable[ROWS + 1][2];

static void spin(const picache_site *site) {
    // The rows from the second on are another class, which makes the site megamorphic.
    for (clock_t end = clock() + CLOCKS_PER_SEC / 20; clock() < end;)
        for (int i = 0; i < 100; i++) call(site, OBJECT((uintptr_t)itable[i % 2]));
}

// Runs a stub, frees it, and runs another in its place. A child then runs that one too.
static void be_profiled(const picache_engine_options *options) {
    static method *slots[] = {second_argument};
    for (int row = 0; row < ROWS; row++) itable[row][0] = INTERFACE + ROWS - 1 - row;
    itable[ROWS - 1][1] = (uintptr_t)slots;
    start(options);
    family = FAMILY(engine, .tables = SIZED(tables, .itable = PICACHE_TABLE_INLINE));
    picache_site *site = new_site(family, 10,
        SIZED(site_options, .limit = 1, .fallback = PICACHE_FALLBACK_ITABLE, .interface_word = INTERFACE));
    OK(picache_family_name_selector(family, 10, "first"));
    spin(site);

    picache_epoch *epoch;
    OK(picache_site_reset(site, NULL, NULL));
    OK(picache_epoch_new(engine, &epoch));
    OK(picache_engine_reclaim(engine, epoch));
    OK(picache_family_name_selector(family, 10, "second\nline"));
    spin(site);

    printf("%d\n", getpid());
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        spin(site);
        exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    printf("%d\n", child);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    if (!strcmp(arguments[1], "gdb")) {
        be_debugged();
    } else if (!strcmp(arguments[1], "jitdump")) {
        be_profiled(SIZED(engine_options, .jitdump = "."));
    } else if (!strcmp(arguments[1], "perf-map")) {
        be_profiled(SIZED(engine_options, .flags = PICACHE_ENGINE_PERF_MAP));
    } else {
        start(NULL);
        picache_site *site = new_site(family, 10, NULL);
        for (uint64_t key = 0; key < 20; key++) make_hot(site, key);
    }
}
