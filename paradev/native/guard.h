/* The guard's layer between mpi4py and MPI's point-to-point calls.
 *
 * mpi4py's extension is made to import our functions in place of MPI's. So it goes on reading
 * arguments, pickling and filling statuses as ever, and no way of calling it slips past. Other
 * libraries still reach MPI directly. A blocking call becomes the nonblocking one and a loop of tests,
 * which asks Python now and then whether to give up. All of it runs without the GIL.
 *
 * guard_calls.c has the calls that name a peer, guard_waits.c the waits and tests of requests, and
 * guard.c all that touches Python.
 */
#pragma once

#include "guard_ops.h"
#include "recorder.h"

typedef int Transfer(void *data, Word count, Word type, int rank, int tag, Word comm);
typedef int Starter(void *data, Word count, Word type, int rank, int tag, Word comm, void *request);

/* MPI's own functions, in their forms for large counts where mpi4py uses those. */
typedef struct {
    Transfer *Send, *Ssend, *Rsend, *Bsend;
    Starter *Recv, *Isend, *Issend, *Irsend, *Ibsend, *Irecv;
    Starter *Send_init, *Ssend_init, *Rsend_init, *Bsend_init, *Recv_init;
    int (*Sendrecv)(void *, Word, Word, int, int, void *, Word, Word, int, int, Word comm, void *status);
    int (*Isendrecv)(void *, Word, Word, int, int, void *, Word, Word, int, int, Word comm, void *request);
    int (*Sendrecv_replace)(void *, Word, Word, int, int, int, int, Word comm, void *status);
    int (*Isendrecv_replace)(void *, Word, Word, int, int, int, int, Word comm, void *request);
    int (*Probe)(int rank, int tag, Word comm, void *status);
    int (*Iprobe)(int rank, int tag, Word comm, int *is_done, void *status);
    int (*Mprobe)(int rank, int tag, Word comm, void *message, void *status);
    int (*Improbe)(int rank, int tag, Word comm, int *is_done, void *message, void *status);
    int (*Mrecv)(void *data, Word count, Word type, void *message, void *status);
    int (*Imrecv)(void *data, Word count, Word type, void *message, void *request);
    int (*Test)(void *request, int *is_done, void *status);
    int (*Testall)(int count, void *requests, int *is_done, void *statuses);
    int (*Testany)(int count, void *requests, int *index, int *is_done, void *status);
    int (*Testsome)(int count, void *requests, int *done, int *indices, void *statuses);
    int (*Start)(void *request), (*Cancel)(void *request), (*Request_free)(void *request);
    int (*Finalize)(void);
    int (*Startall)(int count, void *requests);
    int (*Request_get_status)(Word request, int *is_done, void *status);
    int (*Test_cancelled)(const void *status, int *is_cancelled);
    int (*Type_size_x)(Word type, int64_t *bytes);
    int (*Pack_size)(Word count, Word type, Word comm, void *bytes);
    int (*Pack)(void *data, Word count, Word type, void *packed, Word room, void *position, Word comm);

    int has_narrow_handles, has_large_counts;
    int any_source, any_tag, no_rank;
    int source_offset; /* within a status */
    Word packed_type;
    Word stand_in; /* a request that never completes */
    double selfish_seconds; /* how long a wait keeps its core before it begins to yield it */
} Mpi;

extern Mpi mpi;
extern Table communicators, requests, messages;

/* The transfers that have been left to MPI, which never tells when they are through. */
extern Table loose_ends;

/* How many of the requests have an owner. */
extern _Atomic size_t owned_count;

/* Once MPI is being finalised, the one thread that may still test. */
extern _Atomic unsigned long finalising_thread;

/* One of MPI's functions: where to keep its address, and what mpi4py is to call instead. */
typedef struct {
    const char *name;
    void *original, *hook;
} Hook;

#define HOOKED(name) {#name, &mpi.name, hook_##name}

extern const Hook call_hooks[], wait_hooks[];

typedef max_align_t Status[4];

/* In place of an error code: Python has raised, and mpi4py is to raise the same. */
enum { RAISED = -0x7ead };

static inline Word normal_handle(Word handle) { return mpi.has_narrow_handles ? (int)handle : handle; }

static inline Word handle_at(const void *handles, int index) {
    return mpi.has_narrow_handles ? ((const int *)handles)[index] : ((const Word *)handles)[index];
}

/* Every library's `MPI_STATUS_IGNORE` is 0 or 1. */
static inline void *status_or(void *status, void *spare) { return (uintptr_t)status > 1 ? status : spare; }

/* Makes a receive from any source name the one that it has found. */
static inline void note_source(Operation *op, const void *status) {
    if (op->rank == mpi.any_source && (uintptr_t)status > 1) op->rank = *(const int *)((const char *)status + mpi.source_offset);
}

typedef struct {
    const char *call;
    Operation op; /* what it waits for, as far as that is one thing */
    int count;
    void *requests; /* if it waits for several */
    int is_done, error;
    unsigned polls;
    double start, next_check;
    PyObject *watcher;
    Entry entry;
} Wait;

/* guard_waits.c */
void begin_wait(Wait *wait, const char *call, const Operation *op);
bool must_wait(Wait *wait, int error); /* takes the outcome of a poll, and paces the next */
int end_wait(Wait *wait, void *status);
/* Follows the user's own test or probe, of `handles` or else of `op`, if that failed or found nothing. */
int end_poll(const char *call, const Operation *op, int count, void *handles, int error);
void note_loose_end(Operation op);
void record_send(const char *call, const Operation *op);

/* guard.c. Each takes the GIL, and those with an int give RAISED if Python does. */
int consult(Wait *wait, int error); /* asks whether to go on waiting, or to explain an error */
int glance(Wait *poll); /* asks whether a poll is to fail, and gives whether any rank has ended */
int ask_owner(const Operation *op, const char *method); /* gives whether the answer is true */
int raise_no_memory(void);
void release(PyObject *object);
bool drop_own_error(void); /* takes back what was raised, unless a signal's handler raised it */

int add_guard(PyObject *module);
