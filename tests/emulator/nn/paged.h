// What attention and the indexers share: requests in TND layout over paged or packed keys.
#pragma once

#include "tensor.h"

namespace emu {

// Whose operator it is. Namesakes differ in their limits.
enum Source { BUILT_IN, PACKAGE_023, PACKAGE_035 };
inline const char *label(Source source) {
    return source == BUILT_IN ? "built-in" : source == PACKAGE_023 ? "0.23.0" : "0.35.0rc1";
}

using Handle = const void *;

// The arguments of SparseFlashAttention and of its int8 form, in the order of their prototypes.
struct AttentionCall {
    Handle query, key, value, indices, table, query_lens, key_lens;
    double scale;
    int64_t sparse_block_size;
    const char *query_layout, *key_layout;
    int64_t sparse_mode, pre_tokens, next_tokens, attention_mode;
    bool return_lse;
    Handle out, softmax_max, softmax_sum;
};
struct PackedKeys {
    Handle key_scale, value_scale;
    int64_t key_quant_mode, value_quant_mode, scale_repo_mode, tile_size, rope_dim;
};
void attention(Operator &op, Source source, const AttentionCall &call, Handle query_rope, Handle key_rope);
void packed_attention(Operator &op, Source source, const AttentionCall &call, const PackedKeys &packed);

struct IndexerCall {
    Handle query, key, weights, query_lens, key_lens, table;
    const char *query_layout, *key_layout;
    int64_t topk, sparse_mode;
    Handle indices;
};
void indexer(Operator &op, Source source, const IndexerCall &call, int64_t pre_tokens, int64_t next_tokens,
             bool return_values, Handle values);
void int8_indexer(Operator &op, Source source, const IndexerCall &call, Handle query_scale, Handle key_scale,
                  int64_t query_quant_mode, int64_t key_quant_mode);

// What the V2 indexer and its metadata operator must agree on.
struct WorkSplit {
    Handle cum_query_lens, cum_key_lens, used_queries, used_keys, residual, candidate_lens, global_lens;
    int64_t topk, quant_mode, max_query_len;
    const char *query_layout, *key_layout;
    int64_t mask_mode, compression;
    bool sharded;
    int64_t shards, shard, interleave;
};
struct IndexerV2Call {
    Handle query, key, weights, query_scale, key_scale, table, visible, metadata, candidates;
    int64_t return_value, candidate_mode, candidate_topk, candidate_block_size, key_stride, key_scale_stride;
    Handle indices, values, candidates_out, candidate_lens_out;
};
void indexer_v2(Operator &op, const WorkSplit &split, const IndexerV2Call &call);
void indexer_v2_metadata(Operator &op, const WorkSplit &split, int64_t query_heads, int64_t key_heads,
                         int64_t width, int64_t batch, Handle metadata);

} // namespace emu
