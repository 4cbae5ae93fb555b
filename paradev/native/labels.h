/* The values that native code can carry by itself, and the labels that say what is coming.
 *
 * An array's label has its dtype and shape, and its data travels apart. Any other value that holds
 * no array lies whole in its label. Nests of arrays and other libraries' arrays are left to Python.
 */
#pragma once

#include "arrays.h"

typedef enum { ARRAY, NUMPY_SCALAR, MARSHALLED, PICKLED } Form;

/* A label is a multiple of 8 bytes long, and lies at a multiple of 8. */
typedef struct {
    uint8_t form, dtype, axes, unused;
    uint32_t text_bytes; /* of what is marshalled or pickled, which stands in place of the shape */
    int64_t shape[];
} Label;

enum { MOST_AXES = 8 };

/* A value on its way out. It may point into itself, so it must not be copied. */
typedef struct {
    const Label *label;
    const char *data;
    size_t bytes;
    PyObject *holder; /* keeps the label or the data alive */
    int64_t room[1 + MOST_AXES], scalar[2];
} Parcel;

/* These give 1, or 0 for a value that is left to Python, or -1 with an exception. In each case
 * `drop_parcel` follows. A strided array is copied, and packing an object may run Python. */
int pack_value(Parcel *parcel, PyObject *value);

/* The same for arrays and numbers alone. A number becomes a 0-d array, as in numpy. */
int pack_as_array(Parcel *parcel, PyObject *value);

/* Converts what `pack_as_array` has packed to one of numpy's types, such as NPY_DOUBLE. */
int cast_parcel(Parcel *parcel, PyObject *value, int type);

/* The number in a parcel's `scalar`, as numpy's if `like` is and otherwise as Python's. */
PyObject *number_in(const Parcel *parcel, PyObject *like);

static inline void drop_parcel(Parcel *parcel) { Py_CLEAR(parcel->holder); }

/* Writes the label of an array that may be strided. False if it can have none. */
bool label_array(int64_t room[1 + MOST_AXES], PyObject *array);

/* Whether it is an array that may be written, though it may be strided. If so, writes its label. */
bool label_out(int64_t room[1 + MOST_AXES], PyObject *out);

/* Whether data can be written straight into this value. If so, writes its label. */
bool label_target(int64_t room[1 + MOST_AXES], PyObject *out);

/* Whether it is made only of None, numbers, strings, bytes, tuples, lists and dicts. */
bool is_plain_data(PyObject *value);

static inline size_t label_bytes(const Label *label) {
    return sizeof *label + label->axes * sizeof *label->shape + ((size_t)label->text_bytes + 7) / 8 * 8;
}

static inline bool labels_match(const Label *a, const Label *b) {
    return label_bytes(a) == label_bytes(b) && !memcmp(a, b, label_bytes(a));
}

/* The bytes that travel apart from the label, and those of one row of them. */
size_t data_bytes(const Label *label);
size_t row_bytes(const Label *label);

/* The kernels' type for an array's label, or -1. */
int type_in(const Label *label);

/* The value of a label. An array's data, `data_bytes` long, is still to be written. Reading an
 * object may run Python. NULL with an exception. */
PyObject *open_label(const Label *label);
