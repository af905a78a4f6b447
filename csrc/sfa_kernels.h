/* The launchers of libascend_sfa_kernels.so, which is built from kernels/. Not a public interface.
 *
 * A launcher reads its argument struct before it returns, queues one kernel on `stream` (an aclrtStream) over
 * `cores` vector cores, and neither allocates nor waits, so it can be captured in a graph. Any core count from
 * 1 to SFA_KERNELS_MAX_CORES gives the same result. With zero tokens it queues nothing.
 *
 * Pointers in the structs are device addresses, aligned to their element. Strides count elements and are not
 * negative. The last axis of every array has stride 1. Outputs overlap no input. A kernel writes every element
 * of its outputs, and nothing between them.
 */
#ifndef SFA_KERNELS_H
#define SFA_KERNELS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes with any declaration in this file. */
#define SFA_KERNELS_ABI 1

#define SFA_KERNELS_MAX_CORES 1024
#define SFA_KERNELS_MAX_TOPK 8192
#define SFA_KERNELS_MAX_WIDTH 1024
/* Tokens, groups, heads, shards and interleave, each. All sizes but `tokens` are at least 1. */
#define SFA_KERNELS_MAX_COUNT 16777216

/* What a launcher returns. After a refusal nothing is queued. Device faults appear at the next synchronise. */
#define SFA_KERNELS_OK 0
#define SFA_KERNELS_REFUSED 1

/* Activation types, numbered as in aclDataType. */
#define SFA_KERNELS_F16 1
#define SFA_KERNELS_BF16 27

/* indices[t,j] = j for j < counts[t], then -1. A count may be negative or exceed topk. */
typedef struct SfaListVisible {
    int32_t *indices;      /* [tokens,topk] */
    const int32_t *counts; /* [tokens] */
    int64_t tokens, topk;
    int64_t indices_stride;
} SfaListVisible;

/* Keeps each position x >= 0 with x / interleave % shards == shard, as
 * x / interleave / shards * interleave + x % interleave, packed to the front in order and followed by -1. */
typedef struct SfaRemap {
    int32_t *local;           /* [tokens,topk] */
    const int32_t *positions; /* [tokens,topk] */
    int64_t tokens, topk;
    int64_t local_stride, positions_stride;
    int64_t shard, shards, interleave;
} SfaRemap;

/* Moves the dense results of the vendor's attention into strided records. Head h of group g is source head
 * g * heads + h; further source heads are padding and are not read. Values are copied bit for bit.
 *
 * lse = max + ln(sum), or -inf where sum is 0 or max is at most -1e38, the vendor's two forms of an empty row.
 * But if either is NaN or +inf, lse is NaN, so that no merge takes the row for empty.
 * Tokens from *live_tokens on, which the vendor leaves unwritten, are not read: they get 0 and -inf. */
typedef struct SfaPackPartials {
    void *out;                  /* 16-bit [tokens,groups,heads,width] */
    float *lse;                 /* [tokens,groups,heads], or null */
    const void *source;         /* 16-bit, dense [tokens,source_heads,width] */
    const float *softmax_max;   /* dense [tokens,source_heads]; unused without lse */
    const float *softmax_sum;   /* likewise */
    const int32_t *live_tokens; /* one value, such as the last of cum_query_lens; null means all */
    int64_t tokens, groups, heads, width, source_heads;
    int64_t out_token_stride, out_group_stride, out_head_stride;
    int64_t lse_token_stride, lse_group_stride;
} SfaPackPartials;

/* out = sum over s of softmax(part_lse)[s] * parts[s], summed in f32 and rounded once.
 *
 * A part whose part_lse is at most -1e38, or +inf, is empty: its values are ignored, NaN or not. If all are
 * empty, out is 0 and lse is -inf. A NaN in part_lse is not empty: it makes that head's out and lse NaN. A NaN
 * among the values of a part that is not empty reaches out, however small the part's weight. */
typedef struct SfaMergePartials {
    void *out;             /* dtype [tokens,heads,width] */
    float *lse;            /* [tokens,heads], or null */
    const void *parts;     /* dtype [shards,tokens,heads,width] */
    const float *part_lse; /* [shards,tokens,heads] */
    int64_t dtype;
    int64_t shards, tokens, heads, width;
    int64_t out_token_stride, out_head_stride;
    int64_t lse_token_stride;
    int64_t parts_shard_stride, parts_token_stride, parts_head_stride;
    int64_t part_lse_shard_stride, part_lse_token_stride;
} SfaMergePartials;

/* The topk best candidates by score descending, then global position ascending. -0.0 ties with 0.0, and NaN
 * with -inf. Candidates come in any order; a negative one is absent, wherever it stands. Local position y of
 * shard s is global position (y / interleave * shards + s) * interleave + y % interleave, which must fit int32.
 *
 * The winners' global positions are written in the order of the input, shard by shard, and followed by -1. */
typedef struct SfaMergeCandidates {
    int32_t *indices;          /* [tokens,topk] */
    const int32_t *candidates; /* [shards,tokens,topk] */
    const float *scores;       /* [shards,tokens,topk] */
    int64_t shards, tokens, topk, interleave;
    int64_t indices_stride;
    int64_t candidates_shard_stride, candidates_token_stride;
    int64_t scores_shard_stride, scores_token_stride;
} SfaMergeCandidates;

/* The SFA_KERNELS_ABI that the library was built with. Call nothing else if it differs. */
uint32_t sfa_kernels_abi(void);

/* What the library was built for, for reports: a bisheng architecture such as "dav-c220-vec", or "simulator". */
const char *sfa_kernels_target(void);

int32_t sfa_launch_list_visible(void *stream, uint32_t cores, const SfaListVisible *args);
int32_t sfa_launch_remap(void *stream, uint32_t cores, const SfaRemap *args);
int32_t sfa_launch_pack_partials(void *stream, uint32_t cores, const SfaPackPartials *args);
int32_t sfa_launch_merge_partials(void *stream, uint32_t cores, const SfaMergePartials *args);
int32_t sfa_launch_merge_candidates(void *stream, uint32_t cores, const SfaMergeCandidates *args);

#ifdef __cplusplus
}
#endif

#endif
