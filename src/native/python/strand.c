#include "python/module.h"

#include <stdio.h>

#include "core/calling.h"
#include "core/interrupt.h"

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    PyObject *templates; /* a list that keeps their bytes alive */
    nv_strand *strand;
} StrandObject;

/* `members` has each rank's link and name. */
static bool open_strand(StrandObject *self, const uint8_t *tag, int rank, PyObject *members,
                        nv_strand_limits limits, int *links, const char **names) {
    nv_engine *engine = self->owner->engine;
    int size = (int)PyList_Size(members);
    for (int i = 0; i < size; i++) {
        if (!PyArg_Parse(PyList_GetItem(members, i), "(is)", &links[i], &names[i])) return false;
        if (links[i] < 0 || links[i] >= engine->size) {
            PyErr_Format(PyExc_ValueError, "there is no link %d", links[i]);
            return false;
        }
    }
    NV_WITH_ENGINE(engine,
                   self->strand = nv_strand_new(engine, tag, rank, size, links, limits));
    if (!self->strand) return PyErr_NoMemory();
    self->strand->caller.call = nv_strand_call;
    for (int i = 0; i < size; i++)
        snprintf(self->strand->members[i].name, sizeof self->strand->members[i].name, "%s",
                 names[i]);
    return true;
}

PyObject *nv_open_strand(EngineObject *owner, PyObject *arguments) {
    const uint8_t *tag;
    Py_ssize_t length;
    int rank;
    PyObject *members;
    nv_strand_limits limits;
    if (!PyArg_ParseTuple(arguments, "y#iO!(ddd)", &tag, &length, &rank, &PyList_Type, &members,
                          &limits.eager_bytes, &limits.window_bytes, &limits.op_timeout))
        return NULL;
    Py_ssize_t size = PyList_Size(members);
    if (length != NV_TAG_BYTES || rank < 0 || rank >= size || size > owner->engine->size ||
        !owner->engine->framed)
        return PyErr_Format(PyExc_ValueError, "a malformed strand");
    StrandObject *self = (StrandObject *)PyType_GenericAlloc(nv_strand_type, 0);
    if (!self) return NULL;
    self->owner = (EngineObject *)Py_NewRef((PyObject *)owner);
    int *links = calloc((size_t)size, sizeof *links);
    const char **names = calloc((size_t)size, sizeof *names);
    if (!links || !names) PyErr_NoMemory();
    bool opened = links && names && (self->templates = PyList_New(0)) &&
                  open_strand(self, tag, rank, members, limits, links, names);
    free(links);
    free(names);
    if (!opened) Py_CLEAR(self);
    return (PyObject *)self;
}

static void strand_free(PyObject *object) {
    StrandObject *self = (StrandObject *)object;
    nv_engine *engine = self->owner->engine;
    if (self->strand && !nv_is_inherited(engine))
        NV_WITH_ENGINE(engine, nv_strand_free(self->strand));
    Py_XDECREF(self->templates);
    Py_DECREF((PyObject *)self->owner);
    nv_free_object(object);
}

static PyObject *define(StrandObject *self, PyObject *arguments) {
    int kind, dtype;
    PyObject *bytes;
    nv_collective how;
    if (!PyArg_ParseTuple(arguments, "iiSiii", &kind, &dtype, &bytes, &how.scale, &how.reduction,
                          &how.element))
        return NULL;
    if (kind < 0 || kind >= NV_COLLECTIVES || dtype < 0 || dtype >= NV_ELEMENTS || how.scale < 1 ||
        how.scale > NV_LARGEST_ELEMENT)
        return PyErr_Format(PyExc_ValueError, "a malformed template");
    if (PyList_Append(self->templates, bytes) < 0) return NULL;
    how.templates = PyBytes_AsString(bytes);
    how.bytes = (size_t)PyBytes_Size(bytes);
    self->strand->collectives[kind][dtype] = how;
    Py_RETURN_NONE;
}

static PyObject *lend(StrandObject *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromVoidPtr(&self->strand->caller);
}

