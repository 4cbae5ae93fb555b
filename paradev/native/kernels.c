#include "kernels.h"

#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#include <emmintrin.h>
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

enum { BLOCK = 512 }; /* elements whose running totals stay in the first-level cache */

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A choice without a branch, so that the conversions below vectorise. */
static inline uint32_t choose(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

static inline float widen_bf16(uint16_t half) { return float_from_bits((uint32_t)half << 16); }

static inline uint16_t narrow_bf16(float value) {
    uint32_t bits = bits_from_float(value);
    uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return (uint16_t)choose(value != value, 0x7fc0, nearest_even);
}

static inline float widen_f16(uint16_t half) {
    uint32_t magnitude = half & 0x7fff;
    uint32_t normal = (magnitude << 13) + ((127 - 15) << 23);
    uint32_t tiny = bits_from_float((float)(int32_t)magnitude * 0x1p-24f);
    uint32_t bits = choose(magnitude < 0x400, tiny, normal);
    bits |= choose(magnitude >= 0x7c00, 0x7f800000, 0);
    return float_from_bits(bits | (uint32_t)(half & 0x8000) << 16);
}

static inline uint16_t narrow_f16(float value) {
    uint32_t bits = bits_from_float(value);
    uint32_t magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so this sum rounds for us. */
    uint32_t tiny = bits_from_float(float_from_bits(magnitude) + 0.5f) - bits_from_float(0.5f);
    uint32_t half = choose(magnitude < bits_from_float(0x1p-14f), tiny, normal);
    half = choose(magnitude >= bits_from_float(0x1p16f), 0x7c00, half);
    half = choose(value != value, 0x7e00, half);
    return (uint16_t)(half | ((bits >> 16) & 0x8000));
}

#define SAME(x) (x)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) ((a) * (b))
#define MULTIPLY_WRAPPING(a, b) (1u * (a) * (b)) /* uint16_t alone would promote to int */
#define LESSER(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))
#define GREATER(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define AND(a, b) ((a) & (b))
#define OR(a, b) ((a) | (b))
#define XOR(a, b) ((a) ^ (b))
#define TRUTH(x) ((x) != 0) /* a view can make a bool of any byte */
#define TOTAL(x, n) (x)
#define AVERAGE(x, n) ((x) / (n))

/* Elements of type T are widened to type A, folded, and rounded once at the end. */
#define KERNEL(name, T, A, WIDEN, NARROW, FOLD, FINISH)                                          \
    VECTORISED static void name(char *out, const char *const *sources, int n, size_t bytes) {    \
        size_t count = bytes / sizeof(T), stride = n == 2 ? count : BLOCK;                       \
        for (size_t start = 0; start < count; start += stride) {                                 \
            size_t length = count - start < stride ? count - start : stride;                     \
            T *result = (T *)out + start;                                                        \
            const T *first = (const T *)sources[0] + start;                                      \
            const T *second = (const T *)sources[1] + start;                                     \
            const T *last = (const T *)sources[n - 1] + start;                                   \
            if (n == 2) {                                                                        \
                _Pragma("GCC ivdep") for (size_t i = 0; i < length; i++) {                       \
                    A a = WIDEN(first[i]), b = WIDEN(second[i]);                                 \
                    result[i] = NARROW(FINISH((A)FOLD(a, b), (A)2));                             \
                }                                                                                \
                continue;                                                                        \
            }                                                                                    \
            A running[BLOCK];                                                                    \
            for (size_t i = 0; i < length; i++) {                                                \
                A a = WIDEN(first[i]), b = WIDEN(second[i]);                                     \
                running[i] = (A)FOLD(a, b);                                                      \
            }                                                                                    \
            for (int source = 2; source < n - 1; source++) {                                     \
                const T *next = (const T *)sources[source] + start;                              \
                for (size_t i = 0; i < length; i++) {                                            \
                    A a = running[i], b = WIDEN(next[i]);                                        \
                    running[i] = (A)FOLD(a, b);                                                  \
                }                                                                                \
            }                                                                                    \
            _Pragma("GCC ivdep") for (size_t i = 0; i < length; i++) {                           \
                A a = running[i], b = WIDEN(last[i]);                                            \
                result[i] = NARROW(FINISH((A)FOLD(a, b), (A)n));                                 \
            }                                                                                    \
        }                                                                                        \
    }

#define ORDER_KERNELS(suffix, T, A, WIDEN, NARROW)                                               \
    KERNEL(min_##suffix, T, A, WIDEN, NARROW, LESSER, TOTAL)                                     \
    KERNEL(max_##suffix, T, A, WIDEN, NARROW, GREATER, TOTAL)

#define FLOAT_KERNELS(suffix, T, A, WIDEN, NARROW)                                               \
    KERNEL(sum_##suffix, T, A, WIDEN, NARROW, ADD, TOTAL)                                        \
    KERNEL(mean_##suffix, T, A, WIDEN, NARROW, ADD, AVERAGE)                                     \
    KERNEL(prod_##suffix, T, A, WIDEN, NARROW, MULTIPLY, TOTAL)                                  \
    ORDER_KERNELS(suffix, T, A, WIDEN, NARROW)

/* Signed sums and products have the bits of unsigned ones, which may wrap in C. */
#define INTEGER_KERNELS(bits)                                                                    \
    KERNEL(sum_u##bits, uint##bits##_t, uint##bits##_t, SAME, SAME, ADD, TOTAL)                  \
    KERNEL(prod_u##bits, uint##bits##_t, uint##bits##_t, SAME, SAME, MULTIPLY_WRAPPING, TOTAL)   \
    ORDER_KERNELS(u##bits, uint##bits##_t, uint##bits##_t, SAME, SAME)                           \
    ORDER_KERNELS(i##bits, int##bits##_t, int##bits##_t, SAME, SAME)

/* Bits know no width, so the kernels for bytes serve every integer. */
#define BIT_KERNELS(suffix, WIDEN)                                                               \
    KERNEL(and_##suffix, uint8_t, uint8_t, WIDEN, SAME, AND, TOTAL)                              \
    KERNEL(or_##suffix, uint8_t, uint8_t, WIDEN, SAME, OR, TOTAL)                                \
    KERNEL(xor_##suffix, uint8_t, uint8_t, WIDEN, SAME, XOR, TOTAL)

BIT_KERNELS(bits, SAME)
BIT_KERNELS(bool, TRUTH)
INTEGER_KERNELS(8)
INTEGER_KERNELS(16)
INTEGER_KERNELS(32)
INTEGER_KERNELS(64)
FLOAT_KERNELS(f16, uint16_t, float, widen_f16, narrow_f16)
FLOAT_KERNELS(bf16, uint16_t, float, widen_bf16, narrow_bf16)
FLOAT_KERNELS(f32, float, float, SAME, SAME)
FLOAT_KERNELS(f64, double, double, SAME, SAME)

#define INTEGER_ROW(sign, bits) \
    {sum_u##bits, NULL, prod_u##bits, min_##sign##bits, max_##sign##bits, [OP_AND] = and_bits, or_bits, xor_bits}
#define FLOAT_ROW(suffix) {sum_##suffix, mean_##suffix, prod_##suffix, min_##suffix, max_##suffix}

static Kernel *const kernels[TYPE_COUNT][OP_COUNT] = {
    [TYPE_I8] = INTEGER_ROW(i, 8),     [TYPE_I16] = INTEGER_ROW(i, 16),
    [TYPE_I32] = INTEGER_ROW(i, 32),   [TYPE_I64] = INTEGER_ROW(i, 64),
    [TYPE_U8] = INTEGER_ROW(u, 8),     [TYPE_U16] = INTEGER_ROW(u, 16),
    [TYPE_U32] = INTEGER_ROW(u, 32),   [TYPE_U64] = INTEGER_ROW(u, 64),
    [TYPE_F16] = FLOAT_ROW(f16),       [TYPE_BF16] = FLOAT_ROW(bf16),
    [TYPE_F32] = FLOAT_ROW(f32),       [TYPE_F64] = FLOAT_ROW(f64),
    [TYPE_C64] = {sum_f32, mean_f32},  [TYPE_C128] = {sum_f64, mean_f64},
    [TYPE_BOOL] = {[OP_MIN] = and_bool, or_bool, or_bool, and_bool, and_bool, or_bool, xor_bool},
};

Kernel *find_kernel(Type type, Op op) { return kernels[type][op]; }

#define WIDENER(suffix)                                                                          \
    VECTORISED static void widen_all_##suffix(char *totals, const char *from, size_t bytes) {    \
        for (size_t i = 0; i < bytes / sizeof(float); i++)                                       \
            ((float *)totals)[i] = widen_##suffix(((const uint16_t *)from)[i]);                  \
    }

#define FINISHER(suffix, T, A, NARROW)                                                           \
    VECTORISED static void finish_##suffix(char *out, const char *totals, size_t bytes, int n) { \
        for (size_t i = 0; i < bytes / sizeof(A); i++)                                           \
            ((T *)out)[i] = NARROW(AVERAGE(((const A *)totals)[i], (A)n));                       \
    }

WIDENER(f16)
WIDENER(bf16)
FINISHER(f16, uint16_t, float, narrow_f16)
FINISHER(bf16, uint16_t, float, narrow_bf16)
FINISHER(f32, float, float, SAME)
FINISHER(f64, double, double, SAME)

Stages find_stages(Type type, Op op) {
    Op fold = op == OP_MEAN ? OP_SUM : op;
    if (type == TYPE_F16) return (Stages){widen_all_f16, kernels[TYPE_F32][fold], finish_f16};
    if (type == TYPE_BF16) return (Stages){widen_all_bf16, kernels[TYPE_F32][fold], finish_bf16};
    if (op != OP_MEAN) return (Stages){NULL, kernels[type][op], NULL};
    return (Stages){NULL, kernels[type][fold], type == TYPE_F32 || type == TYPE_C64 ? finish_f32 : finish_f64};
}

/* The processor's own prefetching stops at the end of each small page, and a slot has only those.
 * What lies past the copy's end is left alone, since a peer may be writing it. */
static inline void prefetch_beyond(const char *place, size_t left) {
    if (left > 2048) __builtin_prefetch(place + 2048);
}

typedef char Vector __attribute__((vector_size(32), aligned(1), may_alias));

/* On AMD processors glibc's memcpy is slow between numpy's buffers and page-aligned ones. */
VECTORISED void copy_bytes(char *to, const char *from, size_t bytes) {
    size_t done = bytes < 1024 ? 0 : -(uintptr_t)to % 64; /* so that no store straddles two lines */
    if (done) memcpy(to, from, done);
    for (; done + 2 * sizeof(Vector) <= bytes; done += 2 * sizeof(Vector)) {
        const Vector *source = (const Vector *)(from + done);
        Vector *target = (Vector *)(to + done);
        prefetch_beyond(from + done, bytes - done);
        Vector low = source[0], high = source[1];
        target[0] = low;
        target[1] = high;
    }
    memcpy(to + done, from + done, bytes - done);
}

void copy_whole_lines(char *to, const char *from, size_t bytes) {
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
#else
    memcpy(to, from, bytes);
#endif
}

void copy_past_cache(char *to, const char *from, size_t bytes) {
    size_t done = 0;
#if defined(__x86_64__) && defined(__GLIBC__)
    if (bytes >= 1024) {
        done = -(uintptr_t)to % 64;
        memcpy(to, from, done);
        for (; done + 64 <= bytes; done += 64) {
            prefetch_beyond(from + done, bytes - done);
            for (size_t i = done; i < done + 64; i += 16)
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        }
        _mm_sfence();
    }
#endif
    copy_bytes(to + done, from + done, bytes - done);
}
