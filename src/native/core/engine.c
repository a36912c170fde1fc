#include "core/engine.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/executor.h"
#include "core/receive.h"
#include "core/send.h"
#include "transport/wires.h"

static bool send_pass(nv_engine *engine) {
    bool moved = nv_run_ops(engine), written = false;
    for (int i = 0; i < engine->attached_count; i++)
        written |= nv_channel_write(engine, engine->attached[i]);
    if (written) nv_run_ops(engine);
    return moved || written;
}

/* One bounded turn of everything. Returns whether anything moved. Only callers are `patient`, so
 * whatever they leave unread, the thread reads before it sleeps. */
static bool full_pass(nv_engine *engine, bool patient) {
    bool moved = false;
    for (int i = 0; i < engine->attached_count; i++)
        moved |= nv_channel_read(engine, engine->attached[i], patient);
    return send_pass(engine) || moved;
}

static bool has_output(const nv_engine *engine) {
    for (int i = 0; i < engine->attached_count; i++)
        if (nv_channel_has_output(engine->attached[i]) &&
            nv_channel_usable(engine, engine->attached[i]))
            return true;
    return false;
}

static bool holds_input(const nv_engine *engine) {
    for (int i = 0; i < engine->attached_count; i++)
        if (engine->attached[i]->was_cut_short) return true;
    return false;
}

/* Callers */

void nv_engine_enter(nv_engine *engine) {
    if (!pthread_mutex_trylock(&engine->lock)) return;
    engine->callers++;
    pthread_mutex_lock(&engine->lock);
    engine->callers--;
}

static void wake_thread(nv_engine *engine) {
    if (engine->sleep != NV_AWAKE) nv_wake(engine->waker.write_end, 0);
    engine->sleep = NV_AWAKE;
}

/* Releases the lock. It first wakes the thread if that now waits for the wrong thing: it stands by
 * while an operation needs it, or watches sockets that callers should have or that have changed. */
static void release_lock(nv_engine *engine) {
    bool watch_is_stale = engine->hides_input || engine->polled || !engine->framed ||
                          nv_list_first(&engine->runnable) || has_output(engine) ||
                          holds_input(engine);
    if (engine->sleep == NV_STANDING_BY ? engine->delegated : !engine->delegated || watch_is_stale)
        wake_thread(engine);
    pthread_mutex_unlock(&engine->lock);
}

void nv_engine_leave(nv_engine *engine) {
    if (send_pass(engine) && engine->polled) engine->moved_at = nv_now();
    release_lock(engine);
}

/* Whether this is a collective that nobody has begun to wait for. */
static bool is_unattended(const nv_op *op) {
    return op && op->expected && op->call.length && !op->delegated;
}

void nv_engine_leave_started(nv_engine *engine, const nv_op *op) {
    /* The first wait sends them all, or else the thread does when its standby ends. */
    nv_node *previous = op->done ? NULL : nv_list_before(&engine->ops, &op->in_engine);
    if (is_unattended(op) && is_unattended(NV_ITEM(previous, nv_op, in_engine)))
        release_lock(engine);
    else
        nv_engine_leave(engine);
}

void nv_engine_poll(nv_engine *engine, nv_op *op, bool any) {
    const nv_tuning *tuning = &engine->tuning;
    nv_engine_enter(engine);
    double now = nv_now(), started_at = now, moved_at = now;
    double patience = engine->spin_is_futile ? 0 : tuning->caller_spin;
    uint64_t ended = engine->ended;
    while (!op->done && op->supplied && !nv_is_large(engine, op)) {
        bool moved = full_pass(engine, true);
        now = nv_now();
        if (moved) engine->moved_at = moved_at = now;
        if (op->done || (any && engine->ended != ended) || now - started_at > tuning->caller_limit)
            break;
        if (moved) continue;
        if (now - moved_at >= patience) {
            engine->spin_is_futile = true;
            break;
        }
        pthread_mutex_unlock(&engine->lock);
        nv_relax();
        nv_engine_enter(engine);
    }
    engine->standby_until = now + tuning->standby;
    release_lock(engine);
}

/* The thread */

