// Races the send instruction in C, for one build of a cell: `sends peek` or `sends lookup`.
//
// suite/interpreter/in_c.rs writes the workload to standard input, as 64-bit words. Each line of
// output is a round: our time, then each peer's, in nanoseconds per call.

#define _POSIX_C_SOURCE 200809L

#include <picache.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "peers.h"
#include "vm.h"

enum { MOST_SIDES = 3 };

typedef struct {
    size_t rounds, passes, degree, sites, calls;
    uint64_t sum;
    uint32_t *selectors;
    const object **receivers;
} workload;

typedef struct {
    pass pass;
    void *instructions;
} side;

COLD _Noreturn void fail(const char *why) {
    fprintf(stderr, "sends.c: %s\n", why);
    exit(1);
}

INLINE void must(picache_status status) {
    if (UNLIKELY(status != PICACHE_OK)) fail(picache_last_error());
}

typedef struct {
    picache_site *site;
} send;

INLINE method lookup_find(const send *instruction, uint32_t class) {
    picache_action action;
    must(picache_site_lookup(instruction->site, class, &action));
    return (method){(code)action.code, action.word};
}

INLINE method peek_find(const send *instruction, uint32_t class) {
    picache_action action;
    if (!picache_site_peek(instruction->site, class, &action)) {
        return lookup_find(instruction, class);
    }
    return (method){(code)action.code, action.word};
}

DEFINE_PASS(peek_pass, send, peek_find)
DEFINE_PASS(lookup_pass, send, lookup_find)
DEFINE_PASS(one_entry_pass, one_entry, one_entry_find)
DEFINE_PASS(ways_kept_pass, ways, ways_kept_find)
DEFINE_PASS(ways_skipped_pass, ways, ways_skipped_find)

// Nothing is freed, since the process ends with the race.
static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("out of memory");
    return memory;
}

static uint64_t read_word(void) {
    uint64_t word;
    if (fread(&word, sizeof word, 1, stdin) != 1) fail("the workload is cut short");
    return word;
}

static workload read_workload(void) {
    workload work;
    work.rounds = read_word();
    work.passes = read_word();
    work.degree = read_word();
    work.sites = read_word();
    work.calls = read_word();
    work.sum = read_word();
    for (size_t n = 0; n < CLASSES; n++) {
        heap[n].class = (uint32_t)read_word();
        heap[n].field = (uint32_t)read_word();
    }
    work.selectors = allocate(work.sites, sizeof *work.selectors);
    for (size_t n = 0; n < work.sites; n++) work.selectors[n] = (uint32_t)read_word();
    work.receivers = allocate(work.calls, sizeof *work.receivers);
    for (size_t n = 0; n < work.calls; n++) work.receivers[n] = &heap[read_word()];
    return work;
}

static void answer(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    method found = resolve((uint32_t)question->selector, (uint32_t)question->key);
    picache_action action = {
        .kind = PICACHE_ACTION_CALL_WITH, .code = (uintptr_t)found.code, .word = found.data};
    must(picache_miss_answer(miss, &action));
}

static send *new_sends(const workload *work) {
    picache_engine *engine;
    must(picache_engine_new_for_lookups(NULL, &engine));
    picache_family_options options = {.size = sizeof options, .resolver = answer};
    picache_family *family;
    must(picache_family_new(engine, &options, &family));
    send *sends = allocate(work->sites, sizeof *sends);
    for (size_t n = 0; n < work->sites; n++) {
        must(picache_site_new(family, work->selectors[n], NULL, &sends[n].site));
    }
    return sends;
}

static one_entry *new_one_entries(const workload *work) {
    one_entry *caches = allocate(work->sites, sizeof *caches);
    for (size_t n = 0; n < work->sites; n++) caches[n].selector = work->selectors[n];
    return caches;
}

static ways *new_ways(const workload *work) {
    ways *caches = allocate(work->sites, sizeof *caches);
    for (size_t n = 0; n < work->sites; n++) caches[n].selector = work->selectors[n];
    return caches;
}

// Every site meets its classes in one order. The way that hits then foretells the callee, which
// halves a data cache's time.
static void link_sites(const workload *work, side runner) {
    const object **lap = allocate(work->sites, sizeof *lap);
    for (size_t class = 0; class < work->degree; class++) {
        for (size_t n = 0; n < work->sites; n++) lap[n] = &heap[class];
        runner.pass(runner.instructions, work->sites, lap, work->sites);
    }
}

static void checked_pass(const workload *work, side runner) {
    uint64_t sum = runner.pass(runner.instructions, work->sites, work->receivers, work->calls);
    if (sum != work->sum) fail("a wrong method ran");
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static double time_round(const workload *work, side runner) {
    // Short passes would feel what the last side evicted.
    if (work->passes > 1) checked_pass(work, runner);
    int64_t start = now();
    for (size_t n = 0; n < work->passes; n++) checked_pass(work, runner);
    return (double)(now() - start) / (double)(work->passes * work->calls);
}

int main(int argc, char **argv) {
    bool peeks = argc == 2 && strcmp(argv[1], "peek") == 0;
    if (!peeks && (argc != 2 || strcmp(argv[1], "lookup") != 0)) fail("say peek or lookup");
    workload work = read_workload();

    side sides[MOST_SIDES] = {{peeks ? peek_pass : lookup_pass, new_sends(&work)}};
    size_t count = 1;
    if (work.degree == 1) {
        sides[count++] = (side){one_entry_pass, new_one_entries(&work)};
    } else {
        sides[count++] = (side){ways_kept_pass, new_ways(&work)};
        sides[count++] = (side){ways_skipped_pass, new_ways(&work)};
    }
    for (size_t n = 0; n < count; n++) {
        link_sites(&work, sides[n]);
        checked_pass(&work, sides[n]);
    }

    for (size_t round = 0; round < work.rounds; round++) {
        double times[MOST_SIDES];
        for (size_t turn = 0; turn < count; turn++) {
            size_t n = (round + turn) % count;
            times[n] = time_round(&work, sides[n]);
        }
        for (size_t n = 0; n < count; n++) printf("%f ", times[n]);
        putchar('\n');
    }
    return 0;
}
