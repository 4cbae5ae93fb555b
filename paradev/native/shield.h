#pragma once

#include <Python.h>

#include <stdbool.h>

extern PyTypeObject ShieldType, LockType;

/* Whether another thread holds a `Lock`. */
bool is_held_elsewhere(PyObject *lock);

/* Whether this thread holds it. It needs no GIL. */
bool is_held_here(PyObject *lock);

/* Hold a `Lock` for native code, which runs no signal handler and so needs no shield. */
void take_lock(PyObject *lock);
void release_lock(PyObject *lock);
