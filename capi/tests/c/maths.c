// A program that links picache statically still gets its maths from the C library. Rust's runtime has
// functions of the same names, which round differently and do not set errno.
#include <errno.h>
#include <math.h>

#include "check.h"

int main(void) {
    picache_engine *engine;
    OK(picache_engine_new(NULL, &engine));
    picache_engine_free(engine);

    // Volatile, so that the compiler calls each function and does not work out its result.
    double (*volatile remainder_of)(double, double) = fmod;
    double (*volatile root_of)(double) = sqrt;
    errno = 0;
    CHECK(isnan(remainder_of(INFINITY, 3)) && errno == EDOM);
    errno = 0;
    CHECK(isnan(root_of(-1)) && errno == EDOM);
}
