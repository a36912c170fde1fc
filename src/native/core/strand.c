#include "core/strand.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/executor.h"

/* Python's serials count up from 1, so no event about one of these is taken for one of its own. */
#define FIRST_SERIAL (UINT64_C(1) << 62)

/* Credit goes back in batches of this share of the window, which is that much wider. */
enum { BATCHES = 16, LEAST_CHARGE = 256 };

static bool has_other(const nv_threads *threads, uint32_t thread) {
    for (size_t i = 0; thread && i < sizeof threads->others / sizeof *threads->others; i++)
        if (threads->others[i] == thread) return true;
    return false;
}

/* Ranks may call from threads of different names, unless each also has the other's thread. Then two
 * threads have come in a different order on each. */
static bool agrees(nv_buffer call, const uint8_t *other, size_t length) {
    nv_call_header ours = {0}, theirs = {0};
    if (length != call.length) return false;
    memcpy(&ours, call.bytes, length);
    memcpy(&theirs, other, length);
    return ours.number == theirs.number && !memcmp(ours.text, theirs.text, sizeof ours.text) &&
           !(has_other(&ours.threads, theirs.threads.own) &&
             has_other(&theirs.threads, ours.threads.own));
}

/* A topic ends in the sender and the receiver, counted from 1, or for collectives in zeros. Notes
 * have a `kind`, which changes the last byte of the tag. */
static nv_op *start(nv_strand *self, const nv_program *program, uint8_t kind, int from, int to,
                    nv_buffer call, int64_t eager_limit, const void *input, void *output) {
    static uint8_t nothing; /* an empty array may have no address */
    uint8_t topic[NV_TOPIC_BYTES];
    uint16_t ends[2] = {(uint16_t)(from + 1), (uint16_t)(to + 1)};
    memcpy(topic, self->tag, NV_TAG_BYTES);
    memcpy(topic + NV_TAG_BYTES, ends, sizeof ends);
    topic[NV_TAG_BYTES - 1] ^= kind;
    if (!call.bytes) call.bytes = &nothing;
    nv_op *op =
        nv_op_new(program, ++self->serial, topic, call, (nv_buffer){&nothing, 0}, eager_limit);
    if (!op) return NULL;
    if (!kind) op->agrees = agrees;
    nv_buffer source = {input ? (uint8_t *)(uintptr_t)input : &nothing, program->needs[NV_INPUT]};
    nv_buffer target = {output ? output : &nothing, program->needs[NV_OUTPUT]};
    if (!self->engine->stopped && nv_enqueue(self->engine, op, &source, &target)) return op;
    nv_op_free(op);
    return NULL;
}

nv_op *nv_strand_start(nv_strand *self, const nv_program *program, int sender, int receiver,
                       nv_buffer call, int64_t eager_limit, const void *input, void *output) {
    return start(self, program, 0, sender, receiver, call, eager_limit, input, output);
}

/* Notes */

static void drop_note(nv_strand *self, nv_op **note) {
    if (*note && !(*note)->done) nv_retire(self->engine, *note);
    if (*note) nv_op_free(*note);
    *note = NULL;
}

/* Sends `bytes`, or with none, awaits a note. It takes the place of the last one of its kind. */
static bool post_note(nv_strand *self, nv_member *member, int kind, const void *bytes,
                      size_t length) {
    int rank = self->caller.rank, peer = (int)(member - self->members);
    nv_op **note = bytes ? &member->notes_out[kind] : &member->notes_in[kind];
    drop_note(self, note);
    *note = start(self, bytes ? &member->send_note : &member->receive_note, (uint8_t)(kind + 1),
                  bytes ? rank : peer, bytes ? peer : rank,
                  (nv_buffer){(uint8_t *)(uintptr_t)bytes, length}, NV_UNLIMITED, NULL, NULL);
    return *note;
}

/* Copies a note that has come. One of another length is not from nuvec, and counts for nothing. */
static bool read_note(const nv_op *note, void *bytes, size_t length) {
    if (!note || note->expected || note->peer_call.length != length) return false;
    memcpy(bytes, note->peer_call.bytes, length);
    return true;
}

static bool make_note_program(nv_program *program, int action, int link, int links) {
    nv_move move = {.action = action, .link = link, .source = {NV_INPUT, 0},
                    .target = {NV_OUTPUT, 0}, .operand = {-1, 0}, .follows = NV_NOTHING,
                    .weights = {1, 1, 1}, .expected = NV_WHOLE};
    return !nv_program_init(program, &move, sizeof move, links, NV_SUM, NV_U8);
}

/* Life cycle */

