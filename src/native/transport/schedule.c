#include "transport/schedule.h"

#include <math.h>
#include <string.h>

enum { LEAST_PIECE = 4 << 10, LARGE_PIECE = 256 << 10, SMALL = 16 << 10 };
enum { FIRST_CREDIT = 64 << 10, TICKS_PER_RENEWAL = 5 };

static const double FIRST_RATE = 32e6, LEAST_RATE = 1e3;
static const double PIECE_SECONDS = 0.002, MEMORY_SECONDS = 0.1, HORIZON_SECONDS = 0.1;
static const double MARGIN_SECONDS = 0.02, PATIENCE_SECONDS = 0.4, DOUBT_SECONDS = 0.4;

static nv_flight *flight_at(const nv_path *path, unsigned index) {
    return (nv_flight *)&path->flights[(path->first + index) % NV_MAX_FLIGHTS];
}

static uint64_t end_of(nv_span span) { return span.position + span.length; }

static bool is_measured(const nv_path *path) { return path->lag < INFINITY; }

static bool is_trusted(const nv_path *path) {
    return path->open && !path->stalled && is_measured(path);
}

/* When the first byte of a piece that is sent now would arrive. */
static double free_at(const nv_path *path, double now) {
    return NV_MAX(path->clear_at, now + path->lag);
}

static void forecast(nv_path *path, nv_flight *flight) {
    flight->due = free_at(path, flight->sent_at) + (double)flight->span.length / path->rate;
    path->clear_at = flight->due;
}

/* Sending again */

static bool is_owed(const nv_piece_schedule *self, const nv_flight *flight) {
    return !flight->repeated && flight->span.position != NV_PROBE &&
           end_of(flight->span) > self->confirmed;
}

static void repeat(nv_piece_schedule *self, nv_flight *flight) {
    nv_span span = flight->span, *repeats = self->repeats;
    flight->repeated = true;
    if (self->repeat_count == NV_MAX_REPEATS) { /* Then more than is needed goes again. */
        uint64_t start = NV_MIN(span.position, repeats[NV_MAX_REPEATS - 1].position);
        span = (nv_span){start, self->assigned - start};
        self->repeat_count = 0;
    }
    int at = self->repeat_count++;
    for (; at && repeats[at - 1].position < span.position; at--) repeats[at] = repeats[at - 1];
    repeats[at] = span;
}

/* Drops the start of the repeats, up to a position. */
static void trim_repeats(nv_piece_schedule *self, uint64_t position) {
    for (; self->repeat_count; self->repeat_count--) {
        nv_span *next = &self->repeats[self->repeat_count - 1];
        if (end_of(*next) <= position) continue;
        if (next->position < position) *next = (nv_span){position, end_of(*next) - position};
        return;
    }
}

/* Gives up the pieces that another wire would deliver much sooner. */
static void review(nv_piece_schedule *self, double now) {
    for (nv_path *path = self->paths; path < self->paths + self->count; path++) {
        const nv_path *best = NULL;
        for (const nv_path *other = self->paths; other < self->paths + self->count; other++)
            if (other != path && is_trusted(other) &&
                (!best || free_at(other, now) < free_at(best, now)))
                best = other;
        if (!best || !(path->stalled || is_measured(path))) continue;
        double instead = free_at(best, now) + MARGIN_SECONDS;
        for (unsigned i = 0; i < path->count; i++) {
            nv_flight *flight = flight_at(path, i);
            double seconds = (double)flight->span.length / best->rate;
            if (!is_owed(self, flight) || !(path->stalled || flight->due > instead + seconds))
                continue;
            repeat(self, flight);
            instead += seconds;
        }
    }
}

void nv_schedule_reset(nv_piece_schedule *self, int wire, bool open) {
    nv_path *path = &self->paths[wire];
    if (self->count == 1) {
        self->repeats[0] = (nv_span){self->confirmed, self->assigned - self->confirmed};
        self->repeat_count = self->confirmed < self->assigned;
    }
    for (unsigned i = 0; self->count > 1 && i < path->count; i++)
        if (is_owed(self, flight_at(path, i))) repeat(self, flight_at(path, i));
    double rate = path->rate ? path->rate : FIRST_RATE;
    memset(path, 0, sizeof *path);
    path->open = path->wants_probe = open;
    path->rate = rate;
    path->lag = path->round_trip = path->recent_lag = path->recent_round_trip = INFINITY;
}

