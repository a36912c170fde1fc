#include "core/topics.h"

#include <stdlib.h>
#include <string.h>

/* A topic's unexpected frames from one link, in the order of their arrival. Never empty. */
typedef struct {
    nv_node in_topic;
    nv_channel *channel;
    nv_list frames;
    bool ascending; /* no frame has a lower serial than the one before it */
} backlog;

/* Exists only while it has an operation or a backlog. */
struct nv_topic {
    nv_entry entry;
    nv_list ops, backlogs;
};

static nv_op *first_op(const nv_topic *topic) {
    return NV_ITEM(nv_list_first(&topic->ops), nv_op, in_topic);
}

static nv_piece *frame_at(nv_node *node) { return NV_ITEM(node, nv_piece, in_backlog); }

static nv_topic *find_topic(const nv_engine *engine, const uint8_t *key) {
    return (nv_topic *)nv_table_find(&engine->topics, key);
}

static nv_topic *ensure_topic(nv_engine *engine, const uint8_t *key) {
    nv_topic *topic = find_topic(engine, key);
    if (topic || !(topic = malloc(sizeof *topic))) return topic;
    memcpy(topic->entry.key, key, NV_TOPIC_BYTES);
    nv_list_init(&topic->ops);
    nv_list_init(&topic->backlogs);
    nv_table_insert(&engine->topics, &topic->entry);
    return topic;
}

static void free_topic_if_empty(nv_engine *engine, nv_topic *topic) {
    if (first_op(topic) || nv_list_first(&topic->backlogs)) return;
    nv_table_remove(&engine->topics, &topic->entry);
    free(topic);
}

/* Unexpected frames */

static backlog *find_backlog(const nv_topic *topic, const nv_channel *channel) {
    const nv_list *list = &topic->backlogs;
    for (nv_node *node = nv_list_first(list); node; node = nv_list_after(list, node)) {
        backlog *kept = NV_ITEM(node, backlog, in_topic);
        if (kept->channel == channel) return kept;
    }
    return NULL;
}

static backlog *ensure_backlog(nv_topic *topic, nv_channel *channel) {
    backlog *kept = find_backlog(topic, channel);
    if (kept || !(kept = malloc(sizeof *kept))) return kept;
    *kept = (backlog){.channel = channel, .ascending = true};
    nv_list_init(&kept->frames);
    nv_list_append(&topic->backlogs, &kept->in_topic);
    return kept;
}

static void free_backlog_if_empty(backlog *kept) {
    if (nv_list_first(&kept->frames)) return;
    nv_list_remove(&kept->in_topic);
    free(kept);
}

static uint64_t weight_of(const nv_piece *frame) { return frame->end + NV_UNEXPECTED_OVERHEAD; }

static void take_out(backlog *kept, nv_piece *frame) {
    nv_list_remove(&frame->in_backlog);
    kept->channel->unexpected_bytes -= weight_of(frame);
}

void nv_keep_unexpected(nv_engine *engine, nv_channel *channel, nv_piece *frame) {
    bool fits = channel->unexpected_bytes + weight_of(frame) <= NV_MAX_UNEXPECTED;
    nv_topic *topic = fits ? ensure_topic(engine, frame->header.topic) : NULL;
    backlog *kept = topic ? ensure_backlog(topic, channel) : NULL;
    if (!kept) {
        free(frame);
        if (topic) free_topic_if_empty(engine, topic);
        nv_channel_fail(engine, channel, NV_LOST_BROKEN,
                        fits ? nv_no_memory : "more unclaimed data than the limit");
        return;
    }
    const nv_piece *newest = frame_at(nv_list_last(&kept->frames));
    if (newest && frame->header.serial < newest->header.serial) kept->ascending = false;
    nv_list_append(&kept->frames, &frame->in_backlog);
    channel->unexpected_bytes += weight_of(frame);
}

/* With ascending serials, it starts at the end that is nearer to the range and stops behind it. */
static void discard_range(backlog *kept, uint64_t first, uint64_t last) {
    nv_list *frames = &kept->frames;
    nv_piece *oldest = frame_at(nv_list_first(frames)), *newest = frame_at(nv_list_last(frames));
    uint64_t below = first - NV_MIN(first, oldest->header.serial);
    uint64_t above = NV_MAX(last, newest->header.serial) - last;
    bool backwards = above < below;
    for (nv_piece *frame = backwards ? newest : oldest, *next; frame; frame = next) {
        nv_node *node = &frame->in_backlog;
        next = frame_at(backwards ? nv_list_before(frames, node) : nv_list_after(frames, node));
        uint64_t serial = frame->header.serial;
        if (kept->ascending && (backwards ? serial < first : serial > last)) break;
        if (serial < first || serial > last) continue;
        take_out(kept, frame);
        free(frame);
    }
    free_backlog_if_empty(kept);
}

void nv_discard(nv_engine *engine, const uint8_t *tag, nv_channel *channel, uint64_t first,
                uint64_t last) {
    nv_table *topics = &engine->topics;
    for (nv_entry *entry = nv_table_next_of_tag(topics, tag, NULL), *next; entry; entry = next) {
        next = nv_table_next_of_tag(topics, tag, entry);
        backlog *kept = find_backlog((nv_topic *)entry, channel);
        if (kept) discard_range(kept, first, last);
        free_topic_if_empty(engine, (nv_topic *)entry);
    }
}

