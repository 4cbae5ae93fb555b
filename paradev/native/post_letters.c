/* How a letter travels on its route.
 *
 * Its head says what it is, and holds all of a small one. The rest follows in pieces, which the
 * receiver copies out while the sender copies the next in. Or the sender offers its array to be read
 * where it lies, and waits for the verdict. A sender that runs out of patience voids the letter.
 *
 * Over MPI there are no offers, and such a sender piles up the rest of the pieces for MPI instead.
 */
#include "post.h"

#include "waits.h"

enum { HEAD, PIECE, OFFER, VOID };

enum {
    SMALLEST_PIECE = 8 << 10,
    LARGEST_PIECE = 64 << 10,
    LOCKED_BYTES = 16 << 10, /* up to here, letting other threads run costs more than the work */
    DIRECT_BYTES = 32 << 10,
    LONGEST_FAR_BYTES = 16 << 20, /* A late receiver holds a far letter twice, in pieces and whole. */
    STEPS_PER_READING = 32,       /* of the clock */
    MOST_STRAYS = 64, /* letters that a job takes in on the side, so that a flood cannot keep it from Python's checks */
};

/* How long a sender waits for a receiver that is elsewhere: about what mailing the letter costs. */
static const double MAIL_SECONDS = 2e-4, MAIL_BYTES_PER_SECOND = 4e9;
/* How long a rank waits for a peer that is known to be coming, but may have lost its core. */
static const double STALL_SECONDS = 2e-2;
/* A sender that is held up for so long takes in letters, whose senders may be what holds it up. */
static const double SELFISH_SECONDS = 1e-5;
/* How long a job keeps the hub's lock, however well it is getting on. */
static const double LOCK_SECONDS = 5e-2;

/* The label follows, then the name, then the first piece. */
typedef struct {
    uint32_t serial;
    int32_t name_bytes; /* -1 for None */
    uint64_t stamp;
    int64_t wrapping;
} Head;

typedef enum { OPEN, TAKEN, FAILED, FORBIDDEN, WITHDRAWN } Verdict;

typedef struct {
    _Atomic Verdict verdict; /* Whichever end changes it first decides whether what was read counts. */
    _Atomic uint32_t reads;
    Whereabouts source;
} Offer;

/* One thread's work, from when it enters until it leaves. */
typedef struct {
    Post *post;
    PyThreadState *unlocked;
    Outgoing *outgoing;
    const char *name;
    Py_ssize_t name_bytes;
    size_t done;
    Offer *offer;
    uint32_t reads;
    bool is_direct, is_awaited;
    Wish *wish;
    uint64_t arrivals; /* the post's count when the wish was last looked for */
    Route *reading;
    int strays;

    bool has_lock; /* the hub's, since it may deal with far peers */
    Route *far;    /* that of `outgoing`, if it is far */
    bool piles_up; /* whether it no longer waits for room there */
    unsigned far_steps;
    double due;
    bool is_overdue;
} Job;

static void unlock(Job *job) { release_gil(&job->unlocked); }

static void lock(Job *job) { retake_gil(&job->unlocked); }

static bool is_sending(const Job *job) { return job->outgoing && job->outgoing->state < SENT; }

static bool is_looking(const Job *job) { return job->wish && !job->wish->route && !(job->outgoing && job->outgoing->state == TO_MAIL); }

/* Receiving */

static bool is_named(const Letter *letter, PyObject *name) {
    return letter->name == name || (letter->name != Py_None && name != Py_None && !PyUnicode_Compare(letter->name, name));
}

/* Whether Python has to judge it: it may be void, or have to be kept in case a turn is undone. */
static bool is_of_another_time(const Post *post, const Letter *letter) {
    return letter->stamp < post->floor || letter->stamp >> 32 != post->stamp >> 32;
}

