#include "python/shared_memory.h"

#include <errno.h>

#include "transport/shared_memory.h"

typedef struct {
    PyObject_HEAD
    nv_region region;
    int end;
} MemoryObject;

static PyTypeObject *memory_type;

/* 0 for a capacity that the transport cannot use. */
static size_t length_for(int capacity) {
    bool is_power_of_two = capacity > 0 && !(capacity & (capacity - 1));
    return is_power_of_two ? NV_BUFFERS_AT + 2 * (size_t)capacity : 0;
}

static PyObject *create_memory(PyObject *module, PyObject *arguments) {
    (void)module;
    int capacity, descriptor = -1;
    if (!PyArg_ParseTuple(arguments, "i", &capacity)) return NULL;
    size_t length = length_for(capacity);
    int error = length ? nv_region_create(length, &descriptor) : EINVAL;
    return error ? nv_none_or_error(error) : PyLong_FromLong(descriptor);
}

/* The end that made the memory writes the proof into it, and the other has to find it there. */
static int map_and_prove(MemoryObject *self, int descriptor, size_t length, const char *proof) {
    int error = nv_region_map(&self->region, descriptor, length);
    if (error) return error;
    nv_shared_header *header = (nv_shared_header *)self->region.bytes;
    if (!self->end) memcpy(header->proof, proof, NV_PROOF_BYTES);
    return memcmp(header->proof, proof, NV_PROOF_BYTES) ? EINVAL : 0;
}

static PyObject *memory_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    int descriptor, capacity, is_maker;
    const char *proof;
    Py_ssize_t proof_length;
    if (!PyArg_ParseTuple(arguments, "iiy#p", &descriptor, &capacity, &proof, &proof_length,
                          &is_maker))
        return NULL;
    size_t length = length_for(capacity);
    if (!length || proof_length != NV_PROOF_BYTES) return nv_none_or_error(EINVAL);
    MemoryObject *self = (MemoryObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->end = !is_maker;
    int error = map_and_prove(self, descriptor, length, proof);
    if (!error) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return nv_none_or_error(error);
}

static PyObject *memory_close(MemoryObject *self, PyObject *Py_UNUSED(unused)) {
    nv_region_unmap(&self->region);
    Py_RETURN_NONE;
}

static void memory_free(PyObject *self) {
    nv_region_unmap(&((MemoryObject *)self)->region);
    nv_free_object(self);
}

PyObject *nv_attach_memory(EngineObject *self, PyObject *arguments) {
    int link, socket, founding;
    MemoryObject *memory;
    double interval;
    if (!PyArg_ParseTuple(arguments, "iO!ipd", &link, memory_type, &memory, &socket, &founding,
                          &interval))
        return NULL;
    if (!nv_is_link(self->engine, link)) return NULL;
    if (!memory->region.bytes) return nv_none_or_error(EINVAL);
    nv_transport *transport = nv_shared_memory_new(&memory->region, memory->end, socket);
    if (!transport) return PyErr_NoMemory();
    int error = nv_engine_attach(self->engine, link, transport, true, founding, interval);
    if (error) nv_transport_free(transport);
    return nv_none_or_error(error);
}

static PyMethodDef methods[] = {
    {"close", NV_METHOD(memory_close), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMethodDef functions[] = {
    {"create_memory", create_memory, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Spec memory_spec = {
    .name = "nuvec._native.SharedMemory",
    .basicsize = sizeof(MemoryObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, NV_SLOT(memory_new)},
                             {Py_tp_dealloc, NV_SLOT(memory_free)},
                             {Py_tp_methods, methods},
                             {0, NULL}},
};

int nv_add_shared_memory(PyObject *module) {
    if (!(memory_type = nv_add_type(module, &memory_spec))) return -1;
    return PyModule_AddFunctions(module, functions);
}
