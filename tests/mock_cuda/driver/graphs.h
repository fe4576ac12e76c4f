// Graphs: capturing a stream's launches, and instantiating, updating and launching them.
#pragma once

#include "modules.h"

// An instantiated graph, which has its own copy of each node.
struct GraphExec {
    Device* device;
    std::shared_ptr<Graph> origin;
    std::vector<Node> nodes;
};

inline auto& graphs = *new Handles<Graph>("graph");
inline auto& graph_execs = *new Handles<GraphExec>("executable graph");

// `CUDA_KERNEL_NODE_PARAMS_v2`.
struct KernelNodeParams {
    void* function;
    Dim3 grid, block;
    unsigned shared_bytes;
    void **values, **extra;
    void *library_kernel, *context;
};

EXPORT int cuStreamBeginCapture_v2(void* handle, int mode) {
    ENTER(cuStreamBeginCapture, Context);
    constexpr int RELAXED = 2;
    REQUIRE(mode == RELAXED, "mode %d would forbid allocations, which cuBLAS and other threads may make", mode);
    auto stream = stream_of(handle);
    LOCKED();
    REQUIRE(stream != current()->default_stream, "the legacy default stream cannot be captured");
    REQUIRE(!stream->joins_default_stream, "capturing a blocking stream makes the default stream unusable");
    REQUIRE(!stream->capture, "the stream is already capturing");
    REQUIRE(stream->waiters == 0, "another thread is waiting for the stream");
    stream->capture = std::make_shared<Graph>(Graph{current(), std::this_thread::get_id()});
    return SUCCESS;
}

EXPORT int cuStreamGetCaptureInfo_v3(void* handle, int* status, uint64_t* id, void** graph, void* const** dependencies,
                                     const void** edges, size_t* count) {
    ENTER(cuStreamGetCaptureInfo, Context);
    REQUIRE(status && !id && !graph && dependencies && count, "the mock gives only the status and the dependencies");
    REQUIRE(edges, "without a place for the edges' data, the query fails if any is not the default");
    auto stream = stream_of(handle);
    LOCKED();
    *status = stream->capture != nullptr;
    if (!stream->capture) return SUCCESS;
    auto& nodes = stream->capture->nodes;
    *count = !nodes.empty();
    *dependencies = nodes.empty() ? nullptr : &nodes.back().handle;
    return SUCCESS;
}

// A capture ends even if the call fails, as when the capture has been invalidated.
EXPORT int cuStreamEndCapture(void* handle, void** graph) {
    int failure = enter("cuStreamEndCapture", Needs::Context);
    auto stream = stream_of(handle);
    LOCKED();
    auto captured = std::move(stream->capture);
    REQUIRE(captured, "the stream is not capturing");
    *graph = failure ? nullptr : graphs.add(captured);
    if (!failure) record("device=%d nodes=%zu", current()->position, captured->nodes.size());
    return failure;
}

EXPORT int cuGraphInstantiateWithFlags(void** exec, void* handle, unsigned long long flags) {
    ENTER(cuGraphInstantiateWithFlags, Context);
    REQUIRE(flags == 0, "the mock knows no flag of instantiation");
    auto graph = graphs.get(handle);
    record("device=%d nodes=%zu", current()->position, graph->nodes.size());
    *exec = graph_execs.add(std::make_shared<GraphExec>(GraphExec{current(), graph, graph->nodes}));
    return SUCCESS;
}

EXPORT int cuGraphExecKernelNodeSetParams_v2(void* handle, void* node, const KernelNodeParams* params) {
    ENTER(cuGraphExecKernelNodeSetParams, Context);
    auto exec = graph_execs.get(handle);
    REQUIRE(!exec->origin->is_destroyed, "the node was destroyed with its graph");
    // A graph's nodes have rising handles.
    auto is_before = [](const Node& known, void* node) { return known.handle < node; };
    auto found = std::lower_bound(exec->nodes.begin(), exec->nodes.end(), node, is_before);
    REQUIRE(found != exec->nodes.end() && found->handle == node, "the node is not of the graph that was instantiated");
    REQUIRE(found->launch, "the node is a library's, whose kernel and parameters the client cannot know");
    std::shared_ptr<Launch> launch;
    TRY(prepare_launch(&launch, params->function, params->grid, params->block, params->shared_bytes, params->values,
                       params->extra, found->launch->starts_early));
    record("device=%d kernel=%s", current()->position, launch->function->name.c_str());
    // Launches in flight keep the old one.
    found->launch = launch;
    found->run = [launch] { launch->run(); };
    return SUCCESS;
}

EXPORT int cuGraphLaunch(void* handle, void* stream) {
    ENTER(cuGraphLaunch, Context);
    auto exec = graph_execs.get(handle);
    require_not_capturing(*stream_of(stream));
    record("device=%d nodes=%zu", current()->position, exec->nodes.size());
    for (const Node& node : exec->nodes) {
        if (node.launch) node.launch->check();
        enqueue_kernel(stream_of(stream), node.run);
    }
    return SUCCESS;
}

EXPORT int cuGraphExecDestroy(void* handle) {
    ENTER(cuGraphExecDestroy, Context);
    record("device=%d", current()->position);
    graph_execs.remove(handle);
    return SUCCESS;
}

EXPORT int cuGraphDestroy(void* handle) {
    ENTER(cuGraphDestroy, Context);
    record("device=%d", current()->position);
    graphs.remove(handle)->is_destroyed = true;
    return SUCCESS;
}
