#include "envelopes.h"

#include "ranges.h"
#include "wire.h"

enum {
    LEAST_COST = 1024,      /* of a record in the window, which so holds a bounded number of frames */
    EAGER_BYTES = 4000,     /* what every MPI sends with no more help from the sender */
    SMALL_BYTES = 1280,     /* of the frames that are kept for small records */
    MOST_SPARES = 16,       /* of each of the two sizes */
    MOST_RECORDS = 4096, /* that one `find` takes in, so that a flood cannot keep the hub's lock */
};

/* What `find` gives in place of a peer. */
enum { NOBODY = -1, NEW_FAILURE = -2, ONLY_LETTERS = -3 };

typedef struct {
    Frame *incoming;
    enum { DEAF, LISTENING, CUT } state; /* It is deaf while a message's body comes in. */
    bool has_failed;
    Frames unposted, posted;
    size_t cost; /* of those two */
    uint32_t sent;
} Box;

struct Envelopes {
    PyObject_HEAD
    Wire *wire;
    PyObject *broken;
    Box *boxes; /* by peer */
    int size, tag;
    int turn; /* where the next search for an envelope begins, so that no peer starves */
    size_t frame_bytes, record_bytes;
    Frames small_spares, whole_spares;
    Frame *reserved, *last_resort; /* The second is for a record that voids its letter. */
    Frames **trays; /* by address, then by peer. NULL where nobody listens. */
    size_t address_count;
    bool has_backlog, has_new_failure;
};

/* A cell's stamp is its address plus 1. Python's envelopes begin with 0. */
static Cell *cell_of(Frame *frame) { return (Cell *)frame->data; }

static size_t bytes_of(Frame *frame) { return offsetof(Cell, content) + cell_of(frame)->bytes; }

static size_t cost_of(Frame *frame) { return most(bytes_of(frame), LEAST_COST); }

/* A record that would fill little of a whole frame gets a smaller one, since many may pile up. */
static bool takes_whole_frame(const Envelopes *self, size_t bytes) { return bytes > self->frame_bytes / 8; }

/* NULL for the sizes between, which are not kept. */
static Frames *spares_for(Envelopes *self, size_t bytes) {
    return bytes <= SMALL_BYTES ? &self->small_spares : takes_whole_frame(self, bytes) ? &self->whole_spares : NULL;
}

static Frame *frame_for(Envelopes *self, size_t bytes) {
    Frames *spares = spares_for(self, bytes);
    if (spares && spares->first) return pop_frame(spares);
    return new_frame(takes_whole_frame(self, bytes) ? self->frame_bytes : most(bytes, SMALL_BYTES));
}

static void recycle(Envelopes *self, Frame *frame) {
    Frames *spares = spares_for(self, bytes_of(frame));
    if (spares && spares->count < MOST_SPARES) stack_frame(spares, frame);
    else free(frame);
}

static void free_frames(Frames *frames) {
    while (frames->first) free(pop_frame(frames));
}

static void fail(Envelopes *self, Box *box) { box->has_failed = self->has_new_failure = true; }

size_t longest_envelope(const Envelopes *self) { return self->record_bytes; }

static Box *box_on(const Way *way) { return &way->envelopes->boxes[way->peer]; }

bool is_cut_off(const Way *way) { return box_on(way)->state == CUT || box_on(way)->has_failed; }

uint32_t envelopes_sent(const Way *way) { return box_on(way)->sent; }

bool needs_polling(const Way *way) { return box_on(way)->cost > EAGER_BYTES && !is_cut_off(way); }

/* Sending */

char *reserve_envelope(const Way *way, size_t bytes, bool may_pile_up) {
    Envelopes *self = way->envelopes;
    if (box_on(way)->cost >= WINDOW_BYTES && !may_pile_up) return NULL;
    if (!self->last_resort && !(self->last_resort = frame_for(self, 0))) return NULL;
    self->reserved = frame_for(self, offsetof(Cell, content) + bytes);
    return self->reserved ? cell_of(self->reserved)->content : NULL;
}

