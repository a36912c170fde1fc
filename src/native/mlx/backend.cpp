#include "mlx/backend.h"

#include <sys/mman.h>

#include <cstring>
#include <stdexcept>
#include <typeinfo>

#include "mlx/earlier_errors.h"

namespace nuvec::mlx {
namespace {

constexpr char TWO_THREADS[] =
    "two threads use the group at once, so their calls could pair differently on each rank. Give "
    "each thread a group of its own, from Group.split";

// MLX keeps no CPU buffer over 32 MiB, so such an output is fresh memory. Faulting that in 4 KiB at
// a time takes longer than the transfer.
void ask_for_huge_pages([[maybe_unused]] void *output, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr size_t HUGE_PAGE = 2 << 20, LEAST = 32 << 20;
    size_t lead = -reinterpret_cast<uintptr_t>(output) % HUGE_PAGE;
    if (bytes >= LEAST)
        madvise(static_cast<char *>(output) + lead, (bytes - lead) / HUGE_PAGE * HUGE_PAGE,
                MADV_HUGEPAGE);
#endif
}

// A scalar counts as one element.
std::string shape_of(const ArrayDesc &array) {
    std::string text;
    for (int32_t length : array.shape) text += (text.empty() ? "" : ", ") + std::to_string(length);
    return text.empty() ? "1" : text;
}

}  // namespace

nv_element element_of(const ArrayDesc &array) {
    static constexpr nv_element elements[] = {
        NV_BOOL, NV_U8,  NV_U16, NV_U32, NV_U64, NV_I8,   NV_I16,
        NV_I32,  NV_I64, NV_F16, NV_F32, NV_F64, NV_BF16, NV_C64};
    size_t index = static_cast<size_t>(array.dtype.value);
    return index < std::size(elements) ? elements[index] : NV_ELEMENTS;
}

struct Backend::Task {
    nv_call call{};
    std::string shape, objection;
    size_t input_bytes = 0, output_bytes = 0;
    Stream stream{};
    Lane *lane = nullptr;
    uint64_t turn = 0;
    Sources sources;
    bool is_watched = false;  // its outcome will be looked at

