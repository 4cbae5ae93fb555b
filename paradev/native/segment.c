#include "segment.h"

#include <sys/mman.h>

enum { ENCLOSED_BYTES = 32 << 10 };

static Segment *segment_of(Rounds *rounds) {
    return (Segment *)((char *)rounds - offsetof(Segment, rounds));
}

static void unlock(Rounds *rounds) {
    Segment *self = segment_of(rounds);
    if (self->unlocked) return;
    const Sequence *sequence = self->carrier.sequence;
    rounds->is_behind = !rounds->crowded && sequence->issued && sequence->holder != sequence->express_thread;
    release_gil(&self->unlocked);
}

static double check(Rounds *rounds) {
    Segment *self = segment_of(rounds);
    retake_gil(&self->unlocked);
    PyObject *result = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(self->check);
    double seconds = result ? PyFloat_AsDouble(result) : -1;
    Py_XDECREF(result);
    unlock(rounds);
    return seconds;
}

int conclude(Segment *self, Outcome outcome) {
    retake_gil(&self->unlocked);
    if (outcome == MISMATCH) PyErr_SetNone(MismatchError);
    return outcome == DONE ? 0 : -1;
}

/* For notes that are too long for a slot, whose first pieces have been posted. */
static int share_long(Segment *self, Range own, Note *notes, size_t longest) {
    Rounds *rounds = &self->rounds;
    size_t total = 0;
    for (int rank = 0; rank < rounds->size; rank++) total += (notes[rank].bytes + 7) / 8 * 8;
    char *room = room_for_notes(&self->carrier, total);
    if (!room) return -1;
    for (size_t done = 0; done < longest; done += SLOT_BYTES) {
        if (done && conclude(self, share_piece(rounds, own, done / SLOT_BYTES))) return -1;
        char *to = room;
        for (int rank = 0; rank < rounds->size; rank++) {
            size_t bytes = notes[rank].bytes;
            if (done < bytes) copy_bytes(to + done, (const char *)rounds->posted[rank] + cell_for(bytes), least(bytes - done, SLOT_BYTES));
            notes[rank].data = to;
            to += (bytes + 7) / 8 * 8;
        }
    }
    return 0;
}

static int segment_share(Carrier *carrier, uint64_t fingerprint, Range own, Note *notes) {
    Segment *self = (Segment *)carrier;
    Rounds *rounds = &self->rounds;
    size_t longest = 0;
    enter_call(rounds, carrier->sequence->number, fingerprint);
    if (conclude(self, share_piece(rounds, own, 0))) return -1;
    for (int rank = 0; rank < rounds->size; rank++) {
        const Slot *slot = rounds->posted[rank];
        notes[rank] = (Note){(const char *)slot + cell_for(slot->length), slot->length};
        longest = most(longest, slot->length);
    }
    return longest > SLOT_BYTES ? share_long(self, own, notes, longest) : 0;
}

static int segment_reduce(Carrier *carrier, uint64_t fingerprint, Op op, Stream *streams, bool is_common) {
    Segment *self = (Segment *)carrier;
    enter_call(&self->rounds, carrier->sequence->number, fingerprint);
    return conclude(self, (is_common ? reduce_all : reduce_apart)(&self->rounds, streams));
}

static int segment_move(Carrier *carrier, const Stream *sends, bool is_common, const Stream *receives) {
    Segment *self = (Segment *)carrier;
    enter_call(&self->rounds, carrier->sequence->number, 0);
    return conclude(self, move(&self->rounds, sends, is_common, receives));
}

static PyObject *segment_withdraw(PyObject *self, PyObject *unused) {
    withdraw(&((Segment *)self)->rounds);
    Py_RETURN_NONE;
}

static PyObject *segment_interrupt(PyObject *self, PyObject *unused) {
    atomic_store(&((Segment *)self)->rounds.interrupted, true);
    Py_RETURN_NONE;
}

