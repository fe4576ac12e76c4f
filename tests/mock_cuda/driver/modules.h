// Modules, and the launch of their kernels.
#pragma once

#include "../compiler.h"
#include "loader.h"

struct Module {
    Device* device;
    std::string source;
    std::unique_ptr<Image> quick, optimised = {};
    std::atomic<bool> is_unloaded{false};
    double milliseconds_run = 0;
    unsigned launches = 0;
};

struct Function {
    Device* device;
    std::shared_ptr<Module> module;
    std::string name;
    const Entry& entry;
    // The most dynamic shared memory that a launch may ask for.
    size_t max_dynamic_shared = MAX_SHARED_BYTES - module->quick->shared_bytes();
};

inline auto& modules = *new Handles<Module>("module");
inline auto& functions = *new Handles<Function>("function");

// A module is compiled again with optimisation once it has run for about as long as that compilation takes.
constexpr double MILLISECONDS_BEFORE_OPTIMISING = 150;
constexpr size_t MAX_PARAMETER_BYTES = 4096;

inline int load_module(void** handle, const char* cubin, bool is_from_ptx) {
    CubinHeader header;
    if (strncmp(cubin, header.magic, sizeof header.magic) != 0) return INVALID_IMAGE;
    memcpy(&header, cubin, sizeof header);
    const char* contents = cubin + sizeof header;
    if (header.checksum != header.checksum_with(contents)) return INVALID_IMAGE;
    Device* device = current();
    int major = header.architecture / 10, minor = header.architecture % 10;
    if (is_from_ptx) {
        if (int(header.toolkit) > driver_version()) return UNSUPPORTED_PTX_VERSION;
        if (major * 10 + minor > device->major * 10 + device->minor) return INVALID_PTX;
    } else {
        // A cubin runs on any driver of its major release or later, and on later chips of its generation.
        if (int(header.toolkit) / 1000 > driver_version() / 1000) return INVALID_IMAGE;
        if (major != device->major || minor > device->minor) return NO_BINARY_FOR_GPU;
    }
    record("device=%d arch=%u format=%s", device->position, header.architecture, is_from_ptx ? "ptx" : "cubin");
    std::string object(contents, header.object_size), source(contents + header.object_size, header.source_size);
    *handle = modules.add(std::shared_ptr<Module>(new Module{device, source, std::make_unique<Image>(object)}));
    return SUCCESS;
}

inline int load_image(void** handle, const char* image) {
    REQUIRE(image, "the image is null");
    unsigned toolkit, architecture;
    int opening = 0;
    if (*image != '/' || sscanf(image, PTX_OPENING "%n", &toolkit, &architecture, &opening) != 2) {
        return load_module(handle, image, false);
    }
    auto digit = [](char c) { return c <= '9' ? c - '0' : c - 'a' + 10; };
    std::string cubin;
    for (const char* at = image + opening; at[0] && at[1]; at += 2) cubin += digit(at[0]) << 4 | digit(at[1]);
    return load_module(handle, cubin.data(), true);
}

EXPORT int cuModuleLoadData(void** module, const char* image) {
    ENTER(cuModuleLoadData, Context);
    return load_image(module, image);
}

EXPORT int cuModuleUnload(void* module) {
    ENTER(cuModuleUnload, Context);
    modules.remove(module)->is_unloaded = true;
    record("device=%d", current()->position);
    return finish_device(*current());
}

EXPORT int cuModuleGetFunction(void** function, void* handle, const char* name) {
    ENTER(cuModuleGetFunction, Context);
    auto module = modules.get(handle);
    auto found = module->quick->entries.find(name);
    if (found == module->quick->entries.end()) return NOT_FOUND;
    *function = functions.add(std::make_shared<Function>(Function{current(), module, name, *found->second}));
    return SUCCESS;
}

EXPORT int cuFuncSetAttribute(void* handle, int attribute, int value) {
    ENTER(cuFuncSetAttribute, Context);
    auto function = functions.get(handle);
    REQUIRE(attribute == 8, "the mock sets only the most dynamic shared memory, and not attribute %d", attribute);
    if (value < 0 || value + int(function->module->quick->shared_bytes()) > current()->max_shared_bytes()) return INVALID_VALUE;
    function->max_dynamic_shared = value;
    return SUCCESS;
}

