/* A device's sends and receives. A message is called a letter here.
 *
 * The letters from one rank to another bear serials, and arrive in that order. Each travels through
 * the pair's ring, or to a *far* peer, which has none, in envelopes over MPI. Or else Python *mails*
 * it through the hub. That is the way out for a sender whose receiver leaves its ring full: no send
 * waits for longer than a few copies of its data would take.
 *
 * The GIL guards all state. A thread that lets go of it first claims the side of the route that it
 * works on, which others then leave alone. For a far peer it also holds the hub's lock.
 */
#pragma once

#include "labels.h"
#include "reads.h"
#include "routes.h"
#include "segment.h"
#include "shield.h"

typedef struct {
    PyObject_HEAD
    Sequence *sequence;
    PyObject *lock; /* the hub's, under which Python works on the letters that it has filed */
    Segment *segment;
    Mailroom *room;
    Envelopes *envelopes; /* NULL unless some peer is far */
    PyObject *wake;       /* has the progress thread poll */
    bool is_crowded, is_closed;
    int users;       /* the threads that may be touching the segment */
    Route *routes;   /* by peer */
    int peer_count, own;
    int *served, served_count; /* the peers that have rings or are far */
    int turn;              /* where the next search among them begins, so that none starves */
    uint64_t arrivals;
    Choices ways[2]; /* whether the peer reads directly: for a lone send, and for a swap */

    /* What an express call needs from Python. _native/post.pyi says what each is. */
    unsigned long long stamp, floor, calls;
    long nobody;
    PyObject *peers, *members, *posted, *filed, *balance, *correspondents, *finish_send, *finish_receive;
} Post;

/* A letter on its way out. */
typedef struct {
    int peer;
    PyObject *name;
    int64_t wrapping;
    const Label *label;
    const char *data;
    size_t bytes;
    enum { UNSENT, STREAMING, OFFERED, SENT, TO_MAIL } state;
    bool must_wake; /* It has left MPI with work that needs polling. */
} Outgoing;

enum { ANY_PEER = -1, NO_PEER = -2 };

/* A letter that is looked for. It is written straight into `out` where that fits. */
typedef struct {
    int peer;
    PyObject *name, *out;
    double patience; /* for its beginning, in seconds */
    Route *route;    /* where it has been found. That stays claimed until `leave_letter` or `take_letter`. */
    size_t index;
} Wish;

/* Sends one letter and looks for another, side by side. Either may be NULL. It waits only briefly,
 * so the letter may be left `TO_MAIL` and the wish unmet. It sets no exception. */
void exchange(Post *post, Outgoing *outgoing, Wish *wish);

/* Takes in what lies ready in any ring or tray. */
void gather(Post *post);

/* Whether a ring holds something that `gather` would take in. */
bool has_news(const Post *post);

/* Ends the claim on a letter that has been found, which stays to be received, or is used up. */
void leave_letter(Wish *wish);
void take_letter(Wish *wish);

/* Follows `exchange`, where an exception can be raised. -1 with one. */
int see_off(Post *post, const Outgoing *outgoing);

void drop_letters(Route *route);

/* Counts a letter that was sent, or with -1 one that was received. -1 with an exception. */
int count_letter(Post *post, int peer, PyObject *name, long change);

/* A thread is a user while it is in any of the above. The last lets go of a closed post's memory. */
void end_use(Post *post);

/* postings.c. A rival is the first pending receive before `serial` that may be due a letter, or None. */
PyObject *first_rival(const Post *post, PyObject *peer, PyObject *name, long long serial);
PyObject *find_rival(PyObject *post, PyObject *args);
PyObject *enqueue_receive(PyObject *post, PyObject *const *args, Py_ssize_t count);
PyObject *dequeue_receive(PyObject *post, PyObject *const *args, Py_ssize_t count);

/* express_pairs.c */
PyObject *express_pair(PyObject *post, PyObject *fields);
PyObject *is_plain_receive(PyObject *post, PyObject *const *args, Py_ssize_t count);
PyObject *attempt_receive(PyObject *post, PyObject *const *args, Py_ssize_t count);

extern PyTypeObject PostType;
