#include "core/op.h"

#include <stdlib.h>
#include <string.h>

static void append_piece(nv_pieces *list, nv_piece *piece) {
    piece->next = NULL;
    if (list->first) list->last->next = piece;
    else list->first = piece;
    list->last = piece;
}

static void free_pieces(nv_pieces *list) {
    while (list->first) {
        nv_piece *piece = list->first;
        list->first = piece->next;
        free(piece);
    }
}

static void *carve(uint8_t **memory, size_t bytes) {
    void *start = *memory;
    *memory += bytes;
    return start;
}

static nv_buffer carve_copy(uint8_t **memory, nv_buffer from) {
    return (nv_buffer){memcpy(carve(memory, from.length), from.bytes, from.length), from.length};
}

nv_op *nv_op_new(const nv_program *program, uint64_t serial, const uint8_t *topic, nv_buffer call,
                 nv_buffer note, int64_t eager_limit) {
    size_t buffers = sizeof(nv_buffer) * (size_t)program->buffer_count;
    size_t progress = sizeof(nv_progress) * (size_t)program->move_count;
    size_t routes = sizeof(nv_route_state) * (size_t)program->route_count;
    uint8_t *memory =
        calloc(1, sizeof(nv_op) + buffers + progress + routes + call.length + note.length);
    if (!memory) return NULL;
    nv_op *op = carve(&memory, sizeof *op);
    op->buffers = carve(&memory, buffers);
    op->progress = carve(&memory, progress);
    op->routes = carve(&memory, routes);
    op->call = carve_copy(&memory, call);
    op->buffers[NV_NOTE] = carve_copy(&memory, note);
    op->program = program;
    op->serial = serial;
    memcpy(op->key, topic, NV_TOPIC_BYTES);
    atomic_init(&op->done, true);
    op->eager_limit = eager_limit;
    op->waker = op->mismatched = op->in_output = -1;
    op->unfinished = program->move_count;
    op->transfers = program->move_count - program->locals.count;
    for (int i = 0; i < program->move_count; i++) op->progress[i].length = program->moves[i].length;
    for (int i = 0; i < program->route_count; i++) {
        op->routes[i].op = op;
        op->routes[i].unsent = program->routes[i].sends.count;
        op->routes[i].expected = program->routes[i].receives.count;
        op->expected += op->routes[i].expected;
    }
    return op;
}

bool nv_op_reserve(nv_op *op, nv_buffer_pool *pool) {
    size_t scratch = op->program->needs[NV_SCRATCH];
    op->pool = pool;
    if (scratch) op->buffers[NV_SCRATCH] = nv_allocate(pool, scratch);
    return !scratch || op->buffers[NV_SCRATCH].bytes;
}

void nv_op_trim(nv_op *op) {
    for (int i = 0; op->early_moves && i < op->program->move_count; i++)
        free_pieces(&op->progress[i].early);
    op->early_moves = 0;
    int kept = op->complete ? NV_SIZED : op->program->buffer_count;
    for (int i = NV_SCRATCH; i < kept; i++) {
        nv_release(op->pool, op->buffers[i]);
        op->buffers[i] = (nv_buffer){0};
    }
}

void nv_op_free(nv_op *op) {
    op->complete = false;
    nv_op_trim(op);
    free(op->peer_call.bytes);
    free(op);
}

static const nv_buffer *buffer_at(const nv_op *op, nv_at at) {
    return &op->buffers[at.buffer == op->in_output ? NV_OUTPUT : at.buffer];
}

uint8_t *nv_op_address(const nv_op *op, nv_at at, int64_t offset) {
    return buffer_at(op, at)->bytes + at.offset + offset;
}

/* How many bytes in all a move may have moved by now; -1 if it may not even start. */
static int64_t reach_of(const nv_op *op, int index) {
    const nv_move *move = &op->program->moves[index];
    if (move->follows == NV_TRANSFERS) return op->transfers ? -1 : NV_UNLIMITED;
    if (move->follows == NV_NOTHING || op->progress[move->follows].finished) return NV_UNLIMITED;
    int64_t reach = op->progress[move->follows].moved + move->lead;
    return reach ? reach : -1;
}

bool nv_op_is_turn(const nv_op *op, int index, size_t length) {
    const nv_progress *progress = &op->progress[index];
    return op->supplied && !progress->early.first &&
           progress->moved + (int64_t)length <= reach_of(op, index);
}

