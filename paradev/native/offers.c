#include "offers.h"

/* A note is a head, and then each parcel's label, followed by its data if that is enclosed. A rank
 * that declines shares nothing. */
typedef struct {
    uint64_t out_hash : 61; /* of the label of its `out`, or 0 */
    uint64_t encloses : 1, has_data : 1, has_parts : 1;
} Head;

static bool is_sender(const Offer *offer, int rank) { return !(offer->pattern & FROM_ROOT) || rank == offer->root; }
static bool is_receiver(const Offer *offer, int rank) { return !(offer->pattern & TO_ROOT) || rank == offer->root; }

/* Whether the call cuts or joins the rows of arrays, and does not pass values on whole. */
static bool moves_rows(const Offer *offer) { return (offer->pattern & (SPLITS | JOINS)) && !offer->has_parts; }

static bool gives_list(const Offer *offer) { return offer->has_parts && (offer->pattern & JOINS); }

/* Goes on from the hash of the labels before this one, or from 0. */
static uint64_t hash_of(const Label *label, uint64_t hash) {
    hash = mix(hash, (uint64_t)label->form << 16 | (uint64_t)label->dtype << 8 | label->axes);
    for (int axis = 0; axis < label->axes; axis++) hash = mix(hash, (uint64_t)label->shape[axis]);
    return hash >> 3 | 1;
}

/* Copies a list with an item for each rank, since packing may run code that changes it. */
static int copy_items(PyObject **items, PyObject *list, int size) {
    if (!(PyList_CheckExact(list) || PyTuple_CheckExact(list))) return 0;
    return (*items = PySequence_Tuple(list)) ? PyTuple_GET_SIZE(*items) == size : -1;
}

static int pack_parts(Offer *offer, PyObject *x, int size) {
    int packed = copy_items(&offer->items, x, size);
    if (packed > 0 && !(offer->parcels = PyMem_New(Parcel, (size_t)size))) packed = (PyErr_NoMemory(), -1);
    for (; packed > 0 && offer->count < size; offer->count++)
        packed = pack_value(&offer->parcels[offer->count], PyTuple_GET_ITEM(offer->items, offer->count));
    return packed;
}

static int pack_input(Offer *offer, const Carrier *carrier, PyObject *x) {
    Parcel *first = &offer->first;
    if (!is_sender(offer, carrier->rank)) {
        if (offer->has_parts || is_plain_data(x)) return 1;
        /* An array says what this rank expects of the root's. */
        first->label = (const Label *)first->room, first->holder = NULL, first->bytes = 0;
        return offer->count = label_array(first->room, x);
    }
    if (offer->has_parts && (offer->pattern & SPLITS)) return pack_parts(offer, x, carrier->size);
    offer->count = 1;
    int packed = moves_rows(offer) ? pack_as_array(first, x) : pack_value(first, x);
    return packed > 0 && (offer->pattern & SPLITS) ? first->label->axes > 0 : packed;
}

/* The array of `out` that a sender's data belongs in. */
static PyObject *target_for(const Offer *offer, int sender) {
    return offer->targets ? PyTuple_GET_ITEM(offer->targets, sender) : offer->out;
}

static int take_out(Offer *offer, const Carrier *carrier, PyObject *out) {
    int64_t room[1 + MOST_AXES];
    int is_taken = gives_list(offer) ? copy_items(&offer->targets, out, carrier->size) : 1;
    if (is_taken <= 0) return is_taken;
    offer->out = out;
    int input_count = is_sender(offer, carrier->rank) ? offer->count : 0, target_count = offer->targets ? carrier->size : 1;
    Bounds seen[input_count + target_count];
    for (int i = 0; i < input_count; i++) seen[i] = bounds_of(offer->items ? PyTuple_GET_ITEM(offer->items, i) : offer->x);
    for (int i = 0; i < target_count; i++) {
        PyObject *target = target_for(offer, i);
        if (!label_out(room, target)) return 0;
        offer->out_hash = hash_of((const Label *)room, offer->out_hash);
        offer->is_out_strided |= !PyArray_ISCARRAY((PyArrayObject *)target);
        seen[input_count + i] = bounds_of(target);
        for (int j = 0; j < input_count + i; j++) offer->is_out_over_input |= bounds_meet(seen[j], seen[input_count + i]);
    }
    return 1;
}

