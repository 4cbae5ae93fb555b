/* What `step.sum` does for each shard. recovery/tree_sum.py describes its tree. */
#pragma once

#include "arrays.h"

int add_sums(PyObject *module);