static PyObject *ask_about(Segment *self, PyObject *rank, bool (*question)(const Rounds *, int)) {
    long peer = PyLong_AsLong(rank);
    if (peer < 0 || peer >= self->rounds.size) return PyErr_Format(PyExc_ValueError, "no rank %R", rank);
    enter_call(&self->rounds, self->carrier.sequence->number, self->rounds.fingerprint);
    return PyBool_FromLong(question(&self->rounds, (int)peer));
}

static PyObject *segment_lags(PyObject *self, PyObject *rank) {
    return ask_about((Segment *)self, rank, lags);
}

static PyObject *segment_has_entered(PyObject *self, PyObject *rank) {
    return ask_about((Segment *)self, rank, has_entered);
}

static PyObject *segment_seat(PyObject *object, PyObject *args) {
    Segment *self = (Segment *)object;
    PyObject *seats;
    int rank;
    if (!PyArg_ParseTuple(args, "O!i", &PyList_Type, &seats, &rank)) return NULL;
    Py_ssize_t size = PyList_GET_SIZE(seats);
    if (size < 2 || size > self->seat_count || rank < 0 || rank >= size)
        return PyErr_Format(PyExc_ValueError, "cannot seat rank %d of %zd", rank, size);
    for (Py_ssize_t i = 0; i < size; i++) {
        long seat = PyLong_AsLong(PyList_GET_ITEM(seats, i));
        if (seat < 0 || seat >= self->seat_count) return PyErr_Format(PyExc_ValueError, "no seat %ld", seat);
        self->rounds.regions[i] = &self->seats[seat];
    }
    self->carrier.rank = self->rounds.rank = rank;
    self->carrier.size = self->rounds.size = (int)size;
    Py_RETURN_NONE;
}

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static const Transfers transfers = {segment_share, segment_reduce, segment_move};
    int descriptor, count, crowded;
    PyObject *sequence, *checker;
    if (!PyArg_ParseTuple(args, "iipO!O", &descriptor, &count, &crowded, &SequenceType, &sequence, &checker))
        return NULL;
    if (count < 2 || count > SLOT_BYTES / 128)
        return PyErr_Format(PyExc_ValueError, "a segment cannot serve %d ranks", count);
    Segment *self = (Segment *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->carrier.sequence = (Sequence *)Py_NewRef(sequence);
    self->carrier.transfers = &transfers;
    self->carrier.enclosed_bytes = ENCLOSED_BYTES;
    self->check = Py_NewRef(checker);
    self->seat_count = count;
    self->rounds = (Rounds){.crowded = crowded, .may_read = true, .unlock = unlock, .check = check};
    self->rounds.regions = PyMem_Calloc((size_t)count, sizeof(Region *));
    self->rounds.posted = PyMem_Calloc((size_t)count, sizeof(Slot *));
    void *memory = mmap(NULL, (size_t)count * sizeof(Region), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory != MAP_FAILED) self->seats = memory;
    if (self->seats && self->rounds.regions && self->rounds.posted) return (PyObject *)self;
    PyErr_SetFromErrno(PyExc_OSError);
    Py_DECREF(self);
    return NULL;
}

static int segment_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Segment *)self)->check);
    return 0;
}

static void segment_dealloc(PyObject *object) {
    Segment *self = (Segment *)object;
    PyObject_GC_UnTrack(object);
    if (self->seats) munmap(self->seats, (size_t)self->seat_count * sizeof(Region));
    PyMem_Free(self->rounds.regions);
    PyMem_Free(self->rounds.posted);
    Py_DECREF(self->check);
    CarrierType.tp_dealloc(object);
}

PyTypeObject SegmentType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Segment",
    .tp_base = &CarrierType,
    .tp_basicsize = sizeof(Segment),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = segment_new,
    .tp_traverse = segment_traverse,
    .tp_dealloc = segment_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"seat", segment_seat, METH_VARARGS, NULL},
        {"withdraw", segment_withdraw, METH_NOARGS, NULL},
        {"interrupt", segment_interrupt, METH_NOARGS, NULL},
        {"lags", segment_lags, METH_O, NULL},
        {"has_entered", segment_has_entered, METH_O, NULL},
        {0},
    },
};
