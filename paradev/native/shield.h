#pragma once

#include <Python.h>

#include <stdbool.h>

extern PyTypeObject ShieldType, LockType;

/* Whether another thread holds a `Lock`. */
bool is_held_elsewhere(PyObject *lock);
