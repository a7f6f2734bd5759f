// cc quickstart.c $(pkg-config --cflags --libs picache)
#include <picache.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    uint64_t class_id;
    double size;
} shape;
enum { CIRCLE = 1, SQUARE = 2, AREA = 100 };

static double circle_area(const shape *s) { return 3.14159265 * s->size * s->size; }
static double square_area(const shape *s) { return s->size * s->size; }

static void must(picache_status status) {
    if (status != PICACHE_OK) {
        fprintf(stderr, "%s\n", picache_last_error());
        exit(1);
    }
}

// Runs only on a miss.
static void resolve(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    uintptr_t code = (uintptr_t)(question->key == CIRCLE ? circle_area : square_area);
    must(picache_miss_answer(miss, &(picache_action){.kind = PICACHE_ACTION_CALL, .code = code}));
}

static unsigned cases(const picache_site *site) {
    picache_profile profile = {.size = sizeof profile};
    must(picache_site_profile(site, NULL, NULL, &profile));
    return profile.cases;
}

int main(void) {
    picache_engine *engine;
    must(picache_engine_new(NULL, &engine));

    // The class is the first word of the first argument.
    picache_step key = PICACHE_KEY_LOAD64(offsetof(shape, class_id));
    picache_family_options options = {
        .size = sizeof options, .resolver = resolve, .key = &key, .key_len = 1};
    picache_family *methods;
    must(picache_family_new(engine, &options, &methods));

    picache_site *site;
    uintptr_t entry;
    must(picache_site_new(methods, AREA, NULL, &site));
    must(picache_site_entry(site, &entry));
    double (*area)(const shape *) = (double (*)(const shape *))entry;

    for (uint64_t class_id = CIRCLE; class_id <= SQUARE; class_id++) {
        double result = area(&(shape){class_id, 2.0});
        printf("area %.2f, cases: %u\n", result, cases(site));
    }
    picache_scope circles = {.size = sizeof circles, .kind = PICACHE_SCOPE_KEY, .key = CIRCLE};
    must(picache_family_invalidate(methods, &circles, NULL, NULL));
    printf("after invalidating circles, cases: %u\n", cases(site));

    picache_site_free(site);
    picache_family_free(methods);
    picache_engine_free(engine);
    return 0;
}
