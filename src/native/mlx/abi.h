// MLX's own types, as far as nuvec uses them, so that nuvec builds without MLX. Each repeats the
// layout of the type with its name in MLX's headers. nuvec/mlx/requirements.py checks the installed
// MLX against them before anything else here runs.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

namespace nuvec::mlx {

enum class DeviceType { cpu, gpu };

struct Device {
    DeviceType type;
    int index;
};

struct Stream {
    int index;
    Device device;
};

struct ThreadLocalStream : Stream {};

using StreamOrDevice = std::variant<std::monostate, Stream, ThreadLocalStream, Device, DeviceType>;

template <typename T> struct SmallVector {
    std::allocator<T> allocator;
    T *first, *last, *end_of_storage;
    T inline_storage[10];

    const T *begin() const { return first; }
    const T *end() const { return last; }
};

struct Dtype {
    int value;
    uint8_t bytes;
};

struct Event {
    Stream stream;
    std::shared_ptr<void> event;
    uint64_t value;
};

struct Primitive {
    virtual ~Primitive() = default;
    Stream stream;
};

enum class Status { unscheduled, evaluated, available };

struct ArrayDesc;
using Array = std::shared_ptr<ArrayDesc>;  // the only field of MLX's `array`

struct ArrayDesc {
    SmallVector<int32_t> shape;
    SmallVector<int64_t> strides;
    size_t size;
    Dtype dtype;
    std::shared_ptr<Primitive> primitive;
    Status status;
    Event event;
    bool is_tracer;
    std::shared_ptr<void> data;  // starts with an allocator::Buffer
    int64_t offset;
    size_t data_size;
    uint8_t flags;
    std::vector<Array> inputs, siblings;
};

struct GroupImpl {
    virtual ~GroupImpl() = default;
    virtual Stream communication_stream(StreamOrDevice stream) = 0;
    virtual int rank() = 0;
    virtual int size() = 0;
    virtual std::shared_ptr<GroupImpl> split(int color, int key) = 0;
    virtual void all_sum(const Array &input, Array &output, Stream stream) = 0;
    virtual void all_gather(const Array &input, Array &output, Stream stream) = 0;
    virtual void send(const Array &input, int peer, Stream stream) = 0;
    virtual void recv(Array &output, int peer, Stream stream) = 0;
    virtual void all_max(const Array &input, Array &output, Stream stream) = 0;
    virtual void all_min(const Array &input, Array &output, Stream stream) = 0;
    virtual void sum_scatter(const Array &input, Array &output, Stream stream) = 0;
};

using Group = std::shared_ptr<GroupImpl>;  // the only field of MLX's `Group`

struct DistPrimitive : Primitive {
    Group group;
};

// Finds MLX's functions through its Python module's file. Returns one that is missing, or null.
const char *bind(const char *file);

// Whether `sum` reads as `a + b`, not yet evaluated, with both int32[2, 3] and `b` a slice of `a`'s
// memory that starts 24 bytes further on.
bool has_known_layout(const Array &a, const Array &b, const Array &sum);

// The group of the call that makes this array, or null if no call does.
const Group *group_of_call(const ArrayDesc &array);

// Whether its operation can fail on its stream, once MLX has taken it for evaluated.
bool can_fail_late(const ArrayDesc &array);

// Whether it can be read with no wait. Throws the error of its evaluation, once.
bool is_available(const Array &array);

void *address_of(const ArrayDesc &array);
Stream resolve(const StreamOrDevice &stream);  // the CPU's default one, if it names none
void enqueue(Stream stream, std::function<void()> task);
void synchronize(Stream stream);
void clear_compile_cache();  // this thread's
// Throws the error of one of the stream's earlier tasks, which takes it off the stream.
void check_error(Stream stream);

}  // namespace nuvec::mlx
