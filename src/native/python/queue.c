/* `enqueue` and `finish` of runtime/queue.py for a good call, which that file defines.
 *
 * They read and write the protocol's own objects, under the session's lock, and leave them exactly
 * as the Python would. Each first decides whether the call is good, and changes nothing until then.
 * tests/runtime/test_queue.py holds the two to each other. */
#include "python/module.h"

#include <math.h>
#include <structmember.h>

/* The slots that are used, by class. Reading one by its offset is ten times as fast as by name. */
#define SLOTS(X)                                                                                  \
    X(transfer, signature) X(transfer, peer) X(transfer, size) X(transfer, timeout)               \
    X(transfer, cause) X(transfer, tag) X(transfer, block) X(transfer, topic)                     \
    X(transfer, number) X(transfer, position) X(transfer, serial) X(transfer, started)            \
    X(transfer, communicator) X(transfer, owner) X(transfer, source) X(transfer, target)          \
    X(transfer, note) X(transfer, must_yield) X(transfer, operation)                              \
    X(plan, name) X(plan, call) X(plan, compiled)                                                 \
    X(state, topic) X(state, count) X(state, number) X(state, block) X(state, aborting)           \
    X(block, depth) X(block, cause) X(block, end) X(block, last_serial) X(block, requests)        \
    X(totals, count) X(totals, bytes) X(totals, wait_seconds)                                     \
    X(life, error) X(outbox, serial) X(outbox, tracer) X(outbox, delay)                           \
    X(guard, owner_id) X(guard, cancels) X(guard, yield_at)

/* What a queue refers to for all its life, each by its path from the Python queue. */
#define PARTS(X)                                                                                  \
    X(owner, "") X(communicator, "communicator") X(life, "communicator.life")                     \
    X(guard, "communicator.guard") X(outbox, "session.rank.outbox")                               \
    X(reference_enqueue, "enqueue") X(reference_finish, "finish")                                 \
    X(acquire, "session.lock.acquire") X(release, "session.lock.release")                         \
    X(crash, "session.crash") X(actions, "session.rank.outbox.actions")                           \
    X(perform, "session.driver.perform") X(eager_limit, "communicator.eager_limit")               \
    X(untagged, "communicator.tags.untagged") X(in_use, "communicator.tags.in_use")               \
    X(awaited, "communicator.guard.awaited")                                                      \
    X(transfers, "communicator.requests.transfers")                                               \
    X(unclaimed, "communicator.requests.window.unclaimed")                                        \
    X(set_deadline, "communicator.requests.deadlines.set")                                        \
    X(watched, "communicator.requests.deadlines.watched")                                         \
    X(surveys, "communicator.requests.deadlines.surveys")                                         \
    X(topic_to, "communicator.topic_to") X(admit_send, "communicator.admit_send")                 \
    X(uncounted, "communicator.uncounted") X(totals, "communicator.totals")                       \
    X(note_start, "communicator.life.recent.append") X(note_end, "communicator.arrivals.append")

#define AS_OFFSET(kind, name) Py_ssize_t kind##_##name;
static struct { SLOTS(AS_OFFSET) } at;
static PyTypeObject *transfer_type;
static PyObject *cancelling_name;

#define AS_FIELD(name, path) PyObject *name;
typedef struct {
    PyObject_HEAD
    EngineObject *engine;
    PyObject *running_loop, *task_of_loop, *current_task;
    double yield_seconds;
    PARTS(AS_FIELD)
} Queue;

static PyObject **slot_at(PyObject *object, Py_ssize_t offset) {
    return (PyObject **)(void *)((char *)object + offset);
}

/* Takes the reference to `value`, which is NULL if making it has failed. */
static bool store(PyObject **slot, PyObject *value) {
    if (!value) return false;
    PyObject *old = *slot;
    *slot = value;
    Py_XDECREF(old);
    return true;
}

static bool discard(PyObject *result) {
    Py_XDECREF(result);
    return result;
}

