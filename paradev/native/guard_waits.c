/* The waits and tests of requests. See guard.h. */
#include "guard.h"

#include <sched.h>
#include <unistd.h>

#include "rounds.h"

enum {
    POLLS_PER_TIMING = 16,
    REQUESTS_ON_STACK = 64,
    GLANCES_IN_A_ROW = 256, /* since a loop may take turns among many requests and sources */
};

/* MPI makes no progress during a check, so a slow one, as for want of the GIL, puts the next off. */
static const double CHECK_SECONDS = 0.02, LONGEST_PAUSE_SECONDS = 0.1;

_Atomic unsigned long finalising_thread;

static uint64_t member_of(const Operation *op) {
    bool is_named = op->members && op->rank >= 0 && op->rank < op->size && op->members[op->rank] >= 0;
    return is_named ? (uint64_t)op->members[op->rank] : UINT64_MAX;
}

static void write_tag(char *name, int tag) {
    int digits = 1;
    for (int rest = tag; rest >= 10; rest /= 10) digits++;
    memcpy(name, "tag ", 4);
    for (char *digit = name + 4 + digits; digits--; tag /= 10) *--digit = (char)('0' + tag % 10);
}

static void describe(Entry *entry, const Operation *op) {
    Record *record = &entry->record;
    record->category = op->role == SENDS ? SEND : RECEIVE;
    record->number = member_of(op);
    memset(record->name, 0, sizeof record->name);
    if (op->name) strncpy(record->name, op->name, sizeof record->name - 1);
    else if (op->members && op->tag >= 0) write_tag(record->name, op->tag);
    record->arrays = record->axes = op->bytes > 0;
    record->bytes = op->bytes, record->shape[0] = (int64_t)op->bytes;
    memcpy(record->dtype, op->bytes ? "bytes" : "\0\0\0\0", 5);
}

static void begin_record(Entry *entry, const char *call, const Operation *op) {
    begin_bare_entry(entry, RECEIVE, 0);
    strcpy(entry->record.kind, call);
    describe(entry, op);
}

void record_send(const char *call, const Operation *op) {
    Entry entry;
    begin_record(&entry, call, op);
    end_entry(&entry);
}

/* All that go the same way share one entry, so the table stays small. */
void note_loose_end(Operation op) {
    Operation earlier;
    op.handle = (Word)op.cover << 36 | (Word)(uint32_t)op.rank << 4 | op.role;
    if (recall(&loose_ends, op.handle, &earlier) && earlier.tag != op.tag) op.tag = mpi.any_tag;
    remember(&loose_ends, &op);
}

void begin_wait(Wait *wait, const char *call, const Operation *op) {
    memset(wait, 0, offsetof(Wait, entry));
    wait->call = call, wait->op = *op;
    wait->entry.record.start = 0;
    if (op->role != POLLED) begin_record(&wait->entry, call, op); /* or else its collective has a record */
}

bool must_wait(Wait *wait, int error) {
    if (error || wait->is_done) {
        wait->error = error && error != RAISED ? consult(wait, error) : error;
        return false;
    }
    while (finalising_thread && finalising_thread != PyThread_get_thread_ident()) pause();
    if (!wait->polls++ && wait->entry.record.start) publish(&wait->entry);
    if (mpi.selfish_seconds > 0 && wait->polls % POLLS_PER_TIMING) return true;
    double moment = now();
    if (!wait->start) wait->start = moment, wait->next_check = moment + CHECK_SECONDS;
    if (moment - wait->start >= mpi.selfish_seconds) sched_yield();
    if (moment < wait->next_check) return true;
    wait->error = consult(wait, 0);
    wait->next_check = now() + Py_MIN(CHECK_SECONDS + 10 * (now() - moment), LONGEST_PAUSE_SECONDS);
    return !wait->error;
}

/* MPI does not tell when a message began to move, so all of a wait counts as waiting for the peer. */
int end_wait(Wait *wait, void *status) {
    Record *record = &wait->entry.record;
    if (wait->watcher) release(wait->watcher);
    if (!record->start) return wait->error;
    if (!wait->error) note_source(&wait->op, status);
    record->number = member_of(&wait->op);
    record->failed = wait->error != 0;
    if (wait->op.role == MATCHED) record->arrival = record->start;
    else if (!wait->error && record->number != UINT64_MAX && (wait->polls || wait->op.role != SENDS)) arrive(&wait->entry);
    end_entry(&wait->entry);
    return wait->error;
}

