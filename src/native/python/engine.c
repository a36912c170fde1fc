#include "python/module.h"

#include <errno.h>

#include "core/send.h"
#include "core/topics.h"
#include "python/shared_memory.h"
#include "python/tls.h"
#include "transport/wires.h"

enum { MAX_WIRES = 512, MAX_LINKS = 65535 };

static PyObject *engine_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    int rank, size, framed;
    double timeout, interval;
    nv_tuning t;
    if (!PyArg_ParseTuple(arguments, "iipdd(ddddddddddd)", &rank, &size, &framed, &timeout,
                          &interval, &t.inline_bytes, &t.forward_bytes, &t.batch_bytes,
                          &t.caller_spin, &t.caller_limit, &t.thread_spin, &t.standby, &t.rdma_spin,
                          &t.pool.least_bytes, &t.pool.total_bytes, &t.pool.seconds))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_LINKS)
        return PyErr_Format(PyExc_ValueError, "there is no rank %d of %d", rank, size);
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    int error = nv_engine_new(&self->engine, rank, size, framed, timeout, interval, t);
    if (!error) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return nv_none_or_error(error);
}

static void engine_free(PyObject *self) {
    nv_engine *engine = ((EngineObject *)self)->engine;
    if (engine && !nv_is_inherited(engine)) nv_engine_free(engine);
    Py_XDECREF(((EngineObject *)self)->tls_sessions);
    nv_free_object(self);
}

static PyObject *attach_owned(EngineObject *self, int link, nv_transport *transport, bool founding,
                              double interval) {
    if (!transport) return PyErr_NoMemory();
    int error = nv_engine_attach(self->engine, link, transport, true, founding, interval);
    if (error) nv_transport_free(transport);
    return nv_none_or_error(error);
}

static PyObject *attach_socket(EngineObject *self, PyObject *arguments) {
    int link, descriptor, founding;
    double interval;
    if (!PyArg_ParseTuple(arguments, "iipd", &link, &descriptor, &founding, &interval) ||
        !nv_is_link(self->engine, link))
        return NULL;
    return attach_owned(self, link, nv_bare_socket_new(descriptor), founding, interval);
}

static PyObject *attach_wires(EngineObject *self, PyObject *arguments) {
    int link, count, founding;
    double interval;
    if (!PyArg_ParseTuple(arguments, "iipd", &link, &count, &founding, &interval) ||
        !nv_is_link(self->engine, link))
        return NULL;
    if (count < 1 || count > MAX_WIRES) return nv_none_or_error(EINVAL);
    return attach_owned(self, link, nv_wires_new(count), founding, interval);
}

static PyObject *set_wire(EngineObject *self, PyObject *arguments) {
    int link, wire, error;
    PyObject *loans[2];
    nv_socket data, control;
    if (!PyArg_ParseTuple(arguments, "iiOO", &link, &wire, &loans[0], &loans[1]) ||
        !nv_is_link(self->engine, link) || !nv_borrow_socket(self, loans[0], &data) ||
        !nv_borrow_socket(self, loans[1], &control))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = nv_engine_set_wire(self->engine, link, wire, data, control);
    Py_END_ALLOW_THREADS
    return nv_none_or_error(error);
}

static nv_wire_report report_on(nv_engine *engine, int link, int wire) {
    const nv_transport *transport = engine->channels[link].transport;
    if (!transport || wire < 0 || wire >= transport->wires) return (nv_wire_report){0};
    nv_wire_report report = nv_wires_report(transport, wire);
    if (nv_heartbeat_has_ended(&engine->heartbeat, link, wire)) report.state = NV_WIRE_DOWN;
    return report;
}

static PyObject *wire_report(EngineObject *self, PyObject *arguments) {
    int link, wire;
    nv_wire_report report;
    if (!PyArg_ParseTuple(arguments, "ii", &link, &wire) || !nv_is_link(self->engine, link))
        return NULL;
    NV_WITH_ENGINE(self->engine, report = report_on(self->engine, link, wire));
    return Py_BuildValue("iddKK", (int)report.state, report.rate, report.round_trip,
                         (unsigned long long)report.bytes_sent,
                         (unsigned long long)report.bytes_received);
}

static PyObject *stop_awaiting(EngineObject *self, PyObject *arguments) {
    int link;
    if (!PyArg_ParseTuple(arguments, "i", &link) || !nv_is_link(self->engine, link)) return NULL;
    nv_heartbeat_stop_awaiting(&self->engine->heartbeat, link);
    Py_RETURN_NONE;
}

