/* See guard_ops.h. A table is a hash table with linear probing, in which no handle is 0. */
#include "guard_ops.h"

#include <sched.h>

static void lock(Table *table) {
    while (atomic_flag_test_and_set_explicit(&table->lock, memory_order_acquire)) sched_yield();
}

static void unlock(Table *table) { atomic_flag_clear_explicit(&table->lock, memory_order_release); }

static size_t home_of(const Table *table, Word handle) { return (uint64_t)handle * 0x9E3779B97F4A7C15u >> 32 & (table->room - 1); }

/* The handle's slot, or else the empty one where it belongs. */
static Operation *slot_of(const Table *table, Word handle) {
    size_t at = home_of(table, handle);
    while (table->slots[at].handle && table->slots[at].handle != handle) at = (at + 1) & (table->room - 1);
    return &table->slots[at];
}

static bool grow(Table *table) {
    size_t old_room = table->room, room = old_room ? 2 * old_room : 64;
    Operation *old = table->slots, *slots = calloc(room, sizeof *slots);
    if (!slots) return false;
    table->slots = slots, table->room = room;
    for (size_t i = 0; i < old_room; i++)
        if (old[i].handle) *slot_of(table, old[i].handle) = old[i];
    free(old);
    return true;
}

void remember(Table *table, const Operation *op) {
    lock(table);
    if (2 * table->count < table->room || grow(table)) {
        Operation *slot = slot_of(table, op->handle);
        table->count += !slot->handle;
        *slot = *op;
    }
    unlock(table);
}

/* Later entries of the same run move up, or a search for them would stop at the gap. */
static void empty_slot(Table *table, size_t gap) {
    size_t mask = table->room - 1;
    for (size_t at = (gap + 1) & mask; table->slots[at].handle; at = (at + 1) & mask) {
        if (((at - home_of(table, table->slots[at].handle)) & mask) < ((at - gap) & mask)) continue;
        table->slots[gap] = table->slots[at];
        gap = at;
    }
    table->slots[gap].handle = 0;
    table->count--;
}

static bool look_up(Table *table, Word handle, Operation *op, bool removes) {
    lock(table);
    Operation *slot = table->count ? slot_of(table, handle) : NULL;
    bool is_known = slot && slot->handle;
    if (is_known) *op = *slot;
    if (is_known && removes) empty_slot(table, (size_t)(slot - table->slots));
    unlock(table);
    return is_known;
}

bool recall(Table *table, Word handle, Operation *op) { return look_up(table, handle, op, false); }

bool forget(Table *table, Word handle, Operation *op) { return look_up(table, handle, op, true); }

size_t list_table(Table *table, Operation *ops, size_t room) {
    size_t count = 0;
    lock(table);
    for (size_t i = 0; i < table->room && count < room; i++)
        if (table->slots[i].handle) ops[count++] = table->slots[i];
    unlock(table);
    return count;
}
