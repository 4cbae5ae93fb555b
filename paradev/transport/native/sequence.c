/* A device's place in its series of calls, where native code and Python can both advance it. */
#include "segment.h"

#include <structmember.h>

void take_number(Sequence *self, PyObject *kind, PyObject *name, PyObject *timeout) {
    self->number++;
    self->holder = PyThread_get_thread_ident();
    Py_SETREF(self->previous_kind, self->kind);
    Py_SETREF(self->previous_name, self->name);
    self->kind = Py_NewRef(kind);
    self->name = Py_NewRef(name);
    Py_SETREF(self->timeout, Py_NewRef(timeout));
}

static PyObject *sequence_take(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "take(kind, name, timeout)");
    if (((Sequence *)self)->holder) Py_RETURN_FALSE;
    take_number((Sequence *)self, args[0], args[1], args[2]);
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
    .tp_name = "paradev.transport._native.Sequence",
    .tp_basicsize = sizeof(Sequence),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = sequence_new,
    .tp_dealloc = sequence_dealloc,
    .tp_methods = (PyMethodDef[]){{"take", _PyCFunction_CAST(sequence_take), METH_FASTCALL, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        FIELD(number, T_ULONGLONG, 0),
        FIELD(salt, T_ULONGLONG, 0),
        FIELD(holder, T_ULONG, 0),
        FIELD(express_thread, T_ULONG, 0),
        FIELD(kind, T_OBJECT, READONLY),
        FIELD(name, T_OBJECT, READONLY),
        FIELD(timeout, T_OBJECT, READONLY),
        FIELD(previous_kind, T_OBJECT, READONLY),
        FIELD(previous_name, T_OBJECT, READONLY),
        {0},
    },
};
