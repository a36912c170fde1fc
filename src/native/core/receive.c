#include "core/receive.h"

#include <stdlib.h>
#include <string.h>

#include "core/send.h"
#include "core/topics.h"
#include "core/unframed.h"

void nv_channel_skip(nv_channel *channel, const nv_op *op) {
    if (channel->in && channel->in->op == op) channel->in->op = NULL;
}

void nv_channel_clear_input(nv_channel *channel) {
    if (channel->in) free(channel->in->piece);
    free(channel->in);
    channel->in = NULL;
}

/* The functions that read return the bytes they took, 0 to stop for now, or a transport's error. */

static ssize_t refuse(nv_engine *engine, nv_channel *channel, const char *detail) {
    nv_channel_fail(engine, channel, NV_LOST_BROKEN, detail);
    return 0;
}

static const char *fault_in(const nv_header *header) {
    if (header->kind < NV_DATA || header->kind > NV_END || header->flags > NV_ASKS)
        return "a frame of an unknown kind";
    if (header->length > NV_MAX_PAYLOAD || header->call_length > NV_MAX_CALL)
        return "a frame over the size limit";
    if (header->kind == NV_DATA && header->total > NV_MAX_ARRAY)
        return "an array over the size limit";
    return NULL;
}

/* Decides where the payload goes. */
static void open_frame(nv_engine *engine, nv_channel *channel) {
    nv_incoming *in = channel->in;
    const nv_header *header = &in->header;
    const uint8_t *call = in->head + sizeof *header;
    in->open = true;
    in->left = header->length;
    if (header->kind == NV_DATA && (in->op = nv_claim(engine, channel, header, call, &in->move)))
        return;
    size_t start = header->call_length;
    if (!(in->piece = malloc(sizeof *in->piece + start + header->length))) {
        refuse(engine, channel, nv_no_memory);
        return;
    }
    *in->piece = (nv_piece){.header = *header, .start = start, .end = start + header->length};
    memcpy(in->piece->bytes, call, start);
}

static ssize_t read_head(nv_engine *engine, nv_channel *channel) {
    nv_incoming *in = channel->in;
    const uint8_t *bytes;
    ssize_t available = channel->transport->peek(channel->transport, &bytes, 0);
    if (available <= 0) return available;
    bool had_header = in->head_length >= sizeof(nv_header);
    size_t wanted = sizeof(nv_header) + (had_header ? in->header.call_length : 0);
    size_t count = NV_MIN((size_t)available, wanted - in->head_length);
    memcpy(in->head + in->head_length, bytes, count);
    channel->transport->consume(channel->transport, count);
    in->head_length += count;
    if (in->head_length < sizeof(nv_header)) return (ssize_t)count;
    if (!had_header) {
        memcpy(&in->header, in->head, sizeof in->header);
        const char *fault = fault_in(&in->header);
        if (fault) return refuse(engine, channel, fault);
    }
    if (in->head_length == sizeof(nv_header) + in->header.call_length) open_frame(engine, channel);
    return (ssize_t)count;
}

/* Hands bytes to the move in whole elements. */
static bool deliver(nv_incoming *in, const uint8_t *bytes, size_t count) {
    const nv_program *program = in->op->program;
    bool reduces = program->moves[in->move].operand.buffer >= 0;
    size_t size = reduces ? nv_element_size(program->element) : 1;
    if (in->carried) {
        size_t rest = NV_MIN(size - in->carried, count);
        memcpy(in->carry + in->carried, bytes, rest);
        bytes += rest;
        count -= rest;
        in->carried = (in->carried + rest) % size;
        if (in->carried) return true;
        if (!nv_op_deliver(in->op, in->move, in->carry, size)) return false;
    }
    in->carried = count % size;
    count -= in->carried;
    memcpy(in->carry, bytes + count, in->carried);
    return !count || nv_op_deliver(in->op, in->move, bytes, count);
}

/* Whether a payload is too early to go to its place, and holds up nothing where it is. Leaving it
 * there saves the copy that would keep it. */
static bool may_stay(nv_engine *engine, nv_channel *channel) {
    nv_incoming *in = channel->in;
    if (in->header.kind != NV_DATA || in->left != in->header.length) return false;
    if (in->piece) in->op = nv_claim(engine, channel, &in->header, in->piece->bytes, &in->move);
    if (in->op) {
        free(in->piece);
        in->piece = NULL;
    }
    bool is_early = in->op ? !nv_op_is_turn(in->op, in->move, in->left) : in->piece != NULL;
    return is_early && channel->transport->unread(channel->transport) <= in->left;
}

