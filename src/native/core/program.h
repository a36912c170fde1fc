/* A plan as the engine runs it. plans/moves.py explains the fields. Immutable once built. */
#ifndef NV_PROGRAM_H
#define NV_PROGRAM_H

#include "transport/system.h"

#include "kernels/kernels.h"

enum { NV_INPUT, NV_OUTPUT, NV_NOTE, NV_SCRATCH, NV_SIZED };
enum { NV_WHOLE = -1 };
enum { NV_NOTHING = -1, NV_TRANSFERS = -2 };
enum { NV_SEND, NV_RECEIVE, NV_LOCAL };

typedef struct {
    int64_t buffer; /* -1 for none */
    int64_t offset;
} nv_at;

/* Python packs these as plain rows of int64. */
typedef struct {
    int64_t action, length, link, label;
    nv_at source, target, operand;
    int64_t follows, lead;
    nv_weights weights;
    int64_t conversion, expected;
} nv_move;

typedef struct {
    int count;
    int *moves;
} nv_move_list;

/* The moves that use one link, by label. */
typedef struct {
    int link;
    nv_move_list sends, receives;
} nv_route;

typedef struct {
    nv_move *moves;
    int move_count;
    nv_route *routes;
    int route_count;
    nv_move_list locals;
    int buffer_count;
    size_t needs[NV_SIZED]; /* the bytes that the moves touch in each fixed buffer */
    nv_reduction reduction;
    nv_element element;
} nv_program;

/* Returns NULL, or what is wrong. Either way, call nv_program_clear in the end. */
const char *nv_program_init(nv_program *program, const void *rows, size_t bytes, int links,
                            int reduction, int element);
void nv_program_clear(nv_program *program);

/* The index of the route over `link`, or -1. */
int nv_route_of(const nv_program *program, int link);

#endif
