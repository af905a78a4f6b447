// Streams, events and graphs. Work stays queued until something waits for it.
#include <deque>
#include <thread>

#include "runtime.h"

namespace emu {
namespace {

struct Graph {
    static constexpr const char *kind = "graph";
    int device;
    std::thread::id captor = std::this_thread::get_id();
    bool complete = false, invalidated = false;
    std::vector<Task> tasks = {};
};

struct Stream {
    static constexpr const char *kind = "stream";
    std::shared_ptr<Context> context;
    std::deque<Task> tasks = {};
    bool running = false;
    // A device fault ends the stream's work for good.
    std::string fault = "";
    // The graph that it is capturing.
    void *graph = nullptr;

    // False if there is nothing to run, or the next task must wait.
    bool step() {
        if (running || tasks.empty()) return false;
        running = true;
        bool done = true;
        try {
            done = !fault.empty() || tasks.front().run();
        } catch (const Fault &error) {
            fault = tasks.front().name + ": " + error.message;
            if (error.violation) note_violation(fault);
        }
        running = false;
        if (done) tasks.pop_front(), announce();
        return done;
    }
};

struct Event {
    static constexpr const char *kind = "event";
    std::weak_ptr<Stream> stream;
    // Held by the queued record, so it expires when the stream gets there.
    std::weak_ptr<int> pending;
};

std::shared_ptr<Stream> own_stream(void *handle) {
    auto context = current_context();
    REQUIRE(handle, INVALID_PARAMETER, "the emulator has no default stream");
    auto stream = find<Stream>(handle);
    REQUIRE(stream->context == context, FOREIGN_STREAM, "the stream belongs to another context");
    return stream;
}

template <class Visit> void for_each_stream(Visit visit) {
    for (auto &stream : all_handles(Stream::kind)) visit(*static_cast<Stream *>(stream.get()));
}

void expect_healthy(const Stream &stream) {
    REFUSE_UNLESS(stream.fault.empty(), DEVICE_FAULT, "queued work faulted: %s", stream.fault.c_str());
}

void destroy_stream(void *handle, bool force) {
    auto stream = own_stream(handle);
    drop_handle(Stream::kind, handle);
    REQUIRE(!stream->graph, CAPTURE_VIOLATED, "the stream is still capturing");
    REQUIRE(force || stream->tasks.empty(), INVALID_PARAMETER, "%s is still queued",
            stream->tasks.front().name.c_str());
}

} // namespace

int stream_device(void *stream) { return own_stream(stream)->context->device; }

bool capturing(void *stream) { return own_stream(stream)->graph; }

void enqueue(void *handle, Task task) {
    auto stream = own_stream(handle);
    if (stream->graph) find<Graph>(stream->graph)->tasks.push_back(std::move(task));
    else stream->tasks.push_back(std::move(task));
}

void launch(void *stream, const std::string &name, std::function<void()> work) {
    count("launches", stream_device(stream));
    if (!setting("dry", 0)) enqueue(stream, {name, [work] { return work(), true; }});
}

bool step_device(int device) {
    bool stepped = false;
    for_each_stream(
        [&](Stream &stream) { stepped = stepped || (stream.context->device == device && stream.step()); });
    return stepped;
}

void expect_no_streams(const Context &context) {
    for_each_stream([&](Stream &stream) {
        REQUIRE(stream.context.get() != &context, INVALID_PARAMETER, "the context still has a stream");
    });
}

void forbid_during_capture() {
    for (auto &object : all_handles(Graph::kind)) {
        Graph &graph = *static_cast<Graph *>(object.get());
        if (graph.complete || graph.captor != std::this_thread::get_id()) continue;
        graph.invalidated = true;
        REQUIRE(false, CAPTURE_VIOLATED, "it is not allowed while a graph is being captured");
    }
}

void synchronize(void *handle, int64_t milliseconds) {
    auto stream = own_stream(handle);
    forbid_during_capture();
    REQUIRE(!stream->graph, CAPTURE_VIOLATED, "the stream is capturing");
    count("syncs", stream->context->device);
    Patience patience(milliseconds < 0 ? 60000 : milliseconds);
    while (!stream->tasks.empty()) {
        if (stream->step() || patience.wait() || stream->tasks.empty()) continue;
        const char *stuck = stream->tasks.front().name.c_str();
        REQUIRE(milliseconds >= 0, WAIT_EXPIRED, "a wait without a time-out hangs at %s", stuck);
        REFUSE_UNLESS(false, WAIT_EXPIRED, "timed out at %s", stuck);
    }
    expect_healthy(*stream);
}

} // namespace emu

using namespace emu;

EXPORT(aclError, aclrtCreateStream)(aclrtStream *stream) {
    return call("aclrtCreateStream", RUNTIME_INTERNAL,
                [&] { *stream = new_handle(std::make_shared<Stream>(Stream{current_context()})); });
}

EXPORT(aclError, aclrtDestroyStream)(aclrtStream stream) {
    return release("aclrtDestroyStream", RUNTIME_INTERNAL, [&] { destroy_stream(stream, false); });
}

EXPORT(aclError, aclrtDestroyStreamForce)(aclrtStream stream) {
    return release("aclrtDestroyStreamForce", RUNTIME_INTERNAL, [&] { destroy_stream(stream, true); });
}