void publish_envelope(const Way *way, int kind, size_t bytes) {
    Envelopes *self = way->envelopes;
    Box *box = box_on(way);
    Frame **source = self->reserved ? &self->reserved : &self->last_resort, *frame = *source;
    *source = NULL;
    Cell *cell = cell_of(frame);
    atomic_init(&cell->stamp, (uint32_t)way->address + 1);
    cell->bytes = (uint32_t)bytes, cell->kind = (uint32_t)kind;
    push_frame(&box->unposted, frame);
    box->cost += cost_of(frame);
}

bool push_envelopes(const Way *way) {
    Envelopes *self = way->envelopes;
    Box *box = box_on(way);
    uint32_t before = box->sent;
    while (box->unposted.first && !is_cut_off(way)) {
        Frame *frame = pop_frame(&box->unposted);
        push_frame(&box->posted, frame);
        if (wire_send(self->wire, frame, way->peer, self->tag, 0, bytes_of(frame)) == FAILED) fail(self, box);
    }
    while (box->posted.first && !is_cut_off(way) && wire_test(self->wire, box->posted.first) != POSTED) {
        if (box->posted.first->state == FAILED) return fail(self, box), false;
        box->cost -= cost_of(box->posted.first), box->sent++;
        recycle(self, pop_frame(&box->posted));
    }
    return box->sent != before;
}

/* Receiving */

static Frames *tray_of(const Envelopes *self, size_t address, int peer) {
    return address < self->address_count && self->trays[address] ? &self->trays[address][peer] : NULL;
}

Cell *peek_envelope(const Way *way) {
    Frames *tray = tray_of(way->envelopes, (size_t)way->address, way->peer);
    return tray && tray->first ? cell_of(tray->first) : NULL;
}

void consume_envelope(const Way *way) {
    recycle(way->envelopes, pop_frame(tray_of(way->envelopes, (size_t)way->address, way->peer)));
}

static void listen_to(Envelopes *self, int peer) {
    Box *box = &self->boxes[peer];
    box->state = LISTENING;
    self->turn = peer + 1;
    if (wire_receive(self->wire, box->incoming, peer, self->tag, 0, self->frame_bytes) == FAILED) fail(self, box);
}

/* Moves the record that has come to its tray, or drops it if there is none. False without memory. */
static bool put_in_tray(Envelopes *self, int peer) {
    Box *box = &self->boxes[peer];
    Frames *tray = tray_of(self, cell_of(box->incoming)->stamp - 1, peer);
    if (tray) {
        size_t bytes = bytes_of(box->incoming);
        Frame *frame = frame_for(self, bytes);
        if (!frame) return false;
        if (takes_whole_frame(self, bytes)) {
            push_frame(tray, box->incoming);
            box->incoming = frame;
        } else {
            memcpy(frame->data, box->incoming->data, bytes);
            push_frame(tray, frame);
        }
    }
    listen_to(self, peer);
    return true;
}

static bool is_listening(const Box *box) { return box->state == LISTENING && box->incoming->state != FAILED; }

/* A peer whose envelope has come and has not been dealt with. */
static int first_arrival(Envelopes *self) {
    Frame *frames[self->size];
    int count = 0;
    for (int step = 0; step < self->size; step++) {
        int peer = (self->turn + step) % self->size;
        if (!is_listening(&self->boxes[peer])) continue;
        if (self->boxes[peer].incoming->state == IDLE) return peer;
        frames[count++] = self->boxes[peer].incoming;
    }
    if (count && !wire_test_any(self->wire, frames, count)) self->has_new_failure = true;
    int found = NOBODY;
    for (int index = 0; index < count; index++) {
        if (frames[index]->state == FAILED) fail(self, &self->boxes[frames[index]->peer]);
        if (frames[index]->state == IDLE) found = frames[index]->peer;
    }
    return found;
}

