/* The schedule as a library, for tests/wire/test_schedule.py. */
#include "transport/schedule.c"

#include <stdlib.h>

nv_piece_schedule *new_schedule(int count);

nv_piece_schedule *new_schedule(int count) {
    nv_piece_schedule *self = calloc(1, sizeof *self);
    if (!self || !(self->paths = calloc((size_t)count, sizeof *self->paths))) abort();
    self->count = count;
    for (int wire = 0; wire < count; wire++) nv_schedule_reset(self, wire, false);
    return self;
}
