// Inline slots that end in a call, and the addresses that their callees return to.
#include "foreign.h"
#include "slot.h"

enum { TEXT_SLOT_LEN = 160 };
__asm__(".text\n"
        ".balign 16\n"
        "text_method:\n"
#ifdef __x86_64__
        "sub $40, %rsp\n"
        ".balign 8\n"
        "text_gate: .byte 0xe9, 0, 0, 0, 0\n"
        ".fill 155, 1, 0xcc\n"
        "1: add $40, %rsp\n"
        "ret\n"
        ".balign 8\n"
        "text_fallback: call text_method\n"
        "text_call_end: add $1000, %rax\n"
        "jmp 1b\n"
#else
        "hint 34\n"
        "stp x29, x30, [sp, -16]!\n"
        "text_gate: b text_fallback\n"
        ".fill 39, 4, 0\n"
        "1: ldp x29, x30, [sp], 16\n"
        "ret\n"
        "text_fallback: bl text_method\n"
        "text_call_end: add x0, x0, 1000\n"
        "b 1b\n"
#endif
);
uint64_t text_method(uint64_t, uint64_t) LOCAL(text_method);
void text_gate(void) LOCAL(text_gate);
void text_fallback(void) LOCAL(text_fallback);
void text_call_end(void) LOCAL(text_call_end);

static picache_engine *engine;
static picache_family *family;
static uintptr_t returned_to;

static uint64_t add(uint64_t receiver, uint64_t argument) {
    returned_to = (uintptr_t)__builtin_return_address(0);
    return ((object *)receiver)->field + argument;
}

static uint64_t multiply(uint64_t receiver, uint64_t argument) {
    returned_to = (uintptr_t)__builtin_return_address(0);
    return ((object *)receiver)->field * argument;
}

static method *method_of(uint64_t key) { return key % 2 ? add : multiply; }

static void find_method(void *context, const picache_question *question, picache_miss *miss) {
    (void)context;
    answer(miss, PICACHE_ACTION_CALL, (uintptr_t)method_of(question->key), 0);
}

// Sends to an object with this key. Checks the result, and that the callee returned to the end of the
// slot or of the call, whichever made it.
static bool is_served_by_slot(const sender *it, uint64_t key) {
    uint64_t expected = method_of(key)(OBJECT(key, 5), 7);
    uint64_t result = it->send(OBJECT(key, 5), 7);
    bool by_slot = result == expected;
    CHECK(by_slot || result == expected + BY_FALLBACK);
    CHECK(returned_to == (by_slot ? it->slot_end : it->call_end));
    return by_slot;
}

// How many of the keys from 1 to `last` the slot serves.
static uint64_t keys_served(const sender *it, uint64_t last) {
    uint64_t served = 0;
    for (uint64_t key = 1; key <= last; key++) served += is_served_by_slot(it, key);
    return served;
}

static void go_through_each_state(const picache_site *site, const sender *it) {
    uintptr_t addresses[3] = {0};
    size_t len;
    OK(picache_site_return_addresses(site, addresses, LEN(addresses), &len));
    CHECK(len == 2 && addresses[0] == it->slot_end && addresses[1] == it->call_end && !addresses[2]);

    CHECK(!is_armed(it->slot) && !is_served_by_slot(it, 1));
    CHECK(is_armed(it->slot) && is_served_by_slot(it, 1));
    CHECK(profile_of(site).state == PICACHE_STATE_MONOMORPHIC);

    // The slot keeps its one case until an epoch closes it, and the reclaim gives it a probe.
    CHECK(keys_served(it, 4) == 1 && keys_served(it, 4) == 1);
    CHECK(profile_of(site).state == PICACHE_STATE_POLYMORPHIC);
    picache_epoch *epoch;
    OK(picache_epoch_new(engine, &epoch));
    CHECK(!is_armed(it->slot) && keys_served(it, 4) == 0);
    OK(picache_engine_reclaim(engine, epoch));
    CHECK(is_armed(it->slot) && keys_served(it, 4) == 4);

    CHECK(keys_served(it, 20) < 20 && profile_of(site).state == PICACHE_STATE_HASHED);
    // The hashed table learns the keys from before the site was megamorphic when they next miss.
    CHECK(keys_served(it, 20) < 20);
    reclaim(engine);
    CHECK(keys_served(it, 20) == 20);
}

static void in_our_memory(void) {
    picache_site *site = new_site(family, 100, NULL);
    size_t len = 99;
    CHECK(!picache_site_return_addresses(site, NULL, 0, &len) && len == 0);
    size_t slot_len = cold_slot_len(family, ACTION(CALL, .code = (uintptr_t)add), MAY_CALL);
    sender it = new_sender(engine, site, slot_len, MAY_CALL);
    go_through_each_state(site, &it);

    uintptr_t address = 0;
    FAILS(BUFFER_TOO_SMALL, "needs 2", picache_site_return_addresses(site, NULL, 0, &len));
    CHECK(len == 2);
    FAILS(BUFFER_TOO_SMALL, "needs 2", picache_site_return_addresses(site, &address, 1, &len));
    CHECK(address == 0);
    picache_slot_free(it.slot);
    OK(picache_site_return_addresses(site, &address, 1, &len));
    CHECK(len == 1 && address == it.call_end && !is_served_by_slot(&it, 1));
}

static void in_foreign_memory(void) {
    picache_site *site = new_site(family, 200, NULL);
    uintptr_t gate = (uintptr_t)text_gate, fallback = (uintptr_t)text_fallback;
    picache_slot_options *options = SIZED(slot_options, .flags = PICACHE_SLOT_MAY_CALL, .near_address = gate);
    CHECK(cold_slot_len(family, ACTION(CALL, .code = (uintptr_t)add), options) <= TEXT_SLOT_LEN);

    sender it = {.send = text_method, .slot_end = gate + TEXT_SLOT_LEN, .call_end = (uintptr_t)text_call_end};
    int writes = 0;
    OK(picache_site_attach_slot_foreign_with(site, gate, TEXT_SLOT_LEN, fallback, write_text, &writes, options,
                                             &it.slot));
    OK(picache_site_attach_foreign(site, fallback, write_text, &writes, &it.attachment));
    OK(picache_engine_publish(engine, gate, it.call_end - gate));
    go_through_each_state(site, &it);
    free_sender(&it);
}

static void a_slot_makes_no_call_by_default(void) {
    picache_site *site = new_site(family, 300, NULL);
    sender it = new_sender(engine, site, 128, NULL);
    CHECK(!is_served_by_slot(&it, 1));
    reclaim(engine);
    CHECK(!is_armed(it.slot) && !is_served_by_slot(&it, 1));
    uintptr_t address;
    size_t len;
    OK(picache_site_return_addresses(site, &address, 1, &len));
    CHECK(len == 1 && address == it.call_end);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .resolver = find_method);
    in_our_memory();
    in_foreign_memory();
    a_slot_makes_no_call_by_default();
}
