/* What native code needs to know of numpy arrays, and the fingerprint of a call. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL paradev_array_api
#ifndef OWNS_ARRAY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdbool.h>

#include "streams.h"

/* The result of a call that is left to Python. No user's value can be taken for it. */
extern PyObject *DECLINED;

static inline char *data_of(PyObject *array) { return PyArray_DATA((PyArrayObject *)array); }

/* The op with this name, or -1. Sets no exception. */
int op_named(PyObject *name);

/* The type of a dtype in native byte order, or -1. */
int type_of(PyArray_Descr *dtype);

/* The kernel for an array that native code can read as it lies, or NULL. */
Kernel *kernel_for(PyObject *array, int op);

/* Fills in a part from C-contiguous arrays. Either may be None. Returns -1 with an exception. */
int describe_part(Part *part, PyObject *input, PyObject *output);

/* Whether any output shares memory with another output or, unless the parts are `in_place`, with an
 * input. -1 with an exception. */
int outputs_overlap(const Part *parts, size_t count, bool in_place);

/* The memory that an array's items lie in, gaps included. Any other value has none. */
typedef struct {
    uintptr_t start, stop;
} Bounds;

Bounds bounds_of(PyObject *value);

static inline bool bounds_meet(Bounds a, Bounds b) { return a.start < b.stop && b.start < a.stop; }

/* Lets go of the GIL, or takes it again, unless that is done. `*state` is NULL while it is held. */
static inline void release_gil(PyThreadState **state) {
    if (!*state) *state = PyEval_SaveThread();
}

static inline void retake_gil(PyThreadState **state) {
    PyThreadState *saved = *state;
    *state = NULL;
    if (saved) PyEval_RestoreThread(saved);
}

/* Makes a string once. False with an exception. */
static inline bool intern(PyObject **name, const char *text) { return *name || (*name = PyUnicode_InternFromString(text)); }

/* Gives a function that Python has put in the module, borrowed, or else None. `key` keeps its name.
 * A static reference to the function would keep the script's globals from being finalised at exit. */
PyObject *python_helper(PyObject **key, const char *name);

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15u + 1;
    return hash ^ (hash >> 29);
}

/* `text` is a str, or None. */
uint64_t mix_text(uint64_t hash, PyObject *text);

/* `type` is as `type_of` gives it. */
uint64_t mix_shape(uint64_t hash, int type, int axes, const npy_intp *shape);
