// The lock, handles, counters, failures on demand and the functions through which tests control them.
#include "runtime.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdarg>
#include <cstdio>
#include <mutex>

namespace emu {
namespace {

struct Control {
    std::mutex mutex;
    std::condition_variable_any changed;
    uint64_t announcements = 0;
    std::map<std::string, std::string> settings;
    std::map<std::pair<std::string, int>, uint64_t> counters;
    std::map<const void *, std::pair<std::string, std::shared_ptr<void>>> handles;
    uintptr_t last_handle = 0;
    int64_t matching_calls = 0;
    std::string calls, trace, violations, failed;
};
// Never destroyed: threads may outlive the static destructors.
Control &control = *new Control;
thread_local std::string recent_error;
thread_local bool failing;

int64_t now_ms() {
    using namespace std::chrono;
    return duration_cast<milliseconds>(steady_clock::now().time_since_epoch()).count();
}

bool chosen_to_fail(const char *name, int device) {
    std::string wanted = setting("fail");
    if (wanted != "any" && wanted != name) return false;
    if (setting("fail_device", device) != device) return false;
    if (control.matching_calls++ != setting("fail_after", 0)) return false;
    control.failed = name;
    return true;
}

// CANN finds the code of its operators only through this variable. The emulator's own homes hold none.
void expect_operator_path() {
    static const bool lost = [] {
        const char *home = getenv("ASCEND_HOME_PATH");
        return home && !getenv("ASCEND_OPP_PATH") && access(format("%s/opp/built-in", home).c_str(), F_OK) == 0;
    }();
    REFUSE_UNLESS(!lost, NO_KERNEL, "no kernel was found");
}

int enter(const char *name, int injected, const std::function<void()> &body, bool always_run) {
    std::lock_guard<std::mutex> lock(control.mutex);
    int device = current_device();
    count("calls", device);
    if (control.calls.size() < (64u << 20)) control.calls += format("%d %s\n", device, name);
    failing = chosen_to_fail(name, device);
    try {
        if (!strncmp(name, "aclnn", 5)) expect_operator_path();
        if (always_run || !failing) body();
        REFUSE_UNLESS(!failing, injected, "failed on demand");
        return 0;
    } catch (const Fault &fault) {
        recent_error = format("emulator: %s: %s", name, fault.message.c_str());
        if (fault.violation) note_violation(name + (": " + fault.message));
        return fault.status;
    } catch (const std::bad_alloc &) {
        recent_error = format("emulator: %s: the host is out of memory", name);
        return OUT_OF_MEMORY;
    }
}

std::string leaks() {
    std::map<std::string, int> kinds;
    for (auto &[handle, entry] : control.handles) kinds[entry.first]++;
    std::string text;
    for (auto &[kind, live] : kinds) text += format("leaked: %d %s\n", live, kind.c_str());
    return text;
}

// A program under test cannot be asked for its report, so it leaves one.
__attribute__((destructor)) void report_at_exit() {
    std::lock_guard<std::mutex> lock(control.mutex);
    FILE *file = fopen(setting("report").c_str(), "a");
    if (!file) return;
    fputs((control.violations + leaks()).c_str(), file);
    if (initialised() && setting("must_finalize", 0)) fputs("aclFinalize was not called\n", file);
    fclose(file);
}

} // namespace

std::string format(const char *pattern, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof text, pattern, arguments);
    va_end(arguments);
    return text;
}

int call(const char *name, int injected, const std::function<void()> &body) {
    return enter(name, injected, body, false);
}

int release(const char *name, int injected, const std::function<void()> &body) {
    return enter(name, injected, body, true);
}

bool failing_on_demand() { return failing; }

void note_violation(const std::string &message) { control.violations += message + "\n"; }

Patience::Patience(int64_t milliseconds)
    : allowed(milliseconds), deadline(now_ms() + milliseconds), seen(control.announcements) {}

bool Patience::wait() {
    if (seen != control.announcements) {
        seen = control.announcements;
        deadline = now_ms() + allowed;
        return true;
    }
    if (now_ms() > deadline) return false;
    // Other processes cannot announce, hence the short nap.
    control.changed.wait_for(control.mutex, std::chrono::milliseconds(2));
    return true;
}

