// The ready writer, on a call in the program's own text.
#include "foreign.h"
#include "vm.h"

static bool is_writable(uintptr_t address) {
#ifdef _WIN32
    MEMORY_BASIC_INFORMATION page;
    CHECK(VirtualQuery((void *)address, &page, sizeof page));
    return page.Protect != PAGE_EXECUTE_READ;
#else
    // The kernel refuses to read from a pipe into memory that is not writable.
    int ends[2];
    CHECK(!pipe(ends) && write(ends[1], (void *)address, 1) == 1);
    return read(ends[0], (void *)address, 1) == 1;
#endif
}

int main(void) {
    FAILS(INVALID_ARGUMENT, "`out` is null", picache_writer_changing_protection(NULL));
    picache_writer_fn writer;
    OK(picache_writer_changing_protection(&writer));

    picache_engine *engine = new_engine(NULL);
    picache_site *site = new_site(FAMILY(engine, .flags = 0), 100, NULL);
    picache_attachment *attachment;
    uintptr_t branch = (uintptr_t)foreign_branch;
    OK(picache_site_attach_foreign(site, branch, writer, NULL, &attachment));
    OK(picache_engine_publish(engine, branch, 8));

    CHECK(foreign_caller(OBJECT(1)) == 101 && foreign_caller(OBJECT(1)) == 101 && questions == 1);
    CHECK(foreign_caller(OBJECT(2)) == 102 && questions == 2);
    CHECK(profile_of(site).patches > 0 && !is_writable(branch));
    picache_attachment_free(attachment);
}
