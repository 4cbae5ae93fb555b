/* Compares a nest with its shadow, so that a step pays in full only for what it changed.
 *
 * A container's shadow is `(container, items, nested)`. `items` lists what it held, with a dict's
 * keys and values, or a record's names and attributes, in turn. `nested` maps the position of each
 * item that can change to that item's shadow, or to the item itself if it is no container. An item
 * that is still the same object and is not in `nested` needs no look. Python reports no writes to a
 * list, so the comparison of pointers is what remains linear.
 *
 * A long history of small dicts would cost several cache misses for each. So a large `nested` also
 * holds, under None, a stamp for each position, by which most can be passed over. */
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>
#include <stdbool.h>

enum { BLOCK = 256 };

/* Any other stamp is the version of a dict whose items cannot change. */
enum { UNKNOWN, FIXED };

typedef struct {
    PyObject *admit, *is_record, *attributes;
    PyTypeObject *handle;
    int records;
    int depth; /* the number of records that the scan is inside */
    PyObject *mutables, *arrivals;
} Scan;

/* One container on its way through a scan. */
typedef struct {
    PyObject *container, *items, *nested;
    PyObject *renewed; /* the positions whose old shadows are out of date, or NULL */
} Visit;

static int visit(Scan *scan, PyObject *shadow);

static bool is_container(PyObject *value) {
    return PyList_CheckExact(value) || PyDict_CheckExact(value) || PyODict_CheckExact(value) ||
           PyTuple_Check(value);
}

/* Whether `value` can never change, once the arrays that own their memory are read-only. */
static int freeze(Scan *scan, PyObject *value) {
    if (PyFloat_CheckExact(value) || PyLong_CheckExact(value) || PyUnicode_CheckExact(value) ||
        value == Py_None || PyBool_Check(value) || PyBytes_CheckExact(value) ||
        PyComplex_CheckExact(value))
        return 1;
    if (PyArray_CheckExact(value)) {
        PyArrayObject *array = (PyArrayObject *)value;
        if (PyArray_BASE(array) || PyDataType_REFCHK(PyArray_DESCR(array))) return 0;
        if (scan->admit != Py_None) PyArray_CLEARFLAGS(array, NPY_ARRAY_WRITEABLE);
        return PyList_Append(scan->arrivals, value) ? -1 : 1;
    }
    if (PyTuple_Check(value)) {
        if (!PyTuple_CheckExact(value) && !PyObject_HasAttrString(value, "_fields")) return 0;
        if (Py_EnterRecursiveCall(" in a State")) return -1;
        int answer = 1;
        for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value) && answer == 1; i++)
            answer = freeze(scan, PyTuple_GET_ITEM(value, i));
        Py_LeaveRecursiveCall();
        return answer;
    }
    if (PyObject_TypeCheck(value, scan->handle)) return PyList_Append(scan->arrivals, value) ? -1 : 1;
    return PyArray_IsScalar(value, Generic) && !PyArray_IsScalar(value, Void);
}

/* A container that takes the place of a like one, as after `log = log + [x]`, inherits its shadow. */
static PyObject *shadow_of(Scan *scan, PyObject *value, PyObject *old) {
    if (!is_container(value)) {
        PyObject *answer = PyObject_CallOneArg(scan->is_record, value);
        if (!answer) return NULL;
        bool is_record = answer == Py_True;
        Py_DECREF(answer);
        if (!is_record) return Py_NewRef(value);
    }
    if (old && PyTuple_CheckExact(old) && Py_IS_TYPE(PyTuple_GET_ITEM(old, 0), Py_TYPE(value)))
        return PyTuple_Pack(3, value, PyTuple_GET_ITEM(old, 1), PyTuple_GET_ITEM(old, 2));
    return Py_BuildValue("O[]{}", value);
}

/* A number that every write to a dict changes, in the versions of Python that keep one. */
static inline uint64_t version_of(PyObject *dict) {
#if PY_VERSION_HEX < 0x030C0000
    return ((PyDictObject *)dict)->ma_version_tag;
#else
    return UNKNOWN;
#endif
}

static void set_stamp(Visit *at, Py_ssize_t position, uint64_t stamp) {
    PyObject *stamps = PyDict_GetItem(at->nested, Py_None);
    if (stamps && position < PyByteArray_GET_SIZE(stamps) / (Py_ssize_t)sizeof stamp)
        ((uint64_t *)PyByteArray_AS_STRING(stamps))[position] = stamp;
}

/* Brings `nested` up to date for a new item, which is NULL if it cannot change. */
static int renew(Scan *scan, Visit *at, Py_ssize_t position, PyObject *item) {
    if (!item && !PyDict_GET_SIZE(at->nested)) return 0;
    PyObject *index = PyLong_FromSsize_t(position), *shadow = NULL;
    if (!index) return -1;
    PyObject *old = PyDict_GetItem(at->nested, index);
    int failed = item && (!(shadow = shadow_of(scan, item, old)) || visit(scan, shadow));
    if (!failed && (item || old)) {
        if (!at->renewed) at->renewed = PySet_New(NULL);
        failed = !at->renewed || PySet_Add(at->renewed, index);
        if (scan->records) set_stamp(at, position, UNKNOWN);
        if (!failed && scan->records)
            failed = item ? PyDict_SetItem(at->nested, index, shadow) : PyDict_DelItem(at->nested, index);
    }
    Py_XDECREF(shadow);
    Py_DECREF(index);
    return -failed;
}

