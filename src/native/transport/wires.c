#include "transport/wires.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "transport/schedule.h"

/* wire/pieces.py explains these. */
enum {
    RECEIPT_BYTES = 16 << 10, RECEIPT_BYTES_ALONE = 1 << 20, RECEIPT_PIECES = 64,
    MOST_EARLY = 8 * NV_WINDOW, MAX_PARTS = 64,
    QUIET_AFTER = 64, QUIET_TURN = 16, /* in looks at a wire */
};
static const double SILENT_SECONDS = 1.0;

/* Bytes that have overtaken others on another wire. */
typedef struct early {
    struct early *previous, *next;
    nv_span span;
    uint8_t bytes[];
} early;

typedef struct {
    nv_piece_header out;
    size_t out_left; /* of that header and its piece */
    bool may_write;  /* a connection that has refused a write is still read to its end */

    nv_piece_header in; /* its position and length move on as the piece is read */
    size_t in_length;   /* of that header; 0 between pieces */
    uint32_t arrived, answered;
    double arrived_at;
    size_t unanswered_bytes;
    bool owes_receipt;
    unsigned empty_looks; /* in a row */

    double silence;
    nv_wire_report report;
    nv_reader reader;
} wire;

typedef struct {
    nv_transport transport;
    nv_piece_schedule schedule;
    uint64_t taken; /* by write */
    uint64_t told;  /* how much of the peer's stream it has been sent a receipt for */
    early *first_early, *last_early; /* by position */
    size_t early_bytes;
    int current; /* the wire that is read first */
    wire *latest; /* the last that had the stream's next bytes */
    wire *peeked; /* what the last peek showed, or NULL for the first early bytes */
    wire wires[];
} wires;

static int index_of(const wires *self, const wire *one) { return (int)(one - self->wires); }

static bool is_open(const wire *one) { return one->reader.socket.descriptor >= 0; }

static ssize_t broken(wires *self, const char *why) {
    snprintf(self->transport.error, sizeof self->transport.error, "%s", why);
    return NV_BROKEN;
}

static void set_state(wires *self, wire *one, nv_wire_state state) {
    self->transport.has_news |= one->report.state != state;
    one->report.state = state;
}

static void stop_writing(wires *self, wire *one) {
    one->may_write = false;
    one->out_left = 0;
    nv_schedule_reset(&self->schedule, index_of(self, one), false);
    set_state(self, one, NV_WIRE_DOWN);
    self->transport.has_own_output = true;
}

/* A record that TLS refuses is no accident, so it ends the link and not only the wire. */
static bool is_forged(const wire *one) {
    return one->reader.socket.tls && nv_tls_problem(one->reader.socket.tls);
}

/* Writing */

static void begin_piece(wires *self, wire *one, nv_span span) {
    one->out = (nv_piece_header){span.position, self->transport.received,
                                 (uint64_t)(one->arrived_at * 1e6), one->arrived,
                                 (uint32_t)span.length};
    one->out_left = sizeof one->out + span.length;
    self->told = self->transport.received;
    one->answered = one->arrived;
    one->unanswered_bytes = 0;
    one->owes_receipt = false;
}

static size_t unwritten(const wire *one) { return NV_MIN(one->out_left, one->out.length); }

/* Zeros stand for a probe's bytes, and for those that the peer has got by another wire. */
static int gather(const wires *self, const wire *one, struct iovec *parts) {
    static uint8_t zeros[NV_MAX_PROBE];
    const nv_transport *transport = &self->transport;
    size_t left = unwritten(one), of_header = one->out_left - left;
    int count = 0;
    if (of_header) parts[count++] = (struct iovec){(uint8_t *)(&one->out + 1) - of_header, of_header};
    if (!left) return count;
    if (one->out.position == NV_PROBE) {
        parts[count++] = (struct iovec){zeros, left};
        return count;
    }
    uint64_t end = one->out.position + one->out.length, position = end - left;
    uint64_t needless = NV_MIN(end, transport->confirmed);
    for (; position < needless && count < MAX_PARTS; position += parts[count++].iov_len)
        parts[count] = (struct iovec){zeros, NV_MIN(needless - position, sizeof zeros)};
    if (position == end || count == MAX_PARTS) return count;
    return count + transport->recall(transport->owner, position, end, parts + count, MAX_PARTS - count);
}

/* Writes the rest of the wire's piece, as far as the socket takes it. False if the link is broken. */
static bool flush(wires *self, wire *one) {
    while (one->out_left) {
        struct iovec parts[MAX_PARTS];
        int count = gather(self, one, parts);
        size_t offered = 0;
        for (int i = 0; i < count; i++) offered += parts[i].iov_len;
        ssize_t written = nv_socket_send(one->reader.socket, parts, count);
        if (written < 0) {
            if (is_forged(one)) return !broken(self, nv_socket_error(one->reader.socket));
            if (!nv_would_block()) stop_writing(self, one);
            break;
        }
        one->out_left -= (size_t)written;
        one->report.bytes_sent += (size_t)written;
        if ((size_t)written < offered && !one->reader.socket.tls) break;
    }
    return true;
}

