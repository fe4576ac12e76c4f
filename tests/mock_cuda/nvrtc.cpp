// A mock of libnvrtc, whose cubins hold x86-64 code. Its file name gives its major version.

#include <dlfcn.h>

#include <algorithm>

#include "compiler.h"
#include "cubin.h"

namespace {

enum { SUCCESS, INVALID_OPTION = 5, COMPILATION = 6, BUILTIN_OPERATION_FAILURE = 7 };

struct Release {
    int major, minor;
    std::string folder;
    std::vector<int> architectures;
};

const Release& release() {
    static const Release& found = *[] {
        Dl_info self;
        dladdr(prelude_text, &self);
        std::string path = self.dli_fname;
        size_t name = path.rfind('/') + 1;
        auto* made = new Release{12, 9, path.substr(0, name), {}};
        const char* listed = "50,52,53,60,61,62,70,72,75,80,86,87,89,90,100,101,103,120,121";
        if (path.find(".so.13", name) != path.npos) {
            made->major = 13, made->minor = 0;
            listed = "75,80,86,87,88,89,90,100,103,110,120,121";
        }
        for (auto& number : split(setting("MOCK_NVRTC_ARCHS", listed), ',')) {
            made->architectures.push_back(atoi(number.c_str()));
        }
        return made;
    }();
    return found;
}

struct Program {
    static constexpr uint64_t LIVE = 0x6d6172676f7270;
    uint64_t state = LIVE;
    std::string source, name, log, cubin, ptx;
};

Program& live(Program* program) {
    REQUIRE(program && program->state == Program::LIVE, "%p is not a live program", program);
    return *program;
}

struct Options {
    int architecture = release().major == 12 ? 52 : 75;
    bool wants_cubin = false;
    std::string defines;
};

bool is_ignored_option(const std::string& name) {
    for (const char* known : {"std", "fmad", "ftz", "prec-div", "prec-sqrt", "ptxas-options", "Xptxas",
                              "lineinfo", "generate-line-info", "restrict", "maxrregcount", "w", "dopt",
                              "disable-warnings", "diag-suppress", "minimal", "default-device",
                              "device-as-default-execution-space", "extra-device-vectorization"}) {
        if (name == known) return true;
    }
    return false;
}

// Applies one option. Returns NVRTC's error message, or an empty string if the option is valid.
std::string parse_option(const std::string& option, Options& options) {
    size_t start = std::min(option.find_first_not_of('-'), option.size()), equals = option.find('=');
    std::string name = option.substr(start, equals - start);
    std::string value = equals == option.npos ? "" : option.substr(equals + 1);
    if (starts_with(option, "-D")) {
        options.defines += "#define " + name.substr(1) + " " + (value.empty() ? "1" : value) + "\n";
    } else if (start > 0 && (name == "arch" || name == "gpu-architecture")) {
        options.wants_cubin = starts_with(value, "sm_");
        options.architecture = atoi(value.c_str() + value.find('_') + 1);
        auto& known = release().architectures;
        bool is_known = std::count(known.begin(), known.end(), options.architecture);
        if (!is_known || !(options.wants_cubin || starts_with(value, "compute_"))) {
            return "nvrtc: error: invalid value for --gpu-architecture (-arch)\n";
        }
    } else if (start == 0 || !is_ignored_option(name)) {
        return "nvrtc: error: unrecognized option " + option + " found\n";
    }
    return "";
}

// Source text that describes each kernel to the driver's loader. A kernel's declaration must start its line.
std::string entries(const std::string& source) {
    const std::string opening = "extern \"C\" __global__ void ", bounds = "__launch_bounds__(";
    std::string text;
    for (auto& line : split(source, '\n')) {
        if (!starts_with(line, opening)) continue;
        std::string rest = line.substr(opening.size()), limits;
        if (starts_with(rest, bounds)) {
            size_t end = bounds.size();
            for (int depth = 1; depth > 0 && end < rest.size(); end++) {
                depth += (rest[end] == '(') - (rest[end] == ')');
            }
            limits = ", " + rest.substr(bounds.size(), end - 1 - bounds.size());
            rest.erase(0, rest.find_first_not_of(' ', end));
        }
        std::string name = rest.substr(0, rest.find_first_of(" ("));
        text += "\nextern \"C\" constexpr mock_entry mock_entry_" + name + " = mock_describe<" + name +
                ">(" + name + limits + ");";
    }
    return text + "\n";
}

// If the source holds the text of MOCK_MISCOMPILE, makes each of its kernels return before it does anything.
std::string miscompiled(std::string source) {
    std::string victim = setting("MOCK_MISCOMPILE", "");
    if (victim.empty() || source.find(victim) == std::string::npos) return source;
    for (size_t at = 0; (at = source.find("\nextern \"C\" __global__", at)) != std::string::npos;) {
        at = source.find('{', at) + 1;
        source.insert(at, " if (threadIdx.x < 1024) return;");
    }
    return source;
}

void package(Program& program, const Options& options, const std::string& object, const std::string& source) {
    CubinHeader header;
    header.architecture = options.architecture;
    header.toolkit = release().major * 1000 + release().minor * 10;
    header.object_size = object.size();
    header.source_size = source.size();
    std::string contents = object + source;
    header.checksum = header.checksum_with(contents.data());
    std::string cubin = std::string(reinterpret_cast<char*>(&header), sizeof header) + contents;
    char opening[80];
    snprintf(opening, sizeof opening, PTX_OPENING, header.toolkit, header.architecture);
    program.ptx = opening;
    for (uint8_t byte : cubin) {
        program.ptx += "0123456789abcdef"[byte >> 4];
        program.ptx += "0123456789abcdef"[byte & 15];
    }
    // A virtual architecture gives no cubin.
    program.cubin = options.wants_cubin ? cubin : "";
}

int give_size(size_t* out, size_t size) {
    *out = size;
    return SUCCESS;
}

int give(char* out, const std::string& bytes, size_t terminators) {
    memcpy(out, bytes.c_str(), bytes.size() + terminators);
    return SUCCESS;
}

}  // namespace