static bool size_target(nv_op *op, int index, size_t length) {
    const nv_move *move = &op->program->moves[index];
    nv_buffer *target = &op->buffers[move->target.buffer];
    if (target->bytes || move->target.buffer == op->in_output) return false;
    if (move->expected == (int64_t)length && op->in_output < 0)
        op->in_output = (int)move->target.buffer;
    else if (!(*target = nv_allocate(op->pool, length)).bytes)
        return false;
    op->progress[index].length = (int64_t)length;
    return true;
}

void nv_op_advance(nv_op *op, int index, int64_t length) {
    nv_progress *progress = &op->progress[index];
    progress->moved += length;
    if (progress->moved != progress->length || progress->finished) return;
    progress->finished = true;
    op->unfinished--;
    if (op->program->moves[index].action != NV_LOCAL) op->transfers--;
}

static void write_bytes(nv_op *op, int index, const uint8_t *bytes, size_t length) {
    const nv_program *program = op->program;
    const nv_move *move = &program->moves[index];
    int64_t start = op->progress[index].moved;
    nv_conversion conversion = (nv_conversion)move->conversion;
    if (length && move->operand.buffer >= 0)
        nv_reduce(program->reduction, program->element, &move->weights,
                  nv_op_address(op, move->target, start), nv_op_address(op, move->operand, start),
                  bytes, length / nv_element_size(program->element));
    else if (length && conversion != NV_NO_CONVERSION)
        nv_convert(conversion, &move->weights, nv_op_address(op, move->target, start), bytes,
                   length / nv_conversion_widths(conversion).target);
    else if (length)
        memmove(nv_op_address(op, move->target, start), bytes, length);
    nv_op_advance(op, index, (int64_t)length);
}

static bool cut_frame(nv_op *op, nv_route_state *state, int index, int64_t least, nv_slice *slice) {
    nv_progress *progress = &op->progress[index];
    int64_t reach = reach_of(op, index), start = progress->framed;
    if (reach < 0) return false;
    if (progress->length == NV_WHOLE)
        progress->length = (int64_t)buffer_at(op, op->program->moves[index].source)->length;
    int64_t length = NV_MIN(NV_MIN(progress->length, reach) - start, NV_MAX_PAYLOAD);
    if (!state->has_received) length = NV_MIN(length, op->eager_limit - state->bytes_sent);
    if (start + length < progress->length) {
        length -= length % NV_GRAIN;
        bool must_ask = op->eager_limit == 0 && !state->has_sent;
        if (length < least && !must_ask) return false;
    } else {
        progress->all_framed = true;
        state->unsent--;
    }
    state->has_sent = true;
    state->bytes_sent += length;
    progress->framed += length;
    *slice = (nv_slice){index, start, length};
    return true;
}

bool nv_op_next_frame(nv_op *op, int route, bool in_order, int64_t least, nv_slice *slice) {
    const nv_move_list *sends = &op->program->routes[route].sends;
    for (int i = 0; op->supplied && i < sends->count; i++) {
        /* The latest first: it forwards what has just arrived, while that is still in cache. */
        int index = sends->moves[in_order ? i : sends->count - 1 - i];
        if (op->progress[index].all_framed) continue;
        if (cut_frame(op, &op->routes[route], index, least, slice)) return true;
        if (in_order) break;
    }
    return false;
}

/* A receive that follows no move can only be safe because its sender has had those bytes. */
bool nv_op_may_overwrite(const nv_op *op, nv_slice slice) {
    const nv_move *moves = op->program->moves;
    if (!slice.length) return false;
    uintptr_t start = (uintptr_t)nv_op_address(op, moves[slice.move].source, slice.start);
    for (int i = 0; i < op->program->move_count; i++) {
        const nv_progress *progress = &op->progress[i];
        bool is_free = moves[i].action == NV_RECEIVE && moves[i].follows == NV_NOTHING;
        if (moves[i].action == NV_SEND || is_free || progress->moved >= progress->length) continue;
        uintptr_t target = (uintptr_t)nv_op_address(op, moves[i].target, 0);
        if (start < target + (uintptr_t)progress->length &&
            target + (uintptr_t)progress->moved < start + (uintptr_t)slice.length)
            return true;
    }
    return false;
}

