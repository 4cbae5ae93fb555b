/* What carries a device's data: three transfers, from which every collective is made.
 *
 * paradev/transport/channels.py says what the transfers promise. Each is entered and left with the
 * GIL, may let go of it meanwhile, and gives -1 with an exception when it fails.
 */
#pragma once

#include "ranges.h"
#include "sequence.h"

/* What one rank has shared. It begins at a multiple of 8, and lasts until the next transfer. */
typedef struct {
    const char *data;
    size_t bytes;
} Note;

typedef struct Carrier Carrier;

typedef struct {
    /* Fills `notes[r]` with the inputs in rank r's range. Ranks may differ in its length. */
    int (*share)(Carrier *self, uint64_t fingerprint, Range own, Note *notes);
    /* Reduces `streams[0]` for all if `is_common`, and otherwise `streams[r]` for rank r. The
     * streams' parts follow each other in one array, and may be changed. An output may be NULL, or the very memory of its input. */
    int (*reduce)(Carrier *self, uint64_t fingerprint, Op op, Stream *streams, bool is_common);
    /* Sends `sends[0]` to all if `is_common`, and otherwise `sends[r]` to rank r. Fills
     * `receives[r]` from rank r. The parts that a rank receives from itself carry their inputs too,
     * and one whose output is its input needs no copy. */
    int (*move)(Carrier *self, const Stream *sends, bool is_common, const Stream *receives);
} Transfers;

/* The base type of the carriers. One that is made of this type itself has a single rank. */
struct Carrier {
    PyObject_HEAD
    const Transfers *transfers;
    Sequence *sequence;
    int rank, size;
    size_t enclosed_bytes; /* up to here, sharing data with all costs less than a `move` after it */
    char *room;
    size_t room_bytes;
};

extern PyTypeObject CarrierType;
extern PyObject *MismatchError;

/* Gives at least so many bytes to keep notes in, with what they held before. NULL with an exception. */
char *room_for_notes(Carrier *self, size_t bytes);

/* Says that the notes have been read, so that large ones do not hold on to their memory. */
void drop_notes(Carrier *self);

/* Folds the first `count` ranks' inputs into this rank's outputs, in rank order. None give zeros. */
int scan(Carrier *self, uint64_t fingerprint, const Stream *stream, int count);
