// Device memory, page-locked host memory, and copies.
#pragma once

#include <sys/mman.h>

#include "streams.h"

constexpr size_t PAGE = 4096;

// An allocation ends just before an inaccessible page, so that a kernel that overruns it faults.
struct Allocation {
    Device* device;
    bool is_host;
    size_t size, mapped;
    char *mapping, *start;

    size_t slack() const { return mapping + mapped - PAGE - (start + size); }
};

inline auto& allocations = *new std::map<const char*, Allocation>;

constexpr size_t ALIGNMENT = 256;
constexpr char UNTOUCHED = 0x5a;
// Only this much of an allocation is poisoned, since touching all of a huge one would make the host commit it.
constexpr size_t MAX_POISONED = 64 << 20;

inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

inline int allocate(char** address, size_t size, bool is_host) {
    REQUIRE(size > 0, "the size is 0");
    Device& device = *current();
    Allocation made{&device, is_host, size, round_up(size, PAGE) + 2 * PAGE, nullptr, nullptr};
    {
        LOCKED();
        if (!is_host && size > device.memory - device.used) return OUT_OF_MEMORY;
        void* mapping = mmap(nullptr, made.mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
        made.mapping = static_cast<char*>(mapping);
        made.start = made.mapping + made.mapped - PAGE - round_up(size, ALIGNMENT);
        device.used += is_host ? 0 : size;
        allocations[made.start] = made;
    }
    mprotect(made.mapping + PAGE, made.mapped - 2 * PAGE, PROT_READ | PROT_WRITE);
    poison(made.start, std::min(size, MAX_POISONED));
    memset(made.start + size, UNTOUCHED, made.slack());
    record("device=%d bytes=%zu", device.position, size);
    *address = made.start;
    return SUCCESS;
}

// The allocation that holds `address` or ends at it.
inline const Allocation* allocation_at(const char* address) {
    LOCKED();
    auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return nullptr;
    const Allocation& found = std::prev(after)->second;
    return address <= found.start + found.size ? &found : nullptr;
}

inline int release(char* address, bool is_host) {
    finish_device(*current());
    LOCKED();
    const Allocation* found = allocation_at(address);
    REQUIRE(found && found->start == address && found->is_host == is_host,
            "%p is not the start of a live allocation of this kind", address);
    require_current(found->device, "memory");
    for (size_t i = 0; i < found->slack(); i++) {
        REQUIRE(address[found->size + i] == UNTOUCHED, "an allocation of %zu bytes was overrun", found->size);
    }
    record("device=%d bytes=%zu", found->device->position, found->size);
    found->device->used -= is_host ? 0 : found->size;
    munmap(found->mapping, found->mapped);
    allocations.erase(address);
    return current()->sticky_error;
}

inline void require_inside(const Allocation& allocation, const char* address, size_t size, const char* what) {
    size_t offset = address - allocation.start;
    REQUIRE(size <= allocation.size - offset, "%s takes %zu bytes from byte %zu of an allocation of %zu", what,
            size, offset, allocation.size);
}

inline void require_on(const Device* device, const char* address, size_t size, const char* what) {
    LOCKED();
    const Allocation* found = allocation_at(address);
    REQUIRE(found, "%s, %p, is not in device memory", what, address);
    REQUIRE(found->device == device, "%s is memory of device %d, used on device %d", what, found->device->position,
            device->position);
    require_inside(*found, address, size, what);
}

inline bool is_page_locked(const char* address, size_t size) {
    LOCKED();
    const Allocation* found = allocation_at(address);
    if (!found) return false;
    REQUIRE(found->is_host, "the host pointer %p is in device memory", address);
    require_inside(*found, address, size, "the host side");
    return true;
}

EXPORT int cuMemAlloc_v2(char** address, size_t size) {
    ENTER(cuMemAlloc, Context);
    return allocate(address, size, false);
}

EXPORT int cuMemFree_v2(char* address) {
    ENTER(cuMemFree, Context);
    return release(address, false);
}

EXPORT int cuMemAllocHost_v2(char** address, size_t size) {
    ENTER(cuMemAllocHost, Context);
    return allocate(address, size, true);
}

EXPORT int cuMemHostAlloc(char** address, size_t size, unsigned flags) {
    ENTER(cuMemHostAlloc, Context);
    REQUIRE(flags <= 7, "%u is not a set of this call's flags", flags);
    return allocate(address, size, true);
}

EXPORT int cuMemFreeHost(char* address) {
    ENTER(cuMemFreeHost, Context);
    return release(address, true);
}

EXPORT int cuMemGetInfo_v2(size_t* free, size_t* total) {
    ENTER(cuMemGetInfo, Context);
    LOCKED();
    *total = current()->memory;
    *free = *total - current()->used;
    return SUCCESS;
}

inline Mark copy(void* stream, char* to, const char* from, size_t size) {
    record("device=%d bytes=%zu", current()->position, size);
    return enqueue(stream_of(stream), [=] { memcpy(to, from, size); });
}

// Pageable memory is staged before the call returns; page-locked memory is read when the copy runs.
inline Mark upload(void* stream, char* to, const char* from, size_t size) {
    require_on(current(), to, size, "the destination");
    if (is_page_locked(from, size)) return copy(stream, to, from, size);
    record("device=%d bytes=%zu", current()->position, size);
    enqueue(stream_of(stream), [to, staged = std::string(from, size)] { memcpy(to, staged.data(), staged.size()); });
    return {};
}

inline Mark download(void* stream, char* to, const char* from, size_t size) {
    require_on(current(), from, size, "the source");
    is_page_locked(to, size);
    return copy(stream, to, from, size);
}

inline int copy_between(void* stream, char* to, Device* to_device, const char* from, Device* from_device, size_t size) {
    require_on(to_device, to, size, "the destination");
    require_on(from_device, from, size, "the source");
    REQUIRE(to + size <= from || from + size <= to, "the source and the destination overlap");
    copy(stream, to, from, size);
    return SUCCESS;
}

template <class T> int fill(void* stream, T* to, T value, size_t count) {
    REQUIRE(reinterpret_cast<uintptr_t>(to) % sizeof(T) == 0, "%p is not aligned to %zu bytes", to, sizeof(T));
    require_on(current(), reinterpret_cast<char*>(to), count * sizeof(T), "the destination");
    enqueue(stream_of(stream), [=] { std::fill_n(to, count, value); });
    return SUCCESS;
}

EXPORT int cuMemcpyHtoD_v2(char* to, const char* from, size_t size) {
    ENTER(cuMemcpyHtoD, Context);
    return reach(upload(nullptr, to, from, size));
}

EXPORT int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t size, void* stream) {
    ENTER(cuMemcpyHtoDAsync, Context);
    upload(stream, to, from, size);
    return SUCCESS;
}

