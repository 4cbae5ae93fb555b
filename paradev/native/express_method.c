/* A method that tries a native call before its own body, with no Python frame on the way there.
 *
 * It puts the arguments in a fixed order, and passes them to the callable that an attribute of the
 * instance holds. If that is None or gives DECLINED, the function runs as written. To all who
 * look at it, such as `inspect` and `help`, it is that function.
 */
#include "express.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *function, *attribute;
    PyObject *defaults;   /* a tuple with each field's value if it is not given, or else Ellipsis */
    PyObject *keywords;   /* a tuple with each field's name, or None if the function lacks it */
    PyObject *positional; /* bytes, with the field of each argument that may come by position */
} ExpressMethod;

/* False for a call that Python is to judge. */
static bool arrange(const ExpressMethod *self, PyObject *const *args, Py_ssize_t count, PyObject *names, PyObject **fields) {
    Py_ssize_t field_count = PyTuple_GET_SIZE(self->defaults);
    if (count > PyBytes_GET_SIZE(self->positional)) return false;
    for (Py_ssize_t field = 0; field < field_count; field++) fields[field] = NULL;
    for (Py_ssize_t i = 0; i < count; i++) fields[(uint8_t)PyBytes_AS_STRING(self->positional)[i]] = args[i];
    for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); i++) {
        Py_ssize_t field = 0;
        while (field < field_count && PyTuple_GET_ITEM(self->keywords, field) != PyTuple_GET_ITEM(names, i)) field++;
        if (field == field_count || fields[field]) return false;
        fields[field] = args[count + i];
    }
    for (Py_ssize_t field = 0; field < field_count; field++)
        if (!fields[field] && (fields[field] = PyTuple_GET_ITEM(self->defaults, field)) == Py_Ellipsis) return false;
    return true;
}

static PyObject *method_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *names) {
    ExpressMethod *self = (ExpressMethod *)object;
    Py_ssize_t count = PyVectorcall_NARGS(flags), field_count = PyTuple_GET_SIZE(self->defaults);
    PyObject *fields[field_count];
    if (count && arrange(self, args + 1, count - 1, names, fields)) {
        PyObject *target = PyObject_GetAttr(args[0], self->attribute);
        if (!target) return NULL;
        PyObject *result = target == Py_None ? Py_NewRef(DECLINED) : PyObject_Vectorcall(target, fields, (size_t)field_count, NULL);
        Py_DECREF(target);
        if (result != DECLINED) return result;
        Py_DECREF(result);
    }
    return PyObject_Vectorcall(self->function, args, flags, names);
}

static PyObject *method_get(PyObject *self, PyObject *instance, PyObject *type) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *method_getattr(PyObject *self, PyObject *name) {
    PyObject *function = ((ExpressMethod *)self)->function;
    if (!PyUnicode_CompareWithASCIIString(name, "__wrapped__")) return Py_NewRef(function);
    bool is_own = !PyUnicode_CompareWithASCIIString(name, "__get__") || !PyUnicode_CompareWithASCIIString(name, "__call__") ||
                  !PyUnicode_CompareWithASCIIString(name, "__reduce_ex__");
    return is_own ? PyObject_GenericGetAttr(self, name) : PyObject_GetAttr(function, name);
}

/* It is pickled by name, as a function is. */
static PyObject *method_reduce(PyObject *self, PyObject *protocol) { return PyObject_GetAttrString(self, "__qualname__"); }

static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *function, *attribute, *defaults, *keywords, *positional;
    if (!PyArg_ParseTuple(args, "OUO!O!S", &function, &attribute, &PyTuple_Type, &defaults, &PyTuple_Type, &keywords, &positional))
        return NULL;
    bool fits = PyTuple_GET_SIZE(defaults) && PyTuple_GET_SIZE(defaults) == PyTuple_GET_SIZE(keywords);
    for (Py_ssize_t i = 0; i < PyBytes_GET_SIZE(positional); i++)
        fits &= (uint8_t)PyBytes_AS_STRING(positional)[i] < PyTuple_GET_SIZE(defaults);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the fields do not fit together");
    ExpressMethod *self = (ExpressMethod *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->call = method_call;
    self->function = Py_NewRef(function);
    self->attribute = Py_NewRef(attribute);
    self->defaults = Py_NewRef(defaults);
    self->keywords = Py_NewRef(keywords);
    self->positional = Py_NewRef(positional);
    return (PyObject *)self;
}

static int method_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((ExpressMethod *)self)->function);
    return 0;
}

static void method_dealloc(PyObject *object) {
    ExpressMethod *self = (ExpressMethod *)object;
    PyObject_GC_UnTrack(object);
    Py_DECREF(self->function);
    Py_DECREF(self->attribute);
    Py_DECREF(self->defaults);
    Py_DECREF(self->keywords);
    Py_DECREF(self->positional);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject ExpressMethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.ExpressMethod",
    .tp_basicsize = sizeof(ExpressMethod),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = method_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(ExpressMethod, call),
    .tp_descr_get = method_get,
    .tp_getattro = method_getattr,
    .tp_traverse = method_traverse,
    .tp_dealloc = method_dealloc,
    .tp_methods = (PyMethodDef[]){{"__reduce_ex__", method_reduce, METH_O, NULL}, {0}},
};
