// Runs the threads of one block. A kernel with barriers or shuffles gets a fiber for each thread, and any other runs
// its threads one after another.
#pragma once

#include <signal.h>
#include <sys/mman.h>

#include "state.h"

struct Dim3 {
    unsigned x, y, z;
};

// threadIdx, blockIdx, blockDim and gridDim, as a module sees them.
struct BuiltIns {
    Dim3 thread, block, block_size, grid_size;
};

// Saves the callee-saved registers and the stack pointer in `*from`, and continues `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** from, void* to);
asm(".pushsection .text\n"
    "switch_fiber:\n"
    "  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "  mov %rsp, (%rdi)\n"
    "  mov %rsi, %rsp\n"
    "  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "  ret\n"
    ".popsection");

enum class WarpOp { Sync, Ballot, Index, Xor, Up, Down, Collective };

// An operation of a whole warp, which runs once on the operands of its 32 lanes.
using Collective = void (*)(void* const* lanes);

// An asynchronous copy to shared memory that its thread has not waited for.
struct PendingCopy {
    char* target;
    unsigned group;
    char bytes[16];
};

struct Fiber {
    enum { Ready, AtBarrier, AtWarpOp, Exited } state;
    Dim3 index;
    void* stack_pointer;
    int barrier_line;
    WarpOp op;
    unsigned mask, source_lane;
    uint64_t offered, received;
    Collective collective;
    std::vector<PendingCopy> copies;
    unsigned committed_groups;
};

class Block {
public:
    Block(const char* kernel, Dim3 size, void** arguments) : kernel(kernel), arguments(arguments) {
        for (unsigned z = 0; z < size.z; z++)
            for (unsigned y = 0; y < size.y; y++)
                for (unsigned x = 0; x < size.x; x++) fibers.emplace_back().index = {x, y, z};
        static std::once_flag once;
        std::call_once(once, watch_for_faults);
        running = this;
    }

    ~Block() {
        running = nullptr;
        LOCKED();
        if (stacks) spare_stacks.push_back(stacks);
    }

    // Each thread runs as far as it can before the next one starts, in rising or falling order, so that a missing
    // barrier gives a wrong answer.
    void run(void (*entry)(void**), BuiltIns* where, bool synchronises, bool backwards) {
        call = entry, built_ins = where, reversed = backwards;
        if (synchronises) return run_on_fibers();
        for (size_t i = 0; i < fibers.size(); i++) {
            built_ins->thread = fibers[in_order(i, fibers.size())].index;
            call(arguments);
        }
    }

    void barrier(int line) {
        active->barrier_line = line;
        active->state = Fiber::AtBarrier;
        switch_fiber(&active->stack_pointer, scheduler);
    }

    uint64_t warp_op(WarpOp op, unsigned mask, uint64_t value, unsigned source_lane) {
        Fiber& self = *active;
        if (!(mask >> lane() & 1)) fail("its mask leaves out the thread itself", self);
        self.op = op, self.mask = mask, self.offered = value, self.source_lane = source_lane;
        self.state = Fiber::AtWarpOp;
        switch_fiber(&self.stack_pointer, scheduler);
        return self.received;
    }

    void collective(Collective operation, void* operands) {
        active->collective = operation;
        warp_op(WarpOp::Collective, ~0u, reinterpret_cast<uintptr_t>(operands), 0);
    }

    Fiber& thread() { return *active; }

    unsigned lane() const { return (active - fibers.data()) % 32; }

    [[noreturn]] void fail(const char* what) const {
        broken("kernel %s, block (%u, %u, %u), thread (%u, %u, %u): %s", kernel, built_ins->block.x, built_ins->block.y,
               built_ins->block.z, built_ins->thread.x, built_ins->thread.y, built_ins->thread.z, what);
    }

    int architecture = 0;  // 86 for sm_86
    char* dynamic_shared = nullptr;

    __attribute__((tls_model("initial-exec"))) static inline thread_local Block* running;

private:
    // The size is not a multiple of the page size, or the tops of all the stacks would share one cache set.
    static constexpr size_t STACK_BYTES = (256 << 10) + 320;
    static inline auto& spare_stacks = *new std::vector<char*>;
    static inline struct sigaction earlier_handlers[NSIG];

    static void on_fault(int signal) {
        if (!running) {
            // The fault is not a kernel's. The instruction runs again, and faults into the previous handler.
            sigaction(signal, &earlier_handlers[signal], nullptr);
            return;
        }
        running->fail(signal == SIGSEGV ? "an access outside any allocation, or a misaligned one"
                                        : "undefined behaviour: a misaligned access, an index past an array, a signed "
                                          "overflow, a division by zero, or a shift or a cast out of range");
    }

    static void watch_for_faults() {
        struct sigaction action = {};
        action.sa_handler = on_fault;
        action.sa_flags = SA_ONSTACK;
        for (int signal : {SIGILL, SIGFPE, SIGSEGV}) sigaction(signal, &action, &earlier_handlers[signal]);
    }

