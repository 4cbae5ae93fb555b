/* The Python type around levels.c, and its calls back into the link. */
#include "levels.h"

static PyObject *begin_name, *expect_name, *send_name, *finish_name, *blank_name, *receive_name;

/* Calls a method of the link with up to two numbers. */
static PyObject *call_link(Reducer *self, PyObject *method, size_t count, uint64_t first, uint64_t second) {
    PyObject *args[] = {self->link, PyLong_FromUnsignedLongLong(first), PyLong_FromUnsignedLongLong(second)};
    PyObject *result = args[1] && args[2] ? PyObject_VectorcallMethod(method, args, 1 + count, NULL) : NULL;
    Py_XDECREF(args[1]);
    Py_XDECREF(args[2]);
    return result;
}

static int status_of(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static char *payload_of(PyObject *frame) {
    char *payload = frame ? (char *)PyMemoryView_GET_BUFFER(frame)->buf + FRAME_HEADER_BYTES : NULL;
    Py_XDECREF(frame);
    return payload;
}

int link_begin(Reducer *self, uint64_t fingerprint) {
    return status_of(call_link(self, begin_name, 1, fingerprint, 0));
}

int link_expect(Reducer *self, int peer, size_t frames) {
    return status_of(call_link(self, expect_name, 2, (uint64_t)peer, frames));
}

int link_send(Reducer *self, int peer, size_t bytes) {
    return status_of(call_link(self, send_name, 2, (uint64_t)peer, bytes));
}

int link_finish(Reducer *self) { return status_of(call_link(self, finish_name, 0, 0, 0)); }

char *link_blank(Reducer *self) { return payload_of(PyObject_GetAttr(self->link, blank_name)); }

const char *link_receive(Reducer *self, int peer) {
    return payload_of(call_link(self, receive_name, 1, (uint64_t)peer, 0));
}

/* The channel's `share` and `move` are written in Python. */
static int share_in_levels(Carrier *carrier, uint64_t fingerprint, Range own, Note *notes) {
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)length_of(own));
    if (data) copy_inputs(own, PyBytes_AS_STRING(data));
    PyObject *shared = PyObject_CallMethod(((Reducer *)carrier)->channel, "share", "KN", fingerprint, data);
    if (!shared) return -1;
    size_t total = 0;
    for (int rank = 0; rank < carrier->size; rank++) total += (size_t)PyBytes_GET_SIZE(PyList_GET_ITEM(shared, rank)) + 8;
    char *to = room_for_notes(carrier, total);
    for (int rank = 0; to && rank < carrier->size; rank++) {
        size_t bytes = (size_t)PyBytes_GET_SIZE(PyList_GET_ITEM(shared, rank));
        notes[rank] = (Note){memcpy(to, PyBytes_AS_STRING(PyList_GET_ITEM(shared, rank)), bytes), bytes};
        to += (bytes + 7) / 8 * 8;
    }
    Py_DECREF(shared);
    return to ? 0 : -1;
}

static PyObject *as_arrays(const Stream *streams, int count, bool are_outputs) {
    PyObject *lists = PyList_New(count);
    for (int i = 0; i < count; i++) {
        PyList_SET_ITEM(lists, i, PyList_New((Py_ssize_t)streams[i].count));
        for (size_t j = 0; j < streams[i].count; j++) {
            const Part *part = &streams[i].parts[j];
            npy_intp bytes = (npy_intp)part->bytes;
            void *data = are_outputs ? part->output : (void *)part->input;
            PyList_SET_ITEM(PyList_GET_ITEM(lists, i), (Py_ssize_t)j, PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, data));
        }
    }
    return lists;
}

static int move_in_levels(Carrier *carrier, const Stream *sends, bool is_common, const Stream *receives) {
    return status_of(PyObject_CallMethod(((Reducer *)carrier)->channel, "move", "NN", as_arrays(sends, is_common ? 1 : carrier->size, false),
                                         as_arrays(receives, carrier->size, true)));
}

static int read_peer(PyObject *peer, void *place) {
    *(int *)place = NOBODY;
    return peer == Py_None || PyArg_Parse(peer, "i", place);
}

static bool read_arguments(Reducer *self, PyObject *args) {
    static const Transfers transfers = {share_in_levels, reduce_in_levels, move_in_levels};
    PyObject *sequence, *segment, *link, *channel, *neighbours, *partners;
    if (!PyArg_ParseTuple(args, "O!OOOiiO!iiO&O&O!", &SequenceType, &sequence, &segment, &link, &channel,
                          &self->carrier.rank, &self->carrier.size,
                          &PyList_Type, &neighbours, &self->seat, &self->lanes, read_peer, &self->stand_in,
                          read_peer, &self->stands_in_for, &PyList_Type, &partners))
        return false;
    self->neighbour_count = (int)PyList_GET_SIZE(neighbours);
    self->partner_count = (int)PyList_GET_SIZE(partners);
    if ((segment != Py_None && !Py_IS_TYPE(segment, &SegmentType)) || self->partner_count > MOST_PARTNERS)
        return PyErr_SetString(PyExc_ValueError, "no reducer can be made of these"), false;
    self->carrier.sequence = (Sequence *)Py_NewRef(sequence);
    self->carrier.transfers = &transfers;
    self->carrier.enclosed_bytes = 1024;
    self->channel = Py_NewRef(channel);
    self->segment = segment == Py_None ? NULL : (Segment *)Py_NewRef(segment);
    self->link = Py_NewRef(link);
    if (!(self->neighbours = PyMem_New(int, (size_t)self->neighbour_count))) return PyErr_NoMemory(), false;
    for (int i = 0; i < self->neighbour_count; i++)
        if (!read_peer(PyList_GET_ITEM(neighbours, i), &self->neighbours[i])) return false;
    for (int i = 0; i < self->partner_count; i++)
        if (!PyArg_Parse(PyList_GET_ITEM(partners, i), "(ip)", &self->partners[i].peer, &self->partners[i].is_first))
            return false;
    PyObject *payload_bytes = PyObject_GetAttrString(link, "payload_bytes");
    if (payload_bytes) self->payload_bytes = PyLong_AsSize_t(payload_bytes);
    Py_XDECREF(payload_bytes);
    return !PyErr_Occurred();
}

static PyObject *reducer_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    if (!intern(&begin_name, "begin") || !intern(&expect_name, "expect") || !intern(&send_name, "send") ||
        !intern(&finish_name, "finish") || !intern(&blank_name, "blank") || !intern(&receive_name, "receive"))
        return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !read_arguments((Reducer *)self, args)) Py_CLEAR(self);
    return self;
}

static int reducer_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Reducer *)self)->segment);
    Py_VISIT(((Reducer *)self)->link);
    Py_VISIT(((Reducer *)self)->channel);
    return 0;
}

static void reducer_dealloc(PyObject *object) {
    Reducer *self = (Reducer *)object;
    PyObject_GC_UnTrack(object);
    PyMem_Free(self->neighbours);
    PyMem_Free(self->scratch);
    Py_XDECREF(self->channel);
    Py_XDECREF(self->segment);
    Py_XDECREF(self->link);
    CarrierType.tp_dealloc(object);
}

static PyTypeObject ReducerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Reducer",
    .tp_base = &CarrierType,
    .tp_basicsize = sizeof(Reducer),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = reducer_new,
    .tp_traverse = reducer_traverse,
    .tp_dealloc = reducer_dealloc,
};

int add_levels(PyObject *module) {
    return PyModule_AddType(module, &ReducerType) || PyModule_AddIntMacro(module, FRAME_HEADER_BYTES) ? -1 : 0;
}
