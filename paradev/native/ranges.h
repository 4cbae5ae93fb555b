/* Ranges of a stream's bytes, and what each of its arrays has of one. */
#pragma once

#include <stdbool.h>

#include "pacing.h"
#include "streams.h"

enum { UNCACHED_BYTES = 8 << 20 }; /* an output this large would only push all else out of the cache */

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t most(size_t a, size_t b) { return a > b ? a : b; }

typedef struct {
    const Stream *stream;
    size_t start, stop;
} Range;

static inline Range whole(const Stream *stream) { return (Range){stream, 0, stream->bytes}; }

static inline size_t length_of(Range range) { return range.stop - range.start; }

static inline Range piece_of(Range range, size_t index, size_t piece) {
    size_t start = least(range.start + index * piece, range.stop);
    return (Range){range.stream, start, least(start + piece, range.stop)};
}

/* What one part has of a range. */
typedef struct {
    const Part *part;
    size_t in_part, in_range, bytes;
} Span;

static inline bool next_span(Range range, Span *span) {
    const Part *parts = range.stream->parts, *end = parts + range.stream->count;
    const Part *part = span->part ? span->part + 1 : parts;
    if (!span->part) {
        for (size_t left = range.stream->count; left > 1;) {
            size_t half = left / 2;
            if (part[half].offset <= range.start) part += half;
            left -= half;
        }
    }
    for (; part != end && part->offset < range.stop; part++) {
        size_t start = most(part->offset, range.start);
        size_t stop = least(part->offset + part->bytes, range.stop);
        if (start < stop) {
            *span = (Span){part, start - part->offset, start - range.start, stop - start};
            return true;
        }
    }
    return false;
}

#define EACH_SPAN(span, range) for (Span span = {0}; next_span(range, &span);)

/* An output that is its own input has just been read, so it is in the cache already. */
static inline bool is_cached(Range range, Span span) {
    return range.stream->bytes < UNCACHED_BYTES || span.part->output == span.part->input;
}

static inline void write_output(Range range, Span span, const char *from) {
    if (span.part->output) (is_cached(range, span) ? copy_for_self : copy_for_later)(span.part->output + span.in_part, from, span.bytes);
}

/* Copies the inputs of a range to where they lie end to end. */
static inline void copy_inputs(Range range, char *to) {
    EACH_SPAN(span, range) copy_bytes(to + span.in_range, span.part->input + span.in_part, span.bytes);
}

/* Copies the inputs of a range to its outputs. */
static inline void copy_own(Range range) {
    EACH_SPAN(span, range)
        if (span.part->output != span.part->input) write_output(range, span, span.part->input + span.in_part);
}
