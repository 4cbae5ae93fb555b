/* The input is cut into slices, one for each *lane*. Rank j of every host folds its host's part of
 * slice j, swaps totals with rank j of other hosts, and hands the result to its neighbours. So all
 * of them use the network at once. Slices go in pieces that stay in the cache.
 *
 * Totals travel unrounded and undivided, and a stream's offsets here are those of the totals. An
 * output is written only from a frame or slot that comes after word from every rank.
 */
#include "levels.h"

enum {
    PIECE_BYTES = 512 << 10,
    LANE_BYTES = 32 << 10,   /* a smaller slice is not worth a lane's messages */
    HALVED_BYTES = 16 << 10, /* up to here, one more message costs more than swapping everything */
};

/* Holds a piece of the stream. Without data it stands for the rank's own inputs or outputs. */
typedef struct {
    char *data;
    size_t origin;
} Buffer;

static const Buffer ARRAYS = {NULL, 0};

enum { WIDENED, EVEN, ODD, RESULT, SCRATCH_COUNT };

typedef struct {
    Levels *self;
    Op op;
    Stream stream;
    bool widens, finishes; /* whether totals differ from some input, or from some output */
    size_t lanes, slice_bytes, piece_bytes, pieces;
} Job;

static Range piece_in(const Job *job, size_t lane, size_t index) {
    return piece_of(piece_of(whole(&job->stream), lane, job->slice_bytes), index, job->piece_bytes);
}

static Buffer scratch(const Job *job, size_t which, Range piece) {
    return (Buffer){job->self->scratch + which * job->piece_bytes, piece.start};
}

/* Where to fold totals to, since a kernel cannot work in place. */
static Buffer after(const Job *job, Buffer totals, Range piece) {
    return scratch(job, totals.data == scratch(job, EVEN, piece).data ? ODD : EVEN, piece);
}

static char *place_in(Buffer buffer, Range range) { return buffer.data + (range.start - buffer.origin); }

static const char *source_of(Buffer from, Range range, Span span) {
    return from.data ? place_in(from, range) + span.in_range : span.part->input + span.in_part;
}

static char *target_of(Buffer to, Range range, Span span) {
    return to.data ? place_in(to, range) + span.in_range : span.part->output + span.in_part;
}

static void load(const Job *job, Range range, Buffer from, char *to) {
    if (from.data) {
        copy_bytes(to, place_in(from, range), length_of(range));
        return;
    }
    EACH_SPAN(span, range) {
        Stages stages = find_stages(span.part->type, job->op);
        if (stages.widen)
            stages.widen(to + span.in_range, span.part->input + span.in_part / 2, span.bytes);
        else
            copy_bytes(to + span.in_range, span.part->input + span.in_part, span.bytes);
    }
}

static void store(const Job *job, Range range, const char *from, Buffer to) {
    if (to.data) {
        copy_bytes(place_in(to, range), from, length_of(range));
        return;
    }
    EACH_SPAN(span, range) {
        Stages stages = find_stages(span.part->type, job->op);
        if (!stages.finish)
            write_output(range, span, from + span.in_range);
        else if (span.part->output)
            stages.finish(span.part->output + span.in_part / (stages.widen ? 2 : 1), from + span.in_range,
                          span.bytes, job->op == OP_MEAN ? job->self->carrier.size : 1);
    }
}

/* This rank's input, as totals. */
static Buffer own_totals(const Job *job, Range piece) {
    if (!job->widens) return ARRAYS;
    Buffer widened = scratch(job, WIDENED, piece);
    load(job, piece, ARRAYS, widened.data);
    return widened;
}

/* Even an empty range takes a frame, for the fingerprint. */
static size_t frames_in(const Job *job, Range range) {
    return most(1, (length_of(range) + job->self->link->payload_bytes - 1) / job->self->link->payload_bytes);
}

static int expect(const Job *job, int peer, Range range) {
    return frames_in(job, range) > 1 ? link_expect(job->self->link, peer, frames_in(job, range)) : 0;
}

static int send_range(const Job *job, int peer, Range range, Buffer from) {
    for (size_t index = 0; index < frames_in(job, range); index++) {
        Range cut = piece_of(range, index, job->self->link->payload_bytes);
        char *payload = link_blank(job->self->link);
        if (!payload) return -1;
        load(job, cut, from, payload);
        if (link_send(job->self->link, peer, length_of(cut))) return -1;
    }
    return 0;
}

static int receive_range(const Job *job, int peer, Range range, Buffer to) {
    if (expect(job, peer, range)) return -1;
    for (size_t index = 0; index < frames_in(job, range); index++) {
        const char *payload = link_receive(job->self->link, peer);
        if (!payload) return -1;
        store(job, piece_of(range, index, job->self->link->payload_bytes), payload, to);
    }
    return 0;
}