int make_offer(Offer *offer, const Carrier *carrier, Pattern pattern, PyObject *x, int root, bool has_parts, PyObject *out) {
    offer->pattern = pattern, offer->root = root, offer->has_parts = has_parts;
    offer->x = x, offer->out = offer->items = offer->targets = NULL;
    offer->out_hash = 0, offer->is_out_strided = offer->is_out_over_input = false;
    offer->count = 0, offer->parcels = &offer->first;
    int packed = pack_input(offer, carrier, x);
    if (packed > 0 && out != Py_None && is_receiver(offer, carrier->rank)) packed = take_out(offer, carrier, out);
    offer->is_made = packed > 0;
    return packed;
}

void drop_offer(Offer *offer) {
    for (int i = 0; i < offer->count; i++) drop_parcel(&offer->parcels[i]);
    if (offer->parcels != &offer->first) PyMem_Free(offer->parcels);
    Py_XDECREF(offer->items);
    Py_XDECREF(offer->targets);
}

static int share_note(const Offer *offer, Carrier *carrier, uint64_t fingerprint, Note *notes) {
    Part parts[1 + 2 * offer->count];
    size_t bytes = 0, count = 0;
    bool is_needed = !(offer->pattern & TO_ROOT) || carrier->rank != offer->root;
    for (int i = 0; offer->is_made && is_needed && i < offer->count; i++) bytes += offer->parcels[i].bytes;
    Head head = {offer->out_hash, bytes && bytes <= carrier->enclosed_bytes, bytes > 0, offer->has_parts};
    if (offer->is_made) parts[count++] = (Part){.input = (const char *)&head, .bytes = sizeof head};
    for (int i = 0; offer->is_made && i < offer->count; i++) {
        const Parcel *parcel = &offer->parcels[i];
        parts[count++] = (Part){.input = (const char *)parcel->label, .bytes = label_bytes(parcel->label)};
        if (head.encloses) parts[count++] = (Part){.input = parcel->data, .bytes = parcel->bytes};
    }
    Stream stream = stream_of(parts, count);
    return carrier->transfers->share(carrier, fingerprint, whole(&stream), notes);
}

static const Head *head_of(Note note) { return (const Head *)note.data; }

/* The label of a note's first parcel, or NULL if it has none. */
static const Label *label_of(Note note) {
    return note.bytes > sizeof(Head) ? (const Label *)(note.data + sizeof(Head)) : NULL;
}

static const char *data_after(const Label *label) { return (const char *)label + label_bytes(label); }

static size_t rows_of(const Label *label) { return label->axes ? (size_t)label->shape[0] : 1; }

static bool can_join(const Label *a, const Label *b) {
    return !memcmp(a, b, sizeof *a) && (a->axes < 2 || !memcmp(a->shape + 1, b->shape + 1, (a->axes - 1u) * sizeof *a->shape));
}

/* The label of what a rank gets from a call that moves rows. */
static const Label *label_rows(const Offer *offer, const Note *notes, int size, int rank, int64_t room[1 + MOST_AXES]) {
    const Label *model = label_of(notes[offer->root]);
    size_t total = 0;
    for (int sender = 0; sender < size; sender++) {
        size_t rows = is_sender(offer, sender) ? rows_of(label_of(notes[sender])) : 0;
        total += offer->pattern & SPLITS ? first_row(rows, size, rank + 1) - first_row(rows, size, rank) : rows;
    }
    Label *label = memcpy(room, model, label_bytes(model));
    label->axes = model->axes ? model->axes : 1, label->shape[0] = (int64_t)total;
    return label;
}

/* In a note with a parcel for each rank, the label of the next one. */
static const Label *label_after(Note note, const Label *label) {
    return (const Label *)(data_after(label) + (head_of(note)->encloses ? (data_bytes(label) + 7) / 8 * 8 : 0));
}

