/* Matches frames with operations: rules 1, 3, 5 and 6 of engines/base.py.
 * engines/stream/topics.py does the same in Python. */
#ifndef NV_TOPICS_H
#define NV_TOPICS_H

#include "core/state.h"

/* Puts an operation last in its topic. Returns false if out of memory. */
bool nv_topic_add(nv_engine *engine, nv_op *op);
/* Takes an operation out of its topic, and lets the next one begin. */
void nv_topic_remove(nv_engine *engine, nv_op *op);

/* The operation and move that take a frame, or NULL if the frame is unexpected. */
nv_op *nv_claim(nv_engine *engine, nv_channel *channel, const nv_header *header,
                const uint8_t *call, int *move);
/* Keeps an unexpected frame until an operation takes it. Takes over its memory. */
void nv_keep_unexpected(nv_engine *engine, nv_channel *channel, nv_piece *frame);
void nv_discard(nv_engine *engine, const uint8_t *tag, nv_channel *channel, uint64_t first,
                uint64_t last);
void nv_pause(nv_engine *engine, const uint8_t *tag, bool paused);

/* Frees every unexpected frame, and forgets the paused tags. No operation may be left. */
void nv_topics_clear(nv_engine *engine);

#endif