// A block's dynamic shared memory. It ends at a page that faults.
class DynamicShared {
public:
    explicit DynamicShared(size_t bytes) : bytes(round_up(bytes, 128)), room(round_up(bytes, PAGE)) {
        if (!bytes) return;
        void* made = mmap(nullptr, room + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(made != MAP_FAILED && mprotect(made, room, PROT_READ | PROT_WRITE) == 0, "the host has no memory for a block");
        mapping = static_cast<char*>(made);
    }
    DynamicShared(const DynamicShared&) = delete;
    ~DynamicShared() {
        if (mapping) munmap(mapping, room + PAGE);
    }

    // The memory for the next block, full of NaNs.
    char* fresh() const {
        if (!mapping) return nullptr;
        poison(mapping + room - bytes, bytes);
        return mapping + room - bytes;
    }

private:
    size_t bytes, room;
    char* mapping = nullptr;
};

// A launch's parameters, copied during the call as the real driver copies them.
struct Arguments {
    struct alignas(16) Slot {
        char bytes[16];
    };
    std::vector<Slot> slots;
    std::vector<size_t> starts;

    Arguments(const Entry& entry, void** values) {
        size_t total = 0;
        for (unsigned i = 0; i < entry.count; i++) {
            REQUIRE(values && values[i], "parameter %u is missing", i);
            size_t size = entry.parameters[i] == Entry::POINTER ? sizeof(void*) : entry.parameters[i];
            starts.push_back(slots.size());
            slots.resize(slots.size() + round_up(size, sizeof(Slot)) / sizeof(Slot));
            memcpy(&slots[starts[i]], values[i], size);
            total += size;
        }
        REQUIRE(total <= MAX_PARAMETER_BYTES, "the parameters take %zu bytes", total);
    }

