/* MPI's point-to-point calls, made through pointers so that the extension links against no MPI.
 *
 * MPI only ever touches frames, which are our own memory, so whoever waits for one may give up at
 * any point. What calls MPI must run without the GIL, since a library may hold a lock of its
 * own while another thread's callback waits for it.
 */
#pragma once

#include "arrays.h"

typedef enum { IDLE, POSTED, FAILED } FrameState;

/* A buffer and its request. MPI fails a request when the peer has died. */
typedef struct Frame {
    struct Frame *next;
    FrameState state;
    int peer;
    uintptr_t request; /* room for any library's handle */
    _Alignas(128) char data[];
} Frame;

typedef struct {
    Frame *first, *last;
    size_t count;
} Frames;

static inline void push_frame(Frames *frames, Frame *frame) {
    frame->next = NULL;
    *(frames->count++ ? &frames->last->next : &frames->first) = frame;
    frames->last = frame;
}

/* For spares: the frame that was freed last is the next to be used, since it is still in the cache. */
static inline void stack_frame(Frames *frames, Frame *frame) {
    frame->next = frames->first;
    frames->first = frame;
    if (!frames->count++) frames->last = frame;
}

/* NULL if there is none. */
static inline Frame *pop_frame(Frames *frames) {
    Frame *frame = frames->first;
    if (frame) frames->first = frame->next, frames->count--;
    return frame;
}

typedef struct Wire Wire;

extern PyTypeObject WireType;

/* NULL without memory. It needs no GIL, and sets no exception. */
Frame *new_frame(size_t bytes);

/* Whether it is worth waiting in native code. In a simulation, no peer runs meanwhile. */
bool is_worth_spinning(const Wire *wire);

/* These call MPI. The first two post a request for some of a frame's bytes. */
FrameState wire_send(const Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes);
FrameState wire_receive(const Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes);
FrameState wire_test(const Wire *wire, Frame *frame);
FrameState wire_await(const Wire *wire, Frame *frame); /* for as long as a core should be kept busy */
void wire_cancel(const Wire *wire, Frame *frame);

/* Tests many posted frames in one call of MPI. False if that fails, perhaps without saying for which. */
bool wire_test_any(const Wire *wire, Frame **frames, int count);

/* The rest need the GIL. This frees frames, each as soon as MPI is done with it. */
void wire_discard(Wire *wire, Frames *frames);

/* For Python's sets of peers. -1 with an exception. */
int has_peer(PyObject *peers, int peer);
int add_peer(PyObject *peers, int peer);
