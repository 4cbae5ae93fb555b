/* Reductions and moves, cut into pieces that stay in the cache on their way through the slots. */
#pragma once

#include "ranges.h"
#include "rounds.h"

/* Where a slot holds its piece of data that is so long in all. */
static inline size_t cell_for(size_t bytes) {
    return bytes <= INLINE_BYTES ? offsetof(Slot, inline_data) : offsetof(Slot, data);
}

/* Posts a piece of this rank's inputs, with the length of the whole, and waits for the others'. */
Outcome share_piece(Rounds *rounds, Range own, size_t index);

/* Reduces one stream, into the outputs of the ranks that have any. */
Outcome reduce_all(Rounds *rounds, const Stream *stream);

/* Reduces `streams[r]` on rank r. */
Outcome reduce_apart(Rounds *rounds, const Stream *streams);

/* Sends `sends[r]` to rank r, or `sends[0]` to all if `common`, and fills `receives[r]` from rank
 * r. The parts of a rank's own entry in `receives` carry their inputs too. */
Outcome move(Rounds *rounds, const Stream *sends, bool common, const Stream *receives);