/* Whether Python holds no letter that would come first, and is not in the middle of filing one. */
static bool may_overtake_python(const Post *post, const Wish *wish) {
    if (is_held_elsewhere(post->lock)) return false;
    if (!PyDict_GET_SIZE(post->filed)) return true;
    PyObject *key = wish->peer == ANY_PEER ? NULL : Py_BuildValue("iO", wish->peer, wish->name);
    bool is_clear = key && !PyDict_Contains(post->filed, key);
    Py_XDECREF(key);
    PyErr_Clear();
    return is_clear;
}

static bool make_room(Route *route) {
    if (route->count < route->room) return true;
    Letter *letters = PyMem_Realloc(route->letters, (2 * route->room + 4) * sizeof *letters);
    if (letters) route->letters = letters, route->room = 2 * route->room + 4;
    return letters != NULL;
}

static void drop_letter(Letter *letter) {
    Py_CLEAR(letter->name);
    Py_CLEAR(letter->body);
}

void drop_letters(Route *route) {
    drop_letter(&route->coming);
    while (route->count) drop_letter(&route->letters[--route->count]);
}

/* Gives a letter a body of its own, if it has been using `out`. */
static void give_back(Letter *letter, PyObject *out) {
    if (letter->body != out) return;
    Py_SETREF(letter->body, PyArray_NewCopy((PyArrayObject *)out, NPY_CORDER));
    PyErr_Clear();
}

void leave_letter(Wish *wish) {
    give_back(&wish->route->letters[wish->index], wish->out);
    wish->route->is_reading = false;
}

void take_letter(Wish *wish) {
    Route *route = wish->route;
    Letter letter = route->letters[wish->index];
    memmove(&route->letters[wish->index], &route->letters[wish->index + 1], (--route->count - wish->index) * sizeof letter);
    route->is_reading = false;
    drop_letter(&letter);
}

static bool is_wanted_from(const Job *job, const Route *route) {
    const Wish *wish = job->wish;
    return wish && !wish->route && (wish->peer == ANY_PEER || route == &job->post->routes[wish->peer]);
}

/* Whether the letter that begins now can be written into the wish's `out`. */
static bool may_borrow(const Job *job, const Route *route, const Label *label) {
    const Letter *letter = &route->coming;
    int64_t room[1 + MOST_AXES];
    if (!is_wanted_from(job, route) || letter->wrapping != BARE || !is_named(letter, job->wish->name)) return false;
    if (!label_target(room, job->wish->out) || !labels_match(label, (const Label *)room)) return false;
    const char *out = data_of(job->wish->out);
    bool is_being_sent = is_sending(job) && out < job->outgoing->data + job->outgoing->bytes && job->outgoing->data < out + letter->bytes;
    return !is_being_sent && !is_of_another_time(job->post, letter);
}

static PyObject *name_in(const Job *job, const char *text, int32_t bytes) {
    if (bytes < 0) return Py_NewRef(Py_None);
    PyObject *wanted = job->wish ? job->wish->name : Py_None;
    bool is_wanted = wanted != Py_None && PyUnicode_IS_ASCII(wanted) && PyUnicode_GET_LENGTH(wanted) == bytes &&
                     !memcmp(PyUnicode_DATA(wanted), text, (size_t)bytes);
    return is_wanted ? Py_NewRef(wanted) : PyUnicode_DecodeUTF8(text, bytes, NULL);
}

static size_t head_bytes(const Label *label, Py_ssize_t name_bytes) {
    return sizeof(Head) + label_bytes(label) + (size_t)(name_bytes + 7) / 8 * 8;
}

static void read_piece(Route *route, const char *piece, size_t bytes) {
    Letter *letter = &route->coming;
    if (letter->body) (letter->bytes >= UNCACHED_BYTES ? copy_for_later : copy_for_self)(data_of(letter->body) + route->done, piece, bytes);
    route->done += bytes;
}

