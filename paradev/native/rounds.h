/* Rounds over a shared segment: every rank fills a slot, posts it, and waits for all the others.
 *
 * Each rank has two slots and alternates between them. That makes a closing barrier needless: a
 * rank that has seen everyone post round k knows that they have all finished reading round k - 1.
 *
 * A post carries a tag, (sequence number, round), and readers look for the tag in either slot. So
 * a rank may give up on a call at any point and go on to the next. It then lacks the knowledge
 * above, and `open_slot` regains it by waiting until every peer has posted something later than
 * what the slot holds. The rank furthest behind is never held up by that rule, so all get through.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "pacing.h"
#include "rings.h"

enum { SLOT_BYTES = 1 << 20, INLINE_BYTES = 104 };

typedef struct {
    /* Separate by 128 bytes, since processors fetch cache lines in pairs. */
    _Alignas(128) _Atomic uint64_t tag;
    uint64_t fingerprint;
    uint64_t length; /* of what the rank has to send in the whole transfer */
    char inline_data[INLINE_BYTES]; /* a tiny payload shares the tag's pair of cache lines */
    _Alignas(128) char data[SLOT_BYTES];
} Slot;

typedef struct {
    _Alignas(128) _Atomic uint32_t bell; /* the futex on which peers wait for this rank */
    _Atomic uint32_t sleepers;
    Slot slots[2];
    Mailroom mailroom; /* for pairs, which take no part in rounds */
} Region;

typedef enum { DONE, MISMATCH, GAVE_UP } Outcome;

typedef struct Rounds Rounds;
struct Rounds {
    Region **regions; /* by rank */
    const Slot **posted; /* each rank's slot in the round last waited for */
    int rank, size;
    bool crowded;   /* ranks outnumber cores, so spinning would keep a peer from running */
    bool is_behind; /* the call runs behind a thread that computes, to which yielding would lose the core */
    int turn;       /* which of our slots is filled next */
    bool unsettled; /* our last post was not seen to be answered by all */
    uint64_t tag;   /* of the current round */
    uint64_t fingerprint;
    bool may_read;  /* no rank has been forbidden to read a peer's memory */
    Choices moves[2]; /* whether peers read directly: if this rank only sends, and if not */
    atomic_bool interrupted; /* asks for a call of `check` even if nothing has to wait */

    /* Called before anything slow, to let other threads run. */
    void (*unlock)(Rounds *);
    /* Called between sleeps. Gives the seconds until the next call, or less than 0 to give up.
     * It is segment.c's `check`, which calls `Group.check` in Python. */
    double (*check)(Rounds *);
};

double now(void);

/* Makes the next round the first of call `sequence`, unless that call is already under way. */
void enter_call(Rounds *rounds, uint64_t sequence, uint64_t fingerprint);

/* Calls `check` if that has been asked for. False on giving up. */
bool attend(Rounds *rounds);

/* The slot to fill for the next round, or NULL on giving up. */
Slot *open_slot(Rounds *rounds);

void post(Rounds *rounds);

Outcome await_peers(Rounds *rounds);

/* Takes back an unanswered post, so that a late peer cannot complete a call that we gave up. */
void withdraw(Rounds *rounds);

/* Whether `peer` has yet to post the current round. */
bool lags(const Rounds *rounds, int peer);

/* Whether `peer` has posted any round of the current call. */
bool has_entered(const Rounds *rounds, int peer);
