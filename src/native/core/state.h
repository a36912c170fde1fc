/* The data of an engine, which the files of this folder share.
 *
 * Each of these files calls only those to its right. All but engine.c expect the lock to be held.
 *
 *     engine -> executor -> receive -> unframed, send, topics -> state -> heartbeat, op */
#ifndef NV_STATE_H
#define NV_STATE_H

#include "core/heartbeat.h"
#include "core/op.h"
#include "core/table.h"
#include "transport/transport.h"

/* thresholds.py explains these. Python packs them as plain doubles. */
typedef struct {
    double inline_bytes, forward_bytes, batch_bytes;
    double caller_spin, caller_limit, thread_spin, standby, rdma_spin;
    nv_pool_limits pool;
} nv_tuning;

/* The frame that is being read. */
typedef struct {
    uint8_t head[sizeof(nv_header) + NV_MAX_CALL]; /* its header, then its call */
    size_t head_length;
    bool open; /* the head has arrived whole */
    nv_header header;
    size_t left; /* of the payload */
    /* The payload goes to a move of `op`, or else into `piece`. With neither, it is skipped. */
    nv_op *op;
    int move;
    nv_piece *piece;
    uint8_t carry[NV_LARGEST_ELEMENT]; /* the start of an element that a read cut in two */
    size_t carried;
} nv_incoming;

/* How much may be queued on a channel before an operation has to wait: one frame (for each cable),
 * or a batch. */
typedef enum { NV_ONE_FRAME, NV_BATCH, NV_QUEUE_LIMITS } nv_queue_limit;

/* The frames that go over one data link. */
typedef struct {
    int link;
    nv_transport *transport; /* NULL until attached */
    bool owns_transport, founding, lost, sent_end, received_end;

    /* One list: the frames that are written and not yet confirmed, then those to be written. */
    nv_outgoing *first_kept, *first_out, *last_out;
    uint64_t kept_position; /* of the list's start, in the stream */
    size_t out_offset, out_bytes;     /* written of the first frame; unwritten in all */
    nv_list waiting[NV_QUEUE_LIMITS]; /* the routes of operations that wait for room in the queue */
    uint64_t bytes_sent;
    double written_at;

    nv_incoming *in;
    uint64_t bytes_received, unexpected_bytes;
    uint64_t stalled_at; /* the transport's `received` when it last moved */
    double stalled_for;
    double stall_limit; /* the most patience that the heartbeat has had since then */
    int armed_at; /* its place among the watched descriptors while its transport is armed, or 0 */
    bool was_cut_short; /* its last turn to read was, so it may hold input that poll() misses */

    /* Only on MLX's wire. */
    nv_list senders, receivers; /* the routes that still have to use the link, oldest first */
    bool has_early_input;       /* bytes, or the end, have come before an operation wants them */
} nv_channel;

typedef struct {
    int rank, size;
    bool framed; /* false on MLX's wire */
    pid_t process;
    nv_tuning tuning;
    nv_buffer_pool pool;
    nv_events events;
    nv_heartbeat heartbeat;
    nv_waker waker;
    pthread_t thread;
    struct pollfd *watched; /* owned by the thread */
    int watched_room;
    bool running;
    atomic_int callers; /* how many wait for the lock; the thread lets them go first */

    pthread_mutex_t lock; /* owns the rest */
    nv_channel *channels; /* by link */
    nv_channel **attached;
    int attached_count;
    bool polled;             /* some transport has no descriptor to wait on */
    int descriptors;         /* the most that the thread may have to watch */
    bool hides_input;        /* a caller may leave input behind that no descriptor shows */
    uint64_t *latest_notice; /* per origin, the number of its last notice to all ranks */
    nv_piece *early_notices; /* those that have overtaken an earlier one, over a new link */
    int early_count;
    nv_table topics, paused_tags;
    nv_list ops;      /* every operation that is not done, oldest first */
    nv_list runnable; /* the operations that may be able to move */
    nv_list strands;
    int delegated;    /* how many operations the thread has to drive */
    uint64_t ended;   /* how many have ended in all */
    bool stopped;
    bool spin_is_futile; /* a caller's last spin moved nothing, and nothing has finished since */
    /* A thread that stands by leaves the sockets to callers; one that watches waits on them. */
    enum { NV_AWAKE, NV_STANDING_BY, NV_WATCHING } sleep;
    double interval, standby_until, moved_at;
} nv_engine;

/* Gives an active operation a turn in the next pass. */
static inline void nv_schedule(nv_engine *engine, nv_op *op) {
    if (op->active && !nv_is_listed(&op->in_runnable))
        nv_list_append(&engine->runnable, &op->in_runnable);
}

/* Makes the engine's thread drive an operation. */
static inline void nv_delegate(nv_engine *engine, nv_op *op) {
    engine->delegated += !op->delegated;
    op->delegated = true;
}

/* Whether an operation is too large for its caller to drive. */
static inline bool nv_is_large(const nv_engine *engine, const nv_op *op) {
    size_t bytes = NV_MAX(op->buffers[NV_INPUT].length, op->buffers[NV_OUTPUT].length);
    return (double)bytes > engine->tuning.inline_bytes;
}

static inline nv_channel *nv_channel_of(const nv_engine *engine, const nv_op *op, int route) {
    return &engine->channels[op->program->routes[route].link];
}

static inline bool nv_channel_usable(const nv_engine *engine, const nv_channel *channel) {
    return !channel->lost && !engine->heartbeat.peers[channel->link].muted;
}

/* Whether its transport has no descriptor to wait on. */
static inline bool nv_is_polled(const nv_transport *transport) {
    return !transport->descriptor && !transport->watch;
}

static inline bool nv_channel_has_output(const nv_channel *channel) {
    return channel->first_out || channel->transport->has_own_output;
}

/* Lets Python know if one of the link's wires has changed. */
static inline void nv_channel_tell_news(nv_engine *engine, nv_channel *channel) {
    if (channel->transport->has_news && !channel->received_end)
        nv_emit(&engine->events, NV_EVENT_WIRES, channel->link, 0, NULL, 0);
    channel->transport->has_news = false;
}

/* Stops using a link, and reports it lost to all ranks. A `detail` of nv_no_memory is no fault of
 * the link, so then only this rank's Python is told. */
void nv_channel_fail(nv_engine *engine, nv_channel *channel, nv_reason reason, const char *detail);

#endif
