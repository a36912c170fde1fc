/* The Python objects of nuvec._native. _native.pyi has their signatures. */
#ifndef NV_PYTHON_MODULE_H
#define NV_PYTHON_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "core/engine.h"

typedef struct {
    PyObject_HEAD
    nv_engine *engine;
    PyObject *tls_sessions; /* those that it has borrowed, by descriptor; or NULL */
} EngineObject;

typedef struct {
    PyObject_HEAD
    nv_program program;
    int links;
} ProgramObject;

typedef struct {
    Py_buffer input, output;
} Views;

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    PyObject *program;
    nv_op *op;
    Views views; /* keep the arrays alive while the engine may touch them */
} OperationObject;

extern PyTypeObject *nv_engine_type, *nv_program_type, *nv_operation_type, *nv_strand_type;
extern PyType_Spec nv_engine_spec, nv_operation_spec, nv_queue_spec, nv_strand_spec;

/* For a method of any calling convention, and for a slot. */
#define NV_METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define NV_SLOT(function) ((void *)(uintptr_t)(function))

/* Runs `body` with the engine's lock, and without the GIL. */
#define NV_WITH_ENGINE(engine, body) \
    do {                             \
        Py_BEGIN_ALLOW_THREADS       \
        nv_engine_enter(engine);     \
        body;                        \
        nv_engine_leave(engine);     \
        Py_END_ALLOW_THREADS         \
    } while (0)

void nv_free_object(PyObject *self);
PyTypeObject *nv_add_type(PyObject *module, PyType_Spec *spec);
/* None for 0, and otherwise NULL with that OSError set. */
PyObject *nv_none_or_error(int error);
/* Sets a ValueError if it is not. */
bool nv_is_link(const nv_engine *engine, int link);

/* An object with the buffer interface that takes over memory from nv_allocate. */
PyObject *nv_memory_new(EngineObject *owner, nv_buffer buffer);

/* The arguments of Engine.enqueue. With no `source`, the operation has no buffers so far. */
typedef struct {
    PyObject *compiled, *topic, *call, *note, *source, *target;
    uint64_t serial;
    int64_t number, eager_limit; /* `number` goes before `call`, unless it is negative */
} nv_call_parts;

PyObject *nv_operation_start(EngineObject *owner, const nv_call_parts *parts);

/* Engine.enqueue */
PyObject *nv_engine_enqueue(EngineObject *self, PyObject *const *arguments, Py_ssize_t count);

/* Engine.open_strand, and the module's watch_interrupts */
PyObject *nv_open_strand(EngineObject *self, PyObject *arguments);
PyObject *nv_watch_interrupts(PyObject *module, PyObject *raises);

#endif