/* Sends what the schedule has for the stream up to `end`, until the wire that it wants is full. */
static bool send_pieces(wires *self, uint64_t end, double now) {
    nv_span span;
    for (int index; (index = nv_schedule_choose(&self->schedule, end, now, &span)) >= 0;) {
        wire *one = &self->wires[index];
        if (one->out_left) break;
        nv_schedule_commit(&self->schedule, index, span, now);
        begin_piece(self, one, span);
        if (!flush(self, one)) return false;
    }
    return true;
}

static bool send_probe_or_receipt(wires *self, wire *one, double now) {
    nv_span span;
    if (!one->may_write || one->out_left) return true;
    if (nv_schedule_probe(&self->schedule, index_of(self, one), &span))
        nv_schedule_commit(&self->schedule, index_of(self, one), span, now);
    else if (one->owes_receipt)
        span = (nv_span){0, 0};
    else
        return true;
    begin_piece(self, one, span);
    return flush(self, one);
}

static ssize_t write_parts(nv_transport *transport, const struct iovec *parts, int count) {
    wires *self = (wires *)transport;
    wire *beyond = self->wires + transport->wires;
    uint64_t end = self->taken;
    for (int i = 0; i < count; i++) end += parts[i].iov_len;
    double now = nv_now();
    for (wire *one = self->wires; one < beyond; one++)
        if (!flush(self, one)) return NV_BROKEN;
    if (!send_pieces(self, end, now)) return NV_BROKEN;
    transport->has_own_output = false;

    /* What no wire can take counts too, so that the peer's heartbeat sees the stall. */
    transport->sent = NV_MAX(transport->sent, end);
    uint64_t taken = self->schedule.assigned;
    for (wire *one = self->wires; one < beyond; one++) {
        if (!send_probe_or_receipt(self, one, now)) return NV_BROKEN;
        transport->has_own_output |= one->out_left > 0;
        if (unwritten(one) && !nv_schedule_gave_up(&self->schedule, index_of(self, one)))
            taken = NV_MIN(taken, one->out.position + one->out.length - unwritten(one));
    }
    transport->has_own_output |= self->schedule.repeat_count > 0;
    taken = NV_MAX(taken, self->taken) - self->taken;
    self->taken += taken;
    return (ssize_t)taken;
}

/* Reading */

/* Takes what the reader has returned. The end of a connection becomes 0. */
static ssize_t checked(wires *self, wire *one, ssize_t count) {
    if (count > 0) {
        one->silence = one->empty_looks = 0;
        if (one->may_write) set_state(self, one, NV_WIRE_UP);
    }
    if (count >= 0) return count;
    if (is_forged(one)) return broken(self, nv_socket_error(one->reader.socket));
    stop_writing(self, one);
    nv_reader_open(&one->reader, (nv_socket){-1, NULL});
    return 0;
}

/* So many more bytes of the wire's piece have been read. */
static void pass(wires *self, wire *one, size_t count) {
    bool is_probe = one->in.position == NV_PROBE;
    if (!is_probe) one->in.position += count;
    one->report.bytes_received += count;
    one->unanswered_bytes += count;
    if ((one->in.length -= (uint32_t)count)) return;
    one->in_length = 0;
    one->arrived++;
    one->arrived_at = nv_now();
    size_t most = self->transport.wires > 1 ? RECEIPT_BYTES : RECEIPT_BYTES_ALONE;
    if (is_probe || one->unanswered_bytes >= most || one->arrived - one->answered >= RECEIPT_PIECES)
        one->owes_receipt = self->transport.has_own_output = true;
}

static ssize_t open_piece(wires *self, wire *one) {
    nv_transport *transport = &self->transport;
    const nv_piece_header *header = &one->in;
    bool is_probe = header->position == NV_PROBE;
    if (header->length > (is_probe ? NV_MAX_PROBE : NV_MAX_PIECE))
        return broken(self, "a piece over the size limit");
    if (!is_probe && header->position > transport->received + NV_WINDOW - header->length)
        return broken(self, "a piece beyond the window");
    if (!nv_schedule_receipt(&self->schedule, index_of(self, one), header, nv_now()))
        return broken(self, "a receipt for more than was sent");
    transport->confirmed = self->schedule.confirmed;
    transport->has_own_output |=
        self->schedule.repeat_count || self->schedule.paths[index_of(self, one)].wants_probe;
    one->report.bytes_received += sizeof *header;
    if (!header->length && is_probe) pass(self, one, 0);
    if (!header->length) one->in_length = 0;
    return 1;
}