EXPORT int cuMemcpyDtoH_v2(char* to, const char* from, size_t size) {
    ENTER(cuMemcpyDtoH, Context);
    return reach(download(nullptr, to, from, size));
}

EXPORT int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t size, void* stream) {
    ENTER(cuMemcpyDtoHAsync, Context);
    download(stream, to, from, size);
    return SUCCESS;
}

EXPORT int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t size, void* stream) {
    ENTER(cuMemcpyDtoDAsync, Context);
    return copy_between(stream, to, current(), from, current(), size);
}

EXPORT int cuMemcpyPeerAsync(char* to, Device* to_context, const char* from, Device* from_context, size_t size,
                             void* stream) {
    ENTER(cuMemcpyPeerAsync, Context);
    return copy_between(stream, to, to_context, from, from_context, size);
}

EXPORT int cuMemsetD8Async(uint8_t* to, uint8_t value, size_t count, void* stream) {
    ENTER(cuMemsetD8Async, Context);
    return fill(stream, to, value, count);
}

EXPORT int cuMemsetD32Async(uint32_t* to, uint32_t value, size_t count, void* stream) {
    ENTER(cuMemsetD32Async, Context);
    return fill(stream, to, value, count);
}

// For the cuBLAS mock.
EXPORT void mock_require_memory(const char* address, size_t size, const char* what) {
    require_on(current(), address, size, what);
}