static void check_stall(nv_engine *engine, nv_channel *channel, double elapsed) {
    const nv_transport *transport = channel->transport;
    /* Data is overdue if a heartbeat has counted it. Without heartbeats, probes are due. */
    bool owed = transport->received < engine->heartbeat.peers[channel->link].claimed ||
                (transport->probe && !nv_heartbeat_reaches(&engine->heartbeat, channel->link));
    if (!owed || transport->received != channel->stalled_at) {
        channel->stalled_at = transport->received;
        channel->stalled_for = channel->stall_limit = 0;
        return;
    }
    double patience = nv_heartbeat_patience(&engine->heartbeat, channel->link);
    channel->stall_limit = NV_MAX(channel->stall_limit, patience);
    if ((channel->stalled_for += elapsed) > channel->stall_limit)
        nv_channel_fail(engine, channel, NV_LOST_STALLED, transport->probe ? transport->error : "");
}

/* Returns whether some peer has no way to wake this thread. */
static bool tick(nv_engine *engine, double elapsed) {
    bool unreachable = false;
    nv_pool_expire(&engine->pool);
    for (int i = 0; i < engine->attached_count; i++) {
        nv_channel *channel = engine->attached[i];
        nv_transport *transport = channel->transport;
        if (transport->tick && nv_channel_usable(engine, channel)) {
            if (channel->received_end) transport->flushed(transport);
            transport->tick(transport, elapsed);
            nv_channel_write(engine, channel);
            nv_channel_tell_news(engine, channel);
            /* No connection's end counts after a goodbye, even if the stream was cut short. */
            if (engine->heartbeat.peers[channel->link].has_said_bye && !channel->received_end &&
                nv_wires_are_quiet(transport))
                nv_channel_fail(engine, channel, NV_LOST_CLOSED, "");
        }
        if (channel->lost || channel->received_end) continue;
        if (transport->probe && !channel->sent_end && nv_channel_usable(engine, channel)) {
            transport->probe(transport);
            engine->heartbeat.peers[channel->link].sent = transport->sent;
        }
        if (nv_is_polled(transport))
            unreachable |= !nv_heartbeat_reaches(&engine->heartbeat, channel->link);
        check_stall(engine, channel, elapsed);
    }
    return unreachable;
}

/* Adds a channel's descriptors to the `count` that are watched. Returns whether to wait at all. */
static bool watch(nv_engine *engine, nv_channel *channel, int *count) {
    nv_transport *transport = channel->transport;
    struct pollfd *watched = engine->watched;
    bool reading = !channel->received_end && !channel->has_early_input;
    bool writing = channel->first_out;
    if (nv_is_polled(transport) || !nv_channel_usable(engine, channel)) return true;
    if (transport->watch) {
        transport->watch(transport, watched + *count, reading);
        *count += transport->wires;
        return true;
    }
    if (!reading && !writing) return true;
    if (transport->arm) channel->armed_at = *count;
    if (reading || transport->arm)
        watched[(*count)++] = (struct pollfd){transport->descriptor(transport, false), POLLIN, 0};
    if (transport->arm) return transport->arm(transport, reading, writing);
    if (writing)
        watched[(*count)++] = (struct pollfd){transport->descriptor(transport, true), POLLOUT, 0};
    return true;
}

static void disarm_all(nv_engine *engine) {
    for (int i = 0; i < engine->attached_count; i++) {
        nv_channel *channel = engine->attached[i];
        if (!channel->armed_at) continue;
        channel->transport->disarm(channel->transport, engine->watched[channel->armed_at].revents);
        channel->armed_at = 0;
    }
}

/* Returns whether it was woken. On standby it leaves the sockets to a caller: if the thread watched
 * them too, each frame would wake it for nothing. */