static ssize_t read_header(wires *self, wire *one, size_t expected) {
    const uint8_t *bytes;
    ssize_t count = checked(self, one, nv_reader_peek(&one->reader, &bytes, expected));
    if (count <= 0) return count;
    size_t length = NV_MIN((size_t)count, sizeof one->in - one->in_length);
    memcpy((uint8_t *)&one->in + one->in_length, bytes, length);
    one->reader.start += length;
    return (one->in_length += length) == sizeof one->in ? open_piece(self, one) : 1;
}

static ssize_t skip(wires *self, wire *one, uint64_t most) {
    const uint8_t *bytes;
    ssize_t count = checked(self, one, nv_reader_peek(&one->reader, &bytes, one->in.length));
    if (count <= 0) return count;
    size_t length = NV_MIN(NV_MIN((size_t)count, one->in.length), most);
    one->reader.start += length;
    pass(self, one, length);
    return 1;
}

static ssize_t keep_early(wires *self, wire *one) {
    if (self->early_bytes > MOST_EARLY) return broken(self, "too many pieces out of order");
    early *kept = malloc(sizeof *kept + one->in.length);
    if (!kept) return broken(self, nv_no_memory);
    ssize_t count = checked(self, one, nv_reader_read(&one->reader, kept->bytes, one->in.length));
    if (count <= 0) {
        free(kept);
        return count;
    }
    early *fitted = realloc(kept, sizeof *kept + (size_t)count), *previous = self->last_early;
    if (fitted) kept = fitted;
    while (previous && previous->span.position > one->in.position) previous = previous->previous;
    early **before = previous ? &previous->next : &self->first_early;
    *kept = (early){previous, *before, {one->in.position, (uint64_t)count}};
    *before = kept;
    *(kept->next ? &kept->next->previous : &self->last_early) = kept;
    self->early_bytes += sizeof *kept + (size_t)count;
    pass(self, one, (size_t)count);
    return 1;
}

static void drop_early(wires *self) {
    early *first = self->first_early;
    self->first_early = first->next;
    *(first->next ? &first->next->previous : &self->last_early) = NULL;
    self->early_bytes -= sizeof *first + first->span.length;
    free(first);
}

/* Points at the stream's next bytes if they came early, and returns how many. */
static size_t peek_early(wires *self, const uint8_t **bytes) {
    uint64_t received = self->transport.received;
    for (early *first; (first = self->first_early) && first->span.position <= received;) {
        uint64_t offset = received - first->span.position;
        if (offset < first->span.length) {
            *bytes = first->bytes + offset;
            return first->span.length - offset;
        }
        drop_early(self);
    }
    return 0;
}

/* Reads a wire until its next bytes are the stream's next. Returns 1 then, and 0 if it has no more. */
static ssize_t reach(wires *self, wire *one, size_t expected) {
    uint64_t received = self->transport.received;
    ssize_t outcome = is_open(one);
    while (outcome > 0) {
        if (one->in_length < sizeof one->in) outcome = read_header(self, one, expected);
        else if (one->in.position == received) break;
        else if (one->in.position == NV_PROBE) outcome = skip(self, one, NV_MAX_PROBE);
        else if (one->in.position < received) outcome = skip(self, one, received - one->in.position);
        else outcome = keep_early(self, one);
    }
    return outcome;
}

static void advance(wires *self, size_t length) {
    nv_transport *transport = &self->transport;
    transport->received += length;
    if (self->peeked) pass(self, self->peeked, length);
    /* Bytes that came early were not confirmed by their wire's receipts. */
    else if (transport->received - self->told >= RECEIPT_BYTES_ALONE)
        self->wires[self->current].owes_receipt = transport->has_own_output = true;
}

/* Each look is a system call, which a small call that waits on another wire would pay for. Nothing
 * is missed: whatever comes to a wire that was found empty ends the engine's poll. */
static bool skips(wires *self, wire *one) {
    return ++one->empty_looks > QUIET_AFTER && one != self->latest && one->empty_looks % QUIET_TURN;
}

static void look_at_all(wires *self) {
    for (int i = 0; i < self->transport.wires; i++) self->wires[i].empty_looks |= QUIET_TURN - 1;
}

