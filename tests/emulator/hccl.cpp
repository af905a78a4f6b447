// Collectives, as messages between each pair of ranks: in memory within a process, through files between
// processes.
#include <unistd.h>

#include <chrono>
#include <deque>

#include "runtime/runtime.h"

using namespace emu;

namespace {

enum { PARAMETER = 1, POINTER = 2, INTERNAL = 4, TIMEOUT = 9 };
const std::string ROOT_TAG = "cann-emulator-";

struct Span {
    const char *address;
    uint64_t bytes;
};

struct Peer {
    bool in_process = false;
    int device = -1;
    uint64_t sent = 0, received = 0;
};

// Messages are named for their group, sender, receiver and number. Between processes that name is a file's.
std::map<std::string, std::string> &mail = *new std::map<std::string, std::string>;

struct Communicator {
    static constexpr const char *kind = "communicator";
    std::string root;
    uint32_t rank;
    int device;
    std::vector<Peer> peers;

    std::string address(uint32_t from, uint32_t to, uint64_t number) const {
        return root + format(".%u.%u.%lu", from, to, number);
    }

    void send(uint32_t to, std::string message) {
        std::string name = address(rank, to, peers[to].sent++), draft = name + ".draft";
        if (peers[to].in_process) return void(mail[name] = std::move(message));
        FILE *file = fopen(draft.c_str(), "wb");
        bool written = file && fwrite(message.data(), 1, message.size(), file) == message.size();
        written = file && fclose(file) == 0 && written && rename(draft.c_str(), name.c_str()) == 0;
        REFUSE_UNLESS(written, INTERNAL, "cannot write %s", name.c_str());
    }

    bool arrived(uint32_t from) const {
        std::string name = address(from, rank, peers[from].received);
        if (!peers[from].in_process) return access(name.c_str(), F_OK) == 0;
        while (!mail.count(name) && step_device(peers[from].device)) {}
        return mail.count(name);
    }

    bool all_arrived() const {
        for (uint32_t from = 0; from < peers.size(); from++)
            if (!arrived(from)) return false;
        return true;
    }

    std::string receive(uint32_t from) {
        std::string name = address(from, rank, peers[from].received++), message;
        if (peers[from].in_process) return std::move(mail.extract(name).mapped());
        FILE *file = fopen(name.c_str(), "rb");
        REFUSE_UNLESS(file, INTERNAL, "cannot read %s", name.c_str());
        char piece[4096];
        while (size_t bytes = fread(piece, 1, sizeof piece, file)) message.append(piece, bytes);
        fclose(file);
        unlink(name.c_str());
        return message;
    }

    // Every rank tells every other its process and device.
    void join() {
        for (uint32_t to = 0; to < peers.size(); to++)
            send(to, format("%d %d %zu", getpid(), device, peers.size()));
        announce();
        const char *seconds = getenv("HCCL_CONNECT_TIMEOUT");
        Patience patience(setting("connect_timeout_ms", 1000 * (seconds ? atoi(seconds) : 120)));
        while (!all_arrived()) {
            if (patience.wait()) continue;
            for (uint32_t to = 0; to < peers.size(); to++) unlink(address(rank, to, 0).c_str());
            REFUSE_UNLESS(false, TIMEOUT, "not all %zu ranks came", peers.size());
        }
        for (uint32_t from = 0; from < peers.size(); from++) {
            int process = 0;
            size_t ranks = 0;
            sscanf(receive(from).c_str(), "%d %d %zu", &process, &peers[from].device, &ranks);
            REQUIRE(ranks == peers.size(), PARAMETER, "rank %u expects %zu ranks, not %zu", from, ranks,
                    peers.size());
            REQUIRE(from == rank || peers[from].device != device, PARAMETER,
                    "ranks %u and %u share device %d", from, rank, device);
            peers[from].in_process = process == getpid();
        }
    }
};

// The shared helpers speak in AscendCL's codes.
HcclResult result(int status) { return HcclResult(status < 100 ? status : PARAMETER); }

void queue(const std::string &name, HcclComm handle, void *stream, const std::vector<Span> &sends,
           const std::vector<Span> &receives) {
    auto comm = find<Communicator>(handle);
    int device = stream_device(stream);
    REQUIRE(device == comm->device, PARAMETER, "the communicator is on device %d and the stream on %d",
            comm->device, device);
    for (const Span &send : sends) check_range(device, send.address, send.bytes, "the send buffer");
    for (const Span &receive : receives) {
        check_range(device, receive.address, receive.bytes, "the receive buffer");
        for (auto *others : {&sends, &receives})
            for (const Span &other : *others)
                REQUIRE(&other == &receive || !other.bytes || !receive.bytes ||
                            other.address + other.bytes <= receive.address ||
                            receive.address + receive.bytes <= other.address,
                        PARAMETER, "a share to receive overlaps another share");
    }
    count("collectives", device);
    if (setting("dry", 0)) return;
    auto alive = [weak = std::weak_ptr(comm)] {
        REQUIRE(!weak.expired(), DEVICE_FAULT, "its communicator was destroyed while it was queued");
        return weak.lock();
    };
    enqueue(stream, {name, [=] {
                         for (uint32_t to = 0; to < sends.size(); to++)
                             alive()->send(to, (name + ":")
                                                   .append(resolve(device, sends[to].address, sends[to].bytes,
                                                                   "the send buffer"),
                                                           sends[to].bytes));
                         return true;
                     }});
    enqueue(stream, {name, [=] {
                         auto live = alive();
                         if (!live->all_arrived()) return false;
                         for (uint32_t from = 0; from < receives.size(); from++) {
                             std::string message = live->receive(from);
                             size_t start = message.find(':') + 1, bytes = message.size() - start;
                             REQUIRE(message.substr(0, start - 1) == name && bytes == receives[from].bytes,
                                     DEVICE_FAULT, "rank %u expects %lu bytes, but rank %u sent %zu in %s",
                                     live->rank, receives[from].bytes, from, bytes,
                                     message.substr(0, start - 1).c_str());
                             if (bytes && sabotaged(name)) message.back() ^= 0x40;
                             memcpy(resolve(device, receives[from].address, bytes, "the receive buffer"),
                                    &message[start], bytes);
                             if (from != live->rank) count("recv_bytes", device, bytes);
                         }
                         return true;
                     }});
}

// One share for each rank, `step` bytes apart.
std::vector<Span> shares(HcclComm comm, const void *buffer, HcclDataType type, uint64_t bytes,
                         uint64_t step) {
    REQUIRE(buffer, POINTER, "a buffer is null");
    REQUIRE(type == HCCL_DATA_TYPE_INT8, PARAMETER, "the emulator has only int8");
    std::vector<Span> spans(find<Communicator>(comm)->peers.size());
    for (size_t rank = 0; rank < spans.size(); rank++)
        spans[rank] = {static_cast<const char *>(buffer) + rank * step, bytes};
    return spans;
}

std::vector<Span> uneven_shares(HcclComm comm, const void *buffer, HcclDataType type, const void *counts,
                                const void *offsets) {
    REQUIRE(counts && offsets, POINTER, "counts or offsets are null");
    std::vector<Span> spans = shares(comm, buffer, type, 0, 0);
    for (size_t rank = 0; rank < spans.size(); rank++)
        spans[rank] = {spans[rank].address + static_cast<const uint64_t *>(offsets)[rank],
                       static_cast<const uint64_t *>(counts)[rank]};
    return spans;
}

} // namespace