nv_strand *nv_strand_new(nv_engine *engine, const uint8_t *tag, int rank, int size,
                         const int *links, nv_strand_limits limits) {
    nv_strand *self = malloc(sizeof *self);
    nv_member *members = calloc((size_t)size, sizeof *members);
    if (!self || !members) {
        free(self);
        free(members);
        return NULL;
    }
    *self = (nv_strand){.caller = {.rank = rank, .size = size}, .engine = engine,
                        .limits = limits, .members = members, .serial = FIRST_SERIAL,
                        .deadline = INFINITY};
    memcpy(self->tag, tag, NV_TAG_BYTES);
    bool made = true;
    for (int peer = 0; made && peer < size; peer++) {
        nv_member *member = &members[peer];
        member->link = links[peer];
        if (peer == rank || engine->stopped) continue;
        made = make_note_program(&member->send_note, NV_SEND, member->link, engine->size) &&
               make_note_program(&member->receive_note, NV_RECEIVE, member->link, engine->size) &&
               post_note(self, member, NV_FAREWELL, NULL, 0) &&
               post_note(self, member, NV_CREDIT, NULL, 0);
    }
    if (!made) {
        nv_strand_free(self);
        return NULL;
    }
    nv_list_append(&engine->strands, &self->in_engine);
    return self;
}

void nv_strand_free(nv_strand *self) {
    nv_list_remove(&self->in_engine);
    for (nv_member *member = self->members; member < self->members + self->caller.size; member++) {
        for (int kind = 0; kind < NV_NOTE_KINDS; kind++) {
            drop_note(self, &member->notes_in[kind]);
            drop_note(self, &member->notes_out[kind]);
        }
        nv_program_clear(&member->send_note);
        nv_program_clear(&member->receive_note);
    }
    free(self->members);
    free(self);
}

void nv_strand_end(nv_strand *self, const nv_cause *cause, const nv_cause *farewell) {
    if (self->has_ended) return;
    self->has_ended = true;
    self->cause = *cause;
    /* The last first, so that none of them gets to begin. */
    nv_list *ops = &self->engine->ops;
    for (nv_node *node = nv_list_last(ops), *previous; node; node = previous) {
        previous = nv_list_before(ops, node);
        nv_op *op = NV_ITEM(node, nv_op, in_engine);
        if (!memcmp(op->key, self->tag, NV_TAG_BYTES)) nv_retire(self->engine, op);
    }
    /* If there is no memory for one, that member learns of the end when the link ends. */
    for (int peer = 0; peer < self->caller.size; peer++)
        if (peer != self->caller.rank)
            post_note(self, &self->members[peer], NV_FAREWELL, farewell, sizeof *farewell);
}

void nv_strand_fail(nv_strand *self, const nv_cause *cause) {
    if (self->has_failed_call) return;
    self->has_failed_call = true;
    nv_list *all = &self->engine->strands;
    for (nv_node *node = nv_list_first(all); node; node = nv_list_after(all, node))
        nv_strand_end(NV_ITEM(node, nv_strand, in_engine), cause, cause);
    nv_emit(&self->engine->events, NV_EVENT_CALL_FAILED, self->engine->rank, 0, cause,
            sizeof *cause);
}

/* Members */

const nv_cause *nv_member_cause(nv_member *member) {
    nv_cause *cause = &member->cause;
    if (!member->is_gone && read_note(member->notes_in[NV_FAREWELL], cause, sizeof *cause)) {
        member->is_gone = true;
        cause->error[sizeof cause->error - 1] = cause->what[sizeof cause->what - 1] = 0;
        cause->advice[sizeof cause->advice - 1] = 0;
    }
    return member->is_gone ? cause : NULL;
}

int64_t nv_member_charge(nv_member *member, int64_t bytes) {
    int64_t before = member->sent;
    member->sent += NV_MAX(bytes, LEAST_CHARGE);
    return before;
}

int64_t nv_member_room(nv_strand *self, nv_member *member, int64_t start_at, int waker) {
    for (int64_t credit; read_note(member->notes_in[NV_CREDIT], &credit, sizeof credit);) {
        /* A receive may be for more than was sent, but then the two calls disagree. */
        member->credit = NV_MAX(member->credit, NV_MIN(credit, NV_UNLIMITED / 2));
        if (!post_note(self, member, NV_CREDIT, NULL, 0) && !self->engine->stopped)
            nv_emit_no_memory(&self->engine->events, self->engine->rank);
    }
    if (member->notes_in[NV_CREDIT]) member->notes_in[NV_CREDIT]->waker = waker;
    int64_t window = (int64_t)self->limits.window_bytes;
    int64_t room = member->credit + window + window / BATCHES - start_at;
    /* A limit of 0 would ask the peer's Python for leave. */
    return room > 0 ? room : -1;
}

bool nv_member_grant(nv_strand *self, nv_member *member, int64_t bytes) {
    member->received += NV_MAX(bytes, LEAST_CHARGE);
    if (member->received - member->credited < (int64_t)self->limits.window_bytes / BATCHES)
        return true;
    member->credited = member->received;
    return post_note(self, member, NV_CREDIT, &member->credited, sizeof member->credited);
}
