/* Rings in shared memory, each of which carries records from one rank to one other.
 *
 * A record takes a cell, and lies in it if it is tiny. A longer one lies in the ring's data, at a
 * place that both ends work out alike. The receiver polls the next cell's stamp, so a tiny record
 * costs it one cache miss. A rank's rings share a fixed amount of memory, however many there are.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAILROOM_BYTES = 2 << 20, CELL_BYTES = 120 };

/* The rings that lead to one rank. */
typedef struct {
    _Alignas(128) _Atomic uint32_t bell; /* the futex on which that rank waits for any of them */
    _Atomic uint32_t sleepers;
    _Alignas(128) char rings[MAILROOM_BYTES];
} Mailroom;

typedef struct {
    _Alignas(128) _Atomic uint32_t stamp; /* how many records the ring has had, with this one */
    uint32_t bytes : 24, kind : 8;
    char content[CELL_BYTES];
} Cell;

typedef struct {
    _Alignas(128) _Atomic uint32_t records_consumed, bytes_consumed;
    _Alignas(128) _Atomic uint64_t mailed; /* the serial after that of the last letter that went by the hub */
    Cell cells[];
} Ring;

/* What one end knows of a ring. The counts may wrap. */
typedef struct {
    Ring *ring; /* NULL if the peers share none */
    Mailroom *room;
    char *data;
    uint32_t cell_count, data_bytes;
    uint32_t records, bytes, cell, offset;     /* how far this end has come, and where that is */
    uint32_t records_consumed, bytes_consumed; /* as the sender last saw them */
} End;

/* Gives an end of ring `index` of the `count` in a mailroom. */
End end_of_ring(Mailroom *room, int index, int count);

static inline size_t longest_record(const End *end) { return end->data_bytes / 4; }

/* Gives the place for the next record, or NULL if it would not leave so many cells to spare. */
char *reserve_record(End *end, size_t bytes, uint32_t spare_cells);

void publish_record(End *end, int kind, size_t bytes);

/* Gives the next record's cell, or NULL. */
static inline Cell *peek_record(const End *end) {
    Cell *cell = &end->ring->cells[end->cell];
    return atomic_load_explicit(&cell->stamp, memory_order_acquire) == end->records + 1 ? cell : NULL;
}

char *content_of_record(const End *end, Cell *cell);

void consume_record(End *end, const Cell *cell);

/* Wakes the receiver, if it sleeps. No fence comes first, so once in a long while it sleeps on. */
void ring_bell(Mailroom *room);