/* Matching */

static bool keep_peer_call(nv_op *op, const uint8_t *call, size_t length) {
    free(op->peer_call.bytes);
    op->peer_call = (nv_buffer){malloc(length + 1), 0};
    if (!op->peer_call.bytes) return false;
    memcpy(op->peer_call.bytes, call, op->peer_call.length = length);
    return true;
}

/* Returns whether `op` takes the frame. */
static bool offer(nv_engine *engine, nv_op *op, nv_channel *channel, const nv_header *header,
                  const uint8_t *call, int *move) {
    int route = op->active ? nv_route_of(op->program, channel->link) : -1;
    if (route < 0 || !op->routes[route].expected) return false;

    const char *error = NULL;
    size_t length = header->call_length;
    if (op->routes[route].has_received) {
        if (op->routes[route].peer_serial != header->serial) return false;
    } else if (!op->call.length) {
        if (!keep_peer_call(op, call, length)) error = nv_no_memory;
    } else if (op->agrees ? !op->agrees(op->call, call, length)
                          : length != op->call.length || memcmp(call, op->call.bytes, length)) {
        op->active = false;
        op->mismatched = channel->link;
        keep_peer_call(op, call, length);
        nv_emit(&engine->events, NV_EVENT_MISMATCH, channel->link, op->serial, call, length);
        return false;
    }
    if (error || (error = nv_op_accept(op, route, header, move))) {
        op->active = false;
        nv_channel_fail(engine, channel, NV_LOST_BROKEN, error);
        return false;
    }
    if (header->flags & NV_ASKS)
        nv_emit(&engine->events, NV_EVENT_ASKED, channel->link, header->serial, call, length);
    return true;
}

nv_op *nv_claim(nv_engine *engine, nv_channel *channel, const nv_header *header,
                const uint8_t *call, int *move) {
    nv_topic *topic = find_topic(engine, header->topic);
    nv_op *op = topic ? first_op(topic) : NULL;
    return op && offer(engine, op, channel, header, call, move) ? op : NULL;
}

/* A peer sends one operation's frames before the next one's, so a refusal ends the search. */
static void offer_backlog(nv_engine *engine, nv_op *op, backlog *kept) {
    int move;
    for (nv_piece *frame; (frame = frame_at(nv_list_first(&kept->frames)));) {
        if (!offer(engine, op, kept->channel, &frame->header, frame->bytes, &move)) break;
        take_out(kept, frame);
        nv_op_deliver_later(op, move, frame);
    }
    free_backlog_if_empty(kept);
}

/* Starting and pausing */

static nv_entry *find_pause(const nv_engine *engine, const uint8_t *tag) {
    return engine->paused_tags.count ? nv_table_next_of_tag(&engine->paused_tags, tag, NULL) : NULL;
}

/* Lets the first operation of a topic begin, unless it has already, or its tag is paused. */
static void activate(nv_engine *engine, nv_topic *topic) {
    nv_op *op = first_op(topic);
    if (!op || op->begun || find_pause(engine, op->key)) return;
    op->begun = op->active = true;
    for (nv_node *node = nv_list_first(&topic->backlogs), *next; node; node = next) {
        next = nv_list_after(&topic->backlogs, node);
        offer_backlog(engine, op, NV_ITEM(node, backlog, in_topic));
    }
    nv_schedule(engine, op);
}

bool nv_topic_add(nv_engine *engine, nv_op *op) {
    if (!(op->topic = ensure_topic(engine, op->key))) return false;
    nv_list_append(&op->topic->ops, &op->in_topic);
    activate(engine, op->topic);
    return true;
}

void nv_topic_remove(nv_engine *engine, nv_op *op) {
    nv_list_remove(&op->in_topic);
    activate(engine, op->topic);
    free_topic_if_empty(engine, op->topic);
    op->topic = NULL;
}

void nv_pause(nv_engine *engine, const uint8_t *tag, bool paused) {
    nv_entry *mark = find_pause(engine, tag);
    if (engine->stopped || paused == (mark != NULL)) return;
    if (!paused) {
        nv_table_remove(&engine->paused_tags, mark);
        free(mark);
        for (nv_entry *entry = NULL; (entry = nv_table_next_of_tag(&engine->topics, tag, entry));)
            activate(engine, (nv_topic *)entry);
    } else if ((mark = calloc(1, sizeof *mark))) {
        memcpy(mark->key, tag, NV_TAG_BYTES);
        nv_table_insert(&engine->paused_tags, mark);
    } else {
        nv_emit_no_memory(&engine->events, engine->rank);
    }
}

void nv_topics_clear(nv_engine *engine) {
    for (size_t i = 0; i < engine->topics.bucket_count; i++)
        for (nv_topic *topic; (topic = (nv_topic *)engine->topics.buckets[i]);) {
            for (nv_node *node; (node = nv_list_first(&topic->backlogs));)
                discard_range(NV_ITEM(node, backlog, in_topic), 0, UINT64_MAX);
            free_topic_if_empty(engine, topic);
        }
    for (size_t i = 0; i < engine->paused_tags.bucket_count; i++)
        for (nv_entry *mark; (mark = engine->paused_tags.buckets[i]);) {
            nv_table_remove(&engine->paused_tags, mark);
            free(mark);
        }
}
