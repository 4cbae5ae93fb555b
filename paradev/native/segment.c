/* A mapped segment, and the transfers over it as Python methods. */
#include "segment.h"

#include <sys/mman.h>

static Segment *segment_of(Rounds *rounds) {
    return (Segment *)((char *)rounds - offsetof(Segment, rounds));
}

static void unlock(Rounds *rounds) {
    Segment *self = segment_of(rounds);
    if (!self->unlocked) self->unlocked = PyEval_SaveThread();
}

static void lock(Segment *self) {
    PyThreadState *state = self->unlocked;
    self->unlocked = NULL;
    if (state) PyEval_RestoreThread(state);
}

static double check(Rounds *rounds) {
    Segment *self = segment_of(rounds);
    lock(self);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(self->check);
    double seconds = result ? PyFloat_AsDouble(result) : -1;
    Py_XDECREF(result);
    unlock(rounds);
    return seconds;
}

int conclude(Segment *self, Outcome outcome) {
    lock(self);
    if (outcome == MISMATCH) PyErr_SetNone(MismatchError);
    return outcome == DONE ? 0 : -1;
}

Stream *read_streams(PyObject *inputs, PyObject *outputs, Py_ssize_t count, int op) {
    PyObject *given = inputs ? inputs : outputs;
    size_t total = 0;
    if (PyList_GET_SIZE(given) != count) goto unfit;
    if (inputs && outputs && PyList_GET_SIZE(outputs) != count) goto unfit;
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *arrays = PyList_GET_ITEM(given, i);
        PyObject *twin = outputs ? PyList_GET_ITEM(outputs, i) : arrays;
        if (!PyList_Check(arrays) || !PyList_Check(twin)) goto unfit;
        if (PyList_GET_SIZE(twin) && PyList_GET_SIZE(twin) != PyList_GET_SIZE(arrays)) goto unfit;
        total += (size_t)PyList_GET_SIZE(arrays);
    }
    Stream *streams = PyMem_Malloc((size_t)count * sizeof(Stream) + total * sizeof(Part));
    if (!streams) return PyErr_NoMemory(), NULL;
    Part *part = (Part *)(streams + count);
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_ssize_t length = PyList_GET_SIZE(PyList_GET_ITEM(given, i));
        bool kept = outputs && PyList_GET_SIZE(PyList_GET_ITEM(outputs, i));
        for (Py_ssize_t j = 0; j < length; j++, part++) {
            PyObject *input = inputs ? PyList_GET_ITEM(PyList_GET_ITEM(inputs, i), j) : Py_None;
            PyObject *output = kept ? PyList_GET_ITEM(PyList_GET_ITEM(outputs, i), j) : Py_None;
            if (describe_part(part, input, output) || (op >= 0 && !(part->kernel = kernel_for(input, op)))) {
                PyMem_Free(streams);
                goto unfit;
            }
            if (op >= 0) part->type = (Type)type_of(PyArray_DESCR((PyArrayObject *)input));
        }
        streams[i] = stream_of(part - length, (size_t)length);
    }
    return streams;
unfit:
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "these arrays do not fit the transfer");
    return NULL;
}

static int reduce_parts(Carrier *carrier, uint64_t fingerprint, Op op, Part *parts, size_t count) {
    Segment *self = (Segment *)carrier;
    Stream stream = stream_of(parts, count);
    enter_call(&self->rounds, carrier->sequence->number, fingerprint);
    return conclude(self, reduce_all(&self->rounds, &stream));
}

