// Serves one request through two layers on TP2/PCP2/DCP4 and checks each token against the formula. The
// second layer reuses the first one's top-k. Words on the command line switch features on; "ascend" needs the
// emulator.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "expect.h"

namespace {

constexpr size_t kRanks = 4, kHeads = 2, kLatent = 512, kIndexHeads = 64, kIndexDim = 128, kTopk = 8;
constexpr size_t kPrompt = 37, kBlockSize = 16, kWorkspace = 4 << 20;
constexpr float kScale = 0.05f;

std::set<std::string> words;
size_t rope_dim, pool;
SfaTopology *topology;
SfaStore *store;

// Eighths from -1 to 1, which bf16 holds exactly. Key `head` is -1.
float value(size_t position, int head, size_t i)
{
    return int((position * 7919 + (head + 1) * 1031 + i * (i + 3 * position + 1)) % 1009 % 17 - 8) / 8.0f;
}

// Indexer inputs are chosen so that this is every query's score. It differs between positions.
float score(size_t position) { return 1 + position * 17 % 41; }

// All of a pool's weight goes to its last token.
float gate(size_t position) { return 128.0f * (position % pool); }

size_t columns() { return kTopk + pool - 1; }

std::vector<int32_t> expected_topk(size_t position)
{
    std::vector<int32_t> lasts, keys;
    for (size_t s = pool - 1; s <= position; s += pool) lasts.push_back(s);
    for (size_t s = lasts.size() * pool; s <= position; ++s) keys.push_back(s);
    std::sort(lasts.begin(), lasts.end(), [](int a, int b) { return score(a) > score(b); });
    for (size_t i = 0; i < std::min(kTopk, lasts.size() * pool); ++i) keys.push_back(lasts[i / pool] - i % pool);
    keys.resize(columns(), -1);
    std::sort(keys.begin(), keys.end());
    return keys;
}

std::vector<double> expected_out(size_t position, int head)
{
    std::vector<double> out(kLatent);
    double total = 0;
    for (const int32_t s : expected_topk(position)) {
        if (s < 0) continue;
        double logit = 0;
        for (size_t i = 0; i < kLatent + rope_dim; ++i) logit += value(position, head, i) * value(s, -1, i);
        const double weight = std::exp(kScale * logit);
        total += weight;
        for (size_t i = 0; i < kLatent; ++i) out[i] += weight * value(s, -1, i);
    }
    for (double &x : out) x /= total;
    return out;
}

// The host program's own transport.
struct Mail {
    std::mutex mutex;
    std::condition_variable arrival;
    std::map<std::pair<size_t, size_t>, std::deque<std::string>> boxes;

    void send(size_t from, size_t to, const void *data, size_t bytes)
    {
        std::lock_guard lock(mutex);
        boxes[{from, to}].emplace_back(static_cast<const char *>(data), bytes);
        arrival.notify_all();
    }

    void receive(size_t from, size_t to, void *data, size_t bytes)
    {
        std::unique_lock lock(mutex);
        auto &box = boxes[{from, to}];
        const bool came = arrival.wait_for(lock, std::chrono::seconds(120), [&] { return !box.empty(); });
        EXPECT(came && box.front().size() == bytes);
        box.front().copy(static_cast<char *>(data), bytes);
        box.pop_front();
    }
} mail;

template <class Function> Function *runtime(const char *name)
{
    const std::string path = std::getenv("ASCEND_HOME_PATH") + std::string("/lib64/libascendcl.so");
    return reinterpret_cast<Function *>(dlsym(dlopen(path.c_str(), RTLD_NOW), name));
}

struct Rank {
    size_t rank, received = 0, reserved = 0;
    int32_t block = 1;
    SfaComm *comm;
    SfaBackend *backend;
    SfaPlanner *planner;
    SfaLayer *layer;
    std::vector<SfaBuffer *> buffers;
    SfaCache caches[2];
    SfaTensors tensors[2];

