/* The transfers as Python methods, and the carrier of a device with one rank. */
#include "carrier.h"

#include "offers.h"

enum {
    KEPT_ROOM_BYTES = 1 << 20,
    SCAN_PIECE_BYTES = 256 << 10,
    SCAN_NOTES_BYTES = 8 << 20, /* the most that all ranks' pieces of a scan take together */
};

char *room_for_notes(Carrier *self, size_t bytes) {
    if (!self->room || bytes > self->room_bytes) {
        char *larger = PyMem_Realloc(self->room, bytes);
        if (!larger) return PyErr_NoMemory(), NULL;
        self->room = larger, self->room_bytes = bytes;
    }
    return self->room;
}

void drop_notes(Carrier *self) {
    if (self->room_bytes <= KEPT_ROOM_BYTES) return;
    PyMem_Free(self->room);
    self->room = NULL, self->room_bytes = 0;
}

int scan(Carrier *self, uint64_t fingerprint, const Stream *stream, int count) {
    size_t piece = least(SCAN_PIECE_BYTES, most(SCAN_NOTES_BYTES / (size_t)self->size / 64, 1) * 64), index = 0;
    Note notes[self->size];
    const char *sources[self->size];
    do {
        Range range = piece_of(whole(stream), index, piece);
        Range shared = self->rank + 1 < self->size ? range : (Range){stream, 0, 0}; /* Nobody follows the last. */
        if (self->transfers->share(self, fingerprint, shared, notes)) return -1;
        EACH_SPAN(span, range) {
            if (!span.part->output) continue;
            for (int rank = 0; rank < count; rank++)
                sources[rank] = rank == self->rank ? span.part->input + span.in_part : notes[rank].data + span.in_range;
            char *output = span.part->output + span.in_part;
            if (!count)
                memset(output, 0, span.bytes);
            else if (count > 1)
                span.part->kernel(output, sources, count, span.bytes);
            else if (output != sources[0])
                copy_bytes(output, sources[0], span.bytes);
        }
    } while (++index * piece < stream->bytes);
    drop_notes(self);
    return 0;
}

static int share_alone(Carrier *self, uint64_t fingerprint, Range own, Note *notes) {
    notes[0] = (Note){room_for_notes(self, length_of(own)), length_of(own)};
    if (notes[0].data) copy_inputs(own, self->room);
    return notes[0].data ? 0 : -1;
}

static int reduce_alone(Carrier *self, uint64_t fingerprint, Op op, Stream *streams, bool is_common) {
    copy_own(whole(streams));
    return 0;
}

static int move_alone(Carrier *self, const Stream *sends, bool is_common, const Stream *receives) {
    copy_own(whole(receives));
    return 0;
}

/* Streams from lists of lists of arrays, in one allocation. Either side may be NULL. `op` is -1
 * unless they are to be reduced. */
