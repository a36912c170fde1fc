#include "python/module.h"

#include "core/executor.h"

static void release(Views *views) {
    if (views->input.obj) PyBuffer_Release(&views->input);
    if (views->output.obj) PyBuffer_Release(&views->output);
}

static bool acquire(Views *views, const nv_program *program, PyObject *input, PyObject *output) {
    *views = (Views){0};
    if ((input == Py_None || !PyObject_GetBuffer(input, &views->input, PyBUF_SIMPLE)) &&
        (output == Py_None || !PyObject_GetBuffer(output, &views->output, PyBUF_WRITABLE))) {
        if ((size_t)views->input.len >= program->needs[NV_INPUT] &&
            (size_t)views->output.len >= program->needs[NV_OUTPUT])
            return true;
        PyErr_SetString(PyExc_ValueError, "a buffer is too small for its plan");
    }
    release(views);
    return false;
}

static nv_buffer buffer_of(const Py_buffer *view) {
    return (nv_buffer){view->buf, (size_t)view->len};
}

static bool as_buffer(PyObject *object, nv_buffer *buffer) {
    char *bytes;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(object, &bytes, &length) < 0) return false;
    *buffer = (nv_buffer){(uint8_t *)bytes, (size_t)length};
    return true;
}

static bool enqueue(OperationObject *self, const nv_call_parts *parts) {
    nv_engine *engine = self->owner->engine;
    if (parts->source && !acquire(&self->views, self->op->program, parts->source, parts->target))
        return false;
    nv_buffer input = buffer_of(&self->views.input), output = buffer_of(&self->views.output);
    bool queued;
    Py_BEGIN_ALLOW_THREADS
    nv_engine_enter(engine);
    queued = nv_enqueue(engine, self->op, parts->source ? &input : NULL, &output);
    nv_engine_leave_started(engine, self->op);
    Py_END_ALLOW_THREADS
    return queued || PyErr_NoMemory();
}

PyObject *nv_operation_start(EngineObject *owner, const nv_call_parts *parts) {
    if (Py_TYPE(parts->compiled) != nv_program_type)
        return PyErr_Format(PyExc_TypeError, "an operation needs a Program");
    const ProgramObject *compiled = (ProgramObject *)parts->compiled;
    nv_buffer topic, text, note;
    if (!as_buffer(parts->topic, &topic) || !as_buffer(parts->call, &text) ||
        !as_buffer(parts->note, &note))
        return NULL;
    uint8_t bytes[NV_MAX_CALL];
    size_t lead = parts->number < 0 ? 0 : sizeof parts->number;
    nv_buffer call = {bytes, lead + text.length};
    if (topic.length != NV_TOPIC_BYTES || call.length > NV_MAX_CALL || parts->eager_limit < 0 ||
        note.length < compiled->program.needs[NV_NOTE] || compiled->links > owner->engine->size)
        return PyErr_Format(PyExc_ValueError, "a malformed operation");
    memcpy(bytes, &parts->number, lead);
    memcpy(bytes + lead, text.bytes, text.length);
    OperationObject *self = (OperationObject *)PyType_GenericAlloc(nv_operation_type, 0);
    if (!self) return NULL;
    self->owner = (EngineObject *)Py_NewRef((PyObject *)owner);
    self->program = Py_NewRef(parts->compiled);
    self->op =
        nv_op_new(&compiled->program, parts->serial, topic.bytes, call, note, parts->eager_limit);
    if (!self->op) PyErr_NoMemory();
    if (!self->op || !enqueue(self, parts)) Py_CLEAR(self);
    return (PyObject *)self;
}

PyObject *nv_engine_enqueue(EngineObject *owner, PyObject *const *arguments, Py_ssize_t count) {
    enum { PROGRAM, SERIAL, TOPIC, CALL, NOTE, EAGER_LIMIT, BUFFERS, COUNT };
    if (count != COUNT) return PyErr_Format(PyExc_TypeError, "enqueue takes 7 arguments");
    nv_call_parts parts = {.compiled = arguments[PROGRAM], .topic = arguments[TOPIC],
                           .call = arguments[CALL], .note = arguments[NOTE], .number = -1,
                           .serial = PyLong_AsUnsignedLongLong(arguments[SERIAL])};
    if (!PyErr_Occurred()) parts.eager_limit = PyLong_AsLongLong(arguments[EAGER_LIMIT]);
    if (PyErr_Occurred() || (arguments[BUFFERS] != Py_None &&
                             !((parts.source = PyTuple_GetItem(arguments[BUFFERS], 0)) &&
                               (parts.target = PyTuple_GetItem(arguments[BUFFERS], 1)))))
        return NULL;
    return nv_operation_start(owner, &parts);
}

/* Runs `body` as NV_WITH_ENGINE does, unless the operation is done by then. */
#define UNLESS_DONE(self, body)                           \
    do {                                                  \
        nv_engine *engine = (self)->owner->engine;        \
        nv_op *op = (self)->op;                           \
        if (op->done) break;                              \
        NV_WITH_ENGINE(engine, if (!op->done) { body; }); \
    } while (0)

static void operation_free(PyObject *object) {
    OperationObject *self = (OperationObject *)object;
    if (self->op && (self->op->done || !nv_is_inherited(self->owner->engine))) {
        UNLESS_DONE(self, nv_retire(engine, op));
        nv_op_free(self->op);
    }
    release(&self->views);
    Py_DECREF(self->program);
    Py_DECREF((PyObject *)self->owner);
    nv_free_object(object);
}

