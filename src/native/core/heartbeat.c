#include "core/heartbeat.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DETAIL = 200, MAX_BACKLOG = 16 << 20, HISTORY_BYTES = 64 << 10 };
static const double QUIET_SECONDS = 0.7, TIME_TO_RESUME = 5;

struct nv_connection {
    int peer, wire;
    nv_socket socket;
    nv_bytes inbox, outbox;
    double silence;
    bool ended, received_bye;
};

static bool reserve(nv_heartbeat *self, nv_bytes *in, size_t length) {
    if (in->length + length <= in->capacity) return true;
    size_t capacity = 2 * (in->length + length);
    uint8_t *bytes = realloc(in->bytes, capacity);
    if (bytes) *in = (nv_bytes){bytes, in->length, capacity};
    else nv_emit_no_memory(self->events, self->rank);
    return bytes != NULL;
}

/* The room must have been reserved. */
static void push(nv_bytes *to, const void *bytes, size_t length) {
    if (length) memcpy(to->bytes + to->length, bytes, length);
    to->length += length;
}

static void shift(nv_bytes *from, size_t length) {
    from->length -= length;
    memmove(from->bytes, from->bytes + length, from->length);
}

static bool is_muted(const nv_heartbeat *self, const nv_connection *connection) {
    return self->peers[connection->peer].muted;
}

/* Whether TLS holds input for it that poll() does not show. */
static bool has_input(const nv_heartbeat *self, const nv_connection *connection) {
    const nv_tls *tls = connection->socket.tls;
    return tls && nv_tls_has_input(tls) && !connection->ended && !is_muted(self, connection);
}

static void flush(nv_heartbeat *self, nv_connection *connection) {
    if (!connection->outbox.length || is_muted(self, connection)) return;
    struct iovec part = {connection->outbox.bytes, connection->outbox.length};
    ssize_t count = nv_socket_send(connection->socket, &part, 1);
    if (count >= 0) shift(&connection->outbox, (size_t)count);
    /* Reading reports the error, after what the peer said before it closed. */
    else if (!nv_would_block()) connection->outbox.length = 0;
}

static void post(nv_heartbeat *self, nv_connection *connection, nv_control header,
                 const uint8_t *payload) {
    bool is_over = self->peers[connection->peer].sent_bye || connection->ended;
    if (is_over || connection->outbox.length > MAX_BACKLOG) return;
    if (!reserve(self, &connection->outbox, sizeof header + header.length)) return;
    bool was_empty = !connection->outbox.length;
    push(&connection->outbox, &header, sizeof header);
    if (payload) push(&connection->outbox, payload, header.length);
    flush(self, connection);
    if (was_empty && connection->outbox.length) nv_wake(self->waker.write_end, 0);
}

static nv_control message(const nv_heartbeat *self, int kind, int to, uint64_t number) {
    return (nv_control){
        .kind = (uint8_t)kind, .origin = (uint16_t)self->rank, .to = (uint16_t)to, .number = number};
}

static nv_connection *direct(const nv_heartbeat *self, int peer) {
    for (int i = 0; i < self->count; i++)
        if (self->connections[i]->peer == peer) return self->connections[i];
    return NULL;
}

/* The connection to a peer, or else the one to the hub of JACCL's star. */
static nv_connection *towards(const nv_heartbeat *self, int peer) {
    nv_connection *connection = direct(self, peer);
    return connection ? connection : direct(self, 0);
}

static void flood(nv_heartbeat *self, nv_control header, const uint8_t *payload) {
    self->latest[header.origin] = header.number;
    if (self->history.length > HISTORY_BYTES) self->history.length = 0;
    if (reserve(self, &self->history, sizeof header + header.length)) {
        push(&self->history, &header, sizeof header);
        push(&self->history, payload, header.length);
    }
    /* A silent peer is told too: if it was only suspended, it will read this first. */
    for (int i = 0; i < self->count; i++) post(self, self->connections[i], header, payload);
    if (header.kind == NV_REPORT)
        nv_emit(self->events, NV_EVENT_REPORT, header.origin, header.to, payload, header.length);
    else if (header.origin != self->rank)
        nv_emit(self->events, NV_EVENT_NOTICE, header.origin, 0, payload, header.length);
}

