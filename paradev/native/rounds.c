#define _GNU_SOURCE
#include "rounds.h"

#include "waits.h"

/* A tag is sequence << 32 | round << 1 | withdrawn. Tags may wrap, so compare by difference. */
enum { WITHDRAWN = 1, NEXT_ROUND = 2 };
static const double YIELD_SECONDS = 1e-3, SPIN_SECONDS = 1e-4;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

typedef const Slot *Finder(const Region *region, uint64_t tag);

static const Slot *find_exact(const Region *region, uint64_t tag) {
    for (int i = 0; i < 2; i++)
        if (atomic_load(&region->slots[i].tag) == tag) return &region->slots[i];
    return NULL;
}

static const Slot *find_later(const Region *region, uint64_t tag) {
    for (int i = 0; i < 2; i++)
        if ((int64_t)(atomic_load(&region->slots[i].tag) - (tag | WITHDRAWN)) > 0)
            return &region->slots[i];
    return NULL;
}

static const Slot *sleep_for(Rounds *rounds, Region *region, Finder *find, uint64_t tag) {
    const Slot *slot;
    rounds->unlock(rounds);
    for (double until = now() + (rounds->is_behind ? SPIN_SECONDS : YIELD_SECONDS); now() < until;) {
        if (!rounds->is_behind) sched_yield();
        if ((slot = find(region, tag))) return slot;
    }
    for (bool is_brief = rounds->is_behind;; is_brief = false) {
        double seconds = is_brief ? YIELD_SECONDS : rounds->check(rounds);
        if (seconds < 0) return NULL;
        /* We announce and then look, and `post` stores and then looks, so no wake is lost. */
        uint32_t bell = atomic_load(&region->bell);
        atomic_fetch_add(&region->sleepers, 1);
        if (!find(region, tag)) sleep_on(&region->bell, bell, seconds);
        atomic_fetch_sub(&region->sleepers, 1);
        if ((slot = find(region, tag))) return slot;
    }
}

static inline const Slot *wait_for(Rounds *rounds, int peer, Finder *find, uint64_t tag) {
    Region *region = rounds->regions[peer];
    for (int spins = rounds->crowded ? 1 : SPINS; spins > 0; spins--) {
        const Slot *slot = find(region, tag);
        if (slot) return slot;
        relax();
    }
    return sleep_for(rounds, region, find, tag);
}

void enter_call(Rounds *rounds, uint64_t sequence, uint64_t fingerprint) {
    if (rounds->tag >> 32 != (uint32_t)sequence) rounds->tag = sequence << 32;
    rounds->fingerprint = fingerprint;
}

bool attend(Rounds *rounds) {
    if (!atomic_load_explicit(&rounds->interrupted, memory_order_relaxed)) return true;
    atomic_store(&rounds->interrupted, false);
    return rounds->check(rounds) >= 0;
}

Slot *open_slot(Rounds *rounds) {
    Slot *slot = &rounds->regions[rounds->rank]->slots[rounds->turn];
    if (!attend(rounds)) return NULL;
    if (rounds->unsettled) {
        uint64_t held = atomic_load(&slot->tag);
        for (int peer = 0; held && peer < rounds->size; peer++)
            if (peer != rounds->rank && !wait_for(rounds, peer, find_later, held)) return NULL;
    }
    return slot;
}

void post(Rounds *rounds) {
    Region *own = rounds->regions[rounds->rank];
    Slot *slot = &own->slots[rounds->turn];
    rounds->turn ^= 1;
    rounds->tag += NEXT_ROUND;
    rounds->unsettled = true;
    rounds->posted[rounds->rank] = slot;
    slot->fingerprint = rounds->fingerprint;
    atomic_store(&slot->tag, rounds->tag);
    if (atomic_load(&own->sleepers)) wake_sleepers(&own->bell);
}

Outcome await_peers(Rounds *rounds) {
    Outcome outcome = DONE;
    for (int peer = 0; peer < rounds->size; peer++) {
        if (peer == rounds->rank) continue;
        const Slot *slot = wait_for(rounds, peer, find_exact, rounds->tag);
        if (!slot) return GAVE_UP;
        rounds->posted[peer] = slot;
        if (slot->fingerprint != rounds->fingerprint) outcome = MISMATCH;
    }
    rounds->unsettled = false;
    return outcome;
}

void withdraw(Rounds *rounds) {
    if (rounds->unsettled)
        atomic_fetch_or(&rounds->regions[rounds->rank]->slots[rounds->turn ^ 1].tag, WITHDRAWN);
}

bool lags(const Rounds *rounds, int peer) {
    return !find_later(rounds->regions[peer], rounds->tag - NEXT_ROUND);
}

bool has_entered(const Rounds *rounds, int peer) {
    return find_later(rounds->regions[peer], rounds->tag >> 32 << 32) != NULL;
}
