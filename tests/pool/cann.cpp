// Stands in for the parts of CANN that Mooncake's `ascend` transport calls, so that its real code runs without an NPU.
//
// As in CANN, a thread has no device until it is given one, and the transfer engine works only in the context that it
// started in. Registered memory must be pinned, as Mooncake's own is. Bytes travel over loopback TCP.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr int NO_CONTEXT = 107002, BAD_DEVICE = 107001, DEVICES = 2;
constexpr uint32_t FAILED = 503900;

// A device's default context is the address of its number.
int32_t contexts[DEVICES] = {0, 1};
thread_local int32_t *current;

class Regions {
public:
    void add(uintptr_t address, size_t len)
    {
        std::lock_guard lock(mutex);
        lengths[address] = len;
    }

    void remove(void *address)
    {
        std::lock_guard lock(mutex);
        lengths.erase(uintptr_t(address));
    }

    bool hold(uintptr_t address, size_t len)
    {
        std::lock_guard lock(mutex);
        auto region = lengths.upper_bound(address);
        if (region == lengths.begin()) return false;
        --region;
        return address + len <= region->first + region->second;
    }

private:
    std::mutex mutex;
    std::map<uintptr_t, size_t> lengths;
};

// Never destroyed, since Mooncake frees memory while the process exits.
Regions &pinned = *new Regions, &registered = *new Regions;

struct Request {
    bool reads;
    uintptr_t address;
    size_t len;
};

bool move(int peer, bool sends, const void *bytes, size_t len)
{
    const auto moved = sends ? send(peer, bytes, len, MSG_NOSIGNAL) : recv(peer, const_cast<void *>(bytes), len, MSG_WAITALL);
    return moved == ssize_t(len);
}

void serve(int listener)
{
    for (int peer; (peer = accept(listener, nullptr, nullptr)) >= 0; close(peer)) {
        Request request;
        if (!move(peer, false, &request, sizeof request) || !registered.hold(request.address, request.len)) continue;
        if (move(peer, request.reads, reinterpret_cast<void *>(request.address), request.len)) move(peer, true, "", 1);
    }
}

// An engine's name is HOST:PORT. The host is ignored.
sockaddr_in loopback(const std::string &engine)
{
    const uint16_t port = std::stoi(engine.substr(engine.rfind(':') + 1));
    return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

}  // namespace

extern "C" {

int aclInit(const char *) { return 0; }
const char *aclGetRecentErrMsg() { return "from the stand-in for CANN"; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = DEVICES, 0; }
int aclrtGetPhyDevIdByLogicDevId(int32_t device, int32_t *physical) { return *physical = device, 0; }
int aclrtSetDevice(int32_t device) { return device >= 0 && device < DEVICES ? (current = &contexts[device], 0) : BAD_DEVICE; }
int aclrtGetDevice(int32_t *device) { return current ? (*device = *current, 0) : NO_CONTEXT; }
int aclrtGetCurrentContext(int32_t **context) { return current ? (*context = current, 0) : NO_CONTEXT; }
int aclrtSetCurrentContext(int32_t *context) { return context ? (current = context, 0) : NO_CONTEXT; }
int aclrtCreateStreamWithConfig(void **stream, uint32_t, uint32_t) { return current ? (*stream = current, 0) : NO_CONTEXT; }
int aclrtDestroyStream(void *) { return 0; }

int aclrtMallocHost(void **address, size_t len)
{
    if (!current) return NO_CONTEXT;
    if (posix_memalign(address, 4096, len)) return 1;
    pinned.add(uintptr_t(*address), len);
    return 0;
}

int aclrtMemcpy(void *target, size_t, const void *source, size_t len, int)
{
    if (!current) return NO_CONTEXT;
    std::memcpy(target, source, len);
    return 0;
}

int aclrtFreeHost(void *address)
{
    pinned.remove(address);
    std::free(address);
    return 0;
}

// The attributes start with a device number and a kind of memory. Kind 0 is the host's.
int aclrtPointerGetAttributes(const void *, uint32_t *attributes) { return attributes[0] = attributes[1] = 0, 0; }

}

namespace ge {

struct AscendString {
    AscendString(const char *text);
    bool operator<(const AscendString &other) const;
    std::shared_ptr<std::string> text;
};

AscendString::AscendString(const char *text) : text(std::make_shared<std::string>(text)) {}
bool AscendString::operator<(const AscendString &other) const { return *text < *other.text; }

}  // namespace ge

namespace adxl {

using ge::AscendString;
enum MemType {};
enum TransferOp { READ, WRITE };

struct MemDesc {
    uintptr_t address;
    size_t len;
};

struct TransferOpDesc {
    uintptr_t local, remote;
    size_t len;
};

// Mooncake leaves room for one pointer.
struct AdxlEngine {
    AdxlEngine();
    ~AdxlEngine();
    uint32_t Initialize(const AscendString &name, const std::map<AscendString, AscendString> &);
    void Finalize();
    uint32_t RegisterMem(const MemDesc &memory, MemType, void *&handle);
    uint32_t DeregisterMem(void *handle);
    uint32_t Connect(const AscendString &, int32_t);
    uint32_t Disconnect(const AscendString &, int32_t);
    uint32_t TransferSync(const AscendString &remote, TransferOp, const std::vector<TransferOpDesc> &, int32_t);
    int32_t *context = nullptr;
};

AdxlEngine::AdxlEngine() = default;
AdxlEngine::~AdxlEngine() = default;
void AdxlEngine::Finalize() {}
uint32_t AdxlEngine::Connect(const AscendString &, int32_t) { return current == context ? 0 : FAILED; }
uint32_t AdxlEngine::Disconnect(const AscendString &, int32_t) { return 0; }
uint32_t AdxlEngine::DeregisterMem(void *handle) { return registered.remove(handle), 0; }

uint32_t AdxlEngine::Initialize(const AscendString &name, const std::map<AscendString, AscendString> &)
{
    context = current;
    const sockaddr_in address = loopback(*name.text);
    const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (!context || bind(listener, reinterpret_cast<const sockaddr *>(&address), sizeof address)) return FAILED;
    listen(listener, 64);
    std::thread(serve, listener).detach();
    return 0;
}

uint32_t AdxlEngine::RegisterMem(const MemDesc &memory, MemType, void *&handle)
{
    if (current != context || !pinned.hold(memory.address, memory.len)) return FAILED;
    registered.add(memory.address, memory.len);
    handle = reinterpret_cast<void *>(memory.address);
    return 0;
}

uint32_t AdxlEngine::TransferSync(const AscendString &remote, TransferOp operation,
                                  const std::vector<TransferOpDesc> &pieces, int32_t)
{
    const sockaddr_in address = loopback(*remote.text);
    for (const TransferOpDesc &piece : pieces) {
        if (current != context || !registered.hold(piece.local, piece.len)) return FAILED;
        const Request request{operation == READ, piece.remote, piece.len};
        const int peer = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        char done;
        const bool moved = connect(peer, reinterpret_cast<const sockaddr *>(&address), sizeof address) == 0 &&
                           move(peer, true, &request, sizeof request) &&
                           move(peer, !request.reads, reinterpret_cast<void *>(piece.local), piece.len) &&
                           move(peer, false, &done, 1);
        close(peer);
        if (!moved) return FAILED;
    }
    return 0;
}

}  // namespace adxl
