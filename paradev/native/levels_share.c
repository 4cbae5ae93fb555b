/* Notes go to each host's leader, up the tree of hosts, and back to the leader's neighbours.
 *
 * They gather in the carrier's room as entries, each of which names its rank. An empty note has
 * none, so a barrier's messages do not grow with the ranks.
 */
#include "levels.h"

/* Begins an entry. The note follows, up to a multiple of 8 bytes. */
typedef struct {
    uint64_t rank : 24, bytes : 40;
} Heading;

static size_t entry_bytes(size_t note_bytes) { return sizeof(Heading) + (note_bytes + 7) / 8 * 8; }

static int add_own_entry(Carrier *carrier, Range note, size_t *filled) {
    if (!length_of(note)) return 0;
    *filled = entry_bytes(length_of(note));
    Heading *heading = (Heading *)room_for_notes(carrier, *filled);
    if (!heading) return -1;
    *heading = (Heading){(uint64_t)carrier->rank, length_of(note)};
    copy_inputs(note, (char *)(heading + 1));
    return 0;
}

/* Shares the entries through the segment. If `keeps`, the neighbours' are added. */
static int share_within(Levels *self, uint64_t fingerprint, size_t *filled, bool keeps) {
    Carrier *segment = &self->segment->carrier;
    Part part = {.input = self->carrier.room, .bytes = *filled};
    Stream stream = stream_of(&part, 1);
    Note notes[segment->size];
    if (segment->transfers->share(segment, fingerprint, whole(&stream), notes)) return -1;
    size_t total = *filled;
    for (int seat = 0; keeps && seat < segment->size; seat++) total += seat == self->seat ? 0 : notes[seat].bytes;
    char *room = room_for_notes(&self->carrier, total);
    for (int seat = 0; room && keeps && seat < segment->size; seat++) {
        if (seat == self->seat) continue;
        copy_bytes(room + *filled, notes[seat].data, notes[seat].bytes);
        *filled += notes[seat].bytes;
    }
    drop_notes(segment);
    return room ? 0 : -1;
}

static int tell(Levels *self, int peer, size_t filled) { return link_tell(self->link, peer, self->carrier.room, filled); }

static int hear(Levels *self, int peer, size_t *filled) { return link_hear(self->link, peer, &self->carrier, filled); }

/* Hands the entries to a peer, which gives back those of all ranks. */
static int ask(Levels *self, int peer, size_t *filled) {
    if (tell(self, peer, *filled)) return -1;
    *filled = 0;
    return hear(self, peer, filled);
}

static int share_among_hosts(Levels *self, size_t *filled) {
    if (self->stand_in != NOBODY) return ask(self, self->stand_in, filled);
    if (self->stands_in_for != NOBODY && hear(self, self->stands_in_for, filled)) return -1;
    for (int level = 0; level < self->partner_count; level++) {
        int partner = self->partners[level].peer;
        if (tell(self, partner, *filled) || hear(self, partner, filled)) return -1;
    }
    return self->stands_in_for == NOBODY ? 0 : tell(self, self->stands_in_for, *filled);
}

static int share_through_segment(Levels *self, uint64_t fingerprint, size_t *filled) {
    bool is_leader = !self->seat;
    if (share_within(self, fingerprint, filled, is_leader)) return -1;
    if (!is_leader) *filled = 0;
    else if (share_among_hosts(self, filled) || link_finish(self->link)) return -1;
    return share_within(self, fingerprint, filled, !is_leader);
}

static int share_through_link(Levels *self, size_t *filled) {
    if (self->seat) return ask(self, neighbour(self, 0), filled);
    for (int seat = 1; seat < self->neighbour_count; seat++)
        if (hear(self, neighbour(self, seat), filled)) return -1;
    if (share_among_hosts(self, filled)) return -1;
    for (int seat = 1; seat < self->neighbour_count; seat++)
        if (tell(self, neighbour(self, seat), *filled)) return -1;
    return 0;
}

int share_in_levels(Carrier *carrier, uint64_t fingerprint, Range own, Note *notes) {
    Levels *self = (Levels *)carrier;
    size_t filled = 0;
    if (link_begin(self->link, fingerprint) || add_own_entry(carrier, own, &filled)) return -1;
    if (self->segment ? share_through_segment(self, fingerprint, &filled) : share_through_link(self, &filled)) return -1;
    if (link_finish(self->link)) return -1;
    for (int rank = 0; rank < carrier->size; rank++) notes[rank] = (Note){carrier->room, 0};
    for (size_t at = 0; at < filled;) {
        const Heading *heading = (const Heading *)(carrier->room + at);
        notes[heading->rank] = (Note){(const char *)(heading + 1), heading->bytes};
        at += entry_bytes(heading->bytes);
    }
    return 0;
}
