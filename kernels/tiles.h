// Tile shapes, their places in the unified buffer (UB), and moves to and from device memory.
#pragma once

#include "port.h"

namespace sfa {
using namespace pto;

// The heads of one block. Their f32 statistics fill one 32-byte unit of UB.
constexpr int kBlockHeads = 8;
constexpr int kMaxTopk = SFA_KERNELS_MAX_TOPK;
constexpr int kMaxWidth = SFA_KERNELS_MAX_WIDTH;

template <class T, int Capacity> using Row =
    Tile<TileType::Vec, T, 1, Capacity, BLayout::RowMajor, 1, DYNAMIC>;
template <class T> using Block =
    Tile<TileType::Vec, T, kBlockHeads, kMaxWidth, BLayout::RowMajor, DYNAMIC, DYNAMIC>;
using IndexRow = Row<int32_t, kMaxTopk>;
using HeadRow = Row<float, kBlockHeads>;

// A kernel's UB map is a chain of places, each starting where the one before ends, so none can overlap.
struct UbStart {
    static constexpr unsigned end = 0;
};

template <class TileType_, class Previous> struct Place {
    using Type = TileType_;
    static constexpr unsigned begin = Previous::end;
    static constexpr unsigned end = begin + Type::Numel * sizeof(typename Type::DType);
    static_assert(begin % 32 == 0, "UB addresses are multiples of 32 bytes");
    static_assert(end <= 184 * 1024, "the UB from 184 KiB up is PTO's scratch area");
};

// Declares the tile `name` at its place, with the given valid size.
#define SFA_TILE(name, place, ...)          \
    typename place::Type name(__VA_ARGS__); \
    TASSIGN(name, place::begin)

// Argument structs are shared with the host, so their pointers carry no address space.
template <class T> AICORE inline __gm__ T *device(const void *address)
{
    return reinterpret_cast<__gm__ T *>(reinterpret_cast<uintptr_t>(address));
}

using RowShape = Shape<1, 1, 1, 1, DYNAMIC>;
template <class T> using DeviceRow = GlobalTensor<T, RowShape, Stride<1, 1, 1, 1, 1>>;

template <class RowType> AICORE inline void load_row(RowType &row, __gm__ typename RowType::DType *source)
{
    DeviceRow<typename RowType::DType> tensor(source, RowShape(row.GetValidCol()));
    TLOAD(row, tensor);
}

template <class RowType> AICORE inline void store_row(__gm__ typename RowType::DType *target, RowType &row)
{
    DeviceRow<typename RowType::DType> tensor(target, RowShape(row.GetValidCol()));
    TSTORE(tensor, row);
}

using BlockShape = Shape<1, 1, 1, DYNAMIC, DYNAMIC>;
using BlockStride = Stride<1, 1, 1, DYNAMIC, 1>;
template <class T> using DeviceBlock = GlobalTensor<T, BlockShape, BlockStride>;

// One move describes the gap between rows in 32 unsigned bits. Other strides take one head at a time.
AICORE inline bool moves_as_block(int64_t head_stride, int64_t width)
{
    return head_stride >= width && head_stride < (1 << 28);
}

template <class T> AICORE inline void load_block(Block<T> &block, __gm__ T *source, int64_t head_stride)
{
    const int rows = block.GetValidRow(), width = block.GetValidCol();
    DeviceBlock<T> tensor(source, BlockShape(rows, width), BlockStride(rows > 1 ? int(head_stride) : width));
    TLOAD(block, tensor);
}

template <class T> AICORE inline void store_block(__gm__ T *target, Block<T> &block, int64_t head_stride)
{
    const int rows = block.GetValidRow(), width = block.GetValidCol();
    DeviceBlock<T> tensor(target, BlockShape(rows, width), BlockStride(rows > 1 ? int(head_stride) : width));
    TSTORE(tensor, block);
}

// Writes index rows: the first `count` entries of the tile at `Valid`, then -1 from a constant tile at
// `Filler`.
template <class Valid, class Filler> struct IndexWriter {
    static AICORE void prepare(int topk)
    {
        SFA_TILE(filler, Filler, topk);
        TEXPANDS(filler, int32_t(-1));
        SFA_HANDOFF(PIPE_V, PIPE_MTE3);
    }

    static AICORE void store(__gm__ int32_t *target, int count, int topk)
    {
        if (count > 0) {
            SFA_TILE(valid, Valid, count);
            store_row(target, valid);
        }
        if (count < topk) {
            SFA_TILE(filler, Filler, topk - count);
            store_row(target + count, filler);
        }
    }
};

// An empty partial result has a log-sum-exp of at most this.
constexpr float kEmptyLse = -1e38f;
constexpr float kInfinity = __builtin_inff();

}  // namespace sfa
