// A minimal ELF loader. It maps an object file and applies its relocations, so that no compilation needs a linker.
#pragma once

#include <dlfcn.h>

#include "../cubin.h"
#include "intrinsics.h"
#include "memory.h"

// A kernel, as `mock_entry` in prelude.h describes it.
struct Entry {
    static constexpr int POINTER = -1;
    void (*call)(void**);
    unsigned max_threads, count;
    int parameters[64];  // each a size in bytes, or POINTER
};

class Image {
public:
    explicit Image(const std::string& file) {
        Object object{file.data()};
        std::vector<size_t> offsets;
        const Elf64_Shdr* symbol_table = nullptr;
        size = sizeof(BuiltIns);
        for (unsigned i = 0; i < object.section_count(); i++) {
            const Elf64_Shdr& section = object.section(i);
            if (section.sh_type == SHT_SYMTAB) symbol_table = &section;
            offsets.push_back(size = round_up(size, std::max<size_t>(section.sh_addralign, 1)));
            if (!(section.sh_flags & SHF_ALLOC)) continue;
            // Code and data get separate pages, since each write to a page that holds code would flush the processor's
            // pipeline.
            bool is_code = section.sh_flags & SHF_EXECINSTR;
            if (is_code != was_code) offsets.back() = size = round_up(size, PAGE);
            was_code = is_code;
            size += section.sh_size;
        }
        size_t jumps = round_up(size, PAGE), symbol_count = symbol_table ? symbol_table->sh_size / sizeof(Elf64_Sym) : 0;
        size = jumps + (symbol_count + 1) * sizeof(Jump);
        void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        REQUIRE(mapping != MAP_FAILED, "the host gives no executable memory");
        base = static_cast<char*>(mapping);

        std::vector<char*> addresses;
        for (size_t i = 0; i < symbol_count; i++) {
            const Elf64_Sym& symbol = object.at<Elf64_Sym>(symbol_table->sh_offset)[i];
            std::string name = object.at<char>(object.section(symbol_table->sh_link).sh_offset + symbol.st_name);
            char* jump = base + jumps + i * sizeof(Jump);
            if (symbol.st_shndx == SHN_UNDEF) addresses.push_back(name.empty() ? nullptr : import(name, jump));
            else addresses.push_back(symbol.st_shndx == SHN_ABS ? nullptr : base + offsets[symbol.st_shndx] + symbol.st_value);
            if (starts_with(name, ENTRY_PREFIX)) {
                entries[name.substr(strlen(ENTRY_PREFIX))] = reinterpret_cast<Entry*>(addresses.back());
            }
        }
        for (unsigned i = 0; i < object.section_count(); i++) fill(object, object.section(i), base + offsets[i]);
        for (unsigned i = 0; i < object.section_count(); i++) {
            const Elf64_Shdr& section = object.section(i);
            if (section.sh_type != SHT_RELA || !(object.section(section.sh_info).sh_flags & SHF_ALLOC)) continue;
            for (size_t j = 0; j < section.sh_size / sizeof(Elf64_Rela); j++) {
                const Elf64_Rela& entry = object.at<Elf64_Rela>(section.sh_offset)[j];
                char* target = addresses[ELF64_R_SYM(entry.r_info)] + entry.r_addend;
                relocate(ELF64_R_TYPE(entry.r_info), base + offsets[section.sh_info] + entry.r_offset, target);
            }
        }
    }

    Image(const Image&) = delete;
    ~Image() { munmap(base, size); }

    BuiltIns* built_ins() const { return reinterpret_cast<BuiltIns*>(base); }

    void poison_shared_memory() const {
        for (auto [start, bytes] : shared) poison(start, bytes);
    }

    size_t shared_bytes() const {
        size_t total = 0;
        for (auto [start, bytes] : shared) total += bytes;
        return total;
    }

    std::map<std::string, const Entry*> entries;
    bool synchronises = false;

private:
    static constexpr const char* ENTRY_PREFIX = "mock_entry_";

    // `jmp *0(%rip)`, since a library may be out of a 32-bit call's reach.
    struct __attribute__((packed)) Jump {
        uint8_t instruction[6];
        void* target;
    };

    char* import(const std::string& name, char* jump) {
        if (name == "threadIdx") return base + offsetof(BuiltIns, thread);
        if (name == "blockIdx") return base + offsetof(BuiltIns, block);
        if (name == "blockDim") return base + offsetof(BuiltIns, block_size);
        if (name == "gridDim") return base + offsetof(BuiltIns, grid_size);
        if (name == "_GLOBAL_OFFSET_TABLE_") return nullptr;
        synchronises |= starts_with(name, "mock_sync_");
        static void* c_library = dlopen("libm.so.6", RTLD_NOW);
        Jump code{{0xff, 0x25}, intrinsic(name.c_str())};
        if (!code.target) code.target = dlsym(c_library, name.c_str());
        REQUIRE(code.target, "the module calls %s, which nothing defines", name.c_str());
        memcpy(jump, &code, sizeof code);
        return jump;
    }

    void fill(const Object& object, const Elf64_Shdr& section, char* start) {
        REQUIRE(section.sh_type != SHT_INIT_ARRAY, "a __device__ or __shared__ variable has a dynamic initialiser");
        if (Object::is_shared_memory(section)) shared.push_back({start, section.sh_size});
        else if (section.sh_flags & SHF_ALLOC) memcpy(start, object.at<char>(section.sh_offset), section.sh_size);
    }

    static void relocate(unsigned type, char* at, char* target) {
        if (type == R_X86_64_64) {
            memcpy(at, &target, sizeof target);
            return;
        }
        REQUIRE(type == R_X86_64_PC32 || type == R_X86_64_PLT32, "the loader lacks relocation %u", type);
        int32_t distance = target - at;
        memcpy(at, &distance, sizeof distance);
    }

    char* base;
    size_t size;
    bool was_code = false;
    std::vector<std::pair<char*, size_t>> shared;
};
