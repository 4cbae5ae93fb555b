/* Reductions in two levels. paradev/transport/topology.py gives the order of addition. */
#pragma once

#include "segment.h"

enum { FRAME_HEADER_BYTES = 64, NOBODY = -1, MOST_PARTNERS = 31 };

typedef struct {
    int peer, is_first;
} Partner;

typedef struct {
    Carrier carrier;
    Segment *segment; /* NULL if the link serves within this host too */
    PyObject *link;
    size_t payload_bytes;
    PyObject *channel;
    int *neighbours, neighbour_count, seat; /* the peers of this host, and which of them this is */
    int lanes; /* how many ranks of each host may take a slice among hosts */
    int stand_in, stands_in_for, partner_count;
    Partner partners[MOST_PARTNERS];
    char *scratch;
    size_t scratch_bytes;
} Reducer;

/* Adds the types of the two levels to the module. -1 with an exception. */
int add_levels(PyObject *module);

int reduce_in_levels(Carrier *reducer, uint64_t fingerprint, Op op, Stream *streams, bool is_common);

/* The methods of paradev/transport/link.py. They need the GIL, and fail with an exception. */
int link_begin(Reducer *self, uint64_t fingerprint);
int link_expect(Reducer *self, int peer, size_t frames);
int link_send(Reducer *self, int peer, size_t bytes);
int link_finish(Reducer *self);

/* The payloads of frames, which the link keeps alive. */
char *link_blank(Reducer *self);
const char *link_receive(Reducer *self, int peer);
