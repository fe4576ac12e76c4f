// What the three mock libraries share: settings, fault injection, the call log, and the reporting of broken rules.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "switch.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define PRINTF_LIKE(n) __attribute__((format(printf, n, n + 1)))

// The documented name of the call that this thread is in.
inline thread_local const char* current_call = "start-up";

inline void write_line(int file, const char* opening, const char* format, va_list values) {
    char line[1024];
    int used = snprintf(line, sizeof line, opening, current_call);
    vsnprintf(line + used, sizeof line - used - 1, format, values);
    strcat(line, "\n");
    // Each line is one `write`, so that the lines of different threads do not interleave.
    if (write(file, line, strlen(line)) < 0) abort();
}

// Reports a broken rule and aborts. A result code would not do, since a client may ignore one, as it must when it
// frees.
[[noreturn]] PRINTF_LIKE(1) inline void broken(const char* format, ...) {
    va_list values;
    va_start(values, format);
    write_line(STDERR_FILENO, "CUDA mock: rule broken in %s: ", format, values);
    abort();
}

#define REQUIRE(condition, ...) ((condition) ? (void)0 : broken(__VA_ARGS__))

// Appends the current call's name and these details to MOCK_LOG.
PRINTF_LIKE(1) inline void record(const char* format, ...) {
    static const char* path = getenv("MOCK_LOG");
    if (!path) return;
    static int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    REQUIRE(file >= 0, "MOCK_LOG=%s cannot be written", path);
    va_list values;
    va_start(values, format);
    write_line(file, "%s ", format, values);
    va_end(values);
}

inline std::string setting(const char* name, const char* otherwise) {
    const char* value = getenv(name);
    return value ? value : otherwise;
}

inline std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    for (size_t start = 0; start < text.size();) {
        size_t end = std::min(text.find(separator, start), text.size());
        parts.push_back(text.substr(start, end - start));
        start = end + 1;
    }
    return parts;
}

inline bool starts_with(const std::string& text, const std::string& opening) {
    return text.compare(0, opening.size(), opening) == 0;
}

// One entry of MOCK_FAIL: `call[:device][@n[+]]=code`.
struct Fault {
    std::string call;
    int device = -1, code = 0;
    long first = 1;
    bool repeats = true;
    std::atomic<long> uses{0};

    explicit Fault(const std::string& text) : call(text.substr(0, text.find_first_of(":@="))) {
        char* rest = const_cast<char*>(text.c_str()) + call.size();
        if (*rest == ':') device = strtol(rest + 1, &rest, 10);
        if (*rest == '@') {
            first = strtol(rest + 1, &rest, 10);
            repeats = *rest == '+';
            rest += repeats;
        }
        REQUIRE(*rest == '=', "MOCK_FAIL: `%s` is not call[:device][@n[+]]=code", text.c_str());
        code = atoi(rest + 1);
    }
};

// Counts one use of `call` on `device`, and returns the code that it must fail with, or 0.
inline int injected(const char* call, int device) {
    // This static, like the others in the mocks, is leaked, since clients call in from their exit handlers.
    static const auto& faults = *[] {
        auto* parsed = new std::vector<Fault*>;
        for (auto& text : split(setting("MOCK_FAIL", ""), ',')) parsed->push_back(new Fault(text));
        return parsed;
    }();
    static const char* trigger = getenv("MOCK_FAIL_WHILE");
    int code = 0;
    for (Fault* fault : faults) {
        if (fault->call != call || (fault->device >= 0 && fault->device != device)) continue;
        if (trigger && !is_switched_on(trigger)) continue;
        long use = ++fault->uses;
        if (use == fault->first || (fault->repeats && use > fault->first)) code = fault->code;
    }
    if (code) record("injected=%d", code);
    return code;
}

#define TRY(call) \
    if (int code = (call)) return code

using Hash = unsigned __int128;

// FNV-1a.
inline Hash hash_of(const char* bytes, size_t size) {
    Hash hash = Hash(0x6c62272e07bb0142) << 64 | 0x62b821756295c58d;
    for (size_t i = 0; i < size; i++) hash = (hash ^ uint8_t(bytes[i])) * (Hash(1) << 88 | 0x13b);
    return hash;
}
