// Streams, events and graphs. Work stays queued until something waits for it.
#include <deque>
#include <optional>
#include <thread>

#include "order.h"

namespace emu {
namespace {

struct Graph {
    static constexpr const char *kind = "graph";
    int device;
    // The stream that began the capture.
    void *origin;
    std::thread::id captor = std::this_thread::get_id();
    bool complete = false, invalidated = false;
    // In the order of capture, which is one of the orders that its events allow.
    std::vector<Task> tasks = {};
    std::vector<std::shared_ptr<const Work>> work = {};
    // One for each stream that is part of the capture.
    std::map<void *, std::shared_ptr<Timeline>> timelines = {};
};

struct Stream {
    static constexpr const char *kind = "stream";
    std::shared_ptr<Context> context;
    std::shared_ptr<Timeline> timeline = std::make_shared<Timeline>();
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

// The latest record of an event.
struct Record {
    std::weak_ptr<Stream> stream;
    // Held by the queued record, so it expires when the stream gets there.
    std::weak_ptr<int> pending;
    Clock clock;
    // The graph that captured it.
    void *graph = nullptr;

    // Runs its stream up to it, and no further.
    bool reach() const {
        auto live = stream.lock();
        while (live && !pending.expired() && live->step()) {}
        return pending.expired();
    }
};

struct Event {
    static constexpr const char *kind = "event";
    int device;
    uint32_t flag;
    std::optional<Record> record = {};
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

Timeline &timeline_of(void *handle) {
    auto stream = own_stream(handle);
    return stream->graph ? *find<Graph>(stream->graph)->timelines.at(handle) : *stream->timeline;
}

void add_work(void *handle, std::shared_ptr<const Work> work) {
    auto stream = own_stream(handle);
    if (!stream->graph) return stream->timeline->add(work, timelines_on(stream->context->device));
    auto graph = find<Graph>(stream->graph);
    std::vector<Timeline *> captured;
    for (auto &[member, timeline] : graph->timelines) captured.push_back(timeline.get());
    timeline_of(handle).add(work, captured);
    graph->work.push_back(work);
}

// Waiting for an event of a capture brings a stream into that capture.
void join_capture(void *handle, void *graph_handle) {
    auto stream = own_stream(handle);
    REQUIRE(graph_handle, CAPTURE_VIOLATED, "a capture cannot wait for an event that was recorded outside it");
    auto graph = find<Graph>(graph_handle);
    REQUIRE(!graph->complete && (!stream->graph || stream->graph == graph_handle), CAPTURE_VIOLATED,
            "the event was recorded in another capture");
    if (!stream->graph) graph->timelines[handle] = std::make_shared<Timeline>();
    stream->graph = graph_handle;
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

std::vector<Timeline *> timelines_on(int device) {
    std::vector<Timeline *> timelines;
    for_each_stream([&](Stream &stream) {
        if (stream.context->device == device) timelines.push_back(stream.timeline.get());
    });
    return timelines;
}

void declare(void *stream, const std::string &name, std::vector<Access> accesses) {
    add_work(stream, std::make_shared<Work>(name, std::move(accesses), false));
}

void declare_collective(void *stream, const std::string &name, std::vector<Access> accesses) {
    add_work(stream, std::make_shared<Work>(name, std::move(accesses), true));
}

void forget_streams(int device) {
    drop_handles_if(Stream::kind, [&](void *stream) { return static_cast<Stream *>(stream)->context->device == device; });
    drop_handles_if(Event::kind, [&](void *event) { return static_cast<Event *>(event)->device == device; });
    drop_handles_if(Graph::kind, [&](void *graph) { return static_cast<Graph *>(graph)->device == device; });
}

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
    Clock awaited = stream->timeline->now();
    Patience patience(milliseconds < 0 ? 60000 : milliseconds);
    while (!stream->tasks.empty()) {
        if (stream->step() || patience.wait() || stream->tasks.empty()) continue;
        const char *stuck = stream->tasks.front().name.c_str();
        REQUIRE(milliseconds >= 0, WAIT_EXPIRED, "a wait without a time-out hangs at %s", stuck);
        REFUSE_UNLESS(false, WAIT_EXPIRED, "timed out at %s", stuck);
    }
    host_has_seen(stream->context->device, awaited);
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
        REQUIRE(flag == SFA_ACL_EVENT_SYNC || flag == SFA_ACL_EVENT_CAPTURE_STREAM_PROGRESS, INVALID_PARAMETER,
                "unknown flag %u", flag);
        *event = new_handle(std::make_shared<Event>(Event{current_context()->device, flag}));
    });
}

EXPORT(aclError, aclrtDestroyEvent)(aclrtEvent event) {
    return release("aclrtDestroyEvent", RUNTIME_INTERNAL,
                   [&] { current_context(), drop_handle(Event::kind, event); });
}

EXPORT(aclError, aclrtRecordEvent)(aclrtEvent handle, aclrtStream stream_handle) {
    return call("aclrtRecordEvent", RUNTIME_INTERNAL, [&] {
        auto event = find<Event>(handle);
        auto stream = own_stream(stream_handle);
        REQUIRE(!stream->graph || event->flag == SFA_ACL_EVENT_SYNC, CAPTURE_VIOLATED,
                "the host cannot query an event that is recorded in a graph");
        auto token = std::make_shared<int>();
        timeline_of(stream_handle).tick();
        event->record = {stream, token, timeline_of(stream_handle).now(), stream->graph};
        if (!stream->graph) enqueue(stream_handle, {"aclrtRecordEvent", [token] { return true; }});
    });
}

// It waits for the event's latest record. A later record does not change that.
EXPORT(aclError, aclrtStreamWaitEvent)(aclrtStream stream, aclrtEvent handle) {
    return call("aclrtStreamWaitEvent", RUNTIME_INTERNAL, [&] {
        auto event = find<Event>(handle);
        REQUIRE(event->flag == SFA_ACL_EVENT_SYNC, INVALID_PARAMETER, "the event lacks ACL_EVENT_SYNC");
        REQUIRE(event->device == stream_device(stream), INVALID_PARAMETER, "the event is of device %d",
                event->device);
        if (!event->record) return;
        const Record &record = *event->record;
        if (record.graph || capturing(stream)) join_capture(stream, record.graph);
        else enqueue(stream, {"aclrtStreamWaitEvent", [record] { return record.reach(); }});
        timeline_of(stream).tick();
        timeline_of(stream).follow(record.clock);
    });
}

// A caller that polls must see progress, so the stream runs up to the event.
EXPORT(aclError, aclrtQueryEventStatus)(aclrtEvent handle, aclrtEventRecordedStatus *status) {
    return call("aclrtQueryEventStatus", RUNTIME_INTERNAL, [&] {
        auto event = find<Event>(handle);
        current_context();
        forbid_during_capture();
        bool passed = !event->record || event->record->reach();
        if (passed && event->record) host_has_seen(event->device, event->record->clock);
        *status = passed ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    });
}

EXPORT(aclError, aclmdlRICaptureBegin)(aclrtStream handle, aclmdlRICaptureMode mode) {
    return call("aclmdlRICaptureBegin", RUNTIME_INTERNAL, [&] {
        auto stream = own_stream(handle);
        REQUIRE(mode == ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL, INVALID_PARAMETER, "unknown mode %d", mode);
        REQUIRE(!stream->graph, CAPTURE_VIOLATED, "the stream is already capturing");
        auto graph = std::make_shared<Graph>(Graph{stream->context->device, handle});
        graph->timelines[handle] = std::make_shared<Timeline>();
        stream->graph = new_handle(graph);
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
        captured = own_stream(handle)->graph;
        REQUIRE(captured, CAPTURE_VIOLATED, "the stream is not capturing");
        auto graph = find<Graph>(captured);
        REQUIRE(graph->origin == handle, CAPTURE_VIOLATED, "the capture began on another stream");
        graph->complete = true;
        bool joined = true;
        for (auto &[member, timeline] : graph->timelines) {
            find<Stream>(member)->graph = nullptr;
            joined = joined && graph->timelines.at(handle)->follows(*timeline);
        }
        bool usable = !graph->invalidated && graph->captor == std::this_thread::get_id();
        if (!usable || !joined || failing_on_demand()) drop_handle(Graph::kind, captured);
        REQUIRE(usable, CAPTURE_VIOLATED, "the capture was invalidated, or begun by another thread");
        // A program meets this when it ends a capture because its work has failed.
        REFUSE_UNLESS(joined, CAPTURE_UNJOINED, "a stream of the capture has not been joined to the first again");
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
        for (auto &work : graph->work) add_work(stream, work);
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
