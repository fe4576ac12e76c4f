// Streams and events. Queued work runs only when something waits for it, so that a missing wait gives a wrong result.
#pragma once

#include <time.h>

#include <algorithm>

#include "state.h"

struct Event {
    Device* device;
    bool is_timed;
    Mark mark = {};
    double milliseconds = 0;
};

inline auto& streams = *new Handles<Stream>("stream");
inline auto& events = *new Handles<Event>("event");

// A real driver also blocks the caller once about this much is queued.
constexpr uint64_t QUEUE_DEPTH = 1024;

inline double milliseconds_now() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

inline std::shared_ptr<Stream> stream_of(void* handle) {
    bool is_default = reinterpret_cast<uintptr_t>(handle) <= 1;  // null, or CU_STREAM_LEGACY
    return is_default ? current()->default_stream : streams.get(handle);
}

inline void require_not_capturing(const Stream& stream) {
    LOCKED();
    REQUIRE(!stream.capture, "the stream is capturing a graph");
}

inline Mark end_of(const std::shared_ptr<Stream>& stream) {
    LOCKED();
    return {stream, stream->queued};
}

inline bool is_reached(const Mark& mark) {
    LOCKED();
    return !mark.stream || mark.stream->done >= mark.count;
}

// Runs the next piece of work before `mark`. If that work must wait for another mark, returns that mark instead.
inline Mark step_toward(const Mark& mark) {
    Stream& stream = *mark.stream;
    std::lock_guard<std::mutex> engine(stream.device->engine);
    std::function<void()> run;
    {
        LOCKED();
        if (is_reached(mark)) return {};
        for (const Mark& earlier : stream.queue.front().after) {
            if (!is_reached(earlier)) return earlier;
        }
        run = std::move(stream.queue.front().run);
        stream.queue.pop_front();
    }
    if (run && !stream.device->sticky_error) run();
    LOCKED();
    stream.done++;
    return {};
}

inline int reach(const Mark& mark) {
    while (!is_reached(mark)) reach(step_toward(mark));
    return mark.stream ? mark.stream->device->sticky_error.load() : 0;
}

inline int finish_device(Device& device) {
    std::vector<Mark> ends;
    {
        LOCKED();
        for (auto& stream : device.streams) ends.push_back(end_of(stream));
    }
    for (const Mark& end : ends) reach(end);
    return device.sticky_error;
}

inline void discard_work(Device& device) {
    for (auto& stream : device.streams) {
        stream->done += stream->queue.size();
        stream->queue.clear();
    }
}

inline Mark enqueue(const std::shared_ptr<Stream>& stream, std::function<void()> run, Mark after = {}) {
    Mark end;
    {
        LOCKED();
        require_not_capturing(*stream);
        Work work{{after}, std::move(run)};
        auto& default_stream = stream->device->default_stream;
        if (stream->joins_default_stream) work.after.push_back(end_of(default_stream));
        for (auto& other : stream->device->streams) {
            if (stream == default_stream && other->joins_default_stream) work.after.push_back(end_of(other));
        }
        stream->queue.push_back(std::move(work));
        end = {stream, ++stream->queued};
    }
    if (end.count > QUEUE_DEPTH) reach({stream, end.count - QUEUE_DEPTH});
    return end;
}

// As `enqueue`, for a kernel or a library call, which MOCK_FAIL can make fault as it runs. A stream that is
// capturing adds it to its graph instead.
inline void enqueue_kernel(const std::shared_ptr<Stream>& stream, std::function<void()> run,
                           std::shared_ptr<Launch> launch = {}) {
    if (LOCKED(); stream->capture) {
        REQUIRE(stream->capture->capturer == std::this_thread::get_id(), "another thread's capture has taken this work");
        stream->capture->nodes.push_back({reinterpret_cast<void*>(driver.last_handle += 16), run, launch});
        return;
    }
    Device* device = stream->device;
    int fault = injected("kernel", device->position);
    if (fault) run = [=] { device->sticky_error = fault; };
    enqueue(stream, std::move(run));
}

