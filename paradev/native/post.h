/* A device's sends and receives within a host. A message is called a letter here.
 *
 * The letters from one rank to another bear serials, and arrive in that order. Each travels through
 * the pair's ring, or else Python *mails* it through the hub. That is the way to peers that have no
 * ring, and the way out for a sender whose receiver is not there: no send waits for longer than a
 * few copies of its data would take.
 *
 * The GIL guards all state. A thread that lets go of it first claims the side of the route that it
 * works on, which others then leave alone.
 */
#pragma once

#include "labels.h"
#include "reads.h"
#include "segment.h"
#include "shield.h"

/* A letter's body is an array. `Letter.wrapping` in collectives/letters.py says what that stands for. */
enum { BARE = -1, LABELLED = -2 };

typedef struct {
    uint64_t stamp; /* its epoch, and in the lower half its turn */
    int64_t wrapping;
    PyObject *name;
    PyObject *body; /* NULL if there was no memory for it */
    size_t bytes;
} Letter;

typedef struct {
    End out, in;
    uint64_t sent, arrived; /* the next serial in each direction */

    bool is_writing;     /* the claim on `out` */
    bool is_unreadable;  /* the peer may not read this process's memory */
    bool has_stalled;    /* the peer let a letter wait, and has consumed no record since `stalled_at` */
    uint32_t stalled_at;
    Pacing pacing;

    bool is_reading;     /* the claim on `in`, and on all below */
    bool is_amid;        /* whether `coming` has begun, of which `done` bytes are here */
    Letter coming;
    size_t done;
    Letter *letters;     /* those that have arrived, and that Python has not filed */
    size_t count, room;
} Route;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    Sequence *sequence;
    PyObject *lock; /* the hub's, under which Python works on the letters that it has filed */
    Segment *segment;
    Mailroom *room;
    bool is_crowded, is_closed;
    int users;       /* the threads that may be touching the segment */
    Route *routes;   /* by peer */
    int peer_count, own;
    int *near, near_count; /* the peers that have rings */
    int turn;              /* where the next search among them begins, so that none starves */
    uint64_t arrivals;
    Choice ways[2][64]; /* reading directly or not: for a send and for a swap, by the size's power of two */

    /* What an express call needs from Python. _native/post.pyi says what each is. */
    unsigned long long stamp, floor, calls;
    long nobody;
    PyObject *peers, *members, *filed, *balance, *correspondents, *finish_send, *finish_receive;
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

/* Takes in what lies ready in any ring. */
void gather(Post *post);

/* Whether a ring holds something that `gather` would take in. */
bool has_news(const Post *post);

/* Ends the claim on a letter that has been found, which stays to be received, or is used up. */
void leave_letter(Wish *wish);
void take_letter(Wish *wish);

void drop_letters(Route *route);

/* Counts a letter that was sent, or with -1 one that was received. -1 with an exception. */
int count_letter(Post *post, int peer, PyObject *name, long change);

/* A thread is a user while it is in any of the above. The last lets go of a closed post's memory. */
void end_use(Post *post);

PyObject *express_pair(PyObject *post, PyObject *const *args, size_t flags, PyObject *keywords);

extern PyTypeObject PostType;
