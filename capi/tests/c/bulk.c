// Making and attaching all of a function's sites at once.
#include "slot.h"

enum { SITES = 3, SLOT_LEN = 96 };
static const uint64_t selectors[SITES] = {100, 200, 300};

static picache_engine *engine;
static picache_family *family;

static uint64_t count_sites(void) {
    picache_stats stats = stats_of(engine);
    uint64_t count = 0;
    for (size_t state = 0; state < LEN(stats.sites); state++) count += stats.sites[state];
    return count;
}

static void free_sites(picache_site **sites) {
    for (int i = 0; i < SITES; i++) picache_site_free(sites[i]);
}

static void each_site_has_its_selector_and_options(void) {
    picache_site *sites[SITES];
    OK(picache_family_sites(family, selectors, NULL, SITES, sites));
    for (int i = 0; i < SITES; i++) CHECK(call(sites[i], OBJECT(1)) == selectors[i] + 1 && asked.user_word == 0);
    free_sites(sites);

    picache_site_options options[SITES];
    for (int i = 0; i < SITES; i++) options[i] = *SIZED(site_options, .user_word = 40 + i);
    options[1].flags = PICACHE_SITE_BOUND;
    OK(picache_family_sites(family, selectors, options, SITES, sites));
    for (int i = 0; i < SITES; i++) {
        CHECK(call(sites[i], OBJECT(1)) == selectors[i] + 1 && asked.user_word == 40u + i);
        CHECK(profile_of(sites[i]).state == (i == 1 ? PICACHE_STATE_BOUND : PICACHE_STATE_MONOMORPHIC));
    }
    free_sites(sites);
    OK(picache_family_sites(family, NULL, NULL, 0, NULL));
    CHECK(count_sites() == 0);
}

// The call fails, makes no site, and stores null in place of each handle.
#define MAKES_NONE(error, text, family, selectors, options) \
    do { \
        picache_site *sites[SITES]; \
        memset(sites, 0xff, sizeof sites); \
        FAILS(error, text, picache_family_sites(family, selectors, options, SITES, sites)); \
        CHECK(!sites[0] && !sites[1] && !sites[2] && count_sites() == 0); \
    } while (0)

static void one_refused_site_refuses_all(void) {
    picache_site_options options[SITES];
    for (int i = 0; i < SITES; i++) options[i] = *SIZED(site_options, );
    MAKES_NONE(INVALID_ARGUMENT, "`family` is null", NULL, selectors, options);
    MAKES_NONE(INVALID_ARGUMENT, "`selectors` is null", family, NULL, options);
    FAILS(INVALID_ARGUMENT, "`out` is null", picache_family_sites(family, selectors, options, SITES, NULL));
    picache_site *site;
    FAILS(INVALID_ARGUMENT, "cannot have", picache_family_sites(family, selectors, options, SIZE_MAX, &site));

    options[2] = *SIZED(site_options, .limit = 17);
    MAKES_NONE(OUT_OF_RANGE, "limit", family, selectors, options);
    options[2] = *SIZED(site_options, .flags = 1u << 31);
    MAKES_NONE(INVALID_ARGUMENT, "options[2]: 0x80000000 is not a known", family, selectors, options);
    options[1].size = 0;
    MAKES_NONE(INVALID_ARGUMENT, "options[1]: `size` is 0", family, selectors, options);
    options[0].size = 0;
    MAKES_NONE(INVALID_ARGUMENT, "`options->size` is 0", family, selectors, options);
}

// A newer header has longer structs, so the items of its arrays are further apart.
static void a_newer_callers_options(void) {
    struct {
        picache_site_options options;
        uint64_t later;
    } newer[SITES];
    memset(newer, 0, sizeof newer);
    for (int i = 0; i < SITES; i++) newer[i].options.size = sizeof *newer, newer[i].options.user_word = 40 + i;
    picache_site *made[SITES];
    OK(picache_family_sites(family, selectors, &newer[0].options, SITES, made));
    for (int i = 0; i < SITES; i++) CHECK(call(made[i], OBJECT(1)) == selectors[i] + 1 && asked.user_word == 40u + i);
    free_sites(made);

    newer[2].later = 1;
    MAKES_NONE(NEWER_OPTION, "options[2]", family, selectors, &newer[0].options);
}

// A block with a method for each site, which is one send. The first has no slot.
typedef struct {
    picache_code *code;
    picache_site *sites[SITES];
    picache_site_place places[SITES];
    method *sends[SITES];
    picache_attachment *attachments[SITES];
    picache_slot *slots[SITES];
} block;

static void emit_slot(emitter *to, picache_site_place *place) {
    uint8_t bytes[SLOT_LEN + 7];
    size_t len, branch;
    OK(picache_slot_sequence(SLOT_LEN, to->at, bytes, sizeof bytes, &len, &branch));
    place->slot = to->at + branch, place->slot_len = SLOT_LEN;
    emit(to, bytes, len);
    emit(to, epilogue, sizeof epilogue);
    place->fallback = to->at;
}

