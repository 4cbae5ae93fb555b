/* The common all-reduce, from the user's arguments to the result with no Python between.
 *
 * Anything unusual is declined with NotImplemented before a sequence number is taken. Python then
 * handles it, and arrives at the same fingerprint and rounds, so ranks need not take the same way.
 */
#include "segment.h"

#include <numpy/arrayscalars.h>

typedef struct {
    PyObject *op, *name, *timeout;
    bool has_out;
    size_t count;
    PyObject **keys; /* NULL for a lone array */
    PyObject **inputs, **outputs;
    Part *parts;
} Call;

static bool is_deadline(PyObject *timeout) {
    if (PyFloat_CheckExact(timeout)) return PyFloat_AS_DOUBLE(timeout) > 0;
    int overflow;
    if (PyLong_CheckExact(timeout)) return PyLong_AsLongAndOverflow(timeout, &overflow) > 0;
    return timeout == Py_None;
}

bool may_express(const Sequence *sequence, PyObject *name, PyObject *timeout) {
    return !sequence->holder && sequence->express_thread == PyThread_get_thread_ident() &&
           (name == Py_None || PyUnicode_CheckExact(name)) && is_deadline(timeout);
}

/* Losses and metrics usually come as these. */
static bool is_float(PyObject *value) {
    return PyFloat_CheckExact(value) || Py_IS_TYPE(value, &PyDoubleArrType_Type) ||
           Py_IS_TYPE(value, &PyFloatArrType_Type);
}

/* A new reference to the value, as a 0-d array if it is a float. */
static PyObject *as_input(const Call *call, PyObject *value) {
    return !call->has_out && is_float(value) ? PyArray_FROM_O(value) : Py_NewRef(value);
}

/* A new reference to the output, as the kind of value that was given. */
static PyObject *as_result(PyObject *output, PyObject *given) {
    if (!is_float(given)) return Py_NewRef(output);
    void *data = PyArray_DATA((PyArrayObject *)output);
    return PyFloat_CheckExact(given) ? PyFloat_FromDouble(*(double *)data)
                                     : PyArray_ToScalar(data, (PyArrayObject *)output);
}

static bool can_hold(PyObject *output, PyArrayObject *input) {
    PyArrayObject *array = (PyArrayObject *)output;
    return PyArray_CheckExact(output) && PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY) &&
           PyArray_DESCR(array) == PyArray_DESCR(input) && PyArray_SAMESHAPE(array, input);
}

static PyObject *empty_like(PyArrayObject *array) {
    Py_INCREF(PyArray_DESCR(array));
    return PyArray_NewFromDescr(&PyArray_Type, PyArray_DESCR(array), PyArray_NDIM(array),
                                PyArray_DIMS(array), NULL, NULL, 0, NULL);
}

/* 1 when done, 0 to decline, -1 on failure. The caller owns whatever is in `outputs`. */
static int run(Carrier *self, Call *call) {
    static PyObject *kind;
    if (!kind && !(kind = PyUnicode_InternFromString("all_reduce"))) return -1;
    int op = op_named(call->op);
    Sequence *sequence = self->sequence;
    uint64_t hash = mix_text(mix_text(mix_text(sequence->salt, kind), call->name), call->op);
    for (size_t i = 0; i < call->count; i++) {
        PyArrayObject *input = (PyArrayObject *)call->inputs[i];
        Kernel *kernel = kernel_for(call->inputs[i], op);
        if (!kernel || (call->has_out && !can_hold(call->outputs[i], input))) return 0;
        if (!call->has_out && !(call->outputs[i] = empty_like(input))) return PyErr_Clear(), 0;
        call->parts[i] = (Part){PyArray_DATA(input), PyArray_DATA((PyArrayObject *)call->outputs[i]),
                                0, (size_t)PyArray_NBYTES(input), kernel, (Type)type_of(PyArray_DESCR(input))};
        hash = mix_array(mix_text(hash, call->keys ? call->keys[i] : Py_None), input);
    }
    if (call->has_out && outputs_overlap(call->parts, call->count)) return PyErr_Clear(), 0;
    /* Asked again, since an allocation may have let another thread run. */
    if (!may_express(sequence, call->name, call->timeout)) return 0;

    take_number(sequence, kind, call->name, call->timeout);
    describe_call(sequence, call->inputs, call->count);
    /* This is reduce_parts in segment.c, or reduce_in_levels in levels.c. */
    if (self->reduce(self, hash, (Op)op, call->parts, call->count)) return -1;
    end_call(sequence);
    return 1;
}

