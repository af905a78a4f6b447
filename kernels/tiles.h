// What all kernels share: tiles and their places in the unified buffer (UB), masks, moves to and from device
// memory, and the double-buffered loop.
#pragma once

#include "port.h"

namespace sfa {
using namespace pto;

constexpr float kInfinity = __builtin_inff();
// A tile starts on a multiple of this.
constexpr int kUnitBytes = 32;

template <class T> AICORE inline T least(T a, T b) { return a < b ? a : b; }
template <class T> AICORE inline T within(T value, T low, T high)
{
    return value < low ? low : least(value, high);
}
AICORE inline int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Work is dealt out in turn: a core takes the items `core`, `core + cores` and so on.
struct Share {
    int64_t core, cores;

    AICORE int64_t count(int64_t items) const { return divide_up(items - core, cores); }
    AICORE int64_t item(int64_t turn) const { return core + turn * cores; }
};

template <class T, int Capacity> using Row =
    Tile<TileType::Vec, T, 1, Capacity, BLayout::RowMajor, 1, DYNAMIC>;
template <class T, int Rows, int Columns> using Grid =
    Tile<TileType::Vec, T, Rows, Columns, BLayout::RowMajor, DYNAMIC, DYNAMIC>;
// One bit for each entry of a row.
template <int Entries> using Mask = Row<uint8_t, Entries / 8>;

template <class Type, class... Sizes> AICORE inline Type tile_at(unsigned address, Sizes... valid)
{
    Type tile(valid...);
    TASSIGN(tile, address);
    return tile;
}

// A kernel's UB map is a chain of places, each starting where the one before ends, so none can overlap.
// A place with several copies serves them in turn.
template <class Type_, class Previous, int Copies = 1> struct Place {
    using Type = Type_;
    static constexpr unsigned bytes = Type::Numel * sizeof(typename Type::DType);
    static constexpr unsigned begin = Previous::end;
    static constexpr unsigned end = begin + Copies * bytes;
    static_assert(bytes % kUnitBytes == 0, "UB addresses are multiples of 32 bytes");
    static_assert(end <= 184 * 1024, "the UB from 184 KiB up is PTO's scratch area");

    static AICORE unsigned address(int64_t turn) { return begin + unsigned(turn % Copies) * bytes; }
    template <class... Sizes> static AICORE Type tile(Sizes... valid)
    {
        return tile_at<Type>(begin, valid...);
    }
    static AICORE Type tile_of_turn(int64_t turn, int valid) { return tile_at<Type>(address(turn), valid); }
};

// Every map starts after one unit, in which a selection by mask keeps the mask's address.
struct UbStart {
    static constexpr unsigned end = kUnitBytes;
};

template <class Where> AICORE inline typename Where::Type mask_for(int entries)
{
    return Where::tile((entries + 7) / 8);
}

enum class Bits { Set, Clear };

// Writes `value` over the entries of `row` whose bits in `mask` are as given. Overwrites `spare`.
template <Bits bits, class RowType, class MaskType>
AICORE inline void fill_where(RowType &row, MaskType &mask, typename RowType::DType value, RowType &spare)
{
    auto mask_address = tile_at<Row<uint32_t, 8>>(0, 8);
    RowType &if_set = bits == Bits::Set ? spare : row;
    RowType &if_clear = bits == Bits::Set ? row : spare;
    SFA_STEP(TEXPANDS(spare, value));
    SFA_STEP(TSEL(row, mask, if_set, if_clear, mask_address));
}

// Argument structs are shared with the host, so their pointers carry no address space.
template <class T> AICORE inline __gm__ T *device(const void *address)
{
    return reinterpret_cast<__gm__ T *>(reinterpret_cast<uintptr_t>(address));
}

using RowShape = Shape<1, 1, 1, 1, DYNAMIC>;
template <class T> using DeviceRow = GlobalTensor<T, RowShape, Stride<1, 1, 1, 1, 1>>;

template <class RowType> AICORE inline void load_row(RowType row, __gm__ typename RowType::DType *source)
{
    DeviceRow<typename RowType::DType> tensor(source, RowShape(row.GetValidCol()));
    TLOAD(row, tensor);
}

template <class RowType> AICORE inline void store_row(__gm__ typename RowType::DType *target, RowType row)
{
    DeviceRow<typename RowType::DType> tensor(target, RowShape(row.GetValidCol()));
    TSTORE(tensor, row);
}

using GridShape = Shape<1, 1, 1, DYNAMIC, DYNAMIC>;
using GridStride = Stride<1, 1, 1, DYNAMIC, 1>;

// Rows in device memory, `stride` elements apart.
template <class T> struct DeviceRows {
    __gm__ T *first;
    int rows, columns;
    int64_t stride;
};

enum class Move { Load, Store };

// Moves rows to or from a tile of `GridType` at `address`.
template <Move move, class GridType>
AICORE inline void move_rows(unsigned address, const DeviceRows<typename GridType::DType> &memory)
{
    using T = typename GridType::DType;
    // One move describes the gap between rows in 32 unsigned bits. Other strides take one row at a time.
    const bool at_once = memory.stride >= memory.columns && memory.stride < (1 << 28);
    const int rows = at_once ? memory.rows : 1;
    const GridStride stride(at_once ? int(memory.stride) : memory.columns);
    for (int row = 0; row < memory.rows; row += rows) {
        auto grid = tile_at<GridType>(address + row * GridType::Cols * sizeof(T), rows, memory.columns);
        GlobalTensor<T, GridShape, GridStride> tensor(memory.first + row * memory.stride,
                                                      GridShape(rows, memory.columns), stride);
        if constexpr (move == Move::Load)
            TLOAD(grid, tensor);
        else
            TSTORE(tensor, grid);
    }
}

// With two buffers: lets pipe `user` see the loads so far, and lets the next load reuse the buffer that
// `user` has finished. Call it, start the next load, and only then work on the one before.
template <pipe_t user> AICORE inline void swap_buffers()
{
    SFA_HANDOFF(user, PIPE_MTE2);
    SFA_HANDOFF(PIPE_MTE2, user);
}

// Calls `job.load(turn)` and `job.work(turn)` for each turn. A load travels during the work before it.
template <pipe_t user, class Job> AICORE inline void run_double_buffered(Job &job, int64_t turns)
{
    if (turns == 0) return;
    for (int64_t turn = 0; turn <= turns; ++turn) {
        swap_buffers<user>();
        if (turn < turns) job.load(turn);
        if (turn > 0) job.work(turn - 1);
    }
}

}  // namespace sfa
