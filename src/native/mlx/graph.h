// Which arrays were computed from which calls.
//
// MLX forgets an array's inputs as it evaluates it. So each graph is read just before that, and an
// array that rests on a call gets a *mark*, with that call's outcome, unless that has succeeded.
//
//     y = all_sum(x); z = y + 1; w = x * 2
//     mx.async_eval(z, w)   # marks y and z, but not w
//     (y * 2).item()        # finds y's mark, and raises if the sum has failed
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
    Outcomes sources;       // from the marks on its evaluated arrays
    WeakArrays calls;       // the outputs of those that it has still to make
    WeakArrays dependents;  // its unevaluated arrays that rest on either of those

    void add(const Array &root);

private:
    bool visit_evaluated(const Array &array);

    std::unordered_map<const ArrayDesc *, bool> visited_;  // with whether it is a dependent
};

// Whether a read would need neither a wait nor a check.
bool is_ready(const Array &array);

// Marks those of them that MLX has evaluated, or queued.
void mark(const WeakArrays &arrays, const Sources &sources);

}  // namespace nuvec::mlx