static ssize_t read_payload(nv_engine *engine, nv_channel *channel) {
    nv_incoming *in = channel->in;
    nv_transport *transport = channel->transport;
    uint8_t *destination = in->op      ? nv_op_destination(in->op, in->move, in->left)
                       : in->piece ? in->piece->bytes + in->piece->end - in->left
                                   : NULL;
    const uint8_t *bytes = NULL;
    ssize_t count = destination ? transport->read(transport, destination, in->left)
                            : transport->peek(transport, &bytes, in->left);
    if (count <= 0) return count;
    count = NV_MIN(count, (ssize_t)in->left);
    if (destination) {
        if (in->op) nv_op_advance(in->op, in->move, count);
    } else {
        if (in->op && !deliver(in, bytes, (size_t)count))
            return refuse(engine, channel, nv_no_memory);
        transport->consume(transport, (size_t)count);
    }
    if (in->op) nv_schedule(engine, in->op);
    in->left -= (size_t)count;
    return count;
}

/* The pointer to an early notice, or else the NULL that ends their list. */
static nv_piece **find_early(nv_engine *engine, uint32_t origin, uint64_t number) {
    nv_piece **at = &engine->early_notices;
    while (*at && ((*at)->header.label != origin || (*at)->header.total != number))
        at = &(*at)->next;
    return at;
}

static void accept_notice(nv_engine *engine, const nv_piece *frame, const nv_channel *came_by) {
    const uint8_t *notice = frame->bytes + frame->start;
    const nv_header *header = &frame->header;
    int origin = (int)header->label;
    if (header->total)
        nv_forward_notice(engine, origin, header->total, notice, header->length, came_by);
    nv_emit(&engine->events, NV_EVENT_NOTICE, origin, 0, notice, header->length);
}

static void accept_early_notices(nv_engine *engine, uint32_t origin) {
    for (nv_piece **at; *(at = find_early(engine, origin, engine->latest_notice[origin] + 1));) {
        nv_piece *frame = *at;
        *at = frame->next;
        engine->early_count--;
        accept_notice(engine, frame, NULL);
        free(frame);
    }
}

/* Returns whether it has kept the frame. */
static bool take_notice(nv_engine *engine, nv_channel *channel, nv_piece *frame) {
    uint32_t origin = frame->header.label;
    uint64_t number = frame->header.total;
    if (origin >= (uint32_t)engine->size) {
        refuse(engine, channel, "a notice from no rank");
    } else if (!number || number == engine->latest_notice[origin] + 1) {
        accept_notice(engine, frame, channel);
        accept_early_notices(engine, origin);
    } else if (number > engine->latest_notice[origin]) {
        nv_piece **at = find_early(engine, origin, number);
        if (*at || engine->early_count == NV_MAX_EARLY_NOTICES) return false;
        frame->next = NULL;
        *at = frame;
        engine->early_count++;
        return true;
    }
    return false;
}

static void take_data(nv_engine *engine, nv_channel *channel, nv_piece *frame) {
    /* Its operation may have started while the payload was arriving. */
    int move;
    nv_op *op = nv_claim(engine, channel, &frame->header, frame->bytes, &move);
    if (op) {
        nv_op_deliver_later(op, move, frame);
        nv_schedule(engine, op);
    } else {
        nv_keep_unexpected(engine, channel, frame);
    }
}

static void close_frame(nv_engine *engine, nv_channel *channel) {
    nv_incoming *in = channel->in;
    if (in->header.kind == NV_DATA) {
        if (in->piece) take_data(engine, channel, in->piece);
        if (in->op && !in->header.length) {
            if (!nv_op_deliver(in->op, in->move, NULL, 0)) refuse(engine, channel, nv_no_memory);
            nv_schedule(engine, in->op);
        }
    } else {
        if (in->header.kind == NV_NOTICE) {
            if (take_notice(engine, channel, in->piece)) in->piece = NULL;
        } else {
            channel->received_end = true;
            nv_channel_end(engine, channel);
            nv_emit(&engine->events, NV_EVENT_ENDED, channel->link, 0, NULL, 0);
        }
        free(in->piece);
    }
    in->open = false;
    in->op = NULL;
    in->piece = NULL;
    in->head_length = in->carried = 0;
}

bool nv_channel_read(nv_engine *engine, nv_channel *channel, bool patient) {
    nv_incoming *in = channel->in;
    size_t taken = 0;
    while (taken < NV_MAX_PAYLOAD && !channel->received_end && nv_channel_usable(engine, channel)) {
        if (!engine->framed && !in->open && !nv_unframed_open(engine, channel)) break;
        if (patient && in->open && channel->transport->unread && may_stay(engine, channel)) break;
        ssize_t count = in->open ? read_payload(engine, channel) : read_head(engine, channel);
        if (count == NV_CLOSED) nv_channel_fail(engine, channel, NV_LOST_CLOSED, "");
        if (count == NV_BROKEN) refuse(engine, channel, channel->transport->error);
        if (count <= 0) break;
        taken += (size_t)count;
        if (in->open && !in->left && !channel->lost) close_frame(engine, channel);
    }
    nv_channel_tell_news(engine, channel);
    channel->bytes_received += taken;
    channel->was_cut_short = taken >= NV_MAX_PAYLOAD;
    return taken > 0;
}
