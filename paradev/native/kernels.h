/* The arithmetic and the copies. Nothing here knows of Python or of other processes. */
#pragma once

#include <stddef.h>

typedef enum { OP_SUM, OP_MEAN, OP_PROD, OP_MIN, OP_MAX, OP_ANY, OP_ALL, OP_AND, OP_OR, OP_XOR, OP_COUNT } Op;

typedef enum {
    TYPE_I8, TYPE_I16, TYPE_I32, TYPE_I64,
    TYPE_U8, TYPE_U16, TYPE_U32, TYPE_U64,
    TYPE_F16, TYPE_BF16, TYPE_F32, TYPE_F64,
    TYPE_C64, TYPE_C128, TYPE_BOOL,
    TYPE_COUNT
} Type;

/* Folds two or more sources, first to last, into `out`, which is one of them or overlaps none. */
typedef void Kernel(char *out, const char *const *sources, int source_count, size_t bytes);

/* NULL where the result would need another type or there is no such kernel. */
Kernel *find_kernel(Type type, Op op);

/* A reduction in stages, for totals that travel between them. Lengths are those of the totals. */
typedef struct {
    void (*widen)(char *totals, const char *from, size_t bytes); /* doubles the length, or is NULL */
    Kernel *fold;
    void (*finish)(char *out, const char *totals, size_t bytes, int divisor); /* NULL for a copy */
} Stages;

Stages find_stages(Type type, Op op);

void copy_bytes(char *to, const char *from, size_t bytes);

/* Where the processor can, overwrites each line without first fetching it from whoever holds it. */
void copy_whole_lines(char *to, const char *from, size_t bytes);

/* Writes straight to memory. */
void copy_past_cache(char *to, const char *from, size_t bytes);
