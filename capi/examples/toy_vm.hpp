// What asmjit.cpp and orc.cpp share: a VM with two classes, and a check of the function they emit.
#pragma once
#include <picache.h>

#include <cstdio>
#include <cstdlib>

[[noreturn]] inline void fail(const char *why) {
    std::fprintf(stderr, "%s\n", why);
    std::exit(1);
}

inline void must(picache_status status) {
    if (status != PICACHE_OK) fail(picache_last_error());
}

struct Shape {
    uint64_t class_id;
    uint64_t size;
};
enum : uint64_t { SQUARE, TRIANGLE, AREA = 100 };
using Method = uint64_t (*)(const Shape *);

struct ToyVm {
    // Each class's `area`.
    Method methods[2] = {[](const Shape *it) { return it->size * it->size; },
                         [](const Shape *it) { return it->size * it->size / 2; }};
    unsigned misses = 0;
    picache_engine *engine;
    picache_family *sends;
    picache_site *area_site;

    ToyVm() {
        must(picache_engine_new(nullptr, &engine));
        picache_step key = PICACHE_KEY_LOAD64(offsetof(Shape, class_id));
        picache_family_options options{
            .size = sizeof options, .resolver = resolve, .context = this, .key = &key, .key_len = 1};
        must(picache_family_new(engine, &options, &sends));
        must(picache_site_new(sends, AREA, nullptr, &area_site));
    }
    ToyVm(const ToyVm &) = delete;

    ~ToyVm() {
        picache_site_free(area_site);
        picache_family_free(sends);
        picache_engine_free(engine);
    }

    static void resolve(void *context, const picache_question *question, picache_miss *miss) {
        auto &vm = *static_cast<ToyVm *>(context);
        vm.misses++;
        picache_action call{.kind = PICACHE_ACTION_CALL, .code = uintptr_t(vm.methods[question->key])};
        must(picache_miss_answer(miss, &call));
    }

    // `compiled` returns `shape.area() + 1`, with its send attached to `area_site`.
    void check(Method compiled) {
        auto expect = [&](const char *step, Shape shape, uint64_t area, unsigned total_misses) {
            uint64_t result = compiled(&shape);
            std::printf("  %s: result %llu, misses %u\n", step, (unsigned long long)result, misses);
            if (result != area + 1 || misses != total_misses) fail("that is wrong");
        };
        expect("a miss", {SQUARE, 4}, 16, 1);
        expect("a hit", {SQUARE, 5}, 25, 1);
        expect("a second class", {TRIANGLE, 4}, 8, 2);
        expect("the first still hits", {SQUARE, 4}, 16, 2);

        methods[SQUARE] = [](const Shape *it) { return it->size; };
        picache_scope scope{
            .size = sizeof scope, .kind = PICACHE_SCOPE_PAIR, .selector = AREA, .key = SQUARE};
        must(picache_family_invalidate(sends, &scope, nullptr, nullptr));
        expect("the first is redefined", {SQUARE, 4}, 4, 3);
        expect("the second still hits", {TRIANGLE, 6}, 18, 3);
    }
};