static void originate(nv_heartbeat *self, int kind, int to, const uint8_t *payload, size_t length) {
    nv_control header = message(self, kind, to, self->latest[self->rank] + 1);
    header.length = (uint32_t)length;
    flood(self, header, payload);
}

static void report(nv_heartbeat *self, int suspect, nv_reason reason, const char *detail) {
    uint8_t payload[1 + MAX_DETAIL] = {(uint8_t)reason};
    size_t length = strlen(detail);
    length = NV_MIN(length, MAX_DETAIL);
    memcpy(payload + 1, detail, length);
    originate(self, NV_REPORT, suspect, payload, 1 + length);
}

static void lose(nv_heartbeat *self, int peer, nv_reason reason, const char *detail) {
    nv_peer *state = &self->peers[peer];
    if (reason != NV_LOST_SILENT) state->gone = true;
    if (state->lost) return;
    state->lost = true;
    if (!state->sent_bye) report(self, peer, reason, detail);
}

double nv_heartbeat_patience(const nv_heartbeat *self, int peer) {
    return self->timeout + (self->peers[peer].is_awaited ? TIME_TO_RESUME : 0);
}

static bool is_silent(const nv_heartbeat *self, int peer) {
    double patience = nv_heartbeat_patience(self, peer);
    for (int i = 0; i < self->count; i++)
        if (self->connections[i]->peer == peer && self->connections[i]->silence <= patience)
            return false;
    return true;
}

/* Whether a connection shows that the peer's process lives. Its kernel would otherwise end it. */
static bool is_vouched_for(const nv_heartbeat *self, int peer) {
    for (int i = 0; i < self->count; i++) {
        const nv_connection *each = self->connections[i];
        if (each->peer == peer && !each->ended &&
            (each->silence <= QUIET_SECONDS || nv_is_acknowledged(each->socket.descriptor)))
            return true;
    }
    return false;
}

static void stop_awaiting(nv_heartbeat *self, int peer) {
    nv_peer *state = &self->peers[peer];
    state->is_awaited = false;
    if (state->has_hung_up && !is_vouched_for(self, peer))
        lose(self, peer, state->hang_up ? NV_LOST_BROKEN : NV_LOST_CLOSED,
             state->hang_up ? strerror(state->hang_up) : "");
}

static void close_for_good(nv_heartbeat *self, nv_connection *connection, const char *detail) {
    connection->ended = true;
    lose(self, connection->peer, NV_LOST_BROKEN, detail);
}

/* `error` is an errno, or 0 at the end of the file. */
static void end(nv_heartbeat *self, nv_connection *connection, int error) {
    nv_peer *state = &self->peers[connection->peer];
    connection->ended = true;
    connection->outbox.length = 0;
    if (connection->wire < 0 || state->lost) {
        lose(self, connection->peer, error ? NV_LOST_BROKEN : NV_LOST_CLOSED,
             error ? strerror(error) : "");
        return;
    }
    if (!state->sent_bye) nv_emit(self->events, NV_EVENT_WIRES, connection->peer, 0, NULL, 0);
    if (state->is_awaited) return;
    if (error && error != ECONNRESET && error != EPIPE) return; /* that was not the peer's doing */
    state->is_awaited = true;
    state->has_hung_up = true;
    state->hang_up = error;
}

static void say_bye(nv_heartbeat *self, int peer) {
    for (int i = 0; i < self->count; i++)
        if (self->connections[i]->peer == peer)
            post(self, self->connections[i], message(self, NV_BYE, peer, 0), NULL);
    self->peers[peer].sent_bye = true;
}