Fetched fetch_envelope(Envelopes *self, int peer) {
    Fetched nothing = is_worth_spinning(self->wire) ? NO_ENVELOPE : FOR_PYTHON;
    if (peer == EVERY_PEER && (peer = first_arrival(self)) == NOBODY) return self->has_new_failure ? FOR_PYTHON : nothing;
    Box *box = &self->boxes[peer];
    if (!is_listening(box)) return FOR_PYTHON;
    FrameState state = wire_test(self->wire, box->incoming);
    if (state == FAILED) fail(self, box);
    if (state == POSTED) return nothing;
    return state == IDLE && cell_of(box->incoming)->stamp && put_in_tray(self, peer) ? A_RECORD : FOR_PYTHON;
}

/* What the mailbox calls */

/* Tells Python of the peers whose requests have failed. */
static PyObject *report_failures(Envelopes *self) {
    for (int peer = 0; peer < self->size; peer++)
        if (self->boxes[peer].has_failed && add_peer(self->broken, peer)) return NULL;
    self->has_new_failure = false;
    return PyLong_FromLong(NEW_FAILURE);
}

static PyObject *envelopes_find(PyObject *object, PyObject *unused) {
    Envelopes *self = (Envelopes *)object;
    int peer, records = 0;
    Py_BEGIN_ALLOW_THREADS
    for (peer = 0; peer < self->size; peer++) push_envelopes(&(Way){self, peer});
    while ((peer = first_arrival(self)) != NOBODY && records < MOST_RECORDS && fetch_envelope(self, peer) == A_RECORD) records++;
    Py_END_ALLOW_THREADS
    self->has_backlog = records == MOST_RECORDS;
    /* A record that is left here, for want of time or memory, is taken in by a later call. */
    if (peer != NOBODY && !cell_of(self->boxes[peer].incoming)->stamp) return PyLong_FromLong(peer);
    return self->has_new_failure ? report_failures(self) : PyLong_FromLong(records && !self->has_backlog ? ONLY_LETTERS : NOBODY);
}

static Box *box_of(PyObject *object, PyObject *value) {
    Envelopes *self = (Envelopes *)object;
    long peer = PyLong_AsLong(value);
    if (peer >= 0 && peer < self->size) return &self->boxes[peer];
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "no peer %R", value);
    return NULL;
}

static PyObject *envelopes_content(PyObject *self, PyObject *peer) {
    Box *box = box_of(self, peer);
    return box ? PyMemoryView_FromMemory(box->incoming->data, (Py_ssize_t)((Envelopes *)self)->frame_bytes, PyBUF_READ) : NULL;
}

