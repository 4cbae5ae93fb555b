/* The part of a line of pending calls that an issue and a prompt join pass through.
 *
 * collectives/line.py has the reasoning, and subclasses of both types with everything else. No
 * Python runs between a look at the line and a change to it, so the GIL is their lock.
 */
#include "express.h"

#include <structmember.h>

typedef struct Ticket Ticket;

typedef struct {
    PyObject_HEAD
    PyObject *express, *tickets, *ticket_type;
    Sequence *sequence;
    Ticket *running;
    unsigned long runner;
    char is_asleep;
} Line;

struct Ticket {
    PyObject_HEAD
    Line *line;
    PyObject *kind, *fields, *work, *variables, *place, *result, *error;
    unsigned long long salt;
    int offset;
    char is_cancelled, is_over;
};

static PyObject *append_name, *popleft_name, *pop_name;

static Ticket *make_ticket(PyTypeObject *type, Line *line, PyObject *kind, PyObject *place) {
    Ticket *self = (Ticket *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->line = (Line *)Py_NewRef(line);
    self->kind = Py_NewRef(kind);
    self->place = Py_NewRef(place);
    self->salt = line->sequence->salt;
    if (!(self->variables = PyContext_CopyCurrent())) Py_CLEAR(self);
    return self;
}

static PyObject *line_add(PyObject *object, PyObject *ticket) {
    Line *self = (Line *)object;
    if (!PyObject_TypeCheck(ticket, &TicketType)) return PyErr_Format(PyExc_TypeError, "%R is no ticket", ticket);
    PyObject *none = PyObject_CallMethodOneArg(self->tickets, append_name, ticket);
    if (!none) return NULL;
    self->sequence->issued++;
    if (self->is_asleep) Py_SETREF(none, PyObject_CallMethod(object, "rouse", NULL));
    return none;
}

PyObject *issue_call(PyObject *line, const Arguments *given) {
    Line *self = (Line *)line;
    PyFrameObject *frame = PyEval_GetFrame();
    if (!frame || !self->ticket_type) return Py_NewRef(DECLINED);
    PyObject *code = (PyObject *)PyFrame_GetCode(frame), *none = NULL;
    Ticket *ticket = make_ticket((PyTypeObject *)self->ticket_type, self, PyTuple_GET_ITEM(given->record, 0), code);
    Py_DECREF(code);
    if (ticket && (ticket->fields = PyTuple_New(FIELD_COUNT))) {
        for (int i = 0; i < FIELD_COUNT; i++) PyTuple_SET_ITEM(ticket->fields, i, Py_NewRef(((PyObject *const *)given)[i]));
        ticket->offset = PyFrame_GetLasti(frame);
        none = line_add(line, (PyObject *)ticket);
    }
    if (!none) Py_CLEAR(ticket);
    Py_XDECREF(none);
    return (PyObject *)ticket;
}

static PyObject *make_call_of(Line *self, Ticket *ticket) {
    if (PyContext_Enter(ticket->variables)) return NULL;
    PyObject *result = ticket->fields && !ticket->is_cancelled
                           ? run_issued(self->express, PySequence_Fast_ITEMS(ticket->fields), ticket->salt)
                           : Py_NewRef(DECLINED);
    if (result == DECLINED) Py_SETREF(result, PyObject_CallMethod((PyObject *)self, "run_in_python", "O", ticket));
    if (PyContext_Exit(ticket->variables)) Py_CLEAR(result);
    return result;
}

/* Makes the first call on this thread. 0 if there is none or it must wait, -1 with an exception. */
static int advance(Line *self) {
    Sequence *sequence = self->sequence;
    unsigned long thread = PyThread_get_thread_ident();
    if (self->running || !sequence->issued || sequence->holder == thread) return 0;
    Ticket *ticket = (Ticket *)PySequence_GetItem(self->tickets, 0);
    if (!ticket) return -1;
    self->running = ticket, self->runner = thread;
    unsigned long long number = sequence->number;
    PyObject *interruption = NULL;
    if (!(ticket->result = make_call_of(self, ticket))) {
        Py_XSETREF(ticket->error, take_error());
        PyObject *none = PyObject_CallMethod((PyObject *)self, "_note_failure", "Oi", ticket, sequence->number != number);
        if (!none) interruption = take_error();
        Py_XDECREF(none);
    }
    ticket->is_over = ticket->result || (ticket->error && ticket->error != Py_None);
    if (ticket->is_over) {
        Py_XDECREF(PyObject_CallMethodNoArgs(self->tickets, popleft_name));
        sequence->issued--;
    }
    self->running = NULL, self->runner = 0;
    if (ticket->is_over) { /* They hold the input. */
        Py_CLEAR(ticket->fields);
        Py_CLEAR(ticket->work);
    }
    Py_DECREF(ticket);
    if (!interruption) return 1;
    PyErr_Restore(Py_NewRef(Py_TYPE(interruption)), interruption, PyException_GetTraceback(interruption));
    return -1;
}

static PyObject *line_advance(PyObject *self, PyObject *unused) {
    int has_run = advance((Line *)self);
    return has_run < 0 ? NULL : PyBool_FromLong(has_run);
}

static PyObject *line_pop_waiting(PyObject *object, PyObject *unused) {
    Line *self = (Line *)object;
    if (self->sequence->issued <= (self->running != NULL)) Py_RETURN_NONE;
    PyObject *ticket = PyObject_CallMethodNoArgs(self->tickets, pop_name);
    if (ticket) self->sequence->issued--;
    return ticket;
}

static int line_init(PyObject *object, PyObject *args, PyObject *kwargs) {
    Line *self = (Line *)object;
    PyObject *express, *sequence, *tickets;
    if (!intern(&append_name, "append") || !intern(&popleft_name, "popleft") || !intern(&pop_name, "pop")) return -1;
    if (!PyArg_ParseTuple(args, "O!O!O", &ExpressType, &express, &SequenceType, &sequence, &tickets)) return -1;
    Py_XSETREF(self->express, Py_NewRef(express));
    Py_XSETREF(self->sequence, (Sequence *)Py_NewRef(sequence));
    Py_XSETREF(self->tickets, Py_NewRef(tickets));
    self->is_asleep = true;
    use_line(express, object);
    return 0;
}

static int line_traverse(PyObject *object, visitproc visit, void *arg) {
    Line *self = (Line *)object;
    Py_VISIT(self->express);
    Py_VISIT(self->tickets);
    Py_VISIT(self->ticket_type);
    return 0;
}

static int line_clear(PyObject *object) {
    Line *self = (Line *)object;
    Py_CLEAR(self->express);
    Py_CLEAR(self->tickets);
    Py_CLEAR(self->ticket_type);
    return 0;
}

static void line_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    line_clear(self);
    Py_XDECREF(((Line *)self)->sequence);
    Py_TYPE(self)->tp_free(self);
}

