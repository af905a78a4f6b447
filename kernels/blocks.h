// How partial attention results are cut into blocks for the cores, and their log-sum-exp.
//
// A row is one head of one token. In UB a block's rows lie token after token. Its statistics take one lane
// each, and every token starts on a multiple of kBlockHeads lanes; the lanes between hold junk that is never
// stored.
#pragma once

#include "tiles.h"

namespace sfa {

constexpr int kBlockTokens = 4, kBlockHeads = 16, kBlockColumns = 512;
constexpr int kLanes = kBlockTokens * kBlockHeads;
// An empty partial result has a log-sum-exp of at most this.
constexpr float kEmptyLse = -1e38f;

template <class T, int Rows> using ValueRows = Grid<T, Rows, kBlockColumns>;
using Lanes = Row<float, kLanes>;

struct Block {
    int64_t token, group, head;
    int column;
    int tokens, heads, columns;

    AICORE int rows() const { return tokens * heads; }
    // Of the blocks that share their rows, one stores the log-sum-exp.
    AICORE bool has_lse() const { return column == 0; }
};

// The blocks of the tokens from `first_token` on: as large as fit, but small enough to give every core one.
struct Blocks {
    static constexpr int kLeastColumns = 128;

    int64_t first_token, tokens, groups, heads, width;
    Block size;

    static AICORE Blocks cut(int64_t first_token, int64_t tokens, int64_t groups, int64_t heads,
                             int64_t width, int most_rows, int64_t cores)
    {
        const int64_t rows = tokens * groups * heads;
        Block size{};
        size.columns = kBlockColumns;
        while (size.columns > kLeastColumns && rows * divide_up(width, size.columns / 2) <= cores)
            size.columns /= 2;
        const int64_t rows_each = within<int64_t>(divide_up(rows, cores), 1, most_rows);
        size.heads = least(least<int64_t>(heads, kBlockHeads), rows_each);
        size.tokens = least<int64_t>(kBlockTokens, rows_each / size.heads);
        return {first_token, tokens, groups, heads, width, size};
    }

    AICORE int64_t count() const
    {
        return divide_up(tokens, size.tokens) * groups * divide_up(heads, size.heads) *
               divide_up(width, size.columns);
    }

    AICORE Block at(int64_t index) const
    {
        Block block{};
        block.column = take_digit(index, divide_up(width, size.columns)) * size.columns;
        block.head = take_digit(index, divide_up(heads, size.heads)) * size.heads;
        block.group = take_digit(index, groups);
        block.token = first_token + index * size.tokens;
        block.columns = least<int64_t>(size.columns, width - block.column);
        block.heads = least<int64_t>(size.heads, heads - block.head);
        block.tokens = least<int64_t>(size.tokens, first_token + tokens - block.token);
        return block;
    }

    static AICORE int64_t take_digit(int64_t &number, int64_t base)
    {
        const int64_t digit = number % base;
        number /= base;
        return digit;
    }
};

// Moves a block's values. `array` is the start of its group's [tokens,heads,width].
template <Move move, class T>
AICORE inline void move_values(unsigned address, const Block &block, __gm__ T *array, int64_t token_stride,
                               int64_t head_stride)
{
    for (int t = 0; t < block.tokens; ++t) {
        __gm__ T *first = array + (block.token + t) * token_stride + block.head * head_stride + block.column;
        move_rows<move, ValueRows<T, kBlockHeads>>(address + t * block.heads * kBlockColumns * sizeof(T),
                                                   {first, block.heads, block.columns, head_stride});
    }
}

// Moves one statistic of a block. `array` is the start of its group's [tokens,heads].
template <Move move>
AICORE inline void move_lanes(unsigned address, const Block &block, __gm__ float *array, int64_t token_stride)
{
    __gm__ float *first = array + block.token * token_stride + block.head;
    move_rows<move, Grid<float, kBlockTokens, kBlockHeads>>(address,
                                                            {first, block.tokens, block.heads, token_stride});
}

template <class Previous> struct LogSumExp {
    using Result = Place<Lanes, Previous>;
    using Spare = Place<Lanes, Result>;
    using Marks = Place<Mask<8 * kUnitBytes>, Spare>;
    static constexpr unsigned end = Marks::end;

    // Result = peak + ln(total), or -inf if that means empty. A NaN in either stays.
    static AICORE void compute(Lanes peak, Lanes total)
    {
        auto result = Result::tile(kLanes);
        auto spare = Spare::tile(kLanes);
        auto marks = mask_for<Marks>(kLanes);
        SFA_STEP(TLOG(result, total));
        SFA_STEP(TADD(result, result, peak));
        TCMPS(marks, result, kEmptyLse, CmpMode::LE);
        fill_where<Bits::Set>(result, marks, -kInfinity, spare);
        // A merge would take +inf for empty, and so hide the overflow.
        TCMPS(marks, result, kInfinity, CmpMode::GE);
        fill_where<Bits::Set>(result, marks, __builtin_nanf(""), spare);
    }
};

}  // namespace sfa
