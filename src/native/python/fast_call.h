/* Calls that start and end with no Python. runtime/fast_path.py has the rules.
 *
 * The GIL owns all that is here. Any call into Python may hand it to a thread that then closes the
 * path, so whatever was checked before such a call is checked again after it. */
#ifndef NV_PYTHON_FAST_CALL_H
#define NV_PYTHON_FAST_CALL_H

#include "python/module.h"

/* LEAST_CHARGE must equal that of protocol/calls/flow_control.py. */
enum { LOG_LENGTH = 1024, NUMBER_BYTES = 8, LEAST_CHARGE = 64 };
enum { COLLECTIVE, SEND, RECEIVE, ROLES };

/* A `Recipe` of runtime/recipes.py, which explains the fields and owns the objects. */
typedef struct {
    PyObject *program, *topic, *call, *note, *allocate, *read, *collect, *put_back;
    long long eager_limit, size;
    int role, reads_x, fills_out, root, notes, data;
} recipe;

typedef struct {
    PyObject *recipe;
    double started, ended;
    uint64_t peer_serial;
    size_t size;
} record;

typedef struct FastCall FastCall;

typedef struct {
    PyObject_HEAD
    EngineObject *owner;
    PyObject *array_type, *now, *current_task, *cancels_of, *catch_up, *resume, *acquire, *release;
    int depth; /* how often the lock is held */
    uint64_t openings;

    /* These hold while it is open. */
    PyObject *recipes; /* NULL while it is closed */
    uint64_t task_id, serial, number;
    long long room[ROLES]; /* the bytes that sends and receives may still add up to */
    double yield_at, yield_interval;

    FastCall *current; /* started, and not yet ended */
    int logged;
    record log[LOG_LENGTH];
} FastPath;

struct FastCall {
    PyObject_HEAD
    FastPath *path;
    PyObject *source, *x, *out, *target; /* `source` is the tuple that `recipe` was read from */
    PyObject *request;                   /* the ordinary call that has taken its place */
    PyObject *task, *cancels;            /* who made it */
    PyObject *message;                   /* what `put_back` takes, once a receive has ended */
    OperationObject *operation;
    recipe recipe;
    double started;
    bool must_yield;
    bool is_ready; /* poll has said so, without the request */
};

extern PyTypeObject *nv_fast_call_type;
extern PyType_Spec nv_fast_call_spec;

static inline bool nv_fast_path_is_free(const FastPath *path, const PyObject *recipes) {
    return path->recipes == recipes && !path->current && path->logged < LOG_LENGTH;
}

/* Starts a call by one of `recipes`. NULL with no error means that it takes the ordinary path. */
PyObject *nv_fast_call_start(FastPath *path, PyObject *recipes, PyObject *source, PyObject *x,
                             PyObject *out);

#endif