#define GET(object, slot) (*slot_at(object, at.slot))
#define GIVE(object, slot, made) store(slot_at(object, at.slot), made)
#define SET(object, slot, value) GIVE(object, slot, Py_NewRef(value))
#define INT(object, slot) PyLong_AsLongLong(GET(object, slot))
#define FLOAT(object, slot) PyFloat_AsDouble(GET(object, slot))
#define CALL(...) PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)

static bool note(PyObject *append, PyObject *entry) {
    bool noted = entry && discard(CALL(append, entry));
    Py_XDECREF(entry);
    return noted;
}

static bool has(PyObject *dict, PyObject *key) { return PyDict_GetItem(dict, key); }

static bool remove_if_in(PyObject *dict, PyObject *key) {
    return !has(dict, key) || !PyDict_DelItem(dict, key);
}

static bool is_counted(const Queue *self, PyObject *tag) {
    return tag == Py_None || !PySet_Contains(self->uncounted, tag);
}

static bool is_collective(PyObject *request) { return INT(request, transfer_peer) < 0; }

/* The tag's state, if its calls have a block that is open and not aborted. */
static PyObject *usable_state(const Queue *self, PyObject *tag) {
    if (tag == Py_None) return self->untagged;
    PyObject *state = PyDict_GetItem(self->in_use, tag);
    PyObject *block = state ? GET(state, state_block) : Py_None;
    bool is_open = block != Py_None && INT(block, block_depth) && GET(block, block_cause) == Py_None;
    return is_open && GET(state, state_aborting) == Py_False ? state : NULL;
}

/* Starting */

/* Who makes an untagged collective, and how often it has been asked to cancel. */
typedef struct {
    PyObject *task, *cancels;
} caller;

/* `current_task` and `cancels_of` of runtime/waiting/waiters.py, with no Python for asyncio. */
static bool identify(const Queue *self, caller *who) {
    PyObject *loop = PyObject_CallNoArgs(self->running_loop);
    if (!loop) return false;
    who->task = loop == Py_None ? Py_NewRef(Py_None) : CALL(self->task_of_loop, loop);
    Py_DECREF(loop);
    if (who->task == Py_None)
        return store(&who->task, PyObject_CallNoArgs(self->current_task)) &&
               (who->cancels = PyLong_FromLong(0));
    return who->task && (who->cancels = PyObject_CallMethodObjArgs(who->task, cancelling_name, NULL));
}

/* Communicator._begin */
static bool begin(Queue *self, PyObject *request, PyObject *state, PyObject *tag, double now) {
    PyObject *serial = PyLong_FromLongLong(INT(self->outbox, outbox_serial) + 1);
    return GIVE(self->outbox, outbox_serial, serial) && SET(request, transfer_serial, serial) &&
           SET(request, transfer_owner, self->owner) &&
           SET(request, transfer_communicator, self->communicator) &&
           SET(request, transfer_tag, tag) && SET(request, transfer_cause, Py_None) &&
           SET(request, transfer_block, tag == Py_None ? Py_None : GET(state, state_block)) &&
           SET(request, transfer_position, GET(state, state_count)) &&
           GIVE(request, transfer_started, PyFloat_FromDouble(now));
}

/* Driver.start */
static bool hand_over(Queue *self, PyObject *request, int64_t eager_limit) {
    PyObject *plan = GET(request, transfer_signature);
    nv_call_parts parts = {.compiled = GET(plan, plan_compiled),
                           .serial = (uint64_t)INT(request, transfer_serial),
                           .topic = GET(request, transfer_topic),
                           .number = INT(request, transfer_number),
                           .call = GET(plan, plan_call),
                           .note = GET(request, transfer_note),
                           .eager_limit = eager_limit,
                           .source = GET(request, transfer_source),
                           .target = GET(request, transfer_target)};
    return GIVE(request, transfer_operation, nv_operation_start(self->engine, &parts));
}