EXPORT(HcclResult, HcclGetRootInfo)(HcclRootInfo *root) {
    return result(call("HcclGetRootInfo", INTERNAL, [&] {
        current_context();
        static int made;
        const char *folder = getenv("TMPDIR");
        std::string name = format("%s/%s%d-%ld-%d", folder ? folder : "/tmp", ROOT_TAG.c_str(), getpid(),
                                  long(std::chrono::system_clock::now().time_since_epoch().count()), made++);
        // The last byte is marked, so that a copy that was cut short is noticed.
        *root = {};
        strcpy(root->internal, name.c_str());
        root->internal[sizeof root->internal - 1] = 1;
    }));
}

EXPORT(HcclResult, HcclCommInitRootInfo)(uint32_t ranks, const HcclRootInfo *root, uint32_t rank,
                                         HcclComm *handle) {
    return result(call("HcclCommInitRootInfo", INTERNAL, [&] {
        REQUIRE(root && handle, POINTER, "an argument is null");
        REQUIRE(rank < ranks, PARAMETER, "rank %u of %u", rank, ranks);
        std::string name(root->internal, strnlen(root->internal, sizeof root->internal));
        REFUSE_UNLESS(name.find(ROOT_TAG) != std::string::npos &&
                          root->internal[sizeof root->internal - 1] == 1,
                      PARAMETER, "the root info is not from HcclGetRootInfo");
        forbid_during_capture();
        auto comm = std::make_shared<Communicator>(
            Communicator{name, rank, current_context()->device, std::vector<Peer>(ranks)});
        comm->join();
        *handle = new_handle(comm);
    }));
}

EXPORT(HcclResult, HcclCommDestroy)(HcclComm handle) {
    return result(release("HcclCommDestroy", INTERNAL, [&] {
        auto comm = find<Communicator>(handle);
        drop_handle(Communicator::kind, handle);
        current_context();
        // What a failed step left unread.
        for (uint32_t from = 0; from < comm->peers.size(); from++) {
            std::string name = comm->address(from, comm->rank, comm->peers[from].received);
            comm->peers[from].in_process ? void(mail.erase(name)) : void(unlink(name.c_str()));
        }
    }));
}

EXPORT(HcclResult, HcclAllGather)(void *send, void *receive, uint64_t bytes, HcclDataType type, HcclComm comm,
                                  aclrtStream stream) {
    return result(call("HcclAllGather", INTERNAL, [&] {
        if (bytes)
            queue("HcclAllGather", comm, stream, shares(comm, send, type, bytes, 0),
                  shares(comm, receive, type, bytes, bytes));
    }));
}

EXPORT(HcclResult, HcclAlltoAll)(const void *send, uint64_t bytes, HcclDataType send_type,
                                 const void *receive, uint64_t receive_bytes, HcclDataType receive_type,
                                 HcclComm comm, aclrtStream stream) {
    return result(call("HcclAlltoAll", INTERNAL, [&] {
        REQUIRE(bytes == receive_bytes, PARAMETER, "the counts differ");
        if (bytes)
            queue("HcclAlltoAll", comm, stream, shares(comm, send, send_type, bytes, bytes),
                  shares(comm, receive, receive_type, bytes, bytes));
    }));
}

EXPORT(HcclResult, HcclAlltoAllV)(const void *send, const void *send_counts, const void *send_offsets,
                                  HcclDataType send_type, const void *receive, const void *receive_counts,
                                  const void *receive_offsets, HcclDataType receive_type, HcclComm comm,
                                  aclrtStream stream) {
    return result(call("HcclAlltoAllV", INTERNAL, [&] {
        queue("HcclAlltoAllV", comm, stream, uneven_shares(comm, send, send_type, send_counts, send_offsets),
              uneven_shares(comm, receive, receive_type, receive_counts, receive_offsets));
    }));
}
