// What the module's files share. Those that take a PyObject expect the GIL to be held.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <cstring>

namespace nuvec::mlx {

// The C++ object inside one of MLX's Python objects. nanobind keeps its offset after the header.
template <typename T> T &inside(PyObject *object) {
    int32_t offset;
    std::memcpy(&offset, object + 1, sizeof offset);
    return *reinterpret_cast<T *>(reinterpret_cast<char *>(object) + offset);
}

class WithoutGil {
public:
    WithoutGil() : state_(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil &) = delete;
    // It may end a daemon thread at exit, by unwinding its stack.
    ~WithoutGil() noexcept(false) { PyEval_RestoreThread(state_); }

private:
    PyThreadState *state_;
};

// The module's functions are described in nuvec/_mlx.pyi.

// evaluation.cpp
PyObject *watch(PyObject *, PyObject *arguments);
PyObject *evaluate(PyObject *, PyObject *const *arguments, Py_ssize_t count);
PyObject *check(PyObject *, PyObject *arguments);
PyObject *synchronize_stream(PyObject *, PyObject *stream);
PyObject *finish_own(PyObject *, PyObject *);
PyObject *finish_all(PyObject *, PyObject *);
PyObject *has_unfinished(PyObject *, PyObject *);

// interception.cpp
PyObject *intercept(PyObject *, PyObject *arguments);
PyObject *intercept_buffer(PyObject *, PyObject *arguments);

}  // namespace nuvec::mlx