static PyObject *attach_cables(EngineObject *self, PyObject *arguments) {
    int link;
    PyObject *capsule;
    double interval;
    if (!PyArg_ParseTuple(arguments, "iOd", &link, &capsule, &interval) ||
        !nv_is_link(self->engine, link))
        return NULL;
    nv_transport *transport = PyCapsule_GetPointer(capsule, NV_TRANSPORT_CAPSULE);
    if (!transport) return NULL;
    return nv_none_or_error(
        nv_engine_attach(self->engine, link, transport, false, true, interval));
}

static PyObject *attach_control(EngineObject *self, PyObject *arguments) {
    int link;
    PyObject *loan;
    nv_socket socket;
    double interval;
    if (!PyArg_ParseTuple(arguments, "iOd", &link, &loan, &interval) ||
        !nv_is_link(self->engine, link) || !nv_borrow_socket(self, loan, &socket))
        return NULL;
    return nv_none_or_error(nv_heartbeat_add(&self->engine->heartbeat, link, -1, socket, interval));
}

static PyObject *run(EngineObject *self, PyObject *Py_UNUSED(unused)) {
    int error = self->engine->running ? EINVAL : nv_engine_run(self->engine);
    return error ? nv_none_or_error(error) : PyLong_FromLong(self->engine->events.waker.read_end);
}

static PyObject *stop(EngineObject *self, PyObject *Py_UNUSED(unused)) {
    Py_BEGIN_ALLOW_THREADS
    nv_engine_stop(self->engine);
    Py_END_ALLOW_THREADS
    Py_CLEAR(self->tls_sessions);
    Py_RETURN_NONE;
}

static PyObject *allocate(EngineObject *self, PyObject *argument) {
    size_t length = PyLong_AsSize_t(argument);
    if (PyErr_Occurred()) return NULL;
    nv_buffer memory = nv_allocate(&self->engine->pool, length);
    return memory.bytes ? nv_memory_new(self, memory) : PyErr_NoMemory();
}

/* On an error, it releases the list and sets it to NULL. */
static void append_event(PyObject **list, const nv_event *event) {
    if (!*list) return;
    PyObject *item = Py_BuildValue("iiKy#", (int)event->kind, event->rank,
                                   (unsigned long long)event->number, event->data,
                                   (Py_ssize_t)event->length);
    if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *events(EngineObject *self, PyObject *Py_UNUSED(unused)) {
    PyObject *list = PyList_New(0);
    bool dropped;
    nv_event *taken = nv_take_events(&self->engine->events, &dropped);
    for (nv_event *event = taken, *next; event; event = next) {
        append_event(&list, event);
        next = event->next;
        free(event);
    }
    if (dropped)
        append_event(&list, &(nv_event){.kind = NV_EVENT_NO_MEMORY, .rank = self->engine->rank});
    return list;
}

static void send_notice(nv_engine *engine, int peer, const uint8_t *notice, size_t length) {
    int rank = engine->rank;
    if (peer >= 0) nv_channel_notice(engine, &engine->channels[peer], rank, 0, notice, length);
    else nv_forward_notice(engine, rank, engine->latest_notice[rank] + 1, notice, length, NULL);
}

static PyObject *tell(EngineObject *self, PyObject *arguments) {
    int peer;
    const uint8_t *notice;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "iy#", &peer, &notice, &length) ||
        (peer >= 0 && !nv_is_link(self->engine, peer)))
        return NULL;
    if (length > NV_MAX_PAYLOAD) return nv_none_or_error(EMSGSIZE);
    NV_WITH_ENGINE(self->engine, send_notice(self->engine, peer, notice, (size_t)length));
    Py_RETURN_NONE;
}

static PyObject *raise_alarm(EngineObject *self, PyObject *arguments) {
    const uint8_t *notice;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "y#", &notice, &length)) return NULL;
    if (length > NV_MAX_CONTROL_PAYLOAD) return nv_none_or_error(EMSGSIZE);
    nv_heartbeat_alarm(&self->engine->heartbeat, notice, (size_t)length);
    Py_RETURN_NONE;
}

static PyObject *pause_tag(EngineObject *self, PyObject *arguments) {
    const uint8_t *tag;
    Py_ssize_t length;
    int paused;
    if (!PyArg_ParseTuple(arguments, "y#p", &tag, &length, &paused)) return NULL;
    if (length != NV_TAG_BYTES) return nv_none_or_error(EINVAL);
    NV_WITH_ENGINE(self->engine, nv_pause(self->engine, tag, paused));
    Py_RETURN_NONE;
}

static PyObject *discard(EngineObject *self, PyObject *arguments) {
    nv_engine *engine = self->engine;
    const uint8_t *tag;
    Py_ssize_t length;
    int peer;
    unsigned long long first, last;
    if (!PyArg_ParseTuple(arguments, "y#iKK", &tag, &length, &peer, &first, &last) ||
        !nv_is_link(engine, peer))
        return NULL;
    if (length != NV_TAG_BYTES) return nv_none_or_error(EINVAL);
    NV_WITH_ENGINE(engine, nv_discard(engine, tag, &engine->channels[peer], first, last));
    Py_RETURN_NONE;
}

