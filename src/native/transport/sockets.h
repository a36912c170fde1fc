/* Connected sockets, with or without TLS, and a transport that is one of them and no more. */
#ifndef NV_SOCKETS_H
#define NV_SOCKETS_H

#include "transport/system.h"

#include "transport/tls.h"
#include "transport/transport.h"
#include "transport/wire.h"

/* A borrowed connection. */
typedef struct {
    int descriptor;
    nv_tls *tls; /* NULL if it is not encrypted */
} nv_socket;

/* These are nv_send and recv, or their counterparts in tls.h. */
ssize_t nv_socket_send(nv_socket self, const struct iovec *parts, int count);
ssize_t nv_socket_receive(nv_socket self, void *to, size_t length);
/* Why one of them has just failed. */
const char *nv_socket_error(nv_socket self);

enum { NV_HEADERS = sizeof(nv_piece_header) + sizeof(nv_header) };

/* Reads ahead on a socket, so that a header and what follows it take one system call. */
typedef struct {
    nv_socket socket;
    bool drained;      /* the last read came up short, so the one right after it is skipped */
    bool in_bulk;      /* a large payload has gone straight to its place since the last peek */
    size_t start, end; /* of what is staged. To consume bytes is to add to `start` */
    uint8_t staging[NV_MAX_PAYLOAD + NV_HEADERS];
} nv_reader;

void nv_reader_open(nv_reader *self, nv_socket socket);
/* As a transport's, except that errno has the cause of NV_BROKEN. */
ssize_t nv_reader_peek(nv_reader *self, const uint8_t **bytes, size_t expected);
ssize_t nv_reader_read(nv_reader *self, void *to, size_t length);

/* The stream is the socket's own, as on MLX's wire. Release the result with nv_transport_free.
 * NULL if out of memory. */
nv_transport *nv_bare_socket_new(int descriptor);

#endif
