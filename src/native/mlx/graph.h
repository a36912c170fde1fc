// Which arrays were computed from which calls.
//
// MLX forgets an array's inputs as it evaluates it. So each graph is read just before that, and an
// array that rests on a call gets a *mark*, with that call's outcome, unless that has succeeded.
//
//     y = all_sum(x); z = y + 1; w = x * 2
//     mx.async_eval(z, w)   # marks y and z, but not w
//     (y * 2).item()        # finds y's mark, and raises if the sum has failed
//
// The same goes for an array that rests on a *risk*: an operation that can fail late, as the
// inverse of a singular matrix does. MLX raises that error once, and a later call would send it.
//
// The GIL owns the marks. None holds an array, which would keep MLX from reusing its memory.
#pragma once

#include <unordered_map>

#include "mlx/abi.h"
#include "mlx/outcome.h"

namespace nuvec::mlx {

using WeakArrays = std::vector<std::weak_ptr<ArrayDesc>>;

// What it takes to evaluate some arrays.
struct Graph {
    Outcomes sources;           // from the marks on its evaluated arrays
    WeakArrays calls;           // the outputs of those that it has still to make
    std::vector<Stream> risky;  // the streams of its risks
    bool is_risky = false;      // it has a risk, or rests on one that is under way

    void add(const Array &root);

    // Marks its arrays that MLX has evaluated, or queued. `of_calls` is for those that rest on a
    // call or a source, and `of_risks` for those that rest on a risk.
    void mark(const Sources &of_calls, const std::shared_ptr<Outcome> &of_risks) const;

private:
    enum RestsOn : unsigned { NOTHING, CALL, RISK, BOTH };

    unsigned visit_evaluated(const Array &array);
    unsigned visit_unscheduled(const Array &array);

    WeakArrays dependents_[BOTH + 1];                          // by what they rest on
    std::unordered_map<const ArrayDesc *, unsigned> visited_;  // with what it rests on
};

// Whether a read would need neither a wait nor a check.
bool is_ready(const Array &array);

// Marks those of them that MLX has evaluated, or queued.
void mark(const WeakArrays &arrays, const Sources &sources);

}  // namespace nuvec::mlx
