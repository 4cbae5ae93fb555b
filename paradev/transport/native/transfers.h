/* Reductions and moves, cut into pieces that stay in the cache on their way through the slots. */
#pragma once

#include "kernels.h"
#include "rounds.h"

/* One array. The parts of a stream travel end to end, which is all that fusion takes. */
typedef struct {
    const char *input;
    char *output; /* NULL if this rank does not keep the result */
    size_t offset, bytes;
    Kernel *kernel;
} Part;

typedef struct {
    Part *parts;
    size_t count, bytes;
} Stream;

/* Gives the parts their offsets. */
Stream stream_of(Part *parts, size_t count);

/* Reduces one stream, into the outputs of the ranks that have any. */
Outcome reduce_all(Rounds *rounds, const Stream *stream);

/* Reduces `streams[r]` on rank r. */
Outcome reduce_apart(Rounds *rounds, const Stream *streams);

/* Sends `sends[r]` to rank r, or `sends[0]` to all if `common`, and fills `receives[r]` from rank
 * r. The parts of a rank's own entry in `receives` carry their inputs too. */
Outcome move(Rounds *rounds, const Stream *sends, bool common, const Stream *receives);
