/* The express entry of `send`, `recv`, `send_recv` and `recv_any`.
 *
 * It declines anything unusual with DECLINED, before it has done a thing. A half that it has
 * begun and cannot end, it leaves to Python, along with that half's record.
 */
#include "express.h"
#include "post.h"

enum { LONGEST_NAME = 1000, NOBODY = -1, BAD_RANK = -2 };

/* After this long, Python takes over the wait, with its deadline and its news of failures. */
static const double PATIENCE_SECONDS = 1e-3;

/* All but the last are the subscript of a `Post`. */
typedef struct {
    PyObject *is_any, *x, *dest, *source, *out, *name, *timeout, *wait;
} PairArguments;

static PyObject *send_kind, *receive_kind, *any_kind;

static bool is_open(const Post *post) { return post->sequence->pairs_thread == PyThread_get_thread_ident() && post->peers; }

static int rank_in(const Post *post, PyObject *value) {
    if (value == Py_None) return NOBODY;
    if (!PyLong_CheckExact(value) && !PyArray_IsScalar(value, Integer)) return BAD_RANK;
    long rank = PyLong_AsLong(value);
    if (rank == -1 && PyErr_Occurred()) return PyErr_Clear(), BAD_RANK;
    return rank >= 0 && rank < PyList_GET_SIZE(post->peers) ? (int)rank : rank == post->nobody && rank ? NOBODY : BAD_RANK;
}

static int item_of(PyObject *list, int rank) { return (int)PyLong_AsLong(PyList_GET_ITEM(list, rank)); }

static int rank_of(const Post *post, int peer) {
    for (int rank = 0; rank < PyList_GET_SIZE(post->peers); rank++)
        if (item_of(post->peers, rank) == peer) return rank;
    return NOBODY;
}

/* Any value but an array travels as the bytes of its label. */
static void address(Outgoing *outgoing, const Parcel *parcel, int64_t room[2]) {
    if (parcel->label->form == ARRAY) {
        outgoing->wrapping = BARE, outgoing->label = parcel->label, outgoing->data = parcel->data, outgoing->bytes = parcel->bytes;
        return;
    }
    memcpy(room, &(Label){.form = ARRAY, .dtype = NPY_UINT8, .axes = 1}, sizeof(Label));
    room[1] = (int64_t)label_bytes(parcel->label);
    outgoing->wrapping = LABELLED, outgoing->label = (const Label *)room;
    outgoing->data = (const char *)parcel->label, outgoing->bytes = (size_t)room[1];
}

static PyObject *open_object(PyObject *body) {
    const Label *label = PyArray_DATA((PyArrayObject *)body);
    PyObject *value = open_label(label), *type, *error, *trace;
    if (value) return value;
    PyErr_Fetch(&type, &error, &trace);
    /* A signal handler's exception does not come twice. A flaw of the letter does, and is Python's. */
    if ((value = open_label(label))) {
        Py_DECREF(value);
        return PyErr_Restore(type, error, trace), NULL;
    }
    PyErr_Clear();
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(trace);
    return Py_NewRef(DECLINED);
}

/* Gives what the receive returns, or DECLINED. */
static PyObject *open_letter(const Letter *letter, PyObject *out) {
    int64_t labels[2][1 + MOST_AXES];
    if (letter->body && letter->wrapping == LABELLED && out == Py_None) return open_object(letter->body);
    if (!letter->body || letter->wrapping != BARE) return Py_NewRef(DECLINED);
    if (out == Py_None || out == letter->body) return Py_NewRef(letter->body);
    bool fits = label_out(labels[0], out) && label_array(labels[1], letter->body) &&
                labels_match((const Label *)labels[0], (const Label *)labels[1]);
    if (!fits) return Py_NewRef(DECLINED);
    return PyArray_CopyInto((PyArrayObject *)out, (PyArrayObject *)letter->body) ? NULL : Py_NewRef(out);
}

static PyObject *deliver(Post *post, Wish *wish, Entry *entry) {
    int peer = (int)(wish->route - post->routes), rank = wish->peer == ANY_PEER ? rank_of(post, peer) : 0;
    arrive(entry);
    PyObject *value = rank == NOBODY ? Py_NewRef(DECLINED) : open_letter(&wish->route->letters[wish->index], wish->out);
    if (value && value != DECLINED) {
        describe_entry(entry, value);
        if (wish->peer == ANY_PEER) entry->record.number = (uint64_t)item_of(post->members, rank), value = Py_BuildValue("iN", rank, value);
        if (value && count_letter(post, peer, wish->name, -1)) Py_CLEAR(value);
    }
    (value && value != DECLINED ? take_letter : leave_letter)(wish);
    if (value != DECLINED) entry->record.failed = !value, end_entry(entry);
    return value;
}

/* Leaves to Python a value that could not be packed, since its receiver has to be told. */
static PyObject *refuse(Post *post, const PairArguments *given) {
    return PyObject_CallFunction(post->finish_send, "OOOON", given->x, given->dest, given->name, Py_None, take_error());
}

