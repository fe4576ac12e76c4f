// Turns CUDA C into an x86-64 object file, through a disk cache that all test processes share.
//
// It runs g++'s compiler proper and the assembler itself, and never links: the driver has its own
// loader. The build defines MOCK_CC1PLUS, MOCK_ASSEMBLER and MOCK_OBJECTS as paths.
#pragma once

#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cerrno>

#include "common.h"

asm(".pushsection .rodata\n"
    "prelude_text: .incbin \"prelude.h\"\n"
    ".byte 0\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char prelude_text[];

// Most kernels run once on a few elements, so only those that prove slow are optimised. The library's shaders take 45
// to 80 ms each to compile at -O0, and 80 to 200 ms at -O2.
enum class OptLevel { Quick, Optimised };

struct Compiled {
    std::string object;  // empty if the source does not compile
    std::string log;
};

class File {
public:
    explicit File(int descriptor = memfd_create("mock_cuda", MFD_CLOEXEC)) : descriptor(descriptor) {}
    File(const File&) = delete;
    ~File() { close(descriptor); }

    std::string contents() const {
        struct stat status;
        if (fstat(descriptor, &status) != 0) return "";
        std::string bytes(status.st_size, 0);
        return pread(descriptor, bytes.data(), bytes.size(), 0) == status.st_size ? bytes : "";
    }

    const int descriptor;
};

inline bool run_tool(const std::vector<std::string>& words, const File& in, const File& out, const File& log) {
    std::vector<char*> arguments;
    for (auto& word : words) arguments.push_back(const_cast<char*>(word.c_str()));
    arguments.push_back(nullptr);
    lseek(in.descriptor, 0, SEEK_SET);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, in.descriptor, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, out.descriptor, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, log.descriptor, STDERR_FILENO);
    // These malloc settings cause fewer page faults, which takes a tenth off a compilation.
    char tunables[] = "GLIBC_TUNABLES=glibc.malloc.top_pad=16777216:glibc.malloc.hugetlb=1";
    char* environment[] = {tunables, nullptr};
    pid_t child;
    int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environment);
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(error == 0, "cannot run %s: %s", arguments[0], strerror(error));
    int status = -1;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    return status == 0;
}

inline std::string compiler_flags(OptLevel level) {
    std::string flags =
        "-quiet -nostdinc -std=c++17 -fpie -fno-exceptions -fno-rtti -fno-threadsafe-statics "
        "-fno-asynchronous-unwind-tables -fno-stack-protector -fcf-protection=none -fno-ident "
        "-fno-strict-aliasing -fno-math-errno -Werror=return-type -Wno-attributes "
        // Both optimisation levels must give the same bits, and only -O2 would fuse multiplies and adds.
        "-ffp-contract=off "
        // x86 tolerates these kinds of undefined behaviour, but a GPU faults or gives another answer, so they trap.
        "-fsanitize=alignment,float-cast-overflow,shift-exponent,signed-integer-overflow,"
        "integer-divide-by-zero,bounds -fsanitize-undefined-trap-on-error";
    if (__builtin_cpu_supports("fma")) flags += " -mfma";
    return flags + (level == OptLevel::Quick ? " -O0" : " -O2");
}

inline Compiled compile(const std::string& source, OptLevel level) {
    std::string flags = compiler_flags(level), text = prelude_text + source;
    std::string key = MOCK_CC1PLUS + flags + text;
    Hash hash = hash_of(key.data(), key.size());
    char name[40];
    snprintf(name, sizeof name, "/%016lx%016lx.o", uint64_t(hash >> 64), uint64_t(hash));
    std::string path = setting("MOCK_OBJECTS", MOCK_OBJECTS) + name;
    std::string cached = File(open(path.c_str(), O_RDONLY | O_CLOEXEC)).contents();
    if (!cached.empty()) return {cached, ""};

    File input, assembly, log;
    REQUIRE(write(input.descriptor, text.data(), text.size()) == ssize_t(text.size()), "out of memory");
    auto words = split(flags + " - -o -", ' ');
    words.insert(words.begin(), MOCK_CC1PLUS);
    if (!run_tool(words, input, assembly, log)) return {"", log.contents()};
    // The object is renamed once it is complete, so that no other process reads half of it.
    std::string draft = path + "." + std::to_string(gettid());
    bool assembled = run_tool({MOCK_ASSEMBLER, "-o", draft}, assembly, log, log);
    if (!assembled || rename(draft.c_str(), path.c_str()) != 0) return {"", log.contents()};
    return {File(open(path.c_str(), O_RDONLY | O_CLOEXEC)).contents(), log.contents()};
}