static bool read_head(Job *job, Route *route, Cell *cell) {
    const char *record = content_on(route, cell);
    const Head *head = (const Head *)record;
    const Label *label = (const Label *)(head + 1);
    PyObject *name = make_room(route) ? name_in(job, (const char *)label + label_bytes(label), head->name_bytes) : NULL;
    if (!name) return PyErr_Clear(), false;
    route->coming = (Letter){head->stamp, head->wrapping, name, NULL, data_bytes(label)};
    route->coming.body = may_borrow(job, route, label) ? Py_NewRef(job->wish->out) : open_label(label);
    if (!route->coming.body) PyErr_Clear();
    route->is_amid = true, route->done = 0;
    route->arrived -= (uint32_t)route->arrived - head->serial; /* A send that ran out of memory may have used it too. */
    size_t start = head_bytes(label, head->name_bytes);
    read_piece(route, record + start, cell->bytes - start);
    consume_on(route, cell);
    return true;
}

static void read_offer(Route *route, Offer *offer) {
    Letter *letter = &route->coming;
    Part part = {.output = letter->body ? data_of(letter->body) : NULL, .bytes = letter->bytes};
    Stream stream = stream_of(&part, 1);
    int error = 0;
    for (size_t index = 0; part.output && !error && index * READ_BYTES < part.bytes && offer->verdict == OPEN; index++) {
        offer->reads++;
        error = read_directly(&offer->source, piece_of(whole(&stream), index, READ_BYTES));
    }
    Verdict verdict = !error ? TAKEN : is_forbidden(error) ? FORBIDDEN : FAILED;
    if (atomic_compare_exchange_strong(&offer->verdict, &(Verdict){OPEN}, verdict) && !error) route->done = letter->bytes;
}

static void end_letter(Job *job, bool is_whole) {
    Route *route = job->reading;
    lock(job);
    route->is_amid = route->is_reading = false, job->reading = NULL;
    route->arrived++, job->strays++;
    if (!is_whole) return drop_letter(&route->coming);
    if (job->wish && route->coming.body == job->wish->out)
        job->wish->route = route, job->wish->index = route->count, route->is_reading = true;
    route->letters[route->count++] = route->coming;
    route->coming = (Letter){0};
    job->post->arrivals++;
}

/* Goes on with the letter that this job has begun to read. Says whether there was anything. */
static bool read_on(Job *job) {
    Route *route = job->reading;
    if (route->done < route->coming.bytes) {
        Cell *cell = peek_on(route);
        if (!cell) return false;
        if (route->coming.bytes > LOCKED_BYTES) unlock(job);
        int kind = cell->kind;
        if (kind == PIECE) read_piece(route, content_on(route, cell), cell->bytes);
        if (kind == OFFER) read_offer(route, (Offer *)cell->content);
        consume_on(route, cell);
        if (kind == VOID) return end_letter(job, false), true;
    }
    if (route->done == route->coming.bytes) end_letter(job, true);
    return true;
}

/* A head has to wait while a letter before it is in the mail. */
static Cell *ready_record(const Route *route) {
    Cell *cell = has_way(route) && !route->is_reading ? peek_on(route) : NULL;
    if (!cell || route->is_amid) return cell;
    return (int32_t)(((const Head *)content_on(route, cell))->serial - (uint32_t)route->arrived) <= 0 ? cell : NULL;
}

static bool begin_reading(Job *job, Route *route) {
    Cell *cell = ready_record(route);
    if (!cell || (!route->is_amid && !read_head(job, route, cell))) return false;
    route->is_reading = true, job->reading = route;
    read_on(job);
    return true;
}

static Route *any_ready_route(const Post *post) {
    bool has_lock = post->envelopes && is_held_here(post->lock);
    for (int step = 0; step < post->served_count; step++) {
        Route *route = &post->routes[post->served[(post->turn + step) % post->served_count]];
        if ((has_lock || !is_far(route)) && ready_record(route)) return route;
    }
    return NULL;
}

