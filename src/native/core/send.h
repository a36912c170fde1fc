/* A channel's queue of outgoing frames. engines/stream/channel.py does the same in Python. */
#ifndef NV_SEND_H
#define NV_SEND_H

#include "core/state.h"

/* Queues the operation's next frame on one of its routes. Returns false if none is ready. */
bool nv_channel_queue(nv_engine *engine, nv_channel *channel, nv_op *op, int route);
void nv_channel_notice(nv_engine *engine, nv_channel *channel, int origin, uint64_t number,
                       const uint8_t *notice, size_t length);
/* Sends a notice over every open link but its origin's and the one that it came by. */
void nv_forward_notice(nv_engine *engine, int origin, uint64_t number, const uint8_t *notice,
                       size_t length, const nv_channel *came_by);
/* Queues the END frame, after which nothing more is sent. */
void nv_channel_end(nv_engine *engine, nv_channel *channel);

/* Copies a route's payloads that the peer has not confirmed, so that the operation's buffers can go. */
void nv_channel_copy_queued(nv_engine *engine, nv_channel *channel, const nv_route_state *state);
/* Makes those frames belong to no operation. They are still sent. */
void nv_disown_queued(nv_route_state *state);

/* Makes one write. Returns whether it took any bytes. */
bool nv_channel_write(nv_engine *engine, nv_channel *channel);
void nv_channel_clear_output(nv_engine *engine, nv_channel *channel);
/* A transport's `recall`, for the channel that is its owner. */
int nv_channel_recall(void *owner, uint64_t position, uint64_t end, struct iovec *parts, int room);

#endif
