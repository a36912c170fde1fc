/* libFuzzer's bytes, as a control connection to rank 0 of three, which passes messages on. */
#include "core/heartbeat.c" /* for `receive`, which otherwise only its thread calls */

#include <sys/socket.h>
#include <unistd.h>

#include "core/engine.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    nv_engine *engine;
    int pairs[2][2];
    if (nv_engine_new(&engine, 0, 3, true, 60, 1, (nv_tuning){0})) abort();
    nv_heartbeat *heartbeat = &engine->heartbeat;
    for (int i = 0; i < 2; i++)
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pairs[i]) ||
            nv_heartbeat_add(heartbeat, i + 1, i - (size && data[0] & 1 ? 1 : 0), (nv_socket){pairs[i][0], NULL}, 1))
            abort();

    /* The first byte is how many of the rest arrive at a time. */
    nv_connection *connection = heartbeat->connections[0];
    for (size_t at = 1, count; at < size && !connection->ended; at += count) {
        count = NV_MIN(size - at, (size_t)data[0] + 16);
        if (write(pairs[0][1], data + at, count) != (ssize_t)count) abort();
        receive(heartbeat, connection);
    }
    shutdown(pairs[0][1], SHUT_WR);
    while (!connection->ended) receive(heartbeat, connection);
    tick(heartbeat, 61);
    nv_heartbeat_bye(heartbeat);

    /* Python takes these on trust. */
    for (const nv_event *event = engine->events.first; event; event = event->next)
        if (event->rank >= 3 || event->number >= 3 ||
            (event->kind == NV_EVENT_REPORT && !event->length))
            abort();

    nv_engine_free(engine);
    for (int i = 0; i < 4; i++) close(pairs[i / 2][i % 2]);
    return 0;
}