    std::vector<size_t> group(uint32_t axis) const
    {
        std::vector<size_t> ranks(kRanks);
        size_t count;
        OK(sfa_topology_group(topology, axis, rank, ranks.data(), kRanks, &count));
        ranks.resize(count);
        return ranks;
    }

    static int32_t start(void *context, const SfaCollective *c)
    {
        const Rank &self = *static_cast<Rank *>(context);
        const auto ranks = self.group(c->axis);
        EXPECT(ranks.size() == c->size && ranks[c->index] == self.rank && *c->name);
        for (size_t m = 0; m < c->size; ++m) {
            mail.send(self.rank, ranks[m], static_cast<const char *>(c->send) + c->shares[m].send_offset,
                      c->shares[m].send_bytes);
        }
        return 0;
    }

    static int32_t wait(void *context, const SfaCollective *c)
    {
        Rank &self = *static_cast<Rank *>(context);
        for (size_t m = 0; m < c->size; ++m) {
            const SfaShare &share = c->shares[m];
            mail.receive(self.group(c->axis)[m], self.rank, static_cast<char *>(c->recv) + share.recv_offset,
                         share.recv_bytes);
            self.received += m == c->index ? 0 : share.recv_bytes;
        }
        return 0;
    }

    static int32_t broadcast(void *context, uint32_t axis, size_t root, void *data, size_t bytes)
    {
        const Rank &self = *static_cast<Rank *>(context);
        if (self.rank != root) mail.receive(root, self.rank, data, bytes);
        for (const size_t member : self.group(axis)) {
            if (self.rank == root && member != root) mail.send(root, member, data, bytes);
        }
        return 0;
    }

    void allocate(SfaTensor &tensor)
    {
        if (!tensor.axes) return;
        size_t bytes = tensor.dtype == SFA_DTYPE_I32 ? 4 : tensor.dtype == SFA_DTYPE_I8 ? 1 : 2;
        for (uint32_t axis = 0; axis < tensor.axes; ++axis) bytes *= tensor.shape[axis];
        OK(sfa_buffer_create(layer, bytes, &buffers.emplace_back()));
        tensor.data = sfa_buffer_data(buffers.back());
    }

    SfaTensor allocate(size_t heads, size_t width, uint32_t dtype = SFA_DTYPE_BF16)
    {
        SfaTensor tensor{nullptr, dtype, width ? 3u : 0u, {kPrompt, heads, width}, {}};
        if (!heads) tensor.axes = width ? 2 : 0, tensor.shape[1] = width;
        allocate(tensor);
        return tensor;
    }

    SfaUsage usage() const
    {
        auto usage = sized<SfaUsage>();
        OK(sfa_layer_usage(layer, &usage));
        return usage;
    }

