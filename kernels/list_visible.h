// The selection of a query that sees at most K keys. Each row is stored from two constant tiles.
#pragma once

#include "index_rows.h"

namespace sfa {

struct ListVisible {
    static constexpr int kBatch = 256;
    using Ramp = Place<Row<int32_t, SFA_KERNELS_MAX_TOPK>, UbStart>;
    using Counts = Place<Row<int32_t, kBatch>, Ramp>;
    using Tail = Padding<Counts>;

    // Writes 0, 1, 2 and so on: one unit by hand, then twice as many with each addition.
    static AICORE void prepare_ramp(int topk)
    {
        constexpr int kSeed = kUnitBytes / sizeof(int32_t);
        auto seed = Ramp::tile(kSeed);
        for (int i = 0; i < kSeed; ++i) SFA_SET(seed, i, i);
        SFA_HANDOFF(PIPE_S, PIPE_V);
        for (int done = kSeed; done < topk; done *= 2) {
            auto lower = Ramp::tile(done);
            auto upper = tile_at<Ramp::Type>(Ramp::begin + done * sizeof(int32_t), done);
            SFA_STEP(TADDS(upper, lower, done));
        }
    }

    static AICORE void write_batch(const SfaListVisible &args, int64_t first, int tokens)
    {
        const int topk = args.topk;
        auto counts = Counts::tile(tokens);
        load_row(counts, device<int32_t>(args.counts) + first);
        SFA_HANDOFF(PIPE_MTE2, PIPE_S);
        for (int i = 0; i < tokens; ++i) {
            __gm__ int32_t *row = device<int32_t>(args.indices) + (first + i) * args.indices_stride;
            const int listed = within(SFA_GET(counts, i), 0, topk);
            if (listed > 0) store_row(row, Ramp::tile(listed));
            Tail::store(row, listed, topk);
        }
        SFA_HANDOFF(PIPE_S, PIPE_MTE2);
    }
};

// Each core takes consecutive tokens, so that one load brings their counts.
AICORE inline void list_visible(const SfaListVisible &args, int64_t core, int64_t cores)
{
    const int64_t begin = args.tokens * core / cores;
    const int64_t end = args.tokens * (core + 1) / cores;
    if (begin == end) return;
    ListVisible::prepare_ramp(args.topk);
    // This hands the ramp to the storing pipe too.
    ListVisible::Tail::prepare(args.topk);
    for (int64_t first = begin; first < end; first += ListVisible::kBatch) {
        ListVisible::write_batch(args, first, least<int64_t>(end - first, ListVisible::kBatch));
    }
}

}  // namespace sfa