bool has_news(const Post *post) { return any_ready_route(post) != NULL; }

static bool begin_reading_any(Job *job) {
    Post *post = job->post;
    if (!has_news(post)) return false;
    lock(job);
    Route *route = any_ready_route(post);
    post->turn = (post->turn + 1) % post->served_count;
    return route && begin_reading(job, route);
}

static void stop_reading(Job *job) {
    if (!job->reading) return;
    if (job->wish) give_back(&job->reading->coming, job->wish->out);
    job->reading->is_reading = false, job->reading = NULL;
}

typedef enum { NOT_YET, FOUND, ASK_PYTHON } Finding;

static Finding search_route(Job *job, Route *route) {
    if (route->is_reading) return ASK_PYTHON;
    for (size_t index = 0; index < route->count; index++) {
        if (!is_named(&route->letters[index], job->wish->name)) continue;
        if (is_of_another_time(job->post, &route->letters[index])) return ASK_PYTHON;
        job->wish->route = route, job->wish->index = index, route->is_reading = true;
        return FOUND;
    }
    return NOT_YET;
}

/* Looks among the letters that have arrived. */
static Finding search(Job *job) {
    Post *post = job->post;
    job->arrivals = post->arrivals;
    if (!may_overtake_python(post, job->wish)) return ASK_PYTHON;
    if (job->wish->peer != ANY_PEER) return search_route(job, &post->routes[job->wish->peer]);
    Finding finding = search_route(job, &post->routes[post->own]);
    for (int step = 0; !finding && step < post->served_count; step++)
        finding = search_route(job, &post->routes[post->served[(post->turn + step) % post->served_count]]);
    return finding;
}

/* Whether its next letter can only come through the hub. */
static bool awaits_mail(const Route *route) {
    if (is_far(route)) return false;
    return !route->in.ring || (atomic_load_explicit(&route->in.ring->mailed, memory_order_acquire) > route->arrived && !ready_record(route));
}

static bool is_wish_hopeless(const Job *job) {
    const Post *post = job->post;
    if (job->wish->peer != ANY_PEER) return awaits_mail(&post->routes[job->wish->peer]);
    for (int index = 0; index < post->served_count; index++)
        if (awaits_mail(&post->routes[post->served[index]])) return true;
    return !post->served_count;
}

/* Takes one step towards the wish, and says whether there was one. It drops a wish that is Python's. */
static bool pursue(Job *job) {
    Post *post = job->post;
    Route *route = job->wish->peer == ANY_PEER ? any_ready_route(post) : &post->routes[job->wish->peer];
    if (job->arrivals == post->arrivals && !(route && ready_record(route))) {
        if (is_wish_hopeless(job)) job->wish = NULL;
        return !job->wish;
    }
    lock(job);
    Finding finding = search(job);
    if (finding == ASK_PYTHON || (!finding && job->strays >= MOST_STRAYS)) job->wish = NULL;
    return !job->wish || finding || (job->wish->peer == ANY_PEER ? begin_reading_any(job) : begin_reading(job, route));
}

/* Sending */

/* Small pieces let the receiver begin early, which gains nothing while it is sending too. */
static size_t piece_bytes(const Job *job, const Route *route) {
    size_t quarter = most(SMALLEST_PIECE, job->outgoing->bytes / 4 / 128 * 128);
    return is_far(route) ? longest_on(route) : least(longest_on(route), job->wish ? LARGEST_PIECE : least(LARGEST_PIECE, quarter));
}

static void write_piece(Job *job, char *piece, size_t bytes, Route *route) {
    (is_far(route) ? copy_for_self : copy_for_peer)(piece, job->outgoing->data + job->done, bytes);
    if ((job->done += bytes) == job->outgoing->bytes) job->outgoing->state = SENT;
}

