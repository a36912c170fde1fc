/* A TLS session for Python to drive until an engine borrows it. The GIL stays held, as no call
 * waits, so it owns the session until then. */
#include "python/tls.h"

#include <errno.h>

#include "transport/tls_library.h"

typedef struct {
    PyObject_HEAD
    nv_tls *tls;
    bool lent;
} SessionObject;

static PyTypeObject *session_type;

static bool is_usable(const SessionObject *self) {
    if (self->lent) PyErr_SetString(PyExc_RuntimeError, "an engine has this TLS session");
    return !self->lent;
}

static PyObject *raise_error(const SessionObject *self) {
    if (errno != EPROTO || !nv_tls_problem(self->tls)) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *arguments = Py_BuildValue("is", EPROTO, nv_tls_problem(self->tls));
    if (arguments) PyErr_SetObject(PyExc_OSError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static PyObject *session_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    unsigned long long records_per_key;
    const uint8_t *certificate = NULL, *key = NULL;
    Py_ssize_t certificate_length = 0, key_length = 0;
    if (!PyArg_ParseTuple(arguments, "K|y#y#", &records_per_key, &certificate, &certificate_length,
                          &key, &key_length))
        return NULL;
    if (!nv_openssl.SSL_new) return PyErr_Format(PyExc_RuntimeError, "OpenSSL is not loaded");
    SessionObject *self = (SessionObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->tls = nv_tls_new(&(nv_tls_settings){certificate, key, (size_t)certificate_length,
                                              (size_t)key_length, records_per_key});
    if (self->tls) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return PyErr_NoMemory();
}

static void session_free(PyObject *self) {
    nv_tls_free(((SessionObject *)self)->tls);
    nv_free_object(self);
}

static PyObject *handshake(SessionObject *self, PyObject *arguments) {
    int descriptor;
    if (!is_usable(self) || !PyArg_ParseTuple(arguments, "i", &descriptor)) return NULL;
    nv_tls_step step = nv_tls_handshake(self->tls, descriptor);
    return step == NV_TLS_FAILED ? raise_error(self) : PyLong_FromLong(step);
}

static PyObject *fingerprint(SessionObject *self, PyObject *Py_UNUSED(unused)) {
    uint8_t digest[NV_FINGERPRINT_BYTES];
    if (!is_usable(self)) return NULL;
    bool shown = !nv_tls_problem(self->tls) && nv_tls_fingerprint(self->tls, digest);
    return PyBytes_FromStringAndSize((const char *)digest, shown ? NV_FINGERPRINT_BYTES : 0);
}

static PyObject *count_or_error(const SessionObject *self, ssize_t count, Py_buffer *used) {
    PyObject *result = count < 0 ? raise_error(self) : PyLong_FromSsize_t(count);
    PyBuffer_Release(used);
    return result;
}

static PyObject *send_bytes(SessionObject *self, PyObject *arguments) {
    int descriptor;
    Py_buffer data;
    if (!is_usable(self) || !PyArg_ParseTuple(arguments, "iy*", &descriptor, &data)) return NULL;
    struct iovec part = {data.buf, (size_t)data.len};
    return count_or_error(self, nv_tls_send(self->tls, descriptor, &part, 1), &data);
}

static PyObject *receive_into(SessionObject *self, PyObject *arguments) {
    int descriptor;
    Py_buffer to;
    if (!is_usable(self) || !PyArg_ParseTuple(arguments, "iw*", &descriptor, &to)) return NULL;
    return count_or_error(self, nv_tls_receive(self->tls, descriptor, to.buf, (size_t)to.len), &to);
}

static PyMethodDef methods[] = {
    {"handshake", NV_METHOD(handshake), METH_VARARGS, NULL},
    {"fingerprint", NV_METHOD(fingerprint), METH_NOARGS, NULL},
    {"send", NV_METHOD(send_bytes), METH_VARARGS, NULL},
    {"receive_into", NV_METHOD(receive_into), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec session_spec = {
    .name = "nuvec._native.TlsSession",
    .basicsize = sizeof(SessionObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, NV_SLOT(session_new)},
                             {Py_tp_dealloc, NV_SLOT(session_free)},
                             {Py_tp_methods, methods},
                             {0, NULL}},
};

static PyObject *load_openssl(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *path, *version;
    if (!PyArg_ParseTuple(arguments, "yz", &path, &version)) return NULL;
    const char *problem = nv_openssl_load(*path ? path : NULL, version);
    return problem ? PyUnicode_DecodeFSDefault(problem) : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"load_openssl", load_openssl, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int nv_add_tls(PyObject *module) {
    if (!(session_type = nv_add_type(module, &session_spec))) return -1;
    return PyModule_AddFunctions(module, functions);
}

bool nv_borrow_socket(EngineObject *engine, PyObject *loan, nv_socket *socket) {
    PyObject *object;
    *socket = (nv_socket){-1, NULL};
    if (!PyArg_Parse(loan, "(iO)", &socket->descriptor, &object)) return false;
    if (object == Py_None) return true;
    if (!Py_IS_TYPE(object, session_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a TlsSession or None");
        return false;
    }
    SessionObject *session = (SessionObject *)object;
    if (!is_usable(session)) return false;
    if (!engine->tls_sessions && !(engine->tls_sessions = PyDict_New())) return false;
    /* A descriptor is closed, and so comes again, only after the engine has let go of it. */
    PyObject *key = PyLong_FromLong(socket->descriptor);
    int outcome = key ? PyDict_SetItem(engine->tls_sessions, key, object) : -1;
    Py_XDECREF(key);
    if (outcome < 0) return false;
    session->lent = true;
    socket->tls = session->tls;
    return true;
}