static block emit_block(void) {
    emitter to = new_function(engine);
    block made = {.code = to.code};
    OK(picache_family_sites(family, selectors, NULL, SITES, made.sites));
    for (int i = 0; i < SITES; i++) {
        made.sends[i] = (method *)(to.start + to.at);
        made.places[i] = *SIZED(site_place, .site = made.sites[i]);
        emit_sequence(&to, PICACHE_SEQUENCE_LANDING_PAD);
        emit(&to, prologue, sizeof prologue);
        if (i > 0) emit_slot(&to, &made.places[i]);
        made.places[i].call = emit_sequence(&to, PICACHE_SEQUENCE_CALL);
        emit(&to, mark_result, sizeof mark_result);
        emit(&to, epilogue, sizeof epilogue);
    }
    return made;
}

static picache_status attach(block *it) {
    memset(it->attachments, 0xff, sizeof it->attachments);
    memset(it->slots, 0xff, sizeof it->slots);
    return picache_code_attach_all(it->code, it->places, SITES, it->attachments, it->slots);
}

// Runs each send of a block that has just been attached, and frees the block.
static void run_and_free(block *it) {
    OK(picache_code_publish(it->code));
    CHECK(stats_of(engine).links == SITES && !it->slots[0]);
    for (int i = 0; i < SITES; i++) {
        uint64_t result = selectors[i] + 1;
        CHECK(it->sends[i](OBJECT(1), 0) == result + BY_FALLBACK);
        CHECK(it->sends[i](OBJECT(1), 0) == result + (i == 0 ? BY_FALLBACK : 0));
    }
    // Each handle is that of its own place.
    for (int i = 0; i < SITES; i++) {
        size_t len;
        picache_slot_free(it->slots[i]);
        CHECK(it->sends[i](OBJECT(1), 0) == selectors[i] + 1 + BY_FALLBACK);
        picache_attachment_free(it->attachments[i]);
        CHECK(!picache_site_return_addresses(it->sites[i], NULL, 0, &len) && len == 0);
    }
    free_sites(it->sites);
    picache_code_free(it->code);
}

static void calls_and_slots_are_attached(void) {
    block it = emit_block();
    it.places[2].slot_options = MAY_CALL;
    OK(attach(&it));
    // Only the slot that may call adds a return address to its site.
    uintptr_t addresses[2];
    size_t len;
    CHECK(!picache_site_return_addresses(it.sites[1], addresses, 2, &len) && len == 1);
    CHECK(!picache_site_return_addresses(it.sites[2], addresses, 2, &len) && len == 2);
    run_and_free(&it);
}

static void calls_alone_need_no_array_of_slots(void) {
    block it = emit_block();
    OK(picache_code_attach_all(it.code, NULL, 0, NULL, NULL));
    FAILS(INVALID_ARGUMENT, "`slots` is null", picache_code_attach_all(it.code, it.places, 2, it.attachments, NULL));
    OK(picache_code_attach_all(it.code, it.places, 1, it.attachments, NULL));
    OK(picache_code_publish(it.code));
    CHECK(it.sends[0](OBJECT(1), 0) == selectors[0] + 1 + BY_FALLBACK);
    picache_attachment_free(it.attachments[0]);
    free_sites(it.sites);
    picache_code_free(it.code);
}

// With this value in a field of the last place, attaching fails and leaves nothing attached.
#define ATTACHES_NONE(error, text, field, value) \
    do { \
        picache_site_place right = it.places[2]; \
        it.places[2].field = value; \
        FAILS(error, text, attach(&it)); \
        for (int i = 0; i < SITES; i++) CHECK(!it.attachments[i] && !it.slots[i]); \
        CHECK(stats_of(engine).links == 0); \
        it.places[2] = right; \
    } while (0)

static void one_refused_place_refuses_all(void) {
    block it = emit_block();
    picache_site *stranger = new_site(FAMILY(new_engine(NULL), .flags = 0), 100, NULL);
    FAILS(INVALID_ARGUMENT, "`code` is null", picache_code_attach_all(NULL, it.places, SITES, it.attachments, it.slots));
    FAILS(INVALID_ARGUMENT, "`places` is null", picache_code_attach_all(it.code, NULL, SITES, it.attachments, it.slots));
    FAILS(INVALID_ARGUMENT, "`attachments` is null", picache_code_attach_all(it.code, it.places, SITES, NULL, it.slots));
    ATTACHES_NONE(INVALID_ARGUMENT, "places[2]: `site` is null", site, NULL);
    ATTACHES_NONE(INVALID_ARGUMENT, "places[2]: `size` is 0", size, 0);
    ATTACHES_NONE(INVALID_ARGUMENT, "places[2]: 0x2 is not a known", slot_options, SIZED(slot_options, .flags = 2));
    ATTACHES_NONE(WRONG_OWNER, "engine", site, stranger);
    ATTACHES_NONE(NOT_A_CALL, "call", call, 0);
    ATTACHES_NONE(ALREADY_ATTACHED, "attached", call, it.places[0].call);
    ATTACHES_NONE(OUT_OF_RANGE, "end", slot_len, SIZE_MAX);
    ATTACHES_NONE(INVALID_GATE, "itself", fallback, it.places[2].slot);

    // The block can still be attached.
    OK(attach(&it));
    run_and_free(&it);
}

int main(void) {
    engine = new_engine(NULL);
    family = FAMILY(engine, .flags = 0);
    each_site_has_its_selector_and_options();
    one_refused_site_refuses_all();
    a_newer_callers_options();
    calls_and_slots_are_attached();
    calls_alone_need_no_array_of_slots();
    one_refused_place_refuses_all();
}
