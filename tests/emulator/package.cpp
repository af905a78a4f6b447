// The entry points of the attention operators and indexers, compiled once for each source of them.
#include <dlfcn.h>
#include <unistd.h>

#include "nn/paged.h"

using namespace emu;

namespace {

// A package that comes with device code must have it for this chip, an Ascend910B.
Operator &with_kernel(Operator &op) {
    Dl_info library;
    dladdr(reinterpret_cast<void *>(&with_kernel), &library);
    std::string file = library.dli_fname;
    std::string kernels = file.substr(0, file.rfind('/')) + "/../../op_impl/ai_core/tbe/kernel";
    const int NO_KERNEL = 561003;
    REFUSE_UNLESS(access(kernels.c_str(), F_OK) || !access((kernels + "/ascend910b").c_str(), F_OK), NO_KERNEL,
                  "%s has no kernel for this chip", op.name.c_str());
    return op;
}

} // namespace

#define ATTENTION(name)                                                                                     \
    OPERATOR_AS(name, aclnnSparseFlashAttentionGetWorkspaceSize_fn, In query, In key, In value, In indices, \
                In table, In query_lens, In key_lens, In query_rope, In key_rope, double scale,             \
                int64_t block_size, char *query_layout, char *key_layout, int64_t mode, int64_t pre,        \
                int64_t next, int64_t attention_mode, bool return_lse, In out, In max, In sum) {            \
        attention(with_kernel(op), SOURCE, ATTENTION_CALL(return_lse, max, sum), query_rope, key_rope);     \
    }                                                                                                       \
    END_OPERATOR

#define ATTENTION_CALL(return_lse, max, sum)                                               \
    {                                                                                      \
        query,          key,        value,        indices,    table, query_lens, key_lens, \
        scale,          block_size, query_layout, key_layout, mode,  pre,        next,     \
        attention_mode, return_lse, out,          max,        sum}

#define PACKED_PARAMETERS                                                                          \
    In query, In key, In value, In indices, In key_scale, In value_scale, In table, In query_lens, \
        In key_lens, double scale, int64_t key_mode, int64_t value_mode, int64_t block_size,       \
        char *query_layout, char *key_layout, int64_t mode, int64_t pre, int64_t next,             \
        int64_t attention_mode, int64_t repo_mode, int64_t tile, int64_t rope_dim

#define PACKED_KEYS {key_scale, value_scale, key_mode, value_mode, repo_mode, tile, rope_dim}

#define PACKED_ATTENTION(name)                                                                        \
    OPERATOR_AS(name, aclnnKvQuantSparseFlashAttentionGetWorkspaceSize_fn, PACKED_PARAMETERS,         \
                bool return_lse, In out, In max, In sum) {                                            \
        packed_attention(with_kernel(op), SOURCE, ATTENTION_CALL(return_lse, max, sum), PACKED_KEYS); \
    }                                                                                                 \
    END_OPERATOR

#define INT8_INDEXER_PARAMETERS                                                                       \
    In query, In key, In weights, In query_scale, In key_scale, In query_lens, In key_lens, In table, \
        int64_t query_mode, int64_t key_mode, char *query_layout, char *key_layout, int64_t topk,     \
        int64_t mode

#define INDEXER_CALL \
    {query, key, weights, query_lens, key_lens, table, query_layout, key_layout, topk, mode, indices}

#if defined(BUILD_BUILT_IN) || defined(BUILD_023)

#ifdef BUILD_BUILT_IN
constexpr Source SOURCE = BUILT_IN;

OPERATOR_AS(aclnnKvQuantSparseFlashAttention, aclnnKvQuantSparseFlashAttentionGetWorkspaceSize_builtin_fn,
            PACKED_PARAMETERS, In out) {
    packed_attention(with_kernel(op), SOURCE, ATTENTION_CALL(false, nullptr, nullptr), PACKED_KEYS);
}
END_OPERATOR

OPERATOR(aclnnQuantLightningIndexer, INT8_INDEXER_PARAMETERS, int64_t pre, int64_t next, In indices) {
    EXPECT(pre == INT64_MAX && next == INT64_MAX, "preTokens and nextTokens must be INT64_MAX");
    int8_indexer(with_kernel(op), SOURCE, INDEXER_CALL, query_scale, key_scale, query_mode, key_mode);
}
END_OPERATOR
#else
constexpr Source SOURCE = PACKAGE_023;

PACKED_ATTENTION(aclnnKvQuantSparseFlashAttention)

OPERATOR(aclnnLightningIndexerQuant, INT8_INDEXER_PARAMETERS, In indices) {
    int8_indexer(with_kernel(op), SOURCE, INDEXER_CALL, query_scale, key_scale, query_mode, key_mode);
}
END_OPERATOR
#endif

ATTENTION(aclnnSparseFlashAttention)

OPERATOR(aclnnLightningIndexer, In query, In key, In weights, In query_lens, In key_lens, In table,
         char *query_layout, char *key_layout, int64_t topk, int64_t mode, int64_t pre, int64_t next,
         bool return_values, In indices, In values) {
    indexer(with_kernel(op), SOURCE, INDEXER_CALL, pre, next, return_values, values);
}
END_OPERATOR

#elif defined(BUILD_035)
constexpr Source SOURCE = PACKAGE_035;

ATTENTION(aclnnSparseFlashAttentionVllm)
PACKED_ATTENTION(aclnnKvQuantSparseFlashAttentionVllm)

#define WORK_SPLIT                                                                            \
    {cum_query_lens, cum_key_lens, used_queries, used_keys,     residual,     candidate_lens, \
     global_lens,    topk,         quant_mode,   max_query_len, query_layout, key_layout,     \
     mask_mode,      compression,  sharded != 0, shards,        shard,        interleave}

OPERATOR(aclnnVllmAscendQuantLightningIndexerV2, In query, In key, In weights, In query_scale, In key_scale,
         In cum_query_lens, In cum_key_lens, In used_queries, In used_keys, In residual, In table, In visible,
         In metadata, In candidates, In candidate_lens, In global_lens, int64_t topk, int64_t quant_mode,
         int64_t max_query_len, char *query_layout, char *key_layout, int64_t mask_mode, int64_t compression,
         int64_t return_value, int64_t candidate_mode, int64_t candidate_topk, int64_t candidate_block_size,
         int64_t key_stride, int64_t key_scale_stride, bool sharded, int64_t shards, int64_t shard,
         int64_t interleave, In indices, In values, In candidates_out, In candidate_lens_out) {
    indexer_v2(with_kernel(op), WORK_SPLIT,
               {query, key, weights, query_scale, key_scale, table, visible, metadata, candidates,
                return_value, candidate_mode, candidate_topk, candidate_block_size, key_stride,
                key_scale_stride, indices, values, candidates_out, candidate_lens_out});
}
END_OPERATOR

OPERATOR(aclnnVllmAscendQuantLightningIndexerV2Metadata, In cum_query_lens, In cum_key_lens, In used_queries,
         In used_keys, In residual, In candidate_lens, In global_lens, int64_t query_heads, int64_t key_heads,
         int64_t width, int64_t topk, int64_t quant_mode, int64_t batch, int64_t max_query_len, int64_t,
         char *query_layout, char *key_layout, int64_t mask_mode, int64_t compression, int64_t sharded,
         int64_t shards, int64_t shard, int64_t interleave, In metadata) {
    indexer_v2_metadata(with_kernel(op), WORK_SPLIT, query_heads, key_heads, width, batch, metadata);
}
END_OPERATOR

#endif
