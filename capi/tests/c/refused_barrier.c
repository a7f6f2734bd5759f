// Freeing a batch whose barrier the host refuses aborts, since the invalidation is incomplete.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vm.h"

static bool refuses_barriers;

// Stands in front of the C library's function, which is how the library asks for a barrier.
long syscall(long number, ...) {
    if (number == SYS_membarrier && refuses_barriers) {
        errno = EPERM;
        return -1;
    }
    long arguments[6];
    va_list list;
    va_start(list, number);
    for (int i = 0; i < 6; i++) arguments[i] = va_arg(list, long);
    va_end(list);
    long (*real)(long, ...);
    *(void **)&real = dlsym(RTLD_NEXT, "syscall");
    return real(number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
}

static void resolve(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    answer(miss, PICACHE_ACTION_CONSTANT, 0, question->key);
}

// A batch that has unlinked a call, and whose barrier will be refused.
static picache_batch *doomed_batch(void) {
    picache_engine *engine = new_engine(NULL);
    picache_family *family = FAMILY(engine, .resolver = resolve);
    CHECK(call(new_site(family, 100, NULL), OBJECT(7)) == 7);
    picache_batch *batch;
    OK(picache_batch_new(engine, &batch));
    OK(picache_batch_invalidate(batch, family, SCOPE(KEY, .key = 7)));
    refuses_barriers = true;
    return batch;
}

int main(void) {
    CHECK(!setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    pid_t child = fork();
    if (child == 0) {
        picache_batch_free(doomed_batch());
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);

    CHECK(picache_batch_finish(doomed_batch(), NULL, NULL) == PICACHE_ERROR_OS);
    CHECK(strstr(picache_last_error(), "membarrier"));
}
