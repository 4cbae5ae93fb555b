/* Data for one rank goes straight to it. Data for all enters each host once, through its leader. */
#include "levels.h"

static const Stream NOTHING = {0};

/* Makes the part of a move that stays on this host. */
static int move_through_segment(Levels *self, const Stream *sends, bool is_common, const Stream *receives) {
    Carrier *segment = &self->segment->carrier;
    Stream near_sends[segment->size], near_receives[segment->size];
    for (int seat = 0; seat < segment->size; seat++) {
        near_sends[seat] = sends[is_common ? 0 : self->ranks[seat]];
        near_receives[seat] = receives[self->ranks[seat]];
    }
    return segment->transfers->move(segment, near_sends, is_common, near_receives);
}

static int move_to_each(Levels *self, const Stream *sends, const Stream *receives) {
    int own = self->carrier.rank, size = self->carrier.size;
    bool is_served[size];
    memset(is_served, 0, sizeof is_served);
    for (int seat = 0; self->segment && seat < self->neighbour_count; seat++) is_served[self->ranks[seat]] = true;
    if (!self->segment) copy_own(whole(&receives[own]));
    else if (move_through_segment(self, sends, false, receives)) return -1;
    for (int step = 1; step < size; step++) {
        int dest = (own + step) % size, source = (own + size - step) % size;
        if (link_swap(self->link, self->peers[dest], is_served[dest] ? &NOTHING : &sends[dest], self->peers[source],
                      is_served[source] ? &NOTHING : &receives[source]))
            return -1;
    }
    return link_finish(self->link);
}

static int move_to_neighbours(Levels *self, const Stream *sent, const Stream *receives) {
    if (self->segment) return move_through_segment(self, sent, true, receives);
    int count = self->neighbour_count;
    copy_own(whole(&receives[self->carrier.rank]));
    for (int step = 1; step < count; step++) {
        int dest = (self->seat + step) % count, source = (self->seat + count - step) % count;
        if (link_swap(self->link, neighbour(self, dest), sent, neighbour(self, source), &receives[self->ranks[source]]))
            return -1;
    }
    return 0;
}

/* What this rank holds, or is to hold, of the hosts from `start` until just before `stop`. */
static Stream held_of(const Levels *self, const Stream *receives, int start, int stop, Part *parts) {
    size_t count = 0;
    for (int at = self->host_starts[start]; at < self->host_starts[stop]; at++) {
        const Stream *stream = &receives[self->ranks[at]];
        for (const Part *part = stream->parts; part != stream->parts + stream->count; part++)
            parts[count++] = (Part){.input = part->output, .output = part->output, .bytes = part->bytes};
    }
    return stream_of(parts, count);
}

static int leader_of(const Levels *self, int host) { return self->peers[self->ranks[self->host_starts[host]]]; }

/* Each turn doubles what a leader holds. */
static int move_among_leaders(Levels *self, const Stream *receives, Part *parts) {
    int hosts = self->host_count;
    for (int reach = 1; reach < hosts; reach *= 2) {
        int count = Py_MIN(reach, hosts - reach);
        Stream sent = held_of(self, receives, 0, count, parts);
        Stream received = held_of(self, receives, reach, reach + count, parts + sent.count);
        if (link_swap(self->link, leader_of(self, hosts - reach), &sent, leader_of(self, reach), &received)) return -1;
    }
    return 0;
}

/* Passes on what the leader has got from other hosts. */
static int spread(Levels *self, const Stream *far) {
    if (self->segment) {
        Carrier *segment = &self->segment->carrier;
        Stream kept[segment->size];
        for (int seat = 0; seat < segment->size; seat++) kept[seat] = self->seat && !seat ? *far : NOTHING;
        if (link_finish(self->link)) return -1;
        return segment->transfers->move(segment, self->seat ? &NOTHING : far, true, kept);
    }
    if (self->seat) return link_swap(self->link, neighbour(self, 0), &NOTHING, neighbour(self, 0), far);
    for (int seat = 1; seat < self->neighbour_count; seat++)
        if (link_swap(self->link, neighbour(self, seat), far, neighbour(self, seat), &NOTHING)) return -1;
    return 0;
}

static int move_to_all(Levels *self, const Stream *sent, const Stream *receives) {
    size_t count = 0;
    for (int rank = 0; rank < self->carrier.size; rank++) count += receives[rank].count;
    Part *parts = PyMem_New(Part, count);
    if (!parts) return PyErr_NoMemory(), -1;
    int failed = move_to_neighbours(self, sent, receives) || (!self->seat && move_among_leaders(self, receives, parts));
    if (!failed) {
        Stream far = held_of(self, receives, 1, self->host_count, parts);
        failed = spread(self, &far) || link_finish(self->link);
    }
    PyMem_Free(parts);
    return failed ? -1 : 0;
}

int move_in_levels(Carrier *carrier, const Stream *sends, bool is_common, const Stream *receives) {
    Levels *self = (Levels *)carrier;
    return link_begin(self->link, 0) ? -1 : (is_common ? move_to_all : move_to_each)(self, sends, receives);
}
