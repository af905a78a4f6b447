// The calls that need no second rank: their answers, and their refusals of null and wrong arguments.
#include <utility>
#include <vector>

#include "expect.h"

namespace {

bool holds(SfaList list, std::vector<int32_t> expected)
{
    return std::vector(list.data, list.data + list.len) == expected;
}

SfaTopology *topology_of(size_t tp, size_t pcp, size_t dcp)
{
    auto sizes = sized<SfaTopologySizes>();
    sizes.tp = tp, sizes.pcp = pcp, sizes.dcp = dcp, sizes.block_size = 4;
    SfaTopology *topology;
    OK(sfa_topology_create(&sizes, &topology));
    return topology;
}

void structs_can_grow()
{
    struct {
        SfaTopologySizes sizes;
        size_t later;
    } newer{{}, 0};
    SfaTopology *topology;
    REFUSED(sfa_topology_create(&newer.sizes, &topology), "sizes.struct_size: is 0");
    EXPECT(!topology);
    newer.sizes.struct_size = sizeof newer, newer.later = 1;
    FAILS(sfa_topology_create(&newer.sizes, &topology), SFA_STATUS_UNSUPPORTED, "newer library");
    newer.later = 0;
    OK(sfa_topology_create(&newer.sizes, &topology));

    struct {
        SfaCoordinates place;
        size_t later, beyond;
    } out{{}, 7, 7};
    out.place.struct_size = sizeof out - sizeof out.beyond;
    OK(sfa_topology_coordinates(topology, 0, &out.place));
    EXPECT(out.later == 0 && out.beyond == 7 && out.place.struct_size == sizeof out - sizeof out.beyond);
    sfa_topology_destroy(topology);
}

void topologies()
{
    SfaTopology *topology = topology_of(2, 3, 3), *none;
    auto place = sized<SfaCoordinates>();
    OK(sfa_topology_coordinates(topology, 5, &place));
    EXPECT(place.tp == 1 && place.pcp == 2 && place.dcp == 2);
    size_t ranks[3], count;
    OK(sfa_topology_group(topology, SFA_AXIS_DCP, 3, ranks, 3, &count));
    EXPECT(count == 3 && ranks[0] == 1 && ranks[1] == 3 && ranks[2] == 5);
    OK(sfa_topology_group(topology, SFA_AXIS_STAGE, 3, nullptr, 0, &count));
    EXPECT(count == 6);
    uint32_t axes[8];
    OK(sfa_topology_collective_axes(topology, axes, 8, &count));
    EXPECT(count == 3 && axes[0] == SFA_AXIS_TP && axes[1] == SFA_AXIS_PCP && axes[2] == SFA_AXIS_STAGE);

    REFUSED(sfa_topology_group(topology, SFA_AXIS_STAGE, 3, ranks, 3, &count), "capacity");
    REFUSED(sfa_topology_group(topology, 99, 3, ranks, 3, &count), "axis: 99");
    REFUSED(sfa_topology_group(topology, SFA_AXIS_TP, 6, ranks, 3, &count), "rank");
    REFUSED(sfa_topology_group(topology, SFA_AXIS_TP, 0, ranks, 3, nullptr), "count: is null");
    REFUSED(sfa_topology_coordinates(topology, 0, nullptr), "out: is null");
    auto sizes = sized<SfaTopologySizes>();
    REFUSED(sfa_topology_create(&sizes, nullptr), "out: is null");
    sizes.dcp = 2;
    REFUSED(sfa_topology_create(&sizes, &none), "dcp");
    sfa_topology_destroy(topology);

    sizes.tp = 4;
    for (const auto &[shards, members] : {std::pair<size_t, size_t>{0, 1}, {SFA_INDEXER_SHARDS_DCP, 2}}) {
        sizes.indexer_shards = shards;
        OK(sfa_topology_create(&sizes, &topology));
        OK(sfa_topology_group(topology, SFA_AXIS_INDEXER_SHARD, 0, nullptr, 0, &count));
        EXPECT(count == members);
        sfa_topology_destroy(topology);
    }
}

void models()
{
    SfaModel *model;
    auto shape = sized<SfaShape>();
    OK(sfa_model_named("deepseek-v3.2", &model));
    OK(sfa_model_shape(model, &shape));
    EXPECT(shape.heads == 128 && shape.latent_dim == 512 && shape.rope_dim == 64 && shape.topk == 2048);
    sfa_model_destroy(model);

    OK(sfa_model_from_json(R"({"model_type": "deepseek_v32", "num_hidden_layers": 3, "num_attention_heads": 8,
        "kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 4, "index_n_heads": 2,
        "index_head_dim": 16, "index_topk": 5, "index_new_idea": 1})",
                           &model));
    OK(sfa_model_shape(model, &shape));
    EXPECT(shape.index_heads == 2 && shape.index_dim == 16 && shape.scale == 0.25f);
    bool layers[3] = {};
    size_t count;
    OK(sfa_model_indexer_layers(model, layers, 3, &count));
    EXPECT(count == 3 && layers[0] && layers[2]);
    EXPECT(std::strstr(sfa_model_warnings(model), "index_new_idea: is unknown"));
    sfa_model_destroy(model);

    size_t pool;
    OK(sfa_model_named("glm-5.3-flash", &model));
    FAILS(sfa_model_shape(model, &shape), SFA_STATUS_UNSUPPORTED, "sfa_model_shape_and_pool");
    OK(sfa_model_shape_and_pool(model, &shape, &pool));
    EXPECT(shape.rope_dim == 0 && shape.topk == 2048 && pool == 4);
    sfa_model_destroy(model);
    REFUSED(sfa_model_named("gpt", &model), "gpt");
    REFUSED(sfa_model_from_json("\xff", &model), "json");
}

