// nuvec._mlx, which nuvec/_mlx.pyi describes.
#include "mlx/python.h"

#include "mlx/backend.h"

namespace nuvec::mlx {
namespace {

PyObject *bind_library(PyObject *, PyObject *arguments) {
    const char *file;
    if (!PyArg_ParseTuple(arguments, "y", &file)) return nullptr;
    return Py_BuildValue("z", bind(file));
}

PyObject *finds_array(PyObject *, PyObject *arguments) {
    PyObject *array;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(arguments, "On", &array, &bytes)) return nullptr;
    auto offset = reinterpret_cast<char *>(&inside<Array>(array)) - reinterpret_cast<char *>(array);
    return PyBool_FromLong(offset >= static_cast<Py_ssize_t>(sizeof *array) && offset < bytes);
}

PyObject *knows_layout(PyObject *, PyObject *arguments) {
    PyObject *a, *b, *sum;
    if (!PyArg_ParseTuple(arguments, "OOO", &a, &b, &sum)) return nullptr;
    return PyBool_FromLong(has_known_layout(inside<Array>(a), inside<Array>(b), inside<Array>(sum)));
}

PyObject *is_computed(PyObject *, PyObject *array) {
    try {
        return PyBool_FromLong(is_available(inside<Array>(array)));
    } catch (const std::exception &error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
}

PyObject *element(PyObject *, PyObject *array) {
    return PyLong_FromLong(element_of(*inside<Array>(array)));
}

PyObject *attach(PyObject *, PyObject *arguments) {
    PyObject *group;
    int number, compares_threads;
    unsigned long long caller;
    if (!PyArg_ParseTuple(arguments, "OiKp", &group, &number, &caller, &compares_threads))
        return nullptr;
    inside<Group>(group) =
        std::make_shared<Backend>(number, reinterpret_cast<nv_caller *>(caller), compares_threads);
    Py_RETURN_NONE;
}

PyObject *number_of(PyObject *, PyObject *group) {
    if (auto backend = Backend::of(inside<Group>(group))) return PyLong_FromLong(backend->number);
    Py_RETURN_NONE;
}

PyObject *next_released(PyObject *, PyObject *) {
    Lock lock(shared.mutex);
    if (shared.released.empty()) Py_RETURN_NONE;
    int number = shared.released.back();
    shared.released.pop_back();
    return PyLong_FromLong(number);
}

PyObject *forget_traces(PyObject *, PyObject *) {
    clear_compile_cache();
    Py_RETURN_NONE;
}

// No C++ exception may pass into Python.
template <auto function, typename... Arguments> PyObject *safely(Arguments... arguments) {
    try {
        return function(arguments...);
    } catch (const std::bad_alloc &) {
        return PyErr_NoMemory();
    }
}

template <auto function> constexpr PyCFunction method = safely<function, PyObject *, PyObject *>;
constexpr auto fast_evaluate = safely<evaluate, PyObject *, PyObject *const *, Py_ssize_t>;

PyMethodDef methods[] = {
    {"bind", method<bind_library>, METH_VARARGS, nullptr},
    {"finds_array", method<finds_array>, METH_VARARGS, nullptr},
    {"knows_layout", method<knows_layout>, METH_VARARGS, nullptr},
    {"is_computed", method<is_computed>, METH_O, nullptr},
    {"element", method<element>, METH_O, nullptr},
    {"attach", method<attach>, METH_VARARGS, nullptr},
    {"number_of", method<number_of>, METH_O, nullptr},
    {"next_released", method<next_released>, METH_NOARGS, nullptr},
    {"forget_traces", method<forget_traces>, METH_NOARGS, nullptr},
    {"intercept", method<intercept>, METH_VARARGS, nullptr},
    {"intercept_buffer", method<intercept_buffer>, METH_VARARGS, nullptr},
    {"watch", method<watch>, METH_VARARGS, nullptr},
    {"evaluate", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fast_evaluate)),
     METH_FASTCALL, nullptr},
    {"check", method<check>, METH_VARARGS, nullptr},
    {"synchronize", method<synchronize_stream>, METH_O, nullptr},
    {"finish_own", method<finish_own>, METH_NOARGS, nullptr},
    {"finish_all", method<finish_all>, METH_NOARGS, nullptr},
    {"has_unfinished", method<has_unfinished>, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "nuvec._mlx", nullptr, -1, methods,
                          nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace nuvec::mlx

PyMODINIT_FUNC PyInit__mlx() { return PyModule_Create(&nuvec::mlx::definition); }
