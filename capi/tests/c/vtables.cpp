// Dispatch on objects whose vtables the C++ compiler laid out, checked against its own calls.
#include <memory>
#include <utility>
#include <vector>

#include "check.h"

struct Shape {
    virtual ~Shape() = default; // Slots 0 and 1.
    virtual double scaled(double by, int plus) const { return -by - plus; }
    int size = 3;
};
constexpr uint32_t scaled_slot = 2;

template <int N> struct Polygon : Shape {
    double scaled(double by, int plus) const override { return N * size * by + plus; }
};
struct Inheritor : Shape {};
struct Named {
    virtual ~Named() = default;
    const char *name = "label";
};
// Its Shape is not its first base, so the slot holds a thunk that adjusts `this`.
struct Label : Named, Shape {
    double scaled(double by, int plus) const override { return strlen(name) * by + plus; }
};

static void resolve(void *questions, const picache_question *question, picache_miss *miss) {
    ++*static_cast<int *>(questions);
    auto vtable = reinterpret_cast<const uintptr_t *>(question->key);
    answer(miss, PICACHE_ACTION_CALL, vtable[question->selector], 0);
}

template <class... Classes> static auto one_of_each() {
    std::vector<std::unique_ptr<Shape>> shapes;
    (shapes.push_back(std::make_unique<Classes>()), ...);
    return shapes;
}

int main() {
    picache_engine *engine;
    OK(picache_engine_new(nullptr, &engine));

    int questions = 0;
    picache_step vtable_pointer = PICACHE_KEY_LOAD64(0);
    picache_tables tables{};
    tables.size = sizeof tables;
    tables.vtable = PICACHE_TABLE_INLINE;
    picache_family_options options{};
    options.size = sizeof options;
    options.resolver = resolve;
    options.context = &questions;
    options.key = &vtable_pointer;
    options.key_len = 1;
    options.tables = &tables;
    picache_family *family;
    OK(picache_family_new(engine, &options, &family));

    picache_site_options virtual_call{};
    virtual_call.size = sizeof virtual_call;
    virtual_call.limit = 2;
    virtual_call.fallback = PICACHE_FALLBACK_VTABLE;
    virtual_call.slot = scaled_slot;
    picache_site *site = new_site(family, scaled_slot, &virtual_call);
    auto scaled = reinterpret_cast<double (*)(const Shape *, double, int)>(entry_of(site));

    auto shapes = one_of_each<Polygon<3>, Polygon<4>, Polygon<5>, Inheritor, Label, Polygon<6>>();
    const uint32_t states[] = {PICACHE_STATE_MONOMORPHIC, PICACHE_STATE_POLYMORPHIC};
    for (size_t met = 0; met < shapes.size(); met++) {
        for (size_t i = 0; i <= met; i++) {
            CHECK(scaled(shapes[i].get(), 1.5, 7) == shapes[i]->scaled(1.5, 7));
        }
        CHECK(profile_of(site).state == (met < 2 ? states[met] : PICACHE_STATE_VTABLE));
    }
    // The last three classes went through the vtable stub alone.
    CHECK(questions == 3);
}
