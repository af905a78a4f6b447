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

// What goes to one rank, or comes from it.
struct Share {
    uint32_t peer;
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

    // On A2 an eager HcclAlltoAllV first gathers all ranks' counts and waits for them, unless the ranks are on
    // one server, or on several that each hold as many of them and more than one.
    bool must_gather_counts() const {
        std::map<int64_t, size_t> ranks_on;
        for (const Peer &peer : peers) ranks_on[peer.device / setting("server_devices", 8)]++;
        if (ranks_on.size() == 1) return false;
        for (auto &[server, ranks] : ranks_on)
            if (ranks == 1 || ranks != ranks_on.begin()->second) return true;
        return false;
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

void expect_apart(const std::vector<Share> &sends, const std::vector<Share> &receives) {
    for (const Share &receive : receives)
        for (auto *others : {&sends, &receives})
            for (const Share &other : *others)
                REQUIRE(&other == &receive || !other.bytes || !receive.bytes ||
                            other.address + other.bytes <= receive.address ||
                            receive.address + receive.bytes <= other.address,
                        PARAMETER, "a share to receive overlaps another share");
}

void send_shares(Communicator &comm, const std::string &name, const std::vector<Share> &sends) {
    for (const Share &send : sends) {
        const char *bytes = resolve(comm.device, send.address, send.bytes, "the send buffer");
        comm.send(send.peer, (name + ":").append(bytes, send.bytes));
    }
}

// False until all have arrived.
bool receive_shares(Communicator &comm, const std::string &name, const std::vector<Share> &receives) {
    for (const Share &receive : receives)
        if (!comm.arrived(receive.peer)) return false;
    for (const Share &receive : receives) {
        std::string message = comm.receive(receive.peer);
        size_t start = message.find(':') + 1, bytes = message.size() - start;
        std::string sent_in = message.substr(0, start - 1);
        REQUIRE(sent_in == name && bytes == receive.bytes, DEVICE_FAULT,
                "rank %u expects %lu bytes, but rank %u sent %zu in %s", comm.rank, receive.bytes, receive.peer,
                bytes, sent_in.c_str());
        if (bytes && sabotaged(name)) message.back() ^= 0x40;
        memcpy(resolve(comm.device, receive.address, bytes, "the receive buffer"), &message[start], bytes);
        if (receive.peer != comm.rank) count("recv_bytes", comm.device, bytes);
    }
    return true;
}

void queue(const std::string &name, HcclComm handle, void *stream, const std::vector<Share> &sends,
           const std::vector<Share> &receives) {
    auto comm = find<Communicator>(handle);
    int device = stream_device(stream);
    REQUIRE(device == comm->device, PARAMETER, "the communicator is on device %d and the stream on %d",
            comm->device, device);
    std::vector<Access> accesses;
    for (const Share &send : sends)
        accesses.push_back({"the send buffer", send.address, int64_t(send.bytes), false});
    for (const Share &receive : receives)
        accesses.push_back({"the receive buffer", receive.address, int64_t(receive.bytes), true});
    for (const Access &access : accesses) check_range(device, access.address, access.bytes, access.what);
    expect_apart(sends, receives);
    declare_collective(stream, name, accesses);
    count("collectives", device);
    uint64_t from_others = 0;
    for (const Share &receive : receives) from_others += receive.peer == comm->rank ? 0 : receive.bytes;
    trace(device, format("%s ranks=%zu recv_bytes=%lu", name.c_str(), comm->peers.size(), from_others));
    if (setting("dry", 0)) return;
    auto alive = [weak = std::weak_ptr(comm)] {
        REQUIRE(!weak.expired(), DEVICE_FAULT, "its communicator was destroyed while it was queued");
        return weak.lock();
    };
    enqueue(stream, {name, [=] { return send_shares(*alive(), name, sends), true; }});
    enqueue(stream, {name, [=] { return receive_shares(*alive(), name, receives); }});
}

void expect_bytes(const void *buffer, HcclDataType type) {
    REQUIRE(buffer, POINTER, "a buffer is null");
    REQUIRE(type == HCCL_DATA_TYPE_INT8, PARAMETER, "the emulator has only int8");
}

// One share for each rank, `step` bytes apart.
std::vector<Share> shares(HcclComm comm, const void *buffer, HcclDataType type, uint64_t bytes,
                          uint64_t step) {
    expect_bytes(buffer, type);
    std::vector<Share> all(find<Communicator>(comm)->peers.size());
    for (uint32_t rank = 0; rank < all.size(); rank++)
        all[rank] = {rank, static_cast<const char *>(buffer) + rank * step, bytes};
    return all;
}

std::vector<Share> uneven_shares(HcclComm comm, const void *buffer, HcclDataType type, const void *counts,
                                 const void *offsets) {
    REQUIRE(counts && offsets, POINTER, "counts or offsets are null");
    std::vector<Share> all = shares(comm, buffer, type, 0, 0);
    for (Share &share : all) {
        share.address += static_cast<const uint64_t *>(offsets)[share.peer];
        share.bytes = static_cast<const uint64_t *>(counts)[share.peer];
    }
    return all;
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
        if (!capturing(stream) && find<Communicator>(comm)->must_gather_counts()) synchronize(stream, -1);
        queue("HcclAlltoAllV", comm, stream, uneven_shares(comm, send, send_type, send_counts, send_offsets),
              uneven_shares(comm, receive, receive_type, receive_counts, receive_offsets));
    }));
}

EXPORT(HcclResult, HcclBatchSendRecv)(HcclSendRecvItem *items, uint32_t count, HcclComm comm,
                                      aclrtStream stream) {
    return result(call("HcclBatchSendRecv", INTERNAL, [&] {
        REQUIRE(items, POINTER, "the items are null");
        std::vector<Share> sends, receives;
        for (const HcclSendRecvItem &item : std::vector<HcclSendRecvItem>(items, items + count)) {
            expect_bytes(item.buf, item.dataType);
            REQUIRE(item.remoteRank < find<Communicator>(comm)->peers.size(), PARAMETER, "there is no rank %u",
                    item.remoteRank);
            auto &side = item.sendRecvType == HCCL_SEND ? sends : receives;
            for (const Share &earlier : side)
                REQUIRE(earlier.peer != item.remoteRank, PARAMETER, "the emulator takes one item each way for a peer");
            side.push_back({item.remoteRank, static_cast<const char *>(item.buf), item.count});
        }
        if (count) queue("HcclBatchSendRecv", comm, stream, sends, receives);
    }));
}
