#include "core/events.h"

#include <stdlib.h>
#include <string.h>

void nv_emit(nv_events *events, nv_event_kind kind, int rank, uint64_t number, const void *data,
             size_t length) {
    nv_event *event = malloc(sizeof *event + length);
    if (event) {
        *event = (nv_event){.kind = kind, .rank = rank, .number = number, .length = length};
        if (length) memcpy(event->data, data, length);
    }
    pthread_mutex_lock(&events->lock);
    nv_report *report = &events->report;
    if (kind == NV_EVENT_REPORT && !report->at)
        *report = (nv_report){nv_now(), (int)number, *(const uint8_t *)data, report->no_memory};
    report->no_memory |= kind == NV_EVENT_NO_MEMORY;
    if (!events->first && !events->dropped) nv_wake(events->waker.write_end, 0);
    if (!event) events->dropped = true;
    else if (events->first) events->last->next = event;
    else events->first = event;
    if (event) events->last = event;
    pthread_mutex_unlock(&events->lock);
}

void nv_emit_no_memory(nv_events *events, int rank) {
    nv_emit(events, NV_EVENT_NO_MEMORY, rank, 0, NULL, 0);
}

bool nv_has_events(nv_events *events) {
    pthread_mutex_lock(&events->lock);
    bool has_events = events->first || events->dropped;
    pthread_mutex_unlock(&events->lock);
    return has_events;
}

nv_report nv_first_report(nv_events *events) {
    pthread_mutex_lock(&events->lock);
    nv_report report = events->report;
    pthread_mutex_unlock(&events->lock);
    return report;
}

nv_event *nv_take_events(nv_events *events, bool *dropped) {
    pthread_mutex_lock(&events->lock);
    nv_event *taken = events->first;
    *dropped = events->dropped;
    events->first = NULL;
    events->dropped = false;
    if ((taken || *dropped) && events->waker.read_end >= 0) nv_waker_drain(&events->waker);
    pthread_mutex_unlock(&events->lock);
    return taken;
}