const char *nv_op_accept(nv_op *op, int route, const nv_header *header, int *move) {
    const nv_move_list *receives = &op->program->routes[route].receives;
    if (header->label >= (uint32_t)receives->count ||
        op->progress[receives->moves[header->label]].all_framed)
        return "a frame for no move of the plan";
    int index = *move = receives->moves[header->label];
    nv_progress *progress = &op->progress[index];
    if (progress->length == NV_WHOLE && !size_target(op, index, header->total))
        return nv_no_memory;
    int64_t framed = progress->framed + header->length;
    if (header->total != (uint64_t)progress->length || framed > progress->length)
        return "a frame that does not fit its move";
    if (op->program->moves[index].operand.buffer >= 0 &&
        header->length % nv_element_size(op->program->element))
        return "a frame that splits an element";
    if (!op->routes[route].has_received)
        op->peer_serial = op->routes[route].peer_serial = header->serial;
    op->routes[route].has_received = true;
    progress->framed = framed;
    if (framed == progress->length) {
        progress->all_framed = true;
        op->routes[route].expected--;
        op->expected--;
    }
    return NULL;
}

uint8_t *nv_op_destination(const nv_op *op, int index, size_t length) {
    const nv_move *move = &op->program->moves[index];
    if (move->operand.buffer >= 0 || !nv_op_is_turn(op, index, length)) return NULL;
    return nv_op_address(op, move->target, op->progress[index].moved);
}

void nv_op_deliver_later(nv_op *op, int index, nv_piece *piece) {
    op->early_moves += !op->progress[index].early.first;
    append_piece(&op->progress[index].early, piece);
}

bool nv_op_deliver(nv_op *op, int index, const uint8_t *bytes, size_t length) {
    if (nv_op_is_turn(op, index, length)) {
        write_bytes(op, index, bytes, length);
        return true;
    }
    nv_piece *piece = malloc(sizeof *piece + length);
    if (!piece) return false;
    *piece = (nv_piece){.end = length};
    if (length) memcpy(piece->bytes, bytes, length);
    nv_op_deliver_later(op, index, piece);
    return true;
}

/* These two return the bytes that they wrote, or one of: */
enum { NOT_NOW = -1, NO_MEMORY = -2 };

static int64_t write_early(nv_op *op) {
    for (int i = 0; op->early_moves && i < op->program->move_count; i++) {
        nv_pieces *early = &op->progress[i].early;
        nv_piece *piece = early->first;
        if (!piece) continue;
        int64_t length = (int64_t)(piece->end - piece->start);
        int64_t room = reach_of(op, i) - op->progress[i].moved;
        if (room < length) {
            if (room < NV_GRAIN) continue;
            length = room - room % NV_GRAIN;
        }
        write_bytes(op, i, piece->bytes + piece->start, (size_t)length);
        piece->start += (size_t)length;
        if (piece->start == piece->end) {
            early->first = piece->next;
            op->early_moves -= !early->first;
            free(piece);
        }
        return length;
    }
    return NOT_NOW;
}

static int64_t run_local(nv_op *op) {
    if (op->next_local == op->program->locals.count) return NOT_NOW;
    int index = op->program->locals.moves[op->next_local];
    const nv_move *move = &op->program->moves[index];
    nv_progress *progress = &op->progress[index];
    int64_t reach = reach_of(op, index);
    if (reach < 0) return NOT_NOW;
    if (progress->length == NV_WHOLE &&
        !size_target(op, index, buffer_at(op, move->source)->length))
        return NO_MEMORY;
    nv_widths widths = nv_conversion_widths((nv_conversion)move->conversion);
    int64_t length = NV_MIN(progress->length - progress->moved, NV_MAX_PAYLOAD);
    if (reach != NV_UNLIMITED) {
        int64_t room = reach / widths.source * widths.target - progress->moved;
        if (room < length && (length = room - room % NV_GRAIN) <= 0) return NOT_NOW;
    }
    int64_t start = progress->moved / widths.target * widths.source;
    write_bytes(op, index, length ? nv_op_address(op, move->source, start) : NULL, (size_t)length);
    op->next_local += progress->finished;
    return length;
}

int nv_op_work(nv_op *op) {
    int worked = 0;
    for (int64_t budget = NV_MAX_PAYLOAD; op->supplied && budget > 0; worked = 1) {
        int64_t written = write_early(op);
        if (written == NOT_NOW) written = run_local(op);
        if (written == NO_MEMORY) return -1;
        if (written == NOT_NOW) break;
        budget -= written;
    }
    return worked;
}