/* Communicator._launch */
static bool launch(Queue *self, PyObject *request, double now) {
    PyObject *serial = GET(request, transfer_serial), *block = GET(request, transfer_block);
    PyObject *tag = GET(request, transfer_tag);
    double deadline = now + FLOAT(request, transfer_timeout);
    if (PyDict_SetItem(self->transfers, serial, request)) return false;
    if (deadline < INFINITY &&
        !discard(PyObject_CallFunction(self->set_deadline, "Od", request, deadline)))
        return false;
    if (block != Py_None && (PyDict_SetItem(GET(block, block_requests), request, Py_None) ||
                             !SET(block, block_last_serial, serial)))
        return false;
    return !is_counted(self, tag) ||
           note(self->note_start,
                PyTuple_Pack(5, GET(request, transfer_signature), tag,
                             GET(request, transfer_number), GET(request, transfer_position),
                             GET(request, transfer_peer)));
}

/* Communicator.start_collective. The frames go first, so that the rest is done while they fly. */
static bool start_collective(Queue *self, PyObject *request, PyObject *state, caller who,
                             double now) {
    PyObject *task = who.task;
    if (!(SET(request, transfer_topic, GET(state, state_topic)) &&
          SET(request, transfer_number, GET(state, state_number)) &&
          hand_over(self, request, PyLong_AsLongLong(self->eager_limit)) &&
          launch(self, request, now) &&
          GIVE(state, state_count, PyLong_FromLongLong(INT(state, state_count) + 1)) &&
          GIVE(state, state_number, PyLong_FromLongLong(task ? INT(state, state_number) + 1 : 0))))
        return false;
    if (!task) return SET(GET(state, state_block), block_end, GET(state, state_count));
    return !PyDict_SetItem(self->awaited, request, task) && SET(self->guard, guard_cancels, who.cancels);
}

/* Communicator.start_send */
static bool start_send(Queue *self, PyObject *request, PyObject *state, double now) {
    PyObject *fits = NULL;
    bool started =
        GIVE(request, transfer_topic, CALL(self->topic_to, state, GET(request, transfer_peer))) &&
        GIVE(request, transfer_number, PyLong_FromLong(0)) && launch(self, request, now) &&
        (fits = CALL(self->admit_send, request)) &&
        hand_over(self, request, fits == Py_True ? NV_UNLIMITED : 0);
    Py_XDECREF(fits);
    return started;
}

enum { REQUEST, TAG, VIEW, TIMEOUT, REST, ARGUMENTS };

/* Returns the request; or NULL, with no error if the call is not a good one. */
static PyObject *enqueue_if_good(Queue *self, PyObject *const *arguments, caller who) {
    PyObject *request = arguments[REQUEST], *tag = arguments[TAG], *view = arguments[VIEW];
    PyObject *state = usable_state(self, tag);
    if (!state || GET(self->life, life_error) != Py_None || FLOAT(self->outbox, outbox_delay) ||
        (view != Py_None && GET(view, block_cause) != Py_None) ||
        (tag != Py_None && nv_has_events(&self->engine->engine->events)) ||
        (who.task && (uintptr_t)who.task != (uintptr_t)INT(self->guard, guard_owner_id)))
        return NULL;
    double now = nv_now();
    bool started = begin(self, request, state, tag, now) &&
                   SET(request, transfer_timeout, arguments[TIMEOUT]) &&
                   (is_collective(request) ? start_collective(self, request, state, who, now)
                                           : start_send(self, request, state, now));
    if (started && now >= FLOAT(self->guard, guard_yield_at))
        started = SET(request, transfer_must_yield, Py_True) &&
                  GIVE(self->guard, guard_yield_at, PyFloat_FromDouble(now + self->yield_seconds));
    if (started && PyList_Size(self->actions)) started = discard(PyObject_CallNoArgs(self->perform));
    return started ? Py_NewRef(request) : NULL;
}

/* Releases the lock. An error has left a call half made, and so fails the group. */
static void leave(Queue *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (type) PyErr_NormalizeException(&type, &error, &traceback);
    if (type && !discard(CALL(self->crash, error))) PyErr_Clear();
    discard(PyObject_CallNoArgs(self->release));
    PyErr_Restore(type, error, traceback);
}

