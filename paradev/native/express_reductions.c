/* Express reductions of an array or a number, or of a flat dict, list or tuple of them. */
#include "express.h"
#include "results.h"

enum {
    MOST_ITEMS = 10,           /* a nest sorts its indices as text, which for more is another order */
    SMALL_RESULT_BYTES = 4096, /* held on the stack, until it may be written over the input */
};

typedef struct {
    PyObject *key, *given; /* borrowed from the reduction's copies */
    PyObject *target;      /* the array that is to get the result, if there is one */
    Parcel parcel;
} Leaf;

typedef struct {
    Call *call;
    Op op;
    int count, stream_count;
    bool keeps, is_in_place;
    PyObject *nest, *keys, *out; /* `nest` is a dict or a list that becomes the result, or NULL */
    int packed;                  /* how many leaves hold a parcel */
    Leaf *leaves;
    Part *parts;
    Stream *streams;
} Reduction;

static PyObject *key_of_item(int index) {
    static PyObject *keys[MOST_ITEMS];
    if (!keys[index]) keys[index] = PyUnicode_FromStringAndSize((char[]){0, '[', (char)('0' + index), ']'}, 4);
    return keys[index];
}

/* These give 1 to go on, 0 to decline, and -1 with an exception. */

static int open_nest(Reduction *self, PyObject *x) {
    PyObject *out = self->out;
    if (out && (Py_TYPE(out) != Py_TYPE(x) || PyObject_Length(out) != PyObject_Length(x))) return 0;
    if (!(self->nest = PyDict_CheckExact(x) ? PyDict_Copy(x) : PySequence_List(x))) return -1;
    Py_ssize_t count = PyObject_Length(self->nest);
    if (!count || count > (PyDict_CheckExact(x) ? INT_MAX : MOST_ITEMS)) return 0;
    self->count = (int)count;
    if (!PyDict_CheckExact(x)) return 1;
    if (!(self->keys = PyDict_Keys(self->nest))) return -1;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!PyUnicode_CheckExact(PyList_GET_ITEM(self->keys, i))) return 0;
    return PyList_Sort(self->keys) ? -1 : 1;
}

static PyObject *item_of(const Reduction *self, PyObject *nest, int index) {
    if (self->keys) return PyDict_GetItem(nest, PyList_GET_ITEM(self->keys, index));
    return index < PySequence_Fast_GET_SIZE(nest) ? PySequence_Fast_GET_ITEM(nest, index) : NULL;
}

/* Python warns of an integer whose sum or product may not fit 64 bits. */
static bool may_wrap(const Reduction *self, const Leaf *leaf) {
    int64_t value = leaf->parcel.scalar[0], limit = self->op == OP_PROD ? 1 : INT64_MAX / self->call->carrier->size;
    return (self->op == OP_SUM || self->op == OP_PROD) && (value > limit || value < -limit);
}

static int pack_leaf(Reduction *self, int index) {
    Leaf *leaf = &self->leaves[index];
    leaf->key = !self->nest ? Py_None : self->keys ? PyList_GET_ITEM(self->keys, index) : key_of_item(index);
    leaf->given = self->nest ? item_of(self, self->nest, index) : self->call->given->x;
    if (!leaf->key) return -1;
    leaf->target = Py_XNewRef(self->is_in_place ? leaf->given : self->out && self->nest ? item_of(self, self->out, index) : self->out);
    self->packed++;
    int packed = pack_as_array(&leaf->parcel, leaf->given);
    if (packed <= 0) return packed;
    const Label *label = leaf->parcel.label;
    int type = type_in(label);
    if (type < 0 || !find_kernel((Type)type, self->op) || (self->out && !leaf->target)) return 0;
    return !((self->call->pattern & SPLITS) && !label->axes) && !(PyLong_CheckExact(leaf->given) && may_wrap(self, leaf));
}

