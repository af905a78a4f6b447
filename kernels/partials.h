// Packing and merging partial attention results. Each core takes blocks of one token's heads.
#pragma once

#include "tiles.h"

namespace sfa {

// Stores peak + ln(total) for some heads. The scalar unit has no logarithm.
template <class Previous> struct LseWriter {
    using Peak = Place<HeadRow, Previous>;
    using Total = Place<HeadRow, Peak>;
    static constexpr unsigned end = Total::end;

    static AICORE void store(__gm__ float *target, const float *peaks, const float *totals, int heads)
    {
        SFA_TILE(peak, Peak, heads);
        SFA_TILE(total, Total, heads);
        for (int h = 0; h < heads; ++h) {
            const bool empty = totals[h] == 0.0f;
            SFA_SET(peak, h, empty ? -kInfinity : peaks[h]);
            SFA_SET(total, h, empty ? 1.0f : totals[h]);
        }
        SFA_HANDOFF(PIPE_S, PIPE_V);
        TLOG(total, total);
        SFA_VECTOR_BARRIER();
        TADD(total, total, peak);
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
        store_row(target, total);
        SFA_HANDOFF(PIPE_MTE3, PIPE_S);
    }
};

// Cuts `heads` into blocks of at most `size`.
struct HeadBlocks {
    int64_t heads, size;

