// The entry points of csrc/sfa_kernels.h: argument checks on the host, then one launch.
#include <initializer_list>

#include "port.h"

#ifdef SFA_VECTOR_CODE
#include "list_visible.h"
#include "merge_candidates.h"
#include "merge_partials.h"
#include "pack_partials.h"
#include "remap.h"
#endif

SFA_KERNEL(sfa_list_visible, SfaListVisible, sfa::list_visible)
SFA_KERNEL(sfa_remap, SfaRemap, sfa::remap)
SFA_KERNEL(sfa_pack_partials, SfaPackPartials, sfa::pack_partials)
SFA_KERNEL(sfa_merge_partials_f16, SfaMergePartials, sfa::merge_partials<half>)
SFA_KERNEL(sfa_merge_partials_bf16, SfaMergePartials, sfa::merge_partials<bfloat16_t>)
SFA_KERNEL(sfa_merge_candidates, SfaMergeCandidates, sfa::merge_candidates)

namespace {

using Numbers = std::initializer_list<int64_t>;

bool all_within(Numbers values, int64_t least, int64_t most)
{
    for (const int64_t value : values) {
        if (value < least || value > most) return false;
    }
    return true;
}

bool is_topk(int64_t topk) { return all_within({topk}, 1, SFA_KERNELS_MAX_TOPK); }
bool is_width(int64_t width) { return all_within({width}, 1, SFA_KERNELS_MAX_WIDTH); }
bool are_counts(Numbers counts) { return all_within(counts, 1, SFA_KERNELS_MAX_COUNT); }
bool are_strides(Numbers strides) { return all_within(strides, 0, INT64_MAX); }

bool is_valid(const SfaListVisible &a)
{
    return a.indices && a.counts && is_topk(a.topk) && are_strides({a.indices_stride});
}

bool is_valid(const SfaRemap &a)
{
    return a.local && a.positions && is_topk(a.topk) && are_counts({a.shards, a.interleave}) &&
           a.shard >= 0 && a.shard < a.shards && are_strides({a.local_stride, a.positions_stride});
}

bool is_valid(const SfaPackPartials &a)
{
    return a.out && a.source && (!a.lse || (a.softmax_max && a.softmax_sum)) && is_width(a.width) &&
           are_counts({a.groups, a.heads, a.source_heads}) && a.groups * a.heads <= a.source_heads &&
           are_strides({a.out_token_stride, a.out_group_stride, a.out_head_stride}) &&
           are_strides({a.lse_token_stride, a.lse_group_stride});
}

bool is_valid(const SfaMergePartials &a)
{
    return a.out && a.parts && a.part_lse && (a.dtype == SFA_KERNELS_F16 || a.dtype == SFA_KERNELS_BF16) &&
           is_width(a.width) && are_counts({a.shards, a.heads}) &&
           are_strides({a.out_token_stride, a.out_head_stride, a.lse_token_stride}) &&
           are_strides({a.parts_shard_stride, a.parts_token_stride, a.parts_head_stride}) &&
           are_strides({a.part_lse_shard_stride, a.part_lse_token_stride});
}

bool is_valid(const SfaMergeCandidates &a)
{
    return a.indices && a.candidates && a.scores && is_topk(a.topk) && are_counts({a.shards, a.interleave}) &&
           are_strides({a.indices_stride, a.candidates_shard_stride, a.candidates_token_stride}) &&
           are_strides({a.scores_shard_stride, a.scores_token_stride});
}

// Whether there is a kernel to queue. If not, `status` is the launcher's answer.
template <class Args> bool has_work(uint32_t cores, const Args *args, int32_t &status)
{
    const bool callable = args && all_within({cores}, 1, SFA_KERNELS_MAX_CORES);
    status = callable && args->tokens == 0 ? SFA_KERNELS_OK : SFA_KERNELS_REFUSED;
    return callable && are_counts({args->tokens}) && is_valid(*args);
}

}  // namespace

uint32_t sfa_kernels_abi(void) { return SFA_KERNELS_ABI; }

const char *sfa_kernels_target(void) { return SFA_TARGET; }

int32_t sfa_launch_list_visible(void *stream, uint32_t cores, const SfaListVisible *args)
{
    if (int32_t status; !has_work(cores, args, status)) return status;
    SFA_LAUNCH_AND_RETURN(sfa_list_visible, stream, cores, *args);
}

int32_t sfa_launch_remap(void *stream, uint32_t cores, const SfaRemap *args)
{
    if (int32_t status; !has_work(cores, args, status)) return status;
    SFA_LAUNCH_AND_RETURN(sfa_remap, stream, cores, *args);
}

int32_t sfa_launch_pack_partials(void *stream, uint32_t cores, const SfaPackPartials *args)
{
    if (int32_t status; !has_work(cores, args, status)) return status;
    SFA_LAUNCH_AND_RETURN(sfa_pack_partials, stream, cores, *args);
}

int32_t sfa_launch_merge_partials(void *stream, uint32_t cores, const SfaMergePartials *args)
{
    if (int32_t status; !has_work(cores, args, status)) return status;
    if (args->dtype == SFA_KERNELS_F16) SFA_LAUNCH_AND_RETURN(sfa_merge_partials_f16, stream, cores, *args);
    SFA_LAUNCH_AND_RETURN(sfa_merge_partials_bf16, stream, cores, *args);
}

int32_t sfa_launch_merge_candidates(void *stream, uint32_t cores, const SfaMergeCandidates *args)
{
    if (int32_t status; !has_work(cores, args, status)) return status;
    SFA_LAUNCH_AND_RETURN(sfa_merge_candidates, stream, cores, *args);
}
