#include "sequence.h"

#include <structmember.h>

bool are_plain_options(PyObject *name, PyObject *timeout) {
    int overflow;
    if (name != Py_None && !PyUnicode_CheckExact(name)) return false;
    if (PyFloat_CheckExact(timeout)) return PyFloat_AS_DOUBLE(timeout) > 0;
    return timeout == Py_None || (PyLong_CheckExact(timeout) && PyLong_AsLongAndOverflow(timeout, &overflow) > 0);
}

static void begin(Sequence *self, Entry *entry, PyObject *kind, PyObject *name, uint16_t turn, PyObject *input) {
    begin_entry(entry, COLLECTIVE, kind, name, self->number);
    entry->record.device = self->device;
    entry->record.ranks = (uint16_t)self->ranks;
    entry->record.turn = turn;
    describe_entry(entry, input);
    publish(entry);
}

static Entry *innermost(PyObject *object) {
    Sequence *self = (Sequence *)object;
    return self->inner.record.start && !self->inner.record.end ? &self->inner : &self->call;
}

void take_number(Sequence *self, PyObject *kind, PyObject *name, PyObject *timeout, PyObject *input) {
    self->number++;
    self->holder = PyThread_get_thread_ident();
    Py_SETREF(self->previous_kind, self->kind);
    Py_SETREF(self->previous_name, self->name);
    self->kind = Py_NewRef(kind);
    self->name = Py_NewRef(name);
    Py_SETREF(self->timeout, Py_NewRef(timeout));
    self->inner.record.turn = 0;
    begin(self, &self->call, kind, name, 0, input);
}

void end_call(Sequence *self) {
    end_entry(&self->inner);
    end_entry(&self->call);
    self->holder = 0;
}

static PyObject *sequence_begin_kernel(PyObject *self, PyObject *inputs) {
    ((Sequence *)self)->call.record.category = EXECUTED;
    describe_entry(&((Sequence *)self)->call, inputs);
    publish(&((Sequence *)self)->call);
    Py_RETURN_NONE;
}

static PyObject *sequence_begin_inner(PyObject *object, PyObject *args) {
    Sequence *self = (Sequence *)object;
    PyObject *kind, *name;
    if (!PyArg_ParseTuple(args, "OO", &kind, &name)) return NULL;
    begin(self, &self->inner, kind, name, self->inner.record.turn + 1, Py_None);
    Py_RETURN_NONE;
}

static PyObject *sequence_end_inner(PyObject *self, PyObject *unused) {
    end_entry(&((Sequence *)self)->inner);
    Py_RETURN_NONE;
}

static PyObject *sequence_arrive(PyObject *self, PyObject *value) {
    Entry *entry = innermost(self);
    if (!entry->record.arrival) {
        if (!entry->record.arrays) describe_entry(entry, value);
        arrive(entry);
        publish(entry);
    }
    Py_RETURN_NONE;
}

static PyObject *sequence_fail(PyObject *self, PyObject *unused) {
    innermost(self)->record.failed = true;
    Py_RETURN_NONE;
}

static PyObject *get_holder(PyObject *self, void *unused) {
    return PyLong_FromUnsignedLong(((Sequence *)self)->holder);
}

static int set_holder(PyObject *self, PyObject *value, void *unused) {
    if (!value || PyObject_Not(value) != 1) return PyErr_SetString(PyExc_ValueError, "a holder can only be cleared"), -1;
    end_call((Sequence *)self);
    return 0;
}

static PyObject *sequence_take(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "take(kind, name, timeout)");
    if (((Sequence *)self)->holder) Py_RETURN_FALSE;
    take_number((Sequence *)self, args[0], args[1], args[2], Py_None);
    Py_RETURN_TRUE;
}

static PyObject *sequence_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Sequence *self = (Sequence *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->kind = Py_NewRef(Py_None);
    self->name = Py_NewRef(Py_None);
    self->timeout = Py_NewRef(Py_None);
    self->previous_kind = Py_NewRef(Py_None);
    self->previous_name = Py_NewRef(Py_None);
    return (PyObject *)self;
}

static void sequence_dealloc(PyObject *object) {
    Sequence *self = (Sequence *)object;
    Py_DECREF(self->kind);
    Py_DECREF(self->name);
    Py_DECREF(self->timeout);
    Py_DECREF(self->previous_kind);
    Py_DECREF(self->previous_name);
    Py_TYPE(object)->tp_free(object);
}

#define FIELD(name, type, flags) {#name, type, offsetof(Sequence, name), flags, NULL}

PyTypeObject SequenceType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Sequence",
    .tp_basicsize = sizeof(Sequence),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = sequence_new,
    .tp_dealloc = sequence_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"take", _PyCFunction_CAST(sequence_take), METH_FASTCALL, NULL},
        {"begin_kernel", sequence_begin_kernel, METH_O, NULL},
        {"begin_inner", sequence_begin_inner, METH_VARARGS, NULL},
        {"end_inner", sequence_end_inner, METH_NOARGS, NULL},
        {"arrive", sequence_arrive, METH_O, NULL},
        {"fail", sequence_fail, METH_NOARGS, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"holder", get_holder, set_holder, NULL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        FIELD(number, T_ULONGLONG, 0),
        FIELD(salt, T_ULONGLONG, 0),
        FIELD(device, T_UINT, 0),
        FIELD(ranks, T_UINT, 0),
        FIELD(express_thread, T_ULONG, 0),
        FIELD(pairs_thread, T_ULONG, 0),
        {"turn", T_USHORT, offsetof(Sequence, inner.record.turn), READONLY, NULL},
        FIELD(kind, T_OBJECT, READONLY),
        FIELD(name, T_OBJECT, READONLY),
        FIELD(timeout, T_OBJECT, READONLY),
        FIELD(previous_kind, T_OBJECT, READONLY),
        FIELD(previous_name, T_OBJECT, READONLY),
        {0},
    },
};
