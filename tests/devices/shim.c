// A Vulkan driver that forwards to lavapipe, logs some calls, and fails on demand. shim.rs controls it.
//
// It is compiled with REAL_DRIVER, the path of lavapipe, and NVIDIA_BUS. Unless NVIDIA_BUS is 0, it poses as an NVIDIA
// card on that PCI bus. The few Vulkan types that it needs are declared here, so that it builds without headers.
//
// Files in the folder SHIM_DIR act as switches (see switch.h). A file named `submit`, `wait`, `allocate`, `buffer`,
// `create` or `compile` makes those calls fail. With `stall`, no work appears to finish. With `drop`, command buffers
// are left out of their submission, which then succeeds, as a failed one does on Metal.
//
// Each logged call appends a letter to the file `calls` in that folder: c for a new device, b for a new buffer, f for a
// freed buffer, d for a dispatch, s for a submission, w for a wait, x for a dropped command buffer, and h or m for a
// pipeline cache that is made with or without data. With SHIM_CACHES_CODE, a pipeline cache has some data to give.
//
// Five variables inject other faults. SHIM_MISCOMPILE names an entry point whose float additions become subtractions.
// SHIM_MISREPORT_SUBGROUPS makes `subgroup_size` give the number of subgroups. SHIM_CRASH makes the driver crash as it
// loads. With SHIM_OVERCLAIM_MATRICES, it lists cooperative matrices, and by the value compiles their trial to nothing
// (`wrong`), refuses to compile it (`refuses`), or lacks their feature (`lacks`).
// With SHIM_TEARS_DOWN, it crashes if it is called while its exit handler runs.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../mock_cuda/switch.h"

enum { TIMEOUT = 2, OUT_OF_DEVICE_MEMORY = -2, INITIALIZATION_FAILED = -3, DEVICE_LOST = -4, FEATURE_NOT_PRESENT = -8 };

typedef void *Lookup(void *owner, const char *name);

static void *real_symbol(const char *name) {
    return dlsym(dlopen(REAL_DRIVER, RTLD_NOW | RTLD_LOCAL), name);
}

typedef struct { char text[4096]; } Path;

static Path control(const char *name) {
    Path path;
    snprintf(path.text, sizeof path.text, "%s/%s", getenv("SHIM_DIR"), name);
    return path;
}

static int failing(const char *name) {
    return is_switched_on(control(name).text);
}

static volatile int is_torn_down;

// With SHIM_TEARS_DOWN, a call after the exit has begun to unload the driver crashes, as it does in NVIDIA's.
static void tear_down(void) {
    is_torn_down = 1;
    usleep(100000);
}

__attribute__((constructor)) static void plan_teardown(void) {
    if (getenv("SHIM_TEARS_DOWN")) atexit(tear_down);
}

