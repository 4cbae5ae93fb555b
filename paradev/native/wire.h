/* MPI's point-to-point calls, made through pointers so that the extension links against no MPI.
 *
 * MPI only ever touches frames, which are our own memory, so whoever waits for one may give up at
 * any point. Each function is entered and left with the GIL, and lets go of it while MPI runs: a
 * library may hold a lock of its own while another thread's callback waits for the GIL.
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
    _Alignas(64) char data[];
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

/* NULL if there is none. */
static inline Frame *pop_frame(Frames *frames) {
    Frame *frame = frames->first;
    if (frame) frames->first = frame->next, frames->count--;
    return frame;
}

typedef struct Wire Wire;

extern PyTypeObject WireType;

/* Whether a Python set has a peer. -1 with an exception. */
int has_peer(PyObject *peers, int peer);

/* NULL with an exception. */
Frame *new_frame(size_t bytes);

/* These post a request for some of a frame's bytes, and give the frame's state. */
FrameState wire_send(Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes);
FrameState wire_receive(Wire *wire, Frame *frame, int peer, int tag, size_t start, size_t bytes);

FrameState wire_test(Wire *wire, Frame *frame);

/* Tests a frame for as long as it is worth keeping a core busy. */
FrameState wire_await(Wire *wire, Frame *frame);

/* Frees frames, each as soon as MPI is done with it. Calls no MPI, and so keeps the GIL. */
void wire_discard(Wire *wire, Frames *frames);

/* Withdraws the receives of a live peer, and discards them. */
void wire_cancel(Wire *wire, Frames *frames);
