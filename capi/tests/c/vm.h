// A miniature VM: an object starts with its key, and by default a method returns selector + key.
#pragma once
#include "check.h"

typedef struct {
    uint64_t key, field;
} object;
typedef uint64_t method(uint64_t, uint64_t);

#define SIZED(type, ...) (&(picache_##type){.size = sizeof(picache_##type), __VA_ARGS__})
#define ACTION(name, ...) (&(picache_action){.kind = PICACHE_ACTION_##name, __VA_ARGS__})
#define OPS(...) (picache_op[]){__VA_ARGS__}, LEN(((picache_op[]){__VA_ARGS__}))
#define SCOPE(name, ...) SIZED(scope, .kind = PICACHE_SCOPE_##name, __VA_ARGS__)
#define OBJECT(...) ((uintptr_t) & (object){.key = __VA_ARGS__})

static const picache_step first_word[] = {PICACHE_KEY_LOAD64(0)};
static picache_question asked;
static int questions;

static inline void sum(void *context, const picache_question *question, picache_miss *miss) {
    asked = *question;
    questions++;
    answer(miss, PICACHE_ACTION_CONSTANT, 0, question->selector + question->key + (uintptr_t)context);
}

// Answers with the action that is its context.
static inline void fixed(void *action, const picache_question *question, picache_miss *miss) {
    (void)question;
    OK(picache_miss_answer(miss, action));
}

static inline void silent(void *context, const picache_question *question, picache_miss *miss) {
    (void)context, (void)question, (void)miss;
}

static inline picache_engine *new_engine(const picache_engine_options *options) {
    picache_engine *engine;
    OK(picache_engine_new(options, &engine));
    return engine;
}

static inline picache_family *new_family(picache_engine *engine, picache_family_options options) {
    picache_family *family;
    options.size = sizeof options;
    if (!options.resolver) options.resolver = sum;
    if (!options.key) options.key = first_word, options.key_len = 1;
    OK(picache_family_new(engine, &options, &family));
    return family;
}
#define FAMILY(engine, ...) new_family(engine, (picache_family_options){__VA_ARGS__})

static inline uint64_t call(const picache_site *site, uint64_t receiver) {
    return ((method *)entry_of(site))(receiver, 0);
}

static inline uint64_t second_argument(uint64_t receiver, uint64_t argument) {
    (void)receiver;
    return argument;
}

static inline uint32_t new_handler(const picache_family *family, const picache_op *ops, size_t len) {
    uint32_t kind;
    OK(picache_family_handler(family, ops, len, &kind));
    return kind;
}

// A visitor that keeps the last case that it is shown.
static inline void copy_case(void *copy, const picache_case *seen) { *(picache_case *)copy = *seen; }

static inline picache_case last_case(const picache_site *site) {
    picache_case copy = {0};
    OK(picache_site_profile(site, copy_case, &copy, SIZED(profile, )));
    return copy;
}