static bool do_outs_fit_parts(const Offer *offer, const Note *notes, int size) {
    const Label *next[size];
    bool has_out = false;
    for (int rank = 0; rank < size; rank++) next[rank] = label_of(notes[rank]), has_out |= head_of(notes[rank])->out_hash != 0;
    for (int rank = 0; has_out && rank < size; rank++) {
        uint64_t expected = head_of(notes[rank])->out_hash, found = 0;
        for (int sender = 0; sender < size; sender++) {
            if (!is_sender(offer, sender)) continue;
            found = hash_of(next[sender], found);
            if (offer->pattern & SPLITS) next[sender] = label_after(notes[sender], next[sender]);
        }
        if (expected && expected != found) return false;
    }
    return true;
}

/* It reads only the notes, so it comes out the same on every rank. */
static bool do_notes_fit(const Offer *offer, const Note *notes, int size) {
    for (int rank = 0; rank < size; rank++)
        if (!notes[rank].bytes || head_of(notes[rank])->has_parts != head_of(notes[0])->has_parts) return false;
    if (offer->has_parts) return do_outs_fit_parts(offer, notes, size);
    const Label *model = label_of(notes[offer->root]);
    for (int rank = 0; rank < size; rank++) {
        const Label *label = label_of(notes[rank]);
        if (label && label != model && !(offer->pattern & JOINS ? can_join : labels_match)(label, model)) return false;
    }
    int64_t room[1 + MOST_AXES];
    for (int rank = 0; rank < size; rank++) {
        uint64_t expected = head_of(notes[rank])->out_hash;
        if (expected && expected != hash_of(moves_rows(offer) ? label_rows(offer, notes, size, rank, room) : model, 0))
            return false;
    }
    return true;
}

/* What a rank is to get of a parcel whose data lies at `data`, which is NULL if that is elsewhere. */
static Part part_for(const Offer *offer, const Label *label, const char *data, int size, int rank) {
    if (!(offer->pattern & SPLITS) || offer->has_parts) return (Part){.input = data, .bytes = data_bytes(label)};
    size_t start = first_row(rows_of(label), size, rank), stop = first_row(rows_of(label), size, rank + 1);
    return (Part){.input = data ? data + start * row_bytes(label) : NULL, .bytes = (stop - start) * row_bytes(label)};
}

static Part own_part_for(const Offer *offer, int size, int rank) {
    const Parcel *parcel = &offer->parcels[offer->count > 1 ? rank : 0];
    return part_for(offer, parcel->label, parcel->data, size, rank);
}

/* The label of the parcel that a note has for this rank. */
static const Label *label_for(const Offer *offer, Note note, int rank) {
    const Label *label = label_of(note);
    for (int skipped = 0; offer->has_parts && (offer->pattern & SPLITS) && skipped < rank; skipped++)
        label = label_after(note, label);
    return label;
}

/* Whether the data can go straight into `out`. Writing over the input would spoil it if the call
 * failed, unless the only data that lands there is this rank's own, each byte on itself. */
static bool can_fill_out(const Offer *offer, const Note *notes, int size, int own) {
    if (!offer->out || offer->is_out_strided) return false;
    if (!offer->is_out_over_input) return true;
    if (offer->has_parts || offer->first.holder != offer->x || offer->pattern == (SPLITS | JOINS)) return false;
    const char *place = data_of(offer->out);
    for (int rank = 0; (offer->pattern & JOINS) && rank < own; rank++) place += data_bytes(label_of(notes[rank]));
    return own_part_for(offer, size, own).input == place;
}

/* Copies a result that could not go straight into `out`, and gives that in its place. */
static PyObject *copy_to_out(const Offer *offer, PyObject *result, int size) {
    int failed = false;
    for (int rank = 0; !failed && rank < (offer->targets ? size : 1); rank++) {
        PyObject *array = offer->targets ? PyList_GET_ITEM(result, rank) : result;
        failed = PyArray_CopyInto((PyArrayObject *)target_for(offer, rank), (PyArrayObject *)array);
    }
    Py_DECREF(result);
    return failed ? NULL : Py_NewRef(offer->out);
}

