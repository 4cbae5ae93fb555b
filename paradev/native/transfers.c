#include "transfers.h"

#include "reads.h"

enum {
    HOT_BYTES = 16 << 10,       /* stays in the first-level cache between two copies */
    LOCKED_BYTES = 16 << 10,    /* up to here, letting other threads run costs more than the work */
    WHOLE_BYTES = 16 << 10,     /* up to here, a second round costs more than folding everything */
    SMALLEST_PIECE = 32 << 10,
    LARGEST_PIECE = 128 << 10,
    DIRECT_BYTES = 256 << 10,   /* below this, a system call costs more than a second copy */
};

static void copy_in(Range range, char *cell) {
    EACH_SPAN(span, range) copy_for_peer(cell + span.in_range, span.part->input + span.in_part, span.bytes);
}

static void copy_out(Range range, const char *cell) {
    EACH_SPAN(span, range) write_output(range, span, cell + span.in_range);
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
        Span hot = {span.part, span.in_part + done, span.in_range + done, least(HOT_BYTES, span.bytes - done)};
        bool is_kept = span.part->output && is_cached(range, span);
        char *result = is_kept ? span.part->output + hot.in_part : scratch;
        fold(rounds, hot, cell, result);
        copy_for_peer((char *)slot + cell + hot.in_range, result, hot.bytes);
        if (!is_kept) write_output(range, hot, result);
    }
}

/* Small pieces let one rank copy in while another copies out. */
static size_t piece_bytes(const Rounds *rounds, size_t bytes) {
    if (rounds->crowded) return SLOT_BYTES; /* Every round then costs a context switch. */
    return least(LARGEST_PIECE, most(SMALLEST_PIECE, bytes / 4 / 128 * 128));
}

/* The size of a piece, when a slot holds one for each rank. */
static size_t cell_bytes(const Rounds *rounds, size_t bytes) {
    return least(piece_bytes(rounds, bytes), SLOT_BYTES / (size_t)rounds->size / 128 * 128);
}

Outcome share_piece(Rounds *rounds, Range own, size_t index) {
    Slot *slot = open_slot(rounds);
    if (!slot) return GAVE_UP;
    slot->length = length_of(own);
    copy_in(piece_of(own, index, SLOT_BYTES), (char *)slot + cell_for(length_of(own)));
    post(rounds);
    return await_peers(rounds);
}

static bool keeps_any(const Stream *stream) {
    for (size_t index = 0; index < stream->count; index++)
        if (stream->parts[index].output) return true;
    return false;
}

/* Every rank posts all of its input, and folds all that it keeps. A slot's length says whether its
 * rank keeps anything, so that a lone root can stop posting. */
static Outcome reduce_whole(Rounds *rounds, const Stream *stream) {
    size_t piece = piece_bytes(rounds, stream->bytes), index = 0;
    size_t cell = cell_for(stream->bytes);
    bool keeps = keeps_any(stream), is_needed = true;
    do {
        Range range = piece_of(whole(stream), index, piece);
        Slot *slot = open_slot(rounds);
        if (!slot) return GAVE_UP;
        if (is_needed) copy_in(range, (char *)slot + cell);
        slot->length = keeps;
        post(rounds);
        Outcome outcome = await_peers(rounds);
        if (outcome != DONE) return outcome;
        is_needed = false;
        for (int rank = 0; rank < rounds->size; rank++) is_needed |= rank != rounds->rank && rounds->posted[rank]->length;
        EACH_SPAN(span, range)
            if (span.part->output) fold(rounds, span, cell, span.part->output + span.in_part);
    } while (++index * piece < stream->bytes);
    return DONE;
}

/* Rank r folds `slices[r]`. Cell r of a slot holds the next piece of input for rank r, and a
 * rank's own cell, if results are `shared`, holds its result for the piece before. */
static Outcome reduce_sliced(Rounds *rounds, const Range *slices, bool shared) {
    size_t size = (size_t)rounds->size, own = (size_t)rounds->rank, longest = 1;
    for (size_t rank = 0; rank < size; rank++)
        longest = most(longest, slices[rank].stop - slices[rank].start);
    size_t cell = cell_bytes(rounds, longest), own_cell = offsetof(Slot, data) + own * cell;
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
            if (rank != own) copy_in(piece_of(slices[rank], index, cell), slot->data + rank * cell);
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
    if (stream->bytes <= WHOLE_BYTES || size == 2) return reduce_whole(rounds, stream); /* Two ranks copy no more that way. */
    Range slices[size];
    size_t share = (stream->bytes + 64 * size - 1) / (64 * size) * 64;
    for (size_t rank = 0; rank < size; rank++) slices[rank] = piece_of(whole(stream), rank, share);
    return reduce_sliced(rounds, slices, true);
}

Outcome reduce_apart(Rounds *rounds, const Stream *streams) {
    Range slices[rounds->size];
    for (int rank = 0; rank < rounds->size; rank++) slices[rank] = whole(&streams[rank]);
    if (streams->bytes > LOCKED_BYTES) rounds->unlock(rounds);
    return reduce_sliced(rounds, slices, false);
}

typedef struct {
    Rounds *rounds;
    const Stream *sends, *receives;
    bool common;
} Move;

/* A slot's `length` in a move, if it holds no data. */
static const uint64_t DIRECT = UINT64_MAX, READ_FAILED = UINT64_MAX - 1, READ_FORBIDDEN = UINT64_MAX - 2;
static const uint64_t READ_GIVEN_UP = UINT64_MAX - 3;

