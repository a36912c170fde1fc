// Changes what MLX's functions do in place, so that it holds for names that were imported before.
#include "mlx/python.h"

#include <algorithm>
#include <unordered_map>

namespace nuvec::mlx {
namespace {

using Vectorcall = PyObject *(*)(PyObject *, PyObject *const *, size_t, PyObject *);
using GetBuffer = int (*)(PyObject *, Py_buffer *, int);

struct Hook {
    Vectorcall original;
    PyObject *handler;
};

// The GIL owns these. They hold their objects for ever.
auto &hooks = *new std::unordered_map<PyObject *, Hook>;
GetBuffer original_get_buffer;
PyObject *before_buffer;

// Null if it has none. The stable ABI hides tp_vectorcall_offset, the fifth field of a type.
Vectorcall *vectorcall_of(PyObject *function) {
    auto *header = reinterpret_cast<PyVarObject *>(Py_TYPE(function));
    Py_ssize_t offset = reinterpret_cast<Py_ssize_t *>(header + 1)[4];
    if (offset <= 0) return nullptr;
    return reinterpret_cast<Vectorcall *>(reinterpret_cast<char *>(function) + offset);
}

PyObject *call_handler(PyObject *function, PyObject *const *arguments, size_t count,
                       PyObject *names) {
    PyObject *handler = hooks.at(function).handler;
    return (*vectorcall_of(handler))(handler, arguments, count, names);
}

PyObject *call_original(PyObject *function, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *names) {
    return hooks.at(function).original(function, arguments, static_cast<size_t>(count), names);
}

int get_buffer(PyObject *array, Py_buffer *view, int flags) {
    view->obj = nullptr;
    PyObject *result = PyObject_CallFunctionObjArgs(before_buffer, array, nullptr);
    Py_XDECREF(result);
    return result ? original_get_buffer(array, view, flags) : -1;
}

}  // namespace

PyObject *intercept(PyObject *, PyObject *arguments) {
    static PyMethodDef original = {
        "original", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_original)),
        METH_FASTCALL | METH_KEYWORDS, nullptr};
    PyObject *function, *wrap;
    if (!PyArg_ParseTuple(arguments, "OO", &function, &wrap)) return nullptr;
    Vectorcall *slot = vectorcall_of(function);
    if (!slot || !*slot || hooks.count(function))
        return PyErr_Format(PyExc_TypeError, "%R cannot be intercepted", function);
    PyObject *handler = PyObject_CallFunction(wrap, "N", PyCFunction_New(&original, function));
    if (!handler) return nullptr;
    if (!vectorcall_of(handler)) {
        Py_DECREF(handler);
        return PyErr_Format(PyExc_TypeError, "%R must give a function", wrap);
    }
    hooks[Py_NewRef(function)] = {*slot, handler};
    *slot = call_handler;
    Py_RETURN_NONE;
}

// The stable ABI reads a slot but cannot write one, so this looks for where the pointer is kept.
PyObject *intercept_buffer(PyObject *, PyObject *arguments) {
    PyTypeObject *type;
    PyObject *holder, *before;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "O!OnO", &PyType_Type, &type, &holder, &bytes, &before))
        return nullptr;
    if (!before_buffer) {
        original_get_buffer = reinterpret_cast<GetBuffer>(PyType_GetSlot(type, Py_bf_getbuffer));
        before_buffer = Py_NewRef(before);
    }
    auto *words = reinterpret_cast<GetBuffer *>(holder);
    std::replace(words, words + bytes / sizeof *words, original_get_buffer, &get_buffer);
    auto now = reinterpret_cast<GetBuffer>(PyType_GetSlot(type, Py_bf_getbuffer));
    return PyBool_FromLong(now == get_buffer);
}

}  // namespace nuvec::mlx
