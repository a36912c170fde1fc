#include "mlx/earlier_errors.h"

#include <chrono>
#include <fstream>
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
constexpr std::chrono::seconds LONGEST_LOOK{1};  // in case MLX spins where it waits

// Whether it is running, or waits only for a core. False if the system does not say.
bool is_awake(long id) {
#ifdef __APPLE__
    thread_basic_info_data_t info;
    mach_msg_type_number_t count = THREAD_BASIC_INFO_COUNT;
    return thread_info(static_cast<thread_inspect_t>(id), THREAD_BASIC_INFO,
                       reinterpret_cast<thread_info_t>(&info), &count) == KERN_SUCCESS &&
           info.run_state == TH_STATE_RUNNING;
#else
    std::string line;  // as "123 (name) R ..."
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id) + "/stat"), line);
    size_t at = line.rfind(") ");
    return at != std::string::npos && line[at + 2] != 'S';
#endif
}

// A thread that has taken an error but not yet thrown it shows no sign of it. One that sleeps or
// has left MLX is past that. It soon does either, since MLX queues only so far ahead.
void let_settle(const Thread &thread) {
    auto is_inside = [&] {
        Lock lock(shared.mutex);
        return thread.exceptions != nullptr;
    };
    auto deadline = std::chrono::steady_clock::now() + LONGEST_LOOK;
    while (is_inside() && is_awake(thread.id) && std::chrono::steady_clock::now() < deadline)
        std::this_thread::sleep_for(BETWEEN_LOOKS);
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
