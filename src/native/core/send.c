#include "core/send.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_PARTS = 64 };
/* Copies above this size are all equally long, so that the pool can serve any of them. No array is
 * likely to have that length. */
enum { SMALL_COPY = 68 << 10, LARGE_COPY = NV_MAX_PAYLOAD + 1 };

struct nv_outgoing {
    nv_outgoing *next;
    nv_route_state *owner; /* NULL for a frame that belongs to no operation, or no longer does */
    nv_outgoing *next_of_owner;
    nv_slice slice;
    nv_buffer copy; /* of the payload, if it is not to be read from the operation's buffer */
    size_t head_length;
    uint8_t head[];
};

/* Queues a header, or none on MLX's wire, with the bytes that go right behind it. */
static nv_outgoing *enqueue(nv_engine *engine, nv_channel *channel, const nv_header *header,
                            const uint8_t *tail, size_t tail_length) {
    size_t length = engine->framed ? sizeof *header + tail_length : 0;
    nv_outgoing *frame = malloc(sizeof *frame + length);
    if (!frame) {
        nv_channel_fail(engine, channel, NV_LOST_BROKEN, nv_no_memory);
        return NULL;
    }
    *frame = (nv_outgoing){.head_length = length};
    if (length) memcpy(frame->head, header, sizeof *header);
    if (length && tail_length) memcpy(frame->head + sizeof *header, tail, tail_length);
    if (channel->first_kept) channel->last_out->next = frame;
    else channel->first_kept = frame;
    if (!channel->first_out) channel->first_out = frame;
    channel->last_out = frame;
    channel->out_bytes += length;
    return frame;
}

bool nv_channel_queue(nv_engine *engine, nv_channel *channel, nv_op *op, int route) {
    nv_route_state *state = &op->routes[route];
    bool first = !state->has_sent, in_order = !engine->framed;
    nv_slice slice;
    if (!nv_op_next_frame(op, route, in_order, (int64_t)engine->tuning.forward_bytes, &slice))
        return false;
    nv_header header = {
        .total = (uint64_t)op->progress[slice.move].length,
        .serial = op->serial,
        .label = (uint32_t)op->program->moves[slice.move].label,
        .length = (uint32_t)slice.length,
        .call_length = first ? (uint16_t)op->call.length : 0,
        .kind = NV_DATA,
        .flags = first && !op->eager_limit ? NV_ASKS : 0,
    };
    memcpy(header.topic, op->key, NV_TOPIC_BYTES);
    nv_outgoing *frame = enqueue(engine, channel, &header, op->call.bytes, header.call_length);
    if (!frame) return false;
    if (state->first_queued) state->last_queued->next_of_owner = frame;
    else state->first_queued = frame;
    state->last_queued = frame;
    state->unwritten++;
    frame->owner = state;
    frame->slice = slice;
    channel->out_bytes += (size_t)slice.length;
    return true;
}

void nv_channel_notice(nv_engine *engine, nv_channel *channel, int origin, uint64_t number,
                       const uint8_t *notice, size_t length) {
    nv_header header = {
        .total = number, .label = (uint32_t)origin, .length = (uint32_t)length, .kind = NV_NOTICE};
    if (!channel->sent_end && engine->framed) enqueue(engine, channel, &header, notice, length);
}

void nv_forward_notice(nv_engine *engine, int origin, uint64_t number, const uint8_t *notice,
                       size_t length, const nv_channel *came_by) {
    engine->latest_notice[origin] = number;
    for (int i = 0; i < engine->attached_count; i++) {
        nv_channel *channel = engine->attached[i];
        bool is_open = channel->founding || nv_channel_usable(engine, channel);
        if (is_open && channel != came_by && channel->link != origin)
            nv_channel_notice(engine, channel, origin, number, notice, length);
    }
}

void nv_channel_end(nv_engine *engine, nv_channel *channel) {
    if (!channel->sent_end) enqueue(engine, channel, &(nv_header){.kind = NV_END}, NULL, 0);
    channel->sent_end = true;
}

static uint8_t *payload_of(const nv_outgoing *frame) {
    if (frame->copy.bytes || !frame->slice.length) return frame->copy.bytes;
    const nv_op *op = frame->owner->op;
    return nv_op_address(op, op->program->moves[frame->slice.move].source, frame->slice.start);
}

static size_t length_of(const nv_outgoing *frame) {
    return frame->head_length + (size_t)frame->slice.length;
}

static void dequeue(nv_engine *engine, nv_channel *channel) {
    nv_outgoing *frame = channel->first_kept;
    channel->first_kept = frame->next;
    channel->kept_position += length_of(frame);
    if (frame->owner) frame->owner->first_queued = frame->next_of_owner;
    if (frame->copy.length == LARGE_COPY) nv_release(&engine->pool, frame->copy);
    else free(frame->copy.bytes);
    free(frame);
}