/* Gives the leaf's parts their inputs, and this rank's part its output. */
static int place_leaf(Reduction *self, int index) {
    Leaf *leaf = &self->leaves[index];
    Parcel *parcel = &leaf->parcel;
    int64_t room[1 + MOST_AXES], out_room[1 + MOST_AXES];
    Label *label = memcpy(room, parcel->label, sizeof room);
    Type type = (Type)type_in(label);
    Part *own = &self->parts[index], whole = {parcel->data, NULL, 0, parcel->bytes, find_kernel(type, self->op), type};
    *own = whole;
    if (self->stream_count > 1) {
        int size = self->stream_count, rank = self->call->carrier->rank;
        size_t rows = (size_t)label->shape[0], row = row_bytes(label);
        for (int to = 0; to < size; to++) {
            Part *part = &self->parts[to * self->count + index];
            *part = whole, part->input += first_row(rows, size, to) * row;
            part->bytes = (first_row(rows, size, to + 1) - first_row(rows, size, to)) * row;
        }
        own = &self->parts[rank * self->count + index];
        label->shape[0] = (int64_t)(first_row(rows, size, rank + 1) - first_row(rows, size, rank));
    }
    if (!self->keeps) return 1;
    if (leaf->target) {
        if (!label_target(out_room, leaf->target) || !labels_match(label, (const Label *)out_room)) return 0;
    } else if (parcel->holder) {
        bool is_copy = parcel->holder != leaf->given && self->stream_count == 1;
        if (!(leaf->target = is_copy ? Py_NewRef(parcel->holder) : open_label(label))) return -1;
    }
    own->output = leaf->target ? PyArray_DATA((PyArrayObject *)leaf->target) : (char *)parcel->scalar;
    return 1;
}

static int transfer(const Reduction *self, uint64_t fingerprint) {
    Carrier *carrier = self->call->carrier;
    for (int i = 0; i < self->stream_count; i++) self->streams[i] = stream_of(&self->parts[i * self->count], (size_t)self->count);
    if (self->call->pattern & SCANS)
        return scan(carrier, fingerprint, self->streams, carrier->rank + (self->call->given->exclusive != Py_True));
    return carrier->transfers->reduce(carrier, fingerprint, self->op, self->streams, self->stream_count == 1);
}

/* Writes the targets last, so that a failure leaves the inputs that they overlap whole. */
static int transfer_aside(const Reduction *self, uint64_t fingerprint) {
    _Alignas(64) char small[SMALL_RESULT_BYTES];
    Part *own = &self->parts[self->stream_count > 1 ? self->call->carrier->rank * self->count : 0];
    npy_intp bytes = (npy_intp)stream_of(own, (size_t)self->count).bytes;
    PyObject *large = NULL;
    if (bytes > SMALL_RESULT_BYTES) {
        PyArray_Descr *dtype = PyArray_DescrFromType(NPY_UINT8);
        large = new_result(dtype, 1, &bytes);
        Py_DECREF(dtype);
        if (!large) return -1;
    }
    char *aside = large ? PyArray_DATA((PyArrayObject *)large) : small;
    for (int i = 0; i < self->count; i++) own[i].output = aside + own[i].offset;
    int failed = transfer(self, fingerprint);
    for (int i = 0; !failed && i < self->count; i++) {
        PyArrayObject *target = (PyArrayObject *)self->leaves[i].target;
        memcpy(PyArray_DATA(target), own[i].output, (size_t)PyArray_NBYTES(target));
    }
    Py_XDECREF(large);
    return failed;
}

/* The result, as the kind of value that was given. */
static PyObject *result_of(const Leaf *leaf) {
    const int64_t *scalar = leaf->parcel.scalar;
    double number;
    if (leaf->target) return Py_NewRef(leaf->target);
    if (PyFloat_CheckExact(leaf->given)) return memcpy(&number, scalar, sizeof number), PyFloat_FromDouble(number);
    if (PyBool_Check(leaf->given)) return PyBool_FromLong(*(const char *)scalar);
    if (PyLong_CheckExact(leaf->given)) return PyLong_FromLongLong(scalar[0]);
    PyArray_Descr *dtype = PyArray_DescrFromScalar(leaf->given);
    PyObject *result = dtype ? PyArray_Scalar((void *)scalar, dtype, NULL) : NULL;
    Py_XDECREF(dtype);
    return result;
}

