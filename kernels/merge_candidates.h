// The exact top-k of all shards' candidates. Each core takes whole tokens.
//
// A token's candidates stream through UB up to three times: to find the lowest winning score, to choose by
// position among those that have it if they tie, and to write the winners in the order of the input.
#pragma once

#include "selection.h"

namespace sfa {

struct CandidateMerge {
    using Locals = Place<IntPiece, UbStart, 2>;
    using Scores = Place<FloatPiece, Locals, 2>;
    using Positions = Place<IntPiece, Scores>;
    using Ranks = Place<IntPiece, Positions>;
    using Spare = Place<IntPiece, Ranks>;
    using Real = Place<FloatPiece, Spare>;
    using Marks = Place<Mask<kPiece>, Real>;
    using Pool = SelectionUb<Marks>;
    using Writer = IndexWriter<Pool>;

    // A candidate with the lowest winning score has the rank -position. These are the ranks of the others.
    static constexpr int32_t kWins = Order<int32_t>::kHighest + 1, kLoses = Order<int32_t>::kLowest;

    enum class Pass { Scores, Ties, Write };

    const SfaMergeCandidates &args;
    int64_t token;
    Writer writer;
    Selection<float, Pool> by_score{};
    Selection<int32_t, Pool> by_position{};
    Pass pass = Pass::Scores;
    // How many more candidates win whose rank equals the floor of `by_position`.
    int repeats = 0;

    AICORE void run()
    {
        by_score.wanted = args.topk;
        stream(Pass::Scores);
        by_score.narrow();
        by_position.wanted = by_score.wanted - by_score.above;
        if (by_position.wanted > 0) {
            stream(Pass::Ties);
            by_position.narrow();
            if (by_position.floor != kLoses) repeats = by_position.wanted - by_position.above;
        } else {
            by_position.floor = Order<int32_t>::kHighest;
        }
        stream(Pass::Write);
        writer.finish();
    }

    AICORE void stream(Pass next)
    {
        pass = next;
        run_double_buffered<PIPE_V>(*this, args.shards * Piece::per_row(args.topk));
    }

    AICORE void load(int64_t turn)
    {
        const Piece piece = Piece::of_turn(turn, args.topk);
        const int64_t locals =
            piece.row * args.candidates_shard_stride + token * args.candidates_token_stride;
        const int64_t scores = piece.row * args.scores_shard_stride + token * args.scores_token_stride;
        load_row(Locals::tile_of_turn(turn, piece.length),
                 device<int32_t>(args.candidates) + locals + piece.first);
        load_row(Scores::tile_of_turn(turn, piece.length), device<float>(args.scores) + scores + piece.first);
    }

    AICORE void work(int64_t turn)
    {
        const Piece piece = Piece::of_turn(turn, args.topk);
        auto locals = Locals::tile_of_turn(turn, piece.length);
        auto scores = Scores::tile_of_turn(turn, piece.length);
        auto positions = Positions::tile(piece.length);
        auto ranks = Ranks::tile(piece.length);
        auto spare = Spare::tile(piece.length);
        auto real = Real::tile(piece.length);
        auto marks = mask_for<Marks>(piece.length);

        if (pass == Pass::Scores) {
            Order<int32_t>::mark_above(marks, locals, -1, spare);
            fill_where<Bits::Clear>(scores, marks, -kInfinity, real);
            by_score.offer(scores);
            return;
        }
        locate(positions, locals, piece.row);
        rank(ranks, positions, locals, scores);
        if (pass == Pass::Ties) {
            by_position.offer(ranks);
            return;
        }
        if (repeats > 0) admit_repeats(ranks);
        Order<int32_t>::mark_above(marks, ranks, by_position.floor, spare);
        writer.append(positions, marks);
    }

    // The global positions. Those of absent candidates mean nothing, and may have wrapped.
    AICORE void locate(IntPiece &positions, IntPiece &locals, int64_t shard)
    {
        const int length = locals.GetValidCol();
        auto spare = Spare::tile(length);
        auto real = Real::tile(length);
        SFA_STEP(TMAXS(locals, locals, -1));
        divide(positions, locals, args.interleave, spare, real);
        SFA_STEP(TMULS(positions, positions, int32_t((args.shards - 1) * args.interleave)));
        SFA_STEP(TADD(positions, positions, locals));
        SFA_STEP(TADDS(positions, positions, int32_t(shard * args.interleave)));
    }

    AICORE void rank(IntPiece &ranks, IntPiece &positions, IntPiece &locals, FloatPiece &scores)
    {
        const int length = locals.GetValidCol();
        auto spare = Spare::tile(length);
        auto marks = mask_for<Marks>(length);
        // A position past int32 is the caller's mistake, but its rank must stay in the selection's range.
        SFA_STEP(TMAXS(ranks, positions, 0));
        TMULS(ranks, ranks, -1);
        // At -inf nothing is lower, and NaN ties with it.
        if (by_score.floor > -kInfinity) {
            TCMPS(marks, scores, by_score.floor, CmpMode::GE);
            fill_where<Bits::Clear>(ranks, marks, kLoses, spare);
        }
        // Higher scores have won, and take no part in the choice among ties.
        TCMPS(marks, scores, by_score.floor, CmpMode::GT);
        fill_where<Bits::Set>(ranks, marks, pass == Pass::Write ? kWins : kLoses, spare);
        TCMPS(marks, locals, -1, CmpMode::EQ);
        fill_where<Bits::Set>(ranks, marks, kLoses, spare);
    }

    // Only a candidate that is listed twice can tie in score and position. No indexer does that, so the
    // scalar unit will do: the earliest copies win.
    AICORE void admit_repeats(IntPiece &ranks)
    {
        SFA_HANDOFF(PIPE_V, PIPE_S);
        for (int i = 0; i < ranks.GetValidCol() && repeats > 0; ++i) {
            if (SFA_GET(ranks, i) != by_position.floor) continue;
            SFA_SET(ranks, i, kWins);
            --repeats;
        }
        SFA_HANDOFF(PIPE_S, PIPE_V);
    }
};

AICORE inline void merge_candidates(const SfaMergeCandidates &args, int64_t core, int64_t cores)
{
    if (core >= args.tokens) return;
    CandidateMerge::Writer::Tail::prepare(args.topk);
    for (int64_t token = core; token < args.tokens; token += cores) {
        __gm__ int32_t *row = device<int32_t>(args.indices) + token * args.indices_stride;
        CandidateMerge merge{args, token, {row, int(args.topk)}};
        merge.run();
    }
}

}  // namespace sfa
