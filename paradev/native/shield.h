#pragma once

#include <Python.h>

extern PyTypeObject ShieldType, LockType;
