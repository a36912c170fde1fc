// A nuvec group, as a backend of mx.distributed.
//
// MLX calls a backend from the thread that evaluates, in an order that follows from the graph. Each
// call is numbered there, and later runs on its stream's thread, in its turn. So calls on different
// streams pair alike on every rank.
#pragma once

#include "mlx/abi.h"
#include "mlx/outcome.h"

namespace nuvec::mlx {

// NV_ELEMENTS if nuvec does not know the array's dtype.
nv_element element_of(const ArrayDesc &array);

class Backend final : public GroupImpl, public std::enable_shared_from_this<Backend> {
public:
    const int number;  // Python's for the group

    // `caller` is null in a group of one, where MLX makes no calls. It must stay valid until
    // `number` is among the released ones.
    Backend(int its_number, nv_caller *caller, bool compares_threads);
    ~Backend() override;

    // Null if the group is of another backend.
    static std::shared_ptr<Backend> of(const Group &group);

    // Fails the group, since this rank will not make a call that the others count on. Blocks.
    void give_up(const std::string &why);

    Stream communication_stream(StreamOrDevice stream) override { return resolve(stream); }
    int rank() override { return caller_ ? caller_->rank : 0; }
    int size() override { return caller_ ? caller_->size : 1; }
    Group split(int color, int key) override;
    void all_sum(const Array &input, Array &output, Stream stream) override;
    void all_gather(const Array &input, Array &output, Stream stream) override;
    void send(const Array &input, int peer, Stream stream) override;
    void recv(Array &output, int peer, Stream stream) override;
    void all_max(const Array &input, Array &output, Stream stream) override;
    void all_min(const Array &input, Array &output, Stream stream) override;
    void sum_scatter(const Array &input, Array &output, Stream stream) override;

private:
    // Calls that pair by their order: the collectives, or the messages to or from one rank.
    struct Lane {
        uint64_t queued = 0, ended = 0;
        std::weak_ptr<Outcome> latest;
    };
    struct Task;

    void queue(nv_call_kind kind, const ArrayDesc *input, const ArrayDesc *output, int peer,
               Stream stream);
    void run(Task &task);
    void end(Task &task, const char *error);
    bool make(Task &task, char *message);

    nv_caller *const caller_;
    const bool compares_threads_;
    std::vector<Lane> lanes_;
};

}  // namespace nuvec::mlx
