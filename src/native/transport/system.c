#include "transport/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>
#ifdef __APPLE__
#include <pthread/qos.h>
#endif

const char nv_no_memory[] = "out of memory";

double nv_now(void) {
    struct timespec now;
#ifdef __APPLE__
    /* There CLOCK_MONOTONIC counts sleep. This one is mach_absolute_time, as in Python. */
    clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
    clock_gettime(CLOCK_MONOTONIC, &now);
#endif
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int nv_milliseconds(double seconds) { return seconds > 0 ? (int)(seconds * 1000 + 0.999) : 0; }

void nv_relax(void) {
#ifdef __APPLE__
    /* There, sched_yield can give up the core for 10 ms. */
    for (double until = nv_now() + 1e-6; nv_now() < until;) continue;
#else
    /* With more ranks than cores, the peer may need this core. */
    sched_yield();
#endif
}

void nv_sleep(double seconds) {
    time_t whole = (time_t)seconds;
    nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}

int nv_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error) return error;
#ifdef __APPLE__
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
    /* A fault that is blocked kills the process before faulthandler can say where it was. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    error = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

/* ISO C has no cast from an object pointer to a function pointer. */
bool nv_look_up(void *library, const char *name, void *function) {
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

int nv_waker_open(nv_waker *waker) {
    int ends[2];
    if (pipe(ends)) return errno;
    for (int i = 0; i < 2; i++) {
        fcntl(ends[i], F_SETFL, O_NONBLOCK);
        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
    }
    *waker = (nv_waker){ends[0], ends[1]};
    return 0;
}

void nv_waker_close(nv_waker *waker) {
    if (waker->read_end < 0) return;
    close(waker->read_end);
    close(waker->write_end);
    *waker = (nv_waker){-1, -1};
}

void nv_waker_drain(const nv_waker *waker) {
    char tokens[512];
    while (read(waker->read_end, tokens, sizeof tokens) == sizeof tokens) continue;
}

void nv_wake(int descriptor, uint64_t token) {
    while (descriptor >= 0 && write(descriptor, &token, sizeof token) < 0 && errno == EINTR) continue;
}

void nv_prepare_socket(int descriptor) {
#ifdef SO_NOSIGPIPE
    int on = 1;
    setsockopt(descriptor, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#else
    (void)descriptor;
#endif
}

ssize_t nv_send(int descriptor, const struct iovec *parts, int count) {
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
#ifdef SO_NOSIGPIPE
    return sendmsg(descriptor, &message, 0);
#else
    return sendmsg(descriptor, &message, MSG_NOSIGNAL);
#endif
}

/* macOS reports ENOBUFS when it is short of socket memory for a moment. */
bool nv_would_block(void) {
    return errno == EAGAIN || errno == EWOULDBLOCK || errno == EINTR || errno == ENOBUFS;
}

bool nv_is_acknowledged(int descriptor) {
    int unacknowledged = 0;
#ifdef SO_NWRITE
    socklen_t length = sizeof unacknowledged;
    getsockopt(descriptor, SOL_SOCKET, SO_NWRITE, &unacknowledged, &length);
#else
    ioctl(descriptor, TIOCOUTQ, &unacknowledged);
#endif
    return !unacknowledged;
}
