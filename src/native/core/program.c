#include "core/program.h"

#include <stdlib.h>
#include <string.h>

#include "transport/wire.h"

enum { MAX_BUFFERS = 1 << 18 };

int nv_route_of(const nv_program *program, int link) {
    for (int i = 0; i < program->route_count; i++)
        if (program->routes[i].link == link) return i;
    return -1;
}

static bool append(nv_move_list *list, int move) {
    int *moves = realloc(list->moves, sizeof *moves * ((size_t)list->count + 1));
    if (!moves) return false;
    moves[list->count++] = move;
    list->moves = moves;
    return true;
}

/* Notes what the move needs of a buffer, so that no later access can go out of bounds. */
static bool use(nv_program *program, nv_at at, int64_t length) {
    if (at.buffer < 0 || at.buffer >= MAX_BUFFERS) return false;
    program->buffer_count = NV_MAX(program->buffer_count, (int)at.buffer + 1);
    if (length == NV_WHOLE) return at.offset == 0;
    if (at.buffer >= NV_SIZED || at.offset < 0 || at.offset > INT64_MAX / 2) return false;
    program->needs[at.buffer] = NV_MAX(program->needs[at.buffer], (size_t)(at.offset + length));
    return true;
}

static bool is_sound_conversion(nv_program *program, const nv_move *move) {
    if (move->conversion < 0 || move->conversion >= NV_CONVERSIONS) return false;
    if (move->action != NV_LOCAL || move->length == NV_WHOLE || move->operand.buffer >= 0)
        return false;
    nv_widths widths = nv_conversion_widths((nv_conversion)move->conversion);
    return move->length % widths.target == 0 &&
           use(program, move->source, move->length / widths.target * widths.source);
}

static bool is_sound(nv_program *program, const nv_move *move) {
    if (move->action < NV_SEND || move->action > NV_LOCAL) return false;
    if (move->length < NV_WHOLE || move->length > (int64_t)NV_MAX_ARRAY) return false;
    if (move->follows < NV_TRANSFERS || move->follows >= program->move_count) return false;
    if (move->lead < 0 || move->lead > (int64_t)NV_MAX_ARRAY) return false;
    if (!nv_can_weigh(&move->weights)) return false;
    if (move->expected < NV_WHOLE || move->expected > (int64_t)NV_MAX_ARRAY) return false;
    if (move->expected != NV_WHOLE && !use(program, (nv_at){NV_OUTPUT, 0}, move->expected))
        return false;
    if (move->conversion != NV_NO_CONVERSION) {
        if (!is_sound_conversion(program, move)) return false;
    } else if (move->action != NV_RECEIVE && !use(program, move->source, move->length)) {
        return false;
    }
    if (move->action == NV_SEND) return true;
    int64_t target = move->target.buffer;
    bool writable = move->length == NV_WHOLE ? target >= NV_SIZED
                                             : target == NV_OUTPUT || target == NV_SCRATCH;
    if (!writable || !use(program, move->target, move->length)) return false;
    if (move->operand.buffer < 0) return true;
    return move->length != NV_WHOLE && use(program, move->operand, move->length) &&
           move->length % (int64_t)nv_element_size(program->element) == 0;
}

const char *nv_program_init(nv_program *program, const void *rows, size_t bytes, int links,
                            int reduction, int element) {
    *program = (nv_program){.buffer_count = NV_SIZED};
    if (bytes % sizeof(nv_move) || bytes > INT32_MAX) return "a malformed plan";
    if (!nv_can_reduce(reduction, element)) return "an unknown reduction";
    program->reduction = (nv_reduction)reduction;
    program->element = (nv_element)element;
    program->move_count = (int)(bytes / sizeof(nv_move));
    program->moves = malloc(bytes + 1);
    program->routes = calloc((size_t)NV_MIN(links, program->move_count) + 1, sizeof(nv_route));
    if (!program->moves || !program->routes) return nv_no_memory;
    memcpy(program->moves, rows, bytes);

    for (int i = 0; i < program->move_count; i++) {
        const nv_move *move = &program->moves[i];
        if (!is_sound(program, move)) return "a malformed move";
        nv_move_list *list = &program->locals;
        if (move->action != NV_LOCAL) {
            if (move->link < 0 || move->link >= links) return "a move on no link";
            int index = nv_route_of(program, (int)move->link);
            nv_route *route = &program->routes[index < 0 ? program->route_count++ : index];
            route->link = (int)move->link;
            list = move->action == NV_SEND ? &route->sends : &route->receives;
        }
        if (move->label != list->count) return "a move out of order";
        if (!append(list, i)) return nv_no_memory;
    }
    return NULL;
}

void nv_program_clear(nv_program *program) {
    for (int i = 0; i < program->route_count; i++) {
        free(program->routes[i].sends.moves);
        free(program->routes[i].receives.moves);
    }
    free(program->locals.moves);
    free(program->routes);
    free(program->moves);
    *program = (nv_program){0};
}