    void open(void *stream)
    {
        if (words.count("ascend")) {
            auto options = sized<SfaAscendOptions>();
            options.stream = stream, options.device = rank;
            OK(sfa_backend_ascend(&options, &backend));
            if (stream) OK(sfa_backend_set_stream(backend, stream));
            OK(sfa_comm_hccl(backend, topology, rank, broadcast, this, &comm));
        } else {
            OK(words.count("reference") ? sfa_backend_reference(&backend) : sfa_backend_cpu(1, &backend));
        }
        const SfaCommCallbacks callbacks{sizeof callbacks, this, start, wait, nullptr, 2};
        if (words.count("callbacks")) OK(sfa_comm_callbacks(&callbacks, &comm));

        const SfaShape shape{sizeof shape, 2 * kHeads, kLatent, rope_dim,
                             kIndexHeads,  kIndexDim,  kTopk,   kScale};
        const SfaLimits limits{sizeof limits, kPrompt, 2, 64, 1, 2};
        auto config = sized<SfaLayerConfig>();
        config.shape = &shape, config.limits = &limits, config.index_pool = pool;
        if (words.count("int8")) config.kv_cache = config.index_cache = SFA_CACHE_INT8;
        if (words.count("split"))
            config.query_split = SFA_QUERY_SPLIT_ON, config.routes = SFA_ROUTES_LEAST_BYTES;
        if (words.count("tuned")) {
            config.workspace_bytes = kWorkspace, config.hardware = "a2";
            config.token_split = SFA_TOKEN_SPLIT_ON, config.skip_step_checks = 1;
        }
        config.batch_invariant = words.count("invariant");
        OK(sfa_planner_create(topology, &limits, rank, &planner));
        OK(sfa_layer_create(topology, &config, rank, backend, comm, &layer));
        if (words.count("tuned")) OK(sfa_layer_reserve(layer));
        reserved = usage().workspace_bytes;
        EXPECT((reserved > 0) == words.count("tuned") && reserved <= kWorkspace);

        for (SfaCache &cache : caches) {
            OK(sfa_layer_cache_layout(layer, 2, &(cache = sized<SfaCache>())));
            EXPECT((cache.main[0].dtype == SFA_DTYPE_I8) == words.count("int8"));
            if (&cache != caches) cache.index[0] = cache.index[1] = cache.index_tail = {};
            for (SfaTensor *plane : {cache.main, cache.main + 1, cache.index, cache.index + 1, &cache.index_tail})
                allocate(*plane);
        }
        const size_t key_width = pool > 1 ? 2 * kIndexDim : kIndexDim;
        tensors[0] = tensors[1] = {
            sizeof(SfaTensors),       allocate(kHeads, kLatent), allocate(kHeads, rope_dim),
            allocate(0, kLatent),     allocate(0, rope_dim),     allocate(kIndexHeads, kIndexDim),
            allocate(0, key_width),   allocate(0, kIndexHeads),  allocate(0, columns(), SFA_DTYPE_I32),
            allocate(kHeads, kLatent), {}};
        tensors[1].index_q = tensors[1].index_k = tensors[1].index_weights = {};
        tensors[1].out = allocate(kHeads, kLatent);
    }

    void plan(size_t computed, size_t scheduled, SfaGraphShape graph = {})
    {
        const SfaRequest request{computed, scheduled, kPrompt, &block, 1, 0};
        const SfaBatch batch{sizeof batch, &request, 1, graph, 0, nullptr};
        OK(sfa_planner_plan(planner, &batch));
    }

    // Returns the positions of this rank's tokens.
    std::vector<size_t> load(size_t computed, size_t scheduled, SfaGraphShape graph = {}, size_t draft = 0)
    {
        plan(computed, scheduled, graph);
        OK(sfa_layer_load(layer, planner, draft));
        auto metadata = sized<SfaMetadata>();
        OK(sfa_planner_metadata(planner, &metadata));
        EXPECT(metadata.num_tokens > 0 && (!graph.tokens || metadata.padded_num_tokens == graph.tokens));
        return {metadata.positions.data, metadata.positions.data + metadata.num_tokens};
    }

    template <class Value>
    void upload(const SfaTensor &tensor, const std::vector<size_t> &positions, Value value_at)
    {
        if (!tensor.axes) return;
        const size_t width = tensor.shape[tensor.axes - 1], heads = tensor.axes == 3 ? tensor.shape[1] : 1;
        std::vector<uint16_t> values(kPrompt * heads * width);
        for (size_t i = 0; i < positions.size() * heads * width; ++i) {
            const float x = value_at(positions[i / width / heads], i / width % heads, i % width);
            std::memcpy(&values[i], reinterpret_cast<const char *>(&x) + 2, 2);
        }
        OK(sfa_layer_upload(layer, tensor.data, values.data(), 2 * values.size()));
    }