EXPORT(aclError, aclrtSynchronizeStreamWithTimeout)(aclrtStream stream, int32_t milliseconds) {
    return call("aclrtSynchronizeStreamWithTimeout", DEVICE_FAULT, [&] {
        REQUIRE(milliseconds == -1 || milliseconds > 0, INVALID_PARAMETER, "the time-out is %d",
                milliseconds);
        synchronize(stream, milliseconds);
    });
}

EXPORT(aclError, aclrtCreateEventExWithFlag)(aclrtEvent *event, uint32_t flag) {
    return call("aclrtCreateEventExWithFlag", RUNTIME_INTERNAL, [&] {
        current_context();
        REQUIRE(flag == SFA_ACL_EVENT_CAPTURE_STREAM_PROGRESS, INVALID_PARAMETER, "unknown flag %u", flag);
        *event = new_handle(std::make_shared<Event>());
    });
}

EXPORT(aclError, aclrtDestroyEvent)(aclrtEvent event) {
    return release("aclrtDestroyEvent", RUNTIME_INTERNAL,
                   [&] { current_context(), drop_handle(Event::kind, event); });
}

EXPORT(aclError, aclrtRecordEvent)(aclrtEvent handle, aclrtStream stream) {
    return call("aclrtRecordEvent", RUNTIME_INTERNAL, [&] {
        auto event = find<Event>(handle);
        REQUIRE(!capturing(stream), CAPTURE_VIOLATED,
                "the host cannot query an event that is recorded in a graph");
        auto token = std::make_shared<int>();
        *event = {own_stream(stream), token};
        enqueue(stream, {"aclrtRecordEvent", [token] { return true; }});
    });
}

// A caller that polls must see progress, so the stream runs up to the event, and no further.
EXPORT(aclError, aclrtQueryEventStatus)(aclrtEvent handle, aclrtEventRecordedStatus *status) {
    return call("aclrtQueryEventStatus", RUNTIME_INTERNAL, [&] {
        auto event = find<Event>(handle);
        current_context();
        forbid_during_capture();
        auto stream = event->stream.lock();
        while (stream && !event->pending.expired() && stream->step()) {}
        *status = event->pending.expired() ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                           : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    });
}

EXPORT(aclError, aclmdlRICaptureBegin)(aclrtStream handle, aclmdlRICaptureMode mode) {
    return call("aclmdlRICaptureBegin", RUNTIME_INTERNAL, [&] {
        auto stream = own_stream(handle);
        REQUIRE(mode == ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL, INVALID_PARAMETER, "unknown mode %d", mode);
        REQUIRE(!stream->graph, CAPTURE_VIOLATED, "the stream is already capturing");
        stream->graph = new_handle(std::make_shared<Graph>(Graph{stream->context->device}));
    });
}

EXPORT(aclError, aclmdlRICaptureGetInfo)(aclrtStream handle, aclmdlRICaptureStatus *status, aclmdlRI *graph) {
    return call("aclmdlRICaptureGetInfo", RUNTIME_INTERNAL, [&] {
        void *active = own_stream(handle)->graph;
        if (graph) *graph = active;
        *status = !active                            ? ACL_MODEL_RI_CAPTURE_STATUS_NONE
                  : find<Graph>(active)->invalidated ? ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED
                                                     : ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE;
    });
}

// The capture ends whatever the result, and a graph exists only after success.
EXPORT(aclError, aclmdlRICaptureEnd)(aclrtStream handle, aclmdlRI *result) {
    void *captured = nullptr;
    int status = release("aclmdlRICaptureEnd", RUNTIME_INTERNAL, [&] {
        std::swap(captured, own_stream(handle)->graph);
        REQUIRE(captured, CAPTURE_VIOLATED, "the stream is not capturing");
        auto graph = find<Graph>(captured);
        graph->complete = true;
        bool usable = !graph->invalidated && graph->captor == std::this_thread::get_id();
        if (!usable || failing_on_demand()) drop_handle(Graph::kind, captured);
        REQUIRE(usable, CAPTURE_VIOLATED, "the capture was invalidated, or begun by another thread");
    });
    if (status == 0) *result = captured;
    return status;
}

EXPORT(aclError, aclmdlRIExecuteAsync)(aclmdlRI handle, aclrtStream stream) {
    return call("aclmdlRIExecuteAsync", RUNTIME_INTERNAL, [&] {
        auto graph = find<Graph>(handle);
        REQUIRE(graph->complete && !capturing(stream), CAPTURE_VIOLATED, "a capture is under way");
        REQUIRE(graph->device == stream_device(stream), INVALID_PARAMETER, "the graph belongs to device %d",
                graph->device);
        count("replays", graph->device);
        for (const Task &task : graph->tasks)
            enqueue(stream, {task.name, [task, alive = std::weak_ptr(graph)] {
                                 REQUIRE(!alive.expired(), DEVICE_FAULT,
                                         "its graph was destroyed while it was queued");
                                 return task.run();
                             }});
    });
}

EXPORT(aclError, aclmdlRIDestroy)(aclmdlRI graph) {
    return release("aclmdlRIDestroy", RUNTIME_INTERNAL, [&] {
        current_context();
        REQUIRE(find<Graph>(graph)->complete, CAPTURE_VIOLATED, "the graph is still being captured");
        drop_handle(Graph::kind, graph);
    });
}