    [[noreturn]] void fail(const char* what, const Fiber& culprit) {
        built_ins->thread = culprit.index;
        fail(what);
    }

    size_t in_order(size_t i, size_t count) const { return reversed ? count - 1 - i : i; }

    static char* take_stacks() {
        LOCKED();
        if (spare_stacks.empty()) {
            int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
            void* made = mmap(nullptr, 1024 * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
            REQUIRE(made != MAP_FAILED, "the host has no memory for a block's stacks");
            madvise(made, 1024 * STACK_BYTES, MADV_NOHUGEPAGE);
            return static_cast<char*>(made);
        }
        char* spare = spare_stacks.back();
        spare_stacks.pop_back();
        return spare;
    }

    static void fiber_main() {
        Block& block = *running;
        block.call(block.arguments);
        block.active->state = Fiber::Exited;
        switch_fiber(&block.active->stack_pointer, block.scheduler);
    }

    void run_on_fibers() {
        if (!stacks) stacks = take_stacks();
        for (size_t i = 0; i < fibers.size(); i++) {
            // What `switch_fiber` pops: six registers, and an address that leaves the stack as a call would.
            void** top = reinterpret_cast<void**>(stacks + (i + 1) * STACK_BYTES);
            top[-2] = reinterpret_cast<void*>(fiber_main);
            fibers[i].stack_pointer = top - 8;
            fibers[i].state = Fiber::Ready;
            fibers[i].copies.clear();
        }
        size_t warps = (fibers.size() + 31) / 32;
        do {
            for (size_t i = 0; i < warps; i++) {
                size_t first = in_order(i, warps) * 32;
                run_warp(&fibers[first], std::min<size_t>(32, fibers.size() - first));
            }
        } while (pass_barrier());
    }

    void run_warp(Fiber* lanes, unsigned count) {
        do {
            for (unsigned i = 0; i < count; i++) {
                active = &lanes[in_order(i, count)];
                if (active->state != Fiber::Ready) continue;
                built_ins->thread = active->index;
                switch_fiber(&scheduler, active->stack_pointer);
            }
        } while (finish_warp_ops(lanes, count));
    }

    // Completes each warp operation that all of its lanes have reached. Returns whether any lane can run again.
    bool finish_warp_ops(Fiber* lanes, unsigned count) {
        const Fiber* stuck = nullptr;
        bool finished = false;
        for (unsigned i = 0; i < count; i++) {
            if (lanes[i].state != Fiber::AtWarpOp) continue;
            if (exchange(lanes, count, lanes[i])) finished = true;
            else stuck = &lanes[i];
        }
        if (stuck && !finished) fail("a thread named in its mask never reaches the same warp operation", *stuck);
        return finished;
    }

    bool exchange(Fiber* lanes, unsigned count, const Fiber& leader) {
        unsigned members = leader.mask & (~0u >> (32 - count)), votes = 0;
        for (unsigned rest = members; rest; rest &= rest - 1) {
            const Fiber& member = lanes[__builtin_ctz(rest)];
            if (member.state == Fiber::Exited) fail("a thread named in its mask has exited", leader);
            if (member.state != Fiber::AtWarpOp || member.op != leader.op || member.mask != leader.mask) return false;
            if (member.offered) votes |= rest & -rest;
        }
        if (leader.op == WarpOp::Collective) {
            if (count < 32) fail("a matrix instruction needs a whole warp", leader);
            void* operands[32];
            for (unsigned i = 0; i < 32; i++) {
                if (lanes[i].collective != leader.collective) fail("its warp is at another matrix instruction", lanes[i]);
                operands[i] = reinterpret_cast<void*>(lanes[i].offered);
            }
            leader.collective(operands);
        }
        for (unsigned rest = members; rest; rest &= rest - 1) {
            Fiber& member = lanes[__builtin_ctz(rest)];
            if (member.op == WarpOp::Ballot) member.received = votes;
            else if (members >> member.source_lane & 1) member.received = lanes[member.source_lane].offered;
            else poison(reinterpret_cast<char*>(&member.received), sizeof member.received);
            member.state = Fiber::Ready;
        }
        return true;
    }

    // Releases the threads that wait at a barrier. Returns false once every thread has exited.
    bool pass_barrier() {
        const Fiber first = fibers[0];
        for (Fiber& fiber : fibers) {
            if (fiber.state != first.state) fail("some threads have exited while others wait at __syncthreads", fiber);
            if (fiber.state == Fiber::Exited) continue;
            if (fiber.barrier_line != first.barrier_line) fail("it waits at another __syncthreads than thread 0", fiber);
            fiber.state = Fiber::Ready;
        }
        return first.state != Fiber::Exited;
    }

    const char* kernel;
    void** arguments;
    void (*call)(void**) = nullptr;
    BuiltIns* built_ins = nullptr;
    bool reversed = false;
    std::vector<Fiber> fibers;
    Fiber* active = nullptr;
    void* scheduler = nullptr;
    char* stacks = nullptr;
};