    int forward()
    {
        for (int l = 0; l < 2; ++l) {
            if (!words.count("stages")) OK(sfa_layer_forward(layer, &tensors[l], &caches[l]));
            for (const uint32_t stage :
                 {SFA_STAGE_EXCHANGE, SFA_STAGE_WRITE, SFA_STAGE_SEND_HISTORY, SFA_STAGE_SEND_QUERIES,
                  SFA_STAGE_SELECT, SFA_STAGE_REMAP, SFA_STAGE_ATTEND, SFA_STAGE_MERGE}) {
                const bool is_send = stage == SFA_STAGE_SEND_HISTORY || stage == SFA_STAGE_SEND_QUERIES;
                const bool skipped = is_send ? !words.count("early") : l == 1 && stage == SFA_STAGE_SELECT;
                if (words.count("stages") && !skipped)
                    OK(sfa_layer_stage(layer, stage, &tensors[l], &caches[l]));
            }
        }
        return 0;
    }

    void run(const std::vector<size_t> &positions, const SfaGraph *graph = nullptr)
    {
        const int head = rank % 2 * kHeads;
        const SfaTensors &t = tensors[0];
        upload(t.q_nope, positions, [&](size_t x, int h, size_t i) { return value(x, head + h, i); });
        upload(t.q_rope, positions,
               [&](size_t x, int h, size_t i) { return value(x, head + h, kLatent + i); });
        upload(t.kv_latent, positions, [](size_t x, int, size_t i) { return value(x, -1, i); });
        upload(t.k_rope, positions, [](size_t x, int, size_t i) { return value(x, -1, kLatent + i); });
        upload(t.index_q, positions, [](size_t, int, size_t i) { return i == 0; });
        upload(t.index_k, positions,
               [](size_t x, int, size_t i) { return i == 0 ? score(x) : i == kIndexDim ? gate(x) : 0; });
        upload(t.index_weights, positions, [](size_t, int, size_t i) { return i == 0; });
        if (graph) OK(sfa_graph_replay(graph));
        if (!graph) forward();
        OK(sfa_layer_synchronize(layer));

        std::vector<int32_t> topk(positions.size() * columns());
        OK(sfa_layer_download(layer, topk.data(), t.topk.data, 4 * topk.size()));
        for (size_t n = 0; n < positions.size(); ++n) {
            EXPECT(std::is_permutation(&topk[n * columns()], &topk[n * columns()] + columns(),
                                       expected_topk(positions[n]).begin()));
        }
        for (const SfaTensors &each : tensors) {
            std::vector<uint16_t> out(positions.size() * kHeads * kLatent);
            OK(sfa_layer_download(layer, out.data(), each.out.data, 2 * out.size()));
            for (size_t row = 0; row < positions.size() * kHeads; ++row) {
                const auto expected = expected_out(positions[row / kHeads], head + row % kHeads);
                for (size_t i = 0; i < kLatent; ++i) {
                    float actual = 0;
                    std::memcpy(reinterpret_cast<char *>(&actual) + 2, &out[row * kLatent + i], 2);
                    // Three roundings to bf16 of at most 2^-9 each, and int8's half step of 1/254.
                    EXPECT(std::abs(actual - expected[i]) < (words.count("int8") ? 0.016 : 0.008));
                }
            }
        }
    }

    // Moves the request from its block to the other one, through the pool.
    void save_and_load()
    {
        const uint8_t hash[] = {0xc0, 0xff, 0xee};
        const SfaCache *layers[] = {&caches[0], &caches[1]};
        const SfaPrefix prefix{sizeof prefix, "m", 0, 64, hash, sizeof hash, 0, 64, &block, 1, layers, 2, 0};
        size_t tokens;
        OK(sfa_pool_lookup(layer, store, &prefix, &tokens));
        EXPECT(tokens == 0);
        OK(sfa_pool_save(layer, store, &prefix));
        block = 0;
        OK(sfa_pool_load(layer, store, &prefix, &tokens));
        EXPECT(tokens == 64);
        OK(sfa_pool_lookup(layer, store, &prefix, &tokens));
        EXPECT(tokens == 64);
    }

