// Mimics an app that has CUDA code of its own. When it is preloaded, it makes GPU 1's context current on the main
// thread. At exit it aborts unless that context is still the only one on the thread's stack.

#include <stdlib.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxPopCurrent_v2(void **context);
int cuCtxGetCurrent(void **context);

static void *own;

__attribute__((constructor)) static void start(void) {
    unsetenv("LD_PRELOAD");
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&own, 1) || cuCtxSetCurrent(own)) abort();
}

__attribute__((destructor)) static void finish(void) {
    void *top, *below;
    if (cuCtxPopCurrent_v2(&top) || cuCtxGetCurrent(&below) || top != own || below) abort();
}
