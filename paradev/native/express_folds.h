/* Express reductions whose op is a function. */
#pragma once

#include "express.h"

/* Gives the result, or DECLINED, or NULL with an exception. */
PyObject *express_fold(Call *call);