void plans()
{
    SfaTopology *topology = topology_of(1, 2, 2);
    const SfaLimits limits{sizeof limits, 64, 2, 16, 0, 8};
    SfaPlanner *planner;
    OK(sfa_planner_create(topology, &limits, 0, &planner));
    const int32_t blocks[] = {5, 2}, outside[] = {8};
    SfaRequest request{0, 8, 8, blocks, 2, 0};
    auto batch = sized<SfaBatch>();
    batch.requests = &request, batch.num_requests = 1;

    // Rank 0 takes the first and the last quarter, and stores positions 0 to 3 in page 5.
    auto metadata = sized<SfaMetadata>();
    OK(sfa_planner_plan(planner, &batch));
    OK(sfa_planner_metadata(planner, &metadata));
    EXPECT(holds(metadata.positions, {0, 1, 6, 7}) && holds(metadata.seq_lens, {2, 8}));
    EXPECT(holds(metadata.slot_mapping, {20, 21, -1, -1, 22, 23, -1, -1}));
    EXPECT(metadata.block_table.rows == 2 && metadata.block_table.columns == 2 &&
           metadata.block_table.data[3] == 2);

    const SfaRow first{0, 0, 3}, second{0, 3, 5};
    SfaRowList split[] = {{&first, 1}, {&second, 1}};
    batch.split = split, batch.padded_tokens = 6;
    OK(sfa_planner_plan(planner, &batch));
    SfaRow row;
    size_t count;
    OK(sfa_planner_rows(planner, 1, &row, 1, &count));
    EXPECT(count == 1 && row.start_pos == 3 && row.len == 5);
    OK(sfa_planner_num_tokens(planner, &count));
    EXPECT(count == 6);
    REFUSED(sfa_planner_rows(planner, 2, &row, 1, &count), "pcp_rank");

    split[1].rows = nullptr;
    REFUSED(sfa_planner_plan(planner, &batch), "split[1].rows: is null");
    OK(sfa_planner_num_tokens(planner, &count));
    EXPECT(count == 0);
    batch.split = nullptr, request.block_ids = nullptr;
    REFUSED(sfa_planner_plan(planner, &batch), "requests[0].block_ids: is null");
    request.block_ids = outside, request.num_block_ids = SIZE_MAX;
    REFUSED(sfa_planner_plan(planner, &batch), "requests[0].block_ids: cannot have");
    request.num_block_ids = 1;
    REFUSED(sfa_planner_plan(planner, &batch), "id 8");
    request.is_padding = 1;
    OK(sfa_planner_plan(planner, &batch));
    OK(sfa_planner_metadata(planner, &metadata));
    EXPECT(metadata.slot_mapping.data[0] == -1 && !metadata.kv_gather_block_ids.len);
    batch.num_requests = SIZE_MAX;
    REFUSED(sfa_planner_plan(planner, &batch), "num_requests");
    sfa_planner_destroy(planner);
    sfa_topology_destroy(topology);
}