static PyObject *traffic(EngineObject *self, PyObject *arguments) {
    int peer;
    if (!PyArg_ParseTuple(arguments, "i", &peer) || !nv_is_link(self->engine, peer)) return NULL;
    const nv_channel *channel = &self->engine->channels[peer];
    unsigned long long sent, received;
    NV_WITH_ENGINE(self->engine, sent = channel->bytes_sent; received = channel->bytes_received);
    return Py_BuildValue("KK", sent, received);
}

static PyObject *unexpected_bytes(EngineObject *self, PyObject *arguments) {
    int peer;
    if (!PyArg_ParseTuple(arguments, "i", &peer) || !nv_is_link(self->engine, peer)) return NULL;
    unsigned long long bytes;
    NV_WITH_ENGINE(self->engine, bytes = self->engine->channels[peer].unexpected_bytes);
    return PyLong_FromUnsignedLongLong(bytes);
}

static PyObject *mute(EngineObject *self, PyObject *arguments) {
    nv_engine *engine = self->engine;
    int peer, muted;
    if (!PyArg_ParseTuple(arguments, "ip", &peer, &muted) || !nv_is_link(engine, peer)) return NULL;
    NV_WITH_ENGINE(engine, engine->heartbeat.peers[peer].muted = muted);
    Py_RETURN_NONE;
}

static bool end_channels(nv_engine *engine) {
    bool confirmed = true;
    for (int i = 0; engine->framed && i < engine->attached_count; i++) {
        nv_channel *channel = engine->attached[i];
        nv_transport *transport = channel->transport;
        nv_channel_end(engine, channel);
        if (channel->lost || engine->heartbeat.peers[channel->link].gone) continue;
        confirmed &= channel->received_end && !channel->first_out &&
                     (!transport->flushed || transport->flushed(transport));
    }
    return confirmed;
}

static PyObject *end_data(EngineObject *self, PyObject *Py_UNUSED(unused)) {
    bool confirmed;
    NV_WITH_ENGINE(self->engine, confirmed = end_channels(self->engine));
    return PyBool_FromLong(confirmed);
}

static PyObject *end_control(EngineObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(nv_heartbeat_bye(&self->engine->heartbeat));
}

static PyMethodDef methods[] = {
    {"enqueue", NV_METHOD(nv_engine_enqueue), METH_FASTCALL, NULL},
    {"open_strand", NV_METHOD(nv_open_strand), METH_VARARGS, NULL},
    {"attach_socket", NV_METHOD(attach_socket), METH_VARARGS, NULL},
    {"attach_wires", NV_METHOD(attach_wires), METH_VARARGS, NULL},
    {"set_wire", NV_METHOD(set_wire), METH_VARARGS, NULL},
    {"wire_report", NV_METHOD(wire_report), METH_VARARGS, NULL},
    {"stop_awaiting", NV_METHOD(stop_awaiting), METH_VARARGS, NULL},
    {"attach_memory", NV_METHOD(nv_attach_memory), METH_VARARGS, NULL},
    {"attach_cables", NV_METHOD(attach_cables), METH_VARARGS, NULL},
    {"attach_control", NV_METHOD(attach_control), METH_VARARGS, NULL},
    {"run", NV_METHOD(run), METH_NOARGS, NULL},
    {"stop", NV_METHOD(stop), METH_NOARGS, NULL},
    {"allocate", NV_METHOD(allocate), METH_O, NULL},
    {"events", NV_METHOD(events), METH_NOARGS, NULL},
    {"tell", NV_METHOD(tell), METH_VARARGS, NULL},
    {"alarm", NV_METHOD(raise_alarm), METH_VARARGS, NULL},
    {"pause", NV_METHOD(pause_tag), METH_VARARGS, NULL},
    {"discard", NV_METHOD(discard), METH_VARARGS, NULL},
    {"traffic", NV_METHOD(traffic), METH_VARARGS, NULL},
    {"unexpected_bytes", NV_METHOD(unexpected_bytes), METH_VARARGS, NULL},
    {"mute", NV_METHOD(mute), METH_VARARGS, NULL},
    {"end_data", NV_METHOD(end_data), METH_NOARGS, NULL},
    {"end_control", NV_METHOD(end_control), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyType_Spec nv_engine_spec = {
    .name = "nuvec._native.Engine",
    .basicsize = sizeof(EngineObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, NV_SLOT(engine_new)},
                             {Py_tp_dealloc, NV_SLOT(engine_free)},
                             {Py_tp_methods, methods},
                             {0, NULL}},
};
