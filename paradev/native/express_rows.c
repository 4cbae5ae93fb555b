/* all_gather and all_to_all of one array, with no Python between. See express.c.
 *
 * As in collectives/moves.py, ranks first share their row counts, and then move the rows.
 */
#include "segment.h"

static int share_counts(Segment *self, const int64_t *counts, size_t count) {
    Rounds *rounds = &self->rounds;
    Slot *slot = open_slot(rounds);
    if (!slot) return conclude(self, GAVE_UP);
    slot->length = count * sizeof *counts;
    memcpy(slot->data, counts, slot->length);
    post(rounds);
    return conclude(self, await_peers(rounds));
}

static PyObject *join_rows(Segment *self, PyArrayObject *input, bool is_split) {
    Rounds *rounds = &self->rounds;
    int size = rounds->size, streams = is_split ? size : 1;
    npy_intp shape[NPY_MAXDIMS], rows = PyArray_DIM(input, 0);
    memcpy(shape, PyArray_DIMS(input), (size_t)PyArray_NDIM(input) * sizeof *shape);
    size_t row_bytes = (size_t)PyArray_ITEMSIZE(input);
    for (int axis = 1; axis < PyArray_NDIM(input); axis++) row_bytes *= (size_t)shape[axis];

    int64_t counts[size];
    Part sent[size], received[size];
    Stream sends[size], receives[size];
    const char *from = PyArray_DATA(input);
    for (int rank = 0; rank < streams; rank++) {
        counts[rank] = rows / streams + (rank < rows % streams);
        sent[rank] = (Part){.input = from, .bytes = (size_t)counts[rank] * row_bytes};
        sends[rank] = stream_of(&sent[rank], 1);
        from += sent[rank].bytes;
    }
    if (share_counts(self, counts, (size_t)streams)) return NULL;

    size_t own = is_split ? (size_t)rounds->rank : 0;
    shape[0] = 0;
    for (int rank = 0; rank < size; rank++) {
        memcpy(&counts[rank], rounds->posted[rank]->data + own * sizeof *counts, sizeof *counts);
        shape[0] += counts[rank];
    }
    Py_INCREF(PyArray_DESCR(input));
    PyObject *output = PyArray_Empty(PyArray_NDIM(input), shape, PyArray_DESCR(input), 0);
    if (!output) return NULL;
    char *to = PyArray_DATA((PyArrayObject *)output);
    for (int rank = 0; rank < size; rank++) {
        received[rank] = (Part){.output = to, .bytes = (size_t)counts[rank] * row_bytes};
        receives[rank] = stream_of(&received[rank], 1);
        to += received[rank].bytes;
    }
    received[rounds->rank].input = sent[own].input;
    enter_call(rounds, self->carrier.sequence->number, 0);
    if (conclude(self, move(rounds, sends, !is_split, receives))) Py_CLEAR(output);
    return output;
}

PyObject *express_rows(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Segment *self = (Segment *)object;
    if (count != 4 || !PyUnicode_Check(args[0]))
        return PyErr_Format(PyExc_TypeError, "express_rows(kind, x, name, timeout)");
    PyObject *kind = args[0], *name = args[2], *timeout = args[3];
    PyArrayObject *input = (PyArrayObject *)args[1];
    Sequence *sequence = self->carrier.sequence;
    if (!may_express(sequence, name, timeout) || !kernel_for(args[1], OP_SUM) || !PyArray_NDIM(input))
        Py_RETURN_NOTIMPLEMENTED;
    uint64_t hash = mix_text(mix_text(sequence->salt, kind), name);
    hash = mix_rows(mix_text(mix_text(hash, Py_None), Py_None), input, 0); /* no op, and no key */
    take_number(sequence, kind, name, timeout);
    describe_call(sequence, &args[1], 1);
    enter_call(&self->rounds, sequence->number, hash);
    PyObject *output = join_rows(self, input, !PyUnicode_CompareWithASCIIString(kind, "all_to_all"));
    if (output) end_call(sequence);
    return output;
}
