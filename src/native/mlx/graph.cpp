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

// MLX may raise a stream's error between queueing an operation and noting that it has. If that
// works in its input's memory, evaluating the array again would apply it twice.
bool was_cut_short(const ArrayDesc &array) {
    return array.data && std::any_of(array.inputs.begin(), array.inputs.end(),
                                     [&](const Array &input) { return input->data == array.data; });
}

}  // namespace

unsigned Graph::visit_evaluated(const Array &array) {
    const Outcomes *its = sources_of(array);
    if (!its) return NOTHING;
    Lock lock(shared.mutex);
    for (auto &outcome : *its)
        if (!outcome->has_succeeded() && !std::count(sources.begin(), sources.end(), outcome))
            sources.push_back(outcome), is_risky |= outcome->is_of_risks;
    return CALL;
}

unsigned Graph::visit_unscheduled(const Array &array) {
    if (group_of_call(*array)) return calls.push_back(array), CALL;
    if (was_cut_short(*array)) {
        sources.push_back(std::make_shared<Outcome>());
        sources.back()->fail("MLX raised an error while it computed this array. Make it anew.");
    }
    if (!can_fail_late(*array)) return NOTHING;
    Stream stream = array->primitive->stream;
    auto is_same = [&](Stream it) { return it.index == stream.index; };
    if (std::none_of(risky.begin(), risky.end(), is_same)) risky.push_back(stream);
    is_risky = true;
    return RISK;
}

// With a stack of its own, since a graph may be a chain of a million arrays.
void Graph::add(const Array &root) {
    struct Visit {
        const Array *array;
        size_t next_input;
        unsigned rests_on;
    };
    std::vector<Visit> stack;
    // Returns what it is known to rest on. An array with one owner comes up only once.
    auto enter = [&](const Array &array) -> unsigned {
        if (array->status != Status::unscheduled) return visit_evaluated(array);
        if (array.use_count() > 1)
            if (auto seen = visited_.find(array.get()); seen != visited_.end()) return seen->second;
        stack.push_back({&array, 0, visit_unscheduled(array)});
        return NOTHING;
    };
    enter(root);
    while (!stack.empty()) {
        size_t top = stack.size() - 1;
        const Array &array = *stack[top].array;
        if (stack[top].next_input < array->inputs.size()) {
            unsigned known = enter(array->inputs[stack[top].next_input++]);
            stack[top].rests_on |= known;
            continue;
        }
        unsigned rests_on = stack[top].rests_on;
        stack.pop_back();
        auto leave = [&](const Array &output) {
            if (output.use_count() > 1) visited_.emplace(output.get(), rests_on);
            if (rests_on) dependents_[rests_on].push_back(output);
        };
        leave(array);
        for (const Array &sibling : array->siblings) leave(sibling);
        if (top) stack.back().rests_on |= rests_on;
    }
}

void Graph::mark(const Sources &of_calls, const std::shared_ptr<Outcome> &of_risks) const {
    mlx::mark(dependents_[CALL], of_calls);
    if (risky.empty()) return;
    mlx::mark(dependents_[RISK], std::make_shared<Outcomes>(1, of_risks));
    auto both = std::make_shared<Outcomes>(*of_calls);
    both->push_back(of_risks);
    mlx::mark(dependents_[BOTH], both);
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
