#include "python/module.h"

#include <errno.h>

#include "core/template.h"
#include "python/shared_memory.h"
#include "python/tls.h"
#include "python/verbs.h"

PyTypeObject *nv_engine_type, *nv_program_type, *nv_operation_type, *nv_strand_type;
static PyTypeObject *memory_type;

void nv_free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    nv_buffer buffer;
} MemoryObject;

PyObject *nv_memory_new(EngineObject *owner, nv_buffer buffer) {
    MemoryObject *self = (MemoryObject *)PyType_GenericAlloc(memory_type, 0);
    if (!self) {
        nv_release(&owner->engine->pool, buffer);
        return NULL;
    }
    self->owner = (EngineObject *)Py_NewRef((PyObject *)owner);
    self->buffer = buffer;
    return (PyObject *)self;
}

static int memory_get_buffer(PyObject *self, Py_buffer *view, int flags) {
    nv_buffer buffer = ((MemoryObject *)self)->buffer;
    return PyBuffer_FillInfo(view, self, buffer.bytes, (Py_ssize_t)buffer.length, 0, flags);
}

static Py_ssize_t memory_length(PyObject *self) {
    return (Py_ssize_t)((MemoryObject *)self)->buffer.length;
}

static void memory_free(PyObject *self) {
    MemoryObject *memory = (MemoryObject *)self;
    nv_release(&memory->owner->engine->pool, memory->buffer);
    Py_DECREF((PyObject *)memory->owner);
    nv_free_object(self);
}

static PyType_Spec memory_spec = {
    .name = "nuvec._native.Memory",
    .basicsize = sizeof(MemoryObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_bf_getbuffer, NV_SLOT(memory_get_buffer)},
                             {Py_sq_length, NV_SLOT(memory_length)},
                             {Py_tp_dealloc, NV_SLOT(memory_free)},
                             {0, NULL}},
};

static PyObject *program_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    const char *rows;
    Py_ssize_t bytes;
    int links, reduction, element;
    long long count = -1; /* With one, `rows` has templates. */
    if (!PyArg_ParseTuple(arguments, "y#iii|L", &rows, &bytes, &links, &reduction, &element, &count))
        return NULL;
    ProgramObject *self = (ProgramObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->links = links = NV_MAX(links, 0);
    nv_program *program = &self->program;
    const char *error =
        count < 0 ? nv_program_init(program, rows, (size_t)bytes, links, reduction, element)
                  : nv_template_scale(rows, (size_t)bytes, count, program, links, reduction, element);
    if (!error) return (PyObject *)self;
    Py_DECREF((PyObject *)self);
    return error == nv_no_memory ? PyErr_NoMemory() : PyErr_Format(PyExc_ValueError, "%s", error);
}

static void program_free(PyObject *self) {
    nv_program_clear(&((ProgramObject *)self)->program);
    nv_free_object(self);
}

static PyType_Spec program_spec = {
    .name = "nuvec._native.Program",
    .basicsize = sizeof(ProgramObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, NV_SLOT(program_new)},
                             {Py_tp_dealloc, NV_SLOT(program_free)},
                             {0, NULL}},
};

static PyObject *reduce(PyObject *module, PyObject *arguments) {
    (void)module;
    int reduction, element;
    Py_buffer out, a, b;
    long long weight_a = 1, weight_b = 1, divisor = 1;
    if (!PyArg_ParseTuple(arguments, "iiw*y*y*|(LLL)", &reduction, &element, &out, &a, &b,
                          &weight_a, &weight_b, &divisor))
        return NULL;
    nv_weights weights = {weight_a, weight_b, divisor};
    bool sound = nv_can_reduce(reduction, element) && nv_can_weigh(&weights) && a.len == out.len &&
                 b.len == out.len;
    if (sound) {
        Py_BEGIN_ALLOW_THREADS
        nv_reduce((nv_reduction)reduction, (nv_element)element, &weights, out.buf, a.buf, b.buf,
                  (size_t)out.len / nv_element_size((nv_element)element));
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&a);
    PyBuffer_Release(&b);
    if (!sound) return PyErr_Format(PyExc_ValueError, "an unknown reduction, or unequal lengths");
    Py_RETURN_NONE;
}

static PyObject *convert(PyObject *module, PyObject *arguments) {
    (void)module;
    int conversion, divisor;
    Py_buffer out, source;
    if (!PyArg_ParseTuple(arguments, "iw*y*i", &conversion, &out, &source, &divisor)) return NULL;
    nv_weights weights = {1, 1, divisor};
    bool sound =
        conversion > NV_NO_CONVERSION && conversion < NV_CONVERSIONS && nv_can_weigh(&weights);
    if (sound) {
        nv_widths widths = nv_conversion_widths((nv_conversion)conversion);
        Py_ssize_t count = out.len / widths.target;
        if ((sound = source.len == count * widths.source))
            nv_convert((nv_conversion)conversion, &weights, out.buf, source.buf, (size_t)count);
    }
    PyBuffer_Release(&out);
    PyBuffer_Release(&source);
    if (!sound) return PyErr_Format(PyExc_ValueError, "an unknown conversion, or wrong lengths");
    Py_RETURN_NONE;
}

static PyObject *kernels(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyUnicode_FromString(nv_kernels_name());
}

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "nuvec._native",
    .m_doc = "The native engine, its kernels and its transports.",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"reduce", reduce, METH_VARARGS, NULL},
                                 {"convert", convert, METH_VARARGS, NULL},
                                 {"kernels", kernels, METH_NOARGS, NULL},
                                 {"watch_interrupts", nv_watch_interrupts, METH_O, NULL},
                                 {NULL, NULL, 0, NULL}},
};

PyObject *nv_none_or_error(int error) {
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

bool nv_is_link(const nv_engine *engine, int link) {
    if (link >= 0 && link < engine->size) return true;
    PyErr_Format(PyExc_ValueError, "there is no link %d", link);
    return false;
}

PyTypeObject *nv_add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    if (type && PyModule_AddType(module, type) < 0) Py_CLEAR(type);
    return type;
}

/* Free-threaded Python turns the GIL on for this module, unless it was told not to. */
static bool has_gil(void) {
    PyObject *ask = PySys_GetObject("_is_gil_enabled");
    if (!ask) return true;
    PyObject *answer = PyObject_CallNoArgs(ask);
    bool is_on = answer == Py_True;
    if (answer && !is_on) PyErr_SetString(PyExc_ImportError, "it needs the GIL; set PYTHON_GIL=1");
    Py_XDECREF(answer);
    return is_on;
}

PyMODINIT_FUNC PyInit__native(void) {
    if (!has_gil()) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && !((memory_type = nv_add_type(module, &memory_spec)) &&
                    (nv_program_type = nv_add_type(module, &program_spec)) &&
                    (nv_operation_type = nv_add_type(module, &nv_operation_spec)) &&
                    (nv_strand_type = nv_add_type(module, &nv_strand_spec)) &&
                    (nv_engine_type = nv_add_type(module, &nv_engine_spec)) &&
                    nv_add_type(module, &nv_queue_spec) && nv_add_verbs(module) >= 0 &&
                    nv_add_shared_memory(module) >= 0 && nv_add_tls(module) >= 0))
        Py_CLEAR(module);
    return module;
}
