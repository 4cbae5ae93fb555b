/* Where the guard's layer meets Python. See guard.h. */
#include "guard.h"

#include <dlfcn.h>

#include "imports.h"

Mpi mpi;
Table communicators, requests, messages, loose_ends;
_Atomic size_t owned_count;

static const void *inside_mpi4py;
static PyObject *make_watcher, *own_error_type;

/* mpi4py knows only error codes, so an exception waits here until it raises one for the code. */
static _Thread_local PyObject *raised;

/* The exception that is leaving mpi4py while MPI may still use its buffers. It is only compared. */
static PyObject *unwinding;

static int hold_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    Py_XSETREF(raised, value);
    return RAISED;
}

static void hook_PyErr_SetObject(PyObject *type, PyObject *value) {
    PyObject *exception = raised;
    if (!exception) return PyErr_SetObject(type, value);
    raised = NULL;
    unwinding = requests.count ? exception : NULL;
    PyErr_Restore(Py_NewRef(Py_TYPE(exception)), exception, PyException_GetTraceback(exception));
}

static bool is_unwinding(void) {
    PyObject *type, *value, *traceback;
    if (!unwinding || !PyErr_Occurred()) return false;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_Restore(type, value, traceback);
    return value == unwinding;
}

/* mpi4py takes a call that has failed to be over, and would free its pickle or let go of its array.
 * But a send cannot be withdrawn. So whatever it drops on its way out is kept for good. */
static void hook_Py_Dealloc(PyObject *object) {
    if (is_unwinding()) Py_SET_REFCNT(object, 1);
    else _Py_Dealloc(object);
}

/* The stable ABI calls this instead, from Python 3.12 on. */
static void hook_Py_DecRef(PyObject *object) {
    if (!is_unwinding()) Py_DECREF(object);
}

static PyObject *as_tuple(const Operation *op, PyObject *owner) {
    return Py_BuildValue("kiliiO", (unsigned long)op->handle, op->role, op->cover, op->rank, op->tag, owner ? owner : Py_None);
}

static PyObject *operations_of(const Wait *wait) {
    PyObject *list = PyList_New(wait->requests ? wait->count : 1);
    for (int i = 0; list && i < PyList_GET_SIZE(list); i++) {
        Operation op = wait->requests ? (Operation){.handle = handle_at(wait->requests, i)} : wait->op;
        if (wait->requests) recall(&requests, op.handle, &op);
        PyObject *item = as_tuple(&op, op.owner);
        if (item) PyList_SET_ITEM(list, i, item);
        else Py_CLEAR(list);
    }
    return list;
}

/* Gives whether the method's answer is true. The watcher polls too, and is not to be asked about that. */
static int call_watcher(Wait *wait, const char *method, int error) {
    static _Thread_local bool is_watching;
    if (!Py_IsInitialized()) return false; /* A daemon thread has outlived Python. */
    if (is_watching && !wait->polls) return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool was_watching = is_watching;
    is_watching = true;
    if (!wait->watcher) wait->watcher = PyObject_CallFunction(make_watcher, "sN", wait->call, operations_of(wait));
    PyObject *result = wait->watcher ? PyObject_CallMethod(wait->watcher, method, error ? "i" : NULL, error) : NULL;
    is_watching = was_watching;
    int answer = result ? result == Py_True : hold_exception();
    Py_XDECREF(result);
    PyGILState_Release(state);
    return answer;
}

int consult(Wait *wait, int error) { return call_watcher(wait, error ? "explain" : "check", error) == RAISED ? RAISED : error; }

int glance(Wait *poll) { return call_watcher(poll, "glance", 0); }

int ask_owner(const Operation *op, const char *method) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(op->owner, method, NULL);
    int answer = result ? result == Py_True : hold_exception();
    Py_XDECREF(result);
    PyGILState_Release(state);
    return answer;
}

int raise_no_memory(void) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyErr_NoMemory();
    hold_exception();
    PyGILState_Release(state);
    return RAISED;
}

void release(PyObject *object) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *held = raised; /* A finaliser may call mpi4py. */
    raised = NULL;
    Py_DECREF(object);
    raised = held;
    PyGILState_Release(state);
}

bool drop_own_error(void) {
    PyObject *exception = raised;
    if (!exception || !PyObject_TypeCheck(exception, (PyTypeObject *)own_error_type)) return false;
    raised = NULL;
    release(exception);
    return true;
}

/* Finds the function in the form in which mpi4py calls it, or NULL if the library is too old. */
static void *find(void *library, const char *stem, char *name, size_t room) {
    snprintf(name, room, "MPI_%s_c", stem);
    void *function = mpi.has_large_counts ? dlsym(library, name) : NULL;
    if (function) return function;
    snprintf(name, room, "MPI_%s", stem);
    return dlsym(library, name);
}

