// What has become of the calls of one evaluation: one mx.eval, mx.async_eval or read of an array.
// Its risks (graph.h) have an outcome of their own.
//
// MLX's own errors cannot say that. It raises one once, to whoever next uses the stream, and on
// Metal late or never. So a failed call throws nothing into MLX, and is recorded here.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/caller.h"

namespace nuvec::mlx {

// What the streams' threads share with Python's. It is never destroyed, since they outlive `exit`.
struct Shared {
    std::mutex mutex;                 // owns the rest, each Outcome, each Thread and each Lane
    std::condition_variable changed;  // a call has ended
    int unfinished = 0;               // the calls that have been queued and have not ended
    int owed = 0;                     // those of them that an exit waits for
    std::vector<int> released;        // the numbers of the groups that MLX has let go of
};

inline Shared &shared = *new Shared;
using Lock = std::unique_lock<std::mutex>;

// __cxa_eh_globals, in the Itanium C++ ABI.
struct Exceptions {
    void *volatile caught;
    volatile unsigned uncaught;
};

struct Outcome;
using Outcomes = std::vector<std::shared_ptr<Outcome>>;

// One that evaluates.
struct Thread {
    long id = 0;
    const Exceptions *exceptions = nullptr;  // its own, while it is inside MLX
};

struct Outcome {
    std::shared_ptr<Thread> thread;
    nv_threads threads{};
    bool is_owed = true;
    bool is_risky = false;     // as its Graph
    bool is_of_risks = false;  // and not of calls
    bool is_open = true;       // the thread is still inside this evaluation
    bool was_raised = false;   // its error has reached the program
    int unfinished = 0;        // of the calls that have been queued
    std::string error;         // empty unless it has failed

    bool has_succeeded() const { return !is_open && !unfinished && error.empty(); }

    // The first error stays, unless a later one quotes it.
    void fail(const std::string &text) {
        if (text.find(error) != std::string::npos) error = text;
    }
};

inline Outcome *first_failed(const Outcomes &outcomes) {
    for (auto &outcome : outcomes)
        if (!outcome->error.empty()) return outcome.get();
    return nullptr;
}

inline bool have_finished(const Outcomes &outcomes) {
    return std::none_of(outcomes.begin(), outcomes.end(), [](auto &it) { return it->unfinished; });
}

// The outcomes that a value rests on. That of its own evaluation comes last.
using Sources = std::shared_ptr<const Outcomes>;

// Those of the evaluation that this thread is in, if that has any calls.
inline thread_local Sources evaluating;

}  // namespace nuvec::mlx
