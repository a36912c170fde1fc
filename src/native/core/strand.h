/* A group's calls that native code makes, with no Python: their numbers, their flow control, and
 * how they end. calling.c makes one such call.
 *
 * 1. A strand has topics of its own, so its calls pair only with those of the same strand.
 * 2. When it ends, it sends each member a farewell with the reason, behind all that it has sent.
 *    A call that still needs that member then fails, with that reason. So what a rank finished
 *    before it left finishes everywhere, and an error spreads even if no rank can run Python.
 * 3. A failed call ends every strand of its engine. A lazy caller runs the rest of its queue on
 *    the output that was never written, and no other rank may get the results of that.
 * 4. The messages that a peer has not begun to receive may add up to the window.
 *
 * The engine's lock owns all of this, and these functions expect it to be held. */
#ifndef NV_STRAND_H
#define NV_STRAND_H

#include "core/template.h"

#include "core/caller.h"
#include "core/state.h"

/* An error, as a Cause in wire/notices.py. It is also a farewell's bytes, and an event's. */
typedef struct {
    int32_t culprit;      /* a rank of the job, or -1 */
    int32_t is_departure; /* the culprit has closed the job's group, and says so itself */
    char error[24], what[680], advice[256];
} nv_cause;

_Static_assert(sizeof(nv_cause) <= NV_MAX_CALL, "a farewell travels as a call");

/* The call that travels with each operation, up to the end of its text. */
typedef struct {
    uint64_t number;
    nv_threads threads;
    char text[160];
} nv_call_header;

/* A message that is only a call, and so needs no buffer. */
enum { NV_FAREWELL, NV_CREDIT, NV_NOTE_KINDS };

typedef struct {
    int link;
    char name[96];
    nv_program send_note, receive_note;
    nv_op *notes_out[NV_NOTE_KINDS], *notes_in[NV_NOTE_KINDS];
    bool is_gone; /* nothing more will come from it, for `cause` */
    nv_cause cause;
    uint64_t sends, receives;
    /* Running totals, in bytes of the window: this rank's sends, and the member's receives of them;
     * this rank's receives, and how many of those it has told the member of. */
    int64_t sent, credit, received, credited;
} nv_member;

/* How to make a collective on one type of element. */
typedef struct {
    const void *templates; /* borrowed; none if there is no such call */
    size_t bytes;
    int scale; /* the templates' count for one element */
    int reduction, element;
} nv_collective;

enum { NV_REMEMBERED_CALLS = 256 };

/* A call that sleeps, for the job's status. */
typedef struct {
    const char *name;
    int peer; /* -1 for a collective */
    uint64_t number;
    const char *element;
    int64_t count;
    double started_at;
} nv_wait;

/* Python packs these as plain doubles. */
typedef struct {
    double eager_bytes, window_bytes, op_timeout;
} nv_strand_limits;

typedef struct {
    nv_caller caller; /* first, so that a pointer to it is one to the strand */
    nv_engine *engine;
    nv_node in_engine;
    uint8_t tag[NV_TAG_BYTES];
    nv_strand_limits limits;
    nv_collective collectives[NV_COLLECTIVES][NV_ELEMENTS];
    nv_member *members; /* by rank */
    uint64_t number, serial; /* of the next collective; of the latest operation */
    double deadline;         /* no call waits past it */
    double started_at[NV_REMEMBERED_CALLS]; /* of the latest collectives, by their numbers */
    const nv_wait *wait;                    /* one of the calls that sleep, or NULL */
    bool has_ended, has_failed_call;
    nv_cause cause;       /* why it has ended */
    atomic_bool is_known; /* Python has seen that the group is unhealthy */
} nv_strand;

/* `links` has the engine's link to each rank. NULL if out of memory. */
nv_strand *nv_strand_new(nv_engine *engine, const uint8_t *tag, int rank, int size,
                         const int *links, nv_strand_limits limits);
/* No call may be in flight. */
void nv_strand_free(nv_strand *self);

/* Ends its calls with `cause`, and tells the members `farewell`. Only the first time counts. */
void nv_strand_end(nv_strand *self, const nv_cause *cause, const nv_cause *farewell);
/* A call has failed: ends every strand of the engine, and tells Python. */
void nv_strand_fail(nv_strand *self, const nv_cause *cause);

/* Queues an operation for a collective, or for a message from `sender` to `receiver`. Returns NULL
 * if out of memory. */
nv_op *nv_strand_start(nv_strand *self, const nv_program *program, int sender, int receiver,
                       nv_buffer call, int64_t eager_limit, const void *input, void *output);

/* Why nothing more will come from a member, or NULL. */
const nv_cause *nv_member_cause(nv_member *member);

/* Counts a message of `bytes` against the window. Returns where in the running total it starts. */
int64_t nv_member_charge(nv_member *member, int64_t bytes);
/* The eager limit for the message that starts there. `waker` is woken when that may have risen. */
int64_t nv_member_room(nv_strand *self, nv_member *member, int64_t start, int waker);
/* This rank has begun to receive a message of `bytes`. Returns false if out of memory. */
bool nv_member_grant(nv_strand *self, nv_member *member, int64_t bytes);

#endif
