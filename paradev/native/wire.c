#include "wire.h"

#include <sched.h>

#include "rounds.h"

enum { TESTS_BEFORE_TIMING = 16 };

/* A peer that has not answered by then may be waiting for this very core. */
static const double SELFISH_SECONDS = 5e-6;

/* Libraries differ only in their handles, which are ints in MPICH's family and else pointers. */
typedef int NarrowPost(void *data, int count, int type, int peer, int tag, int comm, void *request);
typedef int WidePost(void *data, int count, uintptr_t type, int peer, int tag, uintptr_t comm, void *request);
typedef int Test(void *request, int *is_done, void *status);
typedef int TestAny(int count, void *requests, int *index, int *is_done, void *status);
typedef int Cancel(void *request);
typedef max_align_t Status[8];

struct Wire {
    PyObject_HEAD
    unsigned long send, receive, test, test_any, cancel; /* the functions' addresses */
    unsigned long comm, byte_type;
    int has_narrow_handles;
    double busy_seconds;
    bool is_crowded;
    Frames orphans; /* discarded while their requests were posted */
};

Frame *new_frame(size_t bytes) {
    size_t unit = _Alignof(Frame);
    Frame *frame = aligned_alloc(unit, sizeof(Frame) + (bytes + unit - 1) / unit * unit);
    if (frame) frame->state = IDLE;
    return frame;
}

bool is_worth_spinning(const Wire *wire) { return wire->busy_seconds > 0; }

static FrameState post_with(const Wire *wire, unsigned long function, Frame *frame, int peer, int tag, size_t start, size_t bytes) {
    char *data = frame->data + start;
    void *request = &frame->request;
    int error = wire->has_narrow_handles
                    ? ((NarrowPost *)function)(data, (int)bytes, (int)wire->byte_type, peer, tag, (int)wire->comm, request)
                    : ((WidePost *)function)(data, (int)bytes, wire->byte_type, peer, tag, wire->comm, request);
    frame->peer = peer;
    return frame->state = error ? FAILED : POSTED;
}

FrameState wire_send(const Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes) {
    return post_with(wire, wire->send, frame, peer, tag, start, bytes);
}

FrameState wire_receive(const Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes) {
    return post_with(wire, wire->receive, frame, peer, tag, start, bytes);
}

FrameState wire_test(const Wire *wire, Frame *frame) {
    Status status;
    int is_done;
    if (frame->state != POSTED) return frame->state;
    int error = ((Test *)wire->test)(&frame->request, &is_done, status);
    return frame->state = error ? FAILED : is_done ? IDLE : POSTED;
}

FrameState wire_await(const Wire *wire, Frame *frame) {
    if (!is_worth_spinning(wire)) return wire_test(wire, frame);
    for (int spins = wire->is_crowded ? 1 : TESTS_BEFORE_TIMING; spins > 0; spins--)
        if (wire_test(wire, frame) != POSTED) return frame->state;
    for (double start = now(), waited; wire_test(wire, frame) == POSTED && (waited = now() - start) < wire->busy_seconds;)
        if (wire->is_crowded || waited > SELFISH_SECONDS) sched_yield();
    return frame->state;
}

void wire_cancel(const Wire *wire, Frame *frame) {
    if (frame->state == POSTED) ((Cancel *)wire->cancel)(&frame->request);
    wire_test(wire, frame);
}

bool wire_test_any(const Wire *wire, Frame **frames, int count) {
    size_t width = wire->has_narrow_handles ? sizeof(int) : sizeof(uintptr_t);
    uintptr_t room[count];
    char *requests = (char *)room;
    Status status;
    int found = -1, is_done;
    for (int i = 0; i < count; i++) memcpy(requests + i * width, &frames[i]->request, width);
    int error = ((TestAny *)wire->test_any)(count, requests, &found, &is_done, status);
    if (!error && is_done) frames[found]->state = IDLE;
    /* A library may name no request that has failed, and only free it, or free several. */
    for (int i = 0; error && i < count; i++)
        if (i == found || memcmp(requests + i * width, &frames[i]->request, width)) frames[i]->state = FAILED;
    return !error;
}

/* Nothing says when MPI is done with the buffer of a request that has failed, so that is kept. */
void wire_discard(Wire *wire, Frames *frames) {
    for (Frame *frame; (frame = pop_frame(frames));) {
        if (frame->state == IDLE) free(frame);
        else if (frame->state == POSTED) push_frame(&wire->orphans, frame);
    }
}

static int with_peer(int (*function)(PyObject *, PyObject *), PyObject *peers, int peer) {
    PyObject *number = PyLong_FromLong(peer);
    int answer = number ? function(peers, number) : -1;
    Py_XDECREF(number);
    return answer;
}

int has_peer(PyObject *peers, int peer) { return with_peer(PySet_Contains, peers, peer); }

int add_peer(PyObject *peers, int peer) { return with_peer(PySet_Add, peers, peer); }

static PyObject *wire_reap(PyObject *object, PyObject *dead) {
    Wire *self = (Wire *)object;
    Frames tested = {0};
    for (size_t left = self->orphans.count; left > 0; left--) {
        int is_dead = has_peer(dead, self->orphans.first->peer);
        if (is_dead < 0) break;
        Frame *frame = pop_frame(&self->orphans);
        if (is_dead) continue;
        Py_BEGIN_ALLOW_THREADS
        wire_test(self, frame);
        Py_END_ALLOW_THREADS
        push_frame(&tested, frame);
    }
    wire_discard(self, &tested);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *wire_has_orphans(PyObject *self, void *unused) { return PyBool_FromLong(((Wire *)self)->orphans.count > 0); }

static PyObject *wire_note_crowding(PyObject *self, PyObject *is_crowded) {
    ((Wire *)self)->is_crowded = is_crowded == Py_True;
    Py_RETURN_NONE;
}

static PyObject *wire_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Wire *self = (Wire *)type->tp_alloc(type, 0);
    if (self && !PyArg_ParseTuple(args, "(kkkkk)kkpd", &self->send, &self->receive, &self->test, &self->test_any,
                                  &self->cancel, &self->comm, &self->byte_type, &self->has_narrow_handles, &self->busy_seconds))
        Py_CLEAR(self);
    return (PyObject *)self;
}

PyTypeObject WireType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Wire",
    .tp_basicsize = sizeof(Wire),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = wire_new,
    .tp_methods = (PyMethodDef[]){
        {"reap", wire_reap, METH_O, NULL},
        {"note_crowding", wire_note_crowding, METH_O, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"has_orphans", wire_has_orphans, NULL, NULL, NULL}, {0}},
};
