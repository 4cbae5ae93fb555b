#include "labels.h"

#include <marshal.h>
#include <numpy/arrayscalars.h>

#include "results.h"

enum {
    BFLOAT16 = 255,      /* numpy's number for it differs between processes */
    MARSHAL_VERSION = 4, /* keeps shared references, and every supported Python reads it */
    DEEPEST = 32,
    MOST_ITEMS = 1 << 20,
};

static PyObject *dumps_key, *loads_key;

static int dtype_code(PyArray_Descr *dtype) {
    if (!PyArray_ISNBO(dtype->byteorder) || PyDataType_METADATA(dtype)) return -1;
    if (PyTypeNum_ISBOOL(dtype->type_num) || PyTypeNum_ISNUMBER(dtype->type_num)) return dtype->type_num;
    return type_of(dtype) == TYPE_BF16 ? BFLOAT16 : -1;
}

/* A borrowed reference, or NULL with an exception. */
static PyArray_Descr *dtype_in(const Label *label) {
    static PyArray_Descr *known[BFLOAT16 + 1];
    if (known[label->dtype]) return known[label->dtype];
    if (label->dtype != BFLOAT16) return known[label->dtype] = PyArray_DescrFromType(label->dtype);
    PyObject *library = PyImport_ImportModule("ml_dtypes");
    PyObject *type = library ? PyObject_GetAttrString(library, "bfloat16") : NULL;
    if (type) PyArray_DescrConverter(type, &known[BFLOAT16]);
    Py_XDECREF(type);
    Py_XDECREF(library);
    return known[BFLOAT16];
}

int type_in(const Label *label) { return label->dtype == BFLOAT16 ? TYPE_BF16 : type_of(dtype_in(label)); }

size_t row_bytes(const Label *label) {
    size_t bytes = label->dtype == BFLOAT16 ? 2 : (size_t)PyDataType_ELSIZE(dtype_in(label));
    for (int axis = 1; axis < label->axes; axis++) bytes *= (size_t)label->shape[axis];
    return bytes;
}

size_t data_bytes(const Label *label) {
    return label->form != ARRAY ? 0 : row_bytes(label) * (label->axes ? (size_t)label->shape[0] : 1);
}

bool label_array(int64_t room[1 + MOST_AXES], PyObject *value) {
    PyArrayObject *array = (PyArrayObject *)value;
    int code = PyArray_CheckExact(value) && PyArray_NDIM(array) <= MOST_AXES ? dtype_code(PyArray_DESCR(array)) : -1;
    if (code < 0) return false;
    Label head = {.form = ARRAY, .dtype = (uint8_t)code, .axes = (uint8_t)PyArray_NDIM(array)};
    memcpy(room, &head, sizeof head);
    for (int axis = 0; axis < head.axes; axis++) room[1 + axis] = PyArray_DIM(array, axis);
    return true;
}

bool label_out(int64_t room[1 + MOST_AXES], PyObject *out) {
    return label_array(room, out) && PyArray_ISWRITEABLE((PyArrayObject *)out);
}

bool label_target(int64_t room[1 + MOST_AXES], PyObject *out) {
    return label_array(room, out) && PyArray_CHKFLAGS((PyArrayObject *)out, NPY_ARRAY_CARRAY);
}

static int pack_array(Parcel *parcel, PyObject *value) {
    if (!label_array(parcel->room, value)) return 0;
    bool is_readable = PyArray_CHKFLAGS((PyArrayObject *)value, NPY_ARRAY_CARRAY_RO);
    if (!(parcel->holder = is_readable ? Py_NewRef(value) : open_label(parcel->label))) return -1;
    if (!is_readable && PyArray_CopyInto((PyArrayObject *)parcel->holder, (PyArrayObject *)value)) return -1;
    parcel->data = PyArray_DATA((PyArrayObject *)parcel->holder);
    parcel->bytes = data_bytes(parcel->label);
    return 1;
}

/* Copies the number to `scalar`, and gives the code of its dtype, or -1. */
static int read_number(PyObject *value, int64_t scalar[2]) {
    if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        return memcpy(scalar, &number, sizeof number), NPY_DOUBLE;
    }
    if (PyBool_Check(value)) return *(char *)scalar = value == Py_True, NPY_BOOL;
    if (PyLong_CheckExact(value)) {
        int overflow;
        scalar[0] = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? -1 : NPY_INT64;
    }
    if (PyComplex_CheckExact(value)) return memcpy(scalar, &((PyComplexObject *)value)->cval, sizeof(Py_complex)), NPY_CDOUBLE;
    /* A scalar of a class that Python code has derived may have more to it than its number. */
    if (!PyArray_IsScalar(value, Generic) || PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE)) return -1;
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    int code = dtype && type_of(dtype) >= 0 ? dtype_code(dtype) : -1;
    if (code >= 0) PyArray_ScalarAsCtype(value, scalar);
    Py_XDECREF(dtype);
    return code == BFLOAT16 ? -1 : code;
}

int pack_as_array(Parcel *parcel, PyObject *value) {
    parcel->label = (const Label *)parcel->room, parcel->holder = NULL;
    if (PyArray_CheckExact(value)) return pack_array(parcel, value);
    int code = read_number(value, parcel->scalar);
    if (code < 0) return PyErr_Occurred() ? -1 : 0;
    memcpy(parcel->room, &(Label){.form = ARRAY, .dtype = (uint8_t)code}, sizeof(Label));
    parcel->data = (const char *)parcel->scalar;
    parcel->bytes = data_bytes(parcel->label);
    return 1;
}