static inline bool is_known(Visit *at, Py_ssize_t position, PyObject *item) {
    return position < PyList_GET_SIZE(at->items) && PyList_GET_ITEM(at->items, position) == item;
}

static int record(Scan *scan, Visit *at, Py_ssize_t position, PyObject *item) {
    if (!scan->records) return 0;
    if (position >= PyList_GET_SIZE(at->items)) return PyList_Append(at->items, item);
    return PyList_SetItem(at->items, position, Py_NewRef(item));
}

/* `key` is NULL in a sequence. */
static int take_in(Scan *scan, Visit *at, Py_ssize_t position, PyObject *key, PyObject *found) {
    PyObject *item = Py_NewRef(found);
    int is_fixed = freeze(scan, item), failed = is_fixed < 0;
    if (!is_fixed && scan->admit != Py_None && (PyTuple_Check(item) || !is_container(item))) {
        PyObject *admitted = PyObject_CallFunctionObjArgs(scan->admit, item, scan->depth ? Py_True : Py_False, NULL);
        failed = !admitted;
        if (admitted && admitted != item)
            failed = !key                          ? PySequence_SetItem(at->container, position, admitted)
                     : PyDict_Check(at->container) ? PyObject_SetItem(at->container, key, admitted)
                                                   : PyObject_GenericSetAttr(at->container, key, admitted);
        if (admitted) Py_SETREF(item, admitted);
        if (!failed && (is_fixed = PyArray_Check(item))) failed = PyList_Append(scan->arrivals, item);
    }
    failed = failed || renew(scan, at, position, is_fixed ? NULL : item) || record(scan, at, position, item);
    Py_DECREF(item);
    return -failed;
}

/* These four give the number of positions, or -1. Sizes are read anew, since `admit` runs Python. */

static Py_ssize_t scan_sequence(Scan *scan, Visit *at) {
    Py_ssize_t i = 0;
    while (i < Py_SIZE(at->container)) {
        PyObject **present = PySequence_Fast_ITEMS(at->container) + i;
        if (i % BLOCK == 0 && i + BLOCK <= Py_MIN(Py_SIZE(at->container), Py_SIZE(at->items)) &&
            !memcmp(present, PySequence_Fast_ITEMS(at->items) + i, BLOCK * sizeof *present)) {
            i += BLOCK;
            continue;
        }
        if (!is_known(at, i, *present) && take_in(scan, at, i, NULL, *present)) return -1;
        i++;
    }
    return i;
}

static inline int scan_entry(Scan *scan, Visit *at, Py_ssize_t position, PyObject *key, PyObject *value) {
    bool has_key = is_known(at, position, key), has_value = is_known(at, position + 1, value);
    if (has_key && has_value) return 0;
    Py_INCREF(key), Py_INCREF(value);
    int failed = (!has_key && record(scan, at, position, key)) ||
                 (!has_value && take_in(scan, at, position + 1, key, value));
    Py_DECREF(key), Py_DECREF(value);
    return -failed;
}

static Py_ssize_t scan_dict(Scan *scan, Visit *at, PyObject *dict) {
    Py_ssize_t cursor = 0, position = 0;
    for (PyObject *key, *value; PyDict_Next(dict, &cursor, &key, &value); position += 2)
        if (scan_entry(scan, at, position, key, value)) return -1;
    return position;
}

static Py_ssize_t scan_record(Scan *scan, Visit *at) {
    PyObject *attributes = PyObject_CallOneArg(scan->attributes, at->container);
    Py_ssize_t count = attributes ? scan_dict(scan, at, attributes) : -1;
    Py_XDECREF(attributes);
    return count;
}

/* It keeps an order of its own, apart from that of the dict beneath it. */
static Py_ssize_t scan_ordered_dict(Scan *scan, Visit *at) {
    PyObject *keys = PyObject_GetIter(at->container);
    if (!keys) return -1;
    Py_ssize_t position = 0;
    for (PyObject *key; !PyErr_Occurred() && (key = PyIter_Next(keys)); position += 2) {
        PyObject *value = PyObject_GetItem(at->container, key);
        if (value) scan_entry(scan, at, position, key, value);
        Py_XDECREF(value);
        Py_DECREF(key);
    }
    Py_DECREF(keys);
    return PyErr_Occurred() ? -1 : position;
}

static int drop_from(Scan *scan, Visit *at, Py_ssize_t count) {
    Py_ssize_t known = PyList_GET_SIZE(at->items);
    for (Py_ssize_t position = count; position < known; position++)
        if (renew(scan, at, position, NULL)) return -1;
    return scan->records && count < known ? PyList_SetSlice(at->items, count, known, NULL) : 0;
}

