#include "sums.h"

enum {
    BLOCK_BYTES = 8 << 10, /* a block's carry stays in the first-level cache */
    UNLOCKING_BYTES = 64 << 10,
    MOST_LEVELS = 64,
};

static bool is_plain_leaf(PyObject *value) {
    return PyArray_CheckExact(value) || PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyArray_IsScalar(value, Number);
}

/* This and the next give 1 if the value fits, 0 if it does not, and -1 with an exception. */
static int take_leaf(PyObject *terms, PyObject *models, Py_ssize_t index, PyObject *value) {
    if (index < 0 || index >= PyList_GET_SIZE(terms) || !is_plain_leaf(value)) return PyErr_Occurred() ? -1 : 0;
    PyArrayObject *model = (PyArrayObject *)PyList_GET_ITEM(models, index);
    PyArrayObject *term = (PyArrayObject *)(PyArray_CheckExact(value) ? Py_NewRef(value) : PyArray_FROM_O(value));
    if (!term) return -1;
    PyList_SetItem(terms, index, (PyObject *)term);
    return PyArray_SAMESHAPE(term, model) && PyArray_EquivArrTypes(term, model);
}

static int take_leaves(PyObject *terms, PyObject *models, PyObject *places, PyObject *value) {
    if (PyLong_CheckExact(places)) return take_leaf(terms, models, PyLong_AsSsize_t(places), value);
    if (Py_TYPE(places) != Py_TYPE(value)) return 0;
    int fits = 1;
    if (PyDict_Check(places)) {
        if (PyDict_GET_SIZE(places) != PyDict_GET_SIZE(value)) return 0;
        PyObject *key, *place;
        for (Py_ssize_t at = 0; fits > 0 && PyDict_Next(places, &at, &key, &place);) {
            PyObject *item = Py_XNewRef(PyDict_GetItemWithError(value, key));
            fits = item ? take_leaves(terms, models, place, item) : PyErr_Occurred() ? -1 : 0;
            Py_XDECREF(item);
        }
        return fits;
    }
    if (!PyList_Check(places) && !PyTuple_Check(places)) return places == Py_None;
    for (Py_ssize_t at = 0; fits > 0 && at < Py_SIZE(places) && Py_SIZE(places) == Py_SIZE(value); at++) {
        PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, at));
        fits = take_leaves(terms, models, PySequence_Fast_GET_ITEM(places, at), item);
        Py_DECREF(item);
    }
    return fits > 0 ? Py_SIZE(places) == Py_SIZE(value) : fits;
}

static bool is_list_of_arrays(PyObject *list, Py_ssize_t count) {
    bool is_such = PyList_Check(list) && PyList_GET_SIZE(list) == count;
    for (Py_ssize_t i = 0; is_such && i < count; i++) is_such = PyArray_CheckExact(PyList_GET_ITEM(list, i));
    return is_such;
}

static PyObject *terms_like(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyList_Check(args[2]) || !is_list_of_arrays(args[2], PyList_GET_SIZE(args[2])))
        return PyErr_Format(PyExc_TypeError, "terms_like(value, places, models)");
    Py_ssize_t length = PyList_GET_SIZE(args[2]);
    PyObject *terms = PyList_New(length);
    int fits = terms ? take_leaves(terms, args[2], args[1], args[0]) : -1;
    for (Py_ssize_t i = 0; fits > 0 && i < length; i++) fits = PyList_GET_ITEM(terms, i) != NULL;
    if (fits > 0) return terms;
    Py_XDECREF(terms);
    return fits ? NULL : Py_NewRef(Py_None);
}

/* Counts the subtrees from `first` on with which the shards from `start` to `stop` make a larger. */
static int count_carries(Py_ssize_t first, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t count) {
    int carries = 0;
    for (; start > first; carries++) {
        Py_ssize_t width = start & -start;
        if (start - width < first || (stop - start < width && stop < count)) break;
        start -= width;
    }
    return carries;
}

