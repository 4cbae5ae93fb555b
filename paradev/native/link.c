#include "link.h"

typedef struct {
    uint64_t number, fingerprint;
    uint64_t to_come; /* the bytes that `link_tell` has still to send, with this frame's */
} Header;

enum {
    PAYLOAD_START = 64, /* The header lies just before, and the bytes before that are not sent. */
    HEADER_START = PAYLOAD_START - sizeof(Header),
    LARGEST_PAYLOAD = 256 << 10, /* stays in the cache from being filled until it is sent */
    WINDOW_BYTES = 2 << 20,      /* how far a sender may run ahead, which bounds what MPI buffers */
    RECEIPTS_PER_LOOK = 64,      /* so that a long transfer that never waits still heeds a signal */
};

static const double LATE_SECONDS = 1e-3;

static Header *header_of(Frame *frame) { return (Header *)(frame->data + HEADER_START); }

static void unlock(Link *link) { release_gil(&link->unlocked); }

static void lock(Link *link) { retake_gil(&link->unlocked); }

static int status_of(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int lose(Link *link, int peer) {
    lock(link);
    status_of(PyObject_CallFunction(link->lose, "i", peer)); /* It always raises. */
    return -1;
}

static int heed_news(Link *link) {
    lock(link);
    if (!link->is_interrupted) return PyErr_CheckSignals();
    link->is_interrupted = false;
    return status_of(PyObject_CallNoArgs(link->check));
}

static PyObject *link_has_waited(PyObject *object, PyObject *unused) {
    Link *self = (Link *)object;
    Frame *frame = self->awaited ? self->awaited->first : NULL;
    if (!frame) Py_RETURN_TRUE;
    Py_BEGIN_ALLOW_THREADS
    wire_test(self->wire, frame);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(frame->state != POSTED);
}

/* Waits in Python, which takes naps and calls the check. With no frames, only that ends the wait. */
static int wait_long(Link *link, Frames *frames) {
    lock(link);
    link->awaited = frames;
    PyObject *is_over = frames ? PyObject_GetAttrString((PyObject *)link, "has_waited") : Py_NewRef(&PyBool_Type);
    return status_of(PyObject_CallFunction(link->wait_until, "NO", is_over, link->check));
}

static int await_first(Link *link, Frames *frames) {
    unlock(link);
    if (wire_await(link->wire, frames->first) == POSTED && wait_long(link, frames)) return -1;
    return frames->first->state == FAILED ? lose(link, frames->first->peer) : 0;
}

/* Frames cannot be withdrawn, so a late rank could complete a call that its peers have given up.
 * It looks for their word first. */
int link_begin(Link *link, uint64_t fingerprint) {
    link->number = link->sequence->number;
    link->fingerprint = fingerprint;
    PyObject *reading = PyObject_CallNoArgs(link->monotonic);
    if (!reading) return -1;
    double time = PyFloat_AsDouble(reading);
    Py_DECREF(reading);
    if (time - link->begun_at > LATE_SECONDS) link->is_interrupted = true;
    link->begun_at = time;
    return link->is_interrupted ? heed_news(link) : 0;
}

/* Sees the sends off, since they may only move while this rank polls. */
int link_finish(Link *link) {
    while (link->sends.first) {
        if (await_first(link, &link->sends)) return -1;
        stack_frame(&link->spares, pop_frame(&link->sends));
    }
    lock(link);
    return 0;
}

char *link_blank(Link *link) {
    if (!link->spares.first) {
        Frame *frame = new_frame(PAYLOAD_START + link->payload_bytes);
        if (!frame) return lock(link), PyErr_NoMemory(), NULL;
        stack_frame(&link->spares, frame);
    }
    return link->spares.first->data + PAYLOAD_START;
}

static int send_frame(Link *link, int peer, size_t bytes, size_t to_come) {
    Frame *frame = pop_frame(&link->spares);
    *header_of(frame) = (Header){link->number, link->fingerprint, to_come};
    push_frame(&link->sends, frame);
    unlock(link);
    FrameState state = wire_send(link->wire, frame, peer, link->contacts[peer].tag, HEADER_START, sizeof(Header) + bytes);
    while (link->sends.first && wire_test(link->wire, link->sends.first) == IDLE) stack_frame(&link->spares, pop_frame(&link->sends));
    return state == FAILED ? lose(link, peer) : 0;
}

int link_send(Link *link, int peer, size_t bytes) { return send_frame(link, peer, bytes, 0); }

int link_expect(Link *link, int peer, size_t frames) {
    Frames *receives = &link->contacts[peer].receives;
    while (receives->count < frames) {
        if (!link_blank(link)) return -1;
        Frame *frame = pop_frame(&link->spares);
        push_frame(receives, frame);
        unlock(link);
        wire_receive(link->wire, frame, peer, link->own_tag, HEADER_START, sizeof(Header) + link->payload_bytes);
        if (frame->state == FAILED) return lose(link, peer);
    }
    return 0;
}

const char *link_receive(Link *link, int peer) {
    Frames *receives = &link->contacts[peer].receives;
    if ((link->is_interrupted || ++link->receipts % RECEIPTS_PER_LOOK == 0) && heed_news(link)) return NULL;
    for (;;) {
        if (link_expect(link, peer, 1) || await_first(link, receives)) return NULL;
        const Header *header = header_of(receives->first);
        /* The peer has given this call up, and will say why. */
        if (header->number > link->number && wait_long(link, NULL)) return NULL;
        stack_frame(&link->spares, pop_frame(receives));
        if (header->number != link->number) continue;
        if (header->fingerprint == link->fingerprint) return (const char *)(header + 1);
        return lock(link), PyErr_SetNone(MismatchError), NULL;
    }
}

int link_tell(Link *link, int peer, const char *data, size_t bytes) {
    size_t done = 0;
    do {
        size_t length = least(bytes - done, link->payload_bytes);
        char *payload = link_blank(link);
        if (!payload) return -1;
        if (length) copy_bytes(payload, data + done, length);
        if (send_frame(link, peer, length, bytes - done)) return -1;
        done += length;
    } while (done < bytes);
    return 0;
}

int link_hear(Link *link, int peer, Carrier *carrier, size_t *filled) {
    for (;;) {
        const char *payload = link_receive(link, peer);
        if (!payload) return -1;
        size_t to_come = ((const Header *)payload - 1)->to_come, length = least(to_come, link->payload_bytes);
        if (*filled + to_come > carrier->room_bytes) {
            lock(link);
            if (!room_for_notes(carrier, *filled + to_come)) return -1;
        }
        if (length) copy_bytes(carrier->room + *filled, payload, length);
        *filled += length;
        if (length == to_come) return 0;
    }
}

static size_t frames_in(const Link *link, Range range) {
    return (length_of(range) + link->payload_bytes - 1) / link->payload_bytes;
}

static int send_inputs(Link *link, int peer, Range range) {
    for (size_t index = 0; index < frames_in(link, range); index++) {
        Range cut = piece_of(range, index, link->payload_bytes);
        char *payload = link_blank(link);
        if (!payload) return -1;
        copy_inputs(cut, payload);
        if (link_send(link, peer, length_of(cut))) return -1;
    }
    return 0;
}

static int receive_outputs(Link *link, int peer, Range range) {
    for (size_t index = 0; index < frames_in(link, range); index++) {
        Range cut = piece_of(range, index, link->payload_bytes);
        const char *payload = link_receive(link, peer);
        if (!payload) return -1;
        EACH_SPAN(span, cut) write_output(cut, span, payload + span.in_range);
    }
    return 0;
}

/* After each window but the last, the receiver asks for the next with an empty frame. */
int link_swap(Link *link, int dest, const Stream *sent, int source, const Stream *received) {
    size_t window = WINDOW_BYTES / link->payload_bytes * link->payload_bytes;
    for (size_t index = 0; index * window < most(sent->bytes, received->bytes); index++) {
        Range outgoing = piece_of(whole(sent), index, window), incoming = piece_of(whole(received), index, window);
        if (link_expect(link, source, frames_in(link, incoming)) || send_inputs(link, dest, outgoing) ||
            receive_outputs(link, source, incoming))
            return -1;
        if (incoming.stop < received->bytes && (!link_blank(link) || link_send(link, source, 0))) return -1;
        if (outgoing.stop < sent->bytes && !link_receive(link, dest)) return -1;
    }
    return 0;
}

static PyObject *link_abandon(PyObject *object, PyObject *unused) {
    Link *self = (Link *)object;
    wire_discard(self->wire, &self->sends);
    Py_RETURN_NONE;
}

static PyObject *link_interrupt(PyObject *self, PyObject *unused) {
    ((Link *)self)->is_interrupted = true;
    Py_RETURN_NONE;
}

static void discard_frames(Link *self) {
    wire_discard(self->wire, &self->sends);
    wire_discard(self->wire, &self->spares);
    for (int peer = 0; peer < self->contact_count; peer++) wire_discard(self->wire, &self->contacts[peer].receives);
}

static PyObject *link_close(PyObject *object, PyObject *dead) {
    Link *self = (Link *)object;
    for (int peer = 0; peer < self->contact_count; peer++) {
        Frame *frame = self->contacts[peer].receives.first;
        if (!frame || has_peer(dead, peer)) continue;
        Py_BEGIN_ALLOW_THREADS
        for (; frame; frame = frame->next) wire_cancel(self->wire, frame);
        Py_END_ALLOW_THREADS
    }
    discard_frames(self);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static bool read_tags(Link *self, PyObject *tags) {
    if (!(self->contacts = PyMem_Calloc((size_t)PyList_GET_SIZE(tags), sizeof(Contact)))) return PyErr_NoMemory(), false;
    self->contact_count = (int)PyList_GET_SIZE(tags);
    for (int peer = 0; peer < self->contact_count; peer++)
        if (!PyArg_Parse(PyList_GET_ITEM(tags, peer), "i", &self->contacts[peer].tag)) return false;
    return true;
}

static PyObject *link_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *wire, *sequence, *tags, *monotonic, *wait_until, *check, *on_loss;
    int own_tag;
    Py_ssize_t piece_bytes;
    if (!PyArg_ParseTuple(args, "O!O!O!inOOOO", &WireType, &wire, &SequenceType, &sequence, &PyList_Type, &tags, &own_tag,
                          &piece_bytes, &monotonic, &wait_until, &check, &on_loss))
        return NULL;
    if (piece_bytes <= PAYLOAD_START) return PyErr_Format(PyExc_ValueError, "no frame fits in %zd bytes", piece_bytes);
    Link *self = (Link *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->wire = (Wire *)Py_NewRef(wire);
    self->sequence = (Sequence *)Py_NewRef(sequence);
    self->monotonic = Py_NewRef(monotonic);
    self->wait_until = Py_NewRef(wait_until);
    self->check = Py_NewRef(check);
    self->lose = Py_NewRef(on_loss);
    self->own_tag = own_tag;
    self->payload_bytes = least((size_t)piece_bytes - PAYLOAD_START, LARGEST_PAYLOAD);
    if (!read_tags(self, tags)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int link_traverse(PyObject *object, visitproc visit, void *arg) {
    Link *self = (Link *)object;
    Py_VISIT(self->monotonic);
    Py_VISIT(self->wait_until);
    Py_VISIT(self->check);
    Py_VISIT(self->lose);
    return 0;
}

static void link_dealloc(PyObject *object) {
    Link *self = (Link *)object;
    PyObject_GC_UnTrack(object);
    discard_frames(self);
    PyMem_Free(self->contacts);
    Py_DECREF(self->wire);
    Py_DECREF(self->sequence);
    Py_DECREF(self->monotonic);
    Py_DECREF(self->wait_until);
    Py_DECREF(self->check);
    Py_DECREF(self->lose);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject LinkType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Link",
    .tp_basicsize = sizeof(Link),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = link_new,
    .tp_traverse = link_traverse,
    .tp_dealloc = link_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"has_waited", link_has_waited, METH_NOARGS, NULL},
        {"abandon", link_abandon, METH_NOARGS, NULL},
        {"interrupt", link_interrupt, METH_NOARGS, NULL},
        {"close", link_close, METH_O, NULL},
        {0},
    },
};