static PyObject *reduce_array(Carrier *self, Call call, PyObject *given, PyObject *out) {
    Part part;
    PyObject *input = as_input(&call, given), *output = call.has_out ? Py_NewRef(out) : NULL;
    call.count = 1, call.inputs = &input, call.outputs = &output, call.parts = &part;
    int done = input ? run(self, &call) : (PyErr_Clear(), 0);
    PyObject *result = done < 0 ? NULL : done ? as_result(output, given) : Py_NewRef(Py_NotImplemented);
    Py_XDECREF(input);
    Py_XDECREF(output);
    return result;
}

static PyObject *reduce_dict(Carrier *self, Call call, PyObject *dict, PyObject *out) {
    Py_ssize_t count = PyDict_GET_SIZE(dict);
    if (!count || (call.has_out && (!PyDict_CheckExact(out) || PyDict_GET_SIZE(out) != count)))
        Py_RETURN_NOTIMPLEMENTED;
    int done = 0;
    /* The copy keeps the user's order of keys, and becomes the result. */
    PyObject *result = PyDict_Copy(dict), *keys = result ? PyDict_Keys(result) : NULL;
    call.count = keys ? (size_t)PyList_GET_SIZE(keys) : 0;
    call.parts = PyMem_Calloc(call.count, sizeof(Part));
    call.inputs = PyMem_Calloc(call.count, sizeof(PyObject *));
    call.outputs = PyMem_Calloc(call.count, sizeof(PyObject *));
    if (!keys || !call.parts || !call.inputs || !call.outputs) goto finish;
    for (size_t i = 0; i < call.count; i++)
        if (!PyUnicode_CheckExact(PyList_GET_ITEM(keys, i))) goto finish;
    if (PyList_Sort(keys)) goto finish;
    call.keys = PySequence_Fast_ITEMS(keys);
    for (size_t i = 0; i < call.count; i++) {
        if (!(call.inputs[i] = as_input(&call, PyDict_GetItem(result, call.keys[i])))) goto finish;
        if (call.has_out && !(call.outputs[i] = Py_XNewRef(PyDict_GetItem(out, call.keys[i])))) goto finish;
    }
    done = run(self, &call);
    for (size_t i = 0; done > 0 && !call.has_out && i < call.count; i++) {
        PyObject *value = as_result(call.outputs[i], PyDict_GetItem(result, call.keys[i]));
        if (!value || PyDict_SetItem(result, call.keys[i], value)) done = -1;
        Py_XDECREF(value);
    }
finish:
    for (size_t i = 0; call.inputs && i < call.count; i++) Py_XDECREF(call.inputs[i]);
    for (size_t i = 0; call.outputs && i < call.count; i++) Py_XDECREF(call.outputs[i]);
    PyMem_Free(call.parts);
    PyMem_Free(call.inputs);
    PyMem_Free(call.outputs);
    Py_XDECREF(keys);
    if (done == 0) PyErr_Clear();
    PyObject *answer = done < 0 ? NULL : done == 0 ? Py_NotImplemented : call.has_out ? out : result;
    Py_XINCREF(answer);
    Py_XDECREF(result);
    return answer;
}

PyObject *express_all_reduce(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Carrier *self = (Carrier *)object;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "express_all_reduce(x, op, out, name, timeout)");
    Call call = {.op = args[1], .has_out = args[2] != Py_None, .name = args[3], .timeout = args[4]};
    if (!may_express(self->sequence, call.name, call.timeout) || op_named(call.op) < 0) Py_RETURN_NOTIMPLEMENTED;
    return (PyDict_CheckExact(args[0]) ? reduce_dict : reduce_array)(self, call, args[0], args[2]);
}