    template <class T> T get(unsigned index) const {
        T value;
        memcpy(&value, &slots[starts[index]], sizeof value);
        return value;
    }
};

inline void check_pointers(const Function& function, const Arguments& arguments) {
    for (unsigned i = 0; i < function.entry.count; i++) {
        if (function.entry.parameters[i] != Entry::POINTER) continue;
        // A translated shader trusts the length in words that follows each of its pointers.
        bool has_length = function.name == "wgtensor_main" && i + 1 < function.entry.count;
        size_t size = has_length ? arguments.get<uint64_t>(i + 1) * 4 : 0;
        const char* address = arguments.get<const char*>(i);
        std::string what = "parameter " + std::to_string(i) + " of " + function.name;
        if (address || size) require_on(function.device, address, size, what.c_str());
    }
}

inline void check_shape(const Function& function, Dim3 grid, Dim3 block) {
    REQUIRE(grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535,
            "the grid (%u, %u, %u) is empty or past the limits", grid.x, grid.y, grid.z);
    Hash threads = Hash(block.x) * block.y * block.z;
    unsigned most = std::min(function.entry.max_threads, 1024u);
    REQUIRE(threads > 0 && threads <= most && block.z <= 64, "the block (%u, %u, %u) is empty or past %s's limit of %u",
            block.x, block.y, block.z, function.name.c_str(), most);
}

inline const Image& fastest_image(Module& module) {
    if (!module.optimised && module.milliseconds_run > MILLISECONDS_BEFORE_OPTIMISING) {
        Compiled compiled = compile(module.source, OptLevel::Optimised);
        REQUIRE(!compiled.object.empty(), "a module does not compile when optimised: %s", compiled.log.c_str());
        module.optimised = std::make_unique<Image>(compiled.object);
    }
    return module.optimised ? *module.optimised : *module.quick;
}

inline void run_grid(const Function& function, Dim3 grid, Dim3 size, size_t shared_bytes, Arguments& arguments) {
    static const uint64_t most_blocks = atoll(std::string(setting("MOCK_MOST_BLOCKS", "0")).c_str());
    if (most_blocks && uint64_t(grid.x) * grid.y * grid.z > most_blocks) return;
    Module& module = *function.module;
    REQUIRE(!module.is_unloaded, "the module of %s was unloaded with a launch still queued", function.name.c_str());
    std::vector<void*> values;
    for (size_t start : arguments.starts) values.push_back(&arguments.slots[start]);
    Block block(function.name.c_str(), size, values.data());
    block.architecture = function.device->architecture();
    DynamicShared dynamic_shared(shared_bytes);
    // A GPU promises no order, so every other launch of a module runs back to front.
    bool backwards = module.launches++ % 2;
    uint64_t count = uint64_t(grid.x) * grid.y * grid.z;
    for (uint64_t step = 0; step < count; step++) {
        uint64_t i = backwards ? count - 1 - step : step;
        const Image& image = fastest_image(module);
        double start = milliseconds_now();
        Dim3 index{unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
        *image.built_ins() = {{}, index, size, grid};
        image.poison_shared_memory();
        block.dynamic_shared = dynamic_shared.fresh();
        block.run(image.entries.at(function.name)->call, image.built_ins(), image.synchronises, backwards);
        module.milliseconds_run += milliseconds_now() - start;
    }
}

// A kernel with its grid and arguments, which is queued once or is a node of a graph.
struct Launch {
    std::shared_ptr<Function> function;
    Dim3 grid, block;
    size_t shared_bytes;
    Arguments arguments;
    // Whether it is a programmatic dependent launch.
    bool starts_early;

    // The rules that hold each time that it is queued.
    void check() const {
        REQUIRE(!function->module->is_unloaded, "the module of %s was unloaded", function->name.c_str());
        check_pointers(*function, arguments);
    }

    void run() { run_grid(*function, grid, block, shared_bytes, arguments); }
};

inline int prepare_launch(std::shared_ptr<Launch>* launch, void* handle, Dim3 grid, Dim3 block, unsigned shared_bytes,
                          void** values, void** extra, bool starts_early) {
    auto function = functions.get(handle);
    REQUIRE(!function->module->is_unloaded, "the module of %s was unloaded", function->name.c_str());
    REQUIRE(!extra, "the mock does not take `extra`");
    if (shared_bytes > function->max_dynamic_shared) return INVALID_VALUE;
    check_shape(*function, grid, block);
    REQUIRE(!starts_early || (current()->major >= 9 && function->module->source.find("griddepcontrol.wait") != std::string::npos),
            "%s may start before the previous kernel ends, and does not wait for it", function->name.c_str());
    *launch = std::make_shared<Launch>(Launch{function, grid, block, shared_bytes, {function->entry, values}, starts_early});
    (*launch)->check();
    return SUCCESS;
}

inline int launch_kernel(void* handle, Dim3 grid, Dim3 block, unsigned shared_bytes, void* stream, void** values,
                         void** extra, bool starts_early) {
    std::shared_ptr<Launch> launch;
    TRY(prepare_launch(&launch, handle, grid, block, shared_bytes, values, extra, starts_early));
    record("device=%d kernel=%s grid=%u,%u,%u block=%u,%u,%u%s", current()->position, launch->function->name.c_str(),
           grid.x, grid.y, grid.z, block.x, block.y, block.z, starts_early ? " early" : "");
    enqueue_kernel(stream_of(stream), [launch] { launch->run(); }, launch);
    return SUCCESS;
}

EXPORT int cuLaunchKernel(void* handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** values,
                          void** extra) {
    ENTER(cuLaunchKernel, Context);
    return launch_kernel(handle, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, values, extra, false);
}

// `CUlaunchConfig`.
struct LaunchConfig {
    Dim3 grid, block;
    unsigned shared_bytes;
    void* stream;
    struct Attribute {
        int id, padding, value[16];
    }* attributes;
    unsigned attribute_count;
};

// It is logged, and can be made to fail, as `cuLaunchKernel`.
EXPORT int cuLaunchKernelEx(const LaunchConfig* config, void* handle, void** values, void** extra) {
    ENTER(cuLaunchKernel, Context);
    constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;
    bool starts_early = false;
    for (unsigned i = 0; i < config->attribute_count; i++) {
        auto& attribute = config->attributes[i];
        REQUIRE(attribute.id == PROGRAMMATIC_STREAM_SERIALIZATION, "the mock does not know attribute %d", attribute.id);
        starts_early = attribute.value[0];
    }
    return launch_kernel(handle, config->grid, config->block, config->shared_bytes, config->stream, values, extra, starts_early);
}