/* Reads into `to`, or if that is NULL, peeks. */
static ssize_t next_bytes(wires *self, const uint8_t **bytes, void *to, size_t length) {
    ssize_t count = (ssize_t)peek_early(self, bytes);
    self->peeked = NULL;
    if (count && to) memcpy(to, *bytes, (size_t)(count = NV_MIN(count, (ssize_t)length)));
    for (int tries = self->transport.wires; !count && tries; tries--) {
        wire *one = self->peeked = &self->wires[self->current];
        if (!skips(self, one) && (count = reach(self, one, to ? 0 : length)) > 0) {
            self->latest = one;
            size_t wanted = NV_MIN(length, one->in.length);
            count = checked(self, one, to ? nv_reader_read(&one->reader, to, wanted)
                                          : nv_reader_peek(&one->reader, bytes, wanted));
            count = NV_MIN(count, (ssize_t)one->in.length);
        }
        if (!count) self->current = (self->current + 1) % self->transport.wires;
    }
    return count;
}

static ssize_t peek(nv_transport *transport, const uint8_t **bytes, size_t expected) {
    return next_bytes((wires *)transport, bytes, NULL, expected);
}

static void consume(nv_transport *transport, size_t length) {
    wires *self = (wires *)transport;
    if (self->peeked) self->peeked->reader.start += length;
    advance(self, length);
}

static ssize_t read_into(nv_transport *transport, void *to, size_t length) {
    const uint8_t *bytes;
    ssize_t count = next_bytes((wires *)transport, &bytes, to, length);
    if (count > 0) advance((wires *)transport, (size_t)count);
    return count;
}

/* The rest */

static void watch(nv_transport *transport, struct pollfd *watched, bool reading) {
    look_at_all((wires *)transport);
    for (int i = 0; i < transport->wires; i++) {
        const wire *one = &((wires *)transport)->wires[i];
        short events = (short)((reading ? POLLIN : 0) | (one->out_left ? POLLOUT : 0));
        watched[i] = (struct pollfd){events ? one->reader.socket.descriptor : -1, events, 0};
    }
}

static void send_receipts(wires *self) {
    for (int i = 0; i < self->transport.wires; i++) self->wires[i].owes_receipt = true;
    self->transport.has_own_output = true;
}

static void tick(nv_transport *transport, double elapsed) {
    wires *self = (wires *)transport;
    nv_schedule_tick(&self->schedule, nv_now());
    send_receipts(self);
    look_at_all(self);
    for (wire *one = self->wires; one < self->wires + transport->wires; one++)
        if ((one->silence += elapsed) > SILENT_SECONDS && one->may_write)
            set_state(self, one, NV_WIRE_SILENT);
    /* A wire that always has more must not keep the others from being read. */
    self->current = (self->current + 1) % transport->wires;
}

/* The stream has ended, so the engine reads no more, and this has to take the last receipts. */
static bool flushed(nv_transport *transport) {
    wires *self = (wires *)transport;
    const uint8_t *bytes;
    look_at_all(self);
    if (peek(transport, &bytes, 0)) return true;
    if (self->told != transport->received) send_receipts(self);
    bool may_write = false;
    for (int i = 0; i < transport->wires; i++) may_write |= self->wires[i].may_write;
    return !may_write || transport->confirmed == self->taken;
}

static void release(nv_transport *transport) {
    wires *self = (wires *)transport;
    while (self->first_early) drop_early(self);
    free(self->schedule.paths);
}

nv_transport *nv_wires_new(int count) {
    wires *self = calloc(1, sizeof *self + sizeof(wire) * (size_t)count);
    nv_path *paths = calloc((size_t)count, sizeof *paths);
    if (!self || !paths) {
        free(self);
        free(paths);
        return NULL;
    }
    self->transport = (nv_transport){.write = write_parts, .peek = peek, .read = read_into,
                                     .consume = consume, .watch = watch, .wires = count,
                                     .tick = tick, .flushed = flushed, .release = release};
    self->schedule.paths = paths;
    self->schedule.count = count;
    for (int i = 0; i < count; i++) nv_wires_set(&self->transport, i, (nv_socket){-1, NULL});
    return &self->transport;
}

void nv_wires_set(nv_transport *transport, int index, nv_socket socket) {
    wires *self = (wires *)transport;
    wire *one = &self->wires[index];
    memset(one, 0, offsetof(wire, report));
    nv_reader_open(&one->reader, socket);
    one->may_write = is_open(one);
    one->report.state = is_open(one) ? NV_WIRE_UP : NV_WIRE_DOWN;
    nv_schedule_reset(&self->schedule, index, is_open(one));
    transport->has_own_output = true;
}

nv_wire_report nv_wires_report(const nv_transport *transport, int index) {
    const wires *self = (const wires *)transport;
    const nv_path *path = &self->schedule.paths[index];
    nv_wire_report report = self->wires[index].report;
    report.rate = path->has_rate ? path->rate : 0;
    report.round_trip = path->round_trip < INFINITY ? path->round_trip : 0;
    return report;
}

bool nv_wires_are_quiet(const nv_transport *transport) {
    for (int i = 0; i < transport->wires; i++)
        if (((const wires *)transport)->wires[i].report.state == NV_WIRE_UP) return false;
    return true;
}
