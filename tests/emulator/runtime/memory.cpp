// Device memory, which the host cannot dereference, and pinned host memory.
#include <sys/mman.h>

#include "order.h"

namespace emu {
namespace {

constexpr int PINNED = -2;
constexpr size_t CHUNK = 16 << 10;

struct Allocation {
    int device;
    size_t bytes;
    // The device of the context that made it.
    int maker;
    void *handle = nullptr;
    // Mapped and poisoned as it is touched, so that a large workspace costs nothing.
    char *host = nullptr;
    std::vector<bool> touched = {};

    char *touch(size_t offset, size_t length) {
        if (!host) {
            void *mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
            REFUSE_UNLESS(mapped != MAP_FAILED, OUT_OF_MEMORY, "the host cannot back %zu bytes", bytes);
            host = static_cast<char *>(mapped);
            touched.resize((bytes + CHUNK - 1) / CHUNK);
        }
        for (size_t chunk = offset / CHUNK; chunk * CHUNK < offset + length; chunk++) {
            if (touched[chunk]) continue;
            touched[chunk] = true;
            // NaN in every float type, and far out of range as an index.
            size_t halves = (std::min(CHUNK, bytes - chunk * CHUNK) + 1) / 2;
            std::fill_n(reinterpret_cast<uint16_t *>(host + chunk * CHUNK), halves, 0x7fff);
        }
        return host + offset;
    }

    const char *kind() const { return device == PINNED ? "pinned allocation" : "device allocation"; }
    ~Allocation() {
        if (host) munmap(host, bytes);
    }
};

auto &allocations = *new std::map<uintptr_t, std::shared_ptr<Allocation>>;
// Above what any process maps, and never reused.
uintptr_t next_address = uintptr_t(1) << 52;

// The allocation that holds `address`, if any, and the offset in it.
std::pair<std::shared_ptr<Allocation>, size_t> holder(const void *address) {
    auto after = allocations.upper_bound(uintptr_t(address));
    if (after == allocations.begin()) return {};
    auto &[start, allocation] = *--after;
    size_t offset = uintptr_t(address) - start;
    return {offset < allocation->bytes ? allocation : nullptr, offset};
}

std::pair<std::shared_ptr<Allocation>, size_t> locate(int device, const void *address, size_t bytes,
                                                      const char *what) {
    auto [allocation, offset] = holder(address);
    REQUIRE(allocation && allocation->device != PINNED, INVALID_PARAMETER,
            "%s at %p is not in live device memory", what, address);
    REQUIRE(allocation->device == device, INVALID_PARAMETER, "%s is on device %d, not %d", what,
            allocation->device, device);
    REQUIRE(bytes <= allocation->bytes - offset, INVALID_PARAMETER,
            "%s takes %zu bytes from offset %zu of an allocation of %zu", what, bytes, offset,
            allocation->bytes);
    return {allocation, offset};
}

void *allocate(bool pinned, size_t bytes) {
    int device = current_context()->device;
    forbid_during_capture();
    REQUIRE(bytes > 0, INVALID_PARAMETER, "the size is 0");
    size_t used = 0, capacity = setting("memory_mb", 64 << 10) << 20;
    for (auto &[start, other] : allocations) used += other->device == device ? other->bytes : 0;
    REFUSE_UNLESS(pinned || bytes <= capacity - std::min(used, capacity), OUT_OF_MEMORY,
                  "device %d has no %zu bytes left", device, bytes);
    auto allocation = std::shared_ptr<Allocation>(new Allocation{pinned ? PINNED : device, bytes, device});
    uintptr_t address = pinned ? uintptr_t(allocation->touch(0, bytes)) : next_address + 64;
    if (!pinned) next_address += (bytes / 4096 + 2) * 4096;
    allocation->handle = new_handle(allocation->kind(), nullptr);
    allocations[address] = allocation;
    count("allocations", device);
    if (!pinned) count("device_allocations", device);
    return reinterpret_cast<void *>(address);
}

// Nothing waits: queued work that still needs the memory faults when it runs.
void deallocate(bool pinned, void *address) {
    current_context();
    auto found = allocations.find(uintptr_t(address));
    REQUIRE(found != allocations.end() && (found->second->device == PINNED) == pinned, INVALID_PARAMETER,
            "%p is not the start of a live allocation of this kind", address);
    auto allocation = found->second;
    drop_handle(allocation->kind(), allocation->handle);
    allocations.erase(found);
    expect_not_travelling(allocation->device, static_cast<char *>(address), allocation->bytes);
}

void queue_copy(void *target, const void *source, size_t bytes, aclrtMemcpyKind kind, void *stream) {
    int device = stream_device(stream);
    bool upload = kind == ACL_MEMCPY_HOST_TO_DEVICE, download = kind == ACL_MEMCPY_DEVICE_TO_HOST;
    REQUIRE(upload || download || kind == ACL_MEMCPY_DEVICE_TO_DEVICE, INVALID_PARAMETER, "unknown kind %d",
            kind);
    if (!download) check_range(device, target, bytes, "the target");
    if (!upload) check_range(device, source, bytes, "the source");
    std::vector<Access> accesses;
    if (!download) accesses.push_back({"the target", static_cast<char *>(target), int64_t(bytes), true});
    if (!upload) accesses.push_back({"the source", static_cast<const char *>(source), int64_t(bytes), false});
    declare(stream, "aclrtMemcpyAsync", accesses);
    auto copy = [=] {
        char *to = download ? static_cast<char *>(target) : resolve(device, target, bytes, "the target");
        memcpy(to, upload ? source : resolve(device, source, bytes, "the source"), bytes);
        if (download && sabotaged("aclrtMemcpyAsync")) *to ^= 0x40;
    };
    if (!upload && !download) {
        uintptr_t to = uintptr_t(target), from = uintptr_t(source);
        REQUIRE(to + bytes <= from || from + bytes <= to, INVALID_PARAMETER,
                "the source and the target overlap");
        return launch(stream, "aclrtMemcpyAsync", copy);
    }

    count(upload ? "uploads" : "downloads", device);
    auto [host, offset] = holder(upload ? source : target);
    REQUIRE(!host || (host->device == PINNED && bytes <= host->bytes - offset), INVALID_PARAMETER,
            "the host side is device memory, or runs past its allocation");
    REQUIRE(host || !capturing(stream), CAPTURE_VIOLATED,
            "a captured copy needs memory from aclrtMallocHost");
    bool pageable = !host;
    enqueue(stream, {"aclrtMemcpyAsync", [=, alive = std::weak_ptr(host)] {
                         REQUIRE(pageable || !alive.expired(), DEVICE_FAULT,
                                 "its pinned memory has been freed");
                         if (!setting("dry", 0)) copy();
                         else if (download) memset(target, 0, bytes);
                         return true;
                     }});
    // With pageable memory the copy is not asynchronous.
    if (pageable) synchronize(stream, -1);
}

} // namespace

void check_range(int device, const void *address, size_t bytes, const char *what) {
    if (bytes) locate(device, address, bytes, what);
}

char *resolve(int device, const void *address, size_t bytes, const char *what) {
    static char nothing;
    if (!bytes) return &nothing;
    auto [allocation, offset] = locate(device, address, bytes, what);
    return allocation->touch(offset, bytes);
}

void forget_memory() { allocations.clear(); }

void forget_memory(int device) {
    for (auto at = allocations.begin(); at != allocations.end();) {
        const Allocation &allocation = *at->second;
        if (allocation.maker == device) drop_handle(allocation.kind(), allocation.handle);
        at = allocation.maker == device ? allocations.erase(at) : std::next(at);
    }
}

} // namespace emu