static PyObject *segment_reduce(PyObject *object, PyObject *args) {
    Segment *self = (Segment *)object;
    unsigned long long fingerprint;
    PyObject *op, *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "KUO!O!", &fingerprint, &op, &PyList_Type, &inputs, &PyList_Type, &outputs))
        return NULL;
    if (op_named(op) < 0) return PyErr_Format(PyExc_ValueError, "no kernel for %R", op);
    bool common = PyList_GET_SIZE(inputs) == 1;
    Stream *streams = read_streams(inputs, outputs, common ? 1 : self->rounds.size, op_named(op));
    if (!streams) return NULL;
    enter_call(&self->rounds, self->carrier.sequence->number, fingerprint);
    int failed = conclude(self, (common ? reduce_all : reduce_apart)(&self->rounds, streams));
    PyMem_Free(streams);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *segment_move(PyObject *object, PyObject *args) {
    Segment *self = (Segment *)object;
    unsigned long long fingerprint;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "KO!O!", &fingerprint, &PyList_Type, &inputs, &PyList_Type, &outputs))
        return NULL;
    int rank = self->rounds.rank, size = self->rounds.size, failed = -1;
    bool common = PyList_GET_SIZE(inputs) == 1;
    Stream *sends = read_streams(inputs, NULL, common ? 1 : size, -1);
    Stream *receives = sends ? read_streams(NULL, outputs, size, -1) : NULL;
    if (receives) {
        Stream *sent = &sends[common ? 0 : rank], *kept = &receives[rank];
        size_t i = 0;
        for (; i < kept->count && i < sent->count && kept->parts[i].bytes == sent->parts[i].bytes; i++)
            kept->parts[i].input = sent->parts[i].input;
        if (i == kept->count) {
            enter_call(&self->rounds, self->carrier.sequence->number, fingerprint);
            failed = conclude(self, move(&self->rounds, sends, common, receives));
        } else {
            PyErr_SetString(PyExc_ValueError, "a rank must receive from itself what it sends");
        }
    }
    PyMem_Free(sends);
    PyMem_Free(receives);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *segment_share(PyObject *object, PyObject *args) {
    Segment *self = (Segment *)object;
    Rounds *rounds = &self->rounds;
    unsigned long long fingerprint;
    PyObject *own;
    if (!PyArg_ParseTuple(args, "KS", &fingerprint, &own)) return NULL;
    PyObject *shared = PyList_New(rounds->size);
    if (!shared) return NULL;
    enter_call(rounds, self->carrier.sequence->number, fingerprint);
    size_t length = (size_t)PyBytes_GET_SIZE(own), longest = 0, done = 0;
    do {
        Slot *slot = open_slot(rounds);
        if (slot) {
            slot->length = length;
            if (done < length)
                copy_bytes(slot->data, PyBytes_AS_STRING(own) + done, Py_MIN(length - done, SLOT_BYTES));
            post(rounds);
        }
        if (conclude(self, slot ? await_peers(rounds) : GAVE_UP)) goto failed;
        for (int rank = 0; rank < rounds->size; rank++) {
            const Slot *theirs = rounds->posted[rank];
            if (done == 0) {
                PyList_SET_ITEM(shared, rank, PyBytes_FromStringAndSize(NULL, (Py_ssize_t)theirs->length));
                if (!PyList_GET_ITEM(shared, rank)) goto failed;
                longest = Py_MAX(longest, theirs->length);
            }
            if (done < theirs->length)
                copy_bytes(PyBytes_AS_STRING(PyList_GET_ITEM(shared, rank)) + done, theirs->data,
                           Py_MIN(theirs->length - done, SLOT_BYTES));
        }
    } while ((done += SLOT_BYTES) < longest);
    return shared;
failed:
    Py_DECREF(shared);
    return NULL;
}

static PyObject *segment_withdraw(PyObject *self, PyObject *unused) {
    withdraw(&((Segment *)self)->rounds);
    Py_RETURN_NONE;
}

static PyObject *segment_interrupt(PyObject *self, PyObject *unused) {
    atomic_store(&((Segment *)self)->rounds.interrupted, true);
    Py_RETURN_NONE;
}

