#include "wire.h"

#include <sched.h>

#include "rounds.h"

enum { SPINS = 100 };

/* Libraries differ only in their handles, which are ints in MPICH's family and else pointers. */
typedef int NarrowPost(void *data, int count, int type, int peer, int tag, int comm, void *request);
typedef int WidePost(void *data, int count, uintptr_t type, int peer, int tag, uintptr_t comm, void *request);
typedef int Test(void *request, int *is_done, void *status);
typedef int Cancel(void *request);

struct Wire {
    PyObject_HEAD
    unsigned long send, receive, test, cancel; /* the functions' addresses */
    unsigned long comm, byte_type;
    int has_narrow_handles;
    double busy_seconds;
    bool is_crowded;
    Frames orphans; /* discarded while their requests were posted */
};

int has_peer(PyObject *peers, int peer) {
    PyObject *number = PyLong_FromLong(peer);
    int answer = number ? PySet_Contains(peers, number) : -1;
    Py_XDECREF(number);
    return answer;
}

Frame *new_frame(size_t bytes) {
    Frame *frame = aligned_alloc(_Alignof(Frame), sizeof(Frame) + (bytes + 63) / 64 * 64);
    if (!frame) return PyErr_NoMemory(), NULL;
    frame->state = IDLE;
    return frame;
}

static void post_with(const Wire *wire, unsigned long function, Frame *frame, int peer, int tag, size_t start, size_t bytes) {
    char *data = frame->data + start;
    int error = wire->has_narrow_handles
                    ? ((NarrowPost *)function)(data, (int)bytes, (int)wire->byte_type, peer, tag, (int)wire->comm, &frame->request)
                    : ((WidePost *)function)(data, (int)bytes, wire->byte_type, peer, tag, wire->comm, &frame->request);
    frame->peer = peer;
    frame->state = error ? FAILED : POSTED;
}

static FrameState test(const Wire *wire, Frame *frame) {
    max_align_t status[16];
    int is_done;
    if (frame->state != POSTED) return frame->state;
    return frame->state = ((Test *)wire->test)(&frame->request, &is_done, status) ? FAILED : is_done ? IDLE : POSTED;
}

FrameState wire_send(Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes) {
    Py_BEGIN_ALLOW_THREADS
    post_with(wire, wire->send, frame, peer, tag, start, bytes);
    test(wire, frame); /* A small message has left already. */
    Py_END_ALLOW_THREADS
    return frame->state;
}

FrameState wire_receive(Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes) {
    Py_BEGIN_ALLOW_THREADS
    post_with(wire, wire->receive, frame, peer, tag, start, bytes);
    Py_END_ALLOW_THREADS
    return frame->state;
}

FrameState wire_test(Wire *wire, Frame *frame) {
    if (frame->state != POSTED) return frame->state;
    Py_BEGIN_ALLOW_THREADS
    test(wire, frame);
    Py_END_ALLOW_THREADS
    return frame->state;
}

FrameState wire_await(Wire *wire, Frame *frame) {
    if (frame->state != POSTED || !wire->busy_seconds) return wire_test(wire, frame);
    Py_BEGIN_ALLOW_THREADS
    for (int spins = wire->is_crowded ? 1 : SPINS; spins > 0 && test(wire, frame) == POSTED;) spins--;
    if (frame->state == POSTED)
        for (double until = now() + wire->busy_seconds; test(wire, frame) == POSTED && now() < until;) sched_yield();
    Py_END_ALLOW_THREADS
    return frame->state;
}

/* Nothing says when MPI is done with the buffer of a request that has failed, so that is kept. */
void wire_discard(Wire *wire, Frames *frames) {
    for (Frame *frame; (frame = pop_frame(frames));) {
        if (frame->state == IDLE) free(frame);
        else if (frame->state == POSTED) push_frame(&wire->orphans, frame);
    }
}

void wire_cancel(Wire *wire, Frames *frames) {
    Py_BEGIN_ALLOW_THREADS
    for (Frame *frame = frames->first; frame; frame = frame->next)
        if (frame->state == POSTED) ((Cancel *)wire->cancel)(&frame->request);
    Py_END_ALLOW_THREADS
    wire_discard(wire, frames);
}

static PyObject *wire_reap(PyObject *object, PyObject *dead) {
    Wire *self = (Wire *)object;
    Frames tested = {0};
    for (size_t left = self->orphans.count; left > 0; left--) {
        int is_dead = has_peer(dead, self->orphans.first->peer);
        if (is_dead < 0) break;
        Frame *frame = pop_frame(&self->orphans);
        if (is_dead) continue;
        wire_test(self, frame);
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
    if (self && !PyArg_ParseTuple(args, "(kkkk)kkpd", &self->send, &self->receive, &self->test, &self->cancel, &self->comm,
                                  &self->byte_type, &self->has_narrow_handles, &self->busy_seconds))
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
