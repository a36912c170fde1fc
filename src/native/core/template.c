#include "core/template.h"

#include <stdlib.h>

/* Python packs it as plain int64s. */
typedef struct {
    int64_t first, stop, period; /* the counts that it serves, as in a `range` */
    uint64_t words;              /* in the moves of one plan */
    uint64_t rows[];             /* the plan for `first`; then what a period adds to each word */
} template;

static const template *find(const uint8_t *next, size_t left, int64_t count) {
    if ((uintptr_t)next % _Alignof(template)) return NULL;
    while (left >= sizeof(template)) {
        const template *each = (const template *)(const void *)next;
        if (each->words > (left - sizeof *each) / (2 * sizeof *each->rows)) return NULL;
        if (each->first >= 0 && each->period > 0 && count >= each->first && count < each->stop &&
            (count - each->first) % each->period == 0)
            return each;
        size_t size = sizeof *each + 2 * each->words * sizeof *each->rows;
        next += size, left -= size;
    }
    return NULL;
}

const char *nv_template_scale(const void *templates, size_t bytes, int64_t count,
                              nv_program *program, int links, int reduction, int element) {
    *program = (nv_program){0};
    const template *found = find(templates, bytes, count);
    if (!found) return "there is no such call for this dtype and length";
    uint64_t periods = (uint64_t)((count - found->first) / found->period), words = found->words;
    uint64_t *rows = malloc(words * sizeof *rows + 1);
    if (!rows) return nv_no_memory;
    for (uint64_t i = 0; i < words; i++) rows[i] = found->rows[i] + periods * found->rows[words + i];
    const char *error =
        nv_program_init(program, rows, words * sizeof *rows, links, reduction, element);
    free(rows);
    return error;
}
