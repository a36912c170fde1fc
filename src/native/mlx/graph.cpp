#include "mlx/graph.h"

namespace nuvec::mlx {
namespace {

struct Mark {
    std::weak_ptr<ArrayDesc> array;
    Sources sources;

    bool is_needless() const {
        return array.expired() || std::all_of(sources->begin(), sources->end(),
                                              [](auto &it) { return it->has_succeeded(); });
    }
};

auto &marks = *new std::unordered_map<const ArrayDesc *, Mark>;
size_t sweep_at = 0;

const Outcomes *sources_of(const Array &array) {
    auto found = marks.find(array.get());
    if (found == marks.end()) return nullptr;
    Lock lock(shared.mutex);
    if (!found->second.is_needless()) return found->second.sources.get();
    marks.erase(found);
    return nullptr;
}

}  // namespace

bool Graph::visit_evaluated(const Array &array) {
    const Outcomes *its = sources_of(array);
    if (!its) return false;
    Lock lock(shared.mutex);
    for (auto &outcome : *its)
        if (!outcome->has_succeeded() && !std::count(sources.begin(), sources.end(), outcome))
            sources.push_back(outcome);
    return true;
}

// With a stack of its own, since a graph may be a chain of a million arrays.
void Graph::add(const Array &root) {
    struct Visit {
        const Array *array;
        size_t next_input;
        bool is_dependent;
    };
    std::vector<Visit> stack;
    // Returns whether it is known to be a dependent. An array with one owner comes up only once.
    auto enter = [&](const Array &array) {
        if (array->status != Status::unscheduled) return visit_evaluated(array);
        if (array.use_count() > 1)
            if (auto seen = visited_.find(array.get()); seen != visited_.end()) return seen->second;
        bool is_call = group_of_call(*array);
        if (is_call) calls.push_back(array);
        stack.push_back({&array, 0, is_call});
        return false;
    };
    enter(root);
    while (!stack.empty()) {
        size_t top = stack.size() - 1;
        const Array &array = *stack[top].array;
        if (stack[top].next_input < array->inputs.size()) {
            if (enter(array->inputs[stack[top].next_input++])) stack[top].is_dependent = true;
            continue;
        }
        bool is_dependent = stack[top].is_dependent;
        stack.pop_back();
        auto leave = [&](const Array &output) {
            if (output.use_count() > 1) visited_.emplace(output.get(), is_dependent);
            if (is_dependent) dependents.push_back(output);
        };
        leave(array);
        for (const Array &sibling : array->siblings) leave(sibling);
        if (is_dependent && top) stack.back().is_dependent = true;
    }
}

bool is_ready(const Array &array) {
    return array->status != Status::unscheduled && !array->event.event && !sources_of(array);
}

void mark(const WeakArrays &arrays, const Sources &sources) {
    for (auto &weak : arrays)
        if (Array array = weak.lock(); array && array->status != Status::unscheduled)
            marks[array.get()] = {weak, sources};
    if (marks.size() < sweep_at) return;
    Lock lock(shared.mutex);
    for (auto it = marks.begin(); it != marks.end();)
        it = it->second.is_needless() ? marks.erase(it) : std::next(it);
    sweep_at = 2 * marks.size() + 64;
}

}  // namespace nuvec::mlx