static PyObject *results_of(const Reduction *self) {
    PyObject *x = self->call->given->x;
    if (!self->keeps) Py_RETURN_NONE;
    if (self->out || self->is_in_place) return Py_NewRef(self->out ? self->out : x);
    if (!self->nest) return result_of(self->leaves);
    for (int i = 0; i < self->count; i++) {
        PyObject *value = result_of(&self->leaves[i]);
        int failed = !value || (self->keys ? PyDict_SetItem(self->nest, self->leaves[i].key, value)
                                           : PySequence_SetItem(self->nest, i, value));
        Py_XDECREF(value);
        if (failed) return NULL;
    }
    return PyTuple_CheckExact(x) ? PyList_AsTuple(self->nest) : Py_NewRef(self->nest);
}

static PyObject *run(Reduction *self) {
    uint64_t hash = begin_fingerprint(self->call);
    for (int i = 0; i < self->count; i++) {
        int is_ready = pack_leaf(self, i);
        if (is_ready > 0) is_ready = place_leaf(self, i);
        if (is_ready <= 0) return is_ready < 0 ? NULL : Py_NewRef(Py_NotImplemented);
        const Label *label = self->leaves[i].parcel.label;
        hash = mix_shape(mix_text(hash, self->leaves[i].key), type_in(label), label->axes, (const npy_intp *)label->shape);
    }
    size_t part_count = (size_t)self->count * (size_t)self->stream_count;
    int overlap = self->out || self->is_in_place ? outputs_overlap(self->parts, part_count, self->is_in_place) : 0;
    if (overlap < 0) return NULL;
    if (!begin_call(self->call)) Py_RETURN_NOTIMPLEMENTED;
    return (overlap ? transfer_aside : transfer)(self, end_fingerprint(self->call, hash)) ? NULL : results_of(self);
}

PyObject *express_reduction(Call *call) {
    const Arguments *given = call->given;
    const Carrier *carrier = call->carrier;
    PyObject *x = given->x, *result = NULL;
    int op = op_named(given->op);
    bool keeps = !(call->pattern & TO_ROOT) || carrier->rank == call->root, is_in_place = given->in_place == Py_True;
    if (op < 0 || (is_in_place && given->out != Py_None)) Py_RETURN_NOTIMPLEMENTED;
    /* The first rank of an exclusive scan gets zeros from the carrier, and other identities from Python. */
    if (given->exclusive == Py_True && !carrier->rank && op != OP_SUM) Py_RETURN_NOTIMPLEMENTED;

    Leaf leaf;
    int stream_count = call->pattern & SPLITS ? carrier->size : 1;
    Part parts[stream_count];
    Stream streams[stream_count];
    Reduction self = {.call = call, .op = (Op)op, .count = 1, .stream_count = stream_count, .keeps = keeps,
                      .is_in_place = is_in_place, .out = keeps && given->out != Py_None ? given->out : NULL,
                      .leaves = &leaf, .parts = parts, .streams = streams};
    int is_open = PyDict_CheckExact(x) || PyList_CheckExact(x) || PyTuple_CheckExact(x) ? open_nest(&self, x) : 1;
    if (self.count > 1) {
        self.leaves = PyMem_New(Leaf, (size_t)self.count);
        self.parts = PyMem_New(Part, (size_t)self.count * (size_t)stream_count);
        if (!self.leaves || !self.parts) is_open = (PyErr_NoMemory(), -1);
    }
    if (is_open >= 0) result = is_open ? run(&self) : Py_NewRef(Py_NotImplemented);

    for (int i = 0; i < self.packed; i++) {
        drop_parcel(&self.leaves[i].parcel);
        Py_XDECREF(self.leaves[i].target);
    }
    if (self.count > 1) PyMem_Free(self.leaves), PyMem_Free(self.parts);
    Py_XDECREF(self.nest);
    Py_XDECREF(self.keys);
    return result;
}