#define MEMBER(owner, name, type, flags) {#name, type, offsetof(owner, name), flags, NULL}

PyTypeObject LineType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Line",
    .tp_basicsize = sizeof(Line),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_init = line_init,
    .tp_traverse = line_traverse,
    .tp_clear = line_clear,
    .tp_dealloc = line_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"add", line_add, METH_O, NULL},
        {"advance", line_advance, METH_NOARGS, NULL},
        {"pop_waiting", line_pop_waiting, METH_NOARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        MEMBER(Line, tickets, T_OBJECT, READONLY),
        MEMBER(Line, running, T_OBJECT, READONLY),
        MEMBER(Line, runner, T_ULONG, READONLY),
        MEMBER(Line, is_asleep, T_BOOL, 0),
        MEMBER(Line, ticket_type, T_OBJECT, 0),
        {0},
    },
};

/* Only the plainest case is settled here: the call is next, runs on the device's own thread and succeeds. */
static PyObject *ticket_join(PyObject *object, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    Ticket *self = (Ticket *)object;
    if (!count && !names && self->line->sequence->express_thread == PyThread_get_thread_ident()) {
        if (!self->is_over && self->line->sequence->issued == 1 && advance(self->line) < 0) return NULL;
        if (self->is_over && self->result) return Py_NewRef(self->result);
    }
    PyObject *method = PyObject_GetAttrString(object, "_join");
    PyObject *result = method ? PyObject_Vectorcall(method, args, (size_t)count, names) : NULL;
    Py_XDECREF(method);
    return result;
}

static PyObject *ticket_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *line, *kind, *site;
    if (!PyArg_ParseTuple(args, "O!UU", &LineType, &line, &kind, &site)) return NULL;
    return (PyObject *)make_ticket(type, (Line *)line, kind, site);
}

static int ticket_traverse(PyObject *object, visitproc visit, void *arg) {
    Ticket *self = (Ticket *)object;
    Py_VISIT(self->line);
    Py_VISIT(self->fields);
    Py_VISIT(self->work);
    Py_VISIT(self->variables);
    Py_VISIT(self->result);
    Py_VISIT(self->error);
    return 0;
}

static int ticket_clear(PyObject *object) {
    Ticket *self = (Ticket *)object;
    Py_CLEAR(self->fields);
    Py_CLEAR(self->work);
    Py_CLEAR(self->result);
    Py_CLEAR(self->error);
    return 0;
}

static void ticket_dealloc(PyObject *object) {
    Ticket *self = (Ticket *)object;
    PyObject_GC_UnTrack(object);
    ticket_clear(object);
    Py_XDECREF(self->line);
    Py_XDECREF(self->kind);
    Py_XDECREF(self->place);
    Py_XDECREF(self->variables);
    Py_TYPE(object)->tp_free(object);
}

PyTypeObject TicketType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "paradev.native._native.Ticket",
    .tp_basicsize = sizeof(Ticket),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = ticket_new,
    .tp_traverse = ticket_traverse,
    .tp_clear = ticket_clear,
    .tp_dealloc = ticket_dealloc,
    .tp_methods = (PyMethodDef[]){{"join", _PyCFunction_CAST(ticket_join), METH_FASTCALL | METH_KEYWORDS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        MEMBER(Ticket, line, T_OBJECT, READONLY),
        MEMBER(Ticket, kind, T_OBJECT, READONLY),
        MEMBER(Ticket, fields, T_OBJECT, READONLY),
        MEMBER(Ticket, work, T_OBJECT, 0),
        MEMBER(Ticket, place, T_OBJECT, READONLY),
        MEMBER(Ticket, offset, T_INT, READONLY),
        MEMBER(Ticket, salt, T_ULONGLONG, READONLY),
        MEMBER(Ticket, result, T_OBJECT, READONLY),
        MEMBER(Ticket, error, T_OBJECT, 0),
        MEMBER(Ticket, is_cancelled, T_BOOL, 0),
        MEMBER(Ticket, is_over, T_BOOL, 0),
        {0},
    },
};
