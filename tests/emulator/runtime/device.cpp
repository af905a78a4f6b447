// The process, its devices and their contexts.
#include "runtime.h"

namespace emu {
namespace {

bool initialised;
thread_local void *thread_context;
thread_local std::weak_ptr<Context> thread_context_object;

int device_count() { return setting("devices", 16); }

void expect_device(int64_t device) {
    REQUIRE(initialised, INVALID_PARAMETER, "aclInit has not been called");
    REFUSE_UNLESS(device >= 0 && device < device_count(), INVALID_DEVICE, "there is no device %ld", device);
}

void make_current(void *context) {
    thread_context_object = find<Context>(context);
    thread_context = context;
}

} // namespace

std::shared_ptr<Context> current_context() {
    auto context = thread_context_object.lock();
    REQUIRE(context, NO_CONTEXT, "this thread has no context");
    return context;
}

int current_device() {
    auto context = thread_context_object.lock();
    return context ? context->device : -1;
}

} // namespace emu

using namespace emu;

EXPORT(aclError, aclInit)(const char *) {
    return call("aclInit", RUNTIME_INTERNAL, [] {
        REFUSE_UNLESS(!initialised, REPEATED_INIT, "it has been called before");
        initialised = true;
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
        make_current(*context = new_handle(std::make_shared<Context>(Context{device})));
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
        *context = thread_context;
    });
}

// It takes effect even when it fails on demand: without it, nothing could be freed.
EXPORT(aclError, aclrtSetCurrentContext)(aclrtContext context) {
    return release("aclrtSetCurrentContext", RUNTIME_INTERNAL, [&] { make_current(context); });
}
