// A function in the program's own text, with unwind information, whose call can be attached.
#pragma once
#include "check.h"

#ifdef _WIN32
#include <windows.h>

__asm__(".text\n"
        ".balign 16\n"
        ".seh_proc foreign_caller\n"
        "foreign_caller: sub $40, %rsp\n"
        ".seh_stackalloc 40\n"
        ".seh_endprologue\n"
        "foreign_branch: call foreign_caller\n"
        "add $40, %rsp\n"
        "ret\n"
        ".seh_endproc");
#define LOCAL(label) __asm__(#label)

static inline void set_writable(uintptr_t address, size_t len, bool on) {
    DWORD was;
    CHECK(VirtualProtect((void *)address, len, on ? PAGE_EXECUTE_READWRITE : PAGE_EXECUTE_READ, &was));
}
#else
#include <sys/mman.h>
#include <unistd.h>

__asm__(".pushsection .text\n"
        ".balign 16\n"
        "foreign_caller:\n"
        ".cfi_startproc\n"
#ifdef __x86_64__
        "push %rax\n"
        ".cfi_adjust_cfa_offset 8\n"
        "foreign_branch: call foreign_caller\n"
        "pop %rcx\n"
#else
        "hint 34\n"
        "stp x29, x30, [sp, -16]!\n"
        ".cfi_adjust_cfa_offset 16\n"
        ".cfi_offset 29, -16\n"
        ".cfi_offset 30, -8\n"
        "foreign_branch: bl foreign_caller\n"
        "ldp x29, x30, [sp], 16\n"
#endif
        "ret\n"
        ".cfi_endproc\n"
        ".popsection");
#define LOCAL(label) __asm__(#label) __attribute__((visibility("hidden")))

static inline void set_writable(uintptr_t address, size_t len, bool on) {
    uintptr_t page = address & -(uintptr_t)sysconf(_SC_PAGESIZE);
    CHECK(!mprotect((void *)page, address + len - page, PROT_READ | PROT_EXEC | (on ? PROT_WRITE : 0)));
}
#endif

uint64_t foreign_caller(uint64_t receiver) LOCAL(foreign_caller);
void foreign_branch(void) LOCAL(foreign_branch);

static inline void write_text(void *writes, uintptr_t address, size_t len,
                              const picache_patch *patch) {
    set_writable(address, len, true);
    FAILS(INVALID_ARGUMENT, "`writable`", picache_patch_store(patch, NULL));
    OK(picache_patch_store(patch, (void *)address));
    set_writable(address, len, false);
    ++*(int *)writes;
}

static inline picache_attachment *attach_foreign(picache_engine *engine, picache_site *site,
                                                 int *writes) {
    picache_attachment *attachment;
    uintptr_t branch = (uintptr_t)foreign_branch;
    OK(picache_site_attach_foreign(site, branch, write_text, writes, &attachment));
    OK(picache_engine_publish(engine, branch, 8));
    return attachment;
}