    AICORE int64_t count() const { return (heads + size - 1) / size; }
    AICORE int64_t first(int64_t block) const { return block * size; }
    AICORE int length(int64_t block) const
    {
        return heads - first(block) < size ? heads - first(block) : size;
    }
};

struct PackUb {
    using Values = Place<Block<int16_t>, UbStart>;
    using Zeros = Place<Block<int16_t>, Values>;
    using Max = Place<HeadRow, Zeros>;
    using Sum = Place<HeadRow, Max>;
    using Lse = LseWriter<Sum>;
};

// Reads the vendor's statistics of `heads` heads from `source_row` on. An empty row keeps a total of 0.
AICORE inline void read_statistics(const SfaPackPartials &args, int64_t source_row, int heads, float *peaks,
                                   float *totals)
{
    SFA_TILE(maxima, PackUb::Max, heads);
    SFA_TILE(sums, PackUb::Sum, heads);
    load_row(maxima, device<float>(args.softmax_max) + source_row);
    load_row(sums, device<float>(args.softmax_sum) + source_row);
    SFA_HANDOFF(PIPE_MTE2, PIPE_S);
    for (int h = 0; h < heads; ++h) {
        peaks[h] = SFA_GET(maxima, h);
        totals[h] = peaks[h] <= kEmptyLse ? 0.0f : SFA_GET(sums, h);
    }
    SFA_HANDOFF(PIPE_S, PIPE_MTE2);
}

AICORE inline void pack_partials(const SfaPackPartials &args, int64_t core, int64_t cores)
{
    const int width = args.width;
    const HeadBlocks blocks{args.heads, moves_as_block(args.out_head_stride, width) ? kBlockHeads : 1};
    const int64_t live_tokens = args.live_tokens ? *device<int32_t>(args.live_tokens) : args.tokens;
    const int64_t units = args.groups * blocks.count();
    if (live_tokens < args.tokens) {
        SFA_TILE(zeros, PackUb::Zeros, kBlockHeads, width);
        TEXPANDS(zeros, int16_t(0));
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
    }

    for (int64_t unit = core; unit < args.tokens * units; unit += cores) {
        const int64_t token = unit / units, group = unit % units / blocks.count(),
                      block = unit % blocks.count();
        const int64_t head = blocks.first(block),
                      source_row = token * args.source_heads + group * args.heads + head;
        const int heads = blocks.length(block);
        __gm__ int16_t *out = device<int16_t>(args.out) + token * args.out_token_stride +
                              group * args.out_group_stride + head * args.out_head_stride;
        float peaks[kBlockHeads] = {}, totals[kBlockHeads] = {};
        if (token < live_tokens) {
            if (args.lse) read_statistics(args, source_row, heads, peaks, totals);
            SFA_TILE(values, PackUb::Values, heads, width);
            load_block(values, device<int16_t>(args.source) + source_row * width, width);
            SFA_HANDOFF(PIPE_MTE2, PIPE_MTE3);
            store_block(out, values, args.out_head_stride);
            SFA_HANDOFF(PIPE_MTE3, PIPE_MTE2);
        } else {
            SFA_TILE(zeros, PackUb::Zeros, heads, width);
            store_block(out, zeros, args.out_head_stride);
        }
        if (args.lse) {
            const int64_t offset = token * args.lse_token_stride + group * args.lse_group_stride + head;
            PackUb::Lse::store(device<float>(args.lse) + offset, peaks, totals, heads);
        }
    }
}

// Merges one block of heads. A2/A3 have no bf16 arithmetic, and f16 would lose precision, so sums are f32.
template <class T> struct BlockMerge {
    using Part = Place<Block<T>, UbStart>;
    using Wide = Place<Block<float>, Part>;
    using Sum = Place<Block<float>, Wide>;
    using Out = Place<Block<T>, Sum>;
    using PartLse = Place<HeadRow, Out>;
    using Weights = Place<HeadRow, PartLse>;
    using Lse = LseWriter<Weights>;

    const SfaMergePartials &args;
    int64_t token, head;
    int heads, width;
    float peaks[kBlockHeads], totals[kBlockHeads];

    AICORE void run()
    {
        for (int h = 0; h < heads; ++h) {
            peaks[h] = -kInfinity;
            totals[h] = 0.0f;
        }
        float lse[kBlockHeads];
        for (int64_t shard = 0; shard < args.shards; ++shard) {
            read_lse(shard, lse);
            for (int h = 0; h < heads; ++h) {
                if (lse[h] > peaks[h]) peaks[h] = lse[h];
            }
        }
        SFA_TILE(sum, Sum, heads, width);
        TEXPANDS(sum, 0.0f);
        for (int64_t shard = 0; shard < args.shards; ++shard) {
            read_lse(shard, lse);
            add_part(shard, lse);
        }
        store_out();
        if (args.lse)
            Lse::store(device<float>(args.lse) + token * args.lse_token_stride + head, peaks, totals, heads);
    }

    // Every form of an empty part becomes -inf.
    AICORE void read_lse(int64_t shard, float *lse)
    {
        SFA_TILE(row, PartLse, heads);
        load_row(row, device<float>(args.part_lse) + shard * args.part_lse_shard_stride +
                          token * args.part_lse_token_stride + head);
        SFA_HANDOFF(PIPE_MTE2, PIPE_S);
        for (int h = 0; h < heads; ++h) {
            const float value = SFA_GET(row, h);
            lse[h] = value <= kEmptyLse || value == kInfinity ? -kInfinity : value;
        }
        SFA_HANDOFF(PIPE_S, PIPE_MTE2);
    }

    AICORE void add_part(int64_t shard, const float *lse)
    {
        SFA_TILE(part, Part, heads, width);
        SFA_TILE(wide, Wide, heads, width);
        SFA_TILE(weights, Weights, heads);
        load_block(part,
                   device<T>(args.parts) + shard * args.parts_shard_stride + token * args.parts_token_stride +
                       head * args.parts_head_stride,
                   args.parts_head_stride);
        for (int h = 0; h < heads; ++h) SFA_SET(weights, h, lse[h] == -kInfinity ? 0.0f : lse[h] - peaks[h]);
        SFA_HANDOFF(PIPE_S, PIPE_V);
        TEXP(weights, weights);
        SFA_HANDOFF(PIPE_V, PIPE_S);
        SFA_HANDOFF(PIPE_MTE2, PIPE_V);
        TCVT(wide, part, RoundMode::CAST_NONE);
        SFA_VECTOR_BARRIER();
        SFA_HANDOFF(PIPE_V, PIPE_MTE2);

        for (int h = 0; h < heads; ++h) {
            // Skipped, not weighted by 0: an empty part may hold NaN.
            if (lse[h] == -kInfinity) continue;
            const float weight = SFA_GET(weights, h);
            totals[h] += weight;
            Row<float, kMaxWidth> term(width), sum(width);
            TASSIGN(term, row_of<Wide>(h));
            TASSIGN(sum, row_of<Sum>(h));
            TMULS(term, term, weight);
            SFA_VECTOR_BARRIER();
            TADD(sum, sum, term);
        }
        SFA_VECTOR_BARRIER();
    }

    AICORE void store_out()
    {
        for (int h = 0; h < heads; ++h) {
            if (totals[h] == 0.0f) continue;
            Row<float, kMaxWidth> sum(width);
            TASSIGN(sum, row_of<Sum>(h));
            TMULS(sum, sum, 1.0f / totals[h]);
        }
        SFA_VECTOR_BARRIER();
        SFA_TILE(sum, Sum, heads, width);
        SFA_TILE(out, Out, heads, width);
        TCVT(out, sum, RoundMode::CAST_RINT);
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
        store_block(device<T>(args.out) + token * args.out_token_stride + head * args.out_head_stride, out,
                    args.out_head_stride);
        SFA_HANDOFF(PIPE_MTE3, PIPE_V);
    }

    template <class WideBlock> static AICORE unsigned row_of(int h)
    {
        return WideBlock::begin + h * kMaxWidth * sizeof(float);
    }
};

template <class T>
AICORE inline void merge_partials(const SfaMergePartials &args, int64_t core, int64_t cores)
{
    const int width = args.width;
    const bool blockwise =
        moves_as_block(args.parts_head_stride, width) && moves_as_block(args.out_head_stride, width);
    const HeadBlocks blocks{args.heads, blockwise ? kBlockHeads : 1};
    for (int64_t unit = core; unit < args.tokens * blocks.count(); unit += cores) {
        const int64_t block = unit % blocks.count();
        BlockMerge<T> merge{args, unit / blocks.count(), blocks.first(block), blocks.length(block), width, {},
                            {}};
        merge.run();
    }
}

}  // namespace sfa
