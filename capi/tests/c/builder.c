// Functions that a builder records and installs.
#include "builder.h"

// Sets the result register from a register that a slot has been given for its result.
#ifdef __x86_64__
enum { OWN_RESULT = PICACHE_RDX };
static const uint8_t take_own_result[] = {0x48, 0x89, 0xd0}; // mov rax, rdx
#else
enum { OWN_RESULT = PICACHE_X2 };
static const uint32_t take_own_result[] = {0xaa0203e0}; // mov x0, x2
#endif

static picache_engine *engine;
static picache_family *family;

static size_t slot_count(const picache_built_code *code) {
    size_t count;
    OK(picache_built_code_slot_count(code, &count));
    return count;
}

static bool slot_is_armed(const picache_built_code *code, size_t index) {
    bool armed;
    OK(picache_built_code_slot_is_armed(code, index, &armed));
    return armed;
}

static bool contains(const picache_built_code *code, uintptr_t address) {
    bool found;
    OK(picache_built_code_contains(code, address, &found));
    return found;
}

static void a_call_outlives_its_sites_handle(uint32_t flags) {
    picache_site *site = new_site(family, 100, NULL);
    assembler to = new_assembler(engine, flags);
    PUT(&to, prologue);
    put_call(&to, site);
    size_t call_end = to.at;
    PUT(&to, epilogue);
    picache_built_code *code = finish(&to);
    picache_site_free(site);

    questions = 0;
    CHECK(run(code, OBJECT(1)) == 101 && run(code, OBJECT(1)) == 101 && questions == 1);
    uintptr_t address;
    CHECK(!picache_built_code_at(code, call_end, &address) && address == asked.return_address);
    CHECK(contains(code, address) && !contains(code, start_of(code) - 1) && slot_count(code) == 0);
    picache_return_address returns[2];
    size_t len;
    OK(picache_built_code_return_addresses(code, returns, LEN(returns), &len));
    CHECK(len == 1 && returns[0].address == address && returns[0].end_offset == call_end);

    uint64_t links = stats_of(engine).links;
    picache_built_code_free(code);
    CHECK(stats_of(engine).links == links - 1);
}

// How far apart two small functions are in a new engine.
static uintptr_t spacing(uint32_t flags) {
    picache_engine *empty = new_engine(NULL);
    assembler first = new_assembler(empty, flags), second = new_assembler(empty, flags);
    uintptr_t start = start_of(finish(&first));
    return start_of(finish(&second)) - start;
}

static void a_tail_call_has_no_return_address(void) {
    assembler to = new_assembler(engine, 0);
    picache_bytes bytes;
    OK(picache_builder_tail_call(to.builder, new_site(family, 200, NULL), to.at, &bytes));
    put_bytes(&to, bytes);
    picache_built_code *code = finish(&to);
    CHECK(run(code, OBJECT(1)) == 201 && run(code, OBJECT(2)) == 202);
    size_t len;
    CHECK(!picache_built_code_return_addresses(code, NULL, 0, &len) && len == 0);
}

static void a_slot_gets_its_fallback_from_the_builder(bool emits_fallbacks) {
    assembler to = new_assembler(engine, 0);
    PUT(&to, prologue);
    put_slot(&to, new_site(family, 100, NULL), MAY_CALL);
    size_t slot_end = to.at;
    PUT(&to, epilogue);
    if (emits_fallbacks) {
        picache_bytes bytes;
        OK(picache_builder_fallbacks(to.builder, to.at, &bytes));
        put_bytes(&to, bytes);
        CHECK(!picache_builder_fallbacks(to.builder, to.at, &bytes) && bytes.len == 0);
    }
    picache_built_code *code = finish(&to);

    CHECK(slot_count(code) == 1 && !slot_is_armed(code, 0));
    CHECK(run(code, OBJECT(1)) == 101 && slot_is_armed(code, 0) && run(code, OBJECT(1)) == 101);
    CHECK(contains(code, asked.return_address));
    CHECK((asked.return_address < start_of(code) + to.at) == emits_fallbacks);

    picache_return_address returns[2];
    size_t len;
    FAILS(BUFFER_TOO_SMALL, "needs 2", picache_built_code_return_addresses(code, returns, 1, &len));
    OK(picache_built_code_return_addresses(code, returns, len, &len));
    CHECK(returns[0].address == asked.return_address && returns[0].end_offset == slot_end);
    CHECK(returns[1].address == start_of(code) + slot_end && returns[1].end_offset == slot_end);
}

// The length of the bytes for a slot at offset zero, where it needs no padding.
static size_t built_slot_len(const picache_site *site, const picache_slot_options *options) {
    assembler to = new_assembler(engine, 0);
    to.at = 0;
    size_t len = put_slot(&to, site, options);
    picache_builder_free(to.builder);
    return len;
}

