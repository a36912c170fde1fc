#include "core/calling.h"

#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/engine.h"
#include "core/executor.h"
#include "core/interrupt.h"

/* How often a call that sleeps looks for trouble. Its own end wakes it at once. */
#define LOOK_SECONDS 0.02
/* Python names a lost rank within 0.6 s of the first report, unless the program holds the GIL. */
#define VERDICT_SECONDS 0.7
/* Ctrl-C spares a call that ends this soon anyway, and with it the group. */
#define INTERRUPT_SECONDS 0.1
#define CATCH_UP_SECONDS 0.2

static const char *const CALLS[] = {"all_sum", "all_max", "all_min", "all_gather", "send", "recv"};
static const char *const ELEMENTS[NV_ELEMENTS] = {
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};

typedef struct {
    nv_strand *strand;
    const nv_call *call;
    nv_member *peer; /* NULL for a collective */
    nv_program program;
    nv_op *op;
    nv_call_header header;
    int64_t window_start; /* of a send */
    double started_at, interrupted_at;
    unsigned interrupts;
    bool is_python_held; /* it has given no verdict in time */
} attempt;

static const char *own_name(const nv_strand *strand) {
    return strand->members[strand->caller.rank].name;
}

/* Always returns false. */
__attribute__((format(printf, 5, 6))) static bool
fail(attempt *self, const char *error, int culprit, const char *advice, const char *what, ...) {
    nv_cause cause = {.culprit = culprit};
    va_list arguments;
    va_start(arguments, what);
    vsnprintf(cause.what, sizeof cause.what, what, arguments);
    va_end(arguments);
    snprintf(cause.error, sizeof cause.error, "%s", error);
    snprintf(cause.advice, sizeof cause.advice, "%s", advice);
    nv_strand_fail(self->strand, &cause);
    return false;
}

static bool refuse(attempt *self, const char *why) {
    return fail(self, "ConfigError", -1, "", "%s cannot make a call: %s", own_name(self->strand),
                why);
}

static bool run_out_of_memory(attempt *self) {
    return fail(self, "PeerLostError", self->strand->engine->rank,
                "Free some memory there or use smaller arrays.", "%s ran out of memory",
                own_name(self->strand));
}

static bool check_objection(attempt *self, const nv_member *awaited) {
    const nv_call *call = self->call;
    const char *why = call->objection ? call->objection(call->context) : NULL;
    if (!why) return true;
    return fail(self, "PeerLostError", self->strand->engine->rank, "",
                "%s gave up a call%s%s, since it could not compute an array: %s",
                own_name(self->strand), awaited ? " while it waited for " : "",
                awaited ? awaited->name : "", why);
}

/* Starting */

static const char *make_program(attempt *self, int64_t bytes) {
    const nv_call *call = self->call;
    int links = self->strand->engine->size;
    if (self->peer) {
        bool sends = call->kind == NV_CALL_SEND;
        nv_move move = *(sends ? self->peer->send_note.moves : self->peer->receive_note.moves);
        move.length = bytes;
        return nv_program_init(&self->program, &move, sizeof move, links, NV_SUM, NV_U8);
    }
    const nv_collective *how = &self->strand->collectives[call->kind][call->element];
    return nv_template_scale(how->templates, how->bytes, call->count * how->scale, &self->program,
                             links, how->reduction, how->element);
}

static bool check_arguments(attempt *self) {
    const nv_call *call = self->call;
    const nv_caller *caller = &self->strand->caller;
    if (call->refusal) return refuse(self, call->refusal);
    if (!check_objection(self, NULL)) return false;
    if (call->count < 0 || call->count > INT32_MAX)
        return refuse(self, "an array may have at most 2,147,483,647 elements");
    if (call->kind < NV_CALL_SEND) return true;
    if (call->peer < 0 || call->peer >= caller->size || call->peer == caller->rank)
        return refuse(self, "a message must be to or from another rank of the group");
    self->peer = &self->strand->members[call->peer];
    return true;
}

