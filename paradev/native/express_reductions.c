/* Express reductions of an array or a number, or of a flat dict, list or tuple of them. */
#include "express_folds.h"
#include "ranges.h"
#include "results.h"

enum {
    MOST_ITEMS = 1 << 12,      /* of a list or a tuple, each of which has a key that is kept for good */
    SMALL_RESULT_BYTES = 4096, /* held on the stack, until it may be written over the input */
};

typedef struct {
    PyObject *key, *given; /* borrowed from the reduction's copies */
    int index;             /* in a list or a tuple */
    PyObject *out;         /* the user's array for the result, if there is one */
    PyObject *target;      /* the array that the transfer fills: `out`, unless that is strided */
    PyObject *cast_from;   /* the name of the given dtype, if the op needs another. Borrowed. */
    Parcel parcel;
} Leaf;

typedef struct {
    Call *call;
    Op op;
    int count, stream_count;
    bool keeps, is_in_place;
    bool may_spoil_input;        /* through an input that was copied, where the parts cannot show it */
    PyObject *nest, *keys, *out; /* `nest` is a dict or a list that becomes the result, or NULL */
    int packed;                  /* how many leaves hold a parcel */
    Leaf *leaves;
    Part *parts;
    Stream *streams;
} Reduction;

static PyObject *key_of_item(int index) {
    static PyObject *keys[MOST_ITEMS];
    char text[16] = {0};
    if (!keys[index]) keys[index] = PyUnicode_FromStringAndSize(text, 1 + snprintf(text + 1, sizeof text - 1, "[%d]", index));
    return keys[index];
}

/* A nest sorts its indices as text: 0, 1, 10, 11, 2 and so on. */
static int index_after(int index, int count) {
    if (index && index * 10 < count) return index * 10;
    while (index % 10 == 9 || index + 1 == count) index /= 10;
    return index + 1;
}

static PyObject *name_of_type(int type) {
    static const char *const texts[TYPE_COUNT] = {"int8",    "int16",    "int32",   "int64",   "uint8",     "uint16",     "uint32", "uint64",
                                                  "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"};
    static PyObject *names[TYPE_COUNT];
    return intern(&names[type], texts[type]) ? names[type] : NULL;
}