static PyObject *ask_about(Segment *self, PyObject *rank, bool (*question)(const Rounds *, int)) {
    long peer = PyLong_AsLong(rank);
    if (peer < 0 || peer >= self->rounds.size) return PyErr_Format(PyExc_ValueError, "no rank %R", rank);
    enter_call(&self->rounds, self->carrier.sequence->number, self->rounds.fingerprint);
    return PyBool_FromLong(question(&self->rounds, (int)peer));
}

static PyObject *segment_lags(PyObject *self, PyObject *rank) {
    return ask_about((Segment *)self, rank, lags);
}

static PyObject *segment_has_entered(PyObject *self, PyObject *rank) {
    return ask_about((Segment *)self, rank, has_entered);
}

static PyObject *segment_seat(PyObject *object, PyObject *args) {
    Segment *self = (Segment *)object;
    PyObject *seats;
    int rank;
    if (!PyArg_ParseTuple(args, "O!i", &PyList_Type, &seats, &rank)) return NULL;
    Py_ssize_t size = PyList_GET_SIZE(seats);
    if (size < 2 || size > self->seat_count || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError, "cannot seat rank %d of %zd", rank, size);
    for (Py_ssize_t i = 0; i < size; i++) {
        long seat = PyLong_AsLong(PyList_GET_ITEM(seats, i));
        if (seat < 0 || seat >= self->seat_count) return PyErr_Format(PyExc_ValueError, "no seat %ld", seat);
        self->rounds.regions[i] = &self->seats[seat];
    }
    self->rounds.rank = rank;
    self->rounds.size = (int)size;
    Py_RETURN_NONE;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    int descriptor, count, crowded;
    PyObject *sequence, *checker;
    if (!PyArg_ParseTuple(args, "iipO!O", &descriptor, &count, &crowded, &SequenceType, &sequence, &checker))
        return NULL;
    if (count < 2 || count > SLOT_BYTES / 128)
        return PyErr_Format(PyExc_ValueError, "a segment cannot serve %d ranks", count);
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->carrier.sequence = (Sequence *)Py_NewRef(sequence);
    self->carrier.reduce = reduce_parts;
    self->check = Py_NewRef(checker);
    self->seat_count = count;
    self->rounds = (Rounds){.crowded = crowded, .unlock = unlock, .check = check};
    self->rounds.regions = PyMem_Calloc((size_t)count, sizeof(Region *));
    self->rounds.posted = PyMem_Calloc((size_t)count, sizeof(Slot *));
    void *memory = mmap(NULL, (size_t)count * sizeof(Region), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory != MAP_FAILED) self->seats = memory;
    if (self->seats && self->rounds.regions && self->rounds.posted) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static int segment_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Segment *)self)->check);
    return 0;
}

static void segment_dealloc(PyObject *object) {
    Segment *self = (Segment *)object;
    PyObject_GC_UnTrack(object);
    if (self->seats) munmap(self->seats, (size_t)self->seat_count * sizeof(Region));
    PyMem_Free(self->rounds.regions);
    PyMem_Free(self->rounds.posted);
    Py_DECREF(self->carrier.sequence);
    Py_DECREF(self->check);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject SegmentType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Segment",
    .tp_basicsize = sizeof(Segment),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = segment_new,
    .tp_traverse = segment_traverse,
    .tp_dealloc = segment_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"express_all_reduce", _PyCFunction_CAST(express_all_reduce), METH_FASTCALL, NULL},
        {"express_rows", _PyCFunction_CAST(express_rows), METH_FASTCALL, NULL},
        {"seat", segment_seat, METH_VARARGS, NULL},
        {"reduce", segment_reduce, METH_VARARGS, NULL},
        {"move", segment_move, METH_VARARGS, NULL},
        {"share", segment_share, METH_VARARGS, NULL},
        {"withdraw", segment_withdraw, METH_NOARGS, NULL},
        {"interrupt", segment_interrupt, METH_NOARGS, NULL},
        {"lags", segment_lags, METH_O, NULL},
        {"has_entered", segment_has_entered, METH_O, NULL},
        {0},
    },
};
