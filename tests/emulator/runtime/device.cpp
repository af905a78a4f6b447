// The process, its devices and their contexts.
#include <set>

#include "runtime.h"

namespace emu {
namespace {

bool running;
auto &reset_contexts = *new std::set<void *>;
thread_local std::weak_ptr<Context> thread_context;

int device_count() { return setting("devices", 16); }

void expect_device(int64_t device) {
    REQUIRE(running, INVALID_PARAMETER, "aclInit has not been called");
    REFUSE_UNLESS(device >= 0 && device < device_count(), INVALID_DEVICE, "there is no device %ld", device);
}

void make_current(void *context) { thread_context = find<Context>(context); }

} // namespace

bool initialised() { return running; }

std::shared_ptr<Context> current_context() {
    auto context = thread_context.lock();
    REQUIRE(context, NO_CONTEXT, "this thread has no context");
    return context;
}

int current_device() {
    auto context = thread_context.lock();
    return context ? context->device : -1;
}

} // namespace emu

using namespace emu;

EXPORT(aclError, aclInit)(const char *) {
    return call("aclInit", RUNTIME_INTERNAL, [] {
        REFUSE_UNLESS(!running, REPEATED_INIT, "it has been called before");
        running = true;
    });
}

EXPORT(aclError, aclFinalize)(void) {
    return call("aclFinalize", RUNTIME_INTERNAL, [] {
        REQUIRE(running, INVALID_PARAMETER, "aclInit has not been called");
        REQUIRE(all_handles(Context::kind).empty(), INVALID_PARAMETER, "a context is still alive");
        running = false;
    });
}

// Only a host program calls it, as torch_npu does at exit. The device's contexts go, with all that is in them.
extern "C" aclError aclrtResetDevice(int32_t device) {
    return call("aclrtResetDevice", RUNTIME_INTERNAL, [&] {
        expect_device(device);
        forget_streams(device);
        forget_memory(device);
        drop_handles_if(Context::kind, [&](void *object) {
            auto *context = static_cast<Context *>(object);
            if (context->device == device) reset_contexts.insert(context->handle);
            return context->device == device;
        });
    });
}

EXPORT(const char *, aclrtGetSocName)(void) { return "Ascend910B-emulator"; }

EXPORT(aclError, aclrtGetDeviceCount)(uint32_t *devices) {
    return call("aclrtGetDeviceCount", RUNTIME_INTERNAL, [&] { *devices = device_count(); });
}

EXPORT(aclError, aclrtGetDevice)(int32_t *device) {
    return call("aclrtGetDevice", RUNTIME_INTERNAL, [&] {
        REFUSE_UNLESS(current_device() >= 0, NO_CONTEXT, "this thread has no context");
        *device = current_device();
    });
}

EXPORT(aclError, aclrtGetDeviceInfo)(uint32_t device, aclrtDevAttr attribute, int64_t *value) {
    return call("aclrtGetDeviceInfo", RUNTIME_INTERNAL, [&] {
        expect_device(device);
        REQUIRE(attribute == ACL_DEV_ATTR_VECTOR_CORE_NUM, INVALID_PARAMETER, "unknown attribute %d",
                attribute);
        // Few, to keep the simulator quick, and odd, so that work rarely divides evenly.
        *value = 5;
    });
}

EXPORT(aclError, aclrtCreateContext)(aclrtContext *context, int32_t device) {
    return call("aclrtCreateContext", RUNTIME_INTERNAL, [&] {
        expect_device(device);
        auto made = std::make_shared<Context>(Context{device});
        made->handle = *context = new_handle(made);
        make_current(*context);
    });
}

EXPORT(aclError, aclrtDestroyContext)(aclrtContext context) {
    return release("aclrtDestroyContext", RUNTIME_INTERNAL, [&] {
        expect_no_streams(*find<Context>(context));
        drop_handle(Context::kind, context);
    });
}

EXPORT(aclError, aclrtGetCurrentContext)(aclrtContext *context) {
    return call("aclrtGetCurrentContext", RUNTIME_INTERNAL, [&] {
        REFUSE_UNLESS(current_device() >= 0, NO_CONTEXT, "this thread has no context");
        *context = current_context()->handle;
    });
}

// It takes effect even when it fails on demand: without it, nothing could be freed.
EXPORT(aclError, aclrtSetCurrentContext)(aclrtContext context) {
    return release("aclrtSetCurrentContext", RUNTIME_INTERNAL, [&] {
        // A guest of the host program has no other way to find out.
        REFUSE_UNLESS(!reset_contexts.count(context), NO_CONTEXT, "the context has already been destroyed");
        make_current(context);
    });
}