int cast_parcel(Parcel *parcel, PyObject *value, int type) {
    int flags = NPY_ARRAY_CARRAY | NPY_ARRAY_FORCECAST | NPY_ARRAY_ENSURECOPY;
    PyObject *cast = PyArray_FromAny(value, PyArray_DescrFromType(type), 0, 0, flags, NULL);
    if (!cast) return -1;
    label_array(parcel->room, cast);
    parcel->bytes = data_bytes(parcel->label);
    if (parcel->holder) {
        parcel->data = PyArray_DATA((PyArrayObject *)cast);
        Py_SETREF(parcel->holder, cast);
    } else {
        memcpy(parcel->scalar, PyArray_DATA((PyArrayObject *)cast), parcel->bytes);
        Py_DECREF(cast);
    }
    return 1;
}

PyObject *number_in(const Parcel *parcel, PyObject *like) {
    double parts[2];
    if (PyArray_IsScalar(like, Generic)) return PyArray_Scalar((void *)parcel->scalar, dtype_in(parcel->label), NULL);
    if (parcel->label->dtype == NPY_INT64) return PyLong_FromLongLong(parcel->scalar[0]);
    if (parcel->label->dtype == NPY_BOOL) return PyBool_FromLong(*(const char *)parcel->scalar);
    memcpy(parts, parcel->scalar, parcel->bytes);
    return parcel->label->dtype == NPY_DOUBLE ? PyFloat_FromDouble(parts[0]) : PyComplex_FromDoubles(parts[0], parts[1]);
}

typedef enum { PLAIN, HAS_OBJECTS, HAS_ARRAYS } Content;

/* Stops at the first item that is not plain. */
static Content content_of(PyObject *value, int depth, int *budget) {
    if (value == Py_None || PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) ||
        PyBool_Check(value) || PyBytes_CheckExact(value) || PyComplex_CheckExact(value))
        return PLAIN;
    if (PyArray_Check(value)) return HAS_ARRAYS;
    if (depth == DEEPEST) return HAS_OBJECTS;
    Content found = PLAIN;
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        for (Py_ssize_t at = 0; !found && at < PySequence_Fast_GET_SIZE(value); at++)
            found = --*budget < 0 ? HAS_OBJECTS : content_of(PySequence_Fast_GET_ITEM(value, at), depth + 1, budget);
        return found;
    }
    if (!PyDict_CheckExact(value)) return HAS_OBJECTS;
    PyObject *key, *item;
    for (Py_ssize_t at = 0; !found && PyDict_Next(value, &at, &key, &item);) {
        found = --*budget < 0 ? HAS_OBJECTS : content_of(key, depth + 1, budget);
        if (!found) found = content_of(item, depth + 1, budget);
    }
    return found;
}

bool is_plain_data(PyObject *value) { return content_of(value, 0, &(int){MOST_ITEMS}) == PLAIN; }

static int pack_text(Parcel *parcel, Form form, int dtype, const void *text, size_t bytes) {
    if (bytes > UINT32_MAX) return 0;
    Label head = {.form = form, .dtype = (uint8_t)dtype, .text_bytes = (uint32_t)bytes};
    char *label = (char *)parcel->room;
    if (label_bytes(&head) > sizeof parcel->room) {
        if (!(parcel->holder = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)label_bytes(&head)))) return -1;
        label = PyBytes_AS_STRING(parcel->holder);
    }
    memset(label + label_bytes(&head) - 8, 0, 8);
    memcpy(label, &head, sizeof head);
    memcpy(label + sizeof head, text, bytes);
    parcel->label = (const Label *)label;
    return 1;
}

int pack_value(Parcel *parcel, PyObject *value) {
    if (PyArray_CheckExact(value)) return pack_as_array(parcel, value);
    parcel->holder = NULL, parcel->data = NULL, parcel->bytes = 0;
    Content content = content_of(value, 0, &(int){MOST_ITEMS});
    if (content == HAS_ARRAYS) return 0;
    int code = content == PLAIN ? -1 : read_number(value, parcel->scalar);
    if (code >= 0) return pack_text(parcel, NUMPY_SCALAR, code, parcel->scalar, row_bytes(&(Label){.dtype = (uint8_t)code}));
    if (PyErr_Occurred()) return -1;
    /* Marshalling takes a third of pickling's time, and gives the same value where it applies. */
    PyObject *text = content == PLAIN ? PyMarshal_WriteObjectToString(value, MARSHAL_VERSION)
                                      : PyObject_CallOneArg(python_helper(&dumps_key, "dumps"), value);
    if (!text && content == PLAIN && PyErr_ExceptionMatches(PyExc_ValueError)) return PyErr_Clear(), 0; /* too long */
    if (!text) return -1;
    Form form = content == PLAIN ? MARSHALLED : PICKLED;
    int packed = PyBytes_Check(text) ? pack_text(parcel, form, 0, PyBytes_AS_STRING(text), (size_t)PyBytes_GET_SIZE(text)) : 0;
    Py_DECREF(text);
    return packed;
}

PyObject *open_label(const Label *label) {
    const char *text = (const char *)label->shape;
    if (label->form == MARSHALLED) return PyMarshal_ReadObjectFromString(text, label->text_bytes);
    if (label->form == PICKLED) {
        PyObject *copy = PyBytes_FromStringAndSize(text, label->text_bytes);
        PyObject *value = copy ? PyObject_CallOneArg(python_helper(&loads_key, "loads"), copy) : NULL;
        Py_XDECREF(copy);
        return value;
    }
    PyArray_Descr *dtype = dtype_in(label);
    if (!dtype) return NULL;
    if (label->form == NUMPY_SCALAR) return PyArray_Scalar((void *)text, dtype, NULL);
    return new_result(dtype, label->axes, (const npy_intp *)label->shape);
}
