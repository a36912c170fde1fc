#include "core/buffer_pool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Blocks from this size are mapped, as glibc would do. macOS's free would keep them resident. */
enum { HUGE_PAGE = 2 << 20, LEAST_MAPPED = 32 << 20 };

static void *fresh(size_t length) {
    if (length < 2 * HUGE_PAGE) return malloc(length ? length : 1);
    void *memory;
    if (length >= LEAST_MAPPED) {
        memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
        if (memory == MAP_FAILED) return NULL;
    } else if (posix_memalign(&memory, HUGE_PAGE, length)) {
        return NULL;
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, length, MADV_HUGEPAGE);
#endif
    return memory;
}

static void give_back(nv_buffer buffer) {
    if (buffer.bytes && buffer.length >= LEAST_MAPPED)
        munmap(buffer.bytes, buffer.length);
    else
        free(buffer.bytes);
}

static bool enter_for(nv_buffer_pool *pool, size_t length) {
    return (double)length >= pool->limits.least_bytes &&
           (double)length <= pool->limits.total_bytes && !pthread_mutex_trylock(&pool->lock);
}

static nv_buffer take(nv_buffer_pool *pool, int slot) {
    nv_buffer buffer = pool->kept[slot].buffer;
    size_t later = (size_t)(--pool->count - slot);
    memmove(pool->kept + slot, pool->kept + slot + 1, later * sizeof *pool->kept);
    pool->bytes -= buffer.length;
    return buffer;
}

nv_buffer nv_allocate(nv_buffer_pool *pool, size_t length) {
    nv_buffer buffer = {0};
    if (enter_for(pool, length)) {
        /* The newest first: it may still be in cache. */
        for (int slot = pool->count - 1; slot >= 0 && !buffer.bytes; slot--)
            if (pool->kept[slot].buffer.length == length) buffer = take(pool, slot);
        pthread_mutex_unlock(&pool->lock);
    }
    return buffer.bytes ? buffer : (nv_buffer){fresh(length), length};
}

static void keep(nv_buffer_pool *pool, nv_buffer buffer) {
    while (pool->count == NV_POOL_SLOTS ||
           (double)(pool->bytes + buffer.length) > pool->limits.total_bytes)
        give_back(take(pool, 0));
    pool->kept[pool->count].buffer = buffer;
    pool->kept[pool->count++].since = nv_now();
    pool->bytes += buffer.length;
}

void nv_release(nv_buffer_pool *pool, nv_buffer buffer) {
    bool kept = false;
    if (buffer.bytes && enter_for(pool, buffer.length)) {
        if ((kept = !pool->closed)) keep(pool, buffer);
        pthread_mutex_unlock(&pool->lock);
    }
    if (!kept) give_back(buffer);
}

static void free_until(nv_buffer_pool *pool, double time) {
    while (pool->count && pool->kept[0].since <= time) give_back(take(pool, 0));
}

void nv_pool_expire(nv_buffer_pool *pool) {
    if (pthread_mutex_trylock(&pool->lock)) return;
    free_until(pool, nv_now() - pool->limits.seconds);
    pthread_mutex_unlock(&pool->lock);
}

void nv_pool_close(nv_buffer_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->closed = true;
    free_until(pool, nv_now());
    pthread_mutex_unlock(&pool->lock);
}
