/* A guarded mpi4py collective on numpy arrays, with no Python between the call and its end.
 *
 * Each rank shares a note, as paradev/guard/checks.py describes it, and encloses its data if that is
 * small. Anything unusual about this rank's arguments is declined before the call has a number.
 * Python then writes the same note, so ranks need not take the same way. If the notes show a
 * mismatch, or a peer whose buffers are not plain, Python does the rest of the call.
 */
#include "dispatch.h"
#include "express.h"

#include <structmember.h>

enum { UNTYPED = 1, NOT_ENCLOSED = 16 }; /* Any other flag leaves the call to Python. */
enum { FOLDED_BYTES = 16 << 10 };        /* up to here, every rank may as well fold everything */

typedef struct {
    uint64_t facts, sizes;
    uint32_t patterns, flags;
} Heading;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *carrier, *finish;
    unsigned long long issued;
} Courier;

/* The tuples that guard/blocking.py makes. */
typedef struct {
    PyObject *kind, *pattern, *is_uneven, *rest, *in_place;
    PyObject *ops;       /* of an MPI op, its name and paradev's */
    PyObject *datatypes; /* of an MPI datatype and its dtype */
} Method;

typedef struct {
    PyObject *method, *comm, *sendbuf, *recvbuf, *op, *root;
} Fields;

typedef struct {
    size_t start, bytes;
} Extent;

/* A buffer of blocks, which have one length and follow each other, unless they have `extents`. */
typedef struct {
    PyObject *array; /* owned, since another thread could empty the list that it came in */
    PyObject *datatype;
    PyArray_Descr *dtype;
    char *data;
    size_t bytes, total;
    const Extent *extents;
} Side;

typedef struct {
    Carrier *carrier;
    Pattern pattern;
    int root;
    Side send, receive; /* without a dtype, the rank has no such side */
    Op op;
    Kernel *kernel;
    Heading heading;
    Extent *room; /* for those of both sides, if the call is uneven */
} Plan;

static PyObject *row_of(PyObject *table, PyObject *key) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(table); i++)
        if (PyTuple_GET_ITEM(PyTuple_GET_ITEM(table, i), 0) == key) return PyTuple_GET_ITEM(table, i);
    return NULL;
}

static bool is_list(PyObject *value) { return PyList_CheckExact(value) || PyTuple_CheckExact(value); }

/* Takes the whole of an array as one block. Without a datatype, it has its own. */
static bool read_array(Side *side, const Method *method, PyObject *given, PyObject *datatype, bool is_written) {
    if (!PyArray_Check(given)) return false;
    PyArrayObject *array = (PyArrayObject *)given;
    int type = type_of(PyArray_DESCR(array));
    if (type < 0 || type == TYPE_F16 || type == TYPE_BF16 || !PyArray_ISONESEGMENT(array)) return false;
    PyObject *row = datatype ? row_of(method->datatypes, datatype) : NULL;
    if ((datatype && !row) || (is_written && !PyArray_ISWRITEABLE(array))) return false;

    PyArray_Descr *dtype = row ? (PyArray_Descr *)PyTuple_GET_ITEM(row, 1) : PyArray_DESCR(array);
    size_t bytes = (size_t)PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) bytes *= (size_t)PyArray_DIM(array, axis);
    if ((uintptr_t)PyArray_DATA(array) & (least((size_t)PyDataType_ELSIZE(dtype), 8) - 1)) return false;
    *side = (Side){Py_NewRef(array), datatype, dtype, PyArray_DATA(array), bytes, bytes};
    return true;
}

static bool is_integer(PyObject *value) { return PyLong_CheckExact(value) || PyArray_IsScalar(value, Integer); }

/* Gives so many of the side's items in bytes, or SIZE_MAX unless that is a count and they fit. */
static size_t bytes_in(const Side *side, PyObject *count) {
    Py_ssize_t items = count && is_integer(count) ? PyNumber_AsSsize_t(count, NULL) : -1;
    size_t item = (size_t)PyDataType_ELSIZE(side->dtype);
    if (items < 0) PyErr_Clear();
    return items < 0 || (size_t)items > side->total / item ? SIZE_MAX : (size_t)items * item;
}

