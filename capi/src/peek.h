#ifndef PICACHE_PEEK_H
#define PICACHE_PEEK_H

// What follows is in line, and needs a library of version 0.2 or later. docs/interpreter.md says what
// it may rely on. The middle of a peek is not a safepoint.

// One case. Its layout is final. A `kind` of zero marks what is not a case.
typedef struct picache_cached {
  uint64_t key;
  uint64_t second_key;
  uint32_t kind;
  int32_t offset;
  uint64_t code;
  uint64_t word;
  uint64_t reserved;
} picache_cached;

// A site's cases. A site starts with a pointer to its view, which has `count` cases, at least one.
typedef struct picache_view {
  size_t count;
  picache_cached first;
} picache_view;

// A selector's hashed table. A search starts at the bucket that the key hashes to, and ends at a null one.
typedef struct picache_table {
  uint64_t multiplier;
  uint64_t second_multiplier;
  uint32_t shift;
  uint32_t mask;
  const picache_cached *const *buckets;
} picache_table;

#if defined(__GNUC__) || defined(__clang__)
#define PICACHE_INLINE_ static inline __attribute__((always_inline))
#define PICACHE_LIKELY_(condition) __builtin_expect(!!(condition), 1)
#define PICACHE_ACQUIRE_(type, place) __atomic_load_n((type const *)(place), __ATOMIC_ACQUIRE)
#else
// A volatile load stands in for an acquire. Every later load takes its address from this one, which
// orders them on each processor that Rust runs on.
#define PICACHE_INLINE_ static inline
#define PICACHE_LIKELY_(condition) (condition)
#define PICACHE_ACQUIRE_(type, place) (*(type const volatile *)(place))
#endif

// Plain __builtin_expect is too weak a hint to keep GCC from jumping to the first case.
#if defined(__has_builtin)
#if __has_builtin(__builtin_expect_with_probability)
#undef PICACHE_LIKELY_
#define PICACHE_LIKELY_(condition) __builtin_expect_with_probability(!!(condition), 1, 0.98)
#endif
#endif

// The case in the table that `cell` points to, or null. Use picache_site_peek instead.
PICACHE_INLINE_ const picache_cached *picache_probe_(uintptr_t cell, uint64_t key, uint64_t second_key) {
  const picache_table *table = PICACHE_ACQUIRE_(const picache_table *, cell);
  uint64_t hash = key * table->multiplier + second_key * table->second_multiplier;
  size_t index;
  for (index = (size_t)(hash >> table->shift);; index = (index + 1) & table->mask) {
    const picache_cached *found = PICACHE_ACQUIRE_(const picache_cached *, &table->buckets[index]);
    if (!PICACHE_LIKELY_(found)) return NULL;
    if (PICACHE_LIKELY_(found->key == key) && PICACHE_LIKELY_(found->second_key == second_key) &&
        PICACHE_LIKELY_(found->kind != 0))
      return found;
  }
}

#define PICACHE_TRY_NEXT_                         \
  if (!PICACHE_LIKELY_(--left != 0)) return NULL; \
  if ((++found)->key == key) return found;

// The cached case, or null. Use picache_site_peek instead.
PICACHE_INLINE_ const picache_cached *picache_find_(const picache_site *site, uint64_t key,
                                                    uint64_t second_key) {
  const picache_view *view = PICACHE_ACQUIRE_(const picache_view *, (const void *)site);
  const picache_cached *first =
      (const picache_cached *)(const void *)((const char *)view + offsetof(picache_view, first));
  const picache_cached *found = first;
  size_t left;
  if (PICACHE_LIKELY_(first->key == key) && PICACHE_LIKELY_(first->kind != 0) && second_key == 0)
    return first;
  if (first->kind != 0) {
    // They are all cases, and every second key is zero.
    if (second_key != 0) return NULL;
    left = view->count;
    // The first three tries are written out, since -O2 does not unroll the loop.
    PICACHE_TRY_NEXT_
    PICACHE_TRY_NEXT_
    PICACHE_TRY_NEXT_
    for (;;) {
      PICACHE_TRY_NEXT_
    }
  }
  // The first entry is not a case. A negative `offset` means that the next case is for every key, and a
  // positive one counts the cases that follow. `code` leads to the hashed table, if there is one.
  if (first->offset != 0) {
    if (first->offset < 0) return first + 1;
    for (left = (size_t)first->offset; left != 0; left--) {
      if ((++found)->key == key && found->second_key == second_key) return found;
    }
  }
  return PICACHE_LIKELY_(first->code) ? picache_probe_((uintptr_t)first->code, key, second_key) : NULL;
}

// As picache_site_peek, for a key of two words.
PICACHE_INLINE_ bool picache_site_peek2(const picache_site *site, uint64_t key, uint64_t second_key,
                                        picache_action *out) {
  const picache_cached *found = picache_find_(site, key, second_key);
  if (!PICACHE_LIKELY_(found)) return false;
  out->kind = found->kind;
  out->offset = found->offset;
  out->code = (uintptr_t)found->code;
  out->word = found->word;
  return true;
}

// Gives the action for `key` if the site has it cached, and is not counting.
// It makes no call, and checks no pointer. If it returns false, use picache_site_lookup. That may
// happen for a key that it has found before, as when the site is on trial.
PICACHE_INLINE_ bool picache_site_peek(const picache_site *site, uint64_t key, picache_action *out) {
  return picache_site_peek2(site, key, 0, out);
}

#undef PICACHE_INLINE_
#undef PICACHE_LIKELY_
#undef PICACHE_ACQUIRE_
#undef PICACHE_TRY_NEXT_

#endif  // PICACHE_PEEK_H