/* The type of numpy's in which the op is taken, if that is not the input's, or else -1. */
static int type_to_cast_to(int type, Op op) {
    if (op == OP_ANY || op == OP_ALL) return type == TYPE_BOOL ? -1 : NPY_BOOL;
    if (op == OP_MEAN) return type <= TYPE_U64 || type == TYPE_BOOL ? NPY_DOUBLE : -1;
    return type == TYPE_BOOL && (op == OP_SUM || op == OP_PROD) ? NPY_INT64 : -1;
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

static PyObject *item_of(const Reduction *self, PyObject *nest, const Leaf *leaf) {
    if (!self->nest) return nest;
    if (self->keys) return PyDict_GetItem(nest, leaf->key);
    return leaf->index < PySequence_Fast_GET_SIZE(nest) ? PySequence_Fast_GET_ITEM(nest, leaf->index) : NULL;
}

/* Python warns of an integer whose sum or product may not fit 64 bits. */
static bool may_wrap(const Reduction *self, const Leaf *leaf) {
    if (self->op != OP_SUM && self->op != OP_PROD) return false;
    int size = self->call->carrier->size;
    double value = (double)leaf->parcel.scalar[0], bound = self->op == OP_SUM ? value * size : 1;
    for (int i = 0; self->op == OP_PROD && i < size; i++) bound *= value;
    return bound > 0x1p62 || bound < -0x1p62;
}

static int pack_leaf(Reduction *self, int place) {
    Leaf *leaf = &self->leaves[place];
    leaf->index = place ? index_after(leaf[-1].index, self->count) : 0;
    leaf->key = !self->nest ? Py_None : self->keys ? PyList_GET_ITEM(self->keys, place) : key_of_item(leaf->index);
    if (!leaf->key) return -1;
    leaf->given = item_of(self, self->nest ? self->nest : self->call->given->x, leaf);
    leaf->out = Py_XNewRef(self->is_in_place ? leaf->given : self->out ? item_of(self, self->out, leaf) : NULL);
    leaf->target = leaf->cast_from = NULL;
    self->packed++;
    int packed = pack_as_array(&leaf->parcel, leaf->given);
    if (packed <= 0) return packed;
    const Label *label = leaf->parcel.label;
    int type = type_in(label), cast = type_to_cast_to(type, self->op);
    if (type < 0 || (self->out && !leaf->out) || ((self->call->pattern & SPLITS) && !label->axes)) return 0;
    if (cast >= 0) return (leaf->cast_from = name_of_type(type)) ? cast_parcel(&leaf->parcel, leaf->given, cast) : -1;
    return find_kernel((Type)type, self->op) && !(PyLong_CheckExact(leaf->given) && may_wrap(self, leaf));
}

/* Chooses the array for a result with this label. A number without an `out` needs none. */
static int choose_target(Reduction *self, Leaf *leaf, const Label *label) {
    int64_t room[1 + MOST_AXES];
    PyObject *holder = leaf->parcel.holder;
    bool is_copy = holder && holder != leaf->given;
    if (leaf->out && !(label_out(room, leaf->out) && labels_match(label, (const Label *)room))) return 0;
    if (leaf->out && PyArray_ISCARRAY((PyArrayObject *)leaf->out))
        leaf->target = Py_NewRef(leaf->out);
    else if (leaf->out || holder)
        leaf->target = is_copy && self->stream_count == 1 ? Py_NewRef(holder) : open_label(label);
    else
        return 1;
    if (self->out && is_copy)
        self->may_spoil_input |= self->count > 1 || bounds_meet(bounds_of(leaf->given), bounds_of(leaf->target));
    return leaf->target ? 1 : -1;
}

/* Gives the leaf's parts their inputs, and this rank's part its output. */
static int place_leaf(Reduction *self, int index) {
    Leaf *leaf = &self->leaves[index];
    Parcel *parcel = &leaf->parcel;
    int64_t room[1 + MOST_AXES];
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
    int is_chosen = choose_target(self, leaf, label);
    own->output = leaf->target ? PyArray_DATA((PyArrayObject *)leaf->target) : (char *)parcel->scalar;
    return is_chosen;
}

static int transfer(const Reduction *self, uint64_t fingerprint) {
    Carrier *carrier = self->call->carrier;
    for (int i = 0; i < self->stream_count; i++) self->streams[i] = stream_of(&self->parts[i * self->count], (size_t)self->count);
    if (self->call->pattern & SCANS)
        return scan(carrier, fingerprint, self->streams, carrier->rank + (self->call->given->exclusive != Py_True));
    return carrier->transfers->reduce(carrier, fingerprint, self->op, self->streams, self->stream_count == 1);
}

/* Whether each result replaces just its own input. */
static bool is_one_for_one(const Reduction *self) {
    if (self->may_spoil_input || self->stream_count > 1 || (self->call->pattern & SCANS)) return false;
    for (int i = 0; i < self->count; i++)
        if (self->parts[i].output != self->parts[i].input) return false;
    int overlap = outputs_overlap(self->parts, (size_t)self->count, true);
    if (overlap < 0) PyErr_Clear(); /* The other way is always right. */
    return !overlap;
}

/* Reducing in place is the fastest way, and a copy that only a failure reads is the cheapest. */
static int transfer_with_backup(const Reduction *self, uint64_t fingerprint, char *backup) {
    const Part *parts = self->parts;
    for (int i = 0; i < self->count; i++)
        (parts[i].bytes >= UNCACHED_BYTES ? copy_for_later : copy_for_self)(backup + parts[i].offset, parts[i].input, parts[i].bytes);
    if (!transfer(self, fingerprint)) return 0;
    for (int i = 0; i < self->count; i++) memcpy(parts[i].output, backup + parts[i].offset, parts[i].bytes);
    return -1;
}

static int transfer_by_way_of(const Reduction *self, uint64_t fingerprint, Part *own, char *aside) {
    for (int i = 0; i < self->count; i++) own[i].output = aside + own[i].offset;
    if (transfer(self, fingerprint)) return -1;
    for (int i = 0; i < self->count; i++) {
        PyArrayObject *target = (PyArrayObject *)self->leaves[i].target;
        memcpy(PyArray_DATA(target), own[i].output, (size_t)PyArray_NBYTES(target));
    }
    return 0;
}

/* Sees that a failure leaves whole the inputs that the targets overlap. */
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
    int failed = is_one_for_one(self) ? transfer_with_backup(self, fingerprint, aside) : transfer_by_way_of(self, fingerprint, own, aside);
    Py_XDECREF(large);
    return failed;
}

