#include "arrays.h"

int op_named(PyObject *name) {
    static const char *const names[OP_COUNT] = {"sum", "mean", "prod",        "min",        "max",
                                                "any", "all",  "bitwise_and", "bitwise_or", "bitwise_xor"};
    if (PyUnicode_Check(name))
        for (int op = 0; op < OP_COUNT; op++)
            if (PyUnicode_CompareWithASCIIString(name, names[op]) == 0) return op;
    return -1;
}

int type_of(PyArray_Descr *dtype) {
    npy_intp width = PyDataType_ELSIZE(dtype);
    if (!PyArray_ISNBO(dtype->byteorder)) return -1;
    if (PyTypeNum_ISSIGNED(dtype->type_num)) return TYPE_I8 + __builtin_ctzl((size_t)width);
    if (PyTypeNum_ISUNSIGNED(dtype->type_num)) return TYPE_U8 + __builtin_ctzl((size_t)width);
    switch (dtype->type_num) {
    case NPY_BOOL: return TYPE_BOOL;
    case NPY_HALF: return TYPE_F16;
    case NPY_FLOAT: return TYPE_F32;
    case NPY_DOUBLE: return TYPE_F64;
    case NPY_CFLOAT: return TYPE_C64;
    case NPY_CDOUBLE: return TYPE_C128;
    }
    bool bfloat16 = dtype->typeobj && strcmp(dtype->typeobj->tp_name, "ml_dtypes.bfloat16") == 0;
    return bfloat16 ? TYPE_BF16 : -1;
}

Kernel *kernel_for(PyObject *array, int op) {
    if (op < 0 || !PyArray_CheckExact(array)) return NULL;
    if (!PyArray_CHKFLAGS((PyArrayObject *)array, NPY_ARRAY_CARRAY_RO)) return NULL;
    int type = type_of(PyArray_DESCR((PyArrayObject *)array));
    return type < 0 ? NULL : find_kernel((Type)type, (Op)op);
}

static bool is_array_with(PyObject *object, int flags) {
    return PyArray_Check(object) && PyArray_CHKFLAGS((PyArrayObject *)object, flags);
}

int describe_part(Part *part, PyObject *input, PyObject *output) {
    *part = (Part){0};
    if (input != Py_None) {
        if (!is_array_with(input, NPY_ARRAY_C_CONTIGUOUS)) goto unfit;
        part->input = PyArray_DATA((PyArrayObject *)input);
        part->bytes = (size_t)PyArray_NBYTES((PyArrayObject *)input);
    }
    if (output != Py_None) {
        if (!is_array_with(output, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_WRITEABLE)) goto unfit;
        size_t bytes = (size_t)PyArray_NBYTES((PyArrayObject *)output);
        if (input != Py_None && bytes != part->bytes) goto unfit;
        part->output = PyArray_DATA((PyArrayObject *)output);
        part->bytes = bytes;
    }
    return 0;
unfit:
    PyErr_SetString(PyExc_ValueError, "a transfer needs contiguous arrays of matching size");
    return -1;
}

Bounds bounds_of(PyObject *value) {
    if (!PyArray_Check(value)) return (Bounds){0};
    PyArrayObject *array = (PyArrayObject *)value;
    uintptr_t start = (uintptr_t)PyArray_DATA(array), stop = start + (size_t)PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        if (!PyArray_DIM(array, axis)) return (Bounds){0};
        npy_intp reach = (PyArray_DIM(array, axis) - 1) * PyArray_STRIDE(array, axis);
        *(reach < 0 ? &start : &stop) += (uintptr_t)reach;
    }
    return (Bounds){start, stop};
}

typedef struct {
    uintptr_t start, stop;
    bool written;
} Extent;

static int by_start(const void *a, const void *b) {
    uintptr_t left = ((const Extent *)a)->start, right = ((const Extent *)b)->start;
    return (left > right) - (left < right);
}

int outputs_overlap(const Part *parts, size_t count, bool in_place) {
    if (count == 1) {
        uintptr_t input = (uintptr_t)parts->input, output = (uintptr_t)parts->output;
        return !in_place && input && output && (input < output ? output - input : input - output) < parts->bytes;
    }
    Extent *extents = PyMem_New(Extent, 2 * count);
    if (!extents) return PyErr_NoMemory(), -1;
    size_t used = 0;
    for (const Part *part = parts; part != parts + count; part++) {
        uintptr_t input = (uintptr_t)part->input, output = (uintptr_t)part->output;
        if (!part->bytes) continue;
        if (input && !in_place) extents[used++] = (Extent){input, input + part->bytes, false};
        if (output) extents[used++] = (Extent){output, output + part->bytes, true};
    }
    qsort(extents, used, sizeof *extents, by_start);
    uintptr_t any_stop = 0, written_stop = 0;
    bool overlap = false;
    for (const Extent *extent = extents; extent != extents + used; extent++) {
        overlap |= extent->start < (extent->written ? any_stop : written_stop);
        any_stop = Py_MAX(any_stop, extent->stop);
        if (extent->written) written_stop = Py_MAX(written_stop, extent->stop);
    }
    PyMem_Free(extents);
    return overlap;
}

uint64_t mix_text(uint64_t hash, PyObject *text) {
    if (text == Py_None) return mix(hash, 0);
    const char *data = PyUnicode_DATA(text);
    size_t bytes = (size_t)PyUnicode_GET_LENGTH(text) * PyUnicode_KIND(text);
    hash = mix(hash, bytes * 8 + PyUnicode_KIND(text));
    for (size_t done = 0; done < bytes; done += 8) {
        uint64_t word = 0;
        if (bytes - done >= sizeof word)
            memcpy(&word, data + done, sizeof word);
        else
            for (size_t at = done; at < bytes; at++) word = word << 8 | (uint8_t)data[at];
        hash = mix(hash, word);
    }
    return hash;
}

uint64_t mix_shape(uint64_t hash, int type, int axes, const npy_intp *shape) {
    hash = mix(hash, (uint64_t)(type + 1) << 8 | (uint64_t)axes);
    for (int axis = 0; axis < axes; axis++) hash = mix(hash, (uint64_t)shape[axis]);
    return hash;
}
