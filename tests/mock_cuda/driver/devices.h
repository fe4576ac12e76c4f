// The driver's calls for initialisation, for devices and their attributes, and for contexts.
#pragma once

#include "streams.h"

inline Device* describe_device(int position, const std::string& fields) {
    auto* device = new Device;
    device->position = position;
    device->bus = position + 1;
    device->name = "Mock GPU";
    device->default_stream = std::make_shared<Stream>(Stream{device, false});
    device->streams = {device->default_stream};
    for (auto& field : split(fields, ',')) {
        const char* text = field.c_str();
        if (starts_with(field, "name=")) {
            device->name = field.substr(5);
            continue;
        }
        REQUIRE(sscanf(text, "cc=%d.%d", &device->major, &device->minor) == 2 ||
                    sscanf(text, "pci=%x:%x:%x", &device->domain, &device->bus, &device->slot) == 3 ||
                    sscanf(text, "sms=%d", &device->multiprocessors) == 1 ||
                    sscanf(text, "memory=%zu", &device->memory) == 1,
                "MOCK_DEVICES: `%s` is not name=, cc=, pci=, sms= or memory=", text);
    }
    return device;
}

inline std::vector<Device*> installed_devices() {
    std::string text = setting("MOCK_DEVICES", "1");
    auto lines = isdigit(text[0]) ? std::vector<std::string>(atoi(text.c_str())) : split(text, ';');
    std::vector<Device*> devices;
    for (auto& line : lines) devices.push_back(describe_device(devices.size(), line));
    return devices;
}

// Every byte of a device's UUID is 0xa0 plus its position.
inline int uuid_byte(const Device& device) { return 0xa0 + device.position; }

inline bool is_named(const Device& device, const std::string& word) {
    char byte[12];
    snprintf(byte, sizeof byte, "%02x", uuid_byte(device));
    std::string uuid = "GPU";
    for (int i = 0; i < 16; i++) uuid += (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "") + std::string(byte);
    return word == std::to_string(device.position) || (word.size() > 5 && starts_with(uuid, word));
}

inline int find_visible_devices() {
    std::vector<Device*> installed = installed_devices(), visible;
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    if (!chosen) visible = installed;
    for (auto& word : split(chosen ? chosen : "", ',')) {
        Device* named = nullptr;
        for (Device* device : installed) named = is_named(*device, word) ? device : named;
        // The list ends at its first invalid entry.
        if (!named) break;
        if (std::count(visible.begin(), visible.end(), named)) return INVALID_DEVICE;
        visible.push_back(named);
    }
    for (size_t i = 0; i < visible.size(); i++) visible[i]->ordinal = i;
    driver.visible = visible;
    return visible.empty() ? NO_DEVICE : SUCCESS;
}

#define DEVICE_AT(ordinal)                                                                 \
    if (ordinal < 0 || size_t(ordinal) >= driver.visible.size()) return INVALID_DEVICE; \
    [[maybe_unused]] Device& device = *driver.visible[ordinal]

EXPORT int cuInit(unsigned flags) {
    ENTER(cuInit, Nothing);
    REQUIRE(flags == 0, "the flags are %u, not 0", flags);
    static const int result = find_visible_devices();
    record("result=%d", result);
    driver.initialised = result == SUCCESS;
    return result;
}

EXPORT int cuDriverGetVersion(int* version) {
    ENTER(cuDriverGetVersion, Nothing);
    *version = driver_version();
    return SUCCESS;
}

// From 12.9 on, the real NVRTC asks a loaded driver for its private tables, and crashes if this function is missing.
EXPORT int cuGetExportTable(const void**, const void*) { return NOT_FOUND; }

inline int describe_code(int code, const char** text) {
    bool is_known = code >= 0 && code <= 999;
    *text = is_known ? "an error from the mock driver" : nullptr;
    return is_known ? SUCCESS : INVALID_VALUE;
}

EXPORT int cuGetErrorString(int code, const char** text) {
    ENTER(cuGetErrorString, Nothing);
    return describe_code(code, text);
}

EXPORT int cuGetErrorName(int code, const char** text) {
    ENTER(cuGetErrorName, Nothing);
    return describe_code(code, text);
}

EXPORT int cuDeviceGetCount(int* count) {
    ENTER(cuDeviceGetCount, Init);
    *count = driver.visible.size();
    return SUCCESS;
}

EXPORT int cuDeviceGet(int* handle, int ordinal) {
    ENTER(cuDeviceGet, Init);
    DEVICE_AT(ordinal);
    *handle = ordinal;
    return SUCCESS;
}

EXPORT int cuDeviceGetName(char* name, int room, int ordinal) {
    ENTER(cuDeviceGetName, Init);
    DEVICE_AT(ordinal);
    snprintf(name, room, "%s", device.name.c_str());
    return SUCCESS;
}

