// The twins of the PTX in kernels/mma.cuh, which describes the fragments: `mma.sync`, `ldmatrix` and `cp.async`.
#pragma once

#include <cmath>

#include "block.h"

enum class MmaType { F16, BF16, TF32 };

struct MmaOperands {
    float* sums;
    const unsigned* a;
    unsigned b[2];
};

inline float decode_f16(unsigned bits) {
    float magnitude = __builtin_bit_cast(float, (bits & 0x7fffu) << 13) * 0x1p112f;
    unsigned not_finite = (bits & 0x7c00u) == 0x7c00u ? 0x7f800000u : 0u;
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, magnitude) | not_finite | (bits & 0x8000u) << 16);
}

// Decodes the elements of word `index` of a line.
template <MmaType type> void decode_word(double* line, unsigned index, unsigned word) {
    if (type == MmaType::TF32) line[index] = __builtin_bit_cast(float, word & ~0x1fffu);
    for (unsigned half = 0; half < 2 && type != MmaType::TF32; half++) {
        unsigned bits = word >> 16 * half;
        line[2 * index + half] = type == MmaType::F16 ? decode_f16(bits) : __builtin_bit_cast(float, bits << 16);
    }
}

inline float round_toward_zero(double exact) {
    float nearest = exact;
    bool is_too_far = std::isfinite(nearest) && std::fabs(nearest) > std::fabs(exact);
    return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, nearest) - is_too_far);
}

template <MmaType type> void multiply_fragments(void* const* lanes) {
    constexpr unsigned DEPTH = type == MmaType::TF32 ? 8 : 16;
    double rows[16][DEPTH], columns[8][DEPTH];
    for (unsigned lane = 0; lane < 32; lane++) {
        auto& operands = *static_cast<MmaOperands*>(lanes[lane]);
        for (unsigned i = 0; i < 4; i++) decode_word<type>(rows[lane / 4 + i % 2 * 8], lane % 4 + i / 2 * 4, operands.a[i]);
        for (unsigned i = 0; i < 2; i++) decode_word<type>(columns[lane / 4], lane % 4 + i * 4, operands.b[i]);
    }
    // A faulty unit leaves out the last term of each sum.
    unsigned depth = DEPTH - (injected("mma", -1) != 0);
    for (unsigned lane = 0; lane < 32; lane++) {
        float* sums = static_cast<MmaOperands*>(lanes[lane])->sums;
        for (unsigned i = 0; i < 4; i++) {
            const double *row = rows[lane / 4 + i / 2 * 8], *column = columns[lane % 4 * 2 + i % 2];
            double sum = sums[i];
            for (unsigned k = 0; k < depth; k++) sum += row[k] * column[k];
            sums[i] = round_toward_zero(sum);
        }
    }
}

template <MmaType type> void mma(float* sums, const unsigned* a, unsigned b0, unsigned b1) {
    Block& block = *Block::running;
    if (block.architecture < (type == MmaType::F16 ? 75 : 80)) block.fail("the GPU has no such matrix instruction");
    MmaOperands operands{sums, a, {b0, b1}};
    block.collective(multiply_fragments<type>, &operands);
}

struct MatrixLoad {
    unsigned* words;
    const uint16_t* row;
};

template <bool is_transposed> void distribute_matrices(void* const* lanes) {
    auto at = [&](unsigned lane) { return static_cast<MatrixLoad*>(lanes[lane]); };
    for (unsigned lane = 0; lane < 32; lane++) {
        for (unsigned i = 0; i < 4; i++) {
            auto element = [&](unsigned k) -> unsigned {
                return is_transposed ? at(8 * i + k)->row[lane / 4] : at(8 * i + lane / 4)->row[k];
            };
            at(lane)->words[i] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
        }
    }
}

inline void require_16_byte_alignment(const void* address) {
    if (reinterpret_cast<uintptr_t>(address) % 16) Block::running->fail("an address is not aligned to 16 bytes");
}

template <bool is_transposed> void load_matrices(unsigned* words, const uint16_t* row) {
    require_16_byte_alignment(row);
    MatrixLoad load{words, row};
    Block::running->collective(distribute_matrices<is_transposed>, &load);
}

// The target holds NaNs from the start of the copy until the wait. So a missing wait gives a wrong answer, and so does a
// copy that starts while another thread has yet to read the old data.
inline void copy_async(char* shared, const char* global, bool is_inside) {
    // The manual makes no exception for a copy that reads nothing.
    require_16_byte_alignment(global);
    require_16_byte_alignment(shared);
    Fiber& thread = Block::running->thread();
    PendingCopy copy{shared, thread.committed_groups, {}};
    if (is_inside) memcpy(copy.bytes, global, sizeof copy.bytes);
    poison(shared, sizeof copy.bytes);
    thread.copies.push_back(copy);
}

inline void wait_for_copies(unsigned pending) {
    Fiber& thread = Block::running->thread();
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group + pending < thread.committed_groups; ++copy) {
        memcpy(copy->target, copy->bytes, sizeof copy->bytes);
    }
    thread.copies.erase(thread.copies.begin(), copy);
}