// Rank 0 of two, whose transport always fails.
void layers()
{
    SfaTopology *topology = topology_of(2, 1, 2);
    const SfaShape shape{sizeof shape, 2, 4, 0, 1, 4, 2, 1.0f};
    const SfaLimits limits{sizeof limits, 4, 1, 8, 0, 0};
    int aborts = 0;
    auto callbacks = sized<SfaCommCallbacks>();
    SfaComm *comm;
    REFUSED(sfa_comm_callbacks(&callbacks, &comm), "callbacks.start");
    REFUSED(sfa_comm_local(topology, 0, &comm, 1), "count");
    callbacks.context = &aborts;
    callbacks.start = [](void *, const SfaCollective *) { return 42; };
    callbacks.abort = [](void *count, const char *cause) {
        *static_cast<int *>(count) += !!std::strstr(cause, "42");
    };
    OK(sfa_comm_callbacks(&callbacks, &comm));

    SfaBackend *backend;
    SfaLayer *layer, *second;
    OK(sfa_backend_reference(&backend));
    EXPECT(std::strstr(sfa_backend_describe(backend), "reference"));
    REFUSED(sfa_backend_set_stream(backend, &aborts), "sfa_backend_ascend");
    auto config = sized<SfaLayerConfig>();
    config.limits = &limits, config.dtype = SFA_DTYPE_F32;
    REFUSED(sfa_layer_create(topology, &config, 0, backend, comm, &layer), "shape: is null");
    config.shape = &shape, config.kv_cache = 2;
    REFUSED(sfa_layer_create(topology, &config, 0, backend, comm, &layer), "kv_cache: 2");
    config.kv_cache = 0, config.token_split = 3;
    REFUSED(sfa_layer_create(topology, &config, 0, backend, comm, &layer), "token_split: 3");
    config.token_split = 0, config.hardware = "a9";
    REFUSED(sfa_layer_create(topology, &config, 0, backend, comm, &layer), "hardware: `a9`");
    config.hardware = nullptr;
    REFUSED(sfa_layer_create(topology, &config, 0, backend, nullptr, &layer), "comm: is null");
    OK(sfa_layer_create(topology, &config, 0, backend, comm, &layer));
    REFUSED(sfa_layer_create(topology, &config, 0, backend, comm, &second), "already given");

    float memory[8][32] = {};
    auto cache = sized<SfaCache>();
    OK(sfa_layer_cache_layout(layer, 1, &cache));
    EXPECT(cache.main[1].axes == 0 && cache.index[0].shape[0] == 2);
    cache.main[0].data = memory[0];
    auto tensors = sized<SfaTensors>();
    tensors.q_nope = tensors.index_q = {memory[1], SFA_DTYPE_F32, 3, {1, 1, 4}, {}};
    tensors.kv_latent = tensors.index_k = {memory[2], SFA_DTYPE_F32, 2, {1, 4}, {}};
    tensors.index_weights = {memory[3], SFA_DTYPE_F32, 2, {1, 1}, {}};
    tensors.topk = {memory[4], SFA_DTYPE_I32, 2, {1, 2}, {}};
    tensors.out = {memory[5], SFA_DTYPE_F32, 3, {1, 1, 4}, {}};
    REFUSED(sfa_layer_forward(layer, &tensors, &cache), "cache.index: data: is null");
    cache.index[0].data = memory[6];
    REFUSED(sfa_layer_forward(layer, &tensors, &cache), "no step is loaded");

    SfaPlanner *planner;
    const int32_t block = 0;
    const SfaRequest request{6, 1, 6, &block, 1, 0};
    auto batch = sized<SfaBatch>();
    batch.requests = &request, batch.num_requests = 1;
    OK(sfa_planner_create(topology, &limits, 0, &planner));
    REFUSED(sfa_layer_load(layer, planner, 0), "planner: holds no plan");
    OK(sfa_planner_plan(planner, &batch));
    REFUSED(sfa_layer_load(layer, planner, 1), "draft");
    OK(sfa_layer_load(layer, planner, 0));
    const auto forward_with = [&](auto change) {
        SfaTensors changed = tensors;
        change(changed);
        return sfa_layer_forward(layer, &changed, &cache);
    };
    REFUSED(forward_with([](auto &t) { t.index_k.axes = 0; }), "index_k: must be given");
    REFUSED(forward_with([](auto &t) { t.out.axes = 5; }), "out: has 5 axes");
    REFUSED(forward_with([](auto &t) { t.topk.dtype = 9; }), "topk.dtype: 9");
    REFUSED(forward_with([](auto &t) { t.q_nope.dtype = SFA_DTYPE_F16; }), "q_nope");
    REFUSED(forward_with([](auto &t) { t.out.shape[0] = SIZE_MAX; }), "out");
    REFUSED(forward_with([&](auto &t) { t.out.data = reinterpret_cast<char *>(memory[5]) + 1; }), "out");
    REFUSED(forward_with([](auto &t) { t.out.data = t.q_nope.data; }), "overlaps");
    const auto quantised_queries = [&](auto &t) {
        t.index_q.dtype = SFA_DTYPE_I8;
        t.index_q_scale = {memory[7], SFA_DTYPE_F16, 2, {1, 1}, {}};
    };
    REFUSED(forward_with(quantised_queries), "index_q_scale: needs an int8 indexer cache");
    REFUSED(sfa_layer_stage(layer, 8, &tensors, &cache), "stage: 8");
    REFUSED(sfa_layer_upload(layer, memory, nullptr, 4), "source: is null");
    REFUSED(sfa_layer_download(layer, nullptr, memory, 4), "target: is null");
    memory[7][0] = 3;
    OK(sfa_layer_download(layer, memory[7], memory[7], 4));
    EXPECT(memory[7][0] == 3);
    SfaBuffer *buffer;
    FAILS(sfa_buffer_create(layer, SIZE_MAX, &buffer), SFA_STATUS_OUT_OF_MEMORY, "bytes");
    FAILS(sfa_layer_forward(layer, &tensors, &cache), SFA_STATUS_COLLECTIVE, "callback returned 42");
    EXPECT(aborts == 1);
    OK(sfa_layer_abort(layer, "42 is too many"));
    EXPECT(aborts == 2);

    sfa_planner_destroy(planner);
    sfa_layer_destroy(layer);
    sfa_backend_destroy(backend);
    sfa_comm_destroy(comm);
    sfa_topology_destroy(topology);
}

template <class Result, class... Parameters> Result with_zeros(Result (*function)(Parameters...))
{
    return function(Parameters{}...);
}

void every_function_survives_null()
{
#define STATUS(function) REFUSED(with_zeros(function), "is null");
#define OTHER(function) with_zeros(function);
#include "functions.inc"
}

}  // namespace

int main()
{
    EXPECT(!*sfa_last_error() && !std::strcmp(sfa_version(), VERSION));
    structs_can_grow();
    topologies();
    models();
    plans();
    layers();
    every_function_survives_null();

    auto options = sized<SfaAscendOptions>();
    options.cann_home = "/no/cann/here";
    SfaBackend *backend;
    FAILS(sfa_backend_ascend(&options, &backend), SFA_STATUS_UNAVAILABLE, "/no/cann/here");
}
