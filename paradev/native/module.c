/* The module, and its functions that need no segment. */
#define OWNS_ARRAY_API
#include "dispatch.h"
#include "express.h"
#include "guard.h"
#include "levels.h"
#include "post.h"
#include "results.h"
#include "shield.h"
#include "sums.h"
#include "watchers.h"

PyObject *MismatchError, *DECLINED;
static PyObject *this_module;

PyObject *python_helper(PyObject **key, const char *name) {
    PyObject *helper = intern(key, name) ? PyDict_GetItem(PyModule_GetDict(this_module), *key) : NULL;
    return helper ? helper : Py_None;
}

static PyObject *fingerprint(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 1) return PyErr_Format(PyExc_TypeError, "fingerprint(salt, *facts)");
    uint64_t hash = PyLong_AsUnsignedLongLong(args[0]);
    if (PyErr_Occurred()) return NULL;
    for (Py_ssize_t i = 1; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)args[i];
        if (PyArray_Check(args[i]))
            hash = mix_shape(hash, type_of(PyArray_DESCR(array)), PyArray_NDIM(array), PyArray_DIMS(array));
        else if (PyLong_Check(args[i]))
            hash = mix(hash, PyLong_AsUnsignedLongLongMask(args[i]));
        else if (args[i] == Py_None || PyUnicode_Check(args[i]))
            hash = mix_text(hash, args[i]);
        else
            return PyErr_Format(PyExc_TypeError, "cannot fingerprint %R", args[i]);
    }
    return PyLong_FromUnsignedLongLong(hash);
}

static PyObject *has_kernel(PyObject *module, PyObject *args) {
    PyArray_Descr *dtype;
    PyObject *name;
    if (!PyArg_ParseTuple(args, "O!U", &PyArrayDescr_Type, &dtype, &name)) return NULL;
    int type = type_of(dtype), op = op_named(name);
    return PyBool_FromLong(type >= 0 && op >= 0 && find_kernel((Type)type, (Op)op));
}

static PyObject *overlap(PyObject *module, PyObject *args) {
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &inputs, &PyList_Type, &outputs)) return NULL;
    Py_ssize_t input_count = PyList_GET_SIZE(inputs), count = input_count + PyList_GET_SIZE(outputs);
    Part *parts = PyMem_New(Part, (size_t)count);
    if (!parts) return PyErr_NoMemory();
    int answer = 0;
    for (Py_ssize_t i = 0; i < count && !answer; i++)
        answer = i < input_count ? describe_part(&parts[i], PyList_GET_ITEM(inputs, i), Py_None)
                                 : describe_part(&parts[i], Py_None, PyList_GET_ITEM(outputs, i - input_count));
    if (!answer) answer = outputs_overlap(parts, (size_t)count, false);
    PyMem_Free(parts);
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "paradev.native._native",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"fingerprint", _PyCFunction_CAST(fingerprint), METH_FASTCALL, NULL},
        {"has_kernel", has_kernel, METH_VARARGS, NULL},
        {"overlap", overlap, METH_VARARGS, NULL},
        {0},
    },
};

PyMODINIT_FUNC PyInit__native(void) {
    import_array();
    MismatchError = PyErr_NewException("paradev.native._native.MismatchError", NULL, NULL);
    DECLINED = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    PyObject *module = MismatchError && DECLINED ? PyModule_Create(&definition) : NULL;
    PyTypeObject *types[] = {&SequenceType, &CarrierType, &SegmentType, &WireType, &LinkType, &LevelsType, &EnvelopesType,
                             &ExpressType, &ExpressMethodType, &LineType, &TicketType, &PostType, &ShieldType, &LockType,
                             &DispatchType, &CourierType};
    int (*parts[])(PyObject *) = {add_guard, add_dispatch, add_recorder, add_results, add_sums, add_watchers};
    int failed = !module || PyModule_AddObjectRef(module, "MismatchError", MismatchError) ||
                 PyModule_AddObjectRef(module, "DECLINED", DECLINED) || PyModule_AddIntConstant(module, "REGION_BYTES", sizeof(Region));
    for (size_t i = 0; !failed && i < Py_ARRAY_LENGTH(types); i++) failed = PyModule_AddType(module, types[i]);
    for (size_t i = 0; !failed && i < Py_ARRAY_LENGTH(parts); i++) failed = parts[i](module);
    if (failed) Py_CLEAR(module);
    this_module = Py_XNewRef(module);
    return module;
}
