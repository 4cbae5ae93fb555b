#define _GNU_SOURCE
#include "rings.h"

#include "ranges.h"
#include "waits.h"

enum { MOST_CELLS = 1024, FEWEST_CELLS = 8, MOST_DATA_BYTES = 512 << 10, LINE_PAIR = 128 };

End end_of_ring(Mailroom *room, int index, int count) {
    size_t share = MAILROOM_BYTES / (size_t)count / LINE_PAIR * LINE_PAIR;
    size_t cells = least(share / 4 / sizeof(Cell), MOST_CELLS);
    if (cells < FEWEST_CELLS) return (End){0};
    Ring *ring = (Ring *)(room->rings + (size_t)index * share);
    size_t data_bytes = least(share - sizeof *ring - cells * sizeof(Cell), MOST_DATA_BYTES) / (4 * LINE_PAIR) * (4 * LINE_PAIR);
    return (End){.ring = ring, .room = room, .data = (char *)&ring->cells[cells], .cell_count = (uint32_t)cells, .data_bytes = (uint32_t)data_bytes};
}

/* Where a record lies in the data, and what it uses up. It skips the end rather than wrap. */
typedef struct {
    uint32_t start, stop, used;
} Place;

static Place place_of(const End *end, size_t bytes) {
    uint32_t length = bytes <= CELL_BYTES ? 0 : ((uint32_t)bytes + LINE_PAIR - 1) / LINE_PAIR * LINE_PAIR;
    uint32_t left = end->data_bytes - end->offset;
    return length <= left ? (Place){end->offset, end->offset + length, length} : (Place){0, length, left + length};
}

static void pass_record(End *end, size_t bytes) {
    Place place = place_of(end, bytes);
    end->records++, end->bytes += place.used, end->offset = place.stop;
    if (++end->cell == end->cell_count) end->cell = 0;
}

static bool has_room(const End *end, uint32_t cells, uint32_t bytes) {
    return end->records - end->records_consumed + cells <= end->cell_count && end->bytes - end->bytes_consumed + bytes <= end->data_bytes;
}

char *reserve_record(End *end, size_t bytes, uint32_t spare_cells) {
    Place place = place_of(end, bytes);
    if (!has_room(end, 1 + spare_cells, place.used)) { /* Only now, since it takes a line from the receiver. */
        end->records_consumed = atomic_load_explicit(&end->ring->records_consumed, memory_order_acquire);
        end->bytes_consumed = atomic_load_explicit(&end->ring->bytes_consumed, memory_order_acquire);
        if (!has_room(end, 1 + spare_cells, place.used)) return NULL;
    }
    return place.used ? end->data + place.start : end->ring->cells[end->cell].content;
}

void publish_record(End *end, int kind, size_t bytes) {
    Cell *cell = &end->ring->cells[end->cell];
    cell->bytes = (uint32_t)bytes, cell->kind = (uint32_t)kind;
    pass_record(end, bytes);
    atomic_store_explicit(&cell->stamp, end->records, memory_order_release);
    ring_bell(end->room);
}

char *content_of_record(const End *end, Cell *cell) {
    return cell->bytes <= CELL_BYTES ? cell->content : end->data + place_of(end, cell->bytes).start;
}

void consume_record(End *end, const Cell *cell) {
    pass_record(end, cell->bytes);
    atomic_store_explicit(&end->ring->bytes_consumed, end->bytes, memory_order_release);
    atomic_store_explicit(&end->ring->records_consumed, end->records, memory_order_release);
}

void ring_bell(Mailroom *room) {
    if (atomic_load_explicit(&room->sleepers, memory_order_relaxed)) wake_sleepers(&room->bell);
}
