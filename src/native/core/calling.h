/* One call on a strand, from its arguments to its end. */
#ifndef NV_CALLING_H
#define NV_CALLING_H

#include "core/strand.h"

/* The `call` of a strand's nv_caller. It takes the engine's lock. */
bool nv_strand_call(nv_caller *caller, const nv_call *call, char message[NV_MESSAGE_BYTES]);

#endif
