// Kernels that write top-k rows from one source. Each core takes whole tokens.
#pragma once

#include "tiles.h"

namespace sfa {

struct ListUb {
    using Ramp = Place<IndexRow, UbStart>;
    using Filler = Place<IndexRow, Ramp>;
};

AICORE inline void list_visible(const SfaListVisible &args, int64_t core, int64_t cores)
{
    using Writer = IndexWriter<ListUb::Ramp, ListUb::Filler>;
    if (core >= args.tokens) return;
    const int topk = args.topk;
    Writer::prepare(topk);
    SFA_TILE(ramp, ListUb::Ramp, topk);
    for (int i = 0; i < topk; ++i) SFA_SET(ramp, i, i);
    SFA_HANDOFF(PIPE_S, PIPE_MTE3);

    for (int64_t token = core; token < args.tokens; token += cores) {
        const int32_t count = device<int32_t>(args.counts)[token];
        const int listed = count < 0 ? 0 : count < topk ? count : topk;
        Writer::store(device<int32_t>(args.indices) + token * args.indices_stride, listed, topk);
    }
}

struct RemapUb {
    using Positions = Place<IndexRow, UbStart>;
    using Kept = Place<IndexRow, Positions>;
    using Filler = Place<IndexRow, Kept>;
};

// The vector unit has no integer division, so the scalar unit does the work.
AICORE inline void remap(const SfaRemap &args, int64_t core, int64_t cores)
{
    using Writer = IndexWriter<RemapUb::Kept, RemapUb::Filler>;
    if (core >= args.tokens) return;
    const int topk = args.topk;
    const uint32_t shard = args.shard, shards = args.shards, interleave = args.interleave;
    Writer::prepare(topk);
    SFA_TILE(positions, RemapUb::Positions, topk);
    SFA_TILE(kept, RemapUb::Kept, topk);

    for (int64_t token = core; token < args.tokens; token += cores) {
        load_row(positions, device<int32_t>(args.positions) + token * args.positions_stride);
        SFA_HANDOFF(PIPE_MTE2, PIPE_S);
        int count = 0;
        for (int i = 0; i < topk; ++i) {
            const int32_t position = SFA_GET(positions, i);
            if (position < 0) continue;
            const uint32_t run = uint32_t(position) / interleave, round = run / shards;
            if (run - round * shards != shard) continue;
            SFA_SET(kept, count, position - int32_t((run - round) * interleave));
            ++count;
        }
        SFA_HANDOFF(PIPE_S, PIPE_MTE2);
        SFA_HANDOFF(PIPE_S, PIPE_MTE3);
        Writer::store(device<int32_t>(args.local) + token * args.local_stride, count, topk);
        SFA_HANDOFF(PIPE_MTE3, PIPE_S);
    }
}

}  // namespace sfa