EXPORT int cuDeviceGetPCIBusId(char* address, int room, int ordinal) {
    ENTER(cuDeviceGetPCIBusId, Init);
    DEVICE_AT(ordinal);
    REQUIRE(room >= 13, "an address needs 13 bytes, not %d", room);
    snprintf(address, room, "%04X:%02X:%02X.0", device.domain, device.bus, device.slot);
    return SUCCESS;
}

EXPORT int cuDeviceGetUuid_v2(char* uuid, int ordinal) {
    ENTER(cuDeviceGetUuid, Init);
    DEVICE_AT(ordinal);
    memset(uuid, uuid_byte(device), 16);
    return SUCCESS;
}

EXPORT int cuDeviceTotalMem_v2(size_t* bytes, int ordinal) {
    ENTER(cuDeviceTotalMem, Init);
    DEVICE_AT(ordinal);
    *bytes = device.memory;
    return SUCCESS;
}

inline int attribute_of(const Device& device, int attribute) {
    switch (attribute) {
        case 1: case 2: case 3: return 1024;  // threads in a block, and along its x and y
        case 4: return 64;                    // along its z
        case 5: return INT32_MAX;             // blocks along a grid's x
        case 6: case 7: return 65535;         // along its y and z
        case 8: return 48 << 10;              // shared memory in a block
        case 10: return 32;                   // warp size
        case 12: return 65536;                // registers in a block
        case 16: return device.multiprocessors;
        case 17: return 0;                    // has a watchdog
        case 18: return 0;                    // is integrated
        case 19: return 1;                    // can map host memory
        case 20: return 0;                    // compute mode
        case 33: return device.bus;
        case 34: return device.slot;
        case 39: return 1536;                 // threads in a multiprocessor
        case 41: return 1;                    // unified addressing
        case 50: return device.domain;
        case 75: return device.major;
        case 76: return device.minor;
        case 97: return device.max_shared_bytes();
        case 115: return 0;                   // has memory pools
        default: broken("the mock does not know attribute %d", attribute);
    }
}

EXPORT int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    ENTER(cuDeviceGetAttribute, Init);
    DEVICE_AT(ordinal);
    *value = attribute_of(device, attribute);
    return SUCCESS;
}

EXPORT int cuDevicePrimaryCtxRetain(Device** context, int ordinal) {
    ENTER(cuDevicePrimaryCtxRetain, Init);
    DEVICE_AT(ordinal);
    LOCKED();
    record("device=%d", device.position);
    device.retains++;
    *context = &device;
    return SUCCESS;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    ENTER(cuDevicePrimaryCtxRelease, Init);
    DEVICE_AT(ordinal);
    LOCKED();
    REQUIRE(device.retains > 0, "the context of device %d is not retained", device.position);
    record("device=%d", device.position);
    // The last release resets the context, which is the only cure for a sticky error.
    if (--device.retains == 0) {
        discard_work(device);
        device.sticky_error = 0;
    }
    return SUCCESS;
}

inline void require_context(const Device* context) {
    LOCKED();
    bool exists = std::count(driver.visible.begin(), driver.visible.end(), context);
    REQUIRE(exists && context->retains > 0, "%p is not a retained context", context);
}

inline void push_context(Device* context) {
    require_context(context);
    REQUIRE(size_t(contexts.depth) < std::size(contexts.stack), "contexts are pushed and never popped");
    contexts.stack[contexts.depth++] = context;
}

EXPORT int cuCtxPushCurrent_v2(Device* context) {
    ENTER(cuCtxPushCurrent, Init);
    push_context(context);
    return SUCCESS;
}

EXPORT int cuCtxPopCurrent_v2(Device** context) {
    ENTER(cuCtxPopCurrent, Init);
    REQUIRE(current(), "no context is current on this thread");
    if (context) *context = current();
    contexts.depth--;
    return SUCCESS;
}

EXPORT int cuCtxSetCurrent(Device* context) {
    ENTER(cuCtxSetCurrent, Init);
    if (current()) contexts.depth--;
    if (context) push_context(context);
    return SUCCESS;
}

EXPORT int cuCtxGetCurrent(Device** context) {
    ENTER(cuCtxGetCurrent, Init);
    *context = current();
    return SUCCESS;
}

EXPORT int cuCtxGetDevice(int* ordinal) {
    ENTER(cuCtxGetDevice, Init);
    if (!current()) return INVALID_CONTEXT;
    *ordinal = current()->ordinal;
    return SUCCESS;
}

EXPORT int cuCtxSynchronize() {
    ENTER(cuCtxSynchronize, Context);
    return finish_device(*current());
}

// For the cuBLAS mock: the current device's position and major compute capability.
EXPORT int mock_current_device(const char* call, int* position, int* major) {
    TRY(enter(call, Needs::Context));
    *position = current()->position, *major = current()->major;
    return SUCCESS;
}