// A query of unfinished work returns "not ready" the first time, and runs the work the second time.
inline int poll(const Mark& mark) {
    if (!is_reached(mark)) {
        LOCKED();
        bool is_first = mark.stream->last_polled < mark.count;
        mark.stream->last_polled = std::max(mark.stream->last_polled, mark.count);
        if (is_first) return NOT_READY;
    }
    return reach(mark);
}

EXPORT int cuStreamCreate(void** handle, unsigned flags) {
    ENTER(cuStreamCreate, Context);
    record("device=%d", current()->position);
    REQUIRE(flags <= 1, "%u is not a stream's flag", flags);
    auto stream = std::make_shared<Stream>(Stream{current(), flags == 0});
    LOCKED();
    current()->streams.push_back(stream);
    *handle = streams.add(stream);
    return SUCCESS;
}

EXPORT int cuStreamDestroy_v2(void* handle) {
    ENTER(cuStreamDestroy, Context);
    record("device=%d", current()->position);
    auto stream = streams.remove(handle);
    require_not_capturing(*stream);
    reach(end_of(stream));
    LOCKED();
    auto& all = current()->streams;
    all.erase(std::find(all.begin(), all.end(), stream));
    return SUCCESS;
}

EXPORT int cuStreamSynchronize(void* handle) {
    ENTER(cuStreamSynchronize, Context);
    record("device=%d", current()->position);
    auto stream = stream_of(handle);
    {
        LOCKED();
        require_not_capturing(*stream);
        stream->waiters++;
    }
    int code = reach(end_of(stream));
    LOCKED();
    stream->waiters--;
    return code;
}

EXPORT int cuStreamQuery(void* stream) {
    ENTER(cuStreamQuery, Context);
    require_not_capturing(*stream_of(stream));
    return poll(end_of(stream_of(stream)));
}

inline Mark mark_of(const std::shared_ptr<Event>& event) {
    LOCKED();
    return event->mark;
}

EXPORT int cuStreamWaitEvent(void* stream, void* event, unsigned) {
    ENTER(cuStreamWaitEvent, Context);
    enqueue(stream_of(stream), nullptr, mark_of(events.anywhere(event)));
    return SUCCESS;
}

EXPORT int cuEventCreate(void** handle, unsigned flags) {
    ENTER(cuEventCreate, Context);
    record("device=%d", current()->position);
    REQUIRE(flags <= 7, "%u is not a set of an event's flags", flags);
    constexpr unsigned DISABLE_TIMING = 2;
    *handle = events.add(std::make_shared<Event>(Event{current(), !(flags & DISABLE_TIMING)}));
    return SUCCESS;
}

EXPORT int cuEventDestroy_v2(void* event) {
    ENTER(cuEventDestroy, Context);
    record("device=%d", current()->position);
    events.remove(event);
    return SUCCESS;
}

EXPORT int cuEventRecord(void* handle, void* stream) {
    ENTER(cuEventRecord, Context);
    auto event = events.get(handle);
    Mark mark = enqueue(stream_of(stream), [event] { event->milliseconds = milliseconds_now(); });
    LOCKED();
    event->mark = mark;
    return SUCCESS;
}

EXPORT int cuEventSynchronize(void* event) {
    ENTER(cuEventSynchronize, Context);
    return reach(mark_of(events.get(event)));
}

EXPORT int cuEventQuery(void* event) {
    ENTER(cuEventQuery, Context);
    return poll(mark_of(events.get(event)));
}

EXPORT int cuEventElapsedTime(float* milliseconds, void* first, void* second) {
    ENTER(cuEventElapsedTime, Context);
    auto start = events.get(first), end = events.get(second);
    for (auto& event : {start, end}) {
        REQUIRE(event->is_timed && mark_of(event).stream, "an event is untimed, or was never recorded");
        if (!is_reached(mark_of(event))) return NOT_READY;
    }
    *milliseconds = end->milliseconds - start->milliseconds;
    return SUCCESS;
}

EXPORT int cuEventElapsedTime_v2(float* milliseconds, void* first, void* second) {
    return cuEventElapsedTime(milliseconds, first, second);
}

// For the cuBLAS mock.
EXPORT void mock_enqueue(void* stream, const std::function<void()>& run) { enqueue_kernel(stream_of(stream), run); }
