// The lightning indexers: 16-bit, int8, and the int8 form of 0.35 that can score a shard.
#include "requests.h"

namespace emu {
namespace {

constexpr int64_t INDEX_WIDTH = 128, METADATA_WORDS = 1024;

struct Indexer {
    Tensor query, key, weights, query_scale, key_scale, indices, values;
    Requests requests;
    int64_t topk;
    bool causal;
    // V2 only: each row's visible keys, or the lengths of whole sequences of which the cache holds a shard.
    Tensor visible, global_lens;
    int64_t shards = 1, shard = 0, interleave = 1;

    Shape check(const char *query_layout, const char *key_layout, const char *paged, int64_t mode);
    std::string sizes() const { return format("select tokens=%ld heads=%ld", query.dim(0), query.dim(1)); }
    int64_t limit(const Query &at) const;
    std::vector<float> score(const Query &at, int64_t limit, const KeyRows &keys,
                             const KeyRows &scales) const;
    void run() const;
};

Shape Indexer::check(const char *query_layout, const char *key_layout, const char *paged, int64_t mode) {
    int64_t tokens = requests.tokens = query.dim(0), heads = query.dim(1);
    Shape pages = requests.check(query_layout, key_layout, paged, key);
    EXPECT(mode == 0 || mode == 3, "the mask mode must be 0 or 3");
    causal = mode == 3;
    EXPECT(heads >= 1 && heads <= 64, "%ld heads, but only 1 to 64 are allowed", heads);
    EXPECT((topk >= 1 && topk <= 2048) || (!query_scale && topk > 0 && topk <= 8192 && topk % 1024 == 0),
           "a top-k of %ld is not allowed", topk);
    EXPECT(query_scale ? query.type == I8 : is_half(query.type), "query has dtype %d", query.type);
    query.expect(query.type, {tokens, heads, INDEX_WIDTH});
    weights.expect(query_scale ? F16 : weights.type == F32 ? F32 : query.type, {tokens, heads});
    if (query_scale) query_scale.expect(F16, {tokens, heads});
    indices.expect(I32, {tokens, 1, topk});
    return pages;
}

int64_t Indexer::limit(const Query &at) const {
    if (visible) return visible.at(at.token).integers()[0];
    if (!global_lens || !causal) return at.keys - (causal ? at.later : 0);
    int64_t seen = std::max<int64_t>(global_lens.at(at.request).integers()[0] - at.later, 0),
            round = shards * interleave;
    return seen / round * interleave + std::clamp<int64_t>(seen % round - shard * interleave, 0, interleave);
}

std::vector<float> Indexer::score(const Query &at, int64_t limit, const KeyRows &keys,
                                  const KeyRows &scales) const {
    std::vector<float> q = query.at(at.token).floats(), w = weights.at(at.token).floats(), scores(limit);
    if (query_scale) {
        std::vector<float> factors = query_scale.at(at.token).floats();
        for (size_t head = 0; head < w.size(); head++) w[head] = rounded(F16, w[head] * factors[head]);
    }
    for (int64_t position = 0; position < limit; position++) {
        float k[INDEX_WIDTH], total = 0;
        widen(key.type, keys.find(at.request, position), INDEX_WIDTH, k);
        for (size_t head = 0; head < w.size(); head++) {
            float match = std::max(dot(&q[head * INDEX_WIDTH], k, INDEX_WIDTH), 0.0f);
            total += w[head] * (query_scale ? rounded(F16, match / 1024) : match);
        }
        scores[position] = query_scale ? total * load<float>(F16, scales.find(at.request, position)) : total;
    }
    return scores;
}

void Indexer::run() const {
    std::vector<Query> queries = requests.queries();
    int64_t pairs = 0;
    for (const Query &at : queries) pairs += std::max<int64_t>(limit(at), 0);
    count("scored_pairs", query.device, pairs);
    trace(query.device, format("scored pairs=%ld", pairs));
    // Without any keys the kernel sizes its clean-up as 0, and writes nothing.
    if (std::all_of(queries.begin(), queries.end(), [](const Query &at) { return at.keys == 0; })) return;
    KeyRows keys(requests, key), scales(requests, key_scale);
    for (const Query &at : queries) {
        int64_t seen = std::max<int64_t>(limit(at), 0);
        ASSUME(seen <= at.keys, "query %ld sees %ld keys, but its request has %ld", at.token, seen, at.keys);
        std::vector<float> scores = score(at, seen, keys, scales);
        // Only V2's f32 form promises the lower position on a tie. The others' order depends on the query
        // count.
        auto rank = [&](int64_t position) {
            uint32_t tie = visible ? ~position : at.queries <= 4 ? position : position * 2654435761u;
            return std::pair(std::isnan(scores[position]) ? INFINITY : scores[position], tie);
        };
        std::vector<int64_t> order(seen);
        for (int64_t position = 0; position < seen; position++) order[position] = position;
        std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return rank(a) > rank(b); });
        order.resize(topk, -1);
        indices.at(at.token).set(order);
        if (values.elements() == 0 || !values) continue;
        std::vector<float> best;
        for (int64_t position : order) best.push_back(position < 0 ? -INFINITY : scores[position]);
        values.at(at.token).set(best);
    }
}

