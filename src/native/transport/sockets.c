#include "transport/sockets.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "transport/wire.h"

/* Enough to take a small frame in one read, and little enough to copy when a large one follows. */
enum { READ_AHEAD = 68 << 10 };
/* A large frame is usually followed by another, whose payload should not be copied twice. */
enum { READ_AHEAD_IN_BULK = 512 };

ssize_t nv_socket_send(nv_socket self, const struct iovec *parts, int count) {
    if (self.tls) return nv_tls_send(self.tls, self.descriptor, parts, count);
    return nv_send(self.descriptor, parts, count);
}

ssize_t nv_socket_receive(nv_socket self, void *to, size_t length) {
    if (self.tls) return nv_tls_receive(self.tls, self.descriptor, to, length);
    return recv(self.descriptor, to, length, 0);
}

const char *nv_socket_error(nv_socket self) {
    return self.tls && nv_tls_problem(self.tls) ? nv_tls_problem(self.tls) : strerror(errno);
}

/* The reader */

void nv_reader_open(nv_reader *self, nv_socket socket) {
    self->socket = socket;
    self->drained = self->in_bulk = false;
    self->start = self->end = 0;
    if (socket.descriptor >= 0) nv_prepare_socket(socket.descriptor);
}

static ssize_t receive(nv_reader *self, void *to, size_t length) {
    if (self->drained) {
        self->drained = false;
        return 0;
    }
    nv_tls *tls = self->socket.tls;
    ssize_t count = nv_socket_receive(self->socket, to, length);
    if (count < 0) return nv_would_block() ? 0 : NV_BROKEN;
    self->drained = (size_t)count < length && !(tls && nv_tls_has_input(tls));
    return count ? count : NV_CLOSED;
}

ssize_t nv_reader_peek(nv_reader *self, const uint8_t **bytes, size_t expected) {
    if (self->start == self->end) {
        size_t wanted = NV_MAX(expected + NV_HEADERS, self->in_bulk ? READ_AHEAD_IN_BULK : READ_AHEAD);
        ssize_t count = receive(self, self->staging, NV_MIN(wanted, sizeof self->staging));
        if (count <= 0) return count;
        self->in_bulk = false;
        self->start = 0;
        self->end = (size_t)count;
    }
    *bytes = self->staging + self->start;
    return (ssize_t)(self->end - self->start);
}

ssize_t nv_reader_read(nv_reader *self, void *to, size_t length) {
    self->in_bulk |= length > READ_AHEAD;
    if (self->start == self->end) return receive(self, to, length);
    length = NV_MIN(length, self->end - self->start);
    memcpy(to, self->staging + self->start, length);
    self->start += length;
    return (ssize_t)length;
}

/* The transport */

typedef struct {
    nv_transport transport;
    nv_reader reader;
} bare_socket;

static nv_reader *reader_of(nv_transport *transport) { return &((bare_socket *)transport)->reader; }

static ssize_t explained(nv_transport *transport, ssize_t count) {
    if (count == NV_BROKEN)
        snprintf(transport->error, sizeof transport->error, "%s",
                 nv_socket_error(reader_of(transport)->socket));
    return count;
}

static ssize_t write_parts(nv_transport *transport, const struct iovec *parts, int count) {
    ssize_t written = nv_socket_send(reader_of(transport)->socket, parts, count);
    if (written < 0) return nv_would_block() ? 0 : explained(transport, NV_BROKEN);
    transport->sent += (uint64_t)written;
    return written;
}

static ssize_t peek(nv_transport *transport, const uint8_t **bytes, size_t expected) {
    return explained(transport, nv_reader_peek(reader_of(transport), bytes, expected));
}

static void consume(nv_transport *transport, size_t length) {
    reader_of(transport)->start += length;
    transport->received += length;
}

static ssize_t read_into(nv_transport *transport, void *to, size_t length) {
    ssize_t count = nv_reader_read(reader_of(transport), to, length);
    if (count > 0) transport->received += (uint64_t)count;
    return explained(transport, count);
}

static int descriptor_of(nv_transport *transport, bool writing) {
    (void)writing;
    return reader_of(transport)->socket.descriptor;
}

nv_transport *nv_bare_socket_new(int descriptor) {
    bare_socket *self = malloc(sizeof *self);
    if (!self) return NULL;
    self->transport = (nv_transport){.write = write_parts, .peek = peek, .read = read_into,
                                     .consume = consume, .descriptor = descriptor_of};
    nv_reader_open(&self->reader, (nv_socket){descriptor, NULL});
    return &self->transport;
}
