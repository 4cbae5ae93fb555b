/* The post as Python sees it. _native/post.pyi documents the methods. */
#include "post.h"

#include <structmember.h>

#include "waits.h"

int count_letter(Post *post, int peer, PyObject *name, long change) {
    PyObject *before = PyDict_GetItemWithError(post->balance, name);
    if (!before && PyErr_Occurred()) return -1;
    long balance = change + (before ? PyLong_AsLong(before) : 0);
    PyObject *number = PyLong_FromLong(balance), *who = PyLong_FromLong(peer);
    int failed = !number || !who || PySet_Add(post->correspondents, who) ||
                 (balance ? PyDict_SetItem(post->balance, name, number) : PyDict_DelItem(post->balance, name));
    Py_XDECREF(number);
    Py_XDECREF(who);
    post->calls++;
    return -failed;
}

int see_off(Post *post, const Outgoing *outgoing) {
    if (!outgoing->must_wake) return 0;
    PyObject *result = PyObject_CallNoArgs(post->wake);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

void end_use(Post *post) {
    if (--post->users || !post->is_closed) return;
    for (int peer = 0; peer < post->peer_count; peer++) {
        Route *route = &post->routes[peer];
        route->in.ring = route->out.ring = NULL;
        route->far_in = route->far_out = (Way){0};
        drop_letters(route);
    }
    post->served_count = 0, post->room = NULL;
    Py_CLEAR(post->segment);
    Py_CLEAR(post->envelopes);
    Py_CLEAR(post->wake);
}

/* A converter for `PyArg_ParseTuple`. It is given a post's number of peers, and leaves the peer. */
static int read_peer(PyObject *value, int *peer) {
    long found = PyLong_AsLong(value);
    if (found >= 0 && found < *peer) return *peer = (int)found, true;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "no peer %R", value);
    return false;
}

static Route *route_to(PyObject *self, PyObject *value) {
    int peer = ((Post *)self)->peer_count;
    return read_peer(value, &peer) ? &((Post *)self)->routes[peer] : NULL;
}

static PyObject *post_attach(PyObject *object, PyObject *args) {
    Post *self = (Post *)object;
    Segment *segment;
    PyObject *seated;
    if (!PyArg_ParseTuple(args, "O!O!", &SegmentType, &segment, &PyList_Type, &seated)) return NULL;
    int seats = segment->seat_count, peers[seats], own = -1;
    for (int seat = 0; seat < seats && seats == PyList_GET_SIZE(seated); seat++) {
        if (peers[seat] = self->peer_count, !read_peer(PyList_GET_ITEM(seated, seat), &peers[seat])) return NULL;
        if (peers[seat] == self->own) own = seat;
    }
    if (own < 0 || self->segment) return PyErr_Format(PyExc_ValueError, "cannot attach to these seats");
    self->segment = (Segment *)Py_NewRef(segment);
    self->room = &segment->seats[own].mailroom;
    self->is_crowded = segment->rounds.crowded;
    for (int seat = 0; seat < seats; seat++) {
        if (seat == own) continue;
        Route *route = &self->routes[peers[seat]];
        route->in = end_of_ring(self->room, seat - (seat > own), seats - 1);
        route->out = end_of_ring(&segment->seats[seat].mailroom, own - (own > seat), seats - 1);
        if (route->in.ring) self->served[self->served_count++] = peers[seat];
    }
    Py_RETURN_NONE;
}

static PyObject *post_reach(PyObject *object, PyObject *args) {
    Post *self = (Post *)object;
    Envelopes *envelopes;
    PyObject *addresses, *wake, *key, *value;
    int own_address, is_crowded;
    if (!PyArg_ParseTuple(args, "O!O!ipO", &EnvelopesType, &envelopes, &PyDict_Type, &addresses, &own_address, &is_crowded, &wake))
        return NULL;
    self->is_crowded = is_crowded;
    Py_XSETREF(self->wake, Py_NewRef(wake));
    for (Py_ssize_t at = 0; PyDict_Next(addresses, &at, &key, &value);) {
        int peer = self->peer_count, address;
        if (!read_peer(key, &peer) || !PyArg_Parse(value, "i", &address)) return NULL;
        Route *route = &self->routes[peer];
        if (peer == self->own || has_way(route)) continue;
        if (!self->envelopes) self->envelopes = (Envelopes *)Py_NewRef(envelopes);
        route->far_in = (Way){self->envelopes, peer, own_address};
        route->far_out = (Way){self->envelopes, peer, address};
        self->served[self->served_count++] = peer;
    }
    Py_RETURN_NONE;
}

static PyObject *post_close(PyObject *object, PyObject *unused) {
    Post *self = (Post *)object;
    self->is_closed = true, self->users++;
    end_use(self);
    Py_RETURN_NONE;
}

