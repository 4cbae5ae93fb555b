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

static PyObject *reducer_reduce(PyObject *self, PyObject *args) {
    unsigned long long fingerprint;
    PyObject *name, *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "KUO!O!", &fingerprint, &name, &PyList_Type, &inputs, &PyList_Type, &outputs))
        return NULL;
    int op = op_named(name);
    if (op < 0) return PyErr_Format(PyExc_ValueError, "no kernel for %R", name);
    Stream *stream = read_streams(inputs, outputs, 1, op);
    if (!stream) return NULL;
    int failed = reduce_in_levels((Carrier *)self, fingerprint, (Op)op, stream->parts, stream->count);
    PyMem_Free(stream);
    return failed ? NULL : Py_NewRef(Py_None);
}

static int read_peer(PyObject *peer, void *place) {
    *(int *)place = NOBODY;
    return peer == Py_None || PyArg_Parse(peer, "i", place);
}

static bool read_arguments(Reducer *self, PyObject *args) {
    PyObject *sequence, *segment, *link, *neighbours, *partners;
    if (!PyArg_ParseTuple(args, "O!OOiO!iiO&O&O!", &SequenceType, &sequence, &segment, &link, &self->ranks,
                          &PyList_Type, &neighbours, &self->seat, &self->lanes, read_peer, &self->stand_in,
                          read_peer, &self->stands_in_for, &PyList_Type, &partners))
        return false;
    self->neighbour_count = (int)PyList_GET_SIZE(neighbours);
    self->partner_count = (int)PyList_GET_SIZE(partners);
    if ((segment != Py_None && !Py_IS_TYPE(segment, &SegmentType)) || self->partner_count > MOST_PARTNERS)
        return PyErr_SetString(PyExc_ValueError, "no reducer can be made of these"), false;
    self->carrier.sequence = (Sequence *)Py_NewRef(sequence);
    self->carrier.reduce = reduce_in_levels;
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

static bool intern(PyObject **name, const char *text) { return *name || (*name = PyUnicode_InternFromString(text)); }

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
    return 0;
}

static void reducer_dealloc(PyObject *object) {
    Reducer *self = (Reducer *)object;
    PyObject_GC_UnTrack(object);
    PyMem_Free(self->neighbours);
    PyMem_Free(self->scratch);
    Py_XDECREF(self->carrier.sequence);
    Py_XDECREF(self->segment);
    Py_XDECREF(self->link);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject ReducerType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Reducer",
    .tp_basicsize = sizeof(Reducer),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = reducer_new,
    .tp_traverse = reducer_traverse,
    .tp_dealloc = reducer_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"express_all_reduce", _PyCFunction_CAST(express_all_reduce), METH_FASTCALL, NULL},
        {"reduce", reducer_reduce, METH_VARARGS, NULL},
        {0},
    },
};