bool nv_schedule_gave_up(const nv_piece_schedule *self, int wire) {
    const nv_path *path = &self->paths[wire];
    return self->count > 1 && !(path->count && is_owed(self, flight_at(path, path->count - 1)));
}

/* Choosing */

static bool has_credit(const nv_path *path) {
    return path->bytes_given - path->bytes_arrived < FIRST_CREDIT + path->bytes_arrived / 2;
}

static int earliest(const nv_piece_schedule *self, double now, nv_span *span) {
    double top_rate = LEAST_RATE, best_due = INFINITY;
    for (int i = 0; i < self->count; i++)
        if (is_trusted(&self->paths[i])) top_rate = NV_MAX(top_rate, self->paths[i].rate);
    double seconds = NV_MIN(PIECE_SECONDS, LARGE_PIECE / top_rate);
    uint64_t wanted = span->length;
    int best = -1;
    for (int i = 0; i < self->count; i++) {
        const nv_path *path = &self->paths[i];
        if (!is_trusted(path)) continue;
        uint64_t length = NV_MAX((uint64_t)(path->rate * seconds), LEAST_PIECE);
        if (wanted < length + LEAST_PIECE / 4) length = wanted;
        double due = free_at(path, now) + (double)length / path->rate;
        if (!has_credit(path)) due += MARGIN_SECONDS;
        if (due >= best_due) continue;
        best = i;
        best_due = due;
        span->length = length;
    }
    if (best >= 0) return best;
    for (int i = 0; i < self->count; i++)
        if (self->paths[i].open && (best < 0 || self->paths[i].stalled < self->paths[best].stalled))
            best = i;
    span->length = NV_MIN(wanted, SMALL);
    return best;
}

int nv_schedule_choose(nv_piece_schedule *self, uint64_t end, double now, nv_span *span) {
    trim_repeats(self, self->confirmed);
    end = NV_MAX(NV_MIN(end, self->confirmed + NV_WINDOW), self->assigned);
    *span = self->repeat_count ? self->repeats[self->repeat_count - 1]
                               : (nv_span){self->assigned, end - self->assigned};
    span->length = NV_MIN(span->length, NV_MAX_PIECE);
    if (!span->length) return -1;
    if (self->count == 1) return self->paths[0].open ? 0 : -1;
    int wire = earliest(self, now, span);
    if (wire < 0) return -1;
    const nv_path *path = &self->paths[wire];
    bool is_booked = is_trusted(path) && path->clear_at > now + path->lag + HORIZON_SECONDS;
    return path->count < (is_booked || !has_credit(path) ? 1 : NV_MAX_FLIGHTS) ? wire : -1;
}

bool nv_schedule_probe(const nv_piece_schedule *self, int wire, nv_span *span) {
    const nv_path *path = &self->paths[wire];
    *span = (nv_span){NV_PROBE, path->is_passed_over ? NV_MAX_PROBE : 0};
    return path->wants_probe && path->count < NV_MAX_FLIGHTS;
}

void nv_schedule_commit(nv_piece_schedule *self, int wire, nv_span span, double now) {
    nv_path *path = &self->paths[wire];
    if (span.position == NV_PROBE) {
        path->wants_probe = path->is_passed_over = false;
    } else if (!self->repeat_count) {
        self->assigned = end_of(span);
    } else {
        nv_span *next = &self->repeats[self->repeat_count - 1];
        *next = (nv_span){end_of(span), next->length - span.length};
        self->repeat_count -= !next->length;
    }
    path->used |= span.position != NV_PROBE;
    path->numbered++;
    /* A wire with no rival is only measured, which needs no record of every piece. */
    if (self->count == 1 && span.position != NV_PROBE &&
        (span.length < SMALL || path->count == NV_MAX_FLIGHTS))
        return;
    path->bytes_given += span.length;
    nv_flight *flight = flight_at(path, path->count++);
    *flight = (nv_flight){.span = span, .number = path->numbered, .sent_at = now};
    if (is_measured(path)) forecast(path, flight);
}

/* Measuring */