void announce() {
    control.announcements++;
    control.changed.notify_all();
}

std::string setting(const std::string &name) {
    auto found = control.settings.find(name);
    if (found != control.settings.end()) return found->second;
    std::string variable = "CANN_EMULATOR_";
    for (char letter : name) variable += char(toupper(letter));
    const char *value = getenv(variable.c_str());
    return control.settings[name] = value ? value : "";
}

int64_t setting(const std::string &name, int64_t fallback) {
    std::string text = setting(name);
    return text.empty() ? fallback : atoll(text.c_str());
}

bool sabotaged(const std::string &name) { return setting("wrong") == name; }

void count(const char *counter, int device, uint64_t amount) {
    control.counters[{counter, device}] += amount;
}

void trace(int device, const std::string &line) {
    if (control.trace.size() < (64u << 20)) control.trace += format("%d %s\n", device, line.c_str());
}

void *new_handle(const char *kind, std::shared_ptr<void> object) {
    void *handle = reinterpret_cast<void *>((uintptr_t(1) << 53) + 64 * ++control.last_handle);
    control.handles[handle] = {kind, std::move(object)};
    return handle;
}

std::shared_ptr<void> find_handle(const char *kind, const void *handle) {
    auto found = control.handles.find(handle);
    REQUIRE(found != control.handles.end() && found->second.first == kind, INVALID_PARAMETER,
            "%p is not a live %s", handle, kind);
    return found->second.second;
}

void drop_handle(const char *kind, const void *handle) {
    auto keep_until_erased = find_handle(kind, handle);
    control.handles.erase(handle);
}

std::vector<std::shared_ptr<void>> all_handles(const char *kind) {
    std::vector<std::shared_ptr<void>> objects;
    for (auto &[handle, entry] : control.handles)
        if (entry.first == kind) objects.push_back(entry.second);
    return objects;
}

void drop_handles_if(const char *kind, const std::function<bool(void *object)> &chosen) {
    std::vector<const void *> dropped;
    for (auto &[handle, entry] : control.handles)
        if (entry.first == kind && chosen(entry.second.get())) dropped.push_back(handle);
    for (const void *handle : dropped) drop_handle(kind, handle);
}

void forget_memory();

} // namespace emu

EXPORT(const char *, aclGetRecentErrMsg)(void) {
    static thread_local std::string handed_out;
    handed_out = std::move(emu::recent_error);
    emu::recent_error.clear();
    return handed_out.empty() ? nullptr : handed_out.c_str();
}

extern "C" {

// Returns to the state of a new process, except that aclInit stays called.
void cann_emulator_reset(void) {
    using emu::control;
    std::lock_guard<std::mutex> lock(control.mutex);
    emu::forget_memory();
    control.handles.clear();
    control.settings.clear();
    control.counters.clear();
    control.matching_calls = 0;
    control.calls = control.trace = control.violations = control.failed = "";
}

// The settings are listed in README.md.
void cann_emulator_set(const char *name, const char *value) {
    std::lock_guard<std::mutex> lock(emu::control.mutex);
    emu::control.settings[name] = value;
    if (!strcmp(name, "fail")) emu::control.matching_calls = 0, emu::control.failed.clear();
}

// A negative device means all.
uint64_t cann_emulator_count(const char *counter, int32_t device) {
    std::lock_guard<std::mutex> lock(emu::control.mutex);
    uint64_t total = 0;
    for (auto &[key, amount] : emu::control.counters)
        if (key.first == counter && (device < 0 || key.second == device)) total += amount;
    return total;
}

// `topic` is "calls", "trace", "failed", "leaks" or "violations". The text lasts until the thread's next
// report.
const char *cann_emulator_report(const char *topic) {
    using emu::control;
    static thread_local std::string text;
    std::lock_guard<std::mutex> lock(control.mutex);
    if (!strcmp(topic, "calls")) text = control.calls;
    else if (!strcmp(topic, "trace")) text = control.trace;
    else if (!strcmp(topic, "failed")) text = control.failed;
    else if (!strcmp(topic, "leaks")) text = emu::leaks();
    else text = std::move(control.violations), control.violations.clear();
    return text.c_str();
}
}
