#pragma once

#include <Python.h>

int add_watchers(PyObject *module);
