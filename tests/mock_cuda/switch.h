// Fault injection that a file controls, for the CUDA mocks and for the Vulkan shim. This header is plain C.
//
// While the file exists and is empty, every call fails. Otherwise it holds two int64 that count down: the number of
// calls to let through, and then the number to fail.
#pragma once

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

static inline int is_switched_on(const char *path) {
    int file = open(path, O_RDWR | O_CLOEXEC), fails = 1;
    if (file < 0) return 0;
    int64_t counts[2];
    flock(file, LOCK_EX);
    if (pread(file, counts, sizeof counts, 0) > 0) {
        fails = counts[0]-- <= 0 && counts[1]-- > 0;
        if (pwrite(file, counts, sizeof counts, 0) < 0) abort();
    }
    close(file);
    return fails;
}