/* Takes `array`, `[array, datatype]`, `[array, count]` and `[array, count, datatype]`. */
static bool read_even(Side *side, const Method *method, PyObject *spec, size_t blocks, bool is_written) {
    Py_ssize_t length = is_list(spec) ? PySequence_Fast_GET_SIZE(spec) : 1;
    PyObject **items = is_list(spec) ? PySequence_Fast_ITEMS(spec) : &spec;
    if (is_list(spec) && length != 2 && length != 3) return false;
    bool has_count = length == 3 || (length == 2 && is_integer(items[1]));
    if (!read_array(side, method, items[0], length > 1 + has_count ? items[length - 1] : NULL, is_written)) return false;
    size_t room = side->total, most_bytes = blocks == 1 ? room : room / blocks;
    side->bytes = has_count ? bytes_in(side, items[1]) : most_bytes;
    side->total = side->bytes * blocks;
    if (has_count) return side->bytes <= most_bytes;
    return side->total == room && !(side->bytes & ((size_t)PyDataType_ELSIZE(side->dtype) - 1));
}

static bool has_length(PyObject *counts, size_t length) {
    bool is_vector = is_list(counts) || (PyArray_CheckExact(counts) && PyArray_NDIM((PyArrayObject *)counts) == 1);
    return is_vector && (size_t)PySequence_Size(counts) == length;
}

static size_t bytes_at(const Side *side, PyObject *counts, size_t index) {
    PyObject *count = PySequence_GetItem(counts, (Py_ssize_t)index);
    size_t bytes = bytes_in(side, count);
    Py_XDECREF(count);
    return bytes;
}

/* Takes `[array, counts]` and `[array, (counts, displacements)]`, with or without a datatype after
 * them, and `[array, counts, displacements, datatype]`. */
static bool read_uneven(Side *side, const Method *method, PyObject *spec, size_t blocks, bool is_written, Extent *extents) {
    Py_ssize_t length = is_list(spec) ? PySequence_Fast_GET_SIZE(spec) : 0;
    if (length < 2 || length > 4) return false;
    PyObject **items = PySequence_Fast_ITEMS(spec), *counts = items[1], *starts = length == 4 ? items[2] : Py_None;
    if (length < 4 && PyTuple_CheckExact(counts)) {
        if (PyTuple_GET_SIZE(counts) != 2) return false;
        starts = PyTuple_GET_ITEM(counts, 1), counts = PyTuple_GET_ITEM(counts, 0);
    }
    if (!has_length(counts, blocks) || (starts != Py_None && !has_length(starts, blocks))) return false;
    if (!read_array(side, method, items[0], length > 2 ? items[length - 1] : NULL, is_written)) return false;
    for (size_t index = 0, next = 0; index < blocks; index++) {
        size_t start = starts == Py_None ? next : bytes_at(side, starts, index), bytes = bytes_at(side, counts, index);
        if (start > side->total || bytes > side->total - start) return false;
        extents[index] = (Extent){start, bytes}, next = start + bytes;
    }
    side->extents = extents;
    return true;
}

/* Reads a buffer that has one block, or else one for each rank. */
static bool read_side(Plan *plan, Side *side, const Method *method, PyObject *spec) {
    bool is_written = side == &plan->receive, has_many = plan->pattern & (is_written ? JOINS : SPLITS);
    size_t size = (size_t)plan->carrier->size;
    if (has_many && method->is_uneven == Py_True) return read_uneven(side, method, spec, size, is_written, plan->room + is_written * size);
    return read_even(side, method, spec, has_many ? size : 1, is_written);
}

static Side block_of(const Side *side, int index) {
    Extent at = side->extents ? side->extents[index] : (Extent){(size_t)index * side->bytes, side->bytes};
    return (Side){NULL, side->datatype, side->dtype, side->data + at.start, at.bytes, at.bytes};
}

static Side input_for(const Plan *plan, int target) { return block_of(&plan->send, plan->pattern & SPLITS ? target : 0); }

static Side output_for(const Plan *plan, int source) { return block_of(&plan->receive, plan->pattern & JOINS ? source : 0); }

static bool read_sides(Plan *plan, const Method *method, const Fields *given) {
    Pattern pattern = plan->pattern;
    int rank = plan->carrier->rank;
    bool is_root = rank == plan->root, sends = is_root || !(pattern & FROM_ROOT), receives = is_root || !(pattern & TO_ROOT);
    Side *send = &plan->send, *receive = &plan->receive;
    PyObject *recvbuf = pattern == FROM_ROOT ? given->sendbuf : given->recvbuf;

    if (is_root && (pattern == FROM_ROOT || (pattern == (FROM_ROOT | SPLITS) && recvbuf == method->in_place))) {
        if (!read_side(plan, send, method, given->sendbuf)) return false;
        *receive = input_for(plan, rank);
        return true;
    }
    if (receives && !read_side(plan, receive, method, recvbuf)) return false;
    if (receives && given->sendbuf == method->in_place && !(pattern & (FROM_ROOT | SPLITS))) {
        *send = output_for(plan, rank);
        return true;
    }
    if (sends && !read_side(plan, send, method, given->sendbuf)) return false;
    uintptr_t input = (uintptr_t)send->data, output = (uintptr_t)receive->data;
    return !bounds_meet((Bounds){input, input + send->total}, (Bounds){output, output + receive->total});
}

