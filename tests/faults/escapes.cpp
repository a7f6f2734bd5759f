// Two ways to leave a resolver or a callee that Rust does not have, each with its handler.
#include <csetjmp>

struct Escape {
    int value;
};

static thread_local std::jmp_buf *handler;

extern "C" void leave_by_throw(int value) { throw Escape{value}; }

extern "C" int catch_throw(void (*body)(void *), void *context) {
    try {
        body(context);
    } catch (const Escape &escape) {
        return escape.value;
    }
    return 0;
}

extern "C" void leave_by_longjmp(int value) { std::longjmp(*handler, value); }

extern "C" int catch_longjmp(void (*body)(void *), void *context) {
    std::jmp_buf here;
    handler = &here;
    switch (setjmp(here)) {
    case 0:
        body(context);
        return 0;
    case 7:
        return 7;
    default:
        return -1;
    }
}
