/* The buffer pool. Freed buffers are kept for the next call of the same size, because
 * faulting in fresh pages costs more than receiving into them. Safe from any thread. */
#ifndef NV_BUFFER_POOL_H
#define NV_BUFFER_POOL_H

#include "transport/system.h"

enum { NV_POOL_SLOTS = 32 };

typedef struct {
    uint8_t *bytes;
    size_t length;
} nv_buffer;

typedef struct {
    double least_bytes, total_bytes, seconds; /* which buffers are kept, how much, and how long */
} nv_pool_limits;

typedef struct {
    nv_pool_limits limits;
    pthread_mutex_t lock; /* owns the rest. Taken with trylock, so a forked child cannot hang */
    bool closed;
    int count;
    size_t bytes;
    struct {
        nv_buffer buffer;
        double since;
    } kept[NV_POOL_SLOTS]; /* oldest first */
} nv_buffer_pool;

/* `bytes` is NULL only if there is no memory. */
nv_buffer nv_allocate(nv_buffer_pool *pool, size_t length);
void nv_release(nv_buffer_pool *pool, nv_buffer buffer);
void nv_pool_expire(nv_buffer_pool *pool);
/* Frees them all, and keeps no more. Not in a forked child. */
void nv_pool_close(nv_buffer_pool *pool);

#endif