static int as_cause(PyObject *object, void *cause) {
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(object, &bytes, &length) < 0) return 0;
    if (length == sizeof(nv_cause)) memcpy(cause, bytes, sizeof(nv_cause));
    else PyErr_SetString(PyExc_ValueError, "a malformed cause");
    return length == sizeof(nv_cause);
}

static PyObject *end(StrandObject *self, PyObject *arguments) {
    nv_cause cause, farewell;
    if (!PyArg_ParseTuple(arguments, "O&O&", as_cause, &cause, as_cause, &farewell)) return NULL;
    NV_WITH_ENGINE(self->owner->engine, nv_strand_end(self->strand, &cause, &farewell));
    self->strand->is_known = true;
    Py_RETURN_NONE;
}

static PyObject *give_up_on(StrandObject *self, PyObject *arguments) {
    int rank;
    nv_cause cause;
    if (!PyArg_ParseTuple(arguments, "iO&", &rank, as_cause, &cause)) return NULL;
    if (rank < 0 || rank >= self->strand->caller.size)
        return PyErr_Format(PyExc_ValueError, "there is no rank %d", rank);
    nv_member *member = &self->strand->members[rank];
    NV_WITH_ENGINE(self->owner->engine, if (!nv_member_cause(member)) {
        member->cause = cause;
        member->is_gone = true;
    });
    if (cause.is_departure) self->strand->is_known = true;
    Py_RETURN_NONE;
}

static PyObject *hurry(StrandObject *self, PyObject *arguments) {
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds)) return NULL;
    if (!nv_is_inherited(self->owner->engine))
        NV_WITH_ENGINE(self->owner->engine, self->strand->deadline = nv_now() + seconds);
    Py_RETURN_NONE;
}

typedef struct {
    uint64_t number, remembered;
    double ages[NV_REMEMBERED_CALLS], now;
    nv_wait wait;
} sight;

static void copy_calls(const nv_strand *strand, sight *to) {
    to->now = nv_now();
    to->number = strand->number;
    to->remembered = NV_MIN(to->number, (uint64_t)NV_REMEMBERED_CALLS);
    for (uint64_t i = 0; i < to->remembered; i++)
        to->ages[i] = to->now - strand->started_at[(to->number - 1 - i) % NV_REMEMBERED_CALLS];
    if (strand->wait) to->wait = *strand->wait;
}

static PyObject *look(StrandObject *self, PyObject *Py_UNUSED(unused)) {
    sight seen = {0};
    NV_WITH_ENGINE(self->owner->engine, copy_calls(self->strand, &seen));
    const nv_wait *wait = &seen.wait;
    PyObject *waiting =
        wait->name ? Py_BuildValue("(siKNd)", wait->name, wait->peer,
                                   (unsigned long long)wait->number,
                                   PyUnicode_FromFormat("%s[%lld]", wait->element,
                                                        (long long)wait->count),
                                   seen.now - wait->started_at)
                   : Py_NewRef(Py_None);
    return Py_BuildValue("(Ky#N)", (unsigned long long)seen.number, (const char *)seen.ages,
                         (Py_ssize_t)(seen.remembered * sizeof *seen.ages), waiting);
}

PyObject *nv_watch_interrupts(PyObject *Py_UNUSED(module), PyObject *raises) {
    nv_interrupts_watch(raises == Py_True);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"define", NV_METHOD(define), METH_VARARGS, NULL},
    {"lend", NV_METHOD(lend), METH_NOARGS, NULL},
    {"end", NV_METHOD(end), METH_VARARGS, NULL},
    {"give_up_on", NV_METHOD(give_up_on), METH_VARARGS, NULL},
    {"hurry", NV_METHOD(hurry), METH_VARARGS, NULL},
    {"look", NV_METHOD(look), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyType_Spec nv_strand_spec = {
    .name = "nuvec._native.Strand",
    .basicsize = sizeof(StrandObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, NV_SLOT(strand_free)},
                             {Py_tp_methods, methods},
                             {0, NULL}},
};