Indexer first_generation(Operator &op, const IndexerCall &call, const Handle *scales) {
    Indexer x;
    x.query = op.input("query", call.query);
    x.key = op.input("key", call.key);
    x.weights = op.input("weights", call.weights);
    if (scales)
        x.query_scale = op.input("queryScale", scales[0]), x.key_scale = op.input("keyScale", scales[1]);
    x.requests.query_lens = op.optional("actualSeqLengthsQuery", call.query_lens);
    x.requests.key_lens = op.optional("actualSeqLengthsKey", call.key_lens);
    x.requests.table = op.optional("blockTable", call.table);
    x.indices = op.output("sparseIndices", call.indices);
    x.topk = call.topk;
    Shape pages = x.check(call.query_layout, call.key_layout, "PA_BSND", call.sparse_mode);
    expect_cache(x.key, x.query.type, pages, {1, INDEX_WIDTH});
    if (scales) expect_cache(x.key_scale, F16, pages, {1});
    op.workspace = 73 << 20;
    op.sizes = x.sizes();
    return x;
}

void check_split(const WorkSplit &split) {
    EXPECT(!split.cum_key_lens && !split.used_queries && !split.residual && !split.candidate_lens,
           "the emulator has no cuSeqLensK, usedQ, cmpResidualK or candidates");
    EXPECT(split.quant_mode == 2 && split.compression == 1, "quantMode must be 2 and cmpRatio 1");
    EXPECT(named(split.key_layout, "PA_BBND"), "the key layout must be PA_BBND");
    EXPECT(split.shards >= 1 && split.shard >= 0 && split.shard < split.shards && split.interleave >= 1,
           "cpRank must be below cpWorld, and cpInterleave positive");
    EXPECT(!split.sharded || split.global_lens, "enableDcp needs globalSeqLensK");
}

// Stands for the work split: the indexer refuses metadata that was made from other lengths or settings.
std::vector<int64_t> fingerprint(const WorkSplit &split, int64_t heads, const std::vector<Tensor> &lengths) {
    std::vector<int64_t> words = {heads,        split.topk,  split.mask_mode, split.sharded,
                                  split.shards, split.shard, split.interleave};
    for (const Tensor &tensor : lengths) {
        uint32_t hash = 0;
        if (tensor)
            for (int64_t length : tensor.integers()) hash = (hash ^ length) * 16777619u + 1;
        words.push_back(hash >> 1);
    }
    words.resize(METADATA_WORDS);
    return words;
}

// V2 reads its caches in place, with a stride for axis 0 that it takes from an attribute.
void expect_padded_cache(const Tensor &cache, int type, const Shape &shape, int64_t stride) {
    cache.expect(type, shape);
    Tensor block = cache.at(0);
    EXPECT(stride == 0 || stride >= block.elements(), "the stride of %s is smaller than a block", cache.name);
    REQUIRE(block.dense() && (shape[0] == 1 || cache.strides[0] == (stride ? stride : block.elements())),
            BAD_ARGUMENT, "%s does not have the strides that the kernel will assume", cache.name);
}

} // namespace

void indexer(Operator &op, Source source, const IndexerCall &call, int64_t pre_tokens, int64_t next_tokens,
             bool return_values, Handle values) {
    Indexer x = first_generation(op, call, nullptr);
    EXPECT(pre_tokens == INT64_MAX && next_tokens == INT64_MAX, "preTokens and nextTokens must be INT64_MAX");
    EXPECT(source != BUILT_IN || !x.requests.table || !return_values,
           "returnValues is not supported with PA_BSND");
    x.values = op.output("sparseValues", values);
    x.values.expect(x.query.type, return_values ? x.indices.shape : Shape{0});
    op.run = [x] { x.run(); };
    op.record(label(source),
              format("s:%s s:%s i:%ld i:%ld i:%ld i:%ld b:%d", call.query_layout, call.key_layout, call.topk,
                     call.sparse_mode, pre_tokens, next_tokens, return_values));
}

void int8_indexer(Operator &op, Source source, const IndexerCall &call, Handle query_scale, Handle key_scale,
                  int64_t query_quant_mode, int64_t key_quant_mode) {
    Handle scales[] = {query_scale, key_scale};
    Indexer x = first_generation(op, call, scales);
    EXPECT(query_quant_mode == 0 && key_quant_mode == 0, "both quant modes must be 0");
    // The package's checker passes any count, but its kernel is written for this one.
    EXPECT(source == BUILT_IN || x.query.dim(1) == 64, "the package's int8 indexer needs 64 heads");
    op.run = [x] { x.run(); };
    op.record(label(source), format("i:%ld i:%ld s:%s s:%s i:%ld i:%ld", query_quant_mode, key_quant_mode,
                                    call.query_layout, call.key_layout, call.topk, call.sparse_mode));
}