static Stream *read_streams(PyObject *inputs, PyObject *outputs, Py_ssize_t count, int op) {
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

static int read_op(PyObject *name, void *op) {
    if ((*(int *)op = op_named(name)) < 0) PyErr_Format(PyExc_ValueError, "no kernel for %R", name);
    return *(int *)op >= 0;
}

static PyObject *carrier_share(PyObject *object, PyObject *args) {
    Carrier *self = (Carrier *)object;
    unsigned long long fingerprint;
    PyObject *own;
    if (!PyArg_ParseTuple(args, "KS", &fingerprint, &own)) return NULL;
    Part part = {.input = PyBytes_AS_STRING(own), .bytes = (size_t)PyBytes_GET_SIZE(own)};
    Stream stream = stream_of(&part, 1);
    Note notes[self->size];
    if (self->transfers->share(self, fingerprint, (Range){&stream, 0, part.bytes}, notes)) return NULL;
    PyObject *shared = PyList_New(self->size);
    for (int rank = 0; shared && rank < self->size; rank++) {
        PyList_SET_ITEM(shared, rank, PyBytes_FromStringAndSize(notes[rank].data, (Py_ssize_t)notes[rank].bytes));
        if (!PyList_GET_ITEM(shared, rank)) Py_CLEAR(shared);
    }
    drop_notes(self);
    return shared;
}

static PyObject *carrier_reduce(PyObject *object, PyObject *args) {
    Carrier *self = (Carrier *)object;
    unsigned long long fingerprint;
    int op;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "KO&O!O!", &fingerprint, read_op, &op, &PyList_Type, &inputs, &PyList_Type, &outputs))
        return NULL;
    bool is_common = PyList_GET_SIZE(inputs) == 1;
    Stream *streams = read_streams(inputs, outputs, is_common ? 1 : self->size, op);
    int failed = !streams || self->transfers->reduce(self, fingerprint, (Op)op, streams, is_common);
    PyMem_Free(streams);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *carrier_scan(PyObject *object, PyObject *args) {
    Carrier *self = (Carrier *)object;
    unsigned long long fingerprint;
    int op, is_exclusive;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "KO&O!O!p", &fingerprint, read_op, &op, &PyList_Type, &inputs, &PyList_Type, &outputs,
                          &is_exclusive))
        return NULL;
    Stream *stream = read_streams(inputs, outputs, 1, op);
    int failed = !stream || scan(self, fingerprint, stream, self->rank + !is_exclusive);
    PyMem_Free(stream);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *carrier_move(PyObject *object, PyObject *args) {
    Carrier *self = (Carrier *)object;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &inputs, &PyList_Type, &outputs)) return NULL;
    int failed = -1;
    bool is_common = PyList_GET_SIZE(inputs) == 1;
    Stream *sends = read_streams(inputs, NULL, is_common ? 1 : self->size, -1);
    Stream *receives = sends ? read_streams(NULL, outputs, self->size, -1) : NULL;
    if (receives) {
        Stream *sent = &sends[is_common ? 0 : self->rank], *kept = &receives[self->rank];
        size_t i = 0;
        for (; i < kept->count && i < sent->count && kept->parts[i].bytes == sent->parts[i].bytes; i++)
            kept->parts[i].input = sent->parts[i].input;
        if (i == kept->count)
            failed = self->transfers->move(self, sends, is_common, receives);
        else
            PyErr_SetString(PyExc_ValueError, "a rank must receive from itself what it sends");
    }
    PyMem_Free(sends);
    PyMem_Free(receives);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *carrier_offer(PyObject *object, PyObject *args) {
    Carrier *self = (Carrier *)object;
    unsigned long long fingerprint;
    int pattern, root, has_parts;
    PyObject *x, *out;
    if (!PyArg_ParseTuple(args, "KiOipO", &fingerprint, &pattern, &x, &root, &has_parts, &out)) return NULL;
    Offer offer;
    int is_made = make_offer(&offer, self, (Pattern)pattern, x, root, has_parts, out);
    PyObject *result = is_made < 0 ? NULL : settle_offer(&offer, self, fingerprint);
    drop_offer(&offer);
    return result;
}

static PyObject *carrier_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static const Transfers alone = {share_alone, reduce_alone, move_alone};
    PyObject *sequence;
    if (!PyArg_ParseTuple(args, "O!", &SequenceType, &sequence)) return NULL;
    Carrier *self = (Carrier *)type->tp_alloc(type, 0);
    if (self) self->transfers = &alone, self->sequence = (Sequence *)Py_NewRef(sequence), self->size = 1;
    return (PyObject *)self;
}

/* A subtype's ends by calling this. */
static void carrier_dealloc(PyObject *object) {
    Carrier *self = (Carrier *)object;
    PyMem_Free(self->room);
    Py_XDECREF(self->sequence);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject CarrierType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Carrier",
    .tp_basicsize = sizeof(Carrier),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = carrier_new,
    .tp_dealloc = carrier_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"share", carrier_share, METH_VARARGS, NULL},
        {"reduce", carrier_reduce, METH_VARARGS, NULL},
        {"scan", carrier_scan, METH_VARARGS, NULL},
        {"move", carrier_move, METH_VARARGS, NULL},
        {"offer", carrier_offer, METH_VARARGS, NULL},
        {0},
    },
};