/* A forked child's group has an error, and its copy of the lock may be held for ever. */
static bool may_be_good(const Queue *self, PyObject *request) {
    return Py_TYPE(request) == transfer_type && GET(self->life, life_error) == Py_None;
}

static bool has_its_input(PyObject *request) {
    PyObject *source = GET(request, transfer_source);
    return source == Py_None || PyObject_CheckBuffer(source);
}

static PyObject *enqueue(Queue *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != ARGUMENTS) return PyErr_Format(PyExc_TypeError, "enqueue takes 5 arguments");
    PyObject *request = arguments[REQUEST], *result = NULL;
    if (may_be_good(self, request) && arguments[REST] == Py_None && has_its_input(request)) {
        caller who = {NULL, NULL};
        bool is_guarded = arguments[TAG] == Py_None && is_collective(request);
        if ((!is_guarded || identify(self, &who)) && discard(PyObject_CallNoArgs(self->acquire))) {
            result = enqueue_if_good(self, arguments, who);
            leave(self);
        }
        Py_XDECREF(who.task);
        Py_XDECREF(who.cancels);
        if (result || PyErr_Occurred()) return result;
    }
    return CALL(self->reference_enqueue, request, arguments[TAG], arguments[VIEW],
                arguments[TIMEOUT], arguments[REST]);
}

/* Ending */

/* Communicator.count */
static bool count(Queue *self, PyObject *request, PyObject *totals) {
    double now = nv_now(), seconds = now - FLOAT(request, transfer_started);
    long long bytes = INT(totals, totals_bytes) + INT(request, transfer_size);
    if (!(GIVE(totals, totals_count, PyLong_FromLongLong(INT(totals, totals_count) + 1)) &&
          GIVE(totals, totals_bytes, PyLong_FromLongLong(bytes)) &&
          GIVE(totals, totals_wait_seconds,
               PyFloat_FromDouble(FLOAT(totals, totals_wait_seconds) + seconds))))
        return false;
    PyObject *ended = PyFloat_FromDouble(now);
    bool noted = ended && (!is_collective(request) ||
                           note(self->note_end, PyTuple_Pack(4, GET(request, transfer_topic),
                                                             GET(request, transfer_position),
                                                             GET(request, transfer_started), ended)));
    Py_XDECREF(ended);
    return noted;
}

/* Communicator.on_returned. False, with no error, if the call is not a good one. */
static bool finish_if_good(Queue *self, PyObject *request) {
    PyObject *serial = GET(request, transfer_serial), *block = GET(request, transfer_block);
    PyObject *tag = GET(request, transfer_tag), *state = usable_state(self, tag);
    PyObject *name = GET(GET(request, transfer_signature), plan_name);
    PyObject *totals = is_counted(self, tag) ? PyDict_GetItem(self->totals, name) : Py_None;
    const nv_op *op = ((OperationObject *)GET(request, transfer_operation))->op;
    bool collects = is_collective(request);
    if (!(op->done && op->complete && state && totals && has(self->transfers, serial)) ||
        GET(self->life, life_error) != Py_None || GET(self->outbox, outbox_tracer) != Py_None ||
        PyDict_Size(self->surveys) || (block != Py_None && block != GET(state, state_block)) ||
        !(collects || has(self->unclaimed, serial)))
        return false;
    PyObject *holder = block == Py_None ? self->awaited : GET(block, block_requests);
    return !PyDict_DelItem(self->transfers, serial) &&
           (!PyDict_Size(self->watched) || remove_if_in(self->watched, serial)) &&
           (!collects || remove_if_in(holder, request)) &&
           (totals == Py_None || count(self, request, totals));
}

static PyObject *finish(Queue *self, PyObject *request) {
    if (may_be_good(self, request)) {
        if (!discard(PyObject_CallNoArgs(self->acquire))) return NULL;
        bool finished = finish_if_good(self, request);
        leave(self);
        if (finished) Py_RETURN_NONE;
    }
    return PyErr_Occurred() ? NULL : CALL(self->reference_finish, request);
}

/* Making one */

