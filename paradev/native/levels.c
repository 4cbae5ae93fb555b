/* The Python type of the two levels. */
#include "levels.h"

/* Every rank gets all that is enclosed, whether it needs it or not. */
enum { ENCLOSED_BYTES_IN_ALL = 32 << 10, LEAST_ENCLOSED_BYTES = 1024 };

static int read_peer(PyObject *peer, void *place) {
    *(int *)place = NOBODY;
    return peer == Py_None || PyArg_Parse(peer, "i", place);
}

/* NULL with an exception. */
static int *read_numbers(PyObject *list) {
    int *numbers = PyMem_New(int, (size_t)PyList_GET_SIZE(list));
    if (!numbers) return PyErr_NoMemory(), NULL;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
        if (!PyArg_Parse(PyList_GET_ITEM(list, i), "i", &numbers[i])) return PyMem_Free(numbers), NULL;
    return numbers;
}

static bool read_arguments(Levels *self, PyObject *args) {
    static const Transfers transfers = {share_in_levels, reduce_in_levels, move_in_levels};
    PyObject *link, *segment, *peers, *ranks, *host_starts, *partners;
    if (!PyArg_ParseTuple(args, "O!OO!O!O!iiO&O&O!", &LinkType, &link, &segment, &PyList_Type, &peers, &PyList_Type, &ranks,
                          &PyList_Type, &host_starts, &self->seat, &self->lanes, read_peer, &self->stand_in, read_peer,
                          &self->stands_in_for, &PyList_Type, &partners))
        return false;
    self->host_count = (int)PyList_GET_SIZE(host_starts) - 1;
    self->partner_count = (int)PyList_GET_SIZE(partners);
    if ((segment != Py_None && !Py_IS_TYPE(segment, &SegmentType)) || self->host_count < 1 || self->partner_count > MOST_PARTNERS)
        return PyErr_SetString(PyExc_ValueError, "no levels can be made of these"), false;
    self->link = (Link *)Py_NewRef(link);
    self->segment = segment == Py_None ? NULL : (Segment *)Py_NewRef(segment);
    if (!(self->peers = read_numbers(peers)) || !(self->ranks = read_numbers(ranks)) ||
        !(self->host_starts = read_numbers(host_starts)))
        return false;
    for (int i = 0; i < self->partner_count; i++)
        if (!PyArg_Parse(PyList_GET_ITEM(partners, i), "(ip)", &self->partners[i].peer, &self->partners[i].is_first))
            return false;
    self->neighbour_count = self->host_starts[1];
    Carrier *carrier = &self->carrier;
    carrier->sequence = (Sequence *)Py_NewRef(self->link->sequence);
    carrier->transfers = &transfers;
    carrier->rank = self->ranks[self->seat];
    carrier->size = (int)PyList_GET_SIZE(peers);
    carrier->enclosed_bytes = most(ENCLOSED_BYTES_IN_ALL / (size_t)carrier->size, LEAST_ENCLOSED_BYTES);
    return true;
}

static PyObject *levels_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !read_arguments((Levels *)self, args)) Py_CLEAR(self);
    return self;
}

static int levels_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Levels *)self)->segment);
    Py_VISIT(((Levels *)self)->link);
    return 0;
}

static void levels_dealloc(PyObject *object) {
    Levels *self = (Levels *)object;
    PyObject_GC_UnTrack(object);
    PyMem_Free(self->peers);
    PyMem_Free(self->ranks);
    PyMem_Free(self->host_starts);
    PyMem_Free(self->scratch);
    Py_XDECREF(self->segment);
    Py_XDECREF(self->link);
    CarrierType.tp_dealloc(object);
}

PyTypeObject LevelsType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Levels",
    .tp_base = &CarrierType,
    .tp_basicsize = sizeof(Levels),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = levels_new,
    .tp_traverse = levels_traverse,
    .tp_dealloc = levels_dealloc,
};
