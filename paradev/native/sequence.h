/* A device's place in its series of calls, where native code and Python can both advance it.
 * _native/__init__.pyi documents the fields. */
#pragma once

#include "recorder.h"

typedef struct {
    PyObject_HEAD
    unsigned long long number, salt;
    unsigned long holder, express_thread, pairs_thread;
    unsigned long issued; /* how many calls are pending, which no express call may overtake */
    PyObject *kind, *name, *timeout, *previous_kind, *previous_name;
    Entry call, inner; /* for the recorder: the last call, and the last one inside its kernel */
    unsigned int device, ranks;
} Sequence;

extern PyTypeObject SequenceType;

/* Whether these are a `name` and a `timeout` that Python would accept. */
bool are_plain_options(PyObject *name, PyObject *timeout);

/* Whether a collective may skip Python, on this thread and at this moment. */
static inline bool is_gate_open(const Sequence *sequence) {
    return !sequence->holder && !sequence->issued && sequence->express_thread == PyThread_get_thread_ident();
}

/* Begins the next call. `input` is for the recorder. */
void take_number(Sequence *sequence, PyObject *kind, PyObject *name, PyObject *timeout, PyObject *input);

void end_call(Sequence *sequence);
