/* Blocks that no signal handler can break into, and a lock whose blocks are such.
 *
 * A handler can raise between any two calls of the main thread, which would leave a message half
 * handled, and on Python 3.14 also between taking a lock and entering its block. CPython has no
 * call that defers handlers, and swapping them all costs system calls. But it runs them only on the
 * thread that its runtime names as the main one. So a shield takes that name away, and runs what
 * has come in the meantime when it puts it back.
 *
 * That field is private. It is only ever written after it has been seen to hold this thread's id.
 */
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <internal/pycore_runtime.h>

#include <sched.h>
#include <stdatomic.h>

#include "shield.h"

/* A block also gets room for its own calls, so that it cannot end in a RecursionError. */
enum { SPARE_FRAMES = 100 };
#if PY_VERSION_HEX >= 0x030C0000
#define FRAMES_LEFT py_recursion_remaining
#else
#define FRAMES_LEFT recursion_remaining
#endif

static _Thread_local long depth;
static _Thread_local int is_main;

static void defer_handlers(void) {
    is_main = _PyRuntime.main_thread == PyThread_get_thread_ident();
    if (is_main) _PyRuntime.main_thread = 0;
}

static int run_handlers(void) {
    if (!is_main) return 0;
    _PyRuntime.main_thread = PyThread_get_thread_ident();
    return PyErr_CheckSignals();
}

static PyObject *shield_enter(PyObject *self, PyObject *unused) {
    if (!depth++) {
        defer_handlers();
        PyThreadState_Get()->FRAMES_LEFT += SPARE_FRAMES;
    }
    Py_RETURN_NONE;
}

static PyObject *shield_exit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!--depth) {
        PyThreadState_Get()->FRAMES_LEFT -= SPARE_FRAMES;
        if (run_handlers()) return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *shield_admit(PyObject *self, PyObject *unused) {
    long outer = depth;
    if (!outer) Py_RETURN_NONE;
    depth = 0;
    int failed = run_handlers();
    depth = outer;
    defer_handlers();
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *shield_is_up(PyObject *self, void *unused) { return PyBool_FromLong(depth); }

PyTypeObject ShieldType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Shield",
    .tp_basicsize = sizeof(PyObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", shield_enter, METH_NOARGS, NULL},
        {"__exit__", _PyCFunction_CAST(shield_exit), METH_FASTCALL, NULL},
        {"admit", shield_admit, METH_NOARGS, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"is_up", shield_is_up, NULL, NULL, NULL}, {0}},
};

typedef struct {
    PyObject_HEAD
    PyThread_type_lock lock;
    _Atomic unsigned long owner;
    unsigned long count;
    unsigned long arrivals, admissions; /* of the threads that have had to wait */
} Lock;

bool is_held_elsewhere(PyObject *lock) {
    unsigned long owner = ((Lock *)lock)->owner;
    return owner && owner != PyThread_get_thread_ident();
}

bool is_held_here(PyObject *lock) { return ((Lock *)lock)->owner == PyThread_get_thread_ident(); }

static void acquire(Lock *self) {
    unsigned long thread = PyThread_get_thread_ident();
    if (self->owner != thread && !PyThread_acquire_lock(self->lock, NOWAIT_LOCK)) {
        self->arrivals++;
        Py_BEGIN_ALLOW_THREADS
        PyThread_acquire_lock(self->lock, WAIT_LOCK);
        Py_END_ALLOW_THREADS
        self->admissions++;
    }
    atomic_store_explicit(&self->owner, thread, memory_order_relaxed);
    self->count++;
}

/* Native code may be back for the lock before a waiting thread has woken, so it lets that go first. */
void take_lock(PyObject *lock) {
    Lock *self = (Lock *)lock;
    while (self->admissions != self->arrivals && !self->owner) {
        Py_BEGIN_ALLOW_THREADS
        sched_yield();
        Py_END_ALLOW_THREADS
    }
    acquire(self);
}

void release_lock(PyObject *lock) {
    Lock *self = (Lock *)lock;
    if (--self->count) return;
    atomic_store_explicit(&self->owner, 0, memory_order_relaxed);
    PyThread_release_lock(self->lock);
}

static PyObject *lock_enter(PyObject *self, PyObject *unused) {
    acquire((Lock *)self);
    return shield_enter(NULL, NULL);
}

static PyObject *lock_exit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    release_lock(self);
    return shield_exit(NULL, args, count);
}

static PyObject *lock_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Lock *self = (Lock *)type->tp_alloc(type, 0);
    if (self && !(self->lock = PyThread_allocate_lock())) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void lock_dealloc(PyObject *self) {
    if (((Lock *)self)->lock) PyThread_free_lock(((Lock *)self)->lock);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject LockType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Lock",
    .tp_basicsize = sizeof(Lock),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = lock_new,
    .tp_dealloc = lock_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"__enter__", lock_enter, METH_NOARGS, NULL},
        {"__exit__", _PyCFunction_CAST(lock_exit), METH_FASTCALL, NULL},
        {0},
    },
};
