/* What the engine's threads have to tell Python, which makes the decisions. */
#ifndef NV_EVENTS_H
#define NV_EVENTS_H

#include "transport/system.h"

/* As EventKind in engines/base.py. */
typedef enum {
    NV_EVENT_NOTICE, NV_EVENT_REPORT, NV_EVENT_MISMATCH, NV_EVENT_ASKED, NV_EVENT_ENDED,
    NV_EVENT_NO_MEMORY, NV_EVENT_CRASHED, NV_EVENT_CALL_FAILED, NV_EVENT_WIRES
} nv_event_kind;

typedef struct nv_event {
    struct nv_event *next;
    nv_event_kind kind;
    int rank;
    uint64_t number;
    size_t length;
    uint8_t data[];
} nv_event;

/* The first sign that the group will fail, for calls that cannot wait for Python's verdict. */
typedef struct {
    double at; /* when a rank was first reported lost, or 0 */
    int suspect, reason;
    bool no_memory;
} nv_report;

typedef struct {
    pthread_mutex_t lock; /* owns the rest; taken last of all locks */
    nv_event *first, *last;
    bool dropped;   /* there was no memory for some event */
    nv_waker waker; /* readable while there is anything to take */
    nv_report report;
} nv_events;

void nv_emit(nv_events *events, nv_event_kind kind, int rank, uint64_t number, const void *data,
             size_t length);

void nv_emit_no_memory(nv_events *events, int rank);

bool nv_has_events(nv_events *events);

nv_report nv_first_report(nv_events *events);

/* Takes the whole list, and the `dropped` flag. Each event is then the caller's to free. */
nv_event *nv_take_events(nv_events *events, bool *dropped);

#endif