static bool start(attempt *self) {
    nv_strand *strand = self->strand;
    const nv_call *call = self->call;
    if (strand->has_ended || !check_arguments(self)) return false;
    nv_member *peer = self->peer;
    bool sends = call->kind == NV_CALL_SEND;
    self->header.number = !peer ? strand->number++ : sends ? peer->sends++ : peer->receives++;
    if (!peer) strand->started_at[self->header.number % NV_REMEMBERED_CALLS] = self->started_at;
    char count[24];
    if (!call->shape) snprintf(count, sizeof count, "%" PRId64, call->count);
    snprintf(self->header.text, sizeof self->header.text, "%s%s%s[%s]",
             peer ? "" : CALLS[call->kind], peer ? "" : " ", ELEMENTS[call->element],
             call->shape ? call->shape : count);
    self->header.threads = call->threads;
    if (sends && nv_member_cause(peer)) {
        nv_strand_fail(strand, &peer->cause);
        return false;
    }
    int64_t bytes = call->count * (int64_t)nv_element_size(call->element);
    const char *error = make_program(self, bytes);
    if (error) return error == nv_no_memory ? run_out_of_memory(self) : refuse(self, error);

    int64_t eager_limit = (int64_t)strand->limits.eager_bytes;
    int rank = strand->caller.rank, sender = -1, receiver = -1;
    if (sends) {
        self->window_start = nv_member_charge(peer, bytes);
        eager_limit = nv_member_room(strand, peer, self->window_start, -1);
        sender = rank, receiver = call->peer;
    } else if (peer) {
        if (!nv_member_grant(strand, peer, bytes)) return run_out_of_memory(self);
        sender = call->peer, receiver = rank;
    }
    nv_buffer header = {(uint8_t *)&self->header,
                        offsetof(nv_call_header, text) + strlen(self->header.text)};
    self->op = nv_strand_start(strand, &self->program, sender, receiver, header, eager_limit,
                               call->input, call->output);
    return self->op || run_out_of_memory(self);
}

/* Trouble. These return whether the call may go on. */

static nv_member *member_on(const nv_strand *strand, int link) {
    for (int rank = 0; rank < strand->caller.size; rank++)
        if (strand->members[rank].link == link) return &strand->members[rank];
    return NULL;
}

static bool check_agreement(attempt *self) {
    const nv_op *op = self->op;
    if (op->mismatched < 0) return true;
    char theirs[sizeof self->header.text] = "";
    size_t skip = NV_MIN(op->peer_call.length, offsetof(nv_call_header, text));
    for (size_t i = 0; i < NV_MIN(op->peer_call.length - skip, sizeof theirs - 1); i++) {
        uint8_t letter = op->peer_call.bytes[skip + i];
        theirs[i] = letter >= ' ' && letter <= '~' ? (char)letter : '?';
    }
    const char *ours = self->header.text;
    int rank = self->strand->caller.rank;
    int other = (int)(member_on(self->strand, op->mismatched) - self->strand->members);
    if (self->peer)
        return fail(self, "MismatchError", -1, "A receive must have the message's dtype and shape.",
                    "the message from rank %d is not what was expected.\n  rank %d: sent %s\n"
                    "  rank %d: recv of %s", other, other, theirs, rank, ours);
    if (!strcmp(ours, theirs))
        return fail(self, "MismatchError", -1,
                    "Give each thread a group of its own, from Group.split.",
                    "ranks %d and %d make this call from different threads, which have come in a "
                    "different order on each", NV_MIN(rank, other), NV_MAX(rank, other));
    return fail(self, "MismatchError", -1,
                "Every rank must make the same calls, in the same order.",
                "the ranks disagree on operation #%" PRIu64 ".\n  rank %d: %s\n  rank %d: %s",
                self->header.number, NV_MIN(rank, other), rank < other ? ours : theirs,
                NV_MAX(rank, other), rank < other ? theirs : ours);
}

