/* The express path: a whole call, from the user's arguments to the result, with no Python between.
 *
 * Anything unusual is declined with DECLINED before a number is taken. Python then makes the
 * call, and arrives at the same fingerprint and transfers, so ranks need not take the same way.
 */
#pragma once

#include "offers.h"

/* The arguments of every collective, as `FIELDS` in collectives/express.py lists them. Those that
 * it does not take are None. `record` is a tuple of its name and its pattern. */
typedef struct {
    PyObject *record, *x, *op, *root, *out, *name, *timeout, *parts, *exclusive, *in_place, *weight, *wait;
} Arguments;

enum { FIELD_COUNT = sizeof(Arguments) / sizeof(PyObject *) };

typedef struct {
    const Arguments *given;
    Carrier *carrier;
    PyObject *kind;
    Pattern pattern;
    int root;
    uint64_t salt;
    bool was_issued; /* whether it is a pending call, whose turn has come */
    bool has_begun; /* whether it has taken its number */
} Call;

/* What every fingerprint begins with, and what it ends with: the facts of a `Call` in Python. */
uint64_t begin_fingerprint(const Call *call);
uint64_t end_fingerprint(const Call *call, uint64_t hash);

/* Takes the number, unless preparing has let another thread close the gate. */
bool begin_call(Call *call);

/* Gives the result, or DECLINED, or NULL with an exception. */
PyObject *express_reduction(Call *call);

/* A call with `wait=False` goes from the `Express` to its line, which gives a ticket or
 * DECLINED. In its turn it comes back, on any thread. */
void use_line(PyObject *express, PyObject *line);
PyObject *issue_call(PyObject *line, const Arguments *given);
PyObject *run_issued(PyObject *express, PyObject *const *fields, uint64_t salt);

/* Takes the exception that is set, with its traceback. NULL if there is none. */
PyObject *take_error(void);

extern PyTypeObject ExpressType, ExpressMethodType, LineType, TicketType;
