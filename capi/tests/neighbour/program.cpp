// Uses picache and library.rs together. Each must unwind with its own copy of Rust's runtime.
#include "../c/check.h"

extern "C" uint64_t neighbour_double(uint64_t number);

static void resolve(void *, const picache_question *question, picache_miss *miss) {
    uint64_t doubled = neighbour_double(question->key);
    if (doubled == 0) throw question->selector;
    answer(miss, PICACHE_ACTION_CONSTANT, 0, doubled);
}

int main() {
    picache_engine *engine;
    picache_family *family;
    picache_family_options options{};
    options.size = sizeof options;
    options.resolver = resolve;
    OK(picache_engine_new(nullptr, &engine));
    OK(picache_family_new(engine, &options, &family));
    auto send = reinterpret_cast<uint64_t (*)(uint64_t)>(entry_of(new_site(family, 7, nullptr)));

    CHECK(send(21) == 42);
    uint64_t thrown = 0;
    try {
        send(0);
    } catch (uint64_t selector) {
        thrown = selector;
    }
    CHECK(thrown == 7);
}
