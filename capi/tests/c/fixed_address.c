// A program that is not position-independent has room for code memory only on the side of its heap.
#define _DEFAULT_SOURCE
#include <unistd.h>

#include "check.h"

int main(void) {
    picache_engine *engines[3];
    for (size_t i = 0; i < LEN(engines); i++) OK(picache_engine_new(NULL, &engines[i]));
    uintptr_t heap_end = (uintptr_t)sbrk(0), start, end;
    char access[5];
    int arenas = 0;
    FILE *map = fopen("/proc/self/maps", "r");
    CHECK(map != NULL);
    while (fscanf(map, "%lx-%lx %4s%*[^\n]", &start, &end, access) == 3) {
        if (strcmp(access, "r-xs")) continue;
        arenas++;
        CHECK(end <= heap_end || start - heap_end > 700 << 20);
    }
    CHECK(arenas > 0);
    return 0;
}
