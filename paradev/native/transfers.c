#include "transfers.h"

#include "ranges.h"

enum {
    HOT_BYTES = 4 << 10,        /* stays in the first-level cache between two copies */
    LOCKED_BYTES = 16 << 10,    /* up to here, letting other threads run costs more than the work */
    WHOLE_BYTES = 16 << 10,     /* up to here, a second round costs more than folding everything */
    PAIR_WHOLE_BYTES = 64 << 10, /* the same for two ranks, which copy no more that way */
    PIECE_BYTES = 512 << 10,
};

static void copy_in(Rounds *rounds, Range range, char *cell) {
    size_t bytes = range.stop - range.start;
    begin_write(&rounds->pacing, bytes);
    EACH_SPAN(span, range)
        (rounds->pacing.past_cache ? copy_past_cache : copy_bytes)(
            cell + span.in_range, span.part->input + span.in_part, span.bytes);
    finish_copies();
    end_write(&rounds->pacing, bytes);
}

static void copy_out(Range range, const char *cell) {
    EACH_SPAN(span, range) write_output(range, span, cell + span.in_range);
    finish_copies();
}

/* Folds a span of what the peers posted, `cell` bytes into their slots, with our own input. */
static void fold(const Rounds *rounds, Span span, size_t cell, char *into) {
    const char *sources[rounds->size];
    for (int rank = 0; rank < rounds->size; rank++)
        sources[rank] = (const char *)rounds->posted[rank] + cell + span.in_range;
    sources[rounds->rank] = span.part->input + span.in_part;
    span.part->kernel(into, sources, rounds->size, span.bytes);
}

/* The same, into both our output and that cell of our next slot. */
static void fold_and_share(const Rounds *rounds, Range range, Span span, Slot *slot, size_t cell) {
    _Alignas(64) char scratch[HOT_BYTES];
    for (size_t done = 0; done < span.bytes; done += HOT_BYTES) {
        Span hot = {span.part, span.in_part + done, span.in_range + done,
                    least(HOT_BYTES, span.bytes - done)};
        char *shared = (char *)slot + cell + hot.in_range;
        char *result = rounds->pacing.past_cache ? scratch : shared;
        fold(rounds, hot, cell, result);
        if (result != shared) copy_past_cache(shared, result, hot.bytes);
        write_output(range, hot, result);
    }
    finish_copies();
}

static size_t piece_bytes(const Rounds *rounds) {
    /* Where ranks share cores, every round costs a context switch. */
    return rounds->crowded ? SLOT_BYTES : PIECE_BYTES;
}

/* The size of a cell, when a slot holds one for each rank. */
static size_t cell_bytes(const Rounds *rounds) {
    size_t size = (size_t)rounds->size;
    return least(most(piece_bytes(rounds) / size, 16 << 10), SLOT_BYTES / size) / 128 * 128;
}

/* Every rank posts all of its input, and folds all that it keeps. */
static Outcome reduce_whole(Rounds *rounds, const Stream *stream) {
    size_t piece = piece_bytes(rounds), index = 0;
    size_t cell = stream->bytes <= INLINE_BYTES ? offsetof(Slot, inline_data) : offsetof(Slot, data);
    do {
        Range range = piece_of(whole(stream), index, piece);
        Slot *slot = open_slot(rounds);
        if (!slot) return GAVE_UP;
        copy_in(rounds, range, (char *)slot + cell);
        post(rounds);
        Outcome outcome = await_peers(rounds);
        if (outcome != DONE) return outcome;
        EACH_SPAN(span, range)
            if (span.part->output) fold(rounds, span, cell, span.part->output + span.in_part);
    } while (++index * piece < stream->bytes);
    return DONE;
}

/* Rank r folds `slices[r]`. Cell r of a slot holds the next piece of input for rank r, and a
 * rank's own cell, if results are `shared`, holds its result for the piece before. */
