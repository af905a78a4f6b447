// Portable keys through the C interface. With an argument, the store is the Mooncake master at that address.
#include <string>
#include <thread>
#include <vector>

#include "../capi/expect.h"

namespace {

constexpr size_t BLOCK = 4, WIDTH = 8, TOKENS = 21, BLOCKS = 6;
const int32_t BLOCK_IDS[BLOCKS] = {5, 4, 3, 2, 1, 0};
const uint8_t HASHES[TOKENS / BLOCK] = {1, 2, 3, 4, 5};
SfaStore *store;

struct Layout {
    size_t dcp, interleave;
};

// One rank of a layer without an indexer or a rope part, so that its cache is one tensor.
struct Rank {
    Layout layout;
    size_t rank;
    SfaLayer *layer;
    std::vector<float> memory = std::vector<float>(BLOCKS * BLOCK * WIDTH, -1);
    SfaCache cache = sized<SfaCache>();
    const SfaCache *caches[2] = {&cache, &cache};

    SfaPrefix prefix(size_t end)
    {
        cache.main[0] = SfaTensor{memory.data(), SFA_DTYPE_F32, 3, {BLOCKS, BLOCK, WIDTH}, {}};
        auto prefix = sized<SfaPrefix>();
        prefix.model = "m";
        prefix.prompt_tokens = TOKENS;
        prefix.hashes = HASHES;
        prefix.hash_bytes = 1;
        prefix.end = end;
        prefix.block_ids = BLOCK_IDS;
        prefix.num_blocks = BLOCKS;
        prefix.caches = caches;
        prefix.num_caches = 1;
        return prefix;
    }

    // The first value of a position's row, or null if another rank holds it.
    float *row(size_t position)
    {
        const size_t run = position / layout.interleave;
        if (run % layout.dcp != rank) return nullptr;
        const size_t local = run / layout.dcp * layout.interleave + position % layout.interleave;
        return &memory[(BLOCK_IDS[local / BLOCK] * BLOCK + local % BLOCK) * WIDTH];
    }
};

template <class Work> void on_each_rank(Layout layout, Work work)
{
    auto sizes = sized<SfaTopologySizes>();
    sizes.tp = sizes.dcp = layout.dcp;
    sizes.block_size = BLOCK;
    sizes.interleave = layout.interleave;
    SfaTopology *topology;
    OK(sfa_topology_create(&sizes, &topology));
    std::vector<SfaComm *> comms(layout.dcp);
    OK(sfa_comm_local(topology, 60000, comms.data(), comms.size()));

    auto shape = sized<SfaShape>();
    shape.heads = 6;
    shape.latent_dim = shape.index_dim = WIDTH;
    shape.index_heads = shape.topk = 1;
    shape.scale = 1;
    auto limits = sized<SfaLimits>();
    limits.max_tokens = limits.max_model_len = TOKENS;
    limits.max_requests = 1;
    auto config = sized<SfaLayerConfig>();
    config.shape = &shape;
    config.limits = &limits;
    config.dtype = SFA_DTYPE_F32;

    std::vector<std::thread> threads;
    for (size_t number = 0; number < layout.dcp; ++number) {
        threads.emplace_back([&, number] {
            SfaBackend *backend;
            Rank rank{layout, number, nullptr};
            OK(sfa_backend_cpu(1, &backend));
            OK(sfa_layer_create(topology, &config, number, backend, comms[number], &rank.layer));
            work(rank);
            sfa_layer_destroy(rank.layer);
        });
    }
    for (auto &thread : threads) thread.join();
    sfa_topology_destroy(topology);
}

// Saves four blocks on three ranks, and loads them on two.
void moves_between_layouts(uint32_t keys, size_t loaded)
{
    on_each_rank({3, 2}, [&](Rank &rank) {
        for (size_t position = 0; position < TOKENS; ++position) {
            if (float *row = rank.row(position)) *row = position;
        }
        const SfaPrefix prefix = rank.prefix(16);
        OK(sfa_pool_save_with(rank.layer, store, &prefix, keys));
    });
    on_each_rank({2, BLOCK}, [&](Rank &rank) {
        auto result = sized<SfaPoolResult>();
        SfaPrefix prefix = rank.prefix(0);
        OK(sfa_pool_lookup_with(rank.layer, store, &prefix, keys, &result));
        EXPECT(result.tokens == 16 && std::string(result.miss) == "chunk 4, PP stage 0, main cache: absent");
        prefix.end = result.tokens;
        REFUSED(sfa_pool_load_with(rank.layer, store, &prefix, 4, &result), "keys: 4");
        REFUSED(sfa_pool_load_with(rank.layer, store, &prefix, keys, nullptr), "out: is null");
        EXPECT(rank.memory == std::vector<float>(rank.memory.size(), -1));
        OK(sfa_pool_load_with(rank.layer, store, &prefix, keys, &result));
        EXPECT(result.tokens == loaded && !result.miss[0]);
        for (size_t position = 0; position < TOKENS; ++position) {
            if (float *row = rank.row(position)) EXPECT(*row == (position < loaded ? float(position) : -1));
        }
    });
}

void explains_a_wrong_size()
{
    on_each_rank({1, BLOCK}, [](Rank &rank) {
        auto result = sized<SfaPoolResult>();
        SfaPrefix prefix = rank.prefix(16);
        Rank second{rank.layout, 0, nullptr};
        rank.caches[1] = second.prefix(0).caches[0];
        prefix.num_caches = 2;
        OK(sfa_pool_load_with(rank.layer, store, &prefix, SFA_KEYS_PORTABLE, &result));
        EXPECT(result.tokens == 0 && std::strstr(result.miss, "1 layers instead of 2"));
    });
}

}  // namespace

int main(int count, char **arguments)
{
    auto options = sized<SfaMooncakeOptions>();
    REFUSED(sfa_store_mooncake_with(&options, &store), "master: is null");
    options.master = count > 1 ? arguments[1] : "127.0.0.1:1";
    options.tenant = "team-a";
    FAILS(sfa_store_mooncake_with(&options, &store), SFA_STATUS_UNSUPPORTED, "default tenant");
    options.tenant = nullptr;
    OK(count > 1 ? sfa_store_mooncake_with(&options, &store) : sfa_store_memory(&store));

    moves_between_layouts(SFA_KEYS_PORTABLE, 16);
    moves_between_layouts(SFA_KEYS_PORTABLE | SFA_KEYS_DRAFT_LAYERS, 12);
    explains_a_wrong_size();
    sfa_store_destroy(store);
}
