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
int cuFuncSetAttribute(void*, int, int);
int cuStreamCreate(void**, unsigned);
int cuStreamBeginCapture_v2(void*, int);
int cuStreamGetCaptureInfo_v3(void*, int*, void*, void*, void* const**, const void**, size_t*);
int cuStreamEndCapture(void*, void**);
int cuGraphInstantiateWithFlags(void**, void*, unsigned long long);
int cuGraphExecKernelNodeSetParams_v2(void*, void*, const void*);
int cuGraphLaunch(void*, void*);
int cuGraphDestroy(void*);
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

// The dynamic shared memory that a launch asks for, and how much its kernel opts in to.
static int shared_bytes = 256, allowed_bytes = 0;

// Runs `body` on 64 threads, with `x` the buffer and `t` the thread's index. Returns the function.
static void* launch(const char* body, const char* architecture, float* x, unsigned grid_y, void* stream = nullptr) {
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
    if (allowed_bytes) check(cuFuncSetAttribute(function, 8, allowed_bytes));
    check(cuLaunchKernel(function, 1, grid_y, 1, 64, 1, 1, shared_bytes, stream, arguments, nullptr));
    return function;
}

// Captures a kernel that adds 10 to `x`, and launches the graph. Then updates it to add 10 to another buffer, and
// launches it again. `mistake` names a rule to break on the way.
static void replay(const char* mistake, float* x) {
    auto is = [&](const char* name) { return strcmp(mistake, name) == 0; };
    void *stream, *graph, *exec, *const *nodes;
    const void* edges;
    float* other;
    int status;
    size_t count;
    check(cuStreamSynchronize(nullptr));
    check(cuMemAlloc_v2(&other, 256));
    check(cuStreamCreate(&stream, 1));
    check(cuStreamBeginCapture_v2(stream, 2));
    void* function = launch("x[t] += 10;", "sm_86", x, 1, stream);
    check(cuStreamGetCaptureInfo_v3(stream, &status, nullptr, nullptr, &nodes, &edges, &count));
    void *node = nodes[0], *arguments[] = {&other};
    if (is("wait")) check(cuStreamSynchronize(stream));
    if (is("copy")) check(cuMemcpyHtoDAsync_v2(x, (float*)&status, 4, stream));
    check(cuStreamEndCapture(stream, &graph));
    check(cuGraphInstantiateWithFlags(&exec, graph, 0));
    check(cuGraphLaunch(exec, stream));
    if (is("destroyed")) check(cuGraphDestroy(graph));
    struct {
        void* function;
        unsigned shape[7];
        void **arguments, *unused[3];
    } parameters = {function, {1, 1, 1, 64, 1, 1, 0}, arguments, {}};
    check(cuGraphExecKernelNodeSetParams_v2(exec, is("foreign-node") ? graph : node, &parameters));
    if (is("freed")) check(cuMemFree_v2(other));
    check(cuGraphLaunch(exec, stream));
    check(cuStreamSynchronize(stream));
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
    if (is("shared")) shared_bytes = atoi(words[2]), allowed_bytes = atoi(words[3]), launch("", "sm_86", x, 1);
    if (is("gemm")) square(x, atoi(words[2]), atoi(words[3]));
    if (is("graph")) replay(words[2], x);
    float read[4] = {-1, -1, -1, -1};
    check(cuMemcpyDtoHAsync_v2(read, x, sizeof read, nullptr));
    if (!is("no-wait")) check(cuStreamSynchronize(nullptr));
    printf("%.7g %.7g %.7g %.7g\n", read[0], read[1], read[2], read[3]);
}