static PyObject *follow(PyObject *object, const char *path) {
    for (Py_INCREF(object); object && *path;) {
        size_t length = strcspn(path, ".");
        PyObject *name = PyUnicode_FromStringAndSize(path, (Py_ssize_t)length), *holder = object;
        object = name ? PyObject_GetAttr(holder, name) : NULL;
        Py_XDECREF(name);
        Py_DECREF(holder);
        path += length + (path[length] == '.');
    }
    return object;
}

static bool find_slot(PyTypeObject *type, const char *name, Py_ssize_t *offset) {
    for (; type; type = PyType_GetSlot(type, Py_tp_base))
        for (PyMemberDef *each = PyType_GetSlot(type, Py_tp_members); each && each->name; each++)
            if (!strcmp(each->name, name) && each->type == T_OBJECT_EX)
                return (*offset = each->offset);
    return PyErr_Format(PyExc_TypeError, "there is no slot called %s", name);
}

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *engine, *owner, *running_loop, *task_of_loop, *current_task;
    PyTypeObject *transfer, *plan, *state, *block, *totals, *kind = &PyType_Type;
    double yield_seconds;
    if (!PyArg_ParseTuple(arguments, "O!dO(O!O!O!O!O!)(OOO)", nv_engine_type, &engine,
                          &yield_seconds, &owner, kind, &transfer, kind, &plan, kind, &state, kind,
                          &block, kind, &totals, &running_loop, &task_of_loop, &current_task))
        return NULL;
    Queue *self = (Queue *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->engine = (EngineObject *)Py_NewRef(engine);
    self->running_loop = Py_NewRef(running_loop);
    self->task_of_loop = Py_NewRef(task_of_loop);
    self->current_task = Py_NewRef(current_task);
    self->yield_seconds = yield_seconds;
#define AS_FOLLOW(name, path) &&(self->name = follow(owner, path))
    bool is_made = true PARTS(AS_FOLLOW);
    if (is_made && transfer_type != transfer) {
        PyTypeObject *life = Py_TYPE(self->life), *guard = Py_TYPE(self->guard);
        PyTypeObject *outbox = Py_TYPE(self->outbox);
#define AS_FIND(kind, name) &&find_slot(kind, #name, &at.kind##_##name)
        is_made = (cancelling_name = PyUnicode_InternFromString("cancelling")) SLOTS(AS_FIND);
        if (is_made) transfer_type = (PyTypeObject *)Py_NewRef((PyObject *)transfer);
    }
    if (!is_made) Py_CLEAR(self);
    return (PyObject *)self;
}

/* The Python queue's own attributes are what the collector clears, to break the cycle. */
static int queue_traverse(PyObject *object, visitproc visit, void *arg) {
    Queue *self = (Queue *)object;
    Py_VISIT((PyObject *)Py_TYPE(object));
#define AS_VISIT(name, path) Py_VISIT(self->name);
    PARTS(AS_VISIT)
    return 0;
}

static void queue_free(PyObject *object) {
    Queue *self = (Queue *)object;
    PyTypeObject *type = Py_TYPE(object);
    PyObject_GC_UnTrack(object);
#define AS_RELEASE(name, path) Py_XDECREF(self->name);
    PARTS(AS_RELEASE)
    Py_DECREF(self->running_loop);
    Py_DECREF(self->task_of_loop);
    Py_DECREF(self->current_task);
    Py_DECREF((PyObject *)self->engine);
    PyObject_GC_Del(object);
    Py_DECREF((PyObject *)type);
}

PyType_Spec nv_queue_spec = {
    .name = "nuvec._native.Queue",
    .basicsize = sizeof(Queue),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .slots = (PyType_Slot[]){
        {Py_tp_new, NV_SLOT(queue_new)},
        {Py_tp_dealloc, NV_SLOT(queue_free)},
        {Py_tp_traverse, NV_SLOT(queue_traverse)},
        {Py_tp_methods, (PyMethodDef[]){{"enqueue", NV_METHOD(enqueue), METH_FASTCALL, NULL},
                                        {"finish", NV_METHOD(finish), METH_O, NULL},
                                        {NULL, NULL, 0, NULL}}},
        {0, NULL}},
};
