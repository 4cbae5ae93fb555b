/* The way between this rank and one peer: a ring in each direction, or else the hub's envelopes. */
#pragma once

#include "envelopes.h"
#include "pacing.h"

/* A letter's body is an array. `Letter.wrapping` in collectives/letters.py says what that stands for. */
enum { BARE = -1, LABELLED = -2 };

typedef struct {
    uint64_t stamp; /* its epoch, and in the lower half its turn */
    int64_t wrapping;
    PyObject *name;
    PyObject *body; /* NULL if there was no memory for it */
    size_t bytes;
} Letter;

typedef struct {
    End out, in;
    Way far_out, far_in;
    uint64_t sent, arrived; /* the next serial in each direction */

    bool is_writing;     /* the claim on `out` */
    bool is_unreadable;  /* the peer may not read this process's memory */
    bool has_stalled;    /* the peer let a letter wait, and has consumed no record since `stalled_at` */
    uint32_t stalled_at;

    bool is_reading;     /* the claim on `in`, and on all below */
    bool is_amid;        /* whether `coming` has begun, of which `done` bytes are here */
    Letter coming;
    size_t done;
    Letter *letters;     /* those that have arrived, and that Python has not filed */
    size_t count, room;
} Route;

/* Whether it goes over MPI. Its records may then be touched only under the hub's lock. */
static inline bool is_far(const Route *route) { return route->far_in.envelopes; }

static inline bool has_way(const Route *route) { return route->in.ring || is_far(route); }

static inline size_t longest_on(const Route *route) {
    return is_far(route) ? longest_envelope(route->far_out.envelopes) : longest_record(&route->out);
}

/* Each record leaves room to spare, so that its letter can always be voided. NULL if there is none. */
static inline char *reserve_on(Route *route, size_t bytes, bool may_pile_up) {
    return is_far(route) ? reserve_envelope(&route->far_out, bytes, may_pile_up) : reserve_record(&route->out, bytes, 1);
}

static inline void publish_on(Route *route, int kind, size_t bytes) {
    if (is_far(route)) publish_envelope(&route->far_out, kind, bytes);
    else publish_record(&route->out, kind, bytes);
}

/* How many records the peer has taken off this rank's hands. It may wrap. */
static inline uint32_t taken_on(const Route *route) {
    return is_far(route) ? envelopes_sent(&route->far_out) : route->out.ring->records_consumed;
}

static inline Cell *peek_on(const Route *route) { return is_far(route) ? peek_envelope(&route->far_in) : peek_record(&route->in); }

static inline char *content_on(const Route *route, Cell *cell) { return is_far(route) ? cell->content : content_of_record(&route->in, cell); }

static inline void consume_on(Route *route, const Cell *cell) {
    if (is_far(route)) consume_envelope(&route->far_in);
    else consume_record(&route->in, cell);
}
