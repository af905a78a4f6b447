// Prints what the kernels do for one token at a model's sizes, as rows of the tables in docs/kernels.md.
#include <algorithm>
#include <numeric>
#include <stdfloat>

#include "cases.h"
#include "counts.h"
#include "sfa_kernels.h"

namespace {

constexpr int64_t kCores = 48;
constexpr int64_t kTopk = 2048, kShards = 8, kInterleave = 128, kContext = 32768;
constexpr int64_t kHeads = 16, kWidth = 512;

template <class Args>
void report(const char *name, int32_t (*launcher)(void *, uint32_t, const Args *), Args args)
{
    EXPECT(launcher(nullptr, kCores, &args) == SFA_KERNELS_OK);
    const SimulatorCounts all = sfa_simulator_counts();
    std::printf("| %s |", name);
    for (const double count :
         {double(all.scalar_accesses), double(all.loads), double(all.overlapped_loads),
          all.loaded_bytes / 1024.0, double(all.handoffs), double(all.vector_instructions)})
        std::printf(" %.1f |", count / args.tokens);

    args.tokens = 1;
    EXPECT(launcher(nullptr, kCores, &args) == SFA_KERNELS_OK);
    std::printf(" %ld |\n", sfa_simulator_counts().busy_cores);
}

// Rows of distinct positions below `limit`.
std::vector<int32_t> selections(int64_t rows, int64_t limit)
{
    std::vector<int32_t> all(limit), chosen;
    std::iota(all.begin(), all.end(), 0);
    while (rows-- > 0) {
        std::ranges::shuffle(all, generator);
        chosen.insert(chosen.end(), all.begin(), all.begin() + kTopk);
    }
    return chosen;
}

void report_index_kernels(int64_t tokens)
{
    std::vector<int32_t> indices(tokens * kTopk);
    const std::vector<int32_t> counts(tokens, kTopk / 2);
    report("list visible", sfa_launch_list_visible, {indices.data(), counts.data(), tokens, kTopk, kTopk});

    const auto positions = selections(tokens, kContext);
    report("remap", sfa_launch_remap,
           {indices.data(), positions.data(), tokens, kTopk, kTopk, kTopk, 3, kShards, kInterleave});

    const auto candidates = selections(kShards * tokens, kContext / kShards);
    std::vector<float> scores(candidates.size());
    std::ranges::generate(scores, [] { return std::normal_distribution<float>()(generator); });
    const SfaMergeCandidates merge{
        .indices = indices.data(),
        .candidates = candidates.data(),
        .scores = scores.data(),
        .shards = kShards,
        .tokens = tokens,
        .topk = kTopk,
        .interleave = kInterleave,
        .indices_stride = kTopk,
        .candidates_shard_stride = tokens * kTopk,
        .candidates_token_stride = kTopk,
        .scores_shard_stride = tokens * kTopk,
        .scores_token_stride = kTopk,
    };
    report("merge candidates, f32 scores", sfa_launch_merge_candidates, merge);
    for (float &score : scores) score = std::bfloat16_t(score);
    report("merge candidates, bf16 scores", sfa_launch_merge_candidates, merge);
}

void report_partial_kernels(int64_t tokens)
{
    const int64_t rows = tokens * kHeads;
    const int64_t token_values = kHeads * kWidth;
    std::vector<uint16_t> source(kShards * rows * kWidth), parts(source.size()), out(rows * kWidth);
    std::vector<float> ones(kShards * rows, 1.0f), part_lse(ones.size()), lse(rows);
    report("pack partials", sfa_launch_pack_partials,
           {parts.data(), part_lse.data(), source.data(), ones.data(), ones.data(), nullptr, tokens, kShards,
            kHeads, kWidth, kShards * kHeads, token_values, rows * kWidth, kWidth, kHeads, rows});

    std::ranges::generate(part_lse, [] { return uniform(0, 10); });
    SfaMergePartials merge{
        .out = out.data(),
        .lse = nullptr,
        .parts = parts.data(),
        .part_lse = part_lse.data(),
        .dtype = SFA_KERNELS_BF16,
        .shards = kShards,
        .tokens = tokens,
        .heads = kHeads,
        .width = kWidth,
        .out_token_stride = token_values,
        .out_head_stride = kWidth,
        .lse_token_stride = kHeads,
        .parts_shard_stride = rows * kWidth,
        .parts_token_stride = token_values,
        .parts_head_stride = kWidth,
        .part_lse_shard_stride = rows,
        .part_lse_token_stride = kHeads,
    };
    report("merge partials", sfa_launch_merge_partials, merge);

    merge.shards = 2;
    merge.lse = lse.data();
    std::fill_n(&part_lse[rows], rows, -kInf);
    report("merge partials, 2 parts, 1 empty", sfa_launch_merge_partials, merge);
}

}  // namespace

int main()
{
    constexpr int64_t kTokens = 4 * kCores;
    report_index_kernels(kTokens);
    report_partial_kernels(kTokens);
}
