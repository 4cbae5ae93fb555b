/* The carrier of ranks that share a host. */
#pragma once

#include "carrier.h"
#include "transfers.h"

typedef struct {
    Carrier carrier;
    Rounds rounds;
    Region *seats; /* the mapping, of which the current ranks may use only some */
    int seat_count;
    PyObject *check;
    PyThreadState *unlocked; /* set while the thread in a transfer has let go of the GIL */
} Segment;

extern PyTypeObject SegmentType;

/* Takes the GIL back, and turns a failure into -1 with an exception. */
int conclude(Segment *segment, Outcome outcome);