static Outcome reduce_sliced(Rounds *rounds, const Range *slices, bool shared) {
    size_t cell = cell_bytes(rounds), longest = 1, own = (size_t)rounds->rank;
    size_t size = (size_t)rounds->size, own_cell = offsetof(Slot, data) + own * cell;
    for (size_t rank = 0; rank < size; rank++)
        longest = most(longest, slices[rank].stop - slices[rank].start);
    size_t pieces = (longest + cell - 1) / cell;

    for (size_t index = 0;; index++) {
        Slot *slot = open_slot(rounds);
        if (!slot) return GAVE_UP;
        if (index > 0) {
            Range range = piece_of(slices[own], index - 1, cell);
            EACH_SPAN(span, range) {
                if (shared)
                    fold_and_share(rounds, range, span, slot, own_cell);
                else
                    fold(rounds, span, own_cell, span.part->output + span.in_part);
            }
        }
        if (index == pieces && !shared) return DONE;
        for (size_t rank = 0; rank < size; rank++)
            if (rank != own) copy_in(rounds, piece_of(slices[rank], index, cell), slot->data + rank * cell);
        post(rounds);
        Outcome outcome = await_peers(rounds);
        if (outcome != DONE) return outcome;
        for (size_t rank = 0; shared && index > 0 && rank < size; rank++)
            if (rank != own)
                copy_out(piece_of(slices[rank], index - 1, cell),
                         rounds->posted[rank]->data + rank * cell);
        if (index == pieces) return DONE;
    }
}

Outcome reduce_all(Rounds *rounds, const Stream *stream) {
    size_t size = (size_t)rounds->size;
    if (stream->bytes > LOCKED_BYTES) rounds->unlock(rounds);
    if (stream->bytes <= (size == 2 ? PAIR_WHOLE_BYTES : WHOLE_BYTES)) return reduce_whole(rounds, stream);
    Range slices[size];
    size_t share = (stream->bytes + 64 * size - 1) / (64 * size) * 64;
    for (size_t rank = 0; rank < size; rank++) slices[rank] = piece_of(whole(stream), rank, share);
    return reduce_sliced(rounds, slices, true);
}

Outcome reduce_apart(Rounds *rounds, const Stream *streams) {
    Range slices[rounds->size];
    for (int rank = 0; rank < rounds->size; rank++) slices[rank] = whole(&streams[rank]);
    rounds->unlock(rounds);
    return reduce_sliced(rounds, slices, false);
}

Outcome move(Rounds *rounds, const Stream *sends, bool common, const Stream *receives) {
    size_t cell = common ? piece_bytes(rounds) : cell_bytes(rounds), longest = 0, index = 0;
    size_t size = (size_t)rounds->size, own = (size_t)rounds->rank, cells = common ? 1 : size;
    for (size_t rank = 0; rank < cells; rank++) longest = most(longest, sends[rank].bytes);
    do {
        if (longest > LOCKED_BYTES) rounds->unlock(rounds);
        Slot *slot = open_slot(rounds);
        if (!slot) return GAVE_UP;
        slot->length = longest;
        for (size_t rank = 0; rank < cells; rank++)
            if (common || rank != own)
                copy_in(rounds, piece_of(whole(&sends[rank]), index, cell), slot->data + rank * cell);
        post(rounds);
        Range kept = piece_of(whole(&receives[own]), index, cell);
        EACH_SPAN(span, kept) write_output(kept, span, span.part->input + span.in_part);
        finish_copies();
        Outcome outcome = await_peers(rounds);
        if (outcome != DONE) return outcome;
        for (size_t rank = 0; rank < size; rank++) {
            if (rank == own) continue;
            longest = most(longest, rounds->posted[rank]->length);
            copy_out(piece_of(whole(&receives[rank]), index, cell),
                     rounds->posted[rank]->data + (common ? 0 : own * cell));
        }
    } while (++index * cell < longest);
    return DONE;
}
