/* Small helpers over POSIX. Include this first: it chooses the feature set. */
#ifndef NV_SYSTEM_H
#define NV_SYSTEM_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE 1
#endif
#ifndef _DARWIN_C_SOURCE
#define _DARWIN_C_SOURCE 1
#endif

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#define NV_MIN(a, b) ((a) < (b) ? (a) : (b))
#define NV_MAX(a, b) ((a) > (b) ? (a) : (b))

/* The error text for a failed allocation, which callers recognise by its address. */
extern const char nv_no_memory[];

/* Seconds on the clock of Python's time.monotonic, which stands still while the machine sleeps. */
double nv_now(void);

/* A timeout for poll(), rounded up. */
int nv_milliseconds(double seconds);

/* The pause between two tries of a thread that spins. */
void nv_relax(void);

void nv_sleep(double seconds);

/* Starts a thread that takes no signals but those of its own faults, and that macOS prefers to run
 * on a performance core. Returns 0 or an errno. */
int nv_start_thread(pthread_t *thread, void *(*run)(void *), void *argument);

/* dlsym() into the function pointer at `function`. Returns whether `name` was found. */
bool nv_look_up(void *library, const char *name, void *function);

/* A pipe that wakes a thread out of poll(). */
typedef struct {
    int read_end, write_end;
} nv_waker;

int nv_waker_open(nv_waker *waker); /* 0 or an errno */
void nv_waker_close(nv_waker *waker);
void nv_waker_drain(const nv_waker *waker);

/* Writes to a non-blocking pipe. If it is full, its reader is about to wake anyway. */
void nv_wake(int descriptor, uint64_t token);

/* sendmsg() that never raises SIGPIPE, on a socket given to nv_prepare_socket. */
void nv_prepare_socket(int descriptor);
ssize_t nv_send(int descriptor, const struct iovec *parts, int count);
bool nv_would_block(void);
/* Whether the peer's kernel has acknowledged all that was sent on a socket. */
bool nv_is_acknowledged(int descriptor);

#endif