static void handle(nv_heartbeat *self, nv_connection *from, nv_control header,
                   const uint8_t *payload) {
    if (header.kind == NV_BYE) {
        say_bye(self, from->peer);
        self->peers[from->peer].has_said_bye = from->received_bye = from->ended = true;
    } else if (header.kind == NV_REPORT || header.kind == NV_ALARM) {
        if (header.number <= self->latest[header.origin]) return;
        flood(self, header, payload);
        if (header.kind != NV_REPORT || payload[0] == NV_LOST_ACCUSED) return;
        if (header.to == self->rank) report(self, header.origin, NV_LOST_ACCUSED, "");
        else stop_awaiting(self, header.to);
    } else if (header.to != self->rank) {
        nv_connection *onward = direct(self, header.to);
        if (onward && !self->peers[header.to].lost) post(self, onward, header, payload);
    } else if (header.kind == NV_WAKE) {
        nv_wake(self->data_thread->write_end, 0);
    } else if (header.number > self->peers[header.origin].claimed) {
        self->peers[header.origin].claimed = header.number;
    }
}

static bool is_sound(const nv_heartbeat *self, const nv_control *header) {
    return header->kind >= NV_HEARTBEAT && header->kind <= NV_BYE &&
           header->length <= NV_MAX_CONTROL_PAYLOAD && header->origin < self->size &&
           header->to < self->size && (header->kind != NV_REPORT || header->length);
}

static void receive(nv_heartbeat *self, nv_connection *connection) {
    uint8_t bytes[4096];
    ssize_t count = nv_socket_receive(connection->socket, bytes, sizeof bytes);
    if (count < 0 && errno == EPROTO)
        close_for_good(self, connection, nv_socket_error(connection->socket));
    else if (!count || (count < 0 && !nv_would_block()))
        end(self, connection, count ? errno : 0);
    if (count <= 0) return;
    nv_peer *state = &self->peers[connection->peer];
    connection->silence = 0;
    state->has_hung_up &= state->is_awaited;
    nv_bytes *inbox = &connection->inbox;
    if (!reserve(self, inbox, (size_t)count)) {
        state->lost = connection->ended = true;
        return;
    }
    push(inbox, bytes, (size_t)count);
    while (inbox->length >= sizeof(nv_control) && !connection->ended) {
        nv_control header;
        memcpy(&header, inbox->bytes, sizeof header);
        if (!is_sound(self, &header)) {
            close_for_good(self, connection, "a malformed control message");
            return;
        }
        if (inbox->length < sizeof header + header.length) return;
        handle(self, connection, header, inbox->bytes + sizeof header);
        shift(inbox, sizeof header + header.length);
    }
}

static void send_heartbeat(nv_heartbeat *self, nv_connection *connection, int peer) {
    if (connection && !self->peers[connection->peer].lost && !connection->outbox.length)
        post(self, connection, message(self, NV_HEARTBEAT, peer, self->peers[peer].sent), NULL);
}

static void tick(nv_heartbeat *self, double elapsed) {
    for (int i = 0; i < self->count; i++) self->connections[i]->silence += elapsed;
    for (int peer = 0; peer < self->size; peer++) {
        if (!self->peers[peer].is_awaited || self->peers[peer].sent_bye) stop_awaiting(self, peer);
        if (self->peers[peer].cabled && !direct(self, peer))
            send_heartbeat(self, direct(self, 0), peer);
    }
    for (int i = 0; i < self->count; i++) {
        nv_connection *connection = self->connections[i];
        int peer = connection->peer;
        if (connection->silence > self->timeout && !self->peers[peer].sent_bye &&
            is_silent(self, peer))
            lose(self, peer, NV_LOST_SILENT, "");
        send_heartbeat(self, connection, peer);
    }
}

