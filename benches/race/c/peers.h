// The data caches that an interpreter would have of its own.
// suite/interpreter/peers.rs is the same in Rust.

#ifndef PEERS_H
#define PEERS_H

#include <stdbool.h>

#include "vm.h"

enum { WAYS = 4, GLOBAL_SLOTS = 1 << 12 };

typedef struct {
    uint32_t class;
    uint32_t selector;
    method method;
} one_entry;

COLD void one_entry_miss(one_entry *cache, uint32_t class) {
    cache->class = class;
    cache->method = resolve(cache->selector, class);
}

INLINE method one_entry_find(one_entry *cache, uint32_t class) {
    if (UNLIKELY(cache->class != class)) one_entry_miss(cache, class);
    return cache->method;
}

// Aligned so that none straddles two cache lines.
typedef struct {
    _Alignas(32) uint64_t pair;
    method method;
} slot;

// Direct-mapped, for the sites that have outgrown their ways.
static slot global[GLOBAL_SLOTS];

COLD void global_miss(slot *at, uint64_t pair) {
    *at = (slot){pair, resolve((uint32_t)(pair >> 32), (uint32_t)pair)};
}

// The hash is `global_slot` of vm.rs, under which the classes that we are given never collide.
INLINE method global_find(uint32_t selector, uint32_t class) {
    slot *at = &global[((class * 0x9e3779b1u >> 20) ^ selector) % GLOBAL_SLOTS];
    uint64_t pair = (uint64_t)selector << 32 | class;
    if (UNLIKELY(at->pair != pair)) global_miss(at, pair);
    return at->method;
}

typedef struct {
    uint32_t classes[WAYS];
    uint32_t selector;
    bool overflowed;
    method methods[WAYS];
} ways;

COLD void ways_miss(ways *cache, uint32_t class) {
    for (size_t way = 0; way < WAYS; way++) {
        if (cache->classes[way] == 0) {
            cache->classes[way] = class;
            cache->methods[way] = resolve(cache->selector, class);
            return;
        }
    }
    cache->overflowed = true;
}

// Written out, since -O2 does not unroll.
INLINE method ways_kept_find(ways *cache, uint32_t class) {
    if (cache->classes[0] == class) return cache->methods[0];
    if (cache->classes[1] == class) return cache->methods[1];
    if (cache->classes[2] == class) return cache->methods[2];
    if (cache->classes[3] == class) return cache->methods[3];
    if (UNLIKELY(!cache->overflowed)) ways_miss(cache, class);
    return global_find(cache->selector, class);
}

INLINE method ways_skipped_find(ways *cache, uint32_t class) {
    return cache->overflowed ? global_find(cache->selector, class) : ways_kept_find(cache, class);
}

#endif