static bool write_head(Job *job, Route *route) {
    Outgoing *outgoing = job->outgoing;
    size_t start = head_bytes(outgoing->label, job->name_bytes);
    size_t bytes = outgoing->bytes <= SMALLEST_PIECE && start + outgoing->bytes <= longest_on(route) ? outgoing->bytes : 0;
    if (is_far(route)) bytes = least(outgoing->bytes, longest_on(route) - start);
    char *record = reserve_on(route, start + bytes, job->piles_up);
    if (!record) return false;
    lock(job);
    if (is_held_elsewhere(job->post->lock)) return outgoing->state = TO_MAIL, true; /* Python may be giving out this serial. */
    *(Head *)record = (Head){(uint32_t)route->sent++, (int32_t)job->name_bytes, job->post->stamp, outgoing->wrapping};
    memcpy(record + sizeof(Head), outgoing->label, label_bytes(outgoing->label));
    if (job->name) memcpy(record + sizeof(Head) + label_bytes(outgoing->label), job->name, (size_t)job->name_bytes);
    outgoing->state = outgoing->bytes ? STREAMING : SENT;
    if (bytes) write_piece(job, record + start, bytes, route);
    publish_on(route, HEAD, start + bytes);
    return true;
}

static bool write_offer(Job *job, Route *route) {
    if (!(job->offer = (Offer *)reserve_record(&route->out, sizeof(Offer), 1))) return false;
    Part part = {.input = job->outgoing->data, .bytes = job->outgoing->bytes};
    Stream stream = stream_of(&part, 1);
    *job->offer = (Offer){OPEN, 0, whereabouts_of(&stream)};
    job->outgoing->state = OFFERED;
    publish_on(route, OFFER, sizeof(Offer));
    return true;
}

static bool hear_verdict(Job *job, Route *route) {
    uint32_t reads = job->offer->reads;
    bool has_moved = reads != job->reads;
    job->reads = reads, job->is_awaited |= has_moved;
    Verdict verdict = job->offer->verdict;
    if (verdict == OPEN) return has_moved;
    route->is_unreadable = verdict == FORBIDDEN;
    job->is_direct = false;
    job->outgoing->state = verdict == TAKEN ? SENT : STREAMING;
    return true;
}

static bool write_on(Job *job) {
    Outgoing *outgoing = job->outgoing;
    Route *route = &job->post->routes[outgoing->peer];
    if (outgoing->state == UNSENT) return write_head(job, route);
    if (outgoing->state == OFFERED) return hear_verdict(job, route);
    if (job->is_direct) return write_offer(job, route);
    size_t bytes = least(piece_bytes(job, route), outgoing->bytes - job->done);
    char *piece = reserve_on(route, bytes, job->piles_up);
    if (!piece) return false;
    if (outgoing->bytes > LOCKED_BYTES) unlock(job);
    write_piece(job, piece, bytes, route);
    publish_on(route, PIECE, bytes);
    job->is_awaited |= job->done > (is_far(route) ? WINDOW_BYTES : route->out.data_bytes);
    return true;
}

static void note_stall(Route *route) { route->has_stalled = true, route->stalled_at = taken_on(route); }

static void give_up_sending(Job *job) {
    Outgoing *outgoing = job->outgoing;
    Route *route = &job->post->routes[outgoing->peer];
    if (outgoing->state == OFFERED && !atomic_compare_exchange_strong(&job->offer->verdict, &(Verdict){OPEN}, WITHDRAWN)) return;
    note_stall(route);
    if (job->far && !job->piles_up) {
        job->piles_up = true;
        return;
    }
    if (outgoing->state != UNSENT) publish_on(route, VOID, 0);
    outgoing->state = TO_MAIL;
}

static void send_to_self(Post *post, Outgoing *outgoing) {
    Route *route = &post->routes[post->own];
    PyObject *body = !route->is_reading && !is_held_elsewhere(post->lock) && make_room(route) ? open_label(outgoing->label) : NULL;
    if (!body) return PyErr_Clear();
    if (outgoing->bytes) memcpy(data_of(body), outgoing->data, outgoing->bytes);
    route->letters[route->count++] = (Letter){post->stamp, outgoing->wrapping, Py_NewRef(outgoing->name), body, outgoing->bytes};
    route->sent++, route->arrived++, post->arrivals++;
    outgoing->state = SENT;
}