static bool check_members(attempt *self, double now) {
    nv_strand *strand = self->strand;
    const nv_op *op = self->op;
    double waited = now - self->started_at;
    const nv_member *awaited = NULL;
    for (int route = 0; route < op->program->route_count; route++) {
        const nv_route_state *state = &op->routes[route];
        const nv_channel *channel = nv_channel_of(strand->engine, op, route);
        nv_member *member = member_on(strand, channel->link);
        if (!state->expected && !state->unsent && !state->unwritten) continue;
        if (!awaited || !state->has_received) awaited = member;
        /* Until it has begun, its frames may be among the unexpected ones. */
        if (!op->begun || (!state->expected && !state->unsent)) continue;
        if (nv_member_cause(member)) {
            nv_strand_fail(strand, &member->cause);
            return false;
        }
        if (channel->received_end)
            return fail(self, "PeerLostError", member->link,
                        "It closed the group or exited; see its log.", "%s has left the group",
                        member->name);
        if (!channel->transport && waited > strand->engine->heartbeat.timeout)
            return fail(self, "NoRouteError", -1, "Use a collective instead.",
                        "%s has no route to %s", own_name(strand), member->name);
    }
    if (!check_objection(self, awaited)) return false;
    if (!awaited || (waited < strand->limits.op_timeout && now < strand->deadline)) return true;
    return fail(self, "GroupTimeoutError", awaited->link,
                "See what it is doing, and the ranks that it may be waiting for.",
                "%s waited %.1f s for %s", own_name(strand), waited, awaited->name);
}

/* Every report ends in a failure, and this one has had no verdict. So it blames the suspect. */
static bool check_reports(attempt *self, double now) {
    nv_engine *engine = self->strand->engine;
    nv_report report = nv_first_report(&engine->events);
    if (!report.at || now < report.at + VERDICT_SECONDS) return true;
    self->is_python_held = true;
    const nv_member *member = member_on(self->strand, report.suspect);
    char outsider[32];
    snprintf(outsider, sizeof outsider, "rank %d of the job", report.suspect);
    const char *name = member ? member->name : outsider;
    if (report.reason == NV_LOST_SILENT || report.reason == NV_LOST_STALLED)
        return fail(self, "PeerLostError", report.suspect,
                    "Its process may be suspended or its link down, or its machine asleep.",
                    "%s has been silent for %g s", name, engine->heartbeat.timeout);
    return fail(self, "PeerLostError", report.suspect,
                "Its process has probably crashed or been killed; see its log.",
                "%s is gone: its connection ended with no goodbye", name);
}

static bool check_interrupts(attempt *self, double now) {
    nv_interrupts_install();
    if (nv_interrupts() - self->interrupts < NV_INTERRUPTED) self->interrupted_at = now;
    if (now < self->interrupted_at + INTERRUPT_SECONDS) return true;
    return fail(self, "PeerLostError", self->strand->engine->rank,
                "It was sent Ctrl-C in the middle of a call.", "%s was interrupted",
                own_name(self->strand));
}

static bool check_memory(attempt *self) {
    return !nv_first_report(&self->strand->engine->events).no_memory || run_out_of_memory(self);
}

/* Waiting */

static pthread_key_t waker_key;
static bool has_waker_key;

static void free_waker(void *waker) {
    nv_waker_close(waker);
    free(waker);
}

static void make_waker_key(void) { has_waker_key = !pthread_key_create(&waker_key, free_waker); }

/* This thread's, or NULL if there are no descriptors to be had. */
static const nv_waker *own_waker(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_waker_key);
    if (!has_waker_key) return NULL;
    nv_waker *waker = pthread_getspecific(waker_key);
    if (waker || !(waker = malloc(sizeof *waker))) return waker;
    *waker = (nv_waker){-1, -1};
    if (!nv_waker_open(waker) && !pthread_setspecific(waker_key, waker)) return waker;
    free_waker(waker);
    return NULL;
}

