// The bodies of the functions that prelude.h declares. Those named `sync_*` need fibers.
#pragma once

#include <cmath>

#include "matrix.h"

template <WarpOp op, class T> T shuffle(unsigned mask, T value, unsigned operand, unsigned width) {
    Block& block = *Block::running;
    if (width == 0 || width > 32 || (width & (width - 1))) block.fail("a shuffle's width is no power of 2 up to 32");
    unsigned lane = block.lane(), first = lane & ~(width - 1), source = lane;
    operand %= 32;
    if (op == WarpOp::Index) source = first + operand % width;
    if (op == WarpOp::Xor && (lane ^ operand) < first + width) source = lane ^ operand;
    if (op == WarpOp::Up && lane >= first + operand) source = lane - operand;
    if (op == WarpOp::Down && lane + operand < first + width) source = lane + operand;
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = block.warp_op(op, mask, bits, source);
    memcpy(&value, &bits, sizeof value);
    return value;
}

// A device runs one thread at a time, so an atomic is an ordinary update.
template <class T> T replace(T* address, T value) {
    if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) Block::running->fail("an atomic's address is misaligned");
    T old = *address;
    *address = value;
    return old;
}

#define FUNCTION(name, ...) {"mock_" #name, reinterpret_cast<void*>(+__VA_ARGS__)}
#define SHUFFLES(name, op)                                     \
    FUNCTION(sync_##name##_u32, shuffle<WarpOp::op, unsigned>), \
    FUNCTION(sync_##name##_f32, shuffle<WarpOp::op, float>),    \
    FUNCTION(sync_##name##_f64, shuffle<WarpOp::op, double>)
#define ATOMIC(name, T, value) FUNCTION(name, [](T* at, T b) { T a = *at; (void)a; return replace<T>(at, value); })
#define ATOMICS(name, value) ATOMIC(name##_u32, unsigned, value), ATOMIC(name##_i32, unsigned, value)

inline void* intrinsic(const char* name) {
    static const struct {
        const char* name;
        void* address;
    } table[] = {
        FUNCTION(sync_block, [](int line) { Block::running->barrier(line); }),
        FUNCTION(sync_warp, [](unsigned mask) { Block::running->warp_op(WarpOp::Sync, mask, 0, 0); }),
        FUNCTION(sync_ballot, [](unsigned mask, int vote) { return Block::running->warp_op(WarpOp::Ballot, mask, vote, 0); }),
        FUNCTION(sync_mma_f16, mma<MmaType::F16>),
        FUNCTION(sync_mma_bf16, mma<MmaType::BF16>),
        FUNCTION(sync_mma_tf32, mma<MmaType::TF32>),
        FUNCTION(sync_load_matrices, load_matrices<false>),
        FUNCTION(sync_load_matrices_transposed, load_matrices<true>),
        FUNCTION(sync_copy_async, copy_async),
        FUNCTION(sync_commit_copies, [] { Block::running->thread().committed_groups++; }),
        FUNCTION(sync_wait_for_copies, wait_for_copies),
        FUNCTION(dynamic_shared, [] { return Block::running->dynamic_shared; }),
        SHUFFLES(index, Index), SHUFFLES(xor, Xor), SHUFFLES(up, Up), SHUFFLES(down, Down),
        ATOMICS(atomicAdd, a + b), ATOMICS(atomicSub, a - b), ATOMICS(atomicExch, b),
        ATOMICS(atomicAnd, a & b), ATOMICS(atomicOr, a | b), ATOMICS(atomicXor, a ^ b),
        ATOMIC(atomicMin_u32, unsigned, std::min(a, b)), ATOMIC(atomicMin_i32, int, std::min(a, b)),
        ATOMIC(atomicMax_u32, unsigned, std::max(a, b)), ATOMIC(atomicMax_i32, int, std::max(a, b)),
        ATOMIC(atomicAdd_f32, float, a + b),
        FUNCTION(atomicCAS, [](unsigned* at, unsigned old, unsigned value) { return replace(at, *at == old ? value : *at); }),
        FUNCTION(clz, [](unsigned x) { return x ? __builtin_clz(x) : 32; }),
        FUNCTION(ffs, [](int x) { return __builtin_ffs(x); }),
        FUNCTION(popc, [](unsigned x) { return __builtin_popcount(x); }),
        FUNCTION(brev, [](unsigned x) {
            unsigned reversed = 0;
            for (int bit = 0; bit < 32; bit++) reversed |= (x >> bit & 1) << (31 - bit);
            return reversed;
        }),
        FUNCTION(umulhi, [](unsigned a, unsigned b) { return unsigned(uint64_t(a) * b >> 32); }),
        FUNCTION(hiloint2double, [](unsigned high, unsigned low) { return __builtin_bit_cast(double, uint64_t(high) << 32 | low); }),
        FUNCTION(double2hiint, [](double x) { return unsigned(__builtin_bit_cast(uint64_t, x) >> 32); }),
        FUNCTION(double2loint, [](double x) { return unsigned(__builtin_bit_cast(uint64_t, x)); }),
        FUNCTION(rsqrtf, [](float x) { return float(1 / std::sqrt(double(x))); }),
        FUNCTION(rsqrt, [](double x) { return 1 / std::sqrt(x); }),
    };
    for (auto& entry : table) {
        if (strcmp(entry.name, name) == 0) return entry.address;
    }
    return nullptr;
}