static bool wait_for_work(nv_engine *engine, bool standby, double seconds) {
    if (engine->watched_room < engine->descriptors) {
        struct pollfd *grown = realloc(engine->watched, sizeof *grown * (size_t)engine->descriptors);
        if (grown) engine->watched = grown, engine->watched_room = engine->descriptors;
        else nv_emit_no_memory(&engine->events, engine->rank), standby = true;
    }
    struct pollfd *watched = engine->watched;
    watched[0] = (struct pollfd){engine->waker.read_end, POLLIN, 0};
    int count = 1;
    for (int i = 0; !standby && i < engine->attached_count; i++)
        if (!watch(engine, engine->attached[i], &count)) seconds = 0;
    engine->sleep = standby ? NV_STANDING_BY : NV_WATCHING;
    pthread_mutex_unlock(&engine->lock);
    poll(watched, (nfds_t)count, nv_milliseconds(seconds));
    if (watched[0].revents) nv_waker_drain(&engine->waker);
    pthread_mutex_lock(&engine->lock);
    engine->sleep = NV_AWAKE;
    disarm_all(engine);
    return watched[0].revents;
}

static void yield_to_callers(nv_engine *engine, bool idle) {
    if (!idle && !engine->callers) return;
    pthread_mutex_unlock(&engine->lock);
    nv_relax();
    for (int tries = 0; engine->callers && tries < 1000; tries++) nv_relax();
    pthread_mutex_lock(&engine->lock);
}

