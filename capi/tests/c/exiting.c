// Errors have their messages while a thread or the process exits, and a thread leaves no memory behind.
#define _POSIX_C_SOURCE 200809L
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

enum { THREADS = 200 };

static pthread_key_t finaliser;

// Two errors, so that a message that was left from an earlier call cannot pass for a new one.
static bool errors_have_messages(void) {
    picache_epoch *epoch;
    return picache_engine_new(NULL, NULL) != PICACHE_OK && strstr(picache_last_error(), "`out`") &&
           picache_epoch_new(NULL, &epoch) != PICACHE_OK && strstr(picache_last_error(), "`engine`");
}

// Not CHECK, which calls exit: that must not be called again while the process exits.
static void check_messages(const char *when) {
    if (errors_have_messages()) return;
    fprintf(stderr, "%s, the message is \"%s\"\n", when, picache_last_error());
    _exit(1);
}

static void at_thread_exit(void *value) {
    (void)value;
    check_messages("in a key's destructor");
}

static void at_process_exit(void) { check_messages("in an atexit handler"); }

__attribute__((destructor)) static void at_unload(void) { check_messages("in a destructor function"); }

static void *work(void *fails_early) {
    if (fails_early) check_messages("in a thread");
    CHECK(pthread_setspecific(finaliser, &finaliser) == 0);
    return NULL;
}

// Half of the threads have their first error only once they are exiting.
static void run_threads(void) {
    for (int i = 0; i < THREADS; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, work, i % 2 ? &finaliser : NULL) == 0);
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

int main(void) {
    CHECK(atexit(at_process_exit) == 0);
    CHECK(pthread_key_create(&finaliser, at_thread_exit) == 0);
    check_messages("in main");

    // The first threads leave stacks and arenas, which the C library keeps for later ones.
    run_threads();
    size_t heap_in_use = mallinfo2().uordblks;
    run_threads();
    CHECK(mallinfo2().uordblks <= heap_in_use);
}
