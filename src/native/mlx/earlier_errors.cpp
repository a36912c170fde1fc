#include "mlx/earlier_errors.h"

#include <chrono>
#include <cstdio>
#include <fstream>
#include <optional>
#include <thread>

#ifdef __APPLE__
#include <mach/mach.h>
#include <pthread.h>
#else
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace nuvec::mlx {
namespace {

constexpr std::chrono::microseconds BETWEEN_LOOKS{50};
// In case MLX spins where it waits. This is the thread's own time, since it may have to wait for a
// core for any time at all.
constexpr double MOST_BUSY_SECONDS = 1;

// Its CPU time, if it is running or waits only for a core. Nothing if the system does not say.
std::optional<double> seconds_if_awake(long id) {
#ifdef __APPLE__
    thread_basic_info_data_t info;
    mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
    if (thread_info(static_cast<thread_inspect_t>(id), THREAD_BASIC_INFO,
                    reinterpret_cast<thread_info_t>(&info), &count) != KERN_SUCCESS ||
        info.run_state != TH_STATE_RUNNING)
        return std::nullopt;
    return info.user_time.seconds + info.system_time.seconds +
           (info.user_time.microseconds + info.system_time.microseconds) / 1e6;
#else
    std::string line;  // as "123 (name) R", ten more fields, and the user and system times
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id) + "/stat"), line);
    constexpr char format[] = ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lf %lf";
    size_t at = line.rfind(") ");
    char state;
    double user, system;
    if (at == std::string::npos || std::sscanf(&line[at], format, &state, &user, &system) != 3 ||
        state == 'S')
        return std::nullopt;
    return (user + system) / static_cast<double>(sysconf(_SC_CLK_TCK));
#endif
}

// A thread that has taken an error but not yet thrown it shows no sign of it. One that sleeps or
// has left MLX is past that. It soon does either, since MLX queues only so far ahead.
void let_settle(const Thread &thread) {
    auto is_inside = [&] {
        Lock lock(shared.mutex);
        return thread.exceptions != nullptr;
    };
    for (std::optional<double> first; is_inside(); std::this_thread::sleep_for(BETWEEN_LOOKS)) {
        std::optional<double> seconds = seconds_if_awake(thread.id);
        if (!first) first = seconds;
        if (!seconds || *seconds - *first > MOST_BUSY_SECONDS) return;
    }
}

}  // namespace

long own_thread_id() {
#ifdef __APPLE__
    return pthread_mach_thread_np(pthread_self());
#else
    return syscall(SYS_gettid);
#endif
}

std::exception_ptr note_earlier_error(Stream stream, Outcome &outcome) {
    try {
        check_error(stream);
    } catch (const std::exception &error) {
        Lock lock(shared.mutex);
        outcome.fail(error.what());
        return std::current_exception();
    }
    if (!outcome.thread) return nullptr;
    if (outcome.is_risky) let_settle(*outcome.thread);
    // MLX keeps the error in a handler until this stream is empty, so that thread cannot tell us.
    Lock lock(shared.mutex);
    const Exceptions *its = outcome.thread->exceptions;
    if (its && (its->uncaught || its->caught)) outcome.fail("MLX raised an error");
    return nullptr;
}

}  // namespace nuvec::mlx
