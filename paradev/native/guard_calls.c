/* The calls that name a peer. See guard.h. */
#include "guard.h"
#include "rounds.h"

/* Every library sends this much at once, so nothing of it is left in the buffer for later. */
enum { EAGER_BYTES = 1024 };

/* How long a receive that has been given up waits for the rest of a message that has begun to come. */
static const double LINGERING_SECONDS = 1;

/* False for what MPI is to handle alone: another communicator, `PROC_NULL` or a bad argument. */
static bool is_guarded(Operation *op, Role role, int rank, int tag, Word comm) {
    if (!recall(&communicators, normal_handle(comm), op)) return false;
    op->role = role, op->rank = rank, op->tag = tag, op->handle = 0;
    bool takes_any = role != SENDS;
    return ((rank >= 0 && rank < op->size) || (takes_any && rank == mpi.any_source)) && (tag >= 0 || (takes_any && tag == mpi.any_tag));
}

static size_t bytes_of(Word count, Word type) {
    int64_t size = 0;
    if (!mpi.has_large_counts) count = (int)count;
    if (count) mpi.Type_size_x(type, &size);
    return (size_t)(count * size);
}

static int explained(const char *call, const Operation *op, int error) {
    Wait wait;
    begin_wait(&wait, call, op);
    must_wait(&wait, error);
    return end_wait(&wait, NULL);
}

static int start(const char *call, Starter *function, Operation *op, void *data, Word count, Word type, Word comm, void *request) {
    int error = function(data, count, type, op->rank, op->tag, comm, request);
    if (error) return explained(call, op, error);
    op->bytes = bytes_of(count, type), op->handle = handle_at(request, 0);
    return 0;
}

/* Gives up the request of a blocking call, and says whether it has succeeded after all. No library
 * can cancel a send, which therefore stays among the requests for good. */
static bool give_up(const Operation *op, void *request, void *status) {
    Status spare;
    int error, is_done, is_cancelled;
    if (handle_at(request, 0) != op->handle) return false;
    if (op->role == RECEIVES) mpi.Cancel(request);
    status = status_or(status, spare);
    double end = now() + (op->role == SENDS ? 0 : LINGERING_SECONDS);
    do error = mpi.Test(request, &is_done, status);
    while (!error && !is_done && now() < end);
    if (handle_at(request, 0) == op->handle) remember(&requests, op);
    return !error && is_done && !mpi.Test_cancelled(status, &is_cancelled) && !is_cancelled;
}

/* Waits for the request of a blocking call, which may have another `beside` it. They are only among
 * the requests during a long wait, since nobody looks for them sooner. */
static int finish(const char *call, const Operation *op, void *request, void *status, const Operation *beside) {
    Wait wait;
    Status spare;
    Operation forgotten;
    bool is_listed = false;
    status = status_or(status, spare);
    begin_wait(&wait, call, op);
    while (must_wait(&wait, mpi.Test(request, &wait.is_done, status))) {
        if (is_listed || !wait.watcher) continue;
        is_listed = true;
        remember(&requests, op);
        if (beside) remember(&requests, beside);
    }
    if (is_listed) forget(&requests, op->handle, &forgotten);
    if (is_listed && beside) forget(&requests, beside->handle, &forgotten);
    int error = end_wait(&wait, status);
    return error && give_up(op, request, status) && drop_own_error() ? 0 : error;
}

static int transfer(const char *call, Starter *function, Operation *op, void *data, Word count, Word type, Word comm, void *status) {
    Word request;
    int error = start(call, function, op, data, count, type, comm, &request);
    return error ? error : finish(call, op, &request, status, NULL);
}

#define BLOCKING_SEND(name, nonblocking) \
    static int hook_##name(void *data, Word count, Word type, int rank, int tag, Word comm) { \
        Operation op; \
        if (!is_guarded(&op, SENDS, rank, tag, comm)) return mpi.name(data, count, type, rank, tag, comm); \
        return transfer(#name, mpi.nonblocking, &op, data, count, type, comm, NULL); \
    }

BLOCKING_SEND(Send, Isend)
BLOCKING_SEND(Ssend, Issend)
BLOCKING_SEND(Rsend, Irsend)

static int hook_Recv(void *data, Word count, Word type, int rank, int tag, Word comm, void *status) {
    Operation op;
    if (!is_guarded(&op, RECEIVES, rank, tag, comm)) return mpi.Recv(data, count, type, rank, tag, comm, status);
    return transfer("Recv", mpi.Irecv, &op, data, count, type, comm, status);
}

/* It waits for nobody. */
static int hook_Bsend(void *data, Word count, Word type, int rank, int tag, Word comm) {
    Operation op;
    int error = mpi.Bsend(data, count, type, rank, tag, comm);
    if (!is_guarded(&op, SENDS, rank, tag, comm)) return error;
    if (error) return explained("Bsend", &op, error);
    op.bytes = bytes_of(count, type);
    if (op.bytes > EAGER_BYTES) note_loose_end(op);
    record_send("Bsend", &op);
    return 0;
}