void indexer_v2(Operator &op, const WorkSplit &split, const IndexerV2Call &call) {
    check_split(split);
    Indexer x;
    x.query = op.input("query", call.query);
    x.key = op.input("key", call.key);
    x.weights = op.input("weights", call.weights);
    x.query_scale = op.input("queryScale", call.query_scale);
    x.key_scale = op.input("keyScale", call.key_scale);
    x.requests.query_lens = op.optional("cuSeqLensQ", split.cum_query_lens);
    op.optional("cuSeqLensK", split.cum_key_lens);
    op.optional("usedQ", split.used_queries);
    x.requests.key_lens = op.optional("usedK", split.used_keys);
    op.optional("cmpResidualK", split.residual);
    x.requests.table = op.optional("blockTable", call.table);
    x.visible = op.optional("indexOffset", call.visible);
    Tensor metadata = op.input("metadata", call.metadata);
    EXPECT(!op.optional("candidateIndex", call.candidates) && call.candidate_mode == 3,
           "the emulator has no candidates");
    op.optional("candidateLength", split.candidate_lens);
    Tensor global_lens = op.optional("globalSeqLensK", split.global_lens);
    x.indices = op.output("sparseIndices", call.indices);
    x.values = op.output("sparseValues", call.values);
    for (Handle unused : {call.candidates_out, call.candidate_lens_out}) {
        if (unused) op.output("candidate output", unused).expect(I32, {0});
        else op.operands.push_back({nullptr, {}, true});
    }

    x.topk = split.topk, x.requests.leading_zero = true;
    Shape pages = x.check(split.query_layout, split.key_layout, "PA_BBND", split.mask_mode);
    EXPECT(x.query.dim(1) == 32 || x.query.dim(1) == 64, "the V2 indexer needs 32 or 64 heads");
    expect_padded_cache(x.key, I8, {pages[0], pages[1], 1, INDEX_WIDTH}, call.key_stride);
    expect_padded_cache(x.key_scale, F16, {pages[0], pages[1], 1}, call.key_scale_stride);
    metadata.expect(I32, {METADATA_WORDS});
    EXPECT(call.return_value >= 0 && call.return_value <= 2, "returnValue must be 0, 1 or 2");
    x.values.expect(call.return_value == 2 ? F32 : BF16, call.return_value ? x.indices.shape : Shape{0});
    EXPECT((call.return_value == 2) == x.visible.present, "indexOffset goes with returnValue 2");
    EXPECT(!x.visible || !x.causal, "returnValue 2 needs maskMode 0");
    if (x.visible) x.visible.expect(I32, {x.requests.tokens, 1});
    if (split.sharded) {
        EXPECT(call.return_value == 1, "enableDcp needs returnValue 1");
        global_lens.expect(I32, {x.requests.size()});
        x.global_lens = global_lens, x.shards = split.shards, x.shard = split.shard,
        x.interleave = split.interleave;
    }
    op.workspace = 121004032;
    op.sizes = x.sizes();
    op.run = [=] {
        std::vector<Tensor> lengths = {x.requests.query_lens, x.requests.key_lens, global_lens};
        ASSUME(metadata.integers() == fingerprint(split, x.query.dim(1), lengths),
               "the metadata was not made from these lengths and settings");
        x.run();
    };
    op.record(
        label(PACKAGE_035),
        format(
            "i:%ld i:%ld i:%ld s:%s s:%s i:%ld i:%ld i:%ld i:%ld i:%ld i:%ld i:%ld i:%ld b:%d i:%ld i:%ld i:%ld",
            split.topk, split.quant_mode, split.max_query_len, split.query_layout, split.key_layout,
            split.mask_mode, split.compression, call.return_value, call.candidate_mode, call.candidate_topk,
            call.candidate_block_size, call.key_stride, call.key_scale_stride, split.sharded, split.shards,
            split.shard, split.interleave));
}

void indexer_v2_metadata(Operator &op, const WorkSplit &split, int64_t query_heads, int64_t key_heads,
                         int64_t width, int64_t batch, Handle metadata) {
    check_split(split);
    EXPECT(named(split.query_layout, "TND"), "the emulator has only the query layout TND");
    EXPECT(key_heads == 1 && width == INDEX_WIDTH, "there must be one key head of width 128");
    std::vector<Tensor> lengths = {op.input("cuSeqLensQ", split.cum_query_lens),
                                   op.input("usedK", split.used_keys),
                                   op.optional("globalSeqLensK", split.global_lens)};
    lengths[0].expect(I32, {batch + 1});
    lengths[1].expect(I32, {batch});
    Tensor out = op.output("metadata", metadata);
    out.expect(I32, {METADATA_WORDS});
    op.on_ai_cpu = true;
    op.run = [=] { out.set(fingerprint(split, query_heads, lengths)); };
}

} // namespace emu