static int visit_unless_renewed(Scan *scan, Visit *at, PyObject *index, PyObject *shadow) {
    return at->renewed && PySet_Contains(at->renewed, index) ? 0 : visit(scan, shadow);
}

static uint64_t stamp_of(PyObject *shadow) {
    if (!shadow) return FIXED;
    bool is_flat_dict = PyTuple_CheckExact(shadow) && PyDict_CheckExact(PyTuple_GET_ITEM(shadow, 0)) &&
                        !PyDict_GET_SIZE(PyTuple_GET_ITEM(shadow, 2));
    return is_flat_dict ? version_of(PyTuple_GET_ITEM(shadow, 0)) : UNKNOWN;
}

static int visit_by_stamps(Scan *scan, Visit *at, PyObject *stamps) {
    Py_ssize_t count = PyList_GET_SIZE(at->items), had = PyByteArray_GET_SIZE(stamps);
    Py_ssize_t bytes = count * (Py_ssize_t)sizeof(uint64_t);
    if (PyByteArray_Resize(stamps, bytes)) return -1;
    if (bytes > had) memset(PyByteArray_AS_STRING(stamps) + had, UNKNOWN, (size_t)(bytes - had));
    uint64_t *each = (uint64_t *)PyByteArray_AS_STRING(stamps);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (each[i] == FIXED || (each[i] && each[i] == version_of(PyList_GET_ITEM(at->items, i)))) continue;
        PyObject *index = PyLong_FromSsize_t(i);
        if (!index) return -1;
        PyObject *shadow = PyDict_GetItem(at->nested, index);
        int failed = shadow && visit_unless_renewed(scan, at, index, shadow);
        Py_DECREF(index);
        if (failed) return -1;
        if (scan->records) each[i] = stamp_of(shadow);
    }
    return 0;
}

static int visit_the_rest(Scan *scan, Visit *at) {
    PyObject *stamps = PyDict_GetItem(at->nested, Py_None);
    if (!stamps && scan->records && PyDict_GET_SIZE(at->nested) > BLOCK) {
        stamps = PyByteArray_FromStringAndSize(NULL, 0);
        int failed = !stamps || PyDict_SetItem(at->nested, Py_None, stamps);
        Py_XDECREF(stamps);
        if (failed) return -1;
    }
    if (stamps) return visit_by_stamps(scan, at, stamps);
    Py_ssize_t cursor = 0;
    for (PyObject *index, *shadow; PyDict_Next(at->nested, &cursor, &index, &shadow);)
        if (visit_unless_renewed(scan, at, index, shadow)) return -1;
    return 0;
}

static int visit(Scan *scan, PyObject *shadow) {
    if (!PyTuple_CheckExact(shadow)) return PyList_Append(scan->mutables, shadow);
    if (Py_EnterRecursiveCall(" in a State")) return -1;
    Visit at = {PyTuple_GET_ITEM(shadow, 0), PyTuple_GET_ITEM(shadow, 1), PyTuple_GET_ITEM(shadow, 2)};
    bool is_record = !is_container(at.container);
    scan->depth += is_record;
    Py_ssize_t count = is_record                          ? scan_record(scan, &at)
                       : PyDict_CheckExact(at.container)  ? scan_dict(scan, &at, at.container)
                       : PyODict_CheckExact(at.container) ? scan_ordered_dict(scan, &at)
                                                          : scan_sequence(scan, &at);
    int failed = count < 0 || drop_from(scan, &at, count) ||
                 (PyDict_GET_SIZE(at.nested) && visit_the_rest(scan, &at));
    scan->depth -= is_record;
    Py_XDECREF(at.renewed);
    Py_LeaveRecursiveCall();
    return -failed;
}

static PyObject *scan_nest(PyObject *module, PyObject *args) {
    Scan scan = {0};
    PyObject *shadow, *answer = NULL;
    if (!PyArg_ParseTuple(args, "O!OOOO!p", &PyTuple_Type, &shadow, &scan.admit, &scan.is_record, &scan.attributes,
                          &PyType_Type, &scan.handle, &scan.records))
        return NULL;
    scan.mutables = PyList_New(0), scan.arrivals = PyList_New(0);
    if (scan.mutables && scan.arrivals && !visit(&scan, shadow))
        answer = PyTuple_Pack(2, scan.mutables, scan.arrivals);
    Py_XDECREF(scan.mutables);
    Py_XDECREF(scan.arrivals);
    return answer;
}

PyObject *count_punctuation(PyObject *module, PyObject *argument);

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "paradev.native._scans",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){
        {"count_punctuation", count_punctuation, METH_O, NULL},
        {"scan", scan_nest, METH_VARARGS, NULL},
        {0},
    },
};

PyMODINIT_FUNC PyInit__scans(void) {
    import_array();
    return PyModule_Create(&definition);
}
