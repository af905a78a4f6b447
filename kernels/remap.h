// Global top-k positions to one shard's local positions. Each core takes whole tokens.
#pragma once

#include "index_rows.h"

namespace sfa {

struct Remap {
    using Positions = Place<IntPiece, UbStart, 2>;
    using Runs = Place<IntPiece, Positions>;
    using Rounds = Place<IntPiece, Runs>;
    using Spare = Place<IntPiece, Rounds>;
    using Real = Place<FloatPiece, Spare>;
    using Owned = Place<Mask<kPiece>, Real>;
    using Writer = IndexWriter<Owned>;

    const SfaRemap &args;
    Share share;
    Writer writer;

    AICORE void load(int64_t turn)
    {
        const Piece piece = Piece::of_turn(turn, args.topk);
        const int64_t offset = share.item(piece.row) * args.positions_stride + piece.first;
        load_row(Positions::tile_of_turn(turn, piece.length), device<int32_t>(args.positions) + offset);
    }

    // A run is `interleave` positions on one shard, and a round is one run of each shard.
    AICORE void work(int64_t turn)
    {
        const Piece piece = Piece::of_turn(turn, args.topk);
        auto positions = Positions::tile_of_turn(turn, piece.length);
        auto runs = Runs::tile(piece.length);
        auto rounds = Rounds::tile(piece.length);
        auto spare = Spare::tile(piece.length);
        auto real = Real::tile(piece.length);
        auto owned = mask_for<Owned>(piece.length);

        SFA_STEP(TMAXS(positions, positions, -1));
        divide(runs, positions, args.interleave, spare, real);
        divide(rounds, runs, args.shards, spare, real);

        // The owner is run - round * shards. With a hole's round raised to 0, its owner is -1.
        SFA_STEP(TMAXS(rounds, rounds, 0));
        SFA_STEP(TMULS(spare, rounds, -int32_t(args.shards)));
        SFA_STEP(TADD(spare, spare, runs));
        TCMPS(owned, spare, int32_t(args.shard), CmpMode::EQ);

        // The local position leaves out the earlier runs of other shards.
        SFA_STEP(TSUB(runs, runs, rounds));
        SFA_STEP(TMULS(runs, runs, int32_t(args.interleave)));
        SFA_STEP(TSUB(positions, positions, runs));

        if (piece.first == 0)
            writer = {device<int32_t>(args.local) + share.item(piece.row) * args.local_stride,
                      int(args.topk)};
        writer.append(positions, owned);
        if (piece.first + piece.length == args.topk) writer.finish();
    }
};

AICORE inline void remap(const SfaRemap &args, int64_t core, int64_t cores)
{
    if (core >= args.tokens) return;
    Remap::Writer::Tail::prepare(args.topk);
    Remap job{args, {core, cores}, {}};
    run_double_buffered<PIPE_V>(job, job.share.count(args.tokens) * Piece::per_row(args.topk));
}

}  // namespace sfa