    void serve()
    {
        void *context = nullptr, *stream = nullptr;
        if (words.count("borrow")) {
            EXPECT(!runtime<int(void **, int)>("aclrtCreateContext")(&context, rank));
            EXPECT(!runtime<int(void **)>("aclrtCreateStream")(&stream));
        }
        open(stream);
        if (words.count("disagree")) {
            load(0, kPrompt - (rank == 3));
            FAILS(sfa_layer_forward(layer, &tensors[0], &caches[0]), SFA_STATUS_COLLECTIVE,
                  "ranks 0 and 3 differ in the step's batch");
        }
        run(load(0, kPrompt));
        save_and_load();
        // The store has no tokens of the unfinished pool.
        if (pool > 1) {
            EXPECT(kPrompt % pool == 1);
            plan(kPrompt, 1);
            REFUSED(sfa_layer_load(layer, planner, 0), "start at 36");
            run(load(kPrompt - 1, 1));
        }

        const auto main_step = load(kPrompt, 1), draft_step = load(kPrompt + 1, 1, {}, 1);
        OK(sfa_layer_use_draft(layer, 0));
        run(main_step);
        OK(sfa_layer_use_draft(layer, 1));
        run(draft_step);

        const SfaGraphShape shape{2, 2, 64};
        SfaGraph *graph = nullptr;
        run(load(kPrompt + 2, 1, shape));
        const auto work = [](void *self) { return static_cast<Rank *>(self)->forward(); };
        if (words.count("ascend")) OK(sfa_graph_capture(backend, work, this, &graph));
        run(load(kPrompt + 3, 1, shape), graph);

        const SfaUsage used = usage();
        EXPECT(used.collectives > 0 && (!words.count("callbacks") || used.recv_bytes == received));
        EXPECT(used.workspace_bytes > 0 && (!reserved || used.workspace_bytes == reserved));
        sfa_graph_destroy(graph);
        for (SfaBuffer *buffer : buffers) sfa_buffer_destroy(buffer);
        sfa_layer_destroy(layer);
        sfa_planner_destroy(planner);
        sfa_comm_destroy(comm);
        sfa_backend_destroy(backend);
        // This fails if the library has destroyed what it borrowed.
        if (stream) EXPECT(!runtime<int(void *)>("aclrtDestroyStream")(stream));
        if (context) EXPECT(!runtime<int(void *)>("aclrtDestroyContext")(context));
    }
};

}  // namespace

int main(int argc, char **argv)
{
    words = {argv + 1, argv + argc};
    rope_dim = words.count("no-rope") ? 0 : 64;
    pool = words.count("pools") ? 4 : 1;
    const SfaTopologySizes sizes{sizeof sizes, 2, 2, 4, 0, 0, kBlockSize, 4, words.count("split") ? 4u : 0u};
    OK(sfa_topology_create(&sizes, &topology));
    OK(sfa_store_memory(&store));
    SfaComm *comms[kRanks] = {};
    if (!words.count("ascend") && !words.count("callbacks")) OK(sfa_comm_local(topology, 0, comms, kRanks));
    if (words.count("borrow")) EXPECT(!runtime<int(const char *)>("aclInit")(nullptr));

    Rank ranks[kRanks] = {};
    std::vector<std::thread> threads;
    for (size_t r = 0; r < kRanks; ++r) {
        ranks[r].rank = r, ranks[r].comm = comms[r];
        threads.emplace_back(&Rank::serve, &ranks[r]);
    }
    for (auto &thread : threads) thread.join();
    sfa_store_destroy(store);
    sfa_topology_destroy(topology);
    for (const char *topic : {"violations", "leaks"}) {
        const char *found =
            words.count("ascend") ? runtime<const char *(const char *)>("cann_emulator_report")(topic) : "";
        std::fputs(found, stderr);
        EXPECT(!*found);
    }
}
