/* The first write to new memory costs as much as the copy itself, in page faults. So the memory of
 * a large result is kept when numpy frees it, and serves the next result of about its size.
 *
 * A result is an ordinary array that owns its data. Only numpy's allocator for it is ours, and that
 * gets its memory from the usual one. numpy calls it under the GIL.
 */
#include "results.h"

#include "rounds.h"

enum {
    SMALLEST_RESULT_BYTES = 128 << 10, /* below this, malloc reuses a lone array's memory by itself */
    SMALLEST_BYTES = 16 << 10,         /* but not that of many which are freed together */
    MOST_KEPT = 256,
    KEPT_BYTES = 256 << 20,
};
static const double IDLE_SECONDS = 1;

typedef struct {
    void *memory;
    size_t bytes;
    double since;
} Buffer;

static Buffer kept[MOST_KEPT]; /* the oldest first */
static size_t kept_count, kept_bytes;
static const PyDataMemAllocator *usual;
static PyObject *handler;

/* Sizes are rounded up by at most an eighth, so that results of similar size share buffers. */
static size_t rounded(size_t bytes) {
    if (bytes < SMALLEST_BYTES) return bytes;
    size_t step = (size_t)1 << (60 - __builtin_clzl(bytes));
    return (bytes + step - 1) / step * step;
}

static void *take(size_t index) {
    Buffer buffer = kept[index];
    memmove(&kept[index], &kept[index + 1], (--kept_count - index) * sizeof *kept);
    kept_bytes -= buffer.bytes;
    return buffer.memory;
}

static void free_oldest(void) {
    size_t bytes = kept[0].bytes;
    usual->free(usual->ctx, take(0), bytes);
}

static void *allocate(void *unused, size_t bytes) {
    bytes = rounded(bytes);
    for (size_t index = bytes < SMALLEST_BYTES ? 0 : kept_count; index--;)
        if (kept[index].bytes == bytes) return take(index);
    void *memory;
    while (!(memory = usual->malloc(usual->ctx, bytes)) && kept_count) free_oldest();
    return memory;
}

static void *allocate_zeros(void *unused, size_t count, size_t item_bytes) {
    return usual->calloc(usual->ctx, 1, rounded(count * item_bytes));
}

static void *reallocate(void *unused, void *memory, size_t bytes) {
    return usual->realloc(usual->ctx, memory, rounded(bytes));
}

static void release(void *unused, void *memory, size_t bytes) {
    if (bytes < SMALLEST_BYTES || (bytes = rounded(bytes)) > KEPT_BYTES) return usual->free(usual->ctx, memory, bytes);
    while (kept_count == MOST_KEPT || kept_bytes + bytes > KEPT_BYTES) free_oldest();
    kept[kept_count++] = (Buffer){memory, bytes, now()};
    kept_bytes += bytes;
}

static void restore_handler(PyObject *outer) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    Py_XDECREF(PyDataMem_SetHandler(outer));
    PyErr_Restore(type, error, trace);
    Py_DECREF(outer);
}

PyObject *new_result(PyArray_Descr *dtype, int axes, const npy_intp *shape) {
    double bytes = (double)PyDataType_ELSIZE(dtype);
    for (int axis = 0; axis < axes; axis++) bytes *= (double)shape[axis];
    PyObject *outer = NULL;
    if (bytes >= SMALLEST_RESULT_BYTES && !(outer = PyDataMem_SetHandler(handler))) return NULL;
    PyObject *array = PyArray_NewFromDescr(&PyArray_Type, (PyArray_Descr *)Py_NewRef(dtype), axes, shape, NULL, NULL, 0, NULL);
    if (outer) restore_handler(outer);
    return array;
}

static PyObject *empty(PyObject *module, PyObject *args) {
    PyArray_Dims shape = {0};
    PyArray_Descr *dtype = NULL;
    bool is_read = PyArg_ParseTuple(args, "O&O&", PyArray_IntpConverter, &shape, PyArray_DescrConverter, &dtype);
    PyObject *array = is_read ? new_result(dtype, shape.len, shape.ptr) : NULL;
    PyDimMem_FREE(shape.ptr);
    Py_XDECREF(dtype);
    return array;
}

static PyObject *call_recycling(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count < 1) return PyErr_Format(PyExc_TypeError, "call_recycling(function, *args)");
    PyObject *outer = PyDataMem_SetHandler(handler);
    if (!outer) return NULL;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
    restore_handler(outer);
    return result;
}

static PyObject *free_idle_results(PyObject *module, PyObject *unused) {
    while (kept_count && now() - kept[0].since > IDLE_SECONDS) free_oldest();
    return PyLong_FromSize_t(kept_bytes);
}

int add_results(PyObject *module) {
    static PyDataMem_Handler recycling = {"paradev", 1, {NULL, allocate, allocate_zeros, reallocate, release}};
    static PyMethodDef functions[] = {
        {"empty", empty, METH_VARARGS, NULL},
        {"call_recycling", _PyCFunction_CAST(call_recycling), METH_FASTCALL, NULL},
        {"free_idle_results", free_idle_results, METH_NOARGS, NULL},
        {0},
    };
    const PyDataMem_Handler *found = PyCapsule_GetPointer(PyDataMem_DefaultHandler, "mem_handler");
    if (!found || !(handler = PyCapsule_New(&recycling, "mem_handler", NULL))) return -1;
    usual = &found->allocator;
    return PyModule_AddFunctions(module, functions);
}
