// The least of an interpreter: objects, methods, and a loop over send instructions.
// suite/portable/vm.rs is the same in Rust.

#ifndef VM_H
#define VM_H

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))
#define COLD static __attribute__((cold, noinline))

enum { CLASSES = 16 };

typedef struct {
    // Never zero, which marks an empty way in a data cache.
    uint32_t class;
    uint32_t field;
} object;

typedef uint64_t (*code)(const object *receiver, uint64_t data);

typedef struct {
    code code;
    uint64_t data;
} method;

// An object of each class.
static object heap[CLASSES];

#define EACH_CLASS(X) \
    X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define DEFINE_CODE(n)                                                                          \
    static __attribute__((noinline)) uint64_t code_##n(const object *receiver, uint64_t data) { \
        return (receiver->field ^ data) + n + 1;                                                \
    }
#define NAME_CODE(n) code_##n,

EACH_CLASS(DEFINE_CODE)

// The VM's full method lookup, which no timed send reaches.
COLD method resolve(uint32_t selector, uint32_t class) {
    static const code codes[CLASSES] = {EACH_CLASS(NAME_CODE)};
    for (size_t n = 0; n < CLASSES; n++) {
        if (heap[n].class == class) return (method){codes[n], selector * CLASSES + n};
    }
    abort();
}

// Laps of `sites` instructions, in which each gets the next receiver. Returns the sum of the results.
typedef uint64_t (*pass)(void *instructions, size_t sites, const object **receivers, size_t calls);

// Every side has the same loop, aligned alike. `find` gives the method for an instruction and a class.
#define DEFINE_PASS(name, instruction, find)                                      \
    static __attribute__((noinline, aligned(64))) uint64_t name(                  \
        void *instructions, size_t sites, const object **receivers, size_t calls) { \
        instruction *first = instructions, *end = first + sites;                  \
        const object **last = receivers + calls;                                  \
        uint64_t sum = 0;                                                         \
        do {                                                                      \
            instruction *next = first;                                            \
            do {                                                                  \
                const object *receiver = *receivers++;                            \
                method found = find(next, receiver->class);                       \
                sum += found.code(receiver, found.data);                          \
            } while (++next != end);                                              \
        } while (receivers != last);                                              \
        return sum;                                                               \
    }

#endif