static size_t longest_send(const Move *move) {
    size_t longest = 0;
    for (int rank = 0; rank < (move->common ? 1 : move->rounds->size); rank++)
        if (move->common || rank != move->rounds->rank) longest = most(longest, move->sends[rank].bytes);
    return longest;
}

/* Reads from the peers that have posted their whereabouts. Gives 0, or why a read has failed. */
static uint64_t read_peers(const Move *move) {
    Rounds *rounds = move->rounds;
    for (int step = 1; step < rounds->size; step++) {
        int peer = (rounds->rank + step) % rounds->size; /* so that all do not read one peer at once */
        const Stream *stream = &move->receives[peer];
        if (rounds->posted[peer]->length != DIRECT) continue;
        Whereabouts source = ((const Whereabouts *)rounds->posted[peer]->data)[move->common ? 0 : rounds->rank];
        for (size_t index = 0; index * READ_BYTES < stream->bytes; index++) {
            if (index && !attend(rounds)) return READ_GIVEN_UP;
            int error = read_directly(&source, piece_of(whole(stream), index, READ_BYTES));
            if (error) return is_forbidden(error) ? READ_FORBIDDEN : READ_FAILED;
        }
    }
    return 0;
}

/* The owners wait in this round, so their arrays outlive the reads. An owner that has given up
 * has withdrawn from it, so no reader gets through with what it has read since. */
static Outcome close_reads(Rounds *rounds, uint64_t verdict, bool *have_failed) {
    Slot *slot = open_slot(rounds);
    if (!slot) return GAVE_UP;
    slot->length = verdict;
    post(rounds);
    Outcome outcome = await_peers(rounds);
    for (int rank = 0; outcome == DONE && rank < rounds->size; rank++) {
        *have_failed |= rounds->posted[rank]->length != 0;
        rounds->may_read &= rounds->posted[rank]->length != READ_FORBIDDEN;
    }
    return outcome;
}

/* The size of the pieces of a rank whose longest stream has so many bytes. */
static size_t step_bytes(const Move *move, size_t longest) { return (move->common ? piece_bytes : cell_bytes)(move->rounds, longest); }

static size_t steps_for(const Move *move, size_t longest) { return (longest + step_bytes(move, longest) - 1) / step_bytes(move, longest); }

/* Each sender chooses whether its peers read its arrays, or get them piece by piece in its slots. */
static Outcome run_move(const Move *move, bool is_direct) {
    Rounds *rounds = move->rounds;
    size_t size = (size_t)rounds->size, own = (size_t)rounds->rank, cells = move->common ? 1 : size;
    size_t own_longest = longest_send(move), cell = step_bytes(move, own_longest), index = 0, steps = 0;
    Range kept = whole(&move->receives[own]);
    bool has_reads = is_direct;
    uint64_t verdict = 0;
    do {
        Slot *slot = open_slot(rounds);
        if (!slot) return GAVE_UP;
        slot->length = is_direct ? DIRECT : own_longest;
        for (size_t rank = 0; rank < cells; rank++) {
            if (is_direct)
                ((Whereabouts *)slot->data)[rank] = whereabouts_of(&move->sends[rank]);
            else if (move->common || rank != own)
                copy_in(piece_of(whole(&move->sends[rank]), index, cell), slot->data + rank * cell);
        }
        post(rounds);
        if (!is_direct) copy_own(piece_of(kept, index, cell));
        Outcome outcome = await_peers(rounds);
        if (outcome != DONE) return outcome;
        for (size_t rank = 0; rank < size; rank++) {
            const Slot *theirs = rounds->posted[rank];
            has_reads |= theirs->length == DIRECT;
            if (theirs->length == DIRECT) continue;
            size_t their_cell = step_bytes(move, theirs->length);
            steps = most(steps, steps_for(move, theirs->length));
            if (rank != own)
                copy_out(piece_of(whole(&move->receives[rank]), index, their_cell), theirs->data + (move->common ? 0 : own * their_cell));
        }
        if (!index && has_reads && (verdict = read_peers(move)) == READ_GIVEN_UP) return GAVE_UP;
    } while (++index < steps);
    copy_own((Range){kept.stream, is_direct ? 0 : least(index * cell, kept.stop), kept.stop});
    if (!has_reads) return DONE;
    bool have_failed = false;
    Outcome outcome = close_reads(rounds, verdict, &have_failed);
    return have_failed ? run_move(move, false) : outcome;
}

Outcome move(Rounds *rounds, const Stream *sends, bool common, const Stream *receives) {
    Move job = {rounds, sends, receives, common};
    size_t sent = longest_send(&job), received = 0;
    for (int rank = 0; rank < rounds->size; rank++) received += rank == rounds->rank ? 0 : receives[rank].bytes;
    if (sent + received + receives[rounds->rank].bytes > LOCKED_BYTES) rounds->unlock(rounds);
    Choice *choice = rounds->may_read && sent >= DIRECT_BYTES ? choice_for(&rounds->moves[received > 0], sent) : NULL;
    bool is_direct = choice && choose(choice, sent);
    double start = choice ? now() : 0;
    Outcome outcome = run_move(&job, is_direct);
    if (choice) learn(choice, is_direct, now() - start, sent);
    if (outcome != DONE) withdraw(rounds); /* at once, since the caller is about to free its arrays */
    return outcome;
}
