// Finds where the largest keys of a stream end, by bisection: compare with a pivot, compact, read the count.
//
// The vector unit's sort is of no use here: it takes only floats, leaves ties open, and costs a pass over
// every key for each factor of four.
#pragma once

#include "index_rows.h"

namespace sfa {

// The keys of a type, numbered in order. `kLowest` is never selected, so it stands for no key.
template <class Key> struct Order;

template <> struct Order<float> {
    static constexpr float kLowest = -kInfinity, kHighest = kInfinity;

    union Number {
        float real;
        int32_t bits;
    };

    static AICORE int64_t number(float key)
    {
        Number number;
        number.real = key;
        return number.bits < 0 ? int64_t(INT32_MIN) - number.bits : number.bits;
    }

    static AICORE float key(int64_t ordinal)
    {
        Number number;
        number.bits = int32_t(ordinal < 0 ? int64_t(INT32_MIN) - ordinal : ordinal);
        return number.real;
    }

    // NaN is above nothing.
    template <class MaskType, class RowType>
    static AICORE void mark_above(MaskType &mask, RowType &keys, float pivot, RowType &)
    {
        SFA_STEP(TCMPS(mask, keys, pivot, CmpMode::GT));
    }
};

template <> struct Order<int32_t> {
    static constexpr int32_t kLowest = INT32_MIN, kHighest = 0;

    static AICORE int64_t number(int32_t key) { return key; }
    static AICORE int32_t key(int64_t ordinal) { return int32_t(ordinal); }

    // A2 and A3 compare integers only for equality.
    template <class MaskType, class RowType>
    static AICORE void mark_above(MaskType &mask, RowType &keys, int32_t pivot, RowType &spare)
    {
        SFA_STEP(TMINS(spare, keys, pivot + 1));
        SFA_STEP(TCMPS(mask, spare, pivot + 1, CmpMode::EQ));
    }
};

template <class Previous> struct SelectionUb {
    static constexpr int kCapacity = SFA_KERNELS_MAX_TOPK + 2 * kPiece;
    // The held keys, and the target of their next compaction.
    using Held = Place<Row<int32_t, kCapacity>, Previous, 2>;
    using Marks = Place<Mask<kCapacity>, Held>;
    static constexpr unsigned end = Marks::end;
};

// Offer all keys, then call `narrow`. The `wanted` largest are then the `above` keys that exceed `floor`, and
// for the rest keys that equal it. UB holds only the keys above the floor, so the stream may have any length.
template <class Key, class Ub> struct Selection {
    using Keys = Order<Key>;
    using PieceRow = Row<Key, kPiece>;
    using HeldRow = Row<Key, Ub::kCapacity>;
    static constexpr int kUnitKeys = kUnitBytes / sizeof(Key);

    int wanted;
    Key floor = Keys::kLowest;
    int above = 0;
    // The entries in use, which include the padding between pieces, and the copy of `Held` that has them.
    int used = 0;
    int side = 0;

    AICORE void offer(PieceRow &keys)
    {
        const int length = keys.GetValidCol();
        if (divide_up(used, kUnitKeys) * kUnitKeys + length > Ub::kCapacity) make_room();
        pad_to_unit();
        auto marks = mask_for<typename Ub::Marks>(length);
        auto target = tile_at<PieceRow>(Ub::Held::address(side) + used * sizeof(Key), length);
        Keys::mark_above(marks, keys, floor, target);
        const int count = compact(target, keys, marks);
        above += count;
        used += count;
    }

    // Raises the floor until at most `wanted` keys exceed it.
    AICORE void narrow()
    {
        int64_t low = Keys::number(floor);
        int64_t high = Keys::number(Keys::kHighest);
        while (above > wanted && low < high) {
            const int64_t middle = low + (high - low + 1) / 2;
            const int count = sift(Keys::key(middle));
            // Too few exceed `high` and too many its neighbour, so the last wanted key equals it.
            if (count >= wanted || middle == high) {
                adopt(Keys::key(middle), count);
                low = middle;
            } else {
                high = middle;
            }
        }
    }

    // Copies the held keys above `pivot` to the other side, and counts them.
    AICORE int sift(Key pivot)
    {
        auto held = tile_at<HeldRow>(Ub::Held::address(side), used);
        auto other = tile_at<HeldRow>(Ub::Held::address(side + 1), used);
        auto marks = mask_for<typename Ub::Marks>(used);
        Keys::mark_above(marks, held, pivot, other);
        return compact(other, held, marks);
    }

    AICORE void adopt(Key pivot, int count)
    {
        floor = pivot;
        above = count;
        used = count;
        side = 1 - side;
    }

    AICORE void make_room()
    {
        narrow();
        if (used > above) adopt(floor, sift(floor));
    }

    // A compaction starts on a whole unit.
    AICORE void pad_to_unit()
    {
        if (used % kUnitKeys == 0) return;
        auto held = tile_at<HeldRow>(Ub::Held::address(side), Ub::kCapacity);
        for (; used % kUnitKeys != 0; ++used) SFA_SET(held, used, Keys::kLowest);
        SFA_HANDOFF(PIPE_S, PIPE_V);
    }
};

}  // namespace sfa