static bool is_any_known(int count, void *handles) {
    Operation op;
    for (int i = 0; i < count; i++)
        if (recall(&requests, handle_at(handles, i), &op)) return true;
    return false;
}

int end_poll(const char *call, const Operation *op, int count, void *handles, int error) {
    static _Thread_local double next_glances;
    static _Thread_local int glances;
    double moment = now();
    if (moment >= next_glances) next_glances = moment + LONGEST_PAUSE_SECONDS, glances = GLANCES_IN_A_ROW;
    if (error == RAISED || (!error && !glances) || (handles && !is_any_known(count, handles))) return error;
    Wait poll = {.call = call, .op = *op, .count = count, .requests = handles};
    int answer = error ? consult(&poll, error) : glance(&poll);
    if (poll.watcher) release(poll.watcher);
    if (error) return answer;
    glances = answer ? glances - 1 : 0;
    return answer == RAISED ? RAISED : 0;
}

static void drop_request(Word handle, Operation *op) {
    if (!forget(&requests, handle, op) || !op->owner) return;
    owned_count--;
    release(op->owner);
    op->role = UNKNOWN, op->owner = NULL, op->name = NULL;
}

static void set_handle(void *handles, int index, Word handle) {
    if (mpi.has_narrow_handles) ((int *)handles)[index] = (int)handle;
    else ((Word *)handles)[index] = handle;
}

/* A collective must not be seen to complete before its check has, so the stand-in takes its place. */
static int hide_unchecked(int count, void *handles) {
    Operation op;
    for (int i = 0; i < count; i++) {
        if (!recall(&requests, handle_at(handles, i), &op) || op.role != FOLLOWED || op.is_checked) continue;
        int answer = ask_owner(&op, "is_checked");
        if (answer == RAISED) return RAISED;
        op.is_checked = answer;
        if (answer) remember(&requests, &op);
        else set_handle(handles, i, mpi.stand_in);
    }
    return 0;
}

typedef enum { ONE, ALL, ANY, SOME } Quorum;

/* Makes one of MPI's four tests, and forgets the requests that it frees. `finished` gets the first. */
static int test(Quorum quorum, int count, void *handles, int *is_done, int *indices, void *statuses, Operation *finished) {
    Word room[REQUESTS_ON_STACK], *before = count <= REQUESTS_ON_STACK ? room : malloc((size_t)count * sizeof(Word));
    if (!before) return raise_no_memory();
    for (int i = 0; i < count; i++) before[i] = handle_at(handles, i);
    int error = owned_count ? hide_unchecked(count, handles) : 0;
    if (!error) switch (quorum) {
        case ONE: error = mpi.Test(handles, is_done, statuses); break;
        case ALL: error = mpi.Testall(count, handles, is_done, statuses); break;
        case ANY: error = mpi.Testany(count, handles, indices, is_done, statuses); break;
        case SOME: error = mpi.Testsome(count, handles, is_done, indices, statuses); break;
    }
    for (int i = count - 1; i >= 0; i--) {
        Word after = handle_at(handles, i);
        if (after == mpi.stand_in) set_handle(handles, i, before[i]);
        else if (after != before[i]) drop_request(before[i], finished);
    }
    if (before != room) free(before);
    return error;
}

static int hook_Wait(void *request, void *status) {
    Wait wait;
    Status spare;
    Operation op = {.handle = handle_at(request, 0)};
    recall(&requests, op.handle, &op);
    status = status_or(status, spare);
    begin_wait(&wait, "Wait", &op);
    while (must_wait(&wait, test(ONE, 1, request, &wait.is_done, NULL, status, &wait.op))) continue;
    return end_wait(&wait, status);
}

static void begin_wait_for(Wait *wait, const char *call, int count, void *handles) {
    begin_wait(wait, call, &(Operation){0});
    wait->count = count, wait->requests = handles;
}

/* Waits for the messages in turn and leaves them to be completed, so that the record names the last. */
static void find_latecomer(Wait *wait) {
    Operation op;
    Status status;
    for (int i = 0; i < wait->count && !wait->error; i++) {
        if (!recall(&requests, handle_at(wait->requests, i), &op) || (op.role != SENDS && op.role != RECEIVES)) continue;
        if (mpi.Request_get_status(op.handle, &wait->is_done, status) || wait->is_done) continue;
        wait->op = op;
        describe(&wait->entry, &op);
        publish(&wait->entry);
        while (must_wait(wait, 0))
            if (mpi.Request_get_status(op.handle, &wait->is_done, status)) return;
        if (!wait->error) note_source(&wait->op, status);
    }
}

