/* The receives that a hub keeps posted, one for each peer, and the letters that travel through them.
 *
 * An envelope holds either a message for transport/mailbox.py, or a record of a letter, as a ring's
 * cell would. The two share one tag, so a letter keeps its place among aborts, departures and the
 * news of a death. A record that has arrived waits in the *tray* of its address and peer.
 *
 * The hub's lock guards all of it. These functions need no GIL, and those that call MPI must be
 * called without.
 */
#pragma once

#include <Python.h>

#include "rings.h"

enum { EVERY_PEER = -1, WINDOW_BYTES = 1 << 20 /* how far a sender runs ahead of MPI */ };

typedef struct Envelopes Envelopes;

/* One direction between this process and a peer. The receiver listens at `address`. */
typedef struct {
    Envelopes *envelopes;
    int peer, address;
} Way;

extern PyTypeObject EnvelopesType;

size_t longest_envelope(const Envelopes *self);

/* Whether nothing can be sent to the peer any more. */
bool is_cut_off(const Way *way);

/* The same as for a ring. A record leaves only with the next `push_envelopes`. Unless records
 * `may_pile_up`, there is no room for one while the window is full. */
char *reserve_envelope(const Way *way, size_t bytes, bool may_pile_up);
void publish_envelope(const Way *way, int kind, size_t bytes);
Cell *peek_envelope(const Way *way);
void consume_envelope(const Way *way);

/* How many records MPI is done with. It may wrap. */
uint32_t envelopes_sent(const Way *way);

/* Whether so much is under way that it may move only while this process polls. */
bool needs_polling(const Way *way);

/* Calls MPI to send what has been published, and says whether it is done with any more records. */
bool push_envelopes(const Way *way);

/* Calls MPI for the next envelope of one peer or of every. A record goes to its tray. */
typedef enum { NO_ENVELOPE, A_RECORD, FOR_PYTHON } Fetched;
Fetched fetch_envelope(Envelopes *self, int peer);