static void a_slot_sizes_itself(void) {
    picache_site *site = new_site(family, 100, NULL);
    picache_action *constant = ACTION(CONSTANT, .word = UINT64_MAX / 3);
    size_t cold = built_slot_len(site, SIZED(slot_options, .expects = constant));
    CHECK(cold == cold_slot_len(family, constant, NULL));
    CHECK(built_slot_len(site, SIZED(slot_options, .expects = constant, .spare_bytes = 16)) == cold + 16);

    CHECK(call(site, OBJECT(1)) == 101);
    CHECK(built_slot_len(site, NULL) == slot_len_of(site, NULL) && slot_len_of(site, NULL) < cold);
}

// The slot is to hold a method, but may not call.
static void a_slot_that_would_serve_nothing_is_a_call(void) {
    picache_slot_options *options = SIZED(slot_options, .expects = ACTION(CALL, .code = (uintptr_t)second_argument));
    assembler to = new_assembler(engine, 0);
    PUT(&to, prologue);
    put_slot(&to, new_site(family, 100, NULL), options);
    PUT(&to, epilogue);
    picache_built_code *code = finish(&to);
    CHECK(slot_count(code) == 0 && run(code, OBJECT(1)) == 101);
}

static void a_slot_with_its_own_register_and_fallback(void) {
    picache_site *site = new_site(family, 100, NULL);
    picache_slot_options *options = SIZED(slot_options, .result_in = PICACHE_IN_REGISTER, .result = OWN_RESULT);
    assembler to = new_assembler(engine, 0);
    picache_label fallback = new_label(&to);
    picache_bytes bytes;
    PUT(&to, prologue);
    OK(picache_builder_slot_with_fallback(to.builder, site, to.at, options, fallback, &bytes));
    put_bytes(&to, bytes);
    PUT(&to, take_own_result);
    PUT(&to, epilogue);

    OK(picache_builder_bind(to.builder, fallback, to.at));
    put_call(&to, site);
    PUT(&to, mark_result);
    PUT(&to, epilogue);
    picache_built_code *code = finish(&to);
    CHECK(run(code, OBJECT(1)) == 101 + BY_FALLBACK && run(code, OBJECT(1)) == 101);
}

static void a_watchpoint_outlives_its_watchs_handle(void) {
    enum { TOKEN = 7 };
    picache_watch *watch;
    OK(picache_watch_new(engine, 0, &watch));
    OK(picache_watch_add_token(watch, family, TOKEN));
    assembler to = new_assembler(engine, 0);
    PUT(&to, prologue);
    put_call(&to, new_site(family, 100, NULL));
    picache_label fired = put_watchpoint(&to, watch);
    picache_watch_free(watch);
    PUT(&to, epilogue);
    OK(picache_builder_bind(to.builder, fired, to.at));
    PUT(&to, mark_result);
    PUT(&to, epilogue);
    picache_built_code *code = finish(&to);

    CHECK(run(code, OBJECT(1)) == 101);
    OK(picache_family_invalidate(family, SCOPE(TOKEN, .token = TOKEN), NULL, NULL));
    CHECK(run(code, OBJECT(1)) == 101 + BY_FALLBACK);
}

// Copies an assembler's function, and puts the function's own address after it.
static void fill(void *context, uintptr_t start, uint8_t *buffer, size_t len) {
    const assembler *from = context;
    CHECK(len == from->at + sizeof start);
    memcpy(buffer, from->bytes, from->at);
    memcpy(buffer + from->at, &start, sizeof start);
}

static void code_can_depend_on_its_address(void) {
    assembler to = new_assembler(engine, 0);
    PUT(&to, prologue);
    put_slot(&to, new_site(family, 100, NULL), NULL);
    PUT(&to, epilogue);
    picache_built_code *code;
    OK(picache_builder_finish_with(to.builder, to.at + sizeof(uintptr_t), fill, &to, &code));
    uintptr_t start = start_of(code);
    CHECK(!memcmp((void *)(start + to.at), &start, sizeof start) && run(code, OBJECT(1)) == 101);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .flags = 0);
    a_call_outlives_its_sites_handle(0);
    a_call_outlives_its_sites_handle(PICACHE_BUILDER_PACKED);
    CHECK(spacing(PICACHE_BUILDER_PACKED) < spacing(0));
    a_tail_call_has_no_return_address();
    a_slot_gets_its_fallback_from_the_builder(false);
    a_slot_gets_its_fallback_from_the_builder(true);
    a_slot_sizes_itself();
    a_slot_that_would_serve_nothing_is_a_call();
    a_slot_with_its_own_register_and_fallback();
    a_watchpoint_outlives_its_watchs_handle();
    code_can_depend_on_its_address();
}
