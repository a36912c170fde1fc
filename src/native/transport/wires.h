/* A transport over whichever of a link's wires work. It cuts the stream into pieces, which
 * schedule.h deals out, and puts the peer's together again. engines/stream/wires.py is the same in
 * Python.
 *
 * A connection that ends is no error here. The heartbeat decides when the link is lost. */
#ifndef NV_WIRES_H
#define NV_WIRES_H

#include "transport/sockets.h"

/* As WireState in net/mending.py. */
typedef enum { NV_WIRE_DOWN, NV_WIRE_SILENT, NV_WIRE_UP } nv_wire_state;

typedef struct {
    nv_wire_state state;
    double rate, round_trip; /* 0 until they are measured */
    uint64_t bytes_sent, bytes_received;
} nv_wire_report;

/* All its wires are down at first. Release it with nv_transport_free. NULL if out of memory. */
nv_transport *nv_wires_new(int count);
/* Gives a wire a new connection, or none if the descriptor is -1, and lets go of its last. */
void nv_wires_set(nv_transport *transport, int wire, nv_socket socket);
nv_wire_report nv_wires_report(const nv_transport *transport, int wire);
/* Whether none is up. */
bool nv_wires_are_quiet(const nv_transport *transport);

#endif