static PyObject *post_send(PyObject *object, PyObject *args) {
    Post *self = (Post *)object;
    Outgoing outgoing = {.peer = self->peer_count};
    PyObject *body;
    int64_t label[1 + MOST_AXES];
    if (!PyArg_ParseTuple(args, "O&OOL", read_peer, &outgoing.peer, &outgoing.name, &body, &outgoing.wrapping)) return NULL;
    if (!label_array(label, body) || !PyArray_ISCARRAY_RO((PyArrayObject *)body)) Py_RETURN_FALSE;
    outgoing.label = (const Label *)label, outgoing.data = PyArray_DATA((PyArrayObject *)body), outgoing.bytes = data_bytes(outgoing.label);
    self->users++;
    exchange(self, &outgoing, NULL);
    int failed = see_off(self, &outgoing);
    end_use(self);
    return failed ? NULL : PyBool_FromLong(outgoing.state == SENT);
}

static PyObject *post_note_mailed(PyObject *self, PyObject *peer) {
    Route *route = route_to(self, peer);
    if (!route) return NULL;
    route->sent++;
    if (route->out.ring) {
        atomic_store_explicit(&route->out.ring->mailed, route->sent, memory_order_release);
        ring_bell(route->out.room);
    }
    Py_RETURN_NONE;
}

static PyObject *post_admit(PyObject *self, PyObject *args) {
    int peer = ((Post *)self)->peer_count;
    unsigned long long serial;
    if (!PyArg_ParseTuple(args, "O&K", read_peer, &peer, &serial)) return NULL;
    Route *route = &((Post *)self)->routes[peer];
    if (serial > route->arrived || route->count || route->is_reading) Py_RETURN_FALSE;
    route->arrived += serial == route->arrived;
    ((Post *)self)->arrivals++;
    Py_RETURN_TRUE;
}

static PyObject *post_gather(PyObject *object, PyObject *args) {
    Post *self = (Post *)object;
    Wish wish = {.peer = self->peer_count};
    if (!PyArg_ParseTuple(args, "|O&OO", read_peer, &wish.peer, &wish.name, &wish.out)) return NULL;
    self->users++;
    if (wish.out) exchange(self, NULL, &wish);
    if (wish.route) wish.route->is_reading = false;
    else gather(self);
    end_use(self);
    Py_RETURN_NONE;
}

static int hand_over(Route *route, int peer, PyObject *file) {
    size_t filed = 0;
    for (; filed < route->count; filed++) {
        Letter *letter = &route->letters[filed];
        PyObject *body = letter->body ? Py_NewRef(letter->body) : PyLong_FromSize_t(letter->bytes);
        PyObject *done = PyObject_CallFunction(file, "i(KK)OLN", peer, letter->stamp >> 32, letter->stamp & UINT32_MAX, letter->name, letter->wrapping, body);
        if (!done) break;
        Py_DECREF(done);
        Py_DECREF(letter->name);
        Py_XDECREF(letter->body);
    }
    memmove(route->letters, route->letters + filed, (route->count -= filed) * sizeof(Letter));
    return route->count ? -1 : 0;
}

static PyObject *post_hand_over(PyObject *object, PyObject *file) {
    Post *self = (Post *)object;
    int failed = 0;
    self->users++;
    for (int index = -1; !failed && index < self->served_count; index++) {
        int peer = index < 0 ? self->own : self->served[index];
        Route *route = &self->routes[peer];
        if (!route->count || route->is_reading) continue;
        route->is_reading = true;
        failed = hand_over(route, peer, file);
        route->is_reading = false;
    }
    end_use(self);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *post_nap(PyObject *object, PyObject *value) {
    Post *self = (Post *)object;
    double seconds = PyFloat_AsDouble(value);
    if (PyErr_Occurred()) return NULL;
    Mailroom *room = self->room;
    if (!room) Py_RETURN_NONE;
    self->users++;
    uint32_t heard = room->bell;
    room->sleepers++;
    if (!has_news(self)) {
        Py_BEGIN_ALLOW_THREADS
        sleep_on(&room->bell, heard, seconds);
        Py_END_ALLOW_THREADS
    }
    room->sleepers--;
    end_use(self);
    Py_RETURN_NONE;
}

static PyObject *post_count(PyObject *self, PyObject *args) {
    int peer;
    PyObject *name;
    long change;
    return !PyArg_ParseTuple(args, "iOl", &peer, &name, &change) || count_letter((Post *)self, peer, name, change) ? NULL : Py_NewRef(Py_None);
}

static PyObject *post_sent_to(PyObject *self, PyObject *peer) {
    Route *route = route_to(self, peer);
    return route ? PyLong_FromUnsignedLongLong(route->sent) : NULL;
}

static PyObject *post_arrived_from(PyObject *self, PyObject *peer) {
    Route *route = route_to(self, peer);
    return route ? PyLong_FromUnsignedLongLong(route->arrived) : NULL;
}

static PyObject *holds_for_any(PyObject *self, PyObject *peers, bool (*question)(const Route *)) {
    if (!PyList_Check(peers)) return PyErr_Format(PyExc_TypeError, "the peers must be a list");
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(peers); index++) {
        Route *route = route_to(self, PyList_GET_ITEM(peers, index));
        if (!route || question(route)) return route ? Py_NewRef(Py_True) : NULL;
    }
    Py_RETURN_FALSE;
}

