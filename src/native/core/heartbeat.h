/* The control connections, in a thread of their own, so that neither the GIL nor a long transfer
 * delays a heartbeat. wire/heartbeat.py does the same in Python.
 *
 * With JACCL they form a star, and its hub passes on heartbeats and WAKE messages between cabled
 * ranks. */
#ifndef NV_HEARTBEAT_H
#define NV_HEARTBEAT_H

#include "core/events.h"

#include <stdatomic.h>

#include "transport/sockets.h"
#include "transport/wire.h"

/* What the data thread and this thread know of one peer. */
typedef struct {
    _Atomic uint64_t sent;    /* by this rank */
    _Atomic uint64_t claimed; /* the most that the peer says it has sent */
    atomic_bool cabled;       /* it has cables, which bring no control connection with them */
    atomic_bool muted;
    atomic_bool has_said_bye;
    atomic_bool is_awaited; /* it has hung up, and its grace lasts; the link's mender ends that */
    atomic_bool gone; /* it is lost, and has ended a connection, so nothing is to be waited for */

    /* The heartbeat's lock owns the rest. */
    bool lost, sent_bye;
    bool has_hung_up; /* and has not been heard from since its grace ran out */
    int hang_up;      /* the errno, or 0 for an end of file */
} nv_peer;

typedef struct {
    uint8_t *bytes;
    size_t length, capacity;
} nv_bytes;

typedef struct nv_connection nv_connection;

typedef struct {
    int rank, size;
    double timeout;
    nv_events *events;
    const nv_waker *data_thread;
    nv_peer *peers;
    nv_waker waker;
    pthread_t thread;
    bool running;

    pthread_mutex_t lock; /* owns the rest; may be taken with the engine's lock held */
    double interval;
    bool stopping;
    nv_connection **connections;
    int count;
    uint64_t *latest; /* per origin, the number of its last report or alarm */
    nv_bytes history; /* the recent reports and alarms */
} nv_heartbeat;

/* These return 0 or an errno. nv_heartbeat_init needs nv_heartbeat_clear even if it fails. */
int nv_heartbeat_init(nv_heartbeat *self, int rank, int size, double timeout, double interval,
                      nv_events *events, const nv_waker *data_thread);
/* Replaces the wire's last connection, if any, even with a descriptor of -1. A `wire` of -1 stands
 * for one that nobody dials again. */
int nv_heartbeat_add(nv_heartbeat *self, int peer, int wire, nv_socket socket, double interval);
int nv_heartbeat_start(nv_heartbeat *self);
void nv_heartbeat_stop(nv_heartbeat *self);
void nv_heartbeat_clear(nv_heartbeat *self);

void nv_heartbeat_report(nv_heartbeat *self, int suspect, nv_reason reason, const char *detail);
/* The timeout, and more while a wire may be resuming. It needs no lock. */
double nv_heartbeat_patience(const nv_heartbeat *self, int peer);
/* Ends the grace of a peer that has hung up. */
void nv_heartbeat_stop_awaiting(nv_heartbeat *self, int peer);
/* Whether a wire's control connection has ended. */
bool nv_heartbeat_has_ended(nv_heartbeat *self, int peer, int wire);
void nv_heartbeat_alarm(nv_heartbeat *self, const uint8_t *notice, size_t length);
/* Wakes a peer whose cables have to be polled. */
void nv_heartbeat_wake_peer(nv_heartbeat *self, int peer);
/* Whether heartbeats and WAKE messages can still pass between this rank and a peer. */
bool nv_heartbeat_reaches(nv_heartbeat *self, int peer);
/* Says goodbye everywhere. Returns whether all who still can have answered. */
bool nv_heartbeat_bye(nv_heartbeat *self);

#endif
