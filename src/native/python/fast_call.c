#include "python/fast_call.h"

PyTypeObject *nv_fast_call_type;

static bool read_recipe(PyObject *source, recipe *r) {
    PyObject *for_python;
    if (!PyArg_ParseTuple(source, "OiO!SSSLLppOiiiOOO", &for_python, &r->role, nv_program_type,
                          &r->program, &r->topic, &r->call, &r->note, &r->eager_limit, &r->size,
                          &r->reads_x, &r->fills_out, &r->allocate, &r->root, &r->notes, &r->data,
                          &r->read, &r->collect, &r->put_back))
        return false;
    int sized = ((ProgramObject *)r->program)->program.buffer_count - NV_SIZED;
    if (r->role >= 0 && r->role < ROLES && r->notes >= 0 && r->root >= 0 &&
        (r->read == Py_None || (r->data >= 0 && r->data < sized)) &&
        PyBytes_Size(r->call) <= NV_MAX_CALL - NUMBER_BYTES)
        return true;
    PyErr_SetString(PyExc_ValueError, "a malformed recipe");
    return false;
}

static nv_buffer bytes_of(PyObject *bytes) {
    return (nv_buffer){(uint8_t *)PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes)};
}

static bool read_clock(const FastPath *path, double *now) {
    PyObject *time = PyObject_CallNoArgs(path->now);
    *now = time ? PyFloat_AsDouble(time) : 0;
    Py_XDECREF(time);
    return time;
}

/* Starting */

static bool has_plain_arrays(const FastCall *call) {
    const Py_buffer *in = &call->operation->views.input, *out = &call->operation->views.output;
    uintptr_t from = (uintptr_t)in->buf, to = (uintptr_t)out->buf;
    bool overlap = from < to + (size_t)out->len && to < from + (size_t)in->len;
    return (from | to) % sizeof(double) == 0 && (!overlap || call->x == call->target) &&
           !(call->x == call->out && in->readonly);
}

