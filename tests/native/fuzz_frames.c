/* libFuzzer's bytes, as a data link to a rank that waits for a sum and for a message. */
#include "core/engine.h"

#include <stdlib.h>
#include <string.h>

#include "core/executor.h"
#include "core/receive.h"
#include "core/send.h"
#include "core/topics.h"

typedef struct {
    nv_transport transport;
    const uint8_t *data;
    size_t left, piece;
} feed;

static ssize_t swallow(nv_transport *self, const struct iovec *parts, int count) {
    (void)self, (void)count;
    return (ssize_t)parts[0].iov_len;
}

static ssize_t peek(nv_transport *transport, const uint8_t **bytes, size_t expected) {
    feed *self = (feed *)transport;
    (void)expected;
    *bytes = self->data;
    return self->left ? (ssize_t)NV_MIN(self->left, self->piece) : NV_CLOSED;
}

static void consume(nv_transport *transport, size_t length) {
    ((feed *)transport)->data += length;
    ((feed *)transport)->left -= length;
}

static ssize_t read_into(nv_transport *transport, void *to, size_t length) {
    const uint8_t *bytes;
    ssize_t count = peek(transport, &bytes, length);
    if (count < 0) return count;
    length = NV_MIN(length, (size_t)count);
    memcpy(to, bytes, length);
    consume(transport, length);
    return (ssize_t)length;
}

static size_t unread(nv_transport *transport) { return ((feed *)transport)->left; }

static int no_descriptor(nv_transport *self, bool writing) {
    (void)self, (void)writing;
    return -1;
}

#define NONE {-1, 0}
#define PLAIN {1, 1, 1}, NV_NO_CONVERSION, NV_WHOLE
static const nv_move sum[] = {
    {NV_SEND, 64, 1, 0, {NV_INPUT, 0}, NONE, NONE, NV_NOTHING, 0, PLAIN},
    {NV_RECEIVE, 64, 1, 0, NONE, {NV_OUTPUT, 0}, {NV_INPUT, 0}, 0, 0, PLAIN},
    {NV_RECEIVE, 64, 1, 1, NONE, {NV_SCRATCH, 0}, NONE, 1, 0, PLAIN},
    {NV_RECEIVE, NV_WHOLE, 1, 2, NONE, {NV_SIZED, 0}, NONE, NV_NOTHING, 0, PLAIN},
    {NV_SEND, NV_WHOLE, 1, 1, {NV_SIZED, 0}, NONE, NONE, 3, 0, PLAIN},
};

static void run_until_idle(nv_engine *engine, nv_channel *channel, bool patient) {
    while (nv_channel_read(engine, channel, patient) + nv_run_ops(engine) +
           nv_channel_write(engine, channel))
        continue;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    nv_engine *engine;
    nv_program program;
    nv_tuning tuning = {.forward_bytes = 16, .batch_bytes = NV_MAX_PAYLOAD};
    if (nv_engine_new(&engine, 0, 2, true, 60, 1, tuning) ||
        nv_program_init(&program, sum, sizeof sum, 2, NV_SUM, NV_F64))
        abort();
    feed link = {{.write = swallow, .peek = peek, .read = read_into, .consume = consume,
                  .descriptor = no_descriptor, .unread = unread},
                 data + 2, size - 2, (size_t)data[0] + 1};
    nv_engine_attach(engine, 1, &link.transport, false, true, 1);

    /* Two on one topic, so that frames are kept for the second. */
    const uint8_t topic[NV_TOPIC_BYTES] = {0}, *tag = topic;
    nv_pause(engine, tag, data[1] & 16);
    nv_op *ops[2];
    uint8_t *input = calloc(1, 64), *output = malloc(64);
    for (int i = 0; i < 2; i++) {
        nv_buffer call = {(uint8_t *)"c", data[1] & 1};
        ops[i] = nv_op_new(&program, (uint64_t)i + 1, topic, call, call, NV_UNLIMITED);
        nv_buffer from = {input, 64}, to = {output, 64};
        if (!nv_enqueue(engine, ops[i], data[1] & (2 << i) ? NULL : &from, &to)) abort();
    }
    nv_channel *channel = &engine->channels[1];
    run_until_idle(engine, channel, data[0] & 1);
    if (data[1] & 8) nv_discard(engine, tag, channel, data[1] >> 6, 2);
    nv_pause(engine, tag, false);
    run_until_idle(engine, channel, data[0] & 2);
    if (data[1] & 32 && !ops[0]->done) nv_retire(engine, ops[0]);
    run_until_idle(engine, channel, false);

    nv_engine_free(engine);
    for (int i = 0; i < 2; i++) nv_op_free(ops[i]);
    nv_program_clear(&program);
    free(input);
    free(output);
    return 0;
}
