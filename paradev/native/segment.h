/* The Python types. paradev/native/_native.pyi documents their fields and methods. */
#pragma once

#include "recorder.h"

typedef struct {
    PyObject_HEAD
    unsigned long long number, salt;
    unsigned long holder, express_thread;
    PyObject *kind, *name, *timeout, *previous_kind, *previous_name;
    Entry call, inner; /* for the recorder: the last call, and the last one inside its kernel */
    unsigned int device, ranks;
} Sequence;

/* How a Segment and a Reducer both begin, so that they can have the same express path. */
typedef struct Carrier Carrier;
struct Carrier {
    PyObject_HEAD
    Sequence *sequence;
    /* Reduces the parts for all ranks, and may change them. Returns -1 with an exception. */
    int (*reduce)(Carrier *self, uint64_t fingerprint, Op op, Part *parts, size_t count);
};

typedef struct {
    Carrier carrier;
    Rounds rounds;
    Region *seats; /* the mapping, of which the current ranks may use only some */
    int seat_count;
    PyObject *check;
    PyThreadState *unlocked; /* set while the thread in a transfer has let go of the GIL */
} Segment;

extern PyTypeObject SequenceType, SegmentType, ReducerType;
extern PyObject *MismatchError;

void take_number(Sequence *sequence, PyObject *kind, PyObject *name, PyObject *timeout);

/* Tells the recorder the inputs of a call that has just taken its number. */
void describe_call(Sequence *sequence, PyObject *const *arrays, size_t count);

void end_call(Sequence *sequence);

/* Takes the GIL back, and turns a failure into -1 with an exception. */
int conclude(Segment *segment, Outcome outcome);

/* Streams from lists of lists of arrays, in one allocation. Either side may be NULL. `op` is -1
 * unless they are to be reduced. */
Stream *read_streams(PyObject *inputs, PyObject *outputs, Py_ssize_t count, int op);

/* Whether a call with these options may skip Python, on this thread and at this moment. */
bool may_express(const Sequence *sequence, PyObject *name, PyObject *timeout);

PyObject *express_rows(PyObject *self, PyObject *const *args, Py_ssize_t count);
PyObject *express_all_reduce(PyObject *self, PyObject *const *args, Py_ssize_t count);
