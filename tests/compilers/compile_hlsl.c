// Compiles HLSL files with Microsoft's compilers, with the options that wgpu's DX12 backend gives them.
//
// Usage: compile_hlsl.exe ENTRY-ANYTHING.PROFILE.hlsl...
// The profile cs_5_1 goes to FXC (d3dcompiler_47.dll), and any other to DXC (dxcompiler.dll).
// It prints the errors of each file that is refused, and exits with 1 if there is one.

#define COBJMACROS
#include <windows.h>

#include <d3dcompiler.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// MinGW has no dxcapi.h, so the few parts of DXC's COM interface that are needed are declared here.
static const GUID CLSID_DxcCompiler = {0x73e22d93, 0xe6ce, 0x47f3, {0xb5, 0xbf, 0xf0, 0x66, 0x4f, 0x39, 0xc1, 0xb0}};
static const GUID IID_IDxcCompiler3 = {0x228b4687, 0x5a6a, 0x4730, {0x90, 0x0c, 0x97, 0x02, 0xb2, 0x20, 0x3f, 0x54}};
static const GUID IID_IDxcResult = {0x58346cda, 0xdde7, 0x4497, {0x94, 0x61, 0x6f, 0x87, 0xaf, 0x5e, 0x06, 0x59}};

typedef struct {
    const void *text;
    SIZE_T size;
    UINT encoding;
} DxcBuffer;

typedef struct DxcResult {
    const struct {
        IUnknownVtbl unknown;
        HRESULT (*GetStatus)(struct DxcResult *, HRESULT *);
        HRESULT (*GetResult)(struct DxcResult *, ID3DBlob **);
        HRESULT (*GetErrorBuffer)(struct DxcResult *, ID3DBlob **);
    } *methods;
} DxcResult;

typedef struct DxcCompiler {
    const struct {
        IUnknownVtbl unknown;
        HRESULT (*Compile)(struct DxcCompiler *, const DxcBuffer *, LPCWSTR *arguments, UINT32 count, void *includes,
                           REFIID, DxcResult **);
    } *methods;
} DxcCompiler;

// Exits with 2 unless `holds`. That code tells a broken setup from a refused shader.
static void require(int holds, const char *action, const char *name) {
    if (!holds) {
        fprintf(stderr, "cannot %s %s\n", action, name);
        exit(2);
    }
}

static void *import(const char *library, const char *name) {
    void *function = (void *)GetProcAddress(LoadLibraryA(library), name);
    require(function != NULL, "load", library);
    return function;
}

static DxcBuffer read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "open", path);
    size_t size = ftell(file);
    char *text = malloc(size);
    rewind(file);
    require(text && fread(text, 1, size, file) == size, "read", path);
    fclose(file);
    return (DxcBuffer){text, size, CP_UTF8};
}

static HRESULT compile_with_fxc(DxcBuffer source, const char *entry, const char *profile, ID3DBlob **errors) {
    pD3DCompile compile = import("d3dcompiler_47.dll", "D3DCompile");
    ID3DBlob *code;
    return compile(source.text, source.size, entry, NULL, NULL, entry, profile, D3DCOMPILE_ENABLE_STRICTNESS, 0, &code,
                   errors);
}

static HRESULT compile_with_dxc(DxcBuffer source, const char *entry, const char *profile, ID3DBlob **errors) {
    static DxcCompiler *compiler;
    HRESULT (*create)(REFCLSID, REFIID, DxcCompiler **) = import("dxcompiler.dll", "DxcCreateInstance");
    require(compiler || SUCCEEDED(create(&CLSID_DxcCompiler, &IID_IDxcCompiler3, &compiler)), "start", "DXC");

    WCHAR wide_entry[MAX_PATH], wide_profile[MAX_PATH];
    mbstowcs(wide_entry, entry, MAX_PATH);
    mbstowcs(wide_profile, profile, MAX_PATH);
    LPCWSTR arguments[] = {L"-E", wide_entry, L"-T", wide_profile, L"-HV", L"2018", L"-no-warnings", L"-Ges",
                           L"-enable-16bit-types"};
    DxcResult *result;
    HRESULT status =
        compiler->methods->Compile(compiler, &source, arguments, ARRAYSIZE(arguments), NULL, &IID_IDxcResult, &result);
    require(SUCCEEDED(status) && SUCCEEDED(result->methods->GetStatus(result, &status)), "run", "DXC");
    result->methods->GetErrorBuffer(result, errors);
    // wgpu treats any message from DXC as a failure, so this does too.
    return *errors && ID3D10Blob_GetBufferSize(*errors) > 1 ? E_FAIL : status;
}

int main(int count, char **paths) {
    int refused = 0;
    for (int index = 1; index < count; index++) {
        const char *path = paths[index];
        char entry[MAX_PATH], profile[MAX_PATH];
        require(sscanf(path, "%200[^-]-%*[^.].%20[^.]", entry, profile) == 2, "understand the name", path);
        ID3DBlob *errors = NULL;
        int is_for_fxc = strcmp(profile, "cs_5_1") == 0;
        HRESULT status = (is_for_fxc ? compile_with_fxc : compile_with_dxc)(read_file(path), entry, profile, &errors);
        if (FAILED(status)) {
            refused++;
            printf("%s refuses %s (%#lx):\n%.*s\n", is_for_fxc ? "FXC" : "DXC", path, status,
                   errors ? (int)ID3D10Blob_GetBufferSize(errors) : 0,
                   errors ? (const char *)ID3D10Blob_GetBufferPointer(errors) : "");
            fflush(stdout);
        }
    }
    return refused > 0;
}
