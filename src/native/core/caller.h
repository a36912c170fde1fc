/* How native code outside this extension makes calls on a group. It needs no symbol of ours. */
#ifndef NV_CALLER_H
#define NV_CALLER_H

#include "kernels/kernels.h"

/* The collectives come first, in the order of COLLECTIVES in api/strand.py. */
typedef enum {
    NV_CALL_SUM, NV_CALL_MAX, NV_CALL_MIN, NV_CALL_GATHER, NV_CALL_SEND, NV_CALL_RECEIVE
} nv_call_kind;

enum { NV_COLLECTIVES = NV_CALL_SEND, NV_MESSAGE_BYTES = 1200 };

/* Hashes of the names of a process's threads, or zeros. */
typedef struct {
    uint32_t own, others[15];
} nv_threads;

typedef struct {
    nv_call_kind kind;
    nv_element element;
    int64_t count; /* of the input's elements; for a receive, of the output's */
    int peer;      /* of a send or a receive */
    const void *input;
    void *output; /* a reduction's may be its input */
    /* If set, the call is not made, but fails for this reason. */
    const char *refusal;
    const char *shape; /* as "2, 3", which the ranks compare; or NULL, for the count */
    nv_threads threads;
    /* If set, it is asked before the call and while that waits. Any answer but NULL says why this
     * rank cannot go on with the call, and fails it. */
    const char *(*objection)(void *context);
    void *context;
} nv_call;

typedef struct nv_caller {
    int rank, size;
    /* Blocks until the call ends. Returns false, with a message, if it has failed. Any thread may
     * use it, and it never needs the GIL. */
    bool (*call)(struct nv_caller *self, const nv_call *call, char message[NV_MESSAGE_BYTES]);
} nv_caller;

#endif
