#include "core/unframed.h"

void nv_unframed_add(nv_engine *engine, nv_op *op) {
    for (int route = 0; route < op->program->route_count; route++) {
        nv_channel *channel = nv_channel_of(engine, op, route);
        nv_route_state *state = &op->routes[route];
        if (state->unsent) nv_list_append(&channel->senders, &state->in_senders);
        if (state->expected) nv_list_append(&channel->receivers, &state->in_receivers);
    }
}

/* With no frames, a later operation's bytes would be taken for the rest of a dropped one's. */
void nv_unframed_remove(nv_engine *engine, nv_op *op) {
    for (int route = 0; route < op->program->route_count; route++) {
        nv_channel *channel = nv_channel_of(engine, op, route);
        nv_route_state *state = &op->routes[route];
        if (state->unsent) channel->sent_end = true;
        if (state->expected) channel->received_end = true;
        nv_list_remove(&state->in_senders);
        nv_list_remove(&state->in_receivers);
    }
}

bool nv_unframed_may_send(const nv_channel *channel, const nv_route_state *state) {
    return nv_list_first(&channel->senders) == &state->in_senders;
}

void nv_unframed_queued(nv_engine *engine, nv_channel *channel, nv_route_state *state) {
    if (state->unsent) return;
    nv_list_remove(&state->in_senders);
    nv_route_state *next = NV_ITEM(nv_list_first(&channel->senders), nv_route_state, in_senders);
    if (next) nv_schedule(engine, next->op);
}

/* MLX has no goodbye, so the end of a link is a loss only once an operation needs more from it. */
static void watch_for_end(nv_engine *engine, nv_channel *channel) {
    if (channel->has_early_input) return;
    const uint8_t *bytes;
    ssize_t available = channel->transport->peek(channel->transport, &bytes, 0);
    channel->has_early_input = available != 0;
    if (available == NV_CLOSED) nv_emit(&engine->events, NV_EVENT_ENDED, channel->link, 0, NULL, 0);
    if (available == NV_BROKEN)
        nv_channel_fail(engine, channel, NV_LOST_BROKEN, channel->transport->error);
}

bool nv_unframed_open(nv_engine *engine, nv_channel *channel) {
    nv_route_state *state =
        NV_ITEM(nv_list_first(&channel->receivers), nv_route_state, in_receivers);
    if (!state || !state->op->active) {
        watch_for_end(engine, channel);
        return false;
    }
    nv_op *op = state->op;
    int route = (int)(state - op->routes);
    const nv_move_list *receives = &op->program->routes[route].receives;
    int label = receives->count - state->expected;
    const nv_progress *progress = &op->progress[receives->moves[label]];
    nv_incoming *in = channel->in;
    in->header = (nv_header){
        .total = (uint64_t)progress->length,
        .label = (uint32_t)label,
        .length = (uint32_t)NV_MIN(progress->length - progress->framed, NV_MAX_PAYLOAD),
        .kind = NV_DATA,
    };
    const char *error = nv_op_accept(op, route, &in->header, &in->move);
    if (error) {
        op->active = false;
        nv_channel_fail(engine, channel, NV_LOST_BROKEN, error);
        return false;
    }
    if (!state->expected) nv_list_remove(&state->in_receivers);
    channel->has_early_input = false;
    in->open = true;
    in->op = op;
    in->left = in->header.length;
    return true;
}
