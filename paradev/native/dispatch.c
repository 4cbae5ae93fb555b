/* A method of mpi4py's communicators that goes to the guard if the communicator is guarded.
 *
 * To all who look at it, such as `inspect` and `help`, it is the method that it stands in for.
 */
#include "dispatch.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *raw, *function;
    PyObject *guarded;    /* a dict by handle */
    PyTypeObject *marker; /* only its instances are looked up there */
    int has_narrow_handles;
} Dispatch;

/* Borrowed. NULL if the communicator is not guarded, or with an exception. */
static PyObject *find_guarded(const Dispatch *self, PyObject *comm) {
    if (!PyObject_TypeCheck(comm, self->marker)) return NULL;
    PyObject *handle = PyLong_FromSize_t(handle_of(comm, self->has_narrow_handles));
    PyObject *found = handle ? PyDict_GetItemWithError(self->guarded, handle) : NULL;
    Py_XDECREF(handle);
    return found;
}

static PyObject *dispatch_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names) {
    enum { MOST_ARGUMENTS = 16 }; /* No method takes more, as mpi4py then says. */
    Dispatch *self = (Dispatch *)object;
    size_t count = (size_t)PyVectorcall_NARGS(flags), total = count + (size_t)(names ? PyTuple_GET_SIZE(names) : 0);
    PyObject *guarded = count && total <= MOST_ARGUMENTS ? find_guarded(self, args[0]) : NULL;
    if (!guarded) return PyErr_Occurred() ? NULL : PyObject_Vectorcall(self->raw, args, flags, names);
    PyObject *all[1 + MOST_ARGUMENTS];
    all[0] = Py_NewRef(guarded);
    for (size_t i = 0; i < total; i++) all[1 + i] = args[i];
    PyObject *result = PyObject_Vectorcall(self->function, all, 1 + count, names);
    Py_DECREF(guarded);
    return result;
}

static PyObject *dispatch_get(PyObject *self, PyObject *instance, PyObject *type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *dispatch_getattr(PyObject *self, PyObject *name) {
    PyObject *raw = ((Dispatch *)self)->raw;
    if (!PyUnicode_CompareWithASCIIString(name, "__wrapped__")) return Py_NewRef(raw);
    bool is_own = !PyUnicode_CompareWithASCIIString(name, "__get__") || !PyUnicode_CompareWithASCIIString(name, "__call__");
    return is_own ? PyObject_GenericGetAttr(self, name) : PyObject_GetAttr(raw, name);
}

static PyObject *dispatch_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *raw, *function, *guarded, *marker;
    int has_narrow_handles;
    if (!PyArg_ParseTuple(args, "OOO!O!p", &raw, &function, &PyDict_Type, &guarded, &PyType_Type, &marker, &has_narrow_handles))
        return NULL;
    Dispatch *self = (Dispatch *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = dispatch_call;
    self->raw = Py_NewRef(raw);
    self->function = Py_NewRef(function);
    self->guarded = Py_NewRef(guarded);
    self->marker = (PyTypeObject *)Py_NewRef(marker);
    self->has_narrow_handles = has_narrow_handles;
    return (PyObject *)self;
}

static void dispatch_dealloc(PyObject *object) {
    Dispatch *self = (Dispatch *)object;
    Py_DECREF(self->raw);
    Py_DECREF(self->function);
    Py_DECREF(self->guarded);
    Py_DECREF(self->marker);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject DispatchType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Dispatch",
    .tp_basicsize = sizeof(Dispatch),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = dispatch_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Dispatch, call),
    .tp_descr_get = dispatch_get,
    .tp_getattro = dispatch_getattr,
    .tp_dealloc = dispatch_dealloc,
};

/* The callbacks of an attribute whose value is a number. Those of mpi4py would ask for the topology,
 * for which MPICH walks the very list of attributes that it is freeing. */
static int copy_nothing(void *comm, int keyval, void *state, void *value, void *copy, int *is_copied) { return *is_copied = 0; }

static int tell_of_end(void *comm, int keyval, void *value, void *callback) {
    if (!Py_IsInitialized()) return 0;
    PyGILState_STATE lock = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(callback, "K", (unsigned long long)(uintptr_t)value);
    if (!result) PyErr_WriteUnraisable(NULL);
    Py_XDECREF(result);
    PyGILState_Release(lock);
    return 0;
}

static PyObject *make_keyval(PyObject *module, PyObject *args) {
    int (*create)(void *, void *, int *, void *), keyval;
    PyObject *callback;
    if (!PyArg_ParseTuple(args, "kO", &create, &callback)) return NULL;
    if (create(copy_nothing, tell_of_end, &keyval, Py_NewRef(callback)))
        return PyErr_Format(PyExc_RuntimeError, "MPI has no more keys for attributes");
    return PyLong_FromLong(keyval);
}

int add_dispatch(PyObject *module) {
    static PyMethodDef functions[] = {{"make_keyval", make_keyval, METH_VARARGS, NULL}, {0}};
    return PyModule_AddFunctions(module, functions);
}
