/* The native engine's thread and life cycle. engines/base.py states an engine's rules.
 *
 * Whoever holds the lock makes the progress: a caller, for a short while, or the engine's thread.
 * Nothing here touches Python. */
#ifndef NV_ENGINE_H
#define NV_ENGINE_H

#include "core/state.h"

/* These take the lock. Those that return an int return 0 or an errno. */

int nv_engine_new(nv_engine **engine, int rank, int size, bool framed, double timeout,
                  double interval, nv_tuning tuning);
int nv_engine_attach(nv_engine *engine, int link, nv_transport *transport, bool owned,
                     bool founding, double interval);
/* Gives a wire of a link new connections, or none if their descriptors are -1. */
int nv_engine_set_wire(nv_engine *engine, int link, int wire, nv_socket data, nv_socket control);
int nv_engine_run(nv_engine *engine);
void nv_engine_stop(nv_engine *engine);
void nv_engine_free(nv_engine *engine);
/* Whether its threads and locks are those of a parent process, and must be left alone. */
bool nv_is_inherited(const nv_engine *engine);

/* A caller takes and releases the lock with these. Leaving sends whatever has become ready. */
void nv_engine_enter(nv_engine *engine);
void nv_engine_leave(nv_engine *engine);
/* Leaves after starting `op`. A burst of calls puts off the write, so that they share it. */
void nv_engine_leave_started(nv_engine *engine, const nv_op *op);

/* Works on the calling thread for a bounded time, until `op` ends, or with `any`, any operation. */
void nv_engine_poll(nv_engine *engine, nv_op *op, bool any);

#endif
