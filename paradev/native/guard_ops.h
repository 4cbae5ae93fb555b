/* What the guard knows of MPI's handles: which communicators it covers, and what each request does.
 *
 * Any thread may use a table, with or without the GIL.
 */
#pragma once

#include "arrays.h"

#include <stdatomic.h>

/* A handle or a count, which is an int in some libraries and a whole word in others. Both travel in
 * a register or a stack slot of their own, so one function serves all as long as it only passes them on. */
typedef intptr_t Word;

/* paradev/guard/operations.py mirrors this. */
typedef enum { UNKNOWN, SENDS, RECEIVES, PROBES, MATCHED, SWAPS, FOLLOWED, POLLED } Role;

/* A communicator's entry fills the first four fields, and its operations start from a copy. */
typedef struct {
    Word handle;
    long cover; /* tells a communicator from a later one with the same handle */
    const int *members; /* the launch rank of each rank that it can address, or -1 */
    int size;
    Role role;
    int rank, tag;
    size_t bytes;
    bool is_checked; /* for a collective, whether the ranks have been found to agree on it */
    PyObject *owner; /* for a collective, what Python watches it with */
    const char *name;
} Operation;

typedef struct {
    atomic_flag lock;
    Operation *slots;
    size_t room, count;
} Table;

/* Replaces any entry for the same handle. Without memory, the handle stays unknown. */
void remember(Table *table, const Operation *op);

/* These copy the entry to `op` if there is one, and say whether there was. */
bool recall(Table *table, Word handle, Operation *op);
bool forget(Table *table, Word handle, Operation *op);

/* Copies at most `room` entries, and gives their number. */
size_t list_table(Table *table, Operation *ops, size_t room);
