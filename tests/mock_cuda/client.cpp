// A CUDA program that keeps or breaks one rule, for testing the mocks themselves. Its first argument names the
// scenario, and it prints the numbers that it reads back.

#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" {
int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxSetCurrent(void*);
int cuMemAlloc_v2(float**, size_t);
int cuMemFree_v2(float*);
int cuMemcpyHtoDAsync_v2(float*, const float*, size_t, void*);
int cuMemcpyDtoHAsync_v2(float*, const float*, size_t, void*);
int cuStreamSynchronize(void*);
int cuModuleLoadData(void**, const char*);
int cuModuleGetFunction(void**, void*, const char*);
int cuLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
int nvrtcCreateProgram(void**, const char*, const char*, int, const char**, const char**);
int nvrtcCompileProgram(void*, int, const char**);
int nvrtcGetProgramLog(void*, char*);
int nvrtcGetCUBIN(void*, char*);
int nvrtcGetPTX(void*, char*);
int cublasLtCreate(void**);
int cublasLtMatmulDescCreate(void**, int, int);
int cublasLtMatrixLayoutCreate(void**, int, unsigned long, unsigned long, long);
int cublasLtMatmul(void*, void*, const float*, const float*, void*, const float*, void*, const float*, const float*, void*,
                   float*, void*, void*, void*, size_t, void*);
}

static void check(int code) {
    if (code == 0) return;
    printf("code %d\n", code);
    exit(0);
}

// Runs `body` on 64 threads, with `x` the buffer and `t` the thread's index.
static void launch(const char* body, const char* architecture, float* x, unsigned grid_y) {
    static char source[4096], option[64], image[1 << 20];
    snprintf(source, sizeof source,
             "extern \"C\" __global__ void __launch_bounds__(64) scenario(float* x) {\nint t = threadIdx.x;\n%s\n}", body);
    snprintf(option, sizeof option, "-arch=%s", architecture);
    const char* options[] = {option};
    void *program, *module, *function, *arguments[] = {&x};
    check(nvrtcCreateProgram(&program, source, "scenario", 0, nullptr, nullptr));
    int compiled = nvrtcCompileProgram(program, 1, options);
    nvrtcGetProgramLog(program, image);
    fputs(image, stderr);
    check(compiled);
    check(architecture[0] == 's' ? nvrtcGetCUBIN(program, image) : nvrtcGetPTX(program, image));
    check(cuModuleLoadData(&module, image));
    check(cuModuleGetFunction(&function, module, "scenario"));
    check(cuLaunchKernel(function, 1, grid_y, 1, 64, 1, 1, 0, nullptr, arguments, nullptr));
}

// Squares the 2 by 2 matrix at `x + 4` into `x`.
static void square(float* x, int leading, int compute) {
    void *handle, *operation, *a, *dense;
    float one = 1, zero = 0;
    check(cublasLtCreate(&handle));
    check(cublasLtMatmulDescCreate(&operation, compute, 0));
    check(cublasLtMatrixLayoutCreate(&a, 0, 2, 2, leading));
    check(cublasLtMatrixLayoutCreate(&dense, 0, 2, 2, 2));
    check(cublasLtMatmul(handle, operation, &one, x + 4, a, x + 4, dense, &zero, x, dense, x, dense, nullptr, nullptr, 0, nullptr));
}

int main(int count, char** words) {
    auto is = [&](const char* scenario) { return strcmp(words[1], scenario) == 0; };
    void *first, *second;
    float *x, host[64];
    for (int i = 0; i < 64; i++) host[i] = i;
    host[4] += 0x1p-12f;
    check(cuInit(0));
    check(cuDevicePrimaryCtxRetain(&first, 0));
    check(cuDevicePrimaryCtxRetain(&second, 1));
    if (!is("no-context")) check(cuCtxSetCurrent(first));
    check(cuMemAlloc_v2(&x, sizeof host));
    if (!is("no-upload")) check(cuMemcpyHtoDAsync_v2(x + is("long-copy"), host, sizeof host, nullptr));
    if (is("foreign-free") || is("foreign-pointer")) check(cuCtxSetCurrent(second));
    if (is("foreign-free") || is("use-after-free")) check(cuMemFree_v2(x));
    if (is("kernel")) launch(words[2], count > 3 ? words[3] : "sm_86", x, 1);
    if (is("foreign-pointer") || is("tall-grid")) launch("", "sm_86", x, is("tall-grid") ? 65536 : 1);
    if (is("gemm")) square(x, atoi(words[2]), atoi(words[3]));
    float read[4] = {-1, -1, -1, -1};
    check(cuMemcpyDtoHAsync_v2(read, x, sizeof read, nullptr));
    if (!is("no-wait")) check(cuStreamSynchronize(nullptr));
    printf("%.7g %.7g %.7g %.7g\n", read[0], read[1], read[2], read[3]);
}