enum { IS_RECORDED = 1, IS_BUFFERED = 2 };

#define NONBLOCKING(name, role, traits) \
    static int hook_##name(void *data, Word count, Word type, int rank, int tag, Word comm, void *request) { \
        Operation op; \
        if (!is_guarded(&op, role, rank, tag, comm)) return mpi.name(data, count, type, rank, tag, comm, request); \
        int error = start(#name, mpi.name, &op, data, count, type, comm, request); \
        if (error) return error; \
        remember(&requests, &op); \
        if ((traits) & IS_RECORDED) record_send(#name, &op); \
        if ((traits) & IS_BUFFERED && op.bytes > EAGER_BYTES) note_loose_end(op); \
        return 0; \
    }

NONBLOCKING(Isend, SENDS, IS_RECORDED)
NONBLOCKING(Issend, SENDS, IS_RECORDED)
NONBLOCKING(Irsend, SENDS, IS_RECORDED)
NONBLOCKING(Ibsend, SENDS, IS_RECORDED | IS_BUFFERED)
NONBLOCKING(Irecv, RECEIVES, 0)
NONBLOCKING(Send_init, SENDS, 0)
NONBLOCKING(Ssend_init, SENDS, 0)
NONBLOCKING(Rsend_init, SENDS, 0)
NONBLOCKING(Bsend_init, SENDS, IS_BUFFERED)
NONBLOCKING(Recv_init, RECEIVES, 0)

/* One side of a `Sendrecv`. */
typedef struct {
    void *data;
    Word count, type;
    Operation op;
    Word request;
    bool is_posted;
} Side;

static bool are_guarded(Side *out, int dest, int send_tag, Side *in, int source, int receive_tag, Word comm) {
    out->is_posted = is_guarded(&out->op, SENDS, dest, send_tag, comm);
    in->is_posted = is_guarded(&in->op, RECEIVES, source, receive_tag, comm);
    return (out->is_posted || in->is_posted) && (out->is_posted || dest == mpi.no_rank) && (in->is_posted || source == mpi.no_rank);
}

static int swap(const char *call, Side *out, Side *in, Word comm, void *status) {
    int error = in->is_posted ? start(call, mpi.Irecv, &in->op, in->data, in->count, in->type, comm, &in->request)
                              : mpi.Recv(in->data, in->count, in->type, mpi.no_rank, in->op.tag, comm, status);
    if (!error && out->is_posted) {
        error = start(call, mpi.Isend, &out->op, out->data, out->count, out->type, comm, &out->request);
        if (error && in->is_posted) give_up(&in->op, &in->request, NULL);
    }
    if (error) return error;
    if (in->is_posted) error = finish(call, &in->op, &in->request, status, out->is_posted ? &out->op : NULL);
    if (!out->is_posted) return error;
    if (error == RAISED) return give_up(&out->op, &out->request, NULL), error;
    int send_error = finish(call, &out->op, &out->request, NULL, NULL);
    return send_error ? send_error : error;
}

static int hook_Sendrecv(void *sent, Word send_count, Word send_type, int dest, int send_tag,
                         void *data, Word count, Word type, int source, int tag, Word comm, void *status) {
    Side out = {sent, send_count, send_type}, in = {data, count, type};
    if (are_guarded(&out, dest, send_tag, &in, source, tag, comm)) return swap("Sendrecv", &out, &in, comm, status);
    return mpi.Sendrecv(sent, send_count, send_type, dest, send_tag, data, count, type, source, tag, comm, status);
}

/* Whether it packs as MPI would. The sizes are little-endian, so they may be filled as ints. */
static bool pack(Side *out, Word comm) {
    int64_t room = 0, position = 0;
    if (!mpi.has_large_counts && bytes_of(out->count, out->type) > INT_MAX / 2) return false;
    if (mpi.Pack_size(out->count, out->type, comm, &room)) return false;
    void *packed = malloc((size_t)room + 1);
    if (!packed || (room && mpi.Pack(out->data, out->count, out->type, packed, room, &position, comm))) return free(packed), false;
    out->data = packed, out->count = position, out->type = mpi.packed_type;
    return true;
}

static int hook_Sendrecv_replace(void *data, Word count, Word type, int dest, int send_tag, int source, int tag, Word comm, void *status) {
    Side out = {data, count, type}, in = out;
    if (!are_guarded(&out, dest, send_tag, &in, source, tag, comm) || (out.is_posted && in.is_posted && !pack(&out, comm)))
        return mpi.Sendrecv_replace(data, count, type, dest, send_tag, source, tag, comm, status);
    int error = swap("Sendrecv_replace", &out, &in, comm, status);
    bool is_in_use = out.op.handle && handle_at(&out.request, 0) == out.op.handle;
    if (out.data != data && !is_in_use) free(out.data);
    return error;
}

static int note_swap(int error, Word comm, const void *request) {
    Operation op;
    if (error || !is_guarded(&op, SWAPS, mpi.any_source, mpi.any_tag, comm)) return error;
    op.handle = handle_at(request, 0);
    remember(&requests, &op);
    return 0;
}

static int hook_Isendrecv(void *sent, Word send_count, Word send_type, int dest, int send_tag,
                          void *data, Word count, Word type, int source, int tag, Word comm, void *request) {
    return note_swap(mpi.Isendrecv(sent, send_count, send_type, dest, send_tag, data, count, type, source, tag, comm, request), comm, request);
}

static int hook_Isendrecv_replace(void *data, Word count, Word type, int dest, int send_tag, int source, int tag, Word comm, void *request) {
    return note_swap(mpi.Isendrecv_replace(data, count, type, dest, send_tag, source, tag, comm, request), comm, request);
}

static int hook_Probe(int rank, int tag, Word comm, void *status) {
    Operation op;
    Wait wait;
    Status spare;
    if (!is_guarded(&op, PROBES, rank, tag, comm)) return mpi.Probe(rank, tag, comm, status);
    status = status_or(status, spare);
    begin_wait(&wait, "Probe", &op);
    while (must_wait(&wait, mpi.Iprobe(rank, tag, comm, &wait.is_done, status))) continue;
    return end_wait(&wait, status);
}

static void note_message(Operation *op, const void *message, const void *status) {
    note_source(op, status);
    op->role = MATCHED, op->handle = handle_at(message, 0);
    remember(&messages, op);
}

static int hook_Mprobe(int rank, int tag, Word comm, void *message, void *status) {
    Operation op;
    Wait wait;
    Status spare;
    if (!is_guarded(&op, PROBES, rank, tag, comm)) return mpi.Mprobe(rank, tag, comm, message, status);
    status = status_or(status, spare);
    begin_wait(&wait, "Mprobe", &op);
    while (must_wait(&wait, mpi.Improbe(rank, tag, comm, &wait.is_done, message, status))) continue;
    if (!wait.error) note_message(&op, message, status);
    return end_wait(&wait, status);
}

static int hook_Iprobe(int rank, int tag, Word comm, int *is_done, void *status) {
    Operation op;
    int error = mpi.Iprobe(rank, tag, comm, is_done, status);
    if ((!error && *is_done) || !is_guarded(&op, PROBES, rank, tag, comm)) return error;
    return end_poll("Iprobe", &op, 0, NULL, error);
}

static int hook_Improbe(int rank, int tag, Word comm, int *is_done, void *message, void *status) {
    Operation op;
    Status spare;
    status = status_or(status, spare);
    int error = mpi.Improbe(rank, tag, comm, is_done, message, status);
    if (!is_guarded(&op, PROBES, rank, tag, comm)) return error;
    if (error || !*is_done) return end_poll("Improbe", &op, 0, NULL, error);
    note_message(&op, message, status);
    return 0;
}

static int start_matched(Operation *op, void *data, Word count, Word type, void *message, void *request) {
    int error = mpi.Imrecv(data, count, type, message, request);
    if (!error) op->bytes = bytes_of(count, type), op->handle = handle_at(request, 0);
    return error;
}

static int hook_Imrecv(void *data, Word count, Word type, void *message, void *request) {
    Operation op;
    if (!forget(&messages, handle_at(message, 0), &op)) return mpi.Imrecv(data, count, type, message, request);
    int error = start_matched(&op, data, count, type, message, request);
    if (!error) remember(&requests, &op);
    return error;
}

static int hook_Mrecv(void *data, Word count, Word type, void *message, void *status) {
    Operation op;
    Word request;
    if (!forget(&messages, handle_at(message, 0), &op)) return mpi.Mrecv(data, count, type, message, status);
    int error = start_matched(&op, data, count, type, message, &request);
    return error ? error : finish("Mrecv", &op, &request, status, NULL);
}

const Hook call_hooks[] = {
    HOOKED(Send), HOOKED(Ssend), HOOKED(Rsend), HOOKED(Bsend), HOOKED(Recv),
    HOOKED(Isend), HOOKED(Issend), HOOKED(Irsend), HOOKED(Ibsend), HOOKED(Irecv),
    HOOKED(Send_init), HOOKED(Ssend_init), HOOKED(Rsend_init), HOOKED(Bsend_init), HOOKED(Recv_init),
    HOOKED(Sendrecv), HOOKED(Sendrecv_replace), HOOKED(Isendrecv), HOOKED(Isendrecv_replace),
    HOOKED(Probe), HOOKED(Iprobe), HOOKED(Mprobe), HOOKED(Improbe), HOOKED(Mrecv), HOOKED(Imrecv),
    {"Cancel", &mpi.Cancel},
    {"Test_cancelled", &mpi.Test_cancelled},
    {"Type_size_x", &mpi.Type_size_x},
    {"Pack_size", &mpi.Pack_size},
    {"Pack", &mpi.Pack},
    {0},
};
