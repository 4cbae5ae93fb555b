/* See recorder.h. */
#include "recorder.h"

#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    _Atomic uint64_t begun, traced;
    char for_python[112];
    Record flight[FLIGHT_RECORDS]; /* in the order of beginning, finished or not */
    Record trace[TRACE_RECORDS]; /* in the order of ending, and only while a trace is on */
} Rings;

enum { DEEPEST_NEST = 8 };

static Py_buffer memory;
static bool is_tracing;

/* The coarse clock is several times as quick to read, and good enough to tell a stall's age. */
static int64_t moment(void) {
    struct timespec time;
    clock_gettime(is_tracing ? CLOCK_MONOTONIC : CLOCK_MONOTONIC_COARSE, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void copy_text(char *field, size_t room, PyObject *text) {
    Py_ssize_t length;
    if (!PyUnicode_Check(text)) return;
    const char *bytes = PyUnicode_AsUTF8AndSize(text, &length);
    if (bytes) memcpy(field, bytes, Py_MIN((size_t)length, room));
    else PyErr_Clear();
}

void begin_bare_entry(Entry *entry, Category category, uint64_t number) {
    static const Record blank;
    Rings *rings = memory.buf;
    Record *record = &entry->record;
    *record = blank;
    record->start = moment();
    record->number = number;
    record->category = (uint8_t)category;
    record->thread = (uint32_t)(PyThread_get_thread_ident() >> 8);
    /* Compute ops are so many that they would push everything else out of the flight ring. */
    entry->index = rings && category != COMPUTE ? rings->begun + 1 : 0;
    if (entry->index) atomic_store_explicit(&rings->begun, entry->index, memory_order_release);
}

void begin_entry(Entry *entry, Category category, PyObject *kind, PyObject *name, uint64_t number) {
    begin_bare_entry(entry, category, number);
    copy_text(entry->record.kind, sizeof entry->record.kind, kind);
    copy_text(entry->record.name, sizeof entry->record.name, name);
}

void publish(const Entry *entry) {
    Rings *rings = memory.buf;
    if (rings && entry->index && rings->begun - entry->index < FLIGHT_RECORDS)
        rings->flight[(entry->index - 1) % FLIGHT_RECORDS] = entry->record;
}

void arrive(Entry *entry) {
    if (!entry->record.arrival) entry->record.arrival = moment();
}

void end_entry(Entry *entry) {
    Rings *rings = memory.buf;
    if (!entry->record.start || entry->record.end) return;
    entry->record.end = moment();
    publish(entry);
    if (rings && is_tracing) {
        static atomic_flag lock;
        while (atomic_flag_test_and_set_explicit(&lock, memory_order_acquire)) sched_yield();
        rings->trace[rings->traced % TRACE_RECORDS] = entry->record;
        atomic_store_explicit(&rings->traced, rings->traced + 1, memory_order_release);
        atomic_flag_clear_explicit(&lock, memory_order_release);
    }
}

static void add_array(Record *record, const char *type, int axes, const npy_intp *shape, size_t bytes) {
    record->bytes += bytes;
    if (record->arrays++) return;
    const char *dot = strrchr(type, '.'), *dtype = dot ? dot + 1 : type;
    memcpy(record->dtype, dtype, strnlen(dtype, sizeof record->dtype));
    record->axes = (uint8_t)axes;
    for (int axis = 0; axis < axes && axis < SHOWN_AXES; axis++) record->shape[axis] = shape[axis];
}

static void add_torch_tensor(Record *record, PyObject *tensor) {
    PyObject *bytes = PyObject_GetAttrString(tensor, "nbytes"), *shape = NULL, *dtype = NULL, *text = NULL;
    if (bytes && record->arrays) {
        add_array(record, "", 0, NULL, PyLong_AsSize_t(bytes));
    } else if (bytes && (shape = PyObject_GetAttrString(tensor, "shape")) && PyTuple_Check(shape) &&
               (dtype = PyObject_GetAttrString(tensor, "dtype")) && (text = PyObject_Str(dtype))) {
        npy_intp lengths[SHOWN_AXES];
        int axes = (int)PyTuple_GET_SIZE(shape);
        for (int axis = 0; axis < axes && axis < SHOWN_AXES; axis++)
            lengths[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis));
        const char *type = PyUnicode_AsUTF8(text);
        if (type) add_array(record, type, axes, lengths, PyLong_AsSize_t(bytes));
    }
    Py_XDECREF(bytes);
    Py_XDECREF(shape);
    Py_XDECREF(dtype);
    Py_XDECREF(text);
}

/* `budget` bounds the walk of a nest that contains itself. */
static void add_value(Record *record, PyObject *value, int depth, int *budget) {
    const char *type = Py_TYPE(value)->tp_name;
    if (value == Py_None || --*budget < 0 || depth > DEEPEST_NEST) return;
    if (PyArray_Check(value)) {
        PyArrayObject *array = (PyArrayObject *)value;
        size_t bytes = (size_t)PyArray_ITEMSIZE(array);
        for (int axis = 0; axis < PyArray_NDIM(array); axis++) bytes *= (size_t)PyArray_DIM(array, axis);
        add_array(record, PyArray_DESCR(array)->typeobj->tp_name, PyArray_NDIM(array), PyArray_DIMS(array), bytes);
    } else if (PyFloat_Check(value) || PyLong_Check(value)) {
        add_array(record, type, 0, NULL, 8);
    } else if (PyDict_Check(value)) {
        PyObject *item;
        for (Py_ssize_t at = 0; PyDict_Next(value, &at, NULL, &item);) {
            add_value(record, Py_NewRef(item), depth + 1, budget);
            Py_DECREF(item);
        }
    } else if (PyList_Check(value) || PyTuple_Check(value)) {
        for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value) && *budget > 0; at++) {
            PyObject *item = Py_NewRef(PySequence_Fast_GET_ITEM(value, at));
            add_value(record, item, depth + 1, budget);
            Py_DECREF(item);
        }
    } else if (!strcmp(type, "ParallelTensor")) {
        PyObject *component = PyObject_GetAttrString(value, "_value");
        if (component) add_value(record, component, depth + 1, budget);
        Py_XDECREF(component);
        PyErr_Clear();
    } else if (!strcmp(type, "Tensor") || !strcmp(type, "Parameter")) {
        add_torch_tensor(record, value);
        PyErr_Clear();
    } else {
        add_array(record, type, 0, NULL, 0);
    }
}