/* `dest` and `source` are ranks. The parcel has been packed if there is a `dest`. */
static PyObject *carry_out(Post *post, const PairArguments *given, const Parcel *parcel, int dest, int source) {
    bool is_any = given->is_any == Py_True;
    Outgoing outgoing = {.name = given->name, .state = SENT};
    Wish wish = {is_any ? ANY_PEER : NO_PEER, given->name, given->out, PATIENCE_SECONDS};
    Entry sending, receiving;
    int64_t label[2];
    if (dest != NOBODY) {
        outgoing.peer = item_of(post->peers, dest);
        address(&outgoing, parcel, label);
        begin_entry(&sending, SEND, send_kind, given->name, (uint64_t)item_of(post->members, dest));
        describe_entry(&sending, given->x);
    }
    if (source != NOBODY) wish.peer = item_of(post->peers, source);
    if (wish.peer != NO_PEER) {
        uint64_t member = is_any ? UINT64_MAX : (uint64_t)item_of(post->members, source);
        begin_entry(&receiving, RECEIVE, is_any ? any_kind : receive_kind, given->name, member);
        publish(&receiving);
    }
    if (dest != NOBODY) publish(&sending);
    exchange(post, dest == NOBODY ? NULL : &outgoing, wish.peer == NO_PEER ? NULL : &wish);

    bool has_failed = false;
    if (outgoing.state != SENT) {
        if (wish.route) leave_letter(&wish), wish.route = NULL;
        PyObject *done = PyObject_CallFunction(post->finish_send, "OOONO", given->x, given->dest, given->name, span_of(&sending), Py_None);
        has_failed = !done;
        Py_XDECREF(done);
    } else if (dest != NOBODY) {
        has_failed = count_letter(post, outgoing.peer, given->name, +1) || see_off(post, &outgoing);
        if (has_failed && wish.route) leave_letter(&wish);
        end_entry(&sending);
    }
    if (wish.peer == NO_PEER) return has_failed ? NULL : Py_NewRef(given->out);
    if (has_failed) return receiving.record.failed = true, end_entry(&receiving), NULL;

    PyObject *result = wish.route ? deliver(post, &wish, &receiving) : Py_NewRef(DECLINED);
    if (result != DECLINED) return result;
    Py_DECREF(result);
    if (given->wait == Py_False) return span_of(&receiving);
    return PyObject_CallFunction(post->finish_receive, "OOOON", is_any ? Py_Ellipsis : given->source, given->out, given->name, given->timeout,
                                 span_of(&receiving));
}

static bool intern_kinds(void) { return intern(&send_kind, "send") && intern(&receive_kind, "recv") && intern(&any_kind, "recv_any"); }

/* Whether a pending receive before this serial may be due the letter that the call would take. */
static bool has_rival(const Post *post, const PairArguments *given, int source, long long serial) {
    if (!PyDict_GET_SIZE(post->posted) || (source == NOBODY && given->is_any != Py_True)) return false;
    PyObject *rival = first_rival(post, source == NOBODY ? Py_None : PyList_GET_ITEM(post->peers, source), given->name, serial);
    bool is_found = rival != Py_None;
    if (!rival) PyErr_Clear();
    Py_XDECREF(rival);
    return is_found || !is_open(post);
}

static bool is_plain(const Post *post, PyObject *name, PyObject *timeout) {
    return is_open(post) && are_plain_options(name, timeout) && (name == Py_None || PyUnicode_GET_LENGTH(name) <= LONGEST_NAME);
}

PyObject *is_plain_receive(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Post *post = (Post *)object;
    if (count != 3) return PyErr_Format(PyExc_TypeError, "is_plain_receive(source, name, timeout)");
    return PyBool_FromLong(is_plain(post, args[1], args[2]) && PyLong_CheckExact(args[0]) && rank_in(post, args[0]) >= 0);
}

PyObject *attempt_receive(PyObject *object, PyObject *const *args, Py_ssize_t count) {
    Post *post = (Post *)object;
    if (count != 4) return PyErr_Format(PyExc_TypeError, "attempt(source, out, name, serial)");
    PairArguments given = {.is_any = args[0] == Py_None ? Py_True : Py_False, .out = args[1], .name = args[2], .wait = Py_False};
    int source = is_plain(post, given.name, Py_None) ? rank_in(post, args[0]) : BAD_RANK;
    if (source == BAD_RANK || has_rival(post, &given, source, PyLong_AsLongLong(args[3]))) return Py_NewRef(DECLINED);
    if (!intern_kinds()) return NULL;
    post->users++;
    PyObject *result = carry_out(post, &given, NULL, NOBODY, source);
    end_use(post);
    return result;
}

PyObject *express_pair(PyObject *object, PyObject *fields) {
    Post *post = (Post *)object;
    PairArguments given = {.wait = Py_True};
    if (!PyTuple_CheckExact(fields) || (size_t)PyTuple_GET_SIZE(fields) * sizeof fields != offsetof(PairArguments, wait))
        return PyErr_Format(PyExc_TypeError, "an express call takes every field");
    memcpy(&given, PySequence_Fast_ITEMS(fields), offsetof(PairArguments, wait));
    if (!is_plain(post, given.name, given.timeout)) return Py_NewRef(DECLINED);
    if (!intern_kinds()) return NULL;
    int dest = rank_in(post, given.dest), source = rank_in(post, given.source);
    if (dest == BAD_RANK || source == BAD_RANK || has_rival(post, &given, source, LLONG_MAX)) return Py_NewRef(DECLINED);

    Parcel parcel;
    parcel.holder = NULL;
    uint64_t stamp = post->stamp;
    int is_packed = dest == NOBODY ? 1 : pack_value(&parcel, given.x);
    PyObject *result;
    if (is_packed < 0) {
        result = refuse(post, &given);
    } else if (!is_packed || !is_open(post) || stamp != post->stamp) { /* Packing may have let other threads run. */
        result = Py_NewRef(DECLINED);
    } else {
        post->users++;
        result = carry_out(post, &given, &parcel, dest, source);
        end_use(post);
    }
    drop_parcel(&parcel);
    return result;
}
