/* One plan for a whole range of lengths. engines/templates.py explains and makes these. */
#ifndef NV_TEMPLATE_H
#define NV_TEMPLATE_H

#include "core/program.h"

/* As nv_program_init, with the plan for `count` from the first of these templates that has one. */
const char *nv_template_scale(const void *templates, size_t bytes, int64_t count,
                              nv_program *program, int links, int reduction, int element);

#endif