static void note(char letter) {
    if (is_torn_down) raise(SIGSEGV);
    int file = open(control("calls").text, O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (write(file, &letter, 1) != 1) abort();
    close(file);
}

#define MATRIX_EXTENSION "VK_KHR_cooperative_matrix"

static const char *overclaim(void) {
    return getenv("SHIM_OVERCLAIM_MATRICES");
}

typedef struct {
    uint32_t type; void *next; uint32_t flags;
    uint32_t queue_count; void *queues;
    uint32_t layer_count; void *layers;
    uint32_t extension_count; const char **extensions;
    void *features;
} DeviceInfo;

static int (*real_vkCreateDevice)(void *, DeviceInfo *, void *, void *);
static int vkCreateDevice(void *adapter, DeviceInfo *given, void *allocator, void *device) {
    note('c');
    if (failing("create")) return INITIALIZATION_FAILED;
    const char *kept[given->extension_count + 1];
    DeviceInfo info = *given;
    info.extensions = kept;
    info.extension_count = 0;
    for (uint32_t i = 0; i < given->extension_count; i++) {
        if (!overclaim() || strcmp(given->extensions[i], MATRIX_EXTENSION)) kept[info.extension_count++] = given->extensions[i];
        else if (!strcmp(overclaim(), "lacks")) return FEATURE_NOT_PRESENT;
    }
    return real_vkCreateDevice(adapter, &info, allocator, device);
}

static int (*real_vkAllocateMemory)(void *, void *, void *, void *);
static int vkAllocateMemory(void *device, void *info, void *allocator, void *memory) {
    if (failing("allocate")) return OUT_OF_DEVICE_MEMORY;
    return real_vkAllocateMemory(device, info, allocator, memory);
}

static int (*real_vkCreateBuffer)(void *, void *, void *, void *);
static int vkCreateBuffer(void *device, void *info, void *allocator, void *buffer) {
    if (failing("buffer")) return OUT_OF_DEVICE_MEMORY;
    note('b');
    return real_vkCreateBuffer(device, info, allocator, buffer);
}

static void (*real_vkDestroyBuffer)(void *, uint64_t, void *);
static void vkDestroyBuffer(void *device, uint64_t buffer, void *allocator) {
    note('f');
    real_vkDestroyBuffer(device, buffer, allocator);
}

static void (*real_vkCmdDispatch)(void *, uint32_t, uint32_t, uint32_t);
static void vkCmdDispatch(void *commands, uint32_t x, uint32_t y, uint32_t z) {
    note('d');
    real_vkCmdDispatch(commands, x, y, z);
}

typedef struct {
    uint32_t type; void *next;
    uint32_t wait_count; void *waits, *stages;
    uint32_t command_count; void **commands;
    uint32_t signal_count; void *signals;
} Submit;

static int (*real_vkQueueSubmit)(void *, uint32_t, Submit *, uint64_t);
static int vkQueueSubmit(void *queue, uint32_t count, Submit *given, uint64_t fence) {
    note('s');
    if (failing("submit")) return DEVICE_LOST;
    if (count != 1) abort();
    void *kept[given->command_count + 1];
    Submit submit = *given;
    submit.commands = kept;
    submit.command_count = 0;
    for (uint32_t i = 0; i < given->command_count; i++) {
        if (failing("drop")) note('x');
        else kept[submit.command_count++] = given->commands[i];
    }
    return real_vkQueueSubmit(queue, 1, &submit, fence);
}

static int (*real_vkWaitSemaphores)(void *, void *, uint64_t);
static int vkWaitSemaphores(void *device, void *info, uint64_t timeout) {
    note('w');
    if (failing("stall")) return usleep(timeout / 1000), TIMEOUT;
    return failing("wait") ? DEVICE_LOST : real_vkWaitSemaphores(device, info, timeout);
}

static int (*real_vkGetSemaphoreCounterValue)(void *, uint64_t, void *);
static int vkGetSemaphoreCounterValue(void *device, uint64_t semaphore, uint64_t *value) {
    if (failing("stall")) return *value = 0;
    return failing("wait") ? DEVICE_LOST : real_vkGetSemaphoreCounterValue(device, semaphore, value);
}

// Numbers from the SPIR-V specification. An instruction's first word has its length in the high half and its opcode in
// the low half.
enum { HEADER_WORDS = 5, OP_ENTRY_POINT = 15, OP_DECORATE = 71, OP_FADD = 129, OP_FSUB = 131 };
enum { BUILT_IN = 11, SUBGROUP_SIZE = 36, NUM_SUBGROUPS = 38 };

typedef struct { uint32_t type; void *next; uint32_t flags; size_t bytes; uint32_t *code; } ShaderInfo;

// A compute shader that does nothing. The entry point's name goes in the four zeros.
enum { EMPTY_SHADER_NAME = 13 };
static uint32_t empty_shader[] = {
    0x07230203, 0x10000, 0, 5, 0,
    2 << 16 | 17, 1,                            // OpCapability Shader
    3 << 16 | 14, 0, 1,                         // OpMemoryModel Logical GLSL450
    7 << 16 | OP_ENTRY_POINT, 5, 1, 0, 0, 0, 0, // OpEntryPoint GLCompute %1
    6 << 16 | 16, 1, 17, 1, 1, 1,               // OpExecutionMode %1 LocalSize 1 1 1
    2 << 16 | 19, 2,                            // %2 = OpTypeVoid
    3 << 16 | 33, 3, 2,                         // %3 = OpTypeFunction %2
    5 << 16 | 54, 2, 1, 0, 3,                   // %1 = OpFunction %2 None %3
    2 << 16 | 248, 4, 1 << 16 | 253,            // %4 = OpLabel, OpReturn
    1 << 16 | 56,                               // OpFunctionEnd
};

static int (*real_vkCreateShaderModule)(void *, ShaderInfo *, void *, void *);
static int vkCreateShaderModule(void *device, ShaderInfo *given, void *allocator, void *module) {
    if (failing("compile")) return INITIALIZATION_FAILED;
    const char *victim = getenv("SHIM_MISCOMPILE");
    ShaderInfo info = *given;
    const char trial[] = "try_matrices";
    if (overclaim() && memmem(given->code, given->bytes, trial, sizeof trial)) {
        if (strcmp(overclaim(), "wrong")) return INITIALIZATION_FAILED;
        memcpy(empty_shader + EMPTY_SHADER_NAME, trial, sizeof trial);
        info.code = empty_shader;
        info.bytes = sizeof empty_shader;
        return real_vkCreateShaderModule(device, &info, allocator, module);
    }
    info.code = memcpy(malloc(info.bytes), given->code, info.bytes);
    int is_victim = 0, misreports = getenv("SHIM_MISREPORT_SUBGROUPS") != NULL;
    for (uint32_t *word = info.code + HEADER_WORDS; word < info.code + info.bytes / 4; word += *word >> 16) {
        if ((*word & 0xffff) == OP_ENTRY_POINT) is_victim = victim && !strcmp((char *)(word + 3), victim);
        int is_width = (*word & 0xffff) == OP_DECORATE && word[2] == BUILT_IN && word[3] == SUBGROUP_SIZE;
        if (is_width && misreports) word[3] = NUM_SUBGROUPS;
        if ((*word & 0xffff) == OP_FADD && is_victim) *word += OP_FSUB - OP_FADD;
    }
    int result = real_vkCreateShaderModule(device, &info, allocator, module);
    free(info.code);
    return result;
}

static const char CACHED_CODE[64] = "what a driver would keep, after Vulkan's header";

typedef struct { uint32_t type; void *next; uint32_t flags; size_t bytes; void *data; } CacheInfo;

static int (*real_vkCreatePipelineCache)(void *, CacheInfo *, void *, void *);
static int vkCreatePipelineCache(void *device, CacheInfo *info, void *allocator, void *cache) {
    note(info->bytes ? 'h' : 'm');
    if (info->bytes && (info->bytes != sizeof CACHED_CODE || memcmp(info->data, CACHED_CODE, info->bytes))) abort();
    return real_vkCreatePipelineCache(device, &(CacheInfo){info->type}, allocator, cache);
}

static int (*real_vkGetPipelineCacheData)(void *, uint64_t, size_t *, void *);
static int vkGetPipelineCacheData(void *device, uint64_t cache, size_t *bytes, void *data) {
    if (!getenv("SHIM_CACHES_CODE")) return real_vkGetPipelineCacheData(device, cache, bytes, data);
    *bytes = sizeof CACHED_CODE;
    if (data) memcpy(data, CACHED_CODE, *bytes);
    return 0;
}

enum { NVIDIA = 0x10de, DISCRETE_GPU = 2, PCI_BUS_INFO = 1000212000, MATRIX_FEATURES = 1000506000 };

typedef struct { uint32_t api_version, driver_version, vendor, model, kind; } Properties;
typedef struct Link { uint32_t type; struct Link *next; uint32_t fields[]; } Link;
typedef struct { char name[256]; uint32_t version; } Extension;

static void (*real_vkGetPhysicalDeviceProperties)(void *, Properties *);
static void vkGetPhysicalDeviceProperties(void *adapter, Properties *properties) {
    real_vkGetPhysicalDeviceProperties(adapter, properties);
    properties->vendor = NVIDIA;
    properties->kind = DISCRETE_GPU;
}

static void (*real_vkGetPhysicalDeviceProperties2)(void *, Link *);
static void vkGetPhysicalDeviceProperties2(void *adapter, Link *chain) {
    real_vkGetPhysicalDeviceProperties2(adapter, chain);
    vkGetPhysicalDeviceProperties(adapter, (Properties *)chain->fields);
    for (const uint32_t address[4] = {0, NVIDIA_BUS, 0, 0}; chain; chain = chain->next) {
        if (chain->type == PCI_BUS_INFO) memcpy(chain->fields, address, sizeof address);
    }
}

static int (*real_vkEnumerateDeviceExtensionProperties)(void *, void *, uint32_t *, Extension *);
static int vkEnumerateDeviceExtensionProperties(void *adapter, void *layer, uint32_t *count, Extension *list) {
    uint32_t room = *count;
    int result = real_vkEnumerateDeviceExtensionProperties(adapter, layer, count, list);
    if (list && *count == room) return result;
    if (list) list[*count] = overclaim() ? (Extension){MATRIX_EXTENSION, 2} : (Extension){"VK_EXT_pci_bus_info", 2};
    ++*count;
    return result;
}

static void (*real_vkGetPhysicalDeviceFeatures2)(void *, Link *);
static void vkGetPhysicalDeviceFeatures2(void *adapter, Link *chain) {
    real_vkGetPhysicalDeviceFeatures2(adapter, chain);
    for (; chain; chain = chain->next) {
        if (chain->type == MATRIX_FEATURES) chain->fields[0] = strcmp(overclaim(), "lacks") != 0;
    }
}

// Lists one shape: 8 x 8 x 8, of f16 with f32 sums, in a subgroup.
static int list_matrices(void *adapter, uint32_t *count, Link *list) {
    const uint32_t shape[] = {8, 8, 8, 0, 0, 1, 1, 0, 3};
    if (list) memcpy(list->fields, shape, sizeof shape);
    *count = 1;
    return 0;
}

static void *intercept(const char *name, void *real);

static Lookup *real_vkGetDeviceProcAddr;
static void *vkGetDeviceProcAddr(void *device, const char *name) {
    return intercept(name, real_vkGetDeviceProcAddr(device, name));
}

#define WRAP(function)                                                      \
    if (!strcmp(name, #function) || !strcmp(name, #function "KHR")) {       \
        real_##function = real;                                             \
        return function;                                                    \
    }

static void *intercept(const char *name, void *real) {
    if (overclaim() && !strcmp(name, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")) return list_matrices;
    if (!real) return NULL;
    WRAP(vkGetDeviceProcAddr)
    WRAP(vkCreateDevice)
    WRAP(vkAllocateMemory)
    WRAP(vkCreateBuffer)
    WRAP(vkDestroyBuffer)
    WRAP(vkCreateShaderModule)
    WRAP(vkCreatePipelineCache)
    WRAP(vkGetPipelineCacheData)
    WRAP(vkCmdDispatch)
    WRAP(vkQueueSubmit)
    WRAP(vkWaitSemaphores)
    WRAP(vkGetSemaphoreCounterValue)
    if (overclaim()) WRAP(vkGetPhysicalDeviceFeatures2)
    if (NVIDIA_BUS || overclaim()) WRAP(vkEnumerateDeviceExtensionProperties)
    if (!NVIDIA_BUS) return real;
    WRAP(vkGetPhysicalDeviceProperties)
    WRAP(vkGetPhysicalDeviceProperties2)
    return real;
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    Lookup *lookup = real_symbol("vk_icdGetInstanceProcAddr");
    return intercept(name, lookup(instance, name));
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    Lookup *lookup = real_symbol("vk_icdGetPhysicalDeviceProcAddr");
    return overclaim() ? intercept(name, lookup(instance, name)) : lookup(instance, name);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    if (getenv("SHIM_CRASH")) raise(SIGSEGV), abort();
    int (*negotiate)(uint32_t *) = real_symbol("vk_icdNegotiateLoaderICDInterfaceVersion");
    return negotiate(version);
}