/* Adds each of the arrays to the one before it, from the last on. Only the first gets its sum. */
static int carry(PyObject *const *arrays, int last) {
    PyArrayObject *total = (PyArrayObject *)arrays[0], *term = (PyArrayObject *)arrays[last];
    Kernel *add = kernel_for(arrays[last], OP_SUM);
    size_t bytes = (size_t)PyArray_NBYTES(total);
    for (int at = 0; at < last; at++) {
        PyArrayObject *sum = (PyArrayObject *)arrays[at];
        if (!PyArray_ISCARRAY(sum) || !PyArray_SAMESHAPE(sum, term) || !PyArray_EquivArrTypes(sum, term)) add = NULL;
    }
    if (!add) {
        for (int at = last; at--;) {
            PyObject *sum = PyNumber_InPlaceAdd(arrays[at], arrays[at + 1]);
            if (!sum) return -1;
            Py_DECREF(sum);
        }
        return 0;
    }
    PyThreadState *state = bytes < UNLOCKING_BYTES ? NULL : PyEval_SaveThread();
    _Alignas(64) char carried[BLOCK_BYTES];
    for (size_t start = 0; start < bytes; start += BLOCK_BYTES) {
        const char *right = PyArray_BYTES(term) + start;
        for (int at = last; at--; right = carried) {
            char *left = PyArray_BYTES((PyArrayObject *)arrays[at]) + start;
            add(at ? carried : left, (const char *[]){left, right}, 2, Py_MIN(bytes - start, (size_t)BLOCK_BYTES));
        }
    }
    if (state) PyEval_RestoreThread(state);
    return 0;
}

/* Terms that become running sums must be ours. The function that made them may reuse its buffers. */
static int take_over(PyObject *terms) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(terms); i++) {
        PyArrayObject *term = (PyArrayObject *)PyList_GET_ITEM(terms, i);
        if (Py_REFCNT(term) == 1 && PyArray_CHKFLAGS(term, NPY_ARRAY_CARRAY | NPY_ARRAY_OWNDATA)) continue;
        PyObject *copy = PyArray_NewCopy(term, NPY_CORDER);
        if (!copy) return -1;
        PyList_SetItem(terms, i, copy);
    }
    return 0;
}

static PyObject *push_terms(PyObject *module, PyObject *args) {
    PyObject *stack, *terms, *arrays[MOST_LEVELS];
    Py_ssize_t first, start, stop, count;
    int are_ours;
    if (!PyArg_ParseTuple(args, "O!O!pnnnn", &PyList_Type, &stack, &PyList_Type, &terms, &are_ours, &first, &start, &stop, &count))
        return NULL;
    int carries = count_carries(first, start, stop, count);
    Py_ssize_t length = PyList_GET_SIZE(terms), base = PyList_GET_SIZE(stack) - carries;
    bool fits = base >= 0 && is_list_of_arrays(terms, length);
    for (int at = 0; fits && at < carries; at++) fits = is_list_of_arrays(PyList_GET_ITEM(stack, base + at), length);
    if (!fits) return PyErr_Format(PyExc_ValueError, "the terms do not follow the sums on the stack");
    if (!carries) return (!are_ours && take_over(terms)) || PyList_Append(stack, terms) ? NULL : Py_NewRef(Py_None);
    for (Py_ssize_t i = 0; i < length; i++) {
        for (int at = 0; at < carries; at++) arrays[at] = PyList_GET_ITEM(PyList_GET_ITEM(stack, base + at), i);
        arrays[carries] = PyList_GET_ITEM(terms, i);
        if (carry(arrays, carries)) return NULL;
    }
    return PyList_SetSlice(stack, base + 1, base + carries, NULL) ? NULL : Py_NewRef(Py_None);
}

int add_sums(PyObject *module) {
    static PyMethodDef functions[] = {
        {"terms_like", _PyCFunction_CAST(terms_like), METH_FASTCALL, NULL},
        {"push_terms", push_terms, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
