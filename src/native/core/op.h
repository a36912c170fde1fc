/* How far one operation has come through its moves. engines/stream/progress.py is the same in
 * Python.
 *
 * The engine's lock owns an operation from nv_enqueue until `done`; Python owns it outside that. */
#ifndef NV_OP_H
#define NV_OP_H

#include "core/program.h"

#include <stdatomic.h>

#include "core/buffer_pool.h"
#include "core/list.h"
#include "transport/wire.h"

#define NV_UNLIMITED (INT64_C(1) << 62)

/* Bytes that cannot go to their place yet: an unexpected frame, or part of a frame whose move has
 * to wait for another move. */
typedef struct nv_piece {
    struct nv_piece *next; /* among the early pieces of its move */
    nv_node in_backlog;    /* this and the header are only for an unexpected frame */
    nv_header header;
    size_t start, end; /* of what is left of the payload; a frame's call comes before it */
    uint8_t bytes[];
} nv_piece;

typedef struct {
    nv_piece *first, *last;
} nv_pieces;

/* How far one move has come. */
typedef struct {
    int64_t length;
    int64_t framed; /* bytes of the frames made, or accepted */
    int64_t moved;  /* bytes written, or in their place */
    bool all_framed, finished;
    nv_pieces early; /* accepted, but waiting for the move that this one follows */
} nv_progress;

typedef struct nv_op nv_op;
typedef struct nv_topic nv_topic;       /* in topics.c */
typedef struct nv_outgoing nv_outgoing; /* in send.c */

/* How far an operation has come on one of its links. */
typedef struct {
    nv_op *op;
    int expected, unsent; /* how many receive moves, and send moves, are not fully framed */
    int unwritten;        /* how many of its queued frames are not fully written */
    int64_t bytes_sent;
    uint64_t peer_serial; /* of the frames that it has taken */
    bool has_sent, has_received;
    nv_outgoing *first_queued, *last_queued;      /* its frames in the channel's queue */
    nv_node in_waiting, in_senders, in_receivers; /* the lists of nv_channel */
} nv_route_state;

struct nv_op {
    const nv_program *program;
    uint64_t serial;
    _Atomic uint64_t peer_serial; /* Python reads it at any time */
    uint8_t key[NV_TOPIC_BYTES];
    nv_buffer call, peer_call;
    /* Compares `call` with a peer's. If NULL, they must be the same bytes. */
    bool (*agrees)(nv_buffer call, const uint8_t *other, size_t length);
    int64_t eager_limit;
    nv_buffer_pool *pool; /* of its engine, once it is submitted */
    nv_buffer *buffers;
    nv_progress *progress;  /* one per move */
    nv_route_state *routes; /* one per route of the program */
    /* Counts of moves: unfinished; unfinished sends and receives; receives not fully framed; and
     * those with early pieces. */
    int unfinished, transfers, expected, early_moves;
    int next_local;
    int in_output;  /* the SIZED buffer that had its expected length and is OUTPUT, or -1 */
    int mismatched; /* the link over which `peer_call` came, if that differs from `call`; or -1 */
    bool supplied;  /* it has its INPUT and OUTPUT buffers */
    bool begun;     /* it has been first in its topic while its tag was not paused */
    bool active;    /* begun, and not stopped by a mismatch or an error */
    bool delegated; /* the engine's thread has to drive it */
    bool complete;
    atomic_bool done;
    int waker; /* where `token` is written when it is done, or -1 */
    uint64_t token;
    nv_topic *topic;
    nv_node in_engine, in_topic, in_runnable;
};

/* A frame's worth of a send move. */
typedef struct {
    int move;
    int64_t start, length;
} nv_slice;

/* It counts as done until an engine has it. NULL if out of memory. */
nv_op *nv_op_new(const nv_program *program, uint64_t serial, const uint8_t *topic, nv_buffer call,
                 nv_buffer note, int64_t eager_limit);
/* Allocates its scratch. False if out of memory. */
bool nv_op_reserve(nv_op *op, nv_buffer_pool *pool);
void nv_op_free(nv_op *op);
/* Frees what only a running operation needs. */
void nv_op_trim(nv_op *op);

uint8_t *nv_op_address(const nv_op *op, nv_at at, int64_t offset);

/* Cuts the next frame for a route. Unless it ends its move, it has at least `least` bytes. */
bool nv_op_next_frame(nv_op *op, int route, bool in_order, int64_t least, nv_slice *slice);

/* Whether it may write over these bytes once they are sent, while the peer may still lack them. */
bool nv_op_may_overwrite(const nv_op *op, nv_slice slice);

/* Checks a frame against the plan and finds its move. Returns NULL, or what is wrong. */
const char *nv_op_accept(nv_op *op, int route, const nv_header *header, int *move);
/* Whether the next `length` accepted bytes can go to their place now. */
bool nv_op_is_turn(const nv_op *op, int move, size_t length);
/* Where the next `length` accepted bytes may be received directly, or NULL. */
uint8_t *nv_op_destination(const nv_op *op, int move, size_t length);
/* Puts accepted bytes in their place, or keeps them until their turn. False if out of memory. */
bool nv_op_deliver(nv_op *op, int move, const uint8_t *bytes, size_t length);
void nv_op_deliver_later(nv_op *op, int move, nv_piece *piece);
void nv_op_advance(nv_op *op, int move, int64_t length);

/* Does a frame's worth of what needs no link. Returns 1 if there was any, -1 if out of memory. */
int nv_op_work(nv_op *op);

#endif