static int receive_and_fold(const Job *job, Partner partner, Range range, Buffer own, Buffer to) {
    if (expect(job, partner.peer, range)) return -1;
    for (size_t index = 0; index < frames_in(job, range); index++) {
        Range cut = piece_of(range, index, job->self->link->payload_bytes);
        const char *payload = link_receive(job->self->link, partner.peer), *sources[2];
        if (!payload) return -1;
        EACH_SPAN(span, cut) {
            sources[!partner.is_first] = payload + span.in_range;
            sources[partner.is_first] = source_of(own, cut, span);
            span.part->kernel(target_of(to, cut, span), sources, 2, span.bytes);
        }
    }
    return 0;
}

/* Goes up the tree from a level. Partners share out a large range on the way up, and swap their
 * results on the way down. Either way each element is folded in the same order. */
static int climb(const Job *job, int level, Range piece, Range range, Buffer totals, Buffer result) {
    Partner partner = job->self->partners[level];
    bool is_top = level + 1 == job->self->partner_count;
    bool is_halved = !is_top && length_of(range) > HALVED_BYTES;
    size_t half = (length_of(range) + 127) / 128 * 64;
    Range kept = is_halved ? piece_of(range, (size_t)partner.is_first, half) : range;
    Range given = is_halved ? piece_of(range, !partner.is_first, half) : range;
    Buffer next = is_top ? result : after(job, totals, piece);
    if (expect(job, partner.peer, kept) || send_range(job, partner.peer, given, totals) ||
        receive_and_fold(job, partner, kept, totals, next))
        return -1;
    if (!is_top && climb(job, level + 1, piece, kept, next, result)) return -1;
    if (!is_halved) return 0;
    return expect(job, partner.peer, given) || send_range(job, partner.peer, kept, result) ||
                   receive_range(job, partner.peer, given, result)
               ? -1
               : 0;
}

static int fold_among_hosts(const Job *job, Range piece, Buffer totals, Buffer result) {
    Levels *self = job->self;
    if (self->stand_in != NOBODY)
        return send_range(job, self->stand_in, piece, totals) ? -1 : receive_range(job, self->stand_in, piece, result);
    if (self->stands_in_for != NOBODY) {
        Buffer next = after(job, totals, piece);
        if (receive_and_fold(job, (Partner){self->stands_in_for, false}, piece, totals, next)) return -1;
        totals = next;
    }
    if (climb(job, 0, piece, piece, totals, result)) return -1;
    return self->stands_in_for == NOBODY ? 0 : send_range(job, self->stands_in_for, piece, result);
}

static char *cell_of(const Job *job, const Slot *slot, size_t lane) {
    return (char *)slot + cell_for(job->stream.bytes) + lane * job->piece_bytes;
}

static Buffer fold_posted(const Job *job, Range piece) {
    const Rounds *rounds = &job->self->segment->rounds;
    Buffer own = own_totals(job, piece), totals = scratch(job, EVEN, piece);
    const char *sources[rounds->size];
    EACH_SPAN(span, piece) {
        for (int seat = 0; seat < rounds->size; seat++)
            sources[seat] = cell_of(job, rounds->posted[seat], (size_t)rounds->rank) + span.in_range;
        sources[rounds->rank] = source_of(own, piece, span);
        span.part->kernel(target_of(totals, piece, span), sources, rounds->size, span.bytes);
    }
    return totals;
}

/* Cell j of a slot holds the next piece of input for lane j. A lane's own cell holds its result for
 * the piece before. */
static int reduce_through_segment(const Job *job, uint64_t fingerprint) {
    Levels *self = job->self;
    Rounds *rounds = &self->segment->rounds;
    size_t seat = (size_t)self->seat;
    if (seat < job->lanes && link_begin(self->link, fingerprint)) return -1;
    enter_call(rounds, self->carrier.sequence->number, fingerprint);
    for (size_t index = 0; index <= job->pieces; index++) {
        Slot *slot = open_slot(rounds);
        if (!slot) return conclude(self->segment, GAVE_UP);
        if (index > 0 && seat < job->lanes) {
            Range piece = piece_in(job, seat, index - 1);
            Buffer totals = fold_posted(job, piece), result = {cell_of(job, slot, seat), piece.start};
            conclude(self->segment, DONE);
            if (fold_among_hosts(job, piece, totals, result) || link_finish(self->link)) return -1;
        }
        if (job->stream.bytes > LANE_BYTES) rounds->unlock(rounds);
        for (size_t lane = 0; index < job->pieces && lane < job->lanes; lane++)
            if (lane != seat) load(job, piece_in(job, lane, index), ARRAYS, cell_of(job, slot, lane));
        post(rounds);
        Outcome outcome = await_peers(rounds);
        if (outcome != DONE) return conclude(self->segment, outcome);
        for (size_t lane = 0; index > 0 && lane < job->lanes; lane++)
            store(job, piece_in(job, lane, index - 1), cell_of(job, rounds->posted[lane], lane), ARRAYS);
    }
    return conclude(self->segment, DONE);
}

