/* The first round of a reduction by a function. collectives/folds.py does the rest. */
#include "express_folds.h"

static PyObject *name_key, *finish_key, *offer_attribute;

/* Remembers the last that is built in, such as `max`. Any other may hold data that must be let go. */
static PyObject *name_of(PyObject *function) {
    static PyObject *last, *last_name;
    if (function == last) return Py_NewRef(last_name);
    PyObject *name = PyObject_CallOneArg(python_helper(&name_key, "name_of_fold"), function);
    PyObject *owner = name && PyCFunction_Check(function) ? PyCFunction_GET_SELF(function) : NULL;
    if (owner && PyModule_Check(owner)) {
        Py_XSETREF(last_name, Py_NewRef(name));
        Py_XSETREF(last, Py_NewRef(function));
    }
    return name;
}

/* The carrier's `offer`, with the fingerprint filled in. */
static PyObject *offer_of(Carrier *carrier, uint64_t fingerprint) {
    PyObject *method = intern(&offer_attribute, "offer") ? PyObject_GetAttr((PyObject *)carrier, offer_attribute) : NULL;
    PyObject *number = method ? PyLong_FromUnsignedLongLong(fingerprint) : NULL;
    PyObject *bound = number ? PyMethod_New(method, number) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(number);
    return bound;
}

static PyObject *fold(Call *call, uint64_t fingerprint) {
    const Arguments *given = call->given;
    Carrier *carrier = call->carrier;
    Offer offer;
    Pattern gather = call->pattern & SCANS ? JOINS : JOINS | TO_ROOT;
    int is_made = make_offer(&offer, carrier, gather, given->x, call->root, true, Py_None);
    PyObject *values = is_made > 0 && begin_call(call) ? settle_offer(&offer, carrier, fingerprint) : NULL;
    drop_offer(&offer);
    if (!values) return PyErr_Occurred() ? NULL : Py_NewRef(DECLINED);
    PyObject *is_exclusive = given->exclusive == Py_True ? Py_True : Py_False;
    return PyObject_CallFunction(python_helper(&finish_key, "finish_fold"), "NOONOiiiO", offer_of(carrier, fingerprint), call->kind,
                                 given->x, values, given->op, carrier->rank, carrier->size, call->root, is_exclusive);
}

PyObject *express_fold(Call *call) {
    if (call->given->out != Py_None || call->given->in_place == Py_True) return Py_NewRef(DECLINED);
    /* Ranks compare the function's name. */
    Arguments named = *call->given;
    if (!(named.op = name_of(named.op))) return NULL;
    Call twin = *call;
    twin.given = &named;
    PyObject *result = PyUnicode_Check(named.op) ? fold(call, end_fingerprint(&twin, begin_fingerprint(&twin)))
                                                 : Py_NewRef(DECLINED);
    Py_DECREF(named.op);
    return result;
}
