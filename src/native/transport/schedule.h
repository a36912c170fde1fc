/* Which wire takes each piece of a link's stream, and what has to go again. It has no I/O and no
 * clock. wire/schedule.py is the same in Python, and explains the rules and the numbers. */
#ifndef NV_SCHEDULE_H
#define NV_SCHEDULE_H

#include "transport/system.h"

#include "transport/wire.h"

enum { NV_MAX_FLIGHTS = 256, NV_MAX_REPEATS = 512 };

/* Bytes of the stream, or with the position NV_PROBE, of a probe. */
typedef struct {
    uint64_t position, length;
} nv_span;

/* A piece for which no receipt has come. */
typedef struct {
    nv_span span;
    uint32_t number;
    bool repeated; /* it has been given up, and goes on another wire too */
    double sent_at, due;
} nv_flight;

/* What the sender knows of one wire. `due`, `arrived_at` and `clear_at` are on the peer's clock. */
typedef struct {
    bool open, stalled, wants_probe, has_rate;
    bool used, is_passed_over; /* since the last tick; and between the two before, by a busy link */
    nv_flight flights[NV_MAX_FLIGHTS]; /* circular */
    unsigned first, count;
    uint32_t numbered, receipted;
    uint64_t bytes_given, bytes_arrived;
    double rate, measured_for;
    double lag, round_trip;                /* infinite until the first receipt */
    double recent_lag, recent_round_trip;  /* the least since the last renewal */
    bool was_idle;                         /* for one of those samples */
    double arrived_at, clear_at, moved_at;
} nv_path;

typedef struct {
    uint64_t assigned, confirmed, assigned_at_tick;
    unsigned ticks;
    nv_span repeats[NV_MAX_REPEATS]; /* the highest position first */
    int repeat_count, count;
    nv_path *paths;
} nv_piece_schedule;

/* The wire has a new connection, or none. What its last one had not delivered goes again. */
void nv_schedule_reset(nv_piece_schedule *self, int wire, bool open);

/* The wire for the next piece of a stream that is `end` long so far, or -1 to wait. */
int nv_schedule_choose(nv_piece_schedule *self, uint64_t end, double now, nv_span *span);
/* Whether a wire should be probed now, and with what. */
bool nv_schedule_probe(const nv_piece_schedule *self, int wire, nv_span *span);
/* Records that what one of those two gave is being sent. */
void nv_schedule_commit(nv_piece_schedule *self, int wire, nv_span span, double now);

/* Takes what a header from the peer says. Returns false if that cannot be true. */
bool nv_schedule_receipt(nv_piece_schedule *self, int wire, const nv_piece_header *header, double now);
void nv_schedule_tick(nv_piece_schedule *self, double now);

/* Whether the last piece that a wire was given is going on another too. */
bool nv_schedule_gave_up(const nv_piece_schedule *self, int wire);

#endif