/* Claims the route, unless the letter is sent or left to the mail at once. */
static void begin_sending(Job *job) {
    Outgoing *outgoing = job->outgoing;
    Route *route = &job->post->routes[outgoing->peer];
    outgoing->state = TO_MAIL;
    if (outgoing->peer == job->post->own) return send_to_self(job->post, outgoing);
    if (!has_way(route) || route->is_writing) return;
    if (is_far(route) && (outgoing->bytes > LONGEST_FAR_BYTES || is_cut_off(&route->far_out))) return;
    job->name_bytes = -1;
    if (outgoing->name != Py_None && !(job->name = PyUnicode_AsUTF8AndSize(outgoing->name, &job->name_bytes))) return PyErr_Clear();
    if (head_bytes(outgoing->label, job->name_bytes) > longest_on(route)) return;
    route->has_stalled = route->has_stalled && route->stalled_at == taken_on(route);
    if (is_far(route)) job->far = route, job->piles_up = route->has_stalled;
    else if (route->has_stalled && outgoing->bytes > SMALLEST_PIECE) return;
    route->is_writing = true, outgoing->state = UNSENT;
}

/* What MPI has to do for a job */

static void stop_looking(Job *job) {
    lock(job);
    stop_reading(job);
    job->wish = NULL;
}

static bool push(Job *job) {
    unlock(job);
    return push_envelopes(&job->far->far_out);
}

static bool fetch_any(Job *job) {
    unlock(job);
    return fetch_envelope(job->post->envelopes, EVERY_PEER) == A_RECORD;
}

/* Gets the next record that the job waits for, if that is far, or leaves the wait to Python. */
static bool fetch(Job *job) {
    Post *post = job->post;
    if (!job->reading && !is_looking(job)) return false;
    Route *route = job->reading ? job->reading : job->wish->peer == ANY_PEER ? NULL : &post->routes[job->wish->peer];
    if (route && !is_far(route)) return false;
    unlock(job);
    Fetched fetched = fetch_envelope(post->envelopes, route ? route->far_in.peer : EVERY_PEER);
    if (fetched == FOR_PYTHON) stop_looking(job);
    return fetched != NO_ENVELOPE;
}

static bool is_overdue(Job *job) {
    if (job->is_overdue || ++job->far_steps % STEPS_PER_READING) return job->is_overdue;
    double time = now();
    if (!job->due) job->due = time + LOCK_SECONDS;
    return job->is_overdue = time > job->due;
}

/* Waits a moment for MPI to be done, which costs less than waking the progress thread. */
static void flush(Job *job) {
    Route *route = job->far;
    push(job);
    for (double since = 0; needs_polling(&route->far_out) && !route->has_stalled;) {
        double time = now();
        if (push(job) || !since) since = time;
        if (time - since > SELFISH_SECONDS && !fetch_any(job)) sched_yield();
        if (time - since > MAIL_SECONDS || is_overdue(job)) note_stall(route);
    }
    lock(job);
}

/* The two together */

static double sender_patience(const Job *job) {
    const Route *route = &job->post->routes[job->outgoing->peer];
    if (route->has_stalled) return 0;
    double seconds = MAIL_SECONDS + (double)job->outgoing->bytes / MAIL_BYTES_PER_SECOND;
    return seconds + (job->is_awaited || job->post->is_crowded || is_looking(job) ? STALL_SECONDS : 0);
}