/* Makes all but the number and the serial. False if the ordinary path has to look at the call. */
static bool prepare(FastCall *call) {
    const recipe *r = &call->recipe;
    call->target = r->allocate != Py_None ? PyObject_CallNoArgs(r->allocate)
                                          : Py_NewRef(r->fills_out ? call->out : Py_None);
    if (!call->target) return false;
    uint8_t text[NV_MAX_CALL];
    nv_buffer words = bytes_of(r->call), head = {text, NUMBER_BYTES + words.length};
    memset(text, 0, NUMBER_BYTES);
    memcpy(text + NUMBER_BYTES, words.bytes, words.length);
    if (r->role == RECEIVE) head.length = 0;
    call->operation = nv_operation_new(call->path->owner, r->program, bytes_of(r->topic), head,
                                       bytes_of(r->note), r->eager_limit,
                                       r->reads_x ? call->x : Py_None, call->target);
    /* The ordinary path has better words for an array that is strided or read-only. */
    if (!call->operation && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    return call->operation && has_plain_arrays(call);
}

static bool launch(FastCall *call) {
    FastPath *path = call->path;
    nv_op *op = call->operation->op;
    int role = call->recipe.role;
    if (role == COLLECTIVE) memcpy(op->call.bytes, &path->number, NUMBER_BYTES);
    if (role != RECEIVE) op->serial = path->serial + 1;
    /* With the engine's lock taken first, no call of another thread can get ahead of this one. */
    nv_engine_enter(path->owner->engine);
    if (!nv_operation_submit(call->operation, true)) {
        nv_engine_leave(path->owner->engine);
        return false;
    }
    if ((call->must_yield = call->started >= path->yield_at))
        path->yield_at = call->started + path->yield_interval;
    path->serial++;
    path->number += role == COLLECTIVE;
    if (role == SEND) path->room[SEND] -= NV_MAX(call->recipe.size, LEAST_CHARGE);
    path->current = (FastCall *)Py_NewRef((PyObject *)call);
    Py_BEGIN_ALLOW_THREADS
    nv_engine_leave_started(path->owner->engine, op);
    Py_END_ALLOW_THREADS
    return true;
}

static bool try_start(FastCall *call, const PyObject *recipes) {
    FastPath *path = call->path;
    const recipe *r = &call->recipe;
    uint64_t openings = path->openings; /* By the next one, the recipe may be out of date. */
    if (!read_recipe(call->source, &call->recipe) || !read_clock(path, &call->started))
        return false;
    if (r->role == COLLECTIVE &&
        !((call->task = PyObject_CallNoArgs(path->current_task)) &&
          (call->cancels = PyObject_CallFunctionObjArgs(path->cancels_of, call->task, NULL))))
        return false;
    if (!prepare(call) || !nv_fast_path_is_free(path, recipes) || path->openings != openings)
        return false;
    bool is_allowed = r->role == COLLECTIVE ? (uintptr_t)call->task == path->task_id
                                            : NV_MAX(r->size, LEAST_CHARGE) <= path->room[r->role];
    return is_allowed && launch(call);
}

PyObject *nv_fast_call_start(FastPath *path, PyObject *recipes, PyObject *source, PyObject *x,
                             PyObject *out) {
    FastCall *call = (FastCall *)PyType_GenericAlloc(nv_fast_call_type, 0);
    if (!call) return NULL;
    call->path = (FastPath *)Py_NewRef((PyObject *)path);
    call->source = Py_NewRef(source);
    call->x = Py_NewRef(x);
    call->out = Py_NewRef(out);
    if (try_start(call, recipes)) return (PyObject *)call;
    Py_DECREF((PyObject *)call);
    return NULL;
}

/* Ending */

static bool is_empty_or(nv_buffer note, nv_buffer wanted) {
    return !note.length ||
           (note.length == wanted.length && !memcmp(note.bytes, wanted.bytes, note.length));
}

/* Empty for this rank's own, for which its plan may not even have a buffer. */
static nv_buffer note_of(const nv_op *op, int rank) {
    bool has_buffer = rank < op->program->buffer_count - NV_SIZED;
    return has_buffer ? op->buffers[NV_SIZED + rank] : (nv_buffer){0};
}

/* What the sender, or the root of a broadcast, says of its array. */
static nv_buffer description_of(const FastCall *call) {
    const nv_op *op = call->operation->op;
    if (call->recipe.role != RECEIVE)
        return call->recipe.reads_x ? op->buffers[NV_NOTE] : note_of(op, call->recipe.root);
    if (op->peer_call.length < NUMBER_BYTES) return (nv_buffer){0};
    return (nv_buffer){op->peer_call.bytes + NUMBER_BYTES, op->peer_call.length - NUMBER_BYTES};
}

/* The bytes of the array that was given, or else of the one that came. */
static size_t size_of(const FastCall *call) {
    const recipe *r = &call->recipe;
    if (r->reads_x || !(r->role == RECEIVE || r->notes)) return (size_t)r->size;
    if (r->read == Py_None) return (size_t)call->operation->views.output.len;
    return call->operation->op->buffers[NV_SIZED + r->data].length;
}

/* Whether it has ended in a way that leaves the protocol nothing to decide. */
static bool went_well(const FastCall *call) {
    const recipe *r = &call->recipe;
    const nv_op *op = call->operation->op;
    if (call->path->current != call || !op->done || !op->complete) return false;
    if (r->role != RECEIVE && !r->notes) return true;
    if (r->role == RECEIVE && (long long)size_of(call) > call->path->room[RECEIVE]) return false;
    if (r->read != Py_None && !op->buffers[NV_SIZED + r->data].bytes) return false;
    /* Only an array's description starts with ASCII and ends with a bracket. */
    nv_buffer sent = description_of(call);
    bool fits = sent.length && sent.bytes[0] < 0x80 && sent.bytes[sent.length - 1] == ']' &&
                is_empty_or(op->buffers[NV_NOTE], sent);
    for (int rank = 0; fits && rank < r->notes; rank++)
        fits = is_empty_or(note_of(op, rank), sent);
    return fits;
}

static void let_go(FastCall *call) {
    Py_CLEAR(call->task);
    Py_CLEAR(call->cancels);
    Py_CLEAR(call->x);
    Py_CLEAR(call->out);
    Py_CLEAR(call->target);
    Py_CLEAR(call->operation);
}

static PyObject *read_array(FastCall *call) {
    nv_buffer sent = description_of(call);
    nv_buffer *data = &call->operation->op->buffers[NV_SIZED + call->recipe.data], taken = *data;
    *data = (nv_buffer){0};
    PyObject *block = nv_block_new(call->path->owner, taken);
    PyObject *text =
        block ? PyUnicode_DecodeASCII((char *)sent.bytes, (Py_ssize_t)sent.length, "replace")
              : NULL;
    PyObject *array = text ? PyObject_CallFunctionObjArgs(call->recipe.read, text, block, NULL)
                           : NULL;
    if (array && call->recipe.role == RECEIVE) {
        unsigned long long serial = call->operation->op->peer_serial;
        if (!(call->message = Py_BuildValue("KOO", serial, text, block))) Py_CLEAR(array);
    }
    Py_XDECREF(block);
    Py_XDECREF(text);
    return array;
}

static PyObject *make_result(FastCall *call) {
    const recipe *r = &call->recipe;
    if (r->read != Py_None) return read_array(call);
    if (r->collect != Py_None)
        return PyObject_CallFunctionObjArgs(r->collect, call->operation, NULL);
    return Py_NewRef(r->allocate != Py_None ? call->target : call->out);
}

static PyObject *finish(FastCall *call, double now) {
    FastPath *path = call->path;
    const recipe *r = &call->recipe;
    size_t size = size_of(call);
    path->log[path->logged++] = (record){Py_NewRef(call->source), call->started, now,
                                         call->operation->op->peer_serial, size};
    if (r->role == RECEIVE) path->room[RECEIVE] -= (long long)NV_MAX(size, LEAST_CHARGE);
    Py_CLEAR(path->current);
    PyObject *result = make_result(call);
    let_go(call);
    return result;
}

/* Calls a method of the ordinary request that takes this call's place. */
static PyObject *delegate(FastCall *call, const char *method, PyObject *argument) {
    PyObject *request = PyObject_CallFunctionObjArgs(call->path->resume, call, NULL);
    if (!request) return NULL;
    PyObject *result = PyObject_CallMethod(request, method, argument ? "(O)" : NULL, argument);
    Py_DECREF(request);
    return result;
}

static PyObject *poll_call(FastCall *call, PyObject *Py_UNUSED(unused)) {
    if (call->path->current != call) return delegate(call, "poll", NULL);
    nv_op *op = call->operation->op;
    if (!op->done) {
        Py_BEGIN_ALLOW_THREADS
        nv_engine_poll(call->path->owner->engine, op);
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(call->is_ready = went_well(call));
}

static PyObject *arm(FastCall *call, PyObject *waker) { return delegate(call, "arm", waker); }

static PyObject *result_of(FastCall *call, PyObject *Py_UNUSED(unused)) {
    if (call->is_ready) {
        double now;
        if (!read_clock(call->path, &now)) return NULL;
        if (call->path->current == call) return finish(call, now);
        /* The path has closed since the poll, and a receive has yet to claim its message. */
        PyObject *polled = delegate(call, "poll", NULL);
        if (!polled) return NULL;
        Py_DECREF(polled);
    }
    return delegate(call, "result", NULL);
}

static PyObject *abandon(FastCall *call, PyObject *Py_UNUSED(unused)) {
    if (call->operation) return delegate(call, "abandon", NULL);
    PyObject *message = call->message;
    if (!message) Py_RETURN_NONE;
    call->message = NULL;
    PyObject *none = PyObject_CallObject(call->recipe.put_back, message);
    Py_DECREF(message);
    return none;
}

/* Has `take_over` make the ordinary request. */
static PyObject *hand_over(FastCall *call, PyObject *take_over) {
    if (call->request || !call->operation)
        return PyErr_Format(PyExc_RuntimeError, "this call has been handed over, or has ended");
    call->request = PyObject_CallFunction(
        take_over, "OOOOOdOO", call->source, call->operation, call->x, call->out, call->target,
        call->started, call->task ? call->task : Py_None, call->cancels ? call->cancels : Py_None);
    Py_CLEAR(call->task);
    return Py_XNewRef(call->request);
}

static PyObject *get_must_yield(PyObject *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(((FastCall *)self)->must_yield);
}

static PyObject *get_none(PyObject *Py_UNUSED(self), void *Py_UNUSED(unused)) { Py_RETURN_NONE; }

static PyObject *get_fills_out(PyObject *self, void *Py_UNUSED(unused)) {
    return PyBool_FromLong(((FastCall *)self)->recipe.fills_out);
}

static PyObject *get_request(PyObject *self, void *Py_UNUSED(unused)) {
    PyObject *request = ((FastCall *)self)->request;
    return Py_NewRef(request ? request : Py_None);
}

static int call_traverse(PyObject *self, visitproc visit, void *arg) {
    FastCall *call = (FastCall *)self;
    Py_VISIT((PyObject *)Py_TYPE(self));
    Py_VISIT((PyObject *)call->path);
    Py_VISIT(call->source);
    Py_VISIT(call->request);
    Py_VISIT(call->task);
    return 0;
}

static void call_free(PyObject *self) {
    FastCall *call = (FastCall *)self;
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    let_go(call);
    Py_XDECREF(call->message);
    Py_XDECREF(call->request);
    Py_DECREF(call->source);
    Py_DECREF((PyObject *)call->path);
    PyObject_GC_Del(self);
    Py_DECREF((PyObject *)type);
}

PyType_Spec nv_fast_call_spec = {
    .name = "nuvec._native.FastCall",
    .basicsize = sizeof(FastCall),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){
        {Py_tp_dealloc, NV_SLOT(call_free)},
        {Py_tp_traverse, NV_SLOT(call_traverse)},
        {Py_tp_methods, (PyMethodDef[]){{"poll", NV_METHOD(poll_call), METH_NOARGS, NULL},
                                        {"arm", NV_METHOD(arm), METH_O, NULL},
                                        {"result", NV_METHOD(result_of), METH_NOARGS, NULL},
                                        {"hand_over", NV_METHOD(hand_over), METH_O, NULL},
                                        {"abandon", NV_METHOD(abandon), METH_NOARGS, NULL},
                                        {NULL, NULL, 0, NULL}}},
        {Py_tp_getset, (PyGetSetDef[]){{"must_yield", get_must_yield, NULL, NULL, NULL},
                                       {"then", get_none, NULL, NULL, NULL},
                                       {"fills_out", get_fills_out, NULL, NULL, NULL},
                                       {"request", get_request, NULL, NULL, NULL},
                                       {NULL, NULL, NULL, NULL, NULL}}},
        {0, NULL}},
};
