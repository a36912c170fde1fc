/* An operation's life, from its start to its end, and the turns that it gets on the way.
 * engines/stream/executor.py does the same in Python. */
#ifndef NV_EXECUTOR_H
#define NV_EXECUTOR_H

#include "core/state.h"

/* The one way in, for Python's calls and MLX's. With no buffers, the operation keeps its place
 * until nv_supply. On an engine that has stopped it stays done. False if out of memory. */
bool nv_enqueue(nv_engine *engine, nv_op *op, const nv_buffer *input, const nv_buffer *output);
void nv_supply(nv_engine *engine, nv_op *op, nv_buffer input, nv_buffer output);
/* Lets go of its INPUT and OUTPUT buffers. */
void nv_withhold(nv_engine *engine, nv_op *op);
/* Ends it, finished or not, and wakes its waiter. */
void nv_retire(nv_engine *engine, nv_op *op);
/* Gives each runnable operation a turn. Returns whether anything moved. */
bool nv_run_ops(nv_engine *engine);
void nv_drop_everything(nv_engine *engine);

#endif