static bool read_op(Plan *plan, const Method *method, PyObject *op) {
    const Side *send = &plan->send, *receive = &plan->receive;
    PyObject *row = row_of(method->ops, op);
    int type = type_of(send->dtype);
    if (!row || type < 0) return false;
    if (receive->dtype && (receive->bytes != send->bytes || receive->dtype->type_num != send->dtype->type_num)) return false;
    if (receive->datatype && send->datatype && receive->datatype != send->datatype) return false;
    plan->op = (Op)op_named(PyTuple_GET_ITEM(row, 2));
    plan->kernel = find_kernel((Type)type, plan->op);
    plan->heading.facts = mix_text(plan->heading.facts, PyTuple_GET_ITEM(row, 1));
    return plan->kernel && (type == TYPE_BOOL) == (plan->op == OP_ANY || plan->op == OP_ALL);
}

static uint64_t weight(int sender, int receiver) { return mix(mix(1, (uint64_t)sender), (uint64_t)receiver) | 1; }

static void weigh(Heading *heading, Side block, uint64_t weights) {
    if (!block.bytes) return;
    heading->sizes += weights * block.bytes;
    if (block.dtype->kind == 'V') heading->flags |= UNTYPED;
    else heading->patterns += (uint32_t)weights * (uint32_t)(block.dtype->kind << 8 | PyDataType_ELSIZE(block.dtype));
}

static bool sends_to(const Plan *plan, int rank) { return plan->send.dtype && (rank == plan->root || !(plan->pattern & TO_ROOT)); }

static bool receives_from(const Plan *plan, int rank) {
    return plan->receive.dtype && (rank == plan->root || !(plan->pattern & FROM_ROOT));
}

static void write_heading(Plan *plan) {
    int rank = plan->carrier->rank, size = plan->carrier->size;
    size_t limit = plan->carrier->enclosed_bytes;
    if (plan->pattern & REDUCES) {
        weigh(&plan->heading, plan->send, weight(rank, rank + 1 < size ? rank + 1 : 0) - weight(rank ? rank - 1 : size - 1, rank));
        limit = least(limit, FOLDED_BYTES);
    } else if (plan->pattern) {
        for (int other = 0; other < size; other++) {
            if (sends_to(plan, other)) weigh(&plan->heading, input_for(plan, other), weight(rank, other));
            if (receives_from(plan, other)) weigh(&plan->heading, output_for(plan, other), -weight(other, rank));
        }
    }
    /* A peer could not find its block among uneven ones. */
    if (plan->send.total > limit || plan->send.extents) plan->heading.flags |= NOT_ENCLOSED;
}

static bool make_plan(Plan *plan, const Method *method, const Fields *given) {
    if (plan->pattern & (FROM_ROOT | TO_ROOT)) {
        int overflow;
        long root = PyLong_CheckExact(given->root) ? PyLong_AsLongAndOverflow(given->root, &overflow) : -1;
        if (root < 0 || root >= plan->carrier->size) return false;
        plan->root = (int)root;
        plan->heading.facts = mix(plan->heading.facts, (uint64_t)root);
    }
    if (plan->pattern && !read_sides(plan, method, given)) return false;
    if ((plan->pattern & REDUCES) && !read_op(plan, method, given->op)) return false;
    write_heading(plan);
    return true;
}

/* The flags of all ranks, or -1 if the calls do not match. */
static long judge(const Note *notes, int size) {
    Heading total = *(const Heading *)notes->data;
    for (int rank = 1; rank < size; rank++) {
        const Heading *heading = (const Heading *)notes[rank].data;
        if (heading->facts != total.facts) return -1;
        total.sizes += heading->sizes, total.patterns += heading->patterns, total.flags |= heading->flags;
    }
    return total.sizes || (total.patterns && !(total.flags & UNTYPED)) ? -1 : (long)total.flags;
}

