/* Passes loopback connections on, with each byte held back for a fixed time.
 *
 *     relay MICROSECONDS MEGABITS LISTENER PORT [LISTENER PORT ...]
 *
 * Each direction of a connection carries MEGABITS a second, or with 0, as much as it can.
 * Each LISTENER is an inherited descriptor, whose callers are joined to 127.0.0.1:PORT. It ends
 * with its standard input. It is in C because it shares the cores with the ranks that are timed. */
#define _DEFAULT_SOURCE
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

/* With no bytes, it is the end of its direction. */
typedef struct chunk {
    struct chunk *next;
    long long due;
    int to;
    size_t length;
    char bytes[];
} chunk;

/* By descriptor. */
static int port_of[FD_SETSIZE], other_end[FD_SETSIZE], has_ended[FD_SETSIZE];
static long long busy_until[FD_SETSIZE];
static fd_set watched;
static int highest;
/* In the order in which they are due. */
static chunk *first, *last;

static long long microseconds(struct timeval at) { return at.tv_sec * 1000000LL + at.tv_usec; }

static struct timeval now(void) {
    struct timeval time;
    gettimeofday(&time, NULL);
    return time;
}

static void watch(int descriptor) {
    if (descriptor < 0 || descriptor >= FD_SETSIZE) exit(1);
    FD_SET(descriptor, &watched);
    if (descriptor > highest) highest = descriptor;
}

/* It waits for a rank that is not listening yet, since MLX's ring would not dial again. */
static int dial(int port) {
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    for (int attempt = 0; attempt < 1000; attempt++) {
        int end = socket(AF_INET, SOCK_STREAM, 0);
        if (!connect(end, (struct sockaddr *)&address, sizeof address)) return end;
        close(end);
        usleep(5000);
    }
    return -1;
}

static void join(int listener) {
    int ends[] = {accept(listener, NULL, NULL), dial(port_of[listener])}, on = 1;
    int failed = ends[0] < 0 || ends[1] < 0;
    for (int i = 0; i < 2; i++) {
        if (failed) {
            close(ends[i]);
            continue;
        }
        watch(ends[i]);
        setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        setsockopt(ends[i], SOL_SOCKET, SO_TIMESTAMP, &on, sizeof on);
        other_end[ends[i]] = ends[1 - i];
        has_ended[ends[i]] = 0;
    }
}

/* The delay runs from the arrival where the kernel tells that, since this may be late to read. */
static void take(int from, long long delay, long long megabits) {
    static char bytes[1 << 16];
    _Alignas(struct cmsghdr) char room[64];
    struct iovec part = {bytes, sizeof bytes};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = room, .msg_controllen = sizeof room};
    ssize_t count = recvmsg(from, &message, 0);
    struct timeval arrival = now();
    struct cmsghdr *stamp = count > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (stamp && stamp->cmsg_type == SCM_TIMESTAMP)
        memcpy(&arrival, CMSG_DATA(stamp), sizeof arrival);
    size_t length = count > 0 ? (size_t)count : 0;
    chunk *taken = malloc(sizeof *taken + length);
    if (!taken) exit(1);
    if (busy_until[from] < microseconds(arrival)) busy_until[from] = microseconds(arrival);
    if (megabits) busy_until[from] += 8 * (long long)length / megabits;
    *taken = (chunk){.due = busy_until[from] + delay, .to = other_end[from], .length = length};
    memcpy(taken->bytes, bytes, length);
    chunk **place = first && last->due <= taken->due ? &last->next : &first;
    while (*place && (*place)->due <= taken->due) place = &(*place)->next;
    taken->next = *place;
    *place = taken;
    if (!taken->next) last = taken;
    if (!length) FD_CLR(from, &watched);
}

/* It may block, since ranks always read. If it fails, the next read does too. */
static void deliver_first(void) {
    chunk *due = first;
    first = due->next;
    if (due->length) {
        send(due->to, due->bytes, due->length, 0);
    } else if (has_ended[other_end[due->to]]) {
        close(due->to);
        close(other_end[due->to]);
    } else {
        shutdown(due->to, SHUT_WR);
        has_ended[due->to] = 1;
    }
    free(due);
}

int main(int count, char **arguments) {
    long long delay = atoll(arguments[1]), megabits = atoll(arguments[2]);
    signal(SIGPIPE, SIG_IGN);
    watch(STDIN_FILENO);
    for (int i = 3; i + 1 < count; i += 2) {
        watch(atoi(arguments[i]));
        port_of[atoi(arguments[i])] = atoi(arguments[i + 1]);
    }
    for (;;) {
        long long left = first ? first->due - microseconds(now()) : 1000000;
        if (left < 0) left = 0;
        struct timeval patience = {left / 1000000, left % 1000000};
        fd_set ready = watched;
        if (select(highest + 1, &ready, NULL, NULL, &patience) < 0) return 1;
        if (FD_ISSET(STDIN_FILENO, &ready)) return 0;
        for (int each = 1, end = highest; each <= end; each++) {
            if (!FD_ISSET(each, &ready)) continue;
            if (port_of[each]) join(each);
            else take(each, delay, megabits);
        }
        while (first && first->due <= microseconds(now())) deliver_first();
    }
}
