/* The flight recorder: what this process is doing and has just done, where others can read it.
 *
 * The memory belongs to paradev/diagnostics/recorder.py, which mirrors this layout. Readers
 * take no lock, since they may be reading a corpse. Guarded calls write without the GIL. So writers
 * of the trace take a lock, while two threads that race for the flight ring may share a place there.
 */
#pragma once

#include "arrays.h"

enum { FLIGHT_RECORDS = 256, TRACE_RECORDS = 1 << 15, SHOWN_AXES = 5 };
typedef enum { COLLECTIVE, EXECUTED, COMPUTE, SEND, RECEIVE, STEP, UPKEEP, ITEM } Category;

typedef struct {
    int64_t start, arrival, end; /* in ns, or 0. Arrival is when it was ready for its peers. */
    uint64_t number;
    uint32_t device; /* the same on all ranks of a device */
    uint16_t ranks, turn; /* turn counts the collectives inside an op's kernel */
    uint32_t thread;
    uint32_t arrays; /* of which the first gives the dtype and shape */
    uint64_t bytes;
    int64_t shape[SHOWN_AXES];
    uint8_t category, failed, axes;
    char dtype[13], kind[32], name[64];
} Record;

/* A record in the making, and its place in the flight ring. */
typedef struct {
    Record record;
    uint64_t index;
} Entry;

void begin_entry(Entry *entry, Category category, PyObject *kind, PyObject *name, uint64_t number);

/* The same with no words, which needs no GIL. Nor do `arrive`, `publish` and `end_entry`. */
void begin_bare_entry(Entry *entry, Category category, uint64_t number);

/* Adds the arrays of an array, a tensor or a nest. Sets no exception. */
void describe_entry(Entry *entry, PyObject *value);

void arrive(Entry *entry);
void publish(const Entry *entry);
void end_entry(Entry *entry);

/* Gives a `Span` that goes on with the entry, or NULL with an exception. */
PyObject *span_of(const Entry *entry);

/* Adds the recorder's type and functions to the module. -1 with an exception. */
int add_recorder(PyObject *module);
