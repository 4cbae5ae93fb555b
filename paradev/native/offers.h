/* The collectives that move values, for the values that have labels.
 *
 * Each rank shares a note with its labels, and encloses its data if that is small. Every rank then
 * judges all notes alike. If they fit together, the call ends there, or with one `move` for the data
 * that was not enclosed. If a rank has declined or the labels disagree, nothing has been written,
 * and all ranks go on to the general way in collectives/moves.py, which also words the errors.
 */
#pragma once

#include "carrier.h"
#include "labels.h"

/* The fields of a `Collective` in collectives/catalog.py. */
typedef enum { FROM_ROOT = 1, TO_ROOT = 2, SPLITS = 4, JOINS = 8, REDUCES = 16, SCANS = 32 } Pattern;

/* Where `np.array_split` begins a part. */
static inline size_t first_row(size_t rows, int size, int part) {
    return (size_t)part * (rows / (size_t)size) + least((size_t)part, rows % (size_t)size);
}

typedef struct {
    Pattern pattern;
    int root;
    bool has_parts, is_made;
    PyObject *x, *out;         /* borrowed. `out` may be NULL. */
    PyObject *items, *targets; /* tuples with the items of those that are lists, or NULL */
    uint64_t out_hash;
    bool is_out_strided, is_out_over_input;
    int count; /* of the parcels: one for all ranks, one for each, or none */
    Parcel *parcels, first;
} Offer;

/* Packs this rank's side. Gives 1, or 0 if it will decline, or -1 with an exception. In each case
 * `drop_offer` follows. */
int make_offer(Offer *offer, const Carrier *carrier, Pattern pattern, PyObject *x, int root, bool has_parts, PyObject *out);

/* Gives the call's result, or DECLINED on every rank, or NULL with an exception. */
PyObject *settle_offer(const Offer *offer, Carrier *carrier, uint64_t fingerprint);

void drop_offer(Offer *offer);