static void install_hooks(void *library, const Hook *hooks, bool redirects) {
    char name[64];
    for (const Hook *hook = hooks; hook->name; hook++) {
        void *function = find(library, hook->name, name, sizeof name);
        if (hook->original) memcpy(hook->original, &function, sizeof function);
        if (redirects && function && hook->hook) redirect_import(inside_mpi4py, name, hook->hook);
    }
}

static PyObject *guard_mpi4py(PyObject *module, PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "sOOp(iii)ikkd", &path, &make_watcher, &own_error_type, &mpi.has_narrow_handles, &mpi.any_source,
                          &mpi.any_tag, &mpi.no_rank, &mpi.source_offset, &mpi.packed_type, &mpi.stand_in, &mpi.selfish_seconds))
        return NULL;
    Py_INCREF(make_watcher), Py_INCREF(own_error_type);
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    inside_mpi4py = library ? dlsym(library, "PyInit_MPI") : NULL;
    if (!redirect_import(inside_mpi4py, "MPI_Test", NULL) || !redirect_import(inside_mpi4py, "PyErr_SetObject", hook_PyErr_SetObject))
        Py_RETURN_FALSE;
    if (!(redirect_import(inside_mpi4py, "_Py_Dealloc", hook_Py_Dealloc) | redirect_import(inside_mpi4py, "_Py_DecRef", hook_Py_DecRef)))
        Py_RETURN_FALSE;
    mpi.has_large_counts = dlsym(library, "MPI_Send_c") && redirect_import(inside_mpi4py, "MPI_Send_c", NULL);
    /* Another thread may call a hook as soon as it is in place, so all addresses are found first. */
    for (int redirects = 0; redirects < 2; redirects++) {
        install_hooks(library, wait_hooks, redirects);
        install_hooks(library, call_hooks, redirects);
    }
    Py_RETURN_TRUE;
}

static PyObject *cover_communicator(PyObject *module, PyObject *args) {
    Operation op = {0};
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "kly#", &op.handle, &op.cover, &op.members, &bytes)) return NULL;
    op.handle = normal_handle(op.handle), op.size = (int)((size_t)bytes / sizeof(int));
    if (op.cover) remember(&communicators, &op);
    else forget(&communicators, op.handle, &op);
    Py_RETURN_NONE;
}

static PyObject *own_request(PyObject *module, PyObject *args) {
    Operation op = {.rank = -1}, old;
    if (!PyArg_ParseTuple(args, "kiOz", &op.handle, &op.role, &op.owner, &op.name)) return NULL;
    op.handle = normal_handle(op.handle);
    if (!recall(&requests, op.handle, &old) || !old.owner) owned_count++;
    Py_INCREF(op.owner);
    remember(&requests, &op);
    Py_RETURN_NONE;
}

static PyObject *list_of(Table *table) {
    size_t room = table->count;
    Operation *ops = PyMem_New(Operation, room + 1);
    if (!ops) return PyErr_NoMemory();
    PyObject *list = PyList_New((Py_ssize_t)list_table(table, ops, room));
    for (Py_ssize_t i = 0; list && i < PyList_GET_SIZE(list); i++) {
        PyObject *item = as_tuple(&ops[i], NULL); /* Another thread may be releasing the owner. */
        if (item) PyList_SET_ITEM(list, i, item);
        else Py_CLEAR(list);
    }
    PyMem_Free(ops);
    return list;
}

static PyObject *known_requests(PyObject *module, PyObject *unused) { return list_of(&requests); }

static PyObject *known_loose_ends(PyObject *module, PyObject *unused) { return list_of(&loose_ends); }

static PyObject *is_request_done(PyObject *module, PyObject *handle) {
    Status status;
    int is_done;
    Word request = (Word)PyLong_AsVoidPtr(handle);
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (mpi.Request_get_status(request, &is_done, status)) is_done = true;
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_done);
}

static PyObject *unseen_library(PyObject *module, PyObject *unused) { return Py_BuildValue("z", other_mpi_user(inside_mpi4py)); }

static PyObject *stop_other_waits(PyObject *module, PyObject *unused) {
    finalising_thread = PyThread_get_thread_ident();
    Py_RETURN_NONE;
}

int add_guard(PyObject *module) {
    static PyMethodDef functions[] = {
        {"guard_mpi4py", guard_mpi4py, METH_VARARGS, NULL},
        {"cover_communicator", cover_communicator, METH_VARARGS, NULL},
        {"own_request", own_request, METH_VARARGS, NULL},
        {"known_requests", known_requests, METH_NOARGS, NULL},
        {"known_loose_ends", known_loose_ends, METH_NOARGS, NULL},
        {"is_request_done", is_request_done, METH_O, NULL},
        {"unseen_library", unseen_library, METH_NOARGS, NULL},
        {"stop_other_waits", stop_other_waits, METH_NOARGS, NULL},
        {0},
    };
    return PyModule_AddFunctions(module, functions);
}
