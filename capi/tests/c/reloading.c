// Unloading would lose what the library keeps on the heap, so it stays loaded.
#include <dlfcn.h>
#include <stddef.h>

int main(void) {
    void *library = dlopen("libpicache.so.1", RTLD_NOW);
    if (!library || dlclose(library)) return 1;
    return dlopen("libpicache.so.1", RTLD_NOW | RTLD_NOLOAD) == library ? 0 : 2;
}
