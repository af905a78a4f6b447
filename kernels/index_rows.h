// Top-k rows on the vector unit. A row passes through UB in pieces, so that its length does not matter.
#pragma once

#include "tiles.h"

namespace sfa {

constexpr int kPiece = 2048;
using IntPiece = Row<int32_t, kPiece>;
using FloatPiece = Row<float, kPiece>;

// The piece that a loop over the pieces of consecutive rows visits at `turn`.
struct Piece {
    int64_t row;
    int first, length;

    static AICORE int per_row(int topk) { return (topk + kPiece - 1) / kPiece; }

    static AICORE Piece of_turn(int64_t turn, int topk)
    {
        const int first = int(turn % per_row(topk)) * kPiece;
        return {turn / per_row(topk), first, least(kPiece, topk - first)};
    }
};

// quotient = floor(x / divisor), exactly, for x >= -1 and divisor <= 2^24. Overwrites `spare` and `real`.
//
// The vector unit divides no integers. The reciprocal is made too small by more than all roundings add, so
// the first estimate is never too large, and leaves a remainder r below divisor + 2048. The rest of the
// quotient is ceil((r - divisor + 1) / divisor), whose numerator is negative or so small that the error
// cannot matter.
AICORE inline void divide(IntPiece &quotient, IntPiece &x, int32_t divisor, IntPiece &spare, FloatPiece &real)
{
    if (divisor == 1) {
        SFA_STEP(TADDS(quotient, x, 0));
        return;
    }
    const float reciprocal = (1.0f - 1.0f / (1 << 21)) / float(divisor);
    SFA_STEP(TCVT(real, x, RoundMode::CAST_RINT));
    SFA_STEP(TMULS(real, real, reciprocal));
    SFA_STEP(TCVT(quotient, real, RoundMode::CAST_FLOOR));

    SFA_STEP(TMULS(spare, quotient, -divisor));
    SFA_STEP(TADD(spare, spare, x));
    SFA_STEP(TADDS(spare, spare, 1 - divisor));
    SFA_STEP(TCVT(real, spare, RoundMode::CAST_RINT));
    SFA_STEP(TMULS(real, real, reciprocal));
    SFA_STEP(TCVT(spare, real, RoundMode::CAST_CEIL));
    SFA_STEP(TADD(quotient, quotient, spare));
}

// Packs the entries of `from` that `mask` marks to the front of `to`, in order, and returns their number.
// What follows them in `to` is undefined.
template <class RowType, class MaskType> AICORE inline int compact(RowType &to, RowType &from, MaskType &mask)
{
    SFA_STEP(SFA_COMPACT(to, from, mask));
    SFA_HANDOFF(PIPE_V, PIPE_S);
    return SFA_COMPACTED();
}

// Stores the -1 that ends an index row.
template <class Previous> struct Padding {
    using Holes = Place<IntPiece, Previous>;
    static constexpr unsigned end = Holes::end;

    static AICORE void prepare(int topk)
    {
        auto holes = Holes::tile(least(topk, kPiece));
        TEXPANDS(holes, int32_t(-1));
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
    }

    static AICORE void store(__gm__ int32_t *row, int filled, int topk)
    {
        for (; filled < topk; filled += kPiece)
            store_row(row + filled, Holes::tile(least(topk - filled, kPiece)));
    }
};

// Writes one index row from the marked entries of its pieces.
template <class Previous> struct IndexWriter {
    using Tail = Padding<Previous>;
    using Kept = Place<IntPiece, Tail>;
    static constexpr unsigned end = Kept::end;

    __gm__ int32_t *row;
    int topk;
    int filled = 0;

    template <class MaskType> AICORE void append(IntPiece &entries, MaskType &mask)
    {
        auto kept = Kept::tile(entries.GetValidCol());
        SFA_HANDOFF(PIPE_MTE3, PIPE_V);
        const int count = least(compact(kept, entries, mask), topk - filled);
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
        if (count > 0) store_row(row + filled, Kept::tile(count));
        filled += count;
    }

    AICORE void finish() { Tail::store(row, filled, topk); }
};

}  // namespace sfa
