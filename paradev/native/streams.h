/* Arrays laid end to end. */
#pragma once

#include "kernels.h"

/* One array. The parts of a stream travel end to end, which is all that fusion takes. */
typedef struct {
    const char *input;
    char *output; /* NULL if this rank does not keep the result */
    size_t offset, bytes;
    Kernel *kernel;
    Type type; /* only if there is a kernel */
} Part;

typedef struct {
    Part *parts;
    size_t count, bytes;
} Stream;

/* Gives the parts their offsets. */
static inline Stream stream_of(Part *parts, size_t count) {
    size_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        parts[i].offset = offset;
        offset += (parts[i].bytes + 7) / 8 * 8; /* so that no cut falls inside a number */
    }
    return (Stream){parts, count, offset};
}
