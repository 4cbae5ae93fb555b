/* Two threads for the end of a job, which need no GIL: one shows that this process still runs, and
 * one ends it if MPI_Finalize, throughout which mpi4py holds the GIL, does not return. */
#include "watchers.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <unistd.h>

#include "files.h"

enum { TICKS_PER_SECOND = 5, TICK_NANOSECONDS = 1000000000 / TICKS_PER_SECOND };

/* These two of MPI's functions take only pointers, so they look the same in every library. */
typedef int Start(void *request);
typedef int Test(void *request, int *is_done, void *status);

typedef struct {
    PyObject_HEAD
    Start *start;
    Test *test;
    void **requests;
    Py_ssize_t count;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t stopping;
    bool is_running;
} Pulse;

static void answer(Pulse *self) {
    avoid_file_requests();
    for (Py_ssize_t i = 0; i < self->count; i++) {
        void *request = self->requests[i];
        max_align_t status[16];
        int is_done;
        if (request && (self->test(request, &is_done, status) || (is_done && self->start(request))))
            self->requests[i] = NULL; /* The peer has died. */
    }
}

static void *beat(void *object) {
    Pulse *self = object;
    pthread_mutex_lock(&self->mutex);
    while (self->is_running) {
        struct timespec due;
        clock_gettime(CLOCK_MONOTONIC, &due);
        due.tv_sec += (due.tv_nsec + TICK_NANOSECONDS) / 1000000000;
        due.tv_nsec = (due.tv_nsec + TICK_NANOSECONDS) % 1000000000;
        pthread_cond_timedwait(&self->stopping, &self->mutex, &due);
        answer(self);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

static PyObject *pulse_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    unsigned long start, test;
    PyObject *requests;
    if (!PyArg_ParseTuple(args, "kkO!", &start, &test, &PyList_Type, &requests)) return NULL;
    Pulse *self = (Pulse *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->start = (Start *)start;
    self->test = (Test *)test;
    find_file_requests((void *)test);
    self->count = PyList_GET_SIZE(requests);
    if (!(self->requests = PyMem_New(void *, (size_t)self->count))) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < self->count && !PyErr_Occurred(); i++)
        self->requests[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(requests, i));
    if (!PyErr_Occurred()) {
        pthread_condattr_t monotonic;
        pthread_condattr_init(&monotonic);
        pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
        pthread_cond_init(&self->stopping, &monotonic);
        pthread_mutex_init(&self->mutex, NULL);
        self->is_running = true;
        /* The second reference is the thread's. */
        if (!(errno = pthread_create(&self->thread, NULL, beat, self))) return Py_NewRef(self);
        PyErr_SetFromErrno(PyExc_OSError);
    }
    Py_DECREF(self);
    return NULL;
}

static PyObject *pulse_stop(PyObject *object, PyObject *unused) {
    Pulse *self = (Pulse *)object;
    if (!self->is_running) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&self->mutex);
    self->is_running = false;
    pthread_cond_signal(&self->stopping);
    pthread_mutex_unlock(&self->mutex);
    pthread_join(self->thread, NULL);
    Py_END_ALLOW_THREADS
    Py_DECREF(self);
    Py_RETURN_NONE;
}

static void pulse_dealloc(PyObject *self) {
    PyMem_Free(((Pulse *)self)->requests);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject PulseType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Pulse",
    .tp_basicsize = sizeof(Pulse),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = pulse_new,
    .tp_dealloc = pulse_dealloc,
    .tp_methods = (PyMethodDef[]){{"stop", pulse_stop, METH_NOARGS, NULL}, {0}},
};

typedef struct {
    double seconds;
    int code;
    char words[256];
} Ending;

static Ending watched, last;
static _Atomic uintptr_t watchdog; /* Only the latest one fires. */

static _Noreturn void end(const Ending *ending) {
    while (write(STDERR_FILENO, ending->words, strlen(ending->words)) < 0 && errno == EINTR) {}
    _exit(ending->code);
}

static void *watch(void *number) {
    /* Ticks are counted, so that time spent suspended is not. */
    for (double ticks = 0; watchdog == (uintptr_t)number; ticks++) {
        if (ticks >= watched.seconds * TICKS_PER_SECOND) end(&watched);
        nanosleep(&(struct timespec){0, TICK_NANOSECONDS}, NULL);
    }
    return NULL;
}

static int arm(Ending ending) {
    pthread_t thread;
    uintptr_t number = ++watchdog;
    watched = ending;
    if ((errno = pthread_create(&thread, NULL, watch, (void *)number))) return -1;
    return pthread_detach(thread);
}

static void after_python(void) {
    fflush(NULL);
    if (last.seconds <= 0) end(&last);
    arm(last);
}

static int read_ending(PyObject *args, Ending *ending) {
    const char *words;
    if (!PyArg_ParseTuple(args, "dis", &ending->seconds, &ending->code, &words)) return -1;
    snprintf(ending->words, sizeof ending->words, "%s", words);
    return 0;
}

static PyObject *exit_after(PyObject *module, PyObject *args) {
    Ending ending;
    if (read_ending(args, &ending)) return NULL;
    return arm(ending) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *exit_after_python(PyObject *module, PyObject *args) {
    if (read_ending(args, &last)) return NULL;
    if (Py_AtExit(after_python)) return PyErr_Format(PyExc_RuntimeError, "too many exit functions");
    Py_RETURN_NONE;
}

static PyObject *cancel_exit(PyObject *module, PyObject *unused) {
    watchdog++;
    Py_RETURN_NONE;
}

static PyObject *avoid_files(PyObject *module, PyObject *unused) {
    avoid_file_requests();
    Py_RETURN_NONE;
}

int add_watchers(PyObject *module) {
    static PyMethodDef functions[] = {
        {"avoid_files", avoid_files, METH_NOARGS, NULL},
        {"cancel_exit", cancel_exit, METH_NOARGS, NULL},
        {"exit_after", exit_after, METH_VARARGS, NULL},
        {"exit_after_python", exit_after_python, METH_VARARGS, NULL},
        {0},
    };
    return PyModule_AddType(module, &PulseType) || PyModule_AddFunctions(module, functions);
}
