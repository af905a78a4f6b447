// Merges the shards' partial results by log-sum-exp.
//
// For each block, `PartWeights` first turns the log-sum-exps into weights, which tells the parts that are
// worth loading. Those go to `PartSum` in batches. It loads one batch while it adds the one before, also
// across blocks.
#pragma once

#include "blocks.h"

namespace sfa {

constexpr int kMergeRows = 16;
// The weight of an empty part. A weight of 0 passes a NaN on, which only an empty part must not.
constexpr float kSkipped = -1.0f;

// Some of one block's parts.
struct PartBatch {
    static constexpr int kRows = 2 * kMergeRows;

    Block block;
    // The core's count of blocks before this one.
    int64_t block_turn;
    bool ends_block;
    int parts;
    int32_t shards[kRows];
    // For each part, its rows.
    float weights[kRows];

    AICORE bool is_full() const { return (parts + 1) * block.rows() > kRows; }
};

// The weights exp(lse - peak) of up to kShards shards at a time, each shard in its own lanes.
template <class Previous> struct PartWeights {
    static constexpr int kShards = 32;
    using Table = Place<Row<float, kShards * kLanes>, Previous>;
    using Spare = Place<typename Table::Type, Table>;
    using Marks = Place<Mask<kShards * kLanes>, Spare>;
    // A block is still being summed when the next is weighed, so there are two of each.
    using Peak = Place<Lanes, Marks, 2>;
    using Total = Place<Lanes, Peak, 2>;
    static constexpr unsigned end = Total::end;

    const SfaMergePartials &args;

    AICORE int shards_from(int64_t first) const { return least<int64_t>(kShards, args.shards - first); }
    static AICORE Lanes lanes_of(int shard)
    {
        return tile_at<Lanes>(Table::begin + shard * Peak::bytes, kLanes);
    }

    // The lanes that no load fills are computed too.
    AICORE void prepare()
    {
        auto table = Table::tile(shards_from(0) * kLanes);
        TEXPANDS(table, 0.0f);
    }

    AICORE void start_load(const Block &block, int64_t first)
    {
        SFA_HANDOFF(PIPE_S, PIPE_MTE2);
        for (int t = 0; t < block.tokens; ++t) {
            __gm__ float *lse = device<float>(args.part_lse) + first * args.part_lse_shard_stride +
                                (block.token + t) * args.part_lse_token_stride + block.head;
            move_rows<Move::Load, Grid<float, kShards, kLanes>>(
                Table::begin + t * kBlockHeads * sizeof(float),
                {lse, shards_from(first), block.heads, args.part_lse_shard_stride});
        }
    }

    AICORE void load(const Block &block, int64_t first)
    {
        SFA_HANDOFF(PIPE_V, PIPE_MTE2);
        start_load(block, first);
        SFA_HANDOFF(PIPE_MTE2, PIPE_V);
    }

    // Of the forms of an empty part, only +inf would raise the peak.
    AICORE void lower_infinities(int shards)
    {
        auto table = Table::tile(shards * kLanes);
        auto spare = Spare::tile(shards * kLanes);
        auto infinite = mask_for<Marks>(shards * kLanes);
        TCMPS(infinite, table, kInfinity, CmpMode::GE);
        fill_where<Bits::Set>(table, infinite, -kInfinity, spare);
    }

    // The first shards must have been loaded. The peak starts finite, so that no difference is inf - inf.
    AICORE void find_peak(const Block &block, int64_t block_turn)
    {
        auto peak = Peak::tile_of_turn(block_turn, kLanes);
        auto total = Total::tile_of_turn(block_turn, kLanes);
        TEXPANDS(peak, kEmptyLse);
        TEXPANDS(total, 0.0f);
        for (int64_t first = 0; first < args.shards; first += kShards) {
            if (first > 0) load(block, first);
            lower_infinities(shards_from(first));
            for (int shard = 0; shard < shards_from(first); ++shard) {
                auto lse = lanes_of(shard);
                SFA_STEP(TMAX(peak, peak, lse));
            }
        }
    }

    // Turns the table into the weights of the shards from `first` on, for `read`.
    AICORE void weigh(const Block &block, int64_t block_turn, int64_t first)
    {
        const int shards = shards_from(first);
        if (args.shards > kShards) {
            load(block, first);
            lower_infinities(shards);
        }
        auto table = Table::tile(shards * kLanes);
        auto spare = Spare::tile(shards * kLanes);
        auto empty = mask_for<Marks>(shards * kLanes);
        auto peak = Peak::tile_of_turn(block_turn, kLanes);
        auto total = Total::tile_of_turn(block_turn, kLanes);
        SFA_STEP(TCMPS(empty, table, kEmptyLse, CmpMode::LE));
        for (int shard = 0; shard < shards; ++shard) {
            auto lse = lanes_of(shard);
            TSUB(lse, lse, peak);
        }
        SFA_VECTOR_BARRIER();
        SFA_STEP(TEXP(table, table));
        // An empty part adds 0, unless all are empty; then the peak alone says so.
        for (int shard = 0; shard < shards && args.lse; ++shard) {
            auto weights = lanes_of(shard);
            SFA_STEP(TADD(total, total, weights));
        }
        fill_where<Bits::Set>(table, empty, kSkipped, spare);
        SFA_HANDOFF(PIPE_V, PIPE_S);
    }

    // Copies out the weights of a block's rows in one shard of the table. Returns whether any is needed.
    static AICORE bool read(float *weights, const Block &block, int shard)
    {
        auto lanes = lanes_of(shard);
        bool needed = false;
        for (int t = 0; t < block.tokens; ++t) {
            for (int h = 0; h < block.heads; ++h, ++weights) {
                *weights = SFA_GET(lanes, t * kBlockHeads + h);
                needed |= *weights != kSkipped;
            }
        }
        return needed;
    }
};

// A2 and A3 have no bf16 arithmetic, and f16 would lose precision, so sums are f32.
template <class T> struct PartSum {
    using Parts = Place<ValueRows<T, PartBatch::kRows>, UbStart, 2>;
    using Term = Place<ValueRows<float, kMergeRows>, Parts>;
    using Sum = Place<ValueRows<float, kMergeRows>, Term>;
    using Out = Place<ValueRows<T, kMergeRows>, Sum>;
    using Weights = PartWeights<Out>;
    using Lse = LogSumExp<Weights>;

    const SfaMergePartials &args;
    int64_t turn = 0;
    PartBatch batches[2] = {};
    // Of the block that is being summed.
    bool has_sum = false;
    float totals[kMergeRows] = {};

    // The batch to fill before the next `submit`.
    AICORE PartBatch &open(const Block &block, int64_t block_turn)
    {
        PartBatch &batch = batches[turn % 2];
        batch.block = block;
        batch.block_turn = block_turn;
        batch.ends_block = false;
        batch.parts = 0;
        return batch;
    }

    AICORE void submit()
    {
        swap_buffers<PIPE_V>();
        load(turn);
        if (turn > 0) add(turn - 1);
        ++turn;
    }

    AICORE void drain()
    {
        swap_buffers<PIPE_V>();
        add(turn - 1);
    }

    static AICORE unsigned part_address(int64_t batch_turn, const Block &block, int part)
    {
        return Parts::address(batch_turn) + part * block.rows() * kBlockColumns * sizeof(T);
    }

    AICORE void load(int64_t batch_turn)
    {
        const PartBatch &batch = batches[batch_turn % 2];
        for (int part = 0; part < batch.parts; ++part) {
            move_values<Move::Load>(part_address(batch_turn, batch.block, part), batch.block,
                                    device<T>(args.parts) + batch.shards[part] * args.parts_shard_stride,
                                    args.parts_token_stride, args.parts_head_stride);
        }
    }

    AICORE void add(int64_t batch_turn)
    {
        const PartBatch &batch = batches[batch_turn % 2];
        const Block &block = batch.block;
        for (int part = 0; part < batch.parts; ++part) {
            add_part(part_address(batch_turn, block, part), block, batch.weights + part * block.rows());
        }
        if (batch.ends_block) finish(block, batch.block_turn);
    }

    AICORE void add_part(unsigned address, const Block &block, const float *weights)
    {
        // The first term is the sum.
        const unsigned term_address = has_sum ? Term::begin : Sum::begin;
        auto part = tile_at<typename Out::Type>(address, block.rows(), block.columns);
        auto term = tile_at<typename Term::Type>(term_address, block.rows(), block.columns);
        auto sum = Sum::tile(block.rows(), block.columns);
        SFA_STEP(TCVT(term, part, RoundMode::CAST_NONE));
        scale_rows(term_address, block, weights);
        if (has_sum) {
            SFA_STEP(TADD(sum, sum, term));
        }
        has_sum = true;
        for (int row = 0; row < block.rows(); ++row) {
            if (weights[row] != kSkipped) totals[row] += weights[row];
        }
    }

    static AICORE void scale_rows(unsigned address, const Block &block, const float *factors)
    {
        for (int row = 0; row < block.rows(); ++row, address += kBlockColumns * sizeof(float)) {
            auto values = tile_at<Row<float, kBlockColumns>>(address, block.columns);
            if (factors[row] == kSkipped)
                TEXPANDS(values, 0.0f);
            else if (factors[row] != 1.0f)
                TMULS(values, values, factors[row]);
        }
        SFA_VECTOR_BARRIER();
    }

    AICORE void finish(const Block &block, int64_t block_turn)
    {
        float shares[kMergeRows];
        for (int row = 0; row < block.rows(); ++row) {
            shares[row] = totals[row] == 0.0f ? kSkipped : 1.0f / totals[row];
            totals[row] = 0.0f;
        }
        has_sum = false;
        scale_rows(Sum::begin, block, shares);

        const bool needs_lse = args.lse && block.has_lse();
        auto sum = Sum::tile(block.rows(), block.columns);
        auto out = Out::tile(block.rows(), block.columns);
        SFA_HANDOFF(PIPE_MTE3, PIPE_V);
        TCVT(out, sum, RoundMode::CAST_RINT);
        if (needs_lse) {
            Lse::compute(Weights::Peak::tile_of_turn(block_turn, kLanes),
                         Weights::Total::tile_of_turn(block_turn, kLanes));
        }
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
        move_values<Move::Store>(Out::begin, block, device<T>(args.out), args.out_token_stride,
                                 args.out_head_stride);
        if (needs_lse)
            move_lanes<Move::Store>(Lse::Result::begin, block, device<float>(args.lse),
                                    args.lse_token_stride);
    }
};

// Submits a block's parts, but leaves its last batch open. That batch may have no part.
template <class T>
AICORE inline void gather_parts(PartSum<T> &sum, typename PartSum<T>::Weights &weights, const Block &block,
                                int64_t block_turn)
{
    weights.find_peak(block, block_turn);
    PartBatch *batch = &sum.open(block, block_turn);
    for (int64_t first = 0; first < sum.args.shards; first += weights.kShards) {
        weights.weigh(block, block_turn, first);
        for (int shard = 0; shard < weights.shards_from(first); ++shard) {
            float of_rows[kMergeRows];
            if (!weights.read(of_rows, block, shard)) continue;
            if (batch->is_full()) {
                sum.submit();
                batch = &sum.open(block, block_turn);
            }
            for (int row = 0; row < block.rows(); ++row)
                batch->weights[batch->parts * block.rows() + row] = of_rows[row];
            batch->shards[batch->parts++] = int32_t(first + shard);
        }
    }
    batch->ends_block = true;
}

template <class T> AICORE inline void merge_partials(const SfaMergePartials &args, int64_t core,
                                                     int64_t cores)
{
    const Share share{core, cores};
    const Blocks blocks = Blocks::cut(0, args.tokens, 1, args.heads, args.width, kMergeRows, cores);
    const int64_t turns = share.count(blocks.count());
    if (turns == 0) return;

    PartSum<T> sum{args};
    typename PartSum<T>::Weights weights{args};
    Block block = blocks.at(share.item(0));
    weights.prepare();
    weights.load(block, 0);
    for (int64_t turn = 0; turn < turns; ++turn) {
        gather_parts(sum, weights, block, turn);
        if (turn + 1 < turns) {
            // Ahead of this block's last batch, so that the next block is weighed while that batch travels.
            block = blocks.at(share.item(turn + 1));
            weights.start_load(block, 0);
        }
        sum.submit();
    }
    sum.drain();
}

}  // namespace sfa