static void take_enclosed(const Plan *plan, const Note *notes) {
    int rank = plan->carrier->rank, size = plan->carrier->size, count = plan->pattern & SCANS ? rank + 1 : size;
    const char *sources[size];
    for (int source = 0; source < size; source++) sources[source] = notes[source].data + sizeof(Heading);
    if (plan->pattern & REDUCES) {
        size_t bytes = plan->receive.bytes;
        if (bytes && count > 1) plan->kernel(plan->receive.data, sources, count, bytes);
        else if (bytes) memcpy(plan->receive.data, sources[0], bytes);
        return;
    }
    for (int source = 0; source < size; source++) {
        Side output = output_for(plan, source);
        size_t offset = plan->pattern & SPLITS ? (size_t)rank * output.bytes : 0;
        bool is_there = source == rank && output.data == input_for(plan, rank).data;
        if (output.bytes && receives_from(plan, source) && !is_there) copy_bytes(output.data, sources[source] + offset, output.bytes);
    }
}

static int transfer(const Plan *plan) {
    Carrier *carrier = plan->carrier;
    const Side *send = &plan->send;
    int rank = carrier->rank, size = carrier->size;
    if (plan->pattern & REDUCES) {
        Part part = {send->data, plan->receive.data, 0, send->bytes, plan->kernel, (Type)type_of(send->dtype)};
        Stream stream = stream_of(&part, 1);
        if (plan->pattern & SCANS) return scan(carrier, 0, &stream, rank + 1);
        return carrier->transfers->reduce(carrier, 0, plan->op, &stream, true);
    }
    Part inputs[size], outputs[size];
    Stream sends[size], receives[size];
    for (int other = 0; other < size; other++) {
        Side input = input_for(plan, other), output = output_for(plan, other);
        inputs[other] = (Part){.input = input.data, .bytes = input.bytes};
        outputs[other] = (Part){.output = output.data, .bytes = output.bytes};
        sends[other] = stream_of(&inputs[other], sends_to(plan, other));
        receives[other] = stream_of(&outputs[other], receives_from(plan, other));
    }
    outputs[rank].input = inputs[rank].input;
    return carrier->transfers->move(carrier, sends, !(plan->pattern & (SPLITS | TO_ROOT)), receives);
}

/* Takes the call's number, and shares a heading with what it encloses. */
static int share_note(Carrier *carrier, PyObject *kind, PyObject *input, const void *heading, const char *data, size_t bytes, Note *notes) {
    Part parts[] = {{.input = heading, .bytes = sizeof(Heading)}, {.input = data, .bytes = bytes}};
    Stream stream = stream_of(parts, 2);
    uint64_t fingerprint = mix(mix(mix_text(carrier->sequence->salt, kind), 0), 0); /* as a `Call` without facts has */
    take_number(carrier->sequence, kind, Py_None, Py_None, input);
    return carrier->transfers->share(carrier, fingerprint, (Range){&stream, 0, sizeof(Heading) + bytes}, notes);
}

/* A list of each rank's note, without so many of its first bytes. */
static PyObject *listed(Carrier *carrier, const Note *notes, size_t skipped) {
    PyObject *list = PyList_New(carrier->size);
    for (int rank = 0; list && rank < carrier->size; rank++) {
        PyList_SET_ITEM(list, rank, PyBytes_FromStringAndSize(notes[rank].data + skipped, (Py_ssize_t)(notes[rank].bytes - skipped)));
        if (!PyList_GET_ITEM(list, rank)) Py_CLEAR(list);
    }
    drop_notes(carrier);
    return list;
}

/* Leaves the call to `finish(error or None, notes or None, input, rest, fields)`. */
static PyObject *hand_over(Courier *self, Carrier *carrier, const Note *notes, PyObject *input, PyObject *rest, PyObject *const *fields,
                           Py_ssize_t count) {
    PyObject *shared = PyErr_Occurred() ? NULL : listed(carrier, notes, 0), *error = take_error();
    PyObject *all[4 + sizeof(Fields) / sizeof(PyObject *)] = {error ? error : Py_None, shared ? shared : Py_None, input, rest};
    for (Py_ssize_t i = 0; i < count; i++) all[4 + i] = fields[i];
    PyObject *result = PyObject_Vectorcall(self->finish, all, (size_t)(4 + count), NULL);
    Py_XDECREF(shared);
    Py_XDECREF(error);
    return result;
}

static PyObject *carry_out(Courier *self, const Plan *plan, const Method *method, PyObject *const *fields) {
    Carrier *carrier = plan->carrier;
    Note notes[carrier->size];
    PyObject *input = plan->send.array ? plan->send.array : plan->receive.array ? plan->receive.array : Py_None;
    size_t enclosed = plan->heading.flags & NOT_ENCLOSED ? 0 : plan->send.total;
    long flags = share_note(carrier, method->kind, input, &plan->heading, plan->send.data, enclosed, notes) ? -1 : judge(notes, carrier->size);
    if (flags < 0 || (flags & ~(UNTYPED | NOT_ENCLOSED)) || ((flags & NOT_ENCLOSED) && plan->pattern && transfer(plan)))
        return hand_over(self, carrier, notes, input, method->rest, fields + 1, sizeof(Fields) / sizeof(PyObject *) - 1);
    if (!(flags & NOT_ENCLOSED)) take_enclosed(plan, notes);
    drop_notes(carrier);
    end_call(carrier->sequence);
    Py_RETURN_NONE;
}

