// The mock driver's state, and the checks that every call starts with.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "../common.h"

enum Code {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    STUB_LIBRARY = 34,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_PTX = 218,
    UNSUPPORTED_PTX_VERSION = 222,
    NOT_FOUND = 500,
    NOT_READY = 600,
};

struct Stream;

// A point in a stream: the moment when `count` pieces of its work are done.
struct Mark {
    std::shared_ptr<Stream> stream;
    uint64_t count = 0;
};

struct Work {
    std::vector<Mark> after;
    std::function<void()> run;
};

// A device. Its address is also the handle of its primary context, the only kind there is here.
struct Device {
    std::string name;
    int position = 0;  // in MOCK_DEVICES, whatever CUDA_VISIBLE_DEVICES says
    int ordinal = -1;
    int major = 8, minor = 6;
    unsigned domain = 0, bus = 0, slot = 0;
    size_t memory = size_t(8) << 30, used = 0;
    int retains = 0;
    std::shared_ptr<Stream> default_stream;
    std::vector<std::shared_ptr<Stream>> streams;
    int multiprocessors = 4;
    // Held while work runs, and taken before `Driver::lock`.
    std::mutex engine;
    std::atomic<int> sticky_error{0};

    int architecture() const { return major * 10 + minor; }

    // The shared memory that a block may opt in to, from the CUDA programming guide's table of compute capabilities.
    int max_shared_bytes() const {
        int sm = architecture();
        int kibibytes = sm < 70 ? 48 : sm < 75 ? 96 : sm == 75 ? 64 : sm == 80 || sm == 87 ? 163 : sm >= 90 && sm < 120 ? 227 : 99;
        return kibibytes << 10;
    }
};

struct Launch;

// A graph's node: a kernel's launch, or else a library's call.
struct Node {
    void* handle;
    std::function<void()> run;
    std::shared_ptr<Launch> launch;
};

// A captured graph, in which each node depends on the one before it.
struct Graph {
    Device* device;
    std::thread::id capturer;
    std::vector<Node> nodes = {};
    bool is_destroyed = false;
};

struct Stream {
    Device* device;
    bool joins_default_stream;
    std::deque<Work> queue = {};
    uint64_t queued = 0, done = 0, last_polled = 0;
    // The graph that takes the stream's launches while it is capturing.
    std::shared_ptr<Graph> capture = {};
    // The threads that are in `cuStreamSynchronize`.
    int waiters = 0;
};

// The live handles of one kind. A handle's value is never reused, so a stale one is always caught.
template <class T> class Handles {
public:
    explicit Handles(const char* kind) : kind(kind) {}
    void* add(std::shared_ptr<T> object);
    // The object, whichever context it belongs to.
    std::shared_ptr<T> anywhere(void* handle);
    // The object, which must belong to the current context.
    std::shared_ptr<T> get(void* handle);
    std::shared_ptr<T> remove(void* handle);

private:
    const char* kind;
    std::map<void*, std::shared_ptr<T>> live;
};

struct Driver {
    // Guards all bookkeeping, and is never held while work runs.
    std::recursive_mutex lock;
    std::atomic<bool> initialised{false};
    std::vector<Device*> visible;
    uintptr_t last_handle = 0x1000;
};

inline Driver& driver = *new Driver;

#define LOCKED() std::lock_guard<std::recursive_mutex> locked(driver.lock)

// This thread's stack of contexts. It is plain data, so that it outlives the client's own thread-local destructors.
inline thread_local struct {
    Device* stack[64];
    int depth;
} contexts;

inline Device* current() { return contexts.depth ? contexts.stack[contexts.depth - 1] : nullptr; }

inline int driver_version() { return atoi(setting("MOCK_DRIVER_VERSION", "13000").c_str()); }

extern "C" __attribute__((weak, visibility("hidden"))) void mock_stub_marker();

enum class Needs { Nothing, Init, Context };

inline int enter(const char* call, Needs needs) {
    current_call = call;
    if (mock_stub_marker) return STUB_LIBRARY;
    Device* device = current();
    TRY(injected(call, device ? device->position : -1));
    if (needs != Needs::Nothing && !driver.initialised) return NOT_INITIALIZED;
    if (needs != Needs::Context) return SUCCESS;
    REQUIRE(device, "no context is current on this thread");
    LOCKED();
    REQUIRE(device->retains > 0, "the current context, of device %d, was released", device->position);
    return device->sticky_error;
}

#define ENTER(call, needs) TRY(enter(#call, Needs::needs))

inline void require_current(const Device* owner, const char* kind) {
    REQUIRE(owner == current(), "the %s belongs to device %d, but the context of device %d is current", kind,
            owner->position, current()->position);
}

template <class T> void* Handles<T>::add(std::shared_ptr<T> object) {
    LOCKED();
    void* handle = reinterpret_cast<void*>(driver.last_handle += 16);
    live[handle] = std::move(object);
    return handle;
}

template <class T> std::shared_ptr<T> Handles<T>::anywhere(void* handle) {
    LOCKED();
    auto found = live.find(handle);
    REQUIRE(found != live.end(), "%p is not a live %s", handle, kind);
    return found->second;
}

template <class T> std::shared_ptr<T> Handles<T>::get(void* handle) {
    auto object = anywhere(handle);
    require_current(object->device, kind);
    return object;
}

template <class T> std::shared_ptr<T> Handles<T>::remove(void* handle) {
    LOCKED();
    auto object = get(handle);
    live.erase(handle);
    return object;
}

// Poisons memory with a pattern that is NaN in every float type, so that a read of uninitialised memory shows.
inline void poison(char* start, size_t size) {
    constexpr uint64_t pattern = 0x7ff77ff77ff77ff7;
    size_t i = 0;
    for (; i + 8 <= size; i += 8) memcpy(start + i, &pattern, 8);
    memcpy(start + i, &pattern, size - i);
}