static int hook_Waitall(int count, void *handles, void *statuses) {
    Wait wait;
    Operation finished;
    begin_wait_for(&wait, "Waitall", count, handles);
    find_latecomer(&wait);
    while (!wait.error && must_wait(&wait, test(ALL, count, handles, &wait.is_done, NULL, statuses, &finished))) continue;
    return end_wait(&wait, NULL);
}

static int hook_Waitany(int count, void *handles, int *index, void *status) {
    Wait wait;
    Status spare;
    status = status_or(status, spare);
    begin_wait_for(&wait, "Waitany", count, handles);
    while (must_wait(&wait, test(ANY, count, handles, &wait.is_done, index, status, &wait.op))) continue;
    describe(&wait.entry, &wait.op);
    return end_wait(&wait, status);
}

static int hook_Waitsome(int count, void *handles, int *done, int *indices, void *statuses) {
    Wait wait;
    begin_wait_for(&wait, "Waitsome", count, handles);
    while (must_wait(&wait, test(SOME, count, handles, &wait.is_done, indices, statuses, &wait.op))) continue;
    if (wait.error != RAISED) *done = wait.is_done;
    describe(&wait.entry, &wait.op);
    return end_wait(&wait, statuses);
}

static int poll_requests(const char *call, Quorum quorum, int count, void *handles, int *is_done, int *indices, void *statuses) {
    Operation finished = {0};
    int error = test(quorum, count, handles, is_done, indices, statuses, &finished);
    if (!error && *is_done) return 0;
    return end_poll(call, &finished, count, finished.handle ? NULL : handles, error);
}

static int hook_Test(void *request, int *is_done, void *status) { return poll_requests("Test", ONE, 1, request, is_done, NULL, status); }

static int hook_Testall(int count, void *handles, int *is_done, void *statuses) {
    return poll_requests("Testall", ALL, count, handles, is_done, NULL, statuses);
}

static int hook_Testany(int count, void *handles, int *index, int *is_done, void *status) {
    return poll_requests("Testany", ANY, count, handles, is_done, index, status);
}

static int hook_Testsome(int count, void *handles, int *done, int *indices, void *statuses) {
    return poll_requests("Testsome", SOME, count, handles, done, indices, statuses);
}

static int hook_Request_get_status(Word request, int *is_done, void *status) {
    Operation op;
    int error = mpi.Request_get_status(request, is_done, status);
    if ((!error && *is_done) || !recall(&requests, normal_handle(request), &op)) return error;
    return end_poll("Get_status", &op, 0, NULL, error);
}

static int note_starts(int count, void *handles) {
    Operation op;
    for (int i = 0; i < count; i++) {
        if (!recall(&requests, handle_at(handles, i), &op)) continue;
        if (op.role == SENDS) record_send("Start", &op);
        if (op.role != FOLLOWED) continue;
        if (ask_owner(&op, "start") == RAISED) return RAISED;
        op.is_checked = false;
        remember(&requests, &op);
    }
    return 0;
}

static int hook_Start(void *request) {
    int error = mpi.Start(request);
    return error ? error : note_starts(1, request);
}

static int hook_Startall(int count, void *handles) {
    int error = mpi.Startall(count, handles);
    return error ? error : note_starts(count, handles);
}

static int hook_Request_free(void *request) {
    Operation op = {0};
    Status status;
    int is_done = true;
    drop_request(handle_at(request, 0), &op);
    if (op.role != UNKNOWN && op.role != FOLLOWED) mpi.Request_get_status(op.handle, &is_done, status);
    if (!is_done) note_loose_end(op);
    return mpi.Request_free(request);
}

/* While Python runs, it says so itself, after the user's callbacks that may yet stop their threads. */
static int hook_Finalize(void) {
    if (!Py_IsInitialized()) finalising_thread = PyThread_get_thread_ident();
    return mpi.Finalize();
}

const Hook wait_hooks[] = {
    {"Wait", NULL, hook_Wait},
    {"Waitall", NULL, hook_Waitall},
    {"Waitany", NULL, hook_Waitany},
    {"Waitsome", NULL, hook_Waitsome},
    HOOKED(Test),
    HOOKED(Testall),
    HOOKED(Testany),
    HOOKED(Testsome),
    HOOKED(Start),
    HOOKED(Startall),
    HOOKED(Request_free),
    HOOKED(Finalize),
    HOOKED(Request_get_status),
    {0},
};
