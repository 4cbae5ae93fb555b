/* New arrays for results, in memory that is used again. */
#pragma once

#include "arrays.h"

/* Like `np.empty`. It takes no reference to the dtype. NULL with an exception. */
PyObject *new_result(PyArray_Descr *dtype, int axes, const npy_intp *shape);

/* Adds the module's `empty` and `free_idle_results`. -1 with an exception. */
int add_results(PyObject *module);