static PyObject *envelopes_listen(PyObject *object, PyObject *peer) {
    Envelopes *self = (Envelopes *)object;
    Box *box = box_of(object, peer);
    if (!box) return NULL;
    Py_BEGIN_ALLOW_THREADS
    if (box->state != CUT && box->incoming->state == IDLE) listen_to(self, (int)(box - self->boxes));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *envelopes_pause(PyObject *self, PyObject *peer) {
    Box *box = box_of(self, peer);
    if (box && box->state != CUT) box->state = DEAF;
    return box ? Py_NewRef(Py_None) : NULL;
}

static PyObject *envelopes_cut(PyObject *self, PyObject *peer) {
    Box *box = box_of(self, peer);
    if (box) box->state = CUT;
    return box ? Py_NewRef(Py_None) : NULL;
}

static PyObject *envelopes_cancel(PyObject *object, PyObject *unused) {
    Envelopes *self = (Envelopes *)object;
    Py_BEGIN_ALLOW_THREADS
    for (Box *box = self->boxes; box != self->boxes + self->size; box++)
        if (box->state == LISTENING) wire_cancel(self->wire, box->incoming);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *envelopes_busy_peers(PyObject *object, PyObject *unused) {
    Envelopes *self = (Envelopes *)object;
    PyObject *peers = PySet_New(NULL);
    for (int peer = 0; peers && peer < self->size; peer++)
        if (self->boxes[peer].cost && self->boxes[peer].state != CUT && add_peer(peers, peer)) Py_CLEAR(peers);
    return peers;
}

static PyObject *envelopes_open_trays(PyObject *object, PyObject *value) {
    Envelopes *self = (Envelopes *)object;
    size_t address = PyLong_AsSize_t(value);
    if (PyErr_Occurred()) return NULL;
    if (address >= self->address_count) {
        Frames **trays = PyMem_Realloc(self->trays, (address + 1) * sizeof *trays);
        if (!trays) return PyErr_NoMemory();
        for (self->trays = trays; self->address_count <= address;) trays[self->address_count++] = NULL;
    }
    if (!self->trays[address] && !(self->trays[address] = PyMem_Calloc((size_t)self->size, sizeof(Frames)))) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static void close_trays(Envelopes *self, size_t address) {
    if (!tray_of(self, address, 0)) return;
    for (int peer = 0; peer < self->size; peer++) free_frames(tray_of(self, address, peer));
    PyMem_Free(self->trays[address]);
    self->trays[address] = NULL;
}

static PyObject *envelopes_close_trays(PyObject *self, PyObject *value) {
    size_t address = PyLong_AsSize_t(value);
    if (PyErr_Occurred()) return NULL;
    close_trays((Envelopes *)self, address);
    Py_RETURN_NONE;
}

static PyObject *envelopes_limit(PyObject *object, PyObject *value) {
    Envelopes *self = (Envelopes *)object;
    size_t bytes = PyLong_AsSize_t(value);
    if (PyErr_Occurred()) return NULL;
    self->record_bytes = (least(most(bytes, sizeof(Cell)), self->frame_bytes) - offsetof(Cell, content)) / 64 * 64;
    Py_RETURN_NONE;
}

static PyObject *envelopes_has_backlog(PyObject *self, void *unused) { return PyBool_FromLong(((Envelopes *)self)->has_backlog); }

static PyObject *envelopes_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *wire, *broken;
    int size, tag;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O!iinO!", &WireType, &wire, &size, &tag, &bytes, &PySet_Type, &broken)) return NULL;
    Envelopes *self = (Envelopes *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->wire = (Wire *)Py_NewRef(wire), self->broken = Py_NewRef(broken);
    self->tag = tag, self->frame_bytes = (size_t)bytes;
    self->boxes = PyMem_Calloc((size_t)size, sizeof(Box));
    while (self->boxes && self->size < size && (self->boxes[self->size].incoming = new_frame(self->frame_bytes))) self->size++;
    if (self->size == size) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void envelopes_dealloc(PyObject *object) {
    Envelopes *self = (Envelopes *)object;
    for (size_t address = 0; address < self->address_count; address++) close_trays(self, address);
    for (Box *box = self->boxes; box != self->boxes + self->size; box++) {
        push_frame(&box->posted, box->incoming);
        for (Frame *frame; (frame = pop_frame(&box->posted));)
            if (frame->state == IDLE) free(frame); /* MPI may still touch the others. */
        free_frames(&box->unposted);
    }
    free_frames(&self->small_spares);
    free_frames(&self->whole_spares);
    free(self->last_resort);
    PyMem_Free(self->trays);
    PyMem_Free(self->boxes);
    Py_DECREF(self->wire);
    Py_DECREF(self->broken);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject EnvelopesType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Envelopes",
    .tp_basicsize = sizeof(Envelopes),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = envelopes_new,
    .tp_dealloc = envelopes_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"find", envelopes_find, METH_NOARGS, NULL},
        {"content", envelopes_content, METH_O, NULL},
        {"listen", envelopes_listen, METH_O, NULL},
        {"pause", envelopes_pause, METH_O, NULL},
        {"cut", envelopes_cut, METH_O, NULL},
        {"cancel", envelopes_cancel, METH_NOARGS, NULL},
        {"busy_peers", envelopes_busy_peers, METH_NOARGS, NULL},
        {"open_trays", envelopes_open_trays, METH_O, NULL},
        {"close_trays", envelopes_close_trays, METH_O, NULL},
        {"limit", envelopes_limit, METH_O, NULL},
        {0},
    },
    .tp_getset = (PyGetSetDef[]){{"has_backlog", envelopes_has_backlog, NULL, NULL, NULL}, {0}},
};