static Carrier *open_carrier(const Courier *self) {
    Carrier *carrier = (Carrier *)self->carrier;
    return carrier && is_gate_open(carrier->sequence) ? (Carrier *)Py_NewRef(carrier) : NULL;
}

static PyObject *courier_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *keywords) {
    Courier *self = (Courier *)object;
    if (PyVectorcall_NARGS(flags) * sizeof(PyObject *) != sizeof(Fields) || keywords || !PyTuple_CheckExact(args[0]) ||
        PyTuple_GET_SIZE(args[0]) * sizeof(PyObject *) != sizeof(Method))
        return PyErr_Format(PyExc_TypeError, "a courier takes a method's record and every field");
    Method method;
    Fields given;
    memcpy(&method, &PyTuple_GET_ITEM(args[0], 0), sizeof method);
    memcpy(&given, args, sizeof given);
    Plan plan = {.carrier = open_carrier(self), .pattern = (Pattern)PyLong_AsLong(method.pattern), .root = -1, .heading.facts = self->issued};
    Extent room[plan.carrier ? 2 * plan.carrier->size : 1];
    plan.room = room;
    PyObject *result = plan.carrier && make_plan(&plan, &method, &given) ? carry_out(self, &plan, &method, args) : Py_NewRef(DECLINED);
    Py_XDECREF(plan.send.array);
    Py_XDECREF(plan.receive.array);
    Py_XDECREF(plan.carrier);
    return result;
}

static PyObject *courier_share(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Courier *self = (Courier *)object;
    if (count != 4 || !PyUnicode_Check(args[0]) || !PyBytes_Check(args[1]) || PyBytes_GET_SIZE(args[1]) != sizeof(Heading) || !PyBytes_Check(args[2]))
        return PyErr_Format(PyExc_TypeError, "share(kind, note, parcel, rest)");
    Carrier *carrier = open_carrier(self);
    if (!carrier) return Py_NewRef(DECLINED);
    Note notes[carrier->size];
    const char *heading = PyBytes_AS_STRING(args[1]), *parcel = PyBytes_AS_STRING(args[2]);
    PyObject *result = NULL;
    if (!share_note(carrier, args[0], Py_None, heading, parcel, (size_t)PyBytes_GET_SIZE(args[2]), notes) && !(judge(notes, carrier->size) & ~UNTYPED))
        result = listed(carrier, notes, sizeof(Heading));
    if (result) {
        end_call(carrier->sequence);
        Py_SETREF(result, PyList_AsTuple(result));
    } else {
        result = hand_over(self, carrier, notes, Py_None, args[3], NULL, 0);
    }
    Py_DECREF(carrier);
    return result;
}

static PyObject *courier_use(PyObject *self, PyObject *carrier) {
    if (carrier != Py_None && !PyObject_TypeCheck(carrier, &CarrierType)) return PyErr_Format(PyExc_TypeError, "%R is no carrier", carrier);
    Py_XSETREF(((Courier *)self)->carrier, carrier == Py_None ? NULL : Py_NewRef(carrier));
    Py_RETURN_NONE;
}

static PyObject *courier_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *finish;
    Courier *self = PyArg_ParseTuple(args, "O", &finish) ? (Courier *)type->tp_alloc(type, 0) : NULL;
    if (self) self->call = courier_call, self->finish = Py_NewRef(finish);
    return (PyObject *)self;
}

static int courier_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Courier *)self)->carrier);
    Py_VISIT(((Courier *)self)->finish);
    return 0;
}

static void courier_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Courier *)self)->carrier);
    Py_DECREF(((Courier *)self)->finish);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject CourierType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Courier",
    .tp_basicsize = sizeof(Courier),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = courier_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Courier, call),
    .tp_traverse = courier_traverse,
    .tp_dealloc = courier_dealloc,
    .tp_members = (PyMemberDef[]){{"issued", T_ULONGLONG, offsetof(Courier, issued), 0, NULL}, {0}},
    .tp_methods = (PyMethodDef[]){
        {"use", courier_use, METH_O, NULL},
        {"share", _PyCFunction_CAST(courier_share), METH_FASTCALL, NULL},
        {0},
    },
};
