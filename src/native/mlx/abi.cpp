#include "mlx/abi.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <typeinfo>

namespace nuvec::mlx {
namespace {

// A method takes its object first.
struct {
    void *(*scheduler)();
    void (*enqueue)(void *, Stream, std::function<void()>);
    void (*check_error)(void *, Stream);
    void (*synchronize)(Stream);
    Stream (*default_stream)(Device);
    Stream (*own_stream)(ThreadLocalStream);
    void *(*raw_ptr)(void *);
    bool (*is_available)(const Array *);
    std::weak_ptr<void> (*compile_cache)();
    void (*clear_compile_cache)(const std::weak_ptr<void> &);
} found;

// Each C++ library has its own names for its types.
#ifdef _LIBCPP_VERSION
#define FUNCTION "NSt3__18functionIFvvEEE"
#define WEAK_CACHE "NSt3__18weak_ptrINS1_12CompileCacheEEE"
#else
#define FUNCTION "St8functionIFvvEE"
#define WEAK_CACHE "St8weak_ptrINS1_12CompileCacheEE"
#endif

}  // namespace

const char *bind(const char *file) {
    const std::pair<const char *, void *> wanted[] = {
        {"_ZN3mlx4core9scheduler9schedulerEv", &found.scheduler},
        {"_ZN3mlx4core9scheduler9Scheduler7enqueueENS0_6StreamE" FUNCTION, &found.enqueue},
        {"_ZN3mlx4core9scheduler9Scheduler11check_errorENS0_6StreamE", &found.check_error},
        {"_ZN3mlx4core11synchronizeENS0_6StreamE", &found.synchronize},
        {"_ZN3mlx4core14default_streamENS0_6DeviceE", &found.default_stream},
        {"_ZN3mlx4core31stream_from_thread_local_streamENS0_17ThreadLocalStreamE",
         &found.own_stream},
        {"_ZN3mlx4core9allocator6Buffer7raw_ptrEv", &found.raw_ptr},
        {"_ZNK3mlx4core5array12is_availableEv", &found.is_available},
        {"_ZN3mlx4core6detail13compile_cacheEv", &found.compile_cache},
        {"_ZN3mlx4core6detail19compile_clear_cacheERK" WEAK_CACHE, &found.clear_compile_cache},
    };
    void *library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return file;
    for (auto [name, function] : wanted) {
        void *address = dlsym(library, name);
        if (!address) return name;
        std::memcpy(function, &address, sizeof address);
    }
    return nullptr;
}

bool has_known_layout(const Array &a, const Array &b, const Array &sum) {
    // It follows a pointer only once the plain fields around it have proved right.
    return sum->size == 6 && sum->dtype.bytes == 4 &&
           sum->shape.first == sum->shape.inline_storage &&
           sum->shape.last == sum->shape.first + 2 && sum->shape.first[1] == 3 &&
           sum->status == Status::unscheduled && a->status == Status::available && sum->primitive &&
           !sum->data && a->data && a->data == b->data && b->offset == a->offset + 24 &&
           a->inputs.empty() && sum->siblings.empty() && sum->inputs.size() == 2 &&
           sum->inputs[0] == a && sum->inputs[1] == b &&
           sum->primitive->stream.index == resolve({}).index;
}

const Group *group_of_call(const ArrayDesc &array) {
    static constexpr char prefix[] = "N3mlx4core11distributed";
    const Primitive *primitive = array.primitive.get();
    if (!primitive || std::strncmp(typeid(*primitive).name(), prefix, sizeof prefix - 1))
        return nullptr;
    return &static_cast<const DistPrimitive *>(primitive)->group;
}

bool can_fail_late(const ArrayDesc &array) {
    // These throw for some values, or for a bad file. The others check when they are called.
    static constexpr char prefix[] = "N3mlx4core";
    static constexpr const char *names[] = {
        "4LoadE", "7InverseE", "8CholeskyE", "3SVDE", "3EigE", "4EighE", "3LUFE",
        "13MaskedScatterE"};
    const Primitive *primitive = array.primitive.get();
    if (!primitive || primitive->stream.device.type != DeviceType::cpu) return false;
    const char *name = typeid(*primitive).name();
    if (std::strncmp(name, prefix, sizeof prefix - 1)) return false;
    name += sizeof prefix - 1;
    return std::any_of(std::begin(names), std::end(names),
                       [&](auto it) { return *it == *name && !std::strcmp(it, name); });
}

bool is_available(const Array &array) { return found.is_available(&array); }

void *address_of(const ArrayDesc &array) {
    if (!array.size) return nullptr;
    return static_cast<char *>(found.raw_ptr(array.data.get())) + array.offset;
}

Stream resolve(const StreamOrDevice &stream) {
    if (auto *plain = std::get_if<Stream>(&stream)) return *plain;
    if (auto *local = std::get_if<ThreadLocalStream>(&stream)) return found.own_stream(*local);
    if (auto *device = std::get_if<Device>(&stream)) return found.default_stream(*device);
    auto *type = std::get_if<DeviceType>(&stream);
    return found.default_stream({type ? *type : DeviceType::cpu, 0});
}

void enqueue(Stream stream, std::function<void()> task) {
    found.enqueue(found.scheduler(), stream, std::move(task));
}

void synchronize(Stream stream) { found.synchronize(stream); }

void clear_compile_cache() { found.clear_compile_cache(found.compile_cache()); }

void check_error(Stream stream) { found.check_error(found.scheduler(), stream); }

}  // namespace nuvec::mlx