static bool step(Job *job) {
    bool has_sent = is_sending(job) && write_on(job);
    if (job->far) has_sent |= push(job);
    bool has_read = job->reading ? read_on(job) : is_looking(job) && pursue(job);
    if (!job->has_lock) return has_sent || has_read;
    if (!is_overdue(job)) return has_read || fetch(job) || has_sent;
    job->piles_up = true;
    if (job->reading || is_looking(job)) stop_looking(job);
    return has_sent;
}

static bool has_work(const Job *job) { return is_sending(job) || job->reading || is_looking(job); }

/* Ends whichever part of the work has stood still for too long. */
static void lose_patience(Job *job, double idle) {
    if (is_sending(job)) {
        if (job->has_lock && idle > SELFISH_SECONDS) fetch_any(job);
        if (!job->reading && idle > SELFISH_SECONDS && job->strays < MOST_STRAYS) {
            Wish *wish = job->wish;
            job->wish = NULL; /* so that it borrows no `out` without a search */
            begin_reading_any(job);
            job->wish = wish;
        }
        if (idle >= sender_patience(job)) give_up_sending(job);
    } else if (idle >= (job->reading ? STALL_SECONDS : job->wish->patience)) {
        stop_looking(job);
    }
}

static void work(Job *job) {
    double since = 0;
    for (int spins = 0; has_work(job);) {
        if (step(job)) {
            spins = 0, since = 0;
        } else if (!has_work(job)) {
            break;
        } else if (!job->post->is_crowded && spins++ < SPINS && (is_sending(job) || job->reading || job->wish->patience)) {
            relax();
        } else {
            double time = now();
            if (!since) since = time;
            lose_patience(job, time - since);
            if (has_work(job)) unlock(job), sched_yield();
        }
    }
    lock(job);
}

static void work_on_far_letter(Job *job) {
    Route *route = job->far;
    bool was_polled = needs_polling(&route->far_out);
    work(job);
    flush(job);
    route->is_writing = false;
    job->outgoing->must_wake = !was_polled && needs_polling(&route->far_out);
}

static void work_on_near_letter(Job *job) {
    Post *post = job->post;
    Outgoing *outgoing = job->outgoing;
    Wish *wish = job->wish;
    Route *route = &post->routes[outgoing->peer];
    /* A letter that fits in the ring needs no receiver, which an offer would wait for. */
    bool has_choice = outgoing->bytes >= most(DIRECT_BYTES, route->out.data_bytes) && !route->is_unreadable;
    Choice *ways = choice_for(&post->ways[wish != NULL], outgoing->bytes);
    double start = has_choice ? now() : 0;
    bool is_direct = job->is_direct = has_choice && choose(ways, outgoing->bytes);
    job->is_awaited = route->out.room->sleepers;
    work(job);
    route->is_writing = false;
    if (has_choice) learn(ways, is_direct, now() - start + (outgoing->state == SENT ? 0 : STALL_SECONDS), outgoing->bytes);
}

static bool may_be_far(const Post *post, int peer) { return post->envelopes && (peer == ANY_PEER || is_far(&post->routes[peer])); }

void exchange(Post *post, Outgoing *outgoing, Wish *wish) {
    Job job = {.post = post, .outgoing = outgoing, .wish = wish};
    job.has_lock = (outgoing && may_be_far(post, outgoing->peer)) || (wish && may_be_far(post, wish->peer));
    if (job.has_lock) take_lock(post->lock);
    job.arrivals = post->arrivals - 1;
    if (outgoing) begin_sending(&job);
    if (job.far) work_on_far_letter(&job);
    else if (is_sending(&job)) work_on_near_letter(&job);
    else if (!outgoing || outgoing->state == SENT) work(&job);
    if (job.has_lock) release_lock(post->lock);
}

void gather(Post *post) {
    Job job = {.post = post, .has_lock = post->envelopes && is_held_here(post->lock)};
    /* A bound, since a fast sender may refill a ring for ever. */
    for (int letters = 0; letters < 1 << 16 && begin_reading_any(&job); letters++) work(&job);
    lock(&job);
}
