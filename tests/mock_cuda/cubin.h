// The mock's cubin: a header, the object file, and the source for optimising it later.
#pragma once

#include <elf.h>

#include "common.h"

struct CubinHeader {
    char magic[12] = "\177ELFmockgpu";
    uint32_t architecture = 0;  // 86 for sm_86
    uint32_t toolkit = 0;       // 12090 for CUDA 12.9
    uint32_t object_size = 0, source_size = 0;
    uint32_t checksum = 0;

    uint32_t checksum_with(const char* contents) const {
        return hash_of(contents, size_t(object_size) + source_size) >> 32;
    }
};

// PTX is these two lines, and then the cubin in hexadecimal.
#define PTX_OPENING "// Mock PTX from CUDA %u\n.target sm_%u\n"

// A view of a relocatable ELF file.
struct Object {
    const char* bytes;

    unsigned section_count() const { return at<Elf64_Ehdr>(0)->e_shnum; }
    const Elf64_Shdr& section(unsigned index) const { return at<Elf64_Shdr>(at<Elf64_Ehdr>(0)->e_shoff)[index]; }
    template <class T> const T* at(size_t offset) const { return reinterpret_cast<const T*>(bytes + offset); }

    static bool is_shared_memory(const Elf64_Shdr& section) { return section.sh_type == SHT_NOBITS; }

    size_t shared_bytes() const {
        size_t total = 0;
        for (unsigned i = 0; i < section_count(); i++) {
            if (is_shared_memory(section(i))) total += section(i).sh_size;
        }
        return total;
    }
};

constexpr size_t MAX_SHARED_BYTES = 48 << 10;