static void measure_rate(nv_path *path, double bytes, double busy, bool was_queued) {
    if (bytes < (busy < MARGIN_SECONDS ? SMALL : LEAST_PIECE)) return;
    double weight = path->measured_for;
    if (bytes > path->rate * busy) weight = was_queued ? weight + PIECE_SECONDS : DOUBT_SECONDS;
    path->rate = NV_MAX((path->rate * weight + bytes) / (weight + busy), LEAST_RATE);
    path->has_rate = true;
    path->measured_for = NV_MIN(path->measured_for + busy, MEMORY_SECONDS);
}

static void measure(nv_path *path, unsigned count, double arrived_at, double now) {
    const nv_flight *last = flight_at(path, count - 1);
    double lag = arrived_at - last->sent_at;
    path->wants_probe |= !is_measured(path); /* The first may have waited for the peer to start. */
    path->lag = NV_MIN(path->lag, lag);
    path->round_trip = NV_MIN(path->round_trip, now - last->sent_at);
    path->recent_lag = NV_MIN(path->recent_lag, lag);
    path->recent_round_trip = NV_MIN(path->recent_round_trip, now - last->sent_at);

    /* Only the last run of pieces counts, in which the wire always had something to carry. */
    double bytes = 0, started = 0, cleared = path->arrived_at;
    for (unsigned i = 0; i < count; i++) {
        const nv_flight *flight = flight_at(path, i);
        double start = NV_MAX(cleared, flight->sent_at + path->lag);
        bool was_idle = start > cleared;
        if (!i || start > cleared + PIECE_SECONDS) started = start, bytes = 0;
        path->was_idle |= flight == last && was_idle && flight->span.length < SMALL;
        cleared = start + (double)flight->span.length / path->rate;
        bytes += (double)flight->span.length;
    }
    bool was_queued = lag - path->lag > PIECE_SECONDS;
    if (path->stalled) path->measured_for = 0;
    else measure_rate(path, bytes, NV_MAX(arrived_at - started, 0), was_queued);
}

/* The pieces up to `receipted` have arrived. */
static void take_receipt(nv_path *path, double arrived_at, double now) {
    unsigned count = 0;
    while (count < path->count && (int32_t)(path->receipted - flight_at(path, count)->number) >= 0)
        path->bytes_arrived += flight_at(path, count++)->span.length;
    if (count && flight_at(path, count - 1)->number == path->receipted)
        measure(path, count, arrived_at, now);
    path->first += count;
    path->count -= count;
    path->arrived_at = arrived_at;
    path->moved_at = now;
    if (!path->stalled) return;
    path->bytes_given -= path->bytes_arrived;
    path->bytes_arrived = 0;
    path->stalled = false;
}

bool nv_schedule_receipt(nv_piece_schedule *self, int wire, const nv_piece_header *header, double now) {
    nv_path *path = &self->paths[wire];
    uint32_t fresh = header->arrived - path->receipted;
    if (header->confirmed > self->assigned) return false;
    self->confirmed = NV_MAX(self->confirmed, header->confirmed);
    if (!path->open || !fresh) return true;
    if (fresh > path->numbered - path->receipted) return false;
    path->receipted = header->arrived;
    take_receipt(path, (double)header->arrived_at / 1e6, now);
    if (self->count == 1) return true;
    path->clear_at = path->arrived_at;
    for (unsigned i = 0; i < path->count; i++) forecast(path, flight_at(path, i));
    review(self, now);
    return true;
}

void nv_schedule_tick(nv_piece_schedule *self, double now) {
    bool renews = ++self->ticks % TICKS_PER_RENEWAL == 0;
    bool is_busy = self->assigned - self->assigned_at_tick >= 4 * LARGE_PIECE;
    self->assigned_at_tick = self->assigned;
    for (nv_path *path = self->paths; path < self->paths + self->count; path++) {
        if (!path->open) continue;
        const nv_flight *oldest = flight_at(path, 0);
        double patience = PATIENCE_SECONDS + (is_measured(path) ? 2 * path->round_trip : 0);
        path->stalled |= path->count && now > NV_MAX(path->moved_at, oldest->sent_at) + patience;
        path->wants_probe |= self->count > 1 || renews;
        path->is_passed_over = is_busy && !path->used && !path->count;
        path->used = false;
        if (!renews) continue;
        if (path->was_idle) {
            path->lag = path->recent_lag;
            path->round_trip = path->recent_round_trip;
        }
        path->recent_lag = path->recent_round_trip = INFINITY;
        path->was_idle = false;
    }
    review(self, now);
}
