/* The carrier that goes within each host, then among hosts, then within each host again.
 *
 * Among hosts the link carries the data. Within one, the segment does, or else the link too. MPI
 * only moves bytes: its own collectives cannot be abandoned, and choose their order by length.
 * paradev/transport/topology.py gives the order of addition.
 *
 * Every transfer that may meet a different one begins by the same route, and a rank sends before
 * it waits. So some rank finds a mismatch, and none can finish: it would need word from all.
 */
#pragma once

#include "link.h"
#include "segment.h"

enum { NOBODY = -1, MOST_PARTNERS = 31 };

typedef struct {
    int peer, is_first;
} Partner;

typedef struct {
    Carrier carrier;
    Segment *segment; /* NULL if the link serves within this host too */
    Link *link;
    int *peers; /* by rank */
    int *ranks; /* host by host, beginning with this one. The first rank of each is its leader. */
    int *host_starts, host_count; /* where each host begins in `ranks`, and where the last ends */
    int neighbour_count, seat; /* the ranks of this host, and which of them this is */
    int lanes; /* how many ranks of each host may take a slice among hosts */
    int stand_in, stands_in_for, partner_count;
    Partner partners[MOST_PARTNERS];
    char *scratch;
    size_t scratch_bytes;
} Levels;

extern PyTypeObject LevelsType;

/* The peer in a seat of this host. */
static inline int neighbour(const Levels *self, int seat) { return self->peers[self->ranks[seat]]; }

int share_in_levels(Carrier *carrier, uint64_t fingerprint, Range own, Note *notes);
int reduce_in_levels(Carrier *carrier, uint64_t fingerprint, Op op, Stream *streams, bool is_common);
int move_in_levels(Carrier *carrier, const Stream *sends, bool is_common, const Stream *receives);