#define ENTER() TRY(injected(current_call = __func__, -1))

EXPORT int nvrtcVersion(int* major, int* minor) {
    ENTER();
    *major = release().major, *minor = release().minor;
    return SUCCESS;
}

EXPORT int nvrtcGetNumSupportedArchs(int* count) {
    ENTER();
    *count = release().architectures.size();
    return SUCCESS;
}

EXPORT int nvrtcGetSupportedArchs(int* architectures) {
    ENTER();
    std::copy(release().architectures.begin(), release().architectures.end(), architectures);
    return SUCCESS;
}

EXPORT const char* nvrtcGetErrorString(int code) {
    switch (code) {
        case SUCCESS: return "NVRTC_SUCCESS";
        case INVALID_OPTION: return "NVRTC_ERROR_INVALID_OPTION";
        case COMPILATION: return "NVRTC_ERROR_COMPILATION";
        case BUILTIN_OPERATION_FAILURE: return "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE";
        default: return "NVRTC_ERROR unknown";
    }
}

EXPORT int nvrtcCreateProgram(Program** program, const char* source, const char* name, int headers,
                              const char* const*, const char* const*) {
    ENTER();
    REQUIRE(program && source, "the program or its source is null");
    REQUIRE(headers == 0, "the mock takes no headers");
    *program = new Program;
    (*program)->source = source;
    (*program)->name = name && *name ? name : "default_program";
    return SUCCESS;
}

EXPORT int nvrtcDestroyProgram(Program** program) {
    ENTER();
    // The emptied struct is not freed, so that a later use of the handle is caught.
    Program released = std::move(live(*program));
    (*program)->state = 0;
    *program = nullptr;
    return SUCCESS;
}

EXPORT int nvrtcCompileProgram(Program* handle, int count, const char* const* words) {
    ENTER();
    Program& program = live(handle);
    Options options;
    for (int i = 0; i < count; i++) {
        program.log = parse_option(words[i], options);
        if (!program.log.empty()) return INVALID_OPTION;
    }
    std::string version = std::to_string(release().major) + "." + std::to_string(release().minor);
    std::string builtins = "libnvrtc-builtins.so." + version;
    if (access((release().folder + builtins).c_str(), R_OK) != 0) {
        program.log = "nvrtc: error: failed to open " + builtins + ".\n";
        return BUILTIN_OPERATION_FAILURE;
    }
    record("name=%s arch=%d version=%s", program.name.c_str(), options.architecture, version.c_str());
    // The macro is defined only for a source that uses it, so that devices of different architectures share cached
    // objects.
    if (program.source.find("__CUDA_ARCH__") != std::string::npos) {
        options.defines += "#define __CUDA_ARCH__ " + std::to_string(options.architecture * 10) + "\n";
    }
    std::string source = options.defines + "#line 1 \"kernel.cu\"\n" + miscompiled(program.source) + entries(program.source);
    Compiled compiled = compile(source, OptLevel::Quick);
    program.log = compiled.log;
    if (compiled.object.empty()) return COMPILATION;
    size_t shared = Object{compiled.object.data()}.shared_bytes();
    if (shared > MAX_SHARED_BYTES) {
        program.log = "ptxas error: uses too much shared data (" + std::to_string(shared) + " bytes)\n";
        return COMPILATION;
    }
    package(program, options, compiled.object, source);
    return SUCCESS;
}

EXPORT int nvrtcGetProgramLogSize(Program* program, size_t* size) {
    ENTER();
    return give_size(size, live(program).log.size() + 1);
}

EXPORT int nvrtcGetProgramLog(Program* program, char* log) {
    ENTER();
    return give(log, live(program).log, 1);
}

EXPORT int nvrtcGetCUBINSize(Program* program, size_t* size) {
    ENTER();
    return give_size(size, live(program).cubin.size());
}

EXPORT int nvrtcGetCUBIN(Program* program, char* cubin) {
    ENTER();
    return give(cubin, live(program).cubin, 0);
}

EXPORT int nvrtcGetPTXSize(Program* program, size_t* size) {
    ENTER();
    return give_size(size, live(program).ptx.size() + 1);
}

EXPORT int nvrtcGetPTX(Program* program, char* ptx) {
    ENTER();
    return give(ptx, live(program).ptx, 1);
}
