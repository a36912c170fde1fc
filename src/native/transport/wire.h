/* The bytes on a link. wire/pieces.py, frames.py and control.py say the same, and explain them. */
#ifndef NV_WIRE_H
#define NV_WIRE_H

#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the native engine needs a little-endian CPU"
#endif

#define NV_WINDOW (16 << 20)
#define NV_MAX_PIECE (2 << 20)
#define NV_PROBE UINT64_MAX
#define NV_MAX_PROBE (32 << 10)
#define NV_MAX_PAYLOAD (256 << 10)
#define NV_MAX_EARLY_NOTICES 1024
#define NV_MAX_CALL (1 << 10)
#define NV_MAX_ARRAY (UINT64_C(256) << 30)
#define NV_MAX_UNEXPECTED (UINT64_C(4) << 30)
#define NV_UNEXPECTED_OVERHEAD 128
#define NV_MAX_CONTROL_PAYLOAD (64 << 10)
#define NV_GRAIN 16
#define NV_TAG_BYTES 12
#define NV_TOPIC_BYTES 16

typedef struct {
    uint64_t position;
    uint64_t confirmed;
    uint64_t arrived_at;
    uint32_t arrived;
    uint32_t length;
} nv_piece_header;

enum { NV_DATA = 1, NV_NOTICE, NV_END };
enum { NV_ASKS = 1 };

typedef struct {
    uint8_t topic[NV_TOPIC_BYTES];
    uint64_t total;
    uint64_t serial;
    uint32_t label;
    uint32_t length;
    uint16_t call_length;
    uint8_t kind;
    uint8_t flags;
    uint8_t padding[4];
} nv_header;

enum { NV_HEARTBEAT = 1, NV_WAKE, NV_REPORT, NV_ALARM, NV_BYE };

typedef enum {
    NV_LOST_CLOSED = 1, NV_LOST_BROKEN, NV_LOST_SILENT, NV_LOST_STALLED, NV_LOST_ACCUSED
} nv_reason;

typedef struct {
    uint64_t number;
    uint32_t length;
    uint16_t origin;
    uint16_t to;
    uint8_t kind;
    uint8_t padding[7];
} nv_control;

_Static_assert(sizeof(nv_piece_header) == 32 && sizeof(nv_header) == 48 && sizeof(nv_control) == 24,
               "the wire has no padding");

#endif
