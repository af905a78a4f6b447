// What the emulator's libraries share. It lives in libascendcl.so, on which the others depend.
//
// One lock guards everything, queued work included. Every entry point takes it through `call`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cann.h"

// Opens the definition of a C function, which must have the type that csrc/ declares for it.
#define EXPORT(result, name)   \
    extern "C" name##_fn name; \
    extern "C" result name

namespace emu {

enum Status {
    INVALID_PARAMETER = 100000,
    REPEATED_INIT = 100002,
    INVALID_DEVICE = 107001,
    NO_CONTEXT = 107002,
    FOREIGN_STREAM = 107003,
    CAPTURE_UNJOINED = 107025,
    CAPTURE_VIOLATED = 107027,
    NULL_ARGUMENT = 161001,
    BAD_ARGUMENT = 161002,
    OUT_OF_MEMORY = 207001,
    OPERATOR_RUNTIME = 361001,
    DEVICE_FAULT = 507015,
    WAIT_EXPIRED = 507046,
    RUNTIME_INTERNAL = 507899,
    TILING_REFUSED = 561002,
    NO_KERNEL = 561003,
};

struct Fault {
    int status;
    std::string message;
    bool violation;
};

std::string format(const char *pattern, ...) __attribute__((format(printf, 1, 2)));

// A broken rule: an error for the caller, and a line in the final report in case the caller drops the error.
#define REQUIRE(condition, status, ...)            \
    if (!(condition)) throw emu::Fault {           \
            status, emu::format(__VA_ARGS__), true \
        }
// An error that a correct program may meet.
#define REFUSE_UNLESS(condition, status, ...)       \
    if (!(condition)) throw emu::Fault {            \
            status, emu::format(__VA_ARGS__), false \
        }

// Runs an entry point. If a test has asked for this call to fail, it returns `injected` without running
// `body`.
int call(const char *name, int injected, const std::function<void()> &body);
// The same for a call that consumes a handle: `body` runs even then, so that the failure is not taken for a
// leak.
int release(const char *name, int injected, const std::function<void()> &body);
// Tells such a `body` that the call will fail.
bool failing_on_demand();
void note_violation(const std::string &message);

// Gives up the lock until another thread calls `announce`, or for a moment. False once nothing has been
// announced for `milliseconds`: time that other ranks spend computing would not pass on real devices.
class Patience {
  public:
    explicit Patience(int64_t milliseconds);
    bool wait();

  private:
    int64_t allowed, deadline;
    uint64_t seen;
};
void announce();

// A value given to cann_emulator_set, or else the variable CANN_EMULATOR_<NAME>.
std::string setting(const std::string &name);
int64_t setting(const std::string &name, int64_t fallback);
void count(const char *counter, int device, uint64_t amount = 1);
// Notes the sizes of a large operation, for tests that compare them with a plan.
void trace(int device, const std::string &line);

// Handles are numbers that are never reused, so a stale one is always noticed.
void *new_handle(const char *kind, std::shared_ptr<void> object);
std::shared_ptr<void> find_handle(const char *kind, const void *handle);
void drop_handle(const char *kind, const void *handle);
std::vector<std::shared_ptr<void>> all_handles(const char *kind);
void drop_handles_if(const char *kind, const std::function<bool(void *object)> &chosen);
template <class T> void *new_handle(std::shared_ptr<T> object) { return new_handle(T::kind, object); }
template <class T> std::shared_ptr<T> find(const void *handle) {
    return std::static_pointer_cast<T>(find_handle(T::kind, handle));
}

struct Context {
    static constexpr const char *kind = "context";
    int device;
    void *handle = nullptr;
};
std::shared_ptr<Context> current_context();
// -1 without a context.
int current_device();
void expect_no_streams(const Context &context);
// Drop all that lives on a device that is reset.
void forget_streams(int device);
void forget_memory(int device);
// Whether the process has called aclInit, and not yet aclFinalize.
bool initialised();

// Checks that the bytes lie in one live allocation of `device`.
void check_range(int device, const void *address, size_t bytes, const char *what);
// The same, and gives the host memory behind them.
char *resolve(int device, const void *address, size_t bytes, const char *what);

struct Task {
    std::string name;
    // False while it must wait for another stream.
    std::function<bool()> run;
};
// Checks the stream against the calling thread's context, and gives its device.
int stream_device(void *stream);
void enqueue(void *stream, Task task);
// Queues a computation. A dry run leaves it out.
void launch(void *stream, const std::string &name, std::function<void()> work);
// Runs one task of any stream of `device`, as that device would have done by now.
bool step_device(int device);
// For calls that a thread may not make while it captures a graph.
void forbid_during_capture();
bool capturing(void *stream);
// Runs all that is queued. A negative time-out is none.
void synchronize(void *stream, int64_t milliseconds);

// The bytes that a task reads or writes: runs of `bytes`, repeated along each axis.
struct Access {
    struct Axis {
        int64_t count, stride_bytes;
    };
    const char *what;
    const char *address;
    int64_t bytes;
    bool written;
    std::vector<Axis> axes = {};
};
// Says what the next task of `stream` touches, and refuses a race with a task of another stream.
void declare(void *stream, const std::string &name, std::vector<Access> accesses);
// The same for a collective, which must also be ordered with the device's other collectives.
void declare_collective(void *stream, const std::string &name, std::vector<Access> accesses);

// Whether a test has asked for this operation to give wrong results.
bool sabotaged(const std::string &name);

} // namespace emu