static void *run(void *argument) {
    nv_heartbeat *self = argument;
    struct pollfd *watched = NULL;
    double last_tick = nv_now();
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        int count = self->count;
        struct pollfd *grown = realloc(watched, sizeof *watched * ((size_t)count + 1));
        if (!grown) {
            nv_emit_no_memory(self->events, self->rank);
            break;
        }
        watched = grown;
        int wait = nv_milliseconds(last_tick + self->interval - nv_now());
        for (int i = 0; i < count; i++) {
            const nv_connection *connection = self->connections[i];
            short events = connection->ended ? 0 : POLLIN;
            if (connection->outbox.length) events |= POLLOUT;
            bool skip = !events || is_muted(self, connection);
            watched[i] = (struct pollfd){skip ? -1 : connection->socket.descriptor, events, 0};
            if (has_input(self, connection)) wait = 0;
        }
        watched[count] = (struct pollfd){self->waker.read_end, POLLIN, 0};
        pthread_mutex_unlock(&self->lock);
        poll(watched, (nfds_t)count + 1, wait);
        pthread_mutex_lock(&self->lock);

        if (watched[count].revents) nv_waker_drain(&self->waker);
        for (int i = 0; i < count; i++) {
            nv_connection *connection = self->connections[i];
            bool is_ready = watched[i].revents || has_input(self, connection);
            if (!is_ready || is_muted(self, connection)) continue;
            flush(self, connection);
            if (!connection->ended) receive(self, connection);
        }
        double now = nv_now();
        if (now >= last_tick + self->interval) {
            /* Time in which this rank was itself asleep or starved is not a peer's silence. */
            tick(self, NV_MIN(now - last_tick, 2 * self->interval));
            last_tick = now;
        }
    }
    pthread_mutex_unlock(&self->lock);
    free(watched);
    return NULL;
}

int nv_heartbeat_init(nv_heartbeat *self, int rank, int size, double timeout, double interval,
                      nv_events *events, const nv_waker *data_thread) {
    *self = (nv_heartbeat){.rank = rank, .size = size, .timeout = timeout, .interval = interval,
                        .events = events, .data_thread = data_thread, .waker = {-1, -1}};
    pthread_mutex_init(&self->lock, NULL);
    self->peers = calloc((size_t)size, sizeof *self->peers);
    self->latest = calloc((size_t)size, sizeof *self->latest);
    return self->peers && self->latest ? nv_waker_open(&self->waker) : ENOMEM;
}

static nv_connection *connection_on(const nv_heartbeat *self, int peer, int wire) {
    for (int i = 0; wire >= 0 && i < self->count; i++)
        if (self->connections[i]->peer == peer && self->connections[i]->wire == wire)
            return self->connections[i];
    return NULL;
}

static nv_connection *new_connection(nv_heartbeat *self) {
    nv_connection **grown = realloc(self->connections, sizeof *grown * ((size_t)self->count + 1));
    if (!grown) return NULL;
    self->connections = grown;
    return (grown[self->count] = calloc(1, sizeof **grown)) ? grown[self->count++] : NULL;
}

int nv_heartbeat_add(nv_heartbeat *self, int peer, int wire, nv_socket socket, double interval) {
    pthread_mutex_lock(&self->lock);
    nv_connection *connection = connection_on(self, peer, wire);
    bool resumes = connection && !self->peers[peer].sent_bye;
    if (connection || (connection = new_connection(self))) {
        connection->peer = peer;
        connection->wire = wire;
        connection->socket = socket;
        connection->inbox.length = connection->outbox.length = 0;
        connection->ended = socket.descriptor < 0;
        if (!connection->ended) {
            nv_prepare_socket(socket.descriptor);
            connection->silence = 0;
            self->peers[peer].is_awaited = false;
            self->peers[peer].has_hung_up = false;
            /* These may have been lost with the last connection. The peer skips what it has. */
            if (resumes && reserve(self, &connection->outbox, self->history.length))
                push(&connection->outbox, self->history.bytes, self->history.length);
        }
        self->interval = NV_MIN(self->interval, interval);
        nv_wake(self->waker.write_end, 0);
    }
    pthread_mutex_unlock(&self->lock);
    return connection ? 0 : ENOMEM;
}