static PyObject *work(OperationObject *self, bool any) {
    if (!self->op->done) {
        Py_BEGIN_ALLOW_THREADS
        nv_engine_poll(self->owner->engine, self->op, any);
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(self->op->done);
}

static PyObject *poll_own(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    return work(self, false);
}

static PyObject *poll_any(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    return work(self, true);
}

static PyObject *notify(OperationObject *self, PyObject *arguments) {
    int descriptor;
    unsigned long long token;
    if (!PyArg_ParseTuple(arguments, "iK", &descriptor, &token)) return NULL;
    bool done = true;
    UNLESS_DONE(self, {
        op->waker = descriptor;
        op->token = token;
        nv_delegate(engine, op);
        done = false;
    });
    return PyBool_FromLong(done);
}

static PyObject *supply(OperationObject *self, PyObject *arguments) {
    PyObject *input, *output;
    Views views;
    if (!PyArg_ParseTuple(arguments, "OO", &input, &output) ||
        !acquire(&views, self->op->program, input, output))
        return NULL;
    bool taken = false;
    UNLESS_DONE(self, if ((taken = !op->supplied)) {
        nv_supply(engine, op, buffer_of(&views.input), buffer_of(&views.output));
        nv_delegate(engine, op);
        nv_schedule(engine, op);
    });
    if (taken) {
        release(&self->views);
        self->views = views;
    } else {
        release(&views);
    }
    Py_RETURN_NONE;
}

static PyObject *withhold(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    UNLESS_DONE(self, nv_withhold(engine, op));
    release(&self->views);
    Py_RETURN_NONE;
}

static PyObject *allow(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    UNLESS_DONE(self, {
        op->eager_limit = NV_UNLIMITED;
        nv_delegate(engine, op);
        nv_schedule(engine, op);
    });
    Py_RETURN_NONE;
}

static bool is_untouched(const nv_op *op) {
    for (int i = 0; i < op->program->route_count; i++)
        if (op->routes[i].has_received) return false;
    return true;
}

static PyObject *withdraw(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    UNLESS_DONE(self, if (is_untouched(op)) nv_retire(engine, op));
    return PyBool_FromLong(self->op->done && is_untouched(self->op));
}

static PyObject *drop(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    UNLESS_DONE(self, nv_retire(engine, op));
    release(&self->views);
    Py_RETURN_NONE;
}

static PyObject *peer_call(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    nv_buffer call = self->op->done ? self->op->peer_call : (nv_buffer){0};
    return PyBytes_FromStringAndSize((const char *)call.bytes, (Py_ssize_t)call.length);
}

static PyObject *peer_serial(OperationObject *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLongLong(self->op->peer_serial);
}

static PyObject *take(OperationObject *self, PyObject *argument) {
    long index = PyLong_AsLong(argument);
    nv_op *op = self->op;
    if (PyErr_Occurred()) return NULL;
    if (!op->done || index < NV_SIZED || index >= op->program->buffer_count ||
        !op->buffers[index].bytes)
        return PyErr_Format(PyExc_ValueError, "there is nothing in buffer %ld", index);
    nv_buffer buffer = op->buffers[index];
    op->buffers[index] = (nv_buffer){0};
    return nv_memory_new(self->owner, buffer);
}

static PyObject *get_done(PyObject *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(((OperationObject *)self)->op->done);
}

static PyObject *get_complete(PyObject *self, void *Py_UNUSED(unused)) {
    const nv_op *op = ((OperationObject *)self)->op;
    return PyBool_FromLong(op->done && op->complete);
}

static PyObject *get_expecting(PyObject *object, void *Py_UNUSED(unused)) {
    OperationObject *self = (OperationObject *)object;
    bool expecting;
    NV_WITH_ENGINE(self->owner->engine, expecting = self->op->expected > 0);
    return PyBool_FromLong(expecting);
}

static PyMethodDef methods[] = {
    {"poll", NV_METHOD(poll_own), METH_NOARGS, NULL},
    {"poll_any", NV_METHOD(poll_any), METH_NOARGS, NULL},
    {"notify", NV_METHOD(notify), METH_VARARGS, NULL},
    {"supply", NV_METHOD(supply), METH_VARARGS, NULL},
    {"withhold", NV_METHOD(withhold), METH_NOARGS, NULL},
    {"allow", NV_METHOD(allow), METH_NOARGS, NULL},
    {"withdraw", NV_METHOD(withdraw), METH_NOARGS, NULL},
    {"drop", NV_METHOD(drop), METH_NOARGS, NULL},
    {"peer_call", NV_METHOD(peer_call), METH_NOARGS, NULL},
    {"peer_serial", NV_METHOD(peer_serial), METH_NOARGS, NULL},
    {"take", NV_METHOD(take), METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef properties[] = {
    {"done", get_done, NULL, NULL, NULL},
    {"complete", get_complete, NULL, NULL, NULL},
    {"expecting", get_expecting, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

PyType_Spec nv_operation_spec = {
    .name = "nuvec._native.Operation",
    .basicsize = sizeof(OperationObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, NV_SLOT(operation_free)},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, properties},
                             {0, NULL}},
};