using namespace emu;

EXPORT(aclError, aclrtMalloc)(void **address, size_t bytes, aclrtMemMallocPolicy) {
    return call("aclrtMalloc", OUT_OF_MEMORY, [&] { *address = allocate(false, bytes); });
}

EXPORT(aclError, aclrtFree)(void *address) {
    return release("aclrtFree", RUNTIME_INTERNAL, [&] { deallocate(false, address); });
}

EXPORT(aclError, aclrtMallocHost)(void **address, size_t bytes) {
    return call("aclrtMallocHost", OUT_OF_MEMORY, [&] { *address = allocate(true, bytes); });
}

EXPORT(aclError, aclrtFreeHost)(void *address) {
    return release("aclrtFreeHost", RUNTIME_INTERNAL, [&] { deallocate(true, address); });
}

EXPORT(aclError, aclrtMemcpyAsync)(void *target, size_t room, const void *source, size_t bytes,
                                   aclrtMemcpyKind kind, aclrtStream stream) {
    return call("aclrtMemcpyAsync", RUNTIME_INTERNAL, [&] {
        REQUIRE(target && source && bytes > 0 && bytes <= room, INVALID_PARAMETER,
                "cannot copy %zu bytes from %p into %zu at %p", bytes, source, room, target);
        queue_copy(target, source, bytes, kind, stream);
    });
}

EXPORT(aclError, aclrtMemsetAsync)(void *target, size_t room, int32_t value, size_t bytes,
                                   aclrtStream stream) {
    return call("aclrtMemsetAsync", RUNTIME_INTERNAL, [&] {
        int device = stream_device(stream);
        REQUIRE(bytes > 0 && bytes <= room, INVALID_PARAMETER, "cannot set %zu bytes of %zu", bytes, room);
        check_range(device, target, bytes, "the target");
        declare(stream, "aclrtMemsetAsync", {{"the target", static_cast<char *>(target), int64_t(bytes), true}});
        // On A2 and A3 it is host work: an allocation, a fill by the CPU and a copy over PCIe.
        count("memsets", device);
        launch(stream, "aclrtMemsetAsync",
               [=] { memset(resolve(device, target, bytes, "the target"), value, bytes); });
    });
}
