// The vendor's attention results to the records that ranks exchange. Values pass through UB untouched.
#pragma once

#include "blocks.h"

namespace sfa {

struct Pack {
    static constexpr int kRows = kBlockTokens * kBlockHeads;
    using Values = Place<ValueRows<int16_t, kRows>, UbStart, 2>;
    using Maxima = Place<Lanes, Values, 2>;
    using Sums = Place<Lanes, Maxima, 2>;
    using Lse = LogSumExp<Sums>;

    const SfaPackPartials &args;
    Share share;
    Blocks blocks;

    AICORE int64_t cut(int64_t first_token, int64_t tokens)
    {
        blocks = Blocks::cut(first_token, tokens, args.groups, args.heads, args.width, kRows, share.cores);
        return share.count(blocks.count());
    }

    AICORE void copy_tokens(int64_t tokens)
    {
        const int64_t turns = cut(0, tokens);
        if (turns == 0) return;
        // The lanes that no load fills are computed too.
        auto statistics = tile_at<Row<float, 4 * kLanes>>(Maxima::begin, 4 * kLanes);
        TEXPANDS(statistics, 1.0f);
        SFA_HANDOFF(PIPE_V, PIPE_MTE2);
        run_double_buffered<PIPE_MTE3>(*this, turns);
    }

    AICORE void clear_tokens(int64_t first_token)
    {
        const int64_t turns = cut(first_token, args.tokens - first_token);
        if (turns == 0) return;
        auto zeros = Values::tile(blocks.size.rows(), blocks.size.columns);
        auto lse = Lse::Result::tile(kLanes);
        SFA_HANDOFF(PIPE_MTE3, PIPE_V);
        TEXPANDS(zeros, int16_t(0));
        TEXPANDS(lse, -kInfinity);
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
        for (int64_t turn = 0; turn < turns; ++turn) {
            const Block block = blocks.at(share.item(turn));
            store_values(Values::begin, block);
            if (needs_lse(block)) store_lse(block);
        }
    }

    AICORE void load(int64_t turn)
    {
        const Block block = blocks.at(share.item(turn));
        const int64_t group_head = block.group * args.heads;
        move_values<Move::Load>(Values::address(turn), block,
                                device<int16_t>(args.source) + group_head * args.width,
                                args.source_heads * args.width, args.width);
        if (!needs_lse(block)) return;
        move_lanes<Move::Load>(Maxima::address(turn), block, device<float>(args.softmax_max) + group_head,
                               args.source_heads);
        move_lanes<Move::Load>(Sums::address(turn), block, device<float>(args.softmax_sum) + group_head,
                               args.source_heads);
    }

    AICORE void work(int64_t turn)
    {
        const Block block = blocks.at(share.item(turn));
        if (needs_lse(block)) {
            // This waits for the last store, and through the storing pipe for this turn's loads.
            SFA_HANDOFF(PIPE_MTE3, PIPE_V);
            Lse::compute(Maxima::tile_of_turn(turn, kLanes), Sums::tile_of_turn(turn, kLanes));
        }
        store_values(Values::address(turn), block);
        if (needs_lse(block)) {
            SFA_HANDOFF(PIPE_V, PIPE_MTE3);
            store_lse(block);
        }
    }

    AICORE bool needs_lse(const Block &block) const { return args.lse && block.has_lse(); }

    AICORE void store_values(unsigned address, const Block &block)
    {
        move_values<Move::Store>(address, block,
                                 device<int16_t>(args.out) + block.group * args.out_group_stride,
                                 args.out_token_stride, args.out_head_stride);
    }

    AICORE void store_lse(const Block &block)
    {
        move_lanes<Move::Store>(Lse::Result::begin, block,
                                device<float>(args.lse) + block.group * args.lse_group_stride,
                                args.lse_token_stride);
    }
};

AICORE inline void pack_partials(const SfaPackPartials &args, int64_t core, int64_t cores)
{
    const int64_t written = args.live_tokens ? *device<int32_t>(args.live_tokens) : args.tokens;
    const int64_t live_tokens = within<int64_t>(written, 0, args.tokens);
    Pack pack{args, {core, cores}, {}};
    pack.copy_tokens(live_tokens);
    pack.clear_tokens(live_tokens);
}

}  // namespace sfa