/* Frees the written frames that will not have to go again. */
static void drop_confirmed(nv_engine *engine, nv_channel *channel) {
    while (channel->first_kept != channel->first_out &&
           (!channel->transport->tick ||
            channel->kept_position + length_of(channel->first_kept) <= channel->transport->confirmed))
        dequeue(engine, channel);
}

static void copy_payload(nv_engine *engine, nv_channel *channel, nv_outgoing *frame) {
    size_t length = (size_t)frame->slice.length;
    if (!length || frame->copy.bytes || channel->lost) return;
    nv_buffer copy = length > SMALL_COPY ? nv_allocate(&engine->pool, LARGE_COPY)
                                         : (nv_buffer){malloc(length), length};
    if (copy.bytes) memcpy(copy.bytes, payload_of(frame), length);
    else nv_channel_fail(engine, channel, NV_LOST_BROKEN, nv_no_memory);
    frame->copy = copy;
}

void nv_channel_copy_queued(nv_engine *engine, nv_channel *channel, const nv_route_state *state) {
    drop_confirmed(engine, channel);
    for (nv_outgoing *frame = state->first_queued; frame; frame = frame->next_of_owner)
        copy_payload(engine, channel, frame);
}

void nv_disown_queued(nv_route_state *state) {
    for (nv_outgoing *frame = state->first_queued; frame; frame = frame->next_of_owner)
        frame->owner = NULL;
    state->first_queued = NULL;
}

static int add_part(struct iovec *parts, int count, uint64_t *skip, uint64_t *left, uint8_t *bytes,
                    size_t length) {
    if (*skip >= length || !*left) {
        *skip -= NV_MIN(*skip, length);
        return count;
    }
    parts[count] = (struct iovec){bytes + *skip, NV_MIN(length - *skip, *left)};
    *left -= parts[count].iov_len;
    *skip = 0;
    return count + 1;
}

int nv_channel_recall(void *owner, uint64_t position, uint64_t end, struct iovec *parts, int room) {
    const nv_channel *channel = owner;
    uint64_t out_position = channel->bytes_sent - channel->out_offset, left = end - position;
    bool is_old = position < out_position;
    uint64_t skip = position - (is_old ? channel->kept_position : out_position);
    int count = 0;
    for (nv_outgoing *frame = is_old ? channel->first_kept : channel->first_out;
         frame && left && count < room; frame = frame->next) {
        count = add_part(parts, count, &skip, &left, frame->head, frame->head_length);
        if (count == room) break;
        count = add_part(parts, count, &skip, &left, payload_of(frame), (size_t)frame->slice.length);
    }
    return count;
}

static void account(nv_engine *engine, nv_channel *channel, size_t written) {
    channel->bytes_sent += written;
    channel->out_bytes -= written;
    channel->out_offset += written;
    for (nv_outgoing *frame; (frame = channel->first_out); channel->first_out = frame->next) {
        if (channel->out_offset < length_of(frame)) break;
        channel->out_offset -= length_of(frame);
        if (!frame->owner) continue;
        nv_op *op = frame->owner->op;
        frame->owner->unwritten--;
        if (channel->transport->tick && !frame->copy.bytes && nv_op_may_overwrite(op, frame->slice))
            copy_payload(engine, channel, frame);
        nv_op_advance(op, frame->slice.move, frame->slice.length);
        nv_schedule(engine, op);
    }
    drop_confirmed(engine, channel);
}

/* An RDMA peer polls for a while after the last bytes that it got, so it has to be woken only
 * after a gap. */
static void wake_after_gap(nv_engine *engine, nv_channel *channel, double started_at) {
    if (nv_now() - channel->written_at > engine->tuning.rdma_spin / 2)
        nv_heartbeat_wake_peer(&engine->heartbeat, channel->link);
    channel->written_at = started_at;
}

bool nv_channel_write(nv_engine *engine, nv_channel *channel) {
    if (!nv_channel_has_output(channel) || !nv_channel_usable(engine, channel)) return false;
    struct iovec parts[MAX_PARTS];
    int count = nv_channel_recall(channel, channel->bytes_sent, UINT64_MAX, parts, MAX_PARTS);
    nv_transport *transport = channel->transport;
    double started_at = nv_is_polled(transport) ? nv_now() : 0;
    ssize_t written = count || transport->has_own_output ? transport->write(transport, parts, count) : 0;
    if (written < 0) {
        nv_channel_fail(engine, channel, NV_LOST_BROKEN, transport->error);
        return false;
    }
    if (written && nv_is_polled(transport)) wake_after_gap(engine, channel, started_at);
    atomic_store_explicit(&engine->heartbeat.peers[channel->link].sent, transport->sent,
                          memory_order_relaxed);
    account(engine, channel, (size_t)written);
    return written > 0;
}

void nv_channel_clear_output(nv_engine *engine, nv_channel *channel) {
    while (channel->first_kept) dequeue(engine, channel);
    channel->first_out = NULL;
    channel->out_bytes = channel->out_offset = 0;
}
