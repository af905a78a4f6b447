// SparseFlashAttention and its int8 form, with the A2/A3 kernels' treatment of holes and of empty rows.
#include "requests.h"

namespace emu {
namespace {

constexpr int64_t LATENT = 512, GROUP = 128;

struct Attention {
    Tensor query, query_rope, key, key_rope, indices, out, softmax_max, softmax_sum;
    Requests requests;
    int64_t heads, rope_dim;
    float scale;
    bool causal, return_lse, packed = false;
    // The int8 kernel of 0.35 zeroes padding rows, and finds the end of the valid indices by bisection.
    bool bisects = false;

    std::vector<int64_t> selected(const std::vector<int64_t> &row, int64_t limit) const;
    void attend(const Query &query, const KeyRows &keys, const KeyRows *ropes) const;
    void run() const;
};

std::vector<int64_t> Attention::selected(const std::vector<int64_t> &row, int64_t limit) const {
    int64_t counted = std::min<int64_t>(row.size(), limit);
    if (bisects) {
        int64_t low = 0;
        while (low < counted) {
            int64_t middle = (low + counted) / 2;
            if (row[middle] >= 0) low = middle + 1;
            else counted = middle;
        }
    }
    std::vector<int64_t> positions;
    // Two cores share each chunk and read pairs. A -1 that starts a pair ends that core's share.
    auto take = [&](int64_t start, int64_t end) {
        for (int64_t at = start; at < end && (row[at] >= 0 || (at - start) % 2); at++)
            if (row[at] >= 0 && row[at] < limit) positions.push_back(row[at]);
    };
    for (int64_t start = 0; start < counted; start += 512) {
        int64_t end = std::min(counted, start + 512),
                middle = std::min(end, start + (end - start + 3) / 4 * 2);
        take(start, middle);
        take(middle, end);
    }
    return positions;
}

void Attention::attend(const Query &at, const KeyRows &keys, const KeyRows *ropes) const {
    int64_t limit = at.keys - (causal ? at.later : 0), width = LATENT + rope_dim;
    std::vector<int64_t> positions = selected(indices.at(at.token).integers(), std::max<int64_t>(limit, 0));
    std::vector<float> rows(positions.size() * width);
    for (size_t j = 0; j < positions.size(); j++) {
        const char *stored = keys.find(at.request, positions[j]);
        float *row = &rows[j * width];
        widen(key.type, stored, LATENT, row);
        if (ropes) widen(key.type, ropes->find(at.request, positions[j]), rope_dim, row + LATENT);
        if (!packed) continue;
        widen(query.type, stored + LATENT, rope_dim, row + LATENT);
        const char *scales = stored + LATENT + 2 * rope_dim;
        for (int64_t d = 0; d < LATENT; d++)
            row[d] = rounded(query.type, row[d] * peek<float>(scales + d / GROUP * 4));
    }

    std::vector<float> q = query.at(at.token).floats(), results(heads * LATENT), logits(positions.size());
    std::vector<float> q_rope = ropes ? query_rope.at(at.token).floats() : std::vector<float>();
    std::vector<float> maxima(heads, limit > 0 ? -2e38f : 0);
    std::vector<float> sums(heads, std::clamp<int64_t>(limit, 0, indices.dim(2)));
    for (int64_t head = 0; head < heads && !positions.empty(); head++) {
        const float *nope = &q[head * query.dim(2)], *rope = ropes ? &q_rope[head * rope_dim] : nope + LATENT;
        float top = -2e38f, sum = 0, result[LATENT] = {};
        for (size_t j = 0; j < positions.size(); j++) {
            const float *row = &rows[j * width];
            logits[j] = scale * (dot(nope, row, LATENT) + dot(rope, row + LATENT, rope_dim));
            top = std::max(top, logits[j]);
        }
        for (size_t j = 0; j < positions.size(); j++) {
            float weight = std::exp(logits[j] - top), narrow = rounded(query.type, weight);
            sum += weight;
            for (int64_t d = 0; d < LATENT; d++) result[d] += narrow * rows[j * width + d];
        }
        for (int64_t d = 0; d < LATENT; d++)
            results[head * LATENT + d] = std::fabs(result[d]) <= 1e10f ? result[d] / sum : 0;
        maxima[head] = top, sums[head] = sum;
    }
    out.at(at.token).set(results);
    if (!return_lse) return;
    softmax_max.at(0).at(at.token).set(maxima);
    softmax_sum.at(0).at(at.token).set(sums);
}

void Attention::run() const {
    KeyRows keys(requests, key), ropes(requests, key_rope);
    std::vector<Query> queries = requests.queries();
    for (const Query &query : queries) attend(query, keys, key_rope ? &ropes : nullptr);
    for (int64_t token = queries.size(); bisects && token < requests.tokens; token++)
        attend({token, 0, 0, 0, 0}, keys, nullptr);
}

// Reads the operands that both forms start with.
Attention leading_operands(Operator &op, const AttentionCall &call) {
    Attention a;
    a.query = op.input("query", call.query);
    a.key = op.input("key", call.key);
    op.input("value", call.value).expect(a.key.type, a.key.shape);
    a.indices = op.input("sparseIndices", call.indices);
    return a;
}

// Reads and checks the rest of what they share, and gives the leading axes of the cache.
Shape shared_operands(Operator &op, Source source, const AttentionCall &call, Attention &a) {
    a.requests.table = op.optional("blockTable", call.table);
    a.requests.query_lens = op.optional("actualSeqLengthsQuery", call.query_lens);
    a.requests.key_lens = op.optional("actualSeqLengthsKv", call.key_lens);
    int64_t tokens = a.requests.tokens = a.query.dim(0);
    a.heads = a.query.dim(1);
    a.scale = call.scale, a.causal = call.sparse_mode == 3, a.return_lse = call.return_lse;
    Shape pages = a.requests.check(call.query_layout, call.key_layout, "PA_BSND", a.key);
    EXPECT(is_half(a.query.type), "query must be float16 or bfloat16");
    EXPECT(call.sparse_block_size == 1, "the emulator has only sparseBlockSize 1");
    EXPECT(call.sparse_mode == 0 || a.causal, "sparseMode must be 0 or 3");
    EXPECT(call.pre_tokens == INT64_MAX && call.next_tokens == INT64_MAX,
           "preTokens and nextTokens must be INT64_MAX");
    EXPECT(call.attention_mode == 2, "attentionMode must be 2");
    EXPECT(source != BUILT_IN || !a.requests.table || !call.return_lse,
           "returnSoftmaxLse is not supported with PA_BSND");
    a.indices.expect(I32, {tokens, 1, a.indices.dim(2)});
    op.sizes = format("attend tokens=%ld heads=%ld slots=%ld", tokens, a.heads, a.indices.dim(2));
    a.out = op.output("attentionOut", call.out);
    a.out.expect(a.query.type, {tokens, a.heads, LATENT});
    if (a.packed && source == BUILT_IN) return pages;
    // With null here, the vendor's wrapper uses tensors that it has just destroyed.
    a.softmax_max = op.output("softmaxMax", call.softmax_max);
    a.softmax_sum = op.output("softmaxSum", call.softmax_sum);
    Shape statistics = call.return_lse ? Shape{1, tokens, a.heads} : Shape{0};
    a.softmax_max.expect(F32, statistics);
    a.softmax_sum.expect(F32, statistics);
    return pages;
}

} // namespace

void attention(Operator &op, Source source, const AttentionCall &call, Handle query_rope, Handle key_rope) {
    Attention a = leading_operands(op, call);
    Shape pages = shared_operands(op, source, call, a);
    a.query_rope = op.optional("queryRope", query_rope);
    a.key_rope = op.optional("keyRope", key_rope);
    a.rope_dim = source == PACKAGE_035 && !a.query_rope && !a.key_rope ? 0 : 64;
    EXPECT((a.heads >= 1 && a.heads <= 64) || a.heads == 128,
           "%ld heads, but only 1 to 64 and 128 are allowed", a.heads);
    a.query.expect(a.query.type, {a.requests.tokens, a.heads, LATENT});
    expect_cache(a.key, a.query.type, pages, {1, LATENT});
    if (a.rope_dim) {
        a.query_rope.expect(a.query.type, {a.requests.tokens, a.heads, 64});
        expect_cache(a.key_rope, a.query.type, pages, {1, 64});
    }
    // An upper bound of what the vendor's tiling asks for.
    op.workspace = 77479936 + std::min<int64_t>(a.heads * a.requests.tokens, 64) * 430080;
    op.run = [a] { a.run(); };
    op.record(label(source),
              format("f:%.9g i:%ld s:%s s:%s i:%ld i:%ld i:%ld i:%ld b:%d", call.scale,
                     call.sparse_block_size, call.query_layout, call.key_layout, call.sparse_mode,
                     call.pre_tokens, call.next_tokens, call.attention_mode, call.return_lse));
}

void packed_attention(Operator &op, Source source, const AttentionCall &call, const PackedKeys &packed) {
    Attention a = leading_operands(op, call);
    a.packed = true, a.bisects = source == PACKAGE_035, a.rope_dim = packed.rope_dim;
    EXPECT(!op.optional("keyScale", packed.key_scale) && !op.optional("valueScale", packed.value_scale),
           "the scales are in the cache rows, so their tensors must be null");
    Shape pages = shared_operands(op, source, call, a);
    EXPECT(packed.key_quant_mode == 2 && packed.value_quant_mode == 2, "both quant modes must be 2");
    EXPECT(packed.scale_repo_mode == 1 && packed.tile_size == GROUP,
           "scaleRepoMode must be 1 and tileSize 128");
    EXPECT(a.rope_dim == 64 || (a.rope_dim == 0 && source == PACKAGE_035), "ropeHeadDim %ld is not allowed",
           a.rope_dim);
    EXPECT(a.heads >= 1 && a.heads <= 128 && (source == PACKAGE_035 || !(a.heads & (a.heads - 1))),
           "%ld heads are not allowed", a.heads);
    a.query.expect(a.query.type, {a.requests.tokens, a.heads, LATENT + a.rope_dim});
    expect_cache(a.key, I8, pages, {1, LATENT + 2 * a.rope_dim + LATENT / GROUP * 4});
    // For some shapes 0.35 first dequantises a small cache whole, so a smaller call may need more room than a
    // larger one. The vendor's tiling does so in no other case than these.
    int64_t unpacked = product(pages) * 2 * (LATENT + a.rope_dim);
    bool unpacks = source == PACKAGE_035 && a.heads == 64 && a.query.type == BF16 && a.requests.block_size == 128 &&
                   unpacked <= 256 << 20;
    op.workspace = 120709120 + (unpacks ? unpacked : 0);
    op.run = [a] { a.run(); };
    op.record(label(source),
              format("f:%.9g i:%ld i:%ld i:%ld s:%s s:%s i:%ld i:%ld i:%ld i:%ld i:%ld i:%ld i:%ld b:%d",
                     call.scale, packed.key_quant_mode, packed.value_quant_mode, call.sparse_block_size,
                     call.query_layout, call.key_layout, call.sparse_mode, call.pre_tokens, call.next_tokens,
                     call.attention_mode, packed.scale_repo_mode, packed.tile_size, packed.rope_dim,
                     call.return_lse));
}

} // namespace emu