int nv_heartbeat_start(nv_heartbeat *self) {
    int error = nv_start_thread(&self->thread, run, self);
    self->running = !error;
    return error;
}

void nv_heartbeat_stop(nv_heartbeat *self) {
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    nv_wake(self->waker.write_end, 0);
    pthread_mutex_unlock(&self->lock);
    if (self->running) pthread_join(self->thread, NULL);
    self->running = false;

    pthread_mutex_lock(&self->lock);
    while (self->count) {
        nv_connection *connection = self->connections[--self->count];
        free(connection->inbox.bytes);
        free(connection->outbox.bytes);
        free(connection);
    }
    nv_waker_close(&self->waker);
    pthread_mutex_unlock(&self->lock);
}

void nv_heartbeat_clear(nv_heartbeat *self) {
    nv_heartbeat_stop(self);
    pthread_mutex_destroy(&self->lock);
    free(self->connections);
    free(self->peers);
    free(self->latest);
    free(self->history.bytes);
}

void nv_heartbeat_report(nv_heartbeat *self, int suspect, nv_reason reason, const char *detail) {
    pthread_mutex_lock(&self->lock);
    report(self, suspect, reason, detail);
    pthread_mutex_unlock(&self->lock);
}

void nv_heartbeat_stop_awaiting(nv_heartbeat *self, int peer) {
    pthread_mutex_lock(&self->lock);
    stop_awaiting(self, peer);
    pthread_mutex_unlock(&self->lock);
}

bool nv_heartbeat_has_ended(nv_heartbeat *self, int peer, int wire) {
    pthread_mutex_lock(&self->lock);
    const nv_connection *connection = connection_on(self, peer, wire);
    bool has_ended = !connection || (connection->ended && !connection->received_bye);
    pthread_mutex_unlock(&self->lock);
    return has_ended;
}

void nv_heartbeat_alarm(nv_heartbeat *self, const uint8_t *notice, size_t length) {
    pthread_mutex_lock(&self->lock);
    originate(self, NV_ALARM, self->rank, notice, length);
    pthread_mutex_unlock(&self->lock);
}

void nv_heartbeat_wake_peer(nv_heartbeat *self, int peer) {
    pthread_mutex_lock(&self->lock);
    nv_connection *connection = towards(self, peer);
    if (connection && !self->peers[connection->peer].lost)
        post(self, connection, message(self, NV_WAKE, peer, 0), NULL);
    pthread_mutex_unlock(&self->lock);
}

bool nv_heartbeat_reaches(nv_heartbeat *self, int peer) {
    pthread_mutex_lock(&self->lock);
    const nv_connection *connection = towards(self, peer);
    bool reaches = connection && !self->peers[connection->peer].sent_bye;
    pthread_mutex_unlock(&self->lock);
    return reaches;
}

static bool has_answered(const nv_heartbeat *self, int peer) {
    bool may_answer = false;
    for (int i = 0; i < self->count; i++) {
        const nv_connection *connection = self->connections[i];
        if (connection->peer != peer) continue;
        if (connection->received_bye && !connection->outbox.length) return true;
        may_answer |= connection->received_bye || !connection->ended;
    }
    return self->peers[peer].lost || !may_answer;
}

bool nv_heartbeat_bye(nv_heartbeat *self) {
    bool answered = true;
    pthread_mutex_lock(&self->lock);
    for (int i = 0; i < self->count; i++) {
        say_bye(self, self->connections[i]->peer);
        answered &= has_answered(self, self->connections[i]->peer);
    }
    pthread_mutex_unlock(&self->lock);
    return answered;
}
