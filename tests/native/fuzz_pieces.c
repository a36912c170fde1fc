/* libFuzzer's bytes, as what comes over the wires of a link that has things of its own to send. */
#include "transport/wires.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static uint8_t outgoing[1 << 20];

static int recall(void *owner, uint64_t position, uint64_t end, struct iovec *parts, int count) {
    const nv_transport *transport = owner;
    if (position < transport->confirmed || end > sizeof outgoing || position >= end || !count) abort();
    parts[0] = (struct iovec){outgoing + position, end - position};
    return 1;
}

static void dial(nv_transport *transport, int wire, int pair[2]) {
    int last[2] = {pair[0], pair[1]};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair)) abort();
    nv_wires_set(transport, wire, (nv_socket){pair[0], NULL});
    for (int i = 0; i < 2 && last[0] >= 0; i++) close(last[i]);
}

/* Returns whether the link has held. */
static bool drain(nv_transport *transport, bool peeks) {
    for (uint8_t to[40];;) {
        const uint8_t *bytes;
        uint64_t before = transport->received;
        ssize_t count = peeks ? transport->peek(transport, &bytes, 0)
                              : transport->read(transport, to, sizeof to);
        if (count <= 0) return !count;
        if (peeks) {
            memcpy(to, bytes, (size_t)(count = NV_MIN(count, (ssize_t)sizeof to)));
            transport->consume(transport, (size_t)count);
        }
        if (transport->received != before + (uint64_t)count) abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!size) return 0;
    int wires = 1 + data[0] % 3, pairs[3][2] = {{-1, -1}, {-1, -1}, {-1, -1}};
    nv_transport *transport = nv_wires_new(wires);
    transport->recall = recall;
    transport->owner = transport;
    for (int wire = 0; wire < wires; wire++) dial(transport, wire, pairs[wire]);

    /* Each step is a byte for the wire and the action, a byte for a length, and what arrives. */
    size_t taken = 0, offered = 0;
    bool holds = true;
    for (size_t at = 1; holds && at + 2 <= size;) {
        int wire = (data[at] & 3) % wires, action = data[at] >> 2 & 7, peeks = data[at] >> 7;
        size_t length = data[at + 1];
        at += 2;
        if (action == 0) {
            offered = NV_MIN(offered + length * length, sizeof outgoing);
        } else if (action == 1) {
            dial(transport, wire, pairs[wire]);
        } else if (action == 2) {
            transport->tick(transport, 0.4);
        } else if (action == 3) {
            shutdown(pairs[wire][1], SHUT_RDWR);
        } else {
            length = NV_MIN(length, size - at);
            send(pairs[wire][1], data + at, length, MSG_NOSIGNAL);
            at += length;
        }
        holds = drain(transport, peeks);
        struct iovec rest = {outgoing + taken, offered - taken};
        ssize_t written = holds ? transport->write(transport, &rest, 1) : 0;
        if (written < 0 || (taken += (size_t)written) > offered) abort();
    }
    nv_transport_free(transport);
    for (int i = 0; i < 2 * wires; i++) close(pairs[i / 2][i % 2]);
    return 0;
}
