/* The one entry of the express collectives. A collective's pattern says what to do for it. */
#include "express.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    PyObject *carrier, *finish, *line;
} Express;

static PyObject *exclusive_fact, *parts_fact, *root_fact;

uint64_t begin_fingerprint(const Call *call) {
    uint64_t hash = mix_text(call->salt, call->kind);
    return mix_text(mix_text(hash, call->given->name), call->given->op);
}

uint64_t end_fingerprint(const Call *call, uint64_t hash) {
    if (call->given->exclusive == Py_True) hash = mix(mix_text(hash, exclusive_fact), 1);
    if (call->given->parts == Py_True && (call->pattern & JOINS)) hash = mix(mix_text(hash, parts_fact), 1);
    return call->pattern & (FROM_ROOT | TO_ROOT) ? mix(mix_text(hash, root_fact), (uint64_t)call->root) : hash;
}

/* Any thread may run a pending call, but not while a reason is held at the gate. */
static bool may_begin(const Call *call) {
    const Sequence *sequence = call->carrier->sequence;
    return call->was_issued ? !sequence->holder && sequence->express_thread : is_gate_open(sequence);
}

bool begin_call(Call *call) {
    const Arguments *given = call->given;
    Sequence *sequence = call->carrier->sequence;
    if ((call->has_begun = may_begin(call))) take_number(sequence, call->kind, given->name, given->timeout, given->x);
    return call->has_begun;
}

static PyObject *express_barrier(Call *call) {
    Carrier *carrier = call->carrier;
    Note notes[carrier->size];
    if (!begin_call(call)) return Py_NewRef(DECLINED);
    Range nothing = whole(&(Stream){0});
    return carrier->transfers->share(carrier, begin_fingerprint(call), nothing, notes) ? NULL : Py_NewRef(Py_None);
}

static PyObject *express_move(Call *call) {
    const Arguments *given = call->given;
    Offer offer;
    int is_made = make_offer(&offer, call->carrier, call->pattern, given->x, call->root, given->parts == Py_True, given->out);
    PyObject *result = is_made < 0 ? NULL
                       : is_made && begin_call(call)
                           ? settle_offer(&offer, call->carrier, end_fingerprint(call, begin_fingerprint(call)))
                           : Py_NewRef(DECLINED);
    drop_offer(&offer);
    return result;
}

static bool is_flag(PyObject *value) { return value == Py_None || PyBool_Check(value); }

static bool read_options(Call *call) {
    const Arguments *given = call->given;
    if (!are_plain_options(given->name, given->timeout) || given->weight != Py_None) return false;
    if (!is_flag(given->parts) || !is_flag(given->exclusive) || !is_flag(given->in_place)) return false;
    call->kind = PyTuple_GET_ITEM(given->record, 0);
    call->pattern = (Pattern)PyLong_AsLong(PyTuple_GET_ITEM(given->record, 1));
    if (!(call->pattern & (FROM_ROOT | TO_ROOT))) return true;
    int overflow;
    long root = PyLong_CheckExact(given->root) ? PyLong_AsLongAndOverflow(given->root, &overflow) : -1;
    call->root = (int)root;
    return root >= 0 && root < call->carrier->size;
}

PyObject *take_error(void) {
    PyObject *type, *error, *trace;
    PyErr_Fetch(&type, &error, &trace);
    PyErr_NormalizeException(&type, &error, &trace);
    if (trace) PyException_SetTraceback(error, trace);
    Py_XDECREF(type);
    Py_XDECREF(trace);
    return error;
}

/* Leaves the rest of a call to Python: one that has failed, or whose ranks take the general way. */
static PyObject *hand_over(Express *self, PyObject *const *fields) {
    PyObject *error = take_error(), *all[1 + FIELD_COUNT] = {error ? error : Py_None};
    memcpy(all + 1, fields, sizeof(Arguments));
    PyObject *result = PyObject_Vectorcall(self->finish, all, 1 + FIELD_COUNT, NULL);
    Py_XDECREF(error);
    return result;
}

static PyObject *make_call(Express *self, PyObject *const *fields, uint64_t salt, bool was_issued) {
    Arguments given;
    memcpy(&given, fields, sizeof given);
    Call call = {.given = &given, .carrier = (Carrier *)self->carrier, .salt = salt, .was_issued = was_issued};
    if (!call.carrier || !may_begin(&call) || !read_options(&call)) return Py_NewRef(DECLINED);

    Py_INCREF(call.carrier); /* Another thread may close the device. */
    PyObject *result = call.pattern & REDUCES ? express_reduction(&call) : call.pattern ? express_move(&call) : express_barrier(&call);
    if (!result || (call.has_begun && result == DECLINED)) {
        Py_XDECREF(result);
        result = hand_over(self, fields);
    } else if (call.has_begun) {
        end_call(call.carrier->sequence);
    }
    Py_DECREF(call.carrier);
    return result;
}

static PyObject *express_call(PyObject *object, PyObject *const *args, size_t flags, PyObject *keywords) {
    Express *self = (Express *)object;
    if (PyVectorcall_NARGS(flags) != FIELD_COUNT || keywords || !PyTuple_CheckExact(args[0]) || PyTuple_GET_SIZE(args[0]) != 2)
        return PyErr_Format(PyExc_TypeError, "an express call takes a record and every field");
    if (!self->carrier) return Py_NewRef(DECLINED);
    const Arguments *given = (const Arguments *)args;
    const Sequence *sequence = ((Carrier *)self->carrier)->sequence;
    if (given->wait == Py_True) return make_call(self, args, sequence->salt, false);
    unsigned long thread = PyThread_get_thread_ident();
    bool may_issue = self->line && sequence->express_thread == thread && sequence->holder != thread;
    /* A function folds tensors in several calls, which only Python can make. */
    if (given->wait != Py_False || !may_issue || PyCallable_Check(given->op)) return Py_NewRef(DECLINED);
    return issue_call(self->line, given);
}

void use_line(PyObject *express, PyObject *line) { Py_XSETREF(((Express *)express)->line, Py_NewRef(line)); }

PyObject *run_issued(PyObject *express, PyObject *const *fields, uint64_t salt) {
    return make_call((Express *)express, fields, salt, true);
}

static PyObject *express_use(PyObject *self, PyObject *carrier) {
    if (!PyObject_TypeCheck(carrier, &CarrierType)) return PyErr_Format(PyExc_TypeError, "%R is no carrier", carrier);
    Py_XSETREF(((Express *)self)->carrier, Py_NewRef(carrier));
    Py_RETURN_NONE;
}

static PyObject *express_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *finish;
    if (!intern(&exclusive_fact, "exclusive") || !intern(&parts_fact, "parts") || !intern(&root_fact, "root")) return NULL;
    Express *self = PyArg_ParseTuple(args, "O", &finish) ? (Express *)type->tp_alloc(type, 0) : NULL;
    if (self) self->call = express_call, self->finish = Py_NewRef(finish);
    return (PyObject *)self;
}

static int express_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Express *)self)->carrier);
    Py_VISIT(((Express *)self)->finish);
    Py_VISIT(((Express *)self)->line);
    return 0;
}

static void express_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Express *)self)->carrier);
    Py_DECREF(((Express *)self)->finish);
    Py_XDECREF(((Express *)self)->line);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject ExpressType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Express",
    .tp_basicsize = sizeof(Express),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = express_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Express, call),
    .tp_traverse = express_traverse,
    .tp_dealloc = express_dealloc,
    .tp_methods = (PyMethodDef[]){{"use", express_use, METH_O, NULL}, {0}},
};
