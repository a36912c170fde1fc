#include "core/executor.h"

#include "core/receive.h"
#include "core/send.h"
#include "core/topics.h"
#include "core/unframed.h"

bool nv_enqueue(nv_engine *engine, nv_op *op, const nv_buffer *input, const nv_buffer *output) {
    if (engine->stopped) return true;
    if (!nv_op_reserve(op, &engine->pool) || !nv_topic_add(engine, op)) return false;
    atomic_store_explicit(&op->done, false, memory_order_relaxed);
    nv_list_append(&engine->ops, &op->in_engine);
    if (!engine->framed) nv_unframed_add(engine, op);
    if (input) nv_supply(engine, op, *input, *output);
    engine->standby_until = nv_now() + engine->tuning.standby;
    return true;
}

void nv_supply(nv_engine *engine, nv_op *op, nv_buffer input, nv_buffer output) {
    op->buffers[NV_INPUT] = input;
    op->buffers[NV_OUTPUT] = output;
    op->supplied = true;
    if (nv_is_large(engine, op)) nv_delegate(engine, op);
}

void nv_withhold(nv_engine *engine, nv_op *op) {
    for (int route = 0; route < op->program->route_count; route++)
        nv_channel_copy_queued(engine, nv_channel_of(engine, op, route), &op->routes[route]);
    op->supplied = false;
    op->buffers[NV_INPUT] = op->buffers[NV_OUTPUT] = (nv_buffer){0};
}

void nv_retire(nv_engine *engine, nv_op *op) {
    if (!engine->framed) nv_unframed_remove(engine, op);
    nv_withhold(engine, op);
    for (int route = 0; route < op->program->route_count; route++) {
        nv_disown_queued(&op->routes[route]);
        nv_list_remove(&op->routes[route].in_waiting);
        nv_channel_skip(nv_channel_of(engine, op, route), op);
    }
    nv_list_remove(&op->in_runnable);
    nv_list_remove(&op->in_engine);
    nv_topic_remove(engine, op);
    engine->delegated -= op->delegated;
    engine->ended++;
    engine->spin_is_futile = false;
    op->active = false;
    op->complete = !op->unfinished;
    nv_op_trim(op);

    /* Once it is done, Python may free it. */
    int waker = op->waker;
    uint64_t token = op->token;
    atomic_store_explicit(&op->done, true, memory_order_release);
    nv_wake(waker, token);
}

/* A large operation that sent far ahead of its own reading would find its data gone from cache. */
static nv_queue_limit limit_for(const nv_engine *engine, const nv_op *op) {
    return op->expected && nv_is_large(engine, op) ? NV_ONE_FRAME : NV_BATCH;
}

static bool has_room(const nv_engine *engine, const nv_channel *channel, nv_queue_limit limit) {
    if (!channel->transport) return false;
    size_t frames = 1 + (size_t)channel->transport->more_frames;
    size_t batch = (size_t)engine->tuning.batch_bytes;
    return channel->out_bytes < (limit == NV_ONE_FRAME ? frames * NV_MAX_PAYLOAD : batch);
}

/* Queues the frames that are ready on one route, and returns whether there were any. If the
 * channel runs out of room, the route goes to the back of its waiting list, so that a large
 * operation cannot keep a link to itself. */
static bool queue_frames(nv_engine *engine, nv_op *op, int route) {
    nv_channel *channel = nv_channel_of(engine, op, route);
    nv_route_state *state = &op->routes[route];
    if (!state->unsent || nv_is_listed(&state->in_waiting)) return false;
    if (!engine->framed && !nv_unframed_may_send(channel, state)) return false;
    nv_queue_limit limit = limit_for(engine, op);
    bool queued = false;
    while (state->unsent && !channel->lost && !channel->sent_end) {
        if (!has_room(engine, channel, limit)) {
            nv_list_append(&channel->waiting[limit], &state->in_waiting);
            break;
        }
        if (!nv_channel_queue(engine, channel, op, route)) break;
        queued = true;
    }
    if (!engine->framed) nv_unframed_queued(engine, channel, state);
    return queued;
}

/* Serves only as many routes as there is room for, so the others cost nothing while they wait. */
static bool serve_waiting(nv_engine *engine, nv_channel *channel, nv_queue_limit limit) {
    bool queued = false;
    nv_node *node;
    while ((node = nv_list_first(&channel->waiting[limit])) && has_room(engine, channel, limit)) {
        nv_list_remove(node);
        nv_route_state *state = NV_ITEM(node, nv_route_state, in_waiting);
        nv_op *op = state->op;
        if (op->active) queued |= queue_frames(engine, op, (int)(state - op->routes));
    }
    return queued;
}

/* Returns whether the operation moved. */
static bool take_turn(nv_engine *engine, nv_op *op) {
    int worked = nv_op_work(op);
    if (worked < 0) {
        op->active = false;
        nv_emit_no_memory(&engine->events, engine->rank);
        return false;
    }
    bool moved = worked;
    for (int route = 0; route < op->program->route_count; route++)
        moved |= queue_frames(engine, op, route);
    if (!op->unfinished) {
        nv_retire(engine, op);
        return true;
    }
    if (moved) nv_schedule(engine, op);
    return moved;
}

bool nv_run_ops(nv_engine *engine) {
    bool moved = false;
    for (int i = 0; i < engine->attached_count; i++) {
        moved |= serve_waiting(engine, engine->attached[i], NV_ONE_FRAME);
        moved |= serve_waiting(engine, engine->attached[i], NV_BATCH);
    }
    /* Operations that are scheduled during this pass wait for the next one. */
    nv_node *last = nv_list_last(&engine->runnable);
    for (bool more = last != NULL; more;) {
        nv_node *node = nv_list_first(&engine->runnable);
        more = node != last;
        nv_list_remove(node);
        nv_op *op = NV_ITEM(node, nv_op, in_runnable);
        if (op->active) moved |= take_turn(engine, op);
    }
    return moved;
}

void nv_drop_everything(nv_engine *engine) {
    /* The last first, so that none of them gets to begin. */
    for (nv_node *node; (node = nv_list_last(&engine->ops));)
        nv_retire(engine, NV_ITEM(node, nv_op, in_engine));
    nv_topics_clear(engine);
}
