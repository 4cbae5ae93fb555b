/* What the guard needs in C. paradev/guard/patches.py and blocking.py say what for. */
#pragma once

#include "arrays.h"

/* The MPI handle with which each of mpi4py's objects begins, as its `handle` attribute gives it. */
static inline uintptr_t handle_of(PyObject *object, bool is_narrow) {
    return is_narrow ? (uintptr_t)*(int *)(object + 1) : *(uintptr_t *)(object + 1);
}

extern PyTypeObject DispatchType, CourierType;

int add_dispatch(PyObject *module);
