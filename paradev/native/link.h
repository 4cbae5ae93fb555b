/* A device's data between processes, as frames over MPI. The link outlasts changes of ranks.
 *
 * Each frame bears its call's number and fingerprint, and frames match in order for each pair of
 * peers. What an abandoned call leaves behind is dropped by the next one that hears from that peer.
 *
 * Only the thread that is inside the device's call uses a link, so it has no lock. Python runs only
 * when a wait is long or there may be news, and by then every frame is in one of the link's queues.
 * The link lets go of the GIL at its first call of MPI, and has it again after `link_finish`, or on
 * giving -1 or NULL with an exception.
 */
#pragma once

#include <stdatomic.h>

#include "carrier.h"
#include "wire.h"

typedef struct {
    int tag; /* of the frames for this peer */
    Frames receives;
} Contact;

typedef struct {
    PyObject_HEAD
    Wire *wire;
    Sequence *sequence;
    PyObject *monotonic, *wait_until, *check, *lose;
    size_t payload_bytes;
    Contact *contacts; /* by peer */
    int contact_count, own_tag;
    Frames sends, spares;
    Frames *awaited; /* those for whose first a long wait is */
    uint64_t number, fingerprint;
    double begun_at;
    atomic_bool is_interrupted;
    unsigned receipts;       /* of frames, which count towards a look for signals */
    PyThreadState *unlocked; /* set while the link has let go of the GIL */
} Link;

extern PyTypeObject LinkType;

/* A transfer of the running call lies between these two. */
int link_begin(Link *link, uint64_t fingerprint);
int link_finish(Link *link);

/* The payload that `link_send` sends, if nothing else uses the link between the two. */
char *link_blank(Link *link);
int link_send(Link *link, int peer, size_t bytes);

/* Makes room for frames ahead of time, which spares MPI a copy. */
int link_expect(Link *link, int peer, size_t frames);

/* The payload of this call's next frame, which is good until the link is used again. */
const char *link_receive(Link *link, int peer);

/* Send and receive bytes whose length the receiver does not know. They are added to the carrier's
 * room, of which `filled` bytes are in use. */
int link_tell(Link *link, int peer, const char *data, size_t bytes);
int link_hear(Link *link, int peer, Carrier *carrier, size_t *filled);

/* Sends one peer a stream's inputs, while a second fills another's outputs. Either may be empty. */
int link_swap(Link *link, int dest, const Stream *sent, int source, const Stream *received);