    // Once an evaluation has failed, the inputs of its other calls may be wrong.
    static const char *object(void *context) {
        Task &task = *static_cast<Task *>(context);
        Lock lock(shared.mutex);
        if (Outcome *failed = first_failed(*task.sources)) task.objection = failed->error;
        return task.objection.empty() ? nullptr : task.objection.c_str();
    }
};

Backend::Backend(int its_number, nv_caller *caller, bool compares_threads)
    : number(its_number), caller_(caller), compares_threads_(compares_threads),
      lanes_(1 + 2 * static_cast<size_t>(size())) {}

Backend::~Backend() {
    Lock lock(shared.mutex);
    shared.released.push_back(number);
}

std::shared_ptr<Backend> Backend::of(const Group &group) {
    GroupImpl *plain = group.get();
    return typeid(*plain) == typeid(Backend) ? std::static_pointer_cast<Backend>(group) : nullptr;
}

void Backend::give_up(const std::string &why) {
    char message[NV_MESSAGE_BYTES];
    nv_call call{};
    call.context = const_cast<char *>(why.c_str());
    call.objection = [](void *text) { return static_cast<const char *>(text); };
    caller_->call(caller_, &call, message);
}

Group Backend::split(int, int) { throw std::runtime_error("Split nuvec's groups from Python."); }

void Backend::all_sum(const Array &input, Array &output, Stream stream) {
    queue(NV_CALL_SUM, input.get(), output.get(), 0, stream);
}

void Backend::all_gather(const Array &input, Array &output, Stream stream) {
    queue(NV_CALL_GATHER, input.get(), output.get(), 0, stream);
}

void Backend::send(const Array &input, int peer, Stream stream) {
    queue(NV_CALL_SEND, input.get(), nullptr, peer, stream);
}

void Backend::recv(Array &output, int peer, Stream stream) {
    queue(NV_CALL_RECEIVE, nullptr, output.get(), peer, stream);
}

void Backend::all_max(const Array &input, Array &output, Stream stream) {
    queue(NV_CALL_MAX, input.get(), output.get(), 0, stream);
}

void Backend::all_min(const Array &input, Array &output, Stream stream) {
    queue(NV_CALL_MIN, input.get(), output.get(), 0, stream);
}

// A sum whose output is smaller than its input.
void Backend::sum_scatter(const Array &input, Array &output, Stream stream) {
    all_sum(input, output, stream);
}

// MLX keeps the arrays' memory until the stream has run the task.
void Backend::queue(nv_call_kind kind, const ArrayDesc *input, const ArrayDesc *output, int peer,
                    Stream stream) {
    if (stream.device.type != DeviceType::cpu)
        throw std::runtime_error("nuvec's calls run on the CPU. Pass stream=mx.cpu, or none.");
    const ArrayDesc &counted = input ? *input : *output;
    auto task = std::make_shared<Task>();
    nv_call &call = task->call;
    call.kind = kind, call.element = element_of(counted), call.peer = peer;
    call.count = static_cast<int64_t>(counted.size);
    call.shape = (task->shape = shape_of(counted)).c_str();
    call.objection = Task::object, call.context = task.get();
    if (call.element == NV_ELEMENTS) call.refusal = "nuvec does not know this dtype of MLX's";
    if (input)
        call.input = address_of(*input), task->input_bytes = input->size * input->dtype.bytes;
    if (output)
        call.output = address_of(*output), task->output_bytes = output->size * output->dtype.bytes;
    task->stream = stream;
    task->lane = &lanes_.at(kind < NV_CALL_SEND ? 0 : 1 + 2 * peer + (kind == NV_CALL_SEND));
    task->is_watched = evaluating != nullptr;
    task->sources =
        evaluating ? evaluating : std::make_shared<Outcomes>(1, std::make_shared<Outcome>());
    const auto &outcome = task->sources->back();
    if (compares_threads_ && kind < NV_CALL_SEND) call.threads = outcome->threads;

    // Under the lock, so that no stream holds two tasks in another order than their turns.
    Lock lock(shared.mutex);
    auto latest = task->lane->latest.lock();
    if (latest && latest->is_open && latest->thread != outcome->thread) call.refusal = TWO_THREADS;
    enqueue(stream, [self = shared_from_this(), task] { self->run(*task); });
    task->turn = task->lane->queued++;
    task->lane->latest = outcome;
    outcome->unfinished++;
    shared.unfinished++;
    shared.owed += outcome->is_owed;
}

void Backend::run(Task &task) {
    std::exception_ptr earlier = note_earlier_error(task.stream, *task.sources->back());
    if (!task.call.refusal) {
        Lock lock(shared.mutex);
        shared.changed.wait(lock, [&] { return task.lane->ended >= task.turn; });
    }
    char message[NV_MESSAGE_BYTES];
    bool is_complete = make(task, message);
    end(task, is_complete ? nullptr : message);
    if (earlier) std::rethrow_exception(earlier);  // which puts it back on the stream
    if (!is_complete && !task.is_watched) throw std::runtime_error(message);
}

bool Backend::make(Task &task, char *message) {
    nv_call call = task.call;
    if (call.output != call.input) ask_for_huge_pages(call.output, task.output_bytes);
    if (call.kind != NV_CALL_SUM || task.output_bytes == task.input_bytes)
        return caller_->call(caller_, &call, message);
    std::unique_ptr<char[]> whole(new (std::nothrow) char[task.input_bytes]);
    if (!(call.output = whole.get())) call.refusal = "it has no memory for the whole sum";
    if (!caller_->call(caller_, &call, message)) return false;
    std::memcpy(task.call.output, &whole[rank() * task.output_bytes], task.output_bytes);
    return true;
}

void Backend::end(Task &task, const char *error) {
    // MLX still computes with it, and does not check an index. So that is -1, or 0 if unsigned.
    bool is_unsigned = task.call.element == NV_BOOL ||
                       (task.call.element >= NV_U8 && task.call.element <= NV_U64);
    if (error && task.output_bytes)
        std::memset(task.call.output, is_unsigned ? 0 : 0xff, task.output_bytes);
    Outcome &outcome = *task.sources->back();
    Lock lock(shared.mutex);
    if (error) outcome.fail(error);
    outcome.unfinished--;
    shared.unfinished--;
    shared.owed -= outcome.is_owed;
    task.lane->ended++;
    shared.changed.notify_all();
}

}  // namespace nuvec::mlx
