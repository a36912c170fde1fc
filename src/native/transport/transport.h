/* An ordered, non-blocking byte stream to one peer: over sockets, shared memory or RDMA cables.
 *
 * The engine calls these with its lock held, from its own thread or from a caller's. After a
 * negative return it makes no further call. */
#ifndef NV_TRANSPORT_H
#define NV_TRANSPORT_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/types.h>
#include <sys/uio.h>

/* The name of a PyCapsule that passes an nv_transport to the engine. */
#define NV_TRANSPORT_CAPSULE "nuvec.transport"

enum { NV_BROKEN = -1, NV_CLOSED = -2 };

typedef struct nv_transport nv_transport;

struct nv_transport {
    /* Each of these three returns a count of bytes, 0 if it would have to wait, NV_CLOSED at the
     * end of the stream, or NV_BROKEN with the cause in `error`. */

    /* Takes a prefix of `parts`. What it took goes out with no further call, and the next call
     * offers the rest again, unchanged. */
    ssize_t (*write)(nv_transport *self, const struct iovec *parts, int count);
    /* Points at bytes that have arrived, which stay valid until the next peek or read. `expected`
     * is a hint: the engine will consume about that many before it next wants to `read`. */
    ssize_t (*peek)(nv_transport *self, const uint8_t **bytes, size_t expected);
    /* Consumes up to `length` bytes into `to`. */
    ssize_t (*read)(nv_transport *self, void *to, size_t length);

    /* Consumes a prefix of what the last peek showed. */
    void (*consume)(nv_transport *self, size_t length);
    /* The descriptor to wait on before the next write, or the next peek. NULL for a transport that
     * has to be polled: the peer's engine is then woken over the side channel. */
    int (*descriptor)(nv_transport *self, bool writing);
    /* Whether closing now would lose nothing that write took. May be NULL. */
    bool (*flushed)(nv_transport *self);
    /* Called once per heartbeat, to send something down every cable. May be NULL. */
    void (*probe)(nv_transport *self);

    /* Bytes or messages, probes included. Heartbeats carry `sent`, and the link counts as lost if
     * the peer's `received` stays put below it for the whole timeout. */
    uint64_t sent, received;
    /* Says which port or cable, and what went wrong. */
    char error[160];
    /* How many full frames it can send side by side with the first. */
    int more_frames;

    /* Only for a transport whose descriptor becomes readable when asked to, for reading and
     * writing alike. `arm` asks, and returns false if there is no need to wait. `disarm` follows
     * every `arm`, and says whether the descriptor was found readable. */
    bool (*arm)(nv_transport *self, bool reading, bool writing);
    void (*disarm)(nv_transport *self, bool readable);
    /* Only for a transport whose bytes cost nothing to leave where they are: how many have arrived
     * and are not consumed. */
    size_t (*unread)(nv_transport *self);

    /* Only for a transport over several wires, which may have to send bytes again. The engine keeps
     * what `write` has taken, until it is `confirmed`. */
    uint64_t confirmed;
    /* The engine's. Points at the stream from a position that is not confirmed, to at most `end`.
     * Returns how many of the `count` parts it has filled. */
    int (*recall)(void *owner, uint64_t position, uint64_t end, struct iovec *parts, int count);
    void *owner;
    /* In place of `descriptor`: fills in one entry for each of its `wires`. */
    void (*watch)(nv_transport *self, struct pollfd *watched, bool reading);
    int wires;
    /* Called once per heartbeat. */
    void (*tick)(nv_transport *self, double elapsed);
    bool has_own_output; /* it needs a call of `write`, if only with no parts */
    bool has_news;       /* a wire has ended, fallen silent or spoken again; the engine clears it */

    /* Frees what it holds besides its own allocation. May be NULL. */
    void (*release)(nv_transport *self);
};

static inline void nv_transport_free(nv_transport *transport) {
    if (transport->release) transport->release(transport);
    free(transport);
}

#endif
