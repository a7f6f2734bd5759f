// Threads peek, look up and call through shared sites while one of them invalidates, and they reclaim
// at a safepoint. The program has no data race, so a sanitizer must report nothing. With the argument
// `race` its resolver has one, which ThreadSanitizer must still report.
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>

#include "../c/vm.h"

// What docs/c.md tells a VM to do, when one thread reads data that another's resolver wrote.
#ifdef THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_release(address) ((void)(address))
#define __tsan_acquire(address) ((void)(address))
#endif

enum { THREADS = 3, ROUNDS = 12, LONE_SITES = 32, MOST_METHODS = 1 << 14 };

// The number of keys that each selector's sites see: enough for every state, a hashed table included.
static const uint64_t keys_by_selector[] = {1, 2, 5, 8, 20, 60};
enum { SELECTORS = LEN(keys_by_selector) };

typedef struct {
    uint64_t selector, key;
} method_record;

typedef struct {
    pthread_t thread;
    picache_site *lone_sites[LONE_SITES];
    size_t methods_len;
    method_record methods[MOST_METHODS];
} worker;

static picache_engine *engine;
static picache_family *family;
static picache_site *sites[SELECTORS];
static pthread_barrier_t safepoint;
static worker workers[THREADS];
static _Thread_local worker *self;
static bool should_race;
static volatile int unguarded_count;

static void resolve(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    CHECK(self->methods_len < MOST_METHODS);
    method_record *record = &self->methods[self->methods_len++];
    *record = (method_record){question->selector, question->key};
    __tsan_release(record);
    OK(picache_miss_depends_on(miss, question->key));
    answer(miss, PICACHE_ACTION_CONSTANT, 0, (uintptr_t)record);
}

// It caches nothing, so every thread that asks it runs it.
static void resolve_with_a_race(void *context, const picache_question *question, picache_miss *miss) {
    (void)context, (void)question;
    OK(picache_miss_once(miss));
    answer(miss, PICACHE_ACTION_CONSTANT, 0, (uint64_t)++unguarded_count);
}

static void check_method(uint64_t word, uint64_t selector, uint64_t key) {
    method_record *record = (method_record *)(uintptr_t)word;
    __tsan_acquire(record);
    CHECK(record->selector == selector && record->key == key);
}

static void interpret_send(const picache_site *site, uint64_t selector, uint64_t key) {
    picache_action action;
    if (!picache_site_peek(site, key, &action)) OK(picache_site_lookup(site, key, &action));
    check_method(action.word, selector, key);
}

static void use_selector(uint64_t selector) {
    picache_site *own_site = new_site(family, selector, NULL);
    for (uint64_t key = 0; key < keys_by_selector[selector]; key++) {
        interpret_send(sites[selector], selector, key);
        check_method(call(own_site, OBJECT(key)), selector, key);
        check_method(call(sites[selector], OBJECT(key)), selector, key);
        picache_action action;
        OK(picache_family_lookup(family, selector, key, &action));
        check_method(action.word, selector, key);
    }
    picache_site_free(own_site);
    OK(picache_site_profile(sites[selector], NULL, NULL, SIZED(profile, )));
}

// Each site is alone in its family. So the engine's list of changed families grows inside these misses.
static void miss_in_many_families(picache_site *const *own_sites) {
    for (int i = 0; i < LONE_SITES; i++) interpret_send(own_sites[i], 0, 0);
}

static void *work(void *context) {
    self = context;
    bool is_first = self == &workers[0];
    for (int round = 0; round < ROUNDS; round++) {
        for (uint64_t selector = 0; selector < SELECTORS; selector++) {
            use_selector(selector);
            picache_scope *next = SCOPE(SELECTOR, .selector = (selector + 1) % SELECTORS);
            if (is_first) OK(picache_family_invalidate(family, next, NULL, NULL));
        }
        picache_action action;
        if (should_race) OK(picache_family_lookup_with(family, SELECTORS, 0, resolve_with_a_race, NULL, &action));

        pthread_barrier_wait(&safepoint);
        if (is_first) {
            picache_epoch *epoch;
            OK(picache_epoch_new(engine, &epoch));
            OK(picache_engine_reclaim(engine, epoch));
        }
        pthread_barrier_wait(&safepoint);
    }
    miss_in_many_families(self->lone_sites);
    return NULL;
}

int main(int count, char **arguments) {
    should_race = count > 1 && !strcmp(arguments[1], "race");
    engine = new_engine(NULL);
    family = FAMILY(engine, .resolver = resolve);
    for (uint64_t selector = 0; selector < SELECTORS; selector++) sites[selector] = new_site(family, selector, NULL);
    for (int i = 0; i < THREADS * LONE_SITES; i++) {
        picache_family *own_family = FAMILY(engine, .resolver = resolve);
        workers[i % THREADS].lone_sites[i / THREADS] = new_site(own_family, 0, NULL);
        picache_family_free(own_family);
    }

    CHECK(pthread_barrier_init(&safepoint, NULL, THREADS) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(workers[i].thread, NULL) == 0);

    for (uint64_t selector = 0; selector < SELECTORS; selector++) picache_site_free(sites[selector]);
    for (int i = 0; i < THREADS * LONE_SITES; i++) picache_site_free(workers[i % THREADS].lone_sites[i / THREADS]);
    picache_family_free(family);
    picache_engine_free(engine);
}