static bool is_in_use(const Route *route) { return route->is_reading; }
static bool has_ring(const Route *route) { return route->in.ring; }
static PyObject *post_is_in_use(PyObject *self, PyObject *peers) { return holds_for_any(self, peers, is_in_use); }
static PyObject *post_has_ring(PyObject *self, PyObject *peers) { return holds_for_any(self, peers, has_ring); }

static PyObject *post_open(PyObject *self, PyObject *body) {
    if (!PyArray_CheckExact(body) || (size_t)PyArray_NBYTES((PyArrayObject *)body) < sizeof(Label))
        return PyErr_Format(PyExc_TypeError, "this is no label");
    return open_label(PyArray_DATA((PyArrayObject *)body));
}

static PyObject *post_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Post *self = (Post *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    PyObject *sequence, *lock, *filed, *balance, *correspondents, *finish_send, *finish_receive;
    int peer_count;
    if (!PyArg_ParseTuple(args, "O!O!iilO!O!O!OO", &SequenceType, &sequence, &LockType, &lock, &self->own, &peer_count, &self->nobody, &PyDict_Type,
                          &filed, &PyDict_Type, &balance, &PySet_Type, &correspondents, &finish_send, &finish_receive))
        return Py_DECREF(self), NULL;
    self->sequence = (Sequence *)Py_NewRef(sequence), self->lock = Py_NewRef(lock);
    self->filed = Py_NewRef(filed), self->balance = Py_NewRef(balance), self->correspondents = Py_NewRef(correspondents);
    self->finish_send = Py_NewRef(finish_send), self->finish_receive = Py_NewRef(finish_receive);
    if (!(self->posted = PyDict_New())) return Py_DECREF(self), NULL;
    self->routes = PyMem_Calloc((size_t)peer_count, sizeof(Route));
    self->served = PyMem_Calloc((size_t)peer_count, sizeof(int));
    if (!self->routes || !self->served) return Py_DECREF(self), PyErr_NoMemory();
    self->peer_count = peer_count;
    return (PyObject *)self;
}

#define EACH_REFERENCE(DO, post) \
    DO(post->sequence); DO(post->lock); DO(post->segment); DO(post->envelopes); DO(post->wake); \
    DO(post->peers); DO(post->members); DO(post->posted); DO(post->filed); \
    DO(post->balance); DO(post->correspondents); DO(post->finish_send); DO(post->finish_receive)

static int post_traverse(PyObject *object, visitproc visit, void *arg) {
    Post *self = (Post *)object;
    EACH_REFERENCE(Py_VISIT, self);
    return 0;
}

static void post_dealloc(PyObject *object) {
    Post *self = (Post *)object;
    PyObject_GC_UnTrack(object);
    for (int peer = 0; peer < self->peer_count; peer++) {
        drop_letters(&self->routes[peer]);
        PyMem_Free(self->routes[peer].letters);
    }
    PyMem_Free(self->routes);
    PyMem_Free(self->served);
    EACH_REFERENCE(Py_XDECREF, self);
    Py_TYPE(object)->tp_free(object);
}

#define FIELD(name, type) {#name, type, offsetof(Post, name), 0, NULL}

PyTypeObject PostType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Post",
    .tp_basicsize = sizeof(Post),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = post_new,
    .tp_as_mapping = &(PyMappingMethods){.mp_subscript = express_pair},
    .tp_traverse = post_traverse,
    .tp_dealloc = post_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"attach", post_attach, METH_VARARGS, NULL},
        {"reach", post_reach, METH_VARARGS, NULL},
        {"attempt", _PyCFunction_CAST(attempt_receive), METH_FASTCALL, NULL},
        {"is_plain_receive", _PyCFunction_CAST(is_plain_receive), METH_FASTCALL, NULL},
        {"enqueue", _PyCFunction_CAST(enqueue_receive), METH_FASTCALL, NULL},
        {"dequeue", _PyCFunction_CAST(dequeue_receive), METH_FASTCALL, NULL},
        {"rival", find_rival, METH_VARARGS, NULL},
        {"close", post_close, METH_NOARGS, NULL},
        {"send", post_send, METH_VARARGS, NULL},
        {"note_mailed", post_note_mailed, METH_O, NULL},
        {"admit", post_admit, METH_VARARGS, NULL},
        {"gather", post_gather, METH_VARARGS, NULL},
        {"hand_over", post_hand_over, METH_O, NULL},
        {"nap", post_nap, METH_O, NULL},
        {"count", post_count, METH_VARARGS, NULL},
        {"sent_to", post_sent_to, METH_O, NULL},
        {"arrived_from", post_arrived_from, METH_O, NULL},
        {"is_in_use", post_is_in_use, METH_O, NULL},
        {"has_ring", post_has_ring, METH_O, NULL},
        {"open", post_open, METH_O, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        FIELD(stamp, T_ULONGLONG),
        FIELD(floor, T_ULONGLONG),
        FIELD(calls, T_ULONGLONG),
        FIELD(peers, T_OBJECT),
        FIELD(members, T_OBJECT),
        {"posted", T_OBJECT, offsetof(Post, posted), READONLY, NULL},
        {0},
    },
};