static int fold_neighbours(const Job *job, Range piece, Buffer *totals) {
    Levels *self = job->self;
    Buffer own = own_totals(job, piece);
    *totals = self->seat ? scratch(job, EVEN, piece) : own;
    if (self->seat && receive_range(job, neighbour(self, 0), piece, *totals)) return -1;
    for (int seat = 1; seat < self->neighbour_count; seat++) {
        Buffer next = after(job, *totals, piece);
        if (seat == self->seat) {
            EACH_SPAN(span, piece) {
                const char *sources[] = {source_of(*totals, piece, span), source_of(own, piece, span)};
                span.part->kernel(target_of(next, piece, span), sources, 2, span.bytes);
            }
        } else if (receive_and_fold(job, (Partner){neighbour(self, seat), false}, piece, *totals, next)) {
            return -1;
        }
        *totals = next;
    }
    return 0;
}

static int serve_lane(const Job *job, Range piece) {
    Levels *self = job->self;
    Buffer totals, result = scratch(job, RESULT, piece);
    if (fold_neighbours(job, piece, &totals)) return -1;
    bool passes_on = self->neighbour_count > 1 || self->stands_in_for != NOBODY || self->partner_count > 1;
    if (!passes_on && !job->finishes) return fold_among_hosts(job, piece, totals, ARRAYS);
    if (self->stand_in == NOBODY && !self->partner_count)
        result = totals;
    else if (fold_among_hosts(job, piece, totals, result))
        return -1;
    for (int seat = 0; seat < self->neighbour_count; seat++)
        if (seat != self->seat && send_range(job, neighbour(self, seat), piece, result)) return -1;
    store(job, piece, result.data, ARRAYS);
    return 0;
}

static int reduce_through_link(const Job *job, uint64_t fingerprint) {
    Levels *self = job->self;
    size_t seat = (size_t)self->seat;
    if (link_begin(self->link, fingerprint)) return -1;
    for (size_t index = 0; index < job->pieces; index++) {
        for (size_t lane = 0; lane < job->lanes; lane++)
            if (lane != seat && send_range(job, neighbour(self, lane), piece_in(job, lane, index), ARRAYS))
                return -1;
        if (seat < job->lanes && serve_lane(job, piece_in(job, seat, index))) return -1;
        for (size_t lane = 0; lane < job->lanes; lane++)
            if (lane != seat && receive_range(job, neighbour(self, lane), piece_in(job, lane, index), ARRAYS))
                return -1;
    }
    return link_finish(self->link);
}

int reduce_in_levels(Carrier *carrier, uint64_t fingerprint, Op op, Stream *streams, bool is_common) {
    Levels *self = (Levels *)carrier;
    /* A stream for each rank is reduced like one for all, of which each rank keeps a part. */
    Part *parts = streams->parts;
    size_t count = 0;
    for (int rank = 0; rank < (is_common ? 1 : carrier->size); rank++) count += streams[rank].count;
    Job job = {.self = self, .op = op};
    for (Part *part = parts; part != parts + count; part++) {
        Stages stages = find_stages(part->type, op);
        part->kernel = stages.fold;
        if (stages.widen) part->bytes *= 2, job.widens = true;
        if (stages.finish || !part->output) job.finishes = true;
    }
    job.stream = stream_of(parts, count);
    job.lanes = least(most(job.stream.bytes / LANE_BYTES, 1), (size_t)self->lanes);
    job.slice_bytes = most((job.stream.bytes + 128 * job.lanes - 1) / (128 * job.lanes), 1) * 128;
    job.piece_bytes = least(job.slice_bytes, least(PIECE_BYTES, SLOT_BYTES / job.lanes / 128 * 128));
    job.pieces = (job.slice_bytes + job.piece_bytes - 1) / job.piece_bytes;
    if (self->scratch_bytes < SCRATCH_COUNT * job.piece_bytes) {
        char *larger = PyMem_Realloc(self->scratch, SCRATCH_COUNT * job.piece_bytes);
        if (!larger) return PyErr_NoMemory(), -1;
        self->scratch = larger, self->scratch_bytes = SCRATCH_COUNT * job.piece_bytes;
    }
    return (self->segment ? reduce_through_segment : reduce_through_link)(&job, fingerprint);
}