/* Makes the result, and says in `incoming` where each sender's data belongs in it. */
static PyObject *make_result(const Offer *offer, const Carrier *carrier, const Note *notes, Part *incoming) {
    int size = carrier->size, own = carrier->rank;
    if (offer->pattern == FROM_ROOT && own == offer->root && offer->out == offer->x) {
        incoming[own] = own_part_for(offer, size, own);
        incoming[own].output = (char *)incoming[own].input; /* A common move tells a rank its length by this. */
        return Py_NewRef(offer->out);
    }
    int64_t room[1 + MOST_AXES];
    bool fills_out = can_fill_out(offer, notes, size, own), fills_list = gives_list(offer) && !fills_out;
    PyObject *result = fills_out    ? Py_NewRef(offer->out)
                       : fills_list ? PyList_New(size)
                       : open_label(moves_rows(offer) ? label_rows(offer, notes, size, own, room)
                                                      : label_for(offer, notes[offer->root], own));
    size_t filled = 0;
    for (int rank = 0; result && rank < size; rank++) {
        if (!is_sender(offer, rank)) continue;
        const Label *label = label_for(offer, notes[rank], own);
        if (fills_list) PyList_SET_ITEM(result, rank, open_label(label));
        PyObject *target = fills_out ? target_for(offer, rank) : fills_list ? PyList_GET_ITEM(result, rank) : result;
        if (!target) Py_CLEAR(result);
        if (!target || label->form != ARRAY) continue;
        const char *enclosed = head_of(notes[rank])->encloses ? data_after(label) : NULL;
        incoming[rank] = rank == own ? own_part_for(offer, size, own) : part_for(offer, label, enclosed, size, own);
        incoming[rank].output = data_of(target) + filled;
        if (!gives_list(offer)) filled += incoming[rank].bytes;
    }
    return result;
}

static bool is_data_to_follow(Note note) { return head_of(note)->has_data && !head_of(note)->encloses; }

static int deliver(const Offer *offer, Carrier *carrier, const Note *notes, Part *incoming) {
    int size = carrier->size, own = carrier->rank;
    bool needs_move = false, is_common = !(offer->pattern & (SPLITS | TO_ROOT));
    for (int rank = 0; rank < size; rank++) needs_move |= is_data_to_follow(notes[rank]);
    /* A gather's root copies its own rows during the move, while the others' are on their way. */
    bool is_own_moved = needs_move && (is_data_to_follow(notes[own]) || ((offer->pattern & TO_ROOT) && own == offer->root));
    for (int rank = 0; rank < size; rank++) {
        Part *part = &incoming[rank];
        if (rank == own ? is_own_moved : is_data_to_follow(notes[rank])) continue;
        if (part->bytes && part->output != part->input) {
            Stream stream = stream_of(part, 1);
            copy_own(whole(&stream));
        }
        part->bytes = 0;
    }
    if (!needs_move) return 0;
    Part outgoing[size];
    Stream sends[size], receives[size];
    for (int rank = 0; rank < size; rank++) {
        outgoing[rank] = is_own_moved && is_receiver(offer, rank) ? own_part_for(offer, size, rank) : (Part){0};
        sends[rank] = stream_of(&outgoing[rank], outgoing[rank].bytes > 0);
        receives[rank] = stream_of(&incoming[rank], incoming[rank].bytes > 0);
    }
    return carrier->transfers->move(carrier, sends, is_common, receives);
}

PyObject *settle_offer(const Offer *offer, Carrier *carrier, uint64_t fingerprint) {
    Note notes[carrier->size];
    Part incoming[carrier->size];
    if (share_note(offer, carrier, fingerprint, notes)) return NULL;
    memset(incoming, 0, sizeof incoming);
    PyObject *result = !do_notes_fit(offer, notes, carrier->size) ? Py_NewRef(DECLINED)
                       : is_receiver(offer, carrier->rank)        ? make_result(offer, carrier, notes, incoming)
                                                                  : Py_NewRef(Py_None);
    if (result && result != DECLINED && deliver(offer, carrier, notes, incoming)) Py_CLEAR(result);
    drop_notes(carrier);
    bool is_aside = result && result != DECLINED && offer->out && result != offer->out;
    return is_aside ? copy_to_out(offer, result, carrier->size) : result;
}