void describe_entry(Entry *entry, PyObject *value) {
    int budget = 1 << 16;
    add_value(&entry->record, value, 0, &budget);
}

typedef struct {
    PyObject_HEAD
    Entry entry;
} Span;

static PyObject *span_call(PyObject *type, PyObject *const *args, size_t flags, PyObject *keywords) {
    if (PyVectorcall_NARGS(flags) != 5 || keywords)
        return PyErr_Format(PyExc_TypeError, "Span(category, kind, name, number, value)");
    long category = PyLong_AsLong(args[0]);
    uint64_t number = PyLong_AsUnsignedLongLongMask(args[3]);
    Span *self = PyErr_Occurred() ? NULL : PyObject_New(Span, (PyTypeObject *)type);
    if (!self) return NULL;
    begin_entry(&self->entry, (Category)category, args[1], args[2], number);
    describe_entry(&self->entry, args[4]);
    publish(&self->entry);
    return (PyObject *)self;
}

static PyObject *span_arrive(PyObject *self, PyObject *unused) {
    arrive(&((Span *)self)->entry);
    Py_RETURN_NONE;
}

static PyObject *span_describe(PyObject *self, PyObject *value) {
    describe_entry(&((Span *)self)->entry, value);
    Py_RETURN_NONE;
}

static PyObject *span_set_number(PyObject *self, PyObject *number) {
    ((Span *)self)->entry.record.number = PyLong_AsUnsignedLongLongMask(number);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *span_end(PyObject *self, PyObject *failed) {
    ((Span *)self)->entry.record.failed = failed == Py_True;
    end_entry(&((Span *)self)->entry);
    Py_RETURN_NONE;
}

static PyObject *span_enter(PyObject *self, PyObject *unused) {
    return Py_NewRef(self);
}

static PyObject *span_exit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return span_end(self, count && args[0] != Py_None ? Py_True : Py_False);
}

static PyTypeObject SpanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Span",
    .tp_basicsize = sizeof(Span),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_vectorcall = span_call,
    .tp_methods = (PyMethodDef[]){
        {"arrive", span_arrive, METH_NOARGS, NULL},
        {"describe", span_describe, METH_O, NULL},
        {"set_number", span_set_number, METH_O, NULL},
        {"end", span_end, METH_O, NULL},
        {"__enter__", span_enter, METH_NOARGS, NULL},
        {"__exit__", _PyCFunction_CAST(span_exit), METH_FASTCALL, NULL},
        {0},
    },
};

PyObject *span_of(const Entry *entry) {
    Span *span = PyObject_New(Span, &SpanType);
    if (span) span->entry = *entry;
    return (PyObject *)span;
}

static PyObject *record_into(PyObject *module, PyObject *buffer) {
    PyBuffer_Release(&memory);
    memory.buf = NULL;
    if (buffer == Py_None) Py_RETURN_NONE;
    if (PyObject_Length(buffer) != sizeof(Rings))
        return PyErr_Format(PyExc_ValueError, "the rings need %zu bytes", sizeof(Rings));
    return PyObject_GetBuffer(buffer, &memory, PyBUF_WRITABLE) ? NULL : Py_NewRef(Py_None);
}

static PyObject *set_tracing(PyObject *module, PyObject *flag) {
    is_tracing = flag == Py_True;
    Py_RETURN_NONE;
}

static PyObject *signal_thread(PyObject *module, PyObject *args) {
    int pid, thread, number;
    if (!PyArg_ParseTuple(args, "iii", &pid, &thread, &number)) return NULL;
    return syscall(SYS_tgkill, pid, thread, number) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

int add_recorder(PyObject *module) {
    static PyMethodDef functions[] = {
        {"record_into", record_into, METH_O, NULL},
        {"set_tracing", set_tracing, METH_O, NULL},
        {"signal_thread", signal_thread, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddType(module, &SpanType) || PyModule_AddFunctions(module, functions) ? -1 : 0;
}