static PyObject *result_of(const Leaf *leaf) {
    return leaf->target ? Py_NewRef(leaf->target) : number_in(&leaf->parcel, leaf->given);
}

static PyObject *results_of(const Reduction *self) {
    PyObject *x = self->call->given->x;
    if (!self->keeps) Py_RETURN_NONE;
    for (const Leaf *leaf = self->leaves; leaf != self->leaves + self->count; leaf++)
        if (leaf->out && leaf->out != leaf->target && PyArray_CopyInto((PyArrayObject *)leaf->out, (PyArrayObject *)leaf->target))
            return NULL;
    if (self->out || self->is_in_place) return Py_NewRef(self->out ? self->out : x);
    if (!self->nest) return result_of(self->leaves);
    for (const Leaf *leaf = self->leaves; leaf != self->leaves + self->count; leaf++) {
        PyObject *value = result_of(leaf);
        int failed = !value || (self->keys ? PyDict_SetItem(self->nest, leaf->key, value)
                                           : PySequence_SetItem(self->nest, leaf->index, value));
        Py_XDECREF(value);
        if (failed) return NULL;
    }
    return PyTuple_CheckExact(x) ? PyList_AsTuple(self->nest) : Py_NewRef(self->nest);
}

/* Whether the results must wait aside. -1 with an exception. */
static int needs_aside(const Reduction *self) {
    if (self->may_spoil_input) return true;
    if (!self->out && !self->is_in_place) return false;
    if (self->count == 1 && self->leaves->target != self->leaves->out) return false;
    return outputs_overlap(self->parts, (size_t)self->count * (size_t)self->stream_count, self->is_in_place);
}

static PyObject *run(Reduction *self) {
    uint64_t hash = begin_fingerprint(self->call);
    for (int i = 0; i < self->count; i++) {
        int is_ready = pack_leaf(self, i);
        if (is_ready > 0) is_ready = place_leaf(self, i);
        if (is_ready <= 0) return is_ready < 0 ? NULL : Py_NewRef(DECLINED);
        const Label *label = self->leaves[i].parcel.label;
        hash = mix_shape(mix_text(hash, self->leaves[i].key), type_in(label), label->axes, (const npy_intp *)label->shape);
        if (self->leaves[i].cast_from) hash = mix_text(hash, self->leaves[i].cast_from);
    }
    int overlap = needs_aside(self);
    if (overlap < 0) return NULL;
    if (!begin_call(self->call)) return Py_NewRef(DECLINED);
    return (overlap ? transfer_aside : transfer)(self, end_fingerprint(self->call, hash)) ? NULL : results_of(self);
}

PyObject *express_reduction(Call *call) {
    const Arguments *given = call->given;
    const Carrier *carrier = call->carrier;
    PyObject *x = given->x, *result = NULL;
    int op = op_named(given->op);
    bool keeps = !(call->pattern & TO_ROOT) || carrier->rank == call->root, is_in_place = given->in_place == Py_True;
    if (op < 0) return PyCallable_Check(given->op) ? express_fold(call) : Py_NewRef(DECLINED);
    if (is_in_place && given->out != Py_None) return Py_NewRef(DECLINED);
    if (given->exclusive == Py_True && !carrier->rank) {
        /* The carrier gives this rank zeros. Python gives it other identities, and some ops have none. */
        if (op == OP_PROD || op == OP_ALL || op == OP_AND) return Py_NewRef(DECLINED);
        keeps = op != OP_MEAN && op != OP_MIN && op != OP_MAX;
    }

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
    if (is_open >= 0) result = is_open ? run(&self) : Py_NewRef(DECLINED);

    for (int i = 0; i < self.packed; i++) {
        drop_parcel(&self.leaves[i].parcel);
        Py_XDECREF(self.leaves[i].out);
        Py_XDECREF(self.leaves[i].target);
    }
    if (self.count > 1) PyMem_Free(self.leaves), PyMem_Free(self.parts);
    Py_XDECREF(self.nest);
    Py_XDECREF(self.keys);
    return result;
}