/* Leaves the operation to the engine's thread, and sleeps until it is done. */
static void sleep_until_done(attempt *self) {
    nv_strand *strand = self->strand;
    nv_engine *engine = strand->engine;
    nv_op *op = self->op;
    const nv_waker *waker = own_waker();
    struct pollfd watched = {waker ? waker->read_end : -1, POLLIN, 0};
    bool sends = self->call->kind == NV_CALL_SEND;
    nv_wait wait = {CALLS[self->call->kind], self->peer ? self->call->peer : -1,
                    self->header.number, ELEMENTS[self->call->element], self->call->count,
                    self->started_at};
    nv_engine_enter(engine);
    self->interrupted_at = nv_now();
    while (!op->done) {
        if (!strand->wait) strand->wait = &wait;
        double now = nv_now();
        if (!(check_agreement(self) && check_members(self, now) && check_reports(self, now) &&
              check_interrupts(self, now) && check_memory(self)))
            break;
        op->waker = waker ? waker->write_end : -1;
        nv_delegate(engine, op);
        if (sends) {
            op->eager_limit = nv_member_room(strand, self->peer, self->window_start, op->waker);
            nv_schedule(engine, op);
        }
        nv_engine_leave(engine);
        if (poll(&watched, 1, waker ? nv_milliseconds(LOOK_SECONDS) : 1) > 0) nv_waker_drain(waker);
        nv_engine_enter(engine);
    }
    if (sends) nv_member_room(strand, self->peer, self->window_start, -1);
    if (strand->wait == &wait) strand->wait = NULL;
    nv_engine_leave(engine);
}

/* A program that catches the error may ask for a new group at once, and must not be given this one
 * as healthy. The wait is short, since the program may hold the GIL. */
static void let_python_catch_up(const nv_strand *strand) {
    double deadline = nv_now() + CATCH_UP_SECONDS;
    while (!strand->is_known && nv_now() < deadline) poll(NULL, 0, 1);
}

static void describe(const attempt *self, const nv_cause *cause, char message[NV_MESSAGE_BYTES]) {
    const nv_call *call = self->call;
    char during[sizeof self->header.text + 64] = "";
    if (self->peer)
        snprintf(during, sizeof during, ", during %s of %s %s rank %d", CALLS[call->kind],
                 self->header.text, call->kind == NV_CALL_SEND ? "to" : "from", call->peer);
    else if (self->header.text[0])
        snprintf(during, sizeof during, ", during %s #%" PRIu64 " (%s)", CALLS[call->kind],
                 self->header.number, strchr(self->header.text, ' ') + 1);
    bool has_lines = strchr(cause->what, '\n');
    snprintf(message, NV_MESSAGE_BYTES, "nuvec.%s: %s%s%s%s%s", cause->error, cause->what,
             has_lines ? "" : during, has_lines ? "\n" : ".",
             has_lines || !cause->advice[0] ? "" : " ", cause->advice);
    /* A cut may have split a character, and Python would refuse the whole text for that. */
    for (char *letter = message; *letter; letter++)
        if ((uint8_t)*letter > '~') *letter = '?';
}

bool nv_strand_call(nv_caller *caller, const nv_call *call, char message[NV_MESSAGE_BYTES]) {
    static const nv_cause forked = {
        .error = "GroupClosedError",
        .what = "this group belongs to the process that this one was forked from"};
    static const nv_cause closed = {-1, 0, "GroupClosedError", "the group is closed", ""};
    nv_strand *strand = (nv_strand *)caller;
    nv_engine *engine = strand->engine;
    attempt self = {.strand = strand, .call = call, .started_at = nv_now(),
                    .interrupts = nv_interrupts()};
    if (nv_is_inherited(engine)) {
        describe(&self, &forked, message);
        return false;
    }
    nv_engine_enter(engine);
    if (engine->stopped) nv_strand_end(strand, &closed, &closed);
    bool had_failed = strand->has_failed_call, started = start(&self);
    nv_engine_leave(engine);
    if (started && !self.op->done) nv_engine_poll(engine, self.op, false);
    if (started && !self.op->done) sleep_until_done(&self);

    bool complete = started && self.op->complete;
    if (!complete) {
        nv_engine_enter(engine);
        nv_strand_fail(strand, strand->has_ended ? &strand->cause : &closed);
        describe(&self, &strand->cause, message);
        nv_engine_leave(engine);
        if (!had_failed && !self.is_python_held) let_python_catch_up(strand);
    }
    if (self.op) nv_op_free(self.op);
    nv_program_clear(&self.program);
    return complete;
}