static void *run(void *argument) {
    nv_engine *engine = argument;
    const nv_tuning *tuning = &engine->tuning;
    double last_tick = nv_now(), woken_at = 0;
    bool unreachable = false;
    pthread_mutex_lock(&engine->lock);
    while (!engine->stopped) {
        bool moved = full_pass(engine, false);
        double now = nv_now();
        if (moved) engine->moved_at = now;
        if (now >= last_tick + engine->interval) {
            unreachable = tick(engine, NV_MIN(now - last_tick, 2 * engine->interval));
            last_tick = now;
            moved |= nv_list_first(&engine->runnable) != NULL;
        }
        double idle = now - NV_MAX(engine->moved_at, woken_at);
        double spin = engine->delegated ? tuning->thread_spin : 0;
        if (engine->polled) spin = tuning->rdma_spin;
        bool standby = !engine->delegated && now < engine->standby_until;
        if (moved || (!standby && idle < spin)) {
            yield_to_callers(engine, !moved);
            continue;
        }
        double seconds = standby ? tuning->standby : last_tick + engine->interval - now;
        if (engine->polled && !standby) {
            /* WAKE is only a shortcut, and none comes when a full cable has room again. */
            bool must_poll = has_output(engine) || (unreachable && engine->delegated);
            seconds = NV_MIN(seconds, must_poll ? tuning->rdma_spin / 2 : idle);
        }
        if (wait_for_work(engine, standby, seconds)) woken_at = nv_now();
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* Life cycle */

int nv_engine_new(nv_engine **result, int rank, int size, bool framed, double timeout,
                  double interval, nv_tuning tuning) {
    nv_engine *engine = *result = malloc(sizeof *engine);
    if (!engine) return ENOMEM;
    *engine = (nv_engine){.rank = rank, .size = size, .framed = framed, .tuning = tuning,
                          .process = getpid(), .pool.limits = tuning.pool,
                          .interval = interval, .waker = {-1, -1}, .events.waker = {-1, -1}};
    nv_list_init(&engine->ops);
    nv_list_init(&engine->runnable);
    nv_list_init(&engine->strands);
    pthread_mutex_init(&engine->lock, NULL);
    pthread_mutex_init(&engine->events.lock, NULL);
    pthread_mutex_init(&engine->pool.lock, NULL);
    int error = nv_heartbeat_init(&engine->heartbeat, rank, size, timeout, interval,
                                  &engine->events, &engine->waker);
    engine->channels = calloc((size_t)size, sizeof *engine->channels);
    engine->attached = calloc((size_t)size, sizeof *engine->attached);
    engine->latest_notice = calloc((size_t)size, sizeof *engine->latest_notice);
    engine->watched = calloc(1, sizeof *engine->watched);
    engine->watched_room = engine->descriptors = 1;
    if (!engine->channels || !engine->attached || !engine->latest_notice || !engine->watched ||
        !nv_table_init(&engine->topics) || !nv_table_init(&engine->paused_tags))
        return ENOMEM;
    for (int link = 0; link < size; link++) {
        nv_channel *channel = &engine->channels[link];
        channel->link = link;
        for (int limit = 0; limit < NV_QUEUE_LIMITS; limit++)
            nv_list_init(&channel->waiting[limit]);
        nv_list_init(&channel->senders);
        nv_list_init(&channel->receivers);
    }
    if (!error) error = nv_waker_open(&engine->waker);
    return error ? error : nv_waker_open(&engine->events.waker);
}

bool nv_is_inherited(const nv_engine *engine) { return engine->process != getpid(); }

int nv_engine_attach(nv_engine *engine, int link, nv_transport *transport, bool owned,
                     bool founding, double interval) {
    nv_engine_enter(engine);
    nv_channel *channel = &engine->channels[link];
    int error = channel->transport || engine->stopped ? EINVAL : 0;
    if (!error && !(channel->in = calloc(1, sizeof *channel->in))) error = ENOMEM;
    if (!error) {
        channel->transport = transport;
        channel->owns_transport = owned;
        channel->founding = founding;
        engine->attached[engine->attached_count++] = channel;
        transport->recall = nv_channel_recall;
        transport->owner = channel;
        engine->polled |= nv_is_polled(transport);
        engine->descriptors += transport->watch ? transport->wires : 2;
        engine->interval = NV_MIN(engine->interval, interval);
        engine->heartbeat.peers[link].cabled = nv_is_polled(transport);
        wake_thread(engine);
    }
    nv_engine_leave(engine);
    return error;
}

int nv_engine_set_wire(nv_engine *engine, int link, int wire, nv_socket data, nv_socket control) {
    nv_engine_enter(engine);
    nv_transport *transport = engine->channels[link].transport;
    int error = transport && wire >= 0 && wire < transport->wires ? 0 : EINVAL;
    if (!error) error = nv_heartbeat_add(&engine->heartbeat, link, wire, control, engine->interval);
    if (!error) {
        nv_wires_set(transport, wire, data);
        engine->hides_input |= data.tls != NULL;
        wake_thread(engine);
    }
    nv_engine_leave(engine);
    return error;
}

int nv_engine_run(nv_engine *engine) {
    int error = nv_start_thread(&engine->thread, run, engine);
    engine->running = !error;
    return error || !engine->framed ? error : nv_heartbeat_start(&engine->heartbeat);
}

void nv_engine_stop(nv_engine *engine) {
    nv_engine_enter(engine);
    engine->stopped = true;
    wake_thread(engine);
    pthread_mutex_unlock(&engine->lock);
    if (engine->running) pthread_join(engine->thread, NULL);
    engine->running = false;
    nv_heartbeat_stop(&engine->heartbeat);

    nv_engine_enter(engine);
    for (int link = 0; engine->channels && link < engine->size; link++) {
        nv_channel *channel = &engine->channels[link];
        nv_channel_clear_output(engine, channel);
        nv_channel_clear_input(channel);
        if (channel->owns_transport) nv_transport_free(channel->transport);
        channel->transport = NULL;
        channel->owns_transport = false;
        channel->lost = channel->sent_end = true;
    }
    engine->attached_count = 0;
    nv_drop_everything(engine);
    nv_pool_close(&engine->pool);
    nv_waker_close(&engine->waker);
    pthread_mutex_unlock(&engine->lock);

    pthread_mutex_lock(&engine->events.lock);
    nv_waker_close(&engine->events.waker);
    pthread_mutex_unlock(&engine->events.lock);
}

void nv_engine_free(nv_engine *engine) {
    nv_engine_stop(engine);
    nv_heartbeat_clear(&engine->heartbeat);
    for (nv_event *event = engine->events.first, *next; event; event = next) {
        next = event->next;
        free(event);
    }
    pthread_mutex_destroy(&engine->pool.lock);
    pthread_mutex_destroy(&engine->events.lock);
    pthread_mutex_destroy(&engine->lock);
    free(engine->topics.buckets);
    free(engine->paused_tags.buckets);
    free(engine->watched);
    for (nv_piece *notice = engine->early_notices, *next; notice; notice = next) {
        next = notice->next;
        free(notice);
    }
    free(engine->latest_notice);
    free(engine->attached);
    free(engine->channels);
    free(engine);
}
