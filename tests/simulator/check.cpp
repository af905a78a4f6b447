// Runs the launchers on seeded random cases and compares them with the formulas of csrc/sfa_kernels.h in
// float64. Exit status: 0 all agree, 1 a wrong result, 2 the pipe checker found a race.
//
// It prints a digest of the outputs that two builds must share bit for bit. `check released` leaves out the
// cases that the released kernels got wrong.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdfloat>
#include <string_view>

#include "cases.h"
#include "sfa_kernels.h"

namespace {

template <class Args> void run(int32_t (*launcher)(void *, uint32_t, const Args *), Args args)
{
    const int32_t status = launcher(nullptr, one_of({1, 1, 3, 48}), &args);
    if (status == 2) std::exit(2);
    EXPECT(status == SFA_KERNELS_OK);

    EXPECT(launcher(nullptr, 0, &args) == SFA_KERNELS_REFUSED);
    EXPECT(launcher(nullptr, 1, nullptr) == SFA_KERNELS_REFUSED);
    Args too_wide = args;
    if constexpr (requires { args.topk; })
        too_wide.topk = SFA_KERNELS_MAX_TOPK + 1;
    else
        too_wide.width = SFA_KERNELS_MAX_WIDTH + 1;
    EXPECT(launcher(nullptr, 1, &too_wide) == SFA_KERNELS_REFUSED);
    Args blank{};
    EXPECT(launcher(nullptr, 1, &blank) == SFA_KERNELS_OK);
    blank.tokens = 1;
    EXPECT(launcher(nullptr, 1, &blank) == SFA_KERNELS_REFUSED);
}

size_t digest;

template <class T> void add_to_digest(const Array<T> &array)
{
    const std::string_view bytes(reinterpret_cast<const char *>(array.storage.data()),
                                 array.storage.size() * sizeof(T));
    digest = digest * 31 + std::hash<std::string_view>()(bytes);
}

int64_t any_topk()
{
    return one_of<int64_t>(
        {1, 2, 7, 33, 64, 300, 2048, 2049, between(1, SFA_KERNELS_MAX_TOPK), SFA_KERNELS_MAX_TOPK});
}

int64_t any_width() { return one_of<int64_t>({1, 16, 37, 512, between(1, 1024), SFA_KERNELS_MAX_WIDTH}); }

int64_t any_count()
{
    return one_of<int64_t>({1, 2, 3, 128, between(1, 100), between(1, 5000),
                            between(1, SFA_KERNELS_MAX_COUNT), SFA_KERNELS_MAX_COUNT - 1,
                            SFA_KERNELS_MAX_COUNT});
}

// From 0 to `most`, and often at an end, where an inexact division would show.
int64_t up_to(int64_t most) { return one_of<int64_t>({0, most, between(0, most), between(0, most)}); }

bool is_close(double actual, double expected, double tolerance)
{
    return std::isnan(expected) ? std::isnan(actual)
                                : actual == expected || std::abs(actual - expected) <= tolerance;
}

// A few roundings in f32.
bool is_close_lse(float actual, double expected)
{
    return is_close(actual, expected, std::isinf(expected) ? 0 : 1e-6 + 2e-7 * std::abs(expected));
}

void expect_row(Array<int32_t> &rows, int64_t token, std::vector<int32_t> expected, int64_t topk)
{
    expected.resize(topk, -1);
    for (int64_t i = 0; i < topk; ++i) EXPECT(rows(token, i) == expected[i]);
}

// Builds positions from their round, shard and offset, so that no expected value needs a division.
struct Dealer {
    int64_t shards, interleave;
    // No position exceeds this.
    int64_t limit = one_of<int64_t>({1 << 16, 1 << 25, INT32_MAX, INT32_MAX});

    struct Position {
        int32_t global, local;
    };

    bool reaches(int64_t shard) const { return shard * interleave <= limit; }
    int64_t any_shard() const { return up_to(std::min(shards - 1, limit / interleave)); }

    Position any_on(int64_t shard) const
    {
        const int64_t round = up_to((limit - shard * interleave) / (shards * interleave));
        const int64_t start = (round * shards + shard) * interleave;
        const int64_t offset = up_to(std::min(interleave - 1, limit - start));
        return {int32_t(start + offset), int32_t(round * interleave + offset)};
    }
};

void check_list_visible()
{
    const int64_t topk = any_topk();
    const int64_t tokens = between(1, topk > 64 ? 9 : 900);
    auto indices = output<int32_t>({tokens, topk});
    Array<int32_t> counts({tokens});
    for (int64_t t = 0; t < tokens; ++t)
        counts(t) = one_of<int64_t>({-3, 0, topk, INT32_MAX, between(0, topk)});
    run(sfa_launch_list_visible, {indices.data(), counts.data(), tokens, topk, indices.strides[0]});
    for (int64_t t = 0; t < tokens; ++t) {
        for (int64_t i = 0; i < topk; ++i) EXPECT(indices(t, i) == (i < counts(t) ? i : -1));
    }
    EXPECT(indices.gaps_are_intact());
    add_to_digest(indices);
}

void check_remap()
{
    const int64_t tokens = between(1, 7);
    const int64_t topk = any_topk();
    const Dealer dealer{any_count(), any_count()};
    const int64_t shard = between(0, 9) ? dealer.any_shard() : dealer.shards - 1;
    auto local = output<int32_t>({tokens, topk});
    Array<int32_t> positions({tokens, topk});
    std::vector<std::vector<int32_t>> expected(tokens);
    for (int64_t t = 0; t < tokens; ++t) {
        const int holes = one_of({0, 0, 3, 10});
        const int owned = dealer.reaches(shard) ? one_of({0, 3, 10}) : 0;
        for (int64_t i = 0; i < topk; ++i) {
            if (between(0, 9) < holes) {
                positions(t, i) = one_of<int64_t>({-1, INT32_MIN, between(INT32_MIN, -1)});
                continue;
            }
            const int64_t owner = between(0, 9) < owned ? shard : dealer.any_shard();
            const auto position = dealer.any_on(owner);
            positions(t, i) = position.global;
            if (owner == shard) expected[t].push_back(position.local);
        }
    }
    run(sfa_launch_remap, {local.data(), positions.data(), tokens, topk, local.strides[0],
                           positions.strides[0], shard, dealer.shards, dealer.interleave});
    for (int64_t t = 0; t < tokens; ++t) expect_row(local, t, expected[t], topk);
    EXPECT(local.gaps_are_intact());
    add_to_digest(local);
}

float any_score(int style)
{
    if (style == 0) return uniform(-50, 50);
    if (style == 1) return std::bit_cast<float>(uint32_t(0x3f800000 + between(0, 600)));
    if (style == 2) return one_of({0.0f, -0.0f});
    if (style == 3) return one_of({kNan, -kNan, -kInf});
    if (style == 4) return std::bit_cast<float>(uint32_t(generator()));
    if (style == 5)
        return one_of({kInf, std::numeric_limits<float>::max(), std::numeric_limits<float>::lowest()});
    return one_of({0.0f, -0.0f, kNan, -kInf, kInf, 1.0f, -1.0f, 1e-42f, -1e-42f});
}

// The winners among (negated score, position) pairs, in their order. Of equals, the first wins.
std::vector<int32_t> winners(const std::vector<std::pair<float, int32_t>> &candidates, size_t topk)
{
    std::vector<size_t> order(candidates.size());
    std::ranges::iota(order, 0);
    std::ranges::stable_sort(order, {}, [&](size_t i) { return candidates[i]; });
    order.resize(std::min(order.size(), topk));
    std::ranges::sort(order);
    std::vector<int32_t> positions;
    for (const size_t i : order) positions.push_back(candidates[i].second);
    return positions;
}

void check_merge_candidates()
{
    const int64_t tokens = between(1, 3);
    const int64_t topk = any_topk();
    // Often more candidates than UB holds, and with many short rows, more padding too.
    const int64_t shards = one_of<int64_t>({1, 2, 3, between(1, std::min<int64_t>(3000, 40000 / topk))});
    const Dealer dealer{shards, any_count()};
    auto indices = output<int32_t>({tokens, topk});
    Array<int32_t> candidates({shards, tokens, topk});
    Array<float> scores({shards, tokens, topk});
    std::vector<std::vector<int32_t>> expected(tokens);
    for (int64_t t = 0; t < tokens; ++t) {
        const int style = between(0, 6);
        const int holes = one_of({0, 0, 0, 3, 9, 10});
        // With scores that rise from shard to shard, nothing can be dropped early.
        const float rise = one_of({0, 0, 100});
        std::vector<std::pair<float, int32_t>> present;
        for (int64_t s = 0; s < shards; ++s) {
            for (int64_t i = 0; i < topk; ++i) {
                const float score = rise ? any_score(style) + rise * s : any_score(style);
                scores(s, t, i) = score;
                if (between(0, 9) < holes || !dealer.reaches(s)) {
                    candidates(s, t, i) = one_of({-1, -1, -7, INT32_MIN});
                    continue;
                }
                const auto position = dealer.any_on(s);
                candidates(s, t, i) = position.local;
                present.emplace_back(std::isnan(score) ? kInf : -score, position.global);
            }
        }
        expected[t] = winners(present, topk);
    }
    const SfaMergeCandidates args{indices.data(),
                                  candidates.data(),
                                  scores.data(),
                                  shards,
                                  tokens,
                                  topk,
                                  dealer.interleave,
                                  indices.strides[0],
                                  candidates.strides[0],
                                  candidates.strides[1],
                                  scores.strides[0],
                                  scores.strides[1]};
    run(sfa_launch_merge_candidates, args);
    for (int64_t t = 0; t < tokens; ++t) expect_row(indices, t, expected[t], topk);
    EXPECT(indices.gaps_are_intact());
    add_to_digest(indices);

    // Positions past int32 have no right answer, but the kernel must end and keep within its rows.
    if (between(0, 3) > 0) return;
    std::ranges::generate(candidates.storage, std::ref(generator));
    run(sfa_launch_merge_candidates, args);
    EXPECT(indices.gaps_are_intact());
}

// One candidate a shard: all of them win, but with their padding they are more than UB holds.
void check_merge_of_sparse_shards()
{
    constexpr int64_t kShards = 1700, kTopk = 2048;
    std::vector<int32_t> shared_row(kTopk, -1);
    shared_row[7] = 1;
    const std::vector<float> scores(kTopk, 0.5f);
    auto indices = output<int32_t>({1, kTopk});
    run(sfa_launch_merge_candidates,
        {indices.data(), shared_row.data(), scores.data(), kShards, 1, kTopk, 1, kTopk, 0, 0, 0, 0});
    std::vector<int32_t> second_round(kShards);
    std::ranges::iota(second_round, kShards);
    expect_row(indices, 0, second_round, kTopk);
}

void check_pack_partials()
{
    const int64_t groups = between(1, 3);
    const int64_t heads = one_of({1, 3, 8, 21, 32});
    const int64_t width = any_width();
    const int64_t tokens = between(1, heads * width > 2000 ? 5 : 19);
    const int64_t source_heads = groups * heads + one_of({0, 5});
    const bool has_lse = between(0, 2), has_live = between(0, 1);
    const int32_t live = has_live ? between(-1, tokens + 1) : tokens;
    auto out = output<uint16_t>({tokens, groups, heads, width});
    auto lse = output<float>({tokens, groups, heads});
    Array<uint16_t> source({tokens, source_heads, width}, 0xFF, true);
    Array<float> max({tokens, source_heads}, 0xFF, true), sum({tokens, source_heads}, 0xFF, true);
    for (int64_t t = 0; t < std::min<int64_t>(live, tokens); ++t) {
        for (int64_t n = 0; n < groups * heads; ++n) {
            for (int64_t d = 0; d < width; ++d) source(t, n, d) = generator();
            using Pair = std::pair<float, float>;
            const Pair filled{uniform(-200, 200), uniform(1, 2048)};
            std::tie(max(t, n), sum(t, n)) = one_of<Pair>(
                {filled, filled, {0, 0}, {-2e38f, 17}, {-1e38f, 9}, {-kInf, 0}, {0, 1}, {kNan, kNan}});
        }
    }
    run(sfa_launch_pack_partials,
        {out.data(), has_lse ? lse.data() : nullptr, source.data(), has_lse ? max.data() : nullptr,
         has_lse ? sum.data() : nullptr, has_live ? &live : nullptr, tokens, groups, heads, width,
         source_heads, out.strides[0], out.strides[1], out.strides[2], lse.strides[0], lse.strides[1]});
    for (int64_t t = 0; t < tokens; ++t) {
        for (int64_t n = 0; n < groups * heads; ++n) {
            for (int64_t d = 0; d < width; ++d)
                EXPECT(out(t, n / heads, n % heads, d) == (t < live ? source(t, n, d) : 0));
            const double expected =
                t >= live || max(t, n) <= -1e38f ? -kInf : max(t, n) + std::log(double(sum(t, n)));
            if (has_lse) EXPECT(is_close_lse(lse(t, n / heads, n % heads), expected));
        }
    }
    EXPECT(out.gaps_are_intact() && lse.gaps_are_intact());
    add_to_digest(out);
    add_to_digest(lse);
}

// Shard 0 is healthy or empty, and the softmax of shard 1 has failed. That must survive the pack and merge.
void check_failed_softmax_shows()
{
    using Statistics = std::pair<float, float>;
    const Statistics failures[] = {{kNan, kNan}, {kNan, 0}, {-2e38f, kNan}, {-kInf, kNan},
                                   {kInf, kNan}, {kInf, 1}, {kInf, 0},      {3, kInf}};
    for (const Statistics &failed : failures) {
        for (const Statistics &other : {Statistics{5, 2}, Statistics{0, 0}, Statistics{-2e38f, 17}}) {
            const float max[] = {other.first, failed.first};
            const float sum[] = {other.second, failed.second};
            const std::bfloat16_t source[2] = {};
            std::bfloat16_t parts[2], out;
            float part_lse[2], lse;
            run(sfa_launch_pack_partials,
                {parts, part_lse, source, max, sum, nullptr, 1, 2, 1, 1, 2, 2, 1, 1, 2, 1});
            run(sfa_launch_merge_partials,
                {&out, &lse, parts, part_lse, SFA_KERNELS_BF16, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1});
            EXPECT(std::isnan(float(out)) && std::isnan(lse));
        }
    }
}

template <class T> void check_merge_partials(int64_t dtype)
{
    const int64_t heads = one_of({1, 3, 8, 21});
    const int64_t width = any_width();
    const int64_t shards = width > 64 ? between(1, 5) : one_of({1, 2, 6, 32, 33, 130});
    const int64_t tokens = between(1, shards * heads * width > 5000 ? 3 : 14);
    const bool has_lse = between(0, 1);
    auto out = output<T>({tokens, heads, width});
    auto lse = output<float>({tokens, heads});
    Array<T> parts({shards, tokens, heads, width});
    Array<float> part_lse({shards, tokens, heads});
    // All heads may share their values; such a stride cannot move as a block.
    if (between(0, 5) == 0) parts.strides[2] = 0;
    // Whole blocks of a part, or of all parts, may be empty.
    const int64_t filled_shards = one_of<int64_t>({shards, shards, between(0, shards)});
    const int64_t empty_tokens = one_of<int64_t>({0, 0, between(0, tokens)});
    for (int64_t row = 0; row < tokens * heads; ++row) {
        const int64_t t = row / heads, h = row % heads;
        const int empties = one_of({0, 0, 5, 10});
        const float centre = one_of({0, 200, -200}), spread = one_of({3, 120});
        for (int64_t s = 0; s < shards; ++s) {
            const bool empty = between(0, 9) < empties || s >= filled_shards || t < empty_tokens;
            part_lse(s, t, h) =
                empty ? one_of({-kInf, kInf, -2e38f, -1e38f}) : centre + uniform(-spread, spread);
            if (!empty && between(0, 300) == 0) part_lse(s, t, h) = kNan;
            for (int64_t d = 0; d < width && !empty; ++d) parts(s, t, h, d) = T(uniform(-4, 4));
            // A weight may be too small for f32, and must still pass this on.
            if (!empty && between(0, 30) == 0) parts(s, t, h, between(0, width - 1)) = T(kNan);
        }
    }
    run(sfa_launch_merge_partials,
        {out.data(), has_lse ? lse.data() : nullptr, parts.data(), part_lse.data(), dtype, shards, tokens,
         heads, width, out.strides[0], out.strides[1], lse.strides[0], parts.strides[0], parts.strides[1],
         parts.strides[2], part_lse.strides[0], part_lse.strides[1]});
    for (int64_t row = 0; row < tokens * heads; ++row) {
        const int64_t t = row / heads, h = row % heads;
        // float64 holds exp(320), so this needs no shift by the maximum.
        double total = 0;
        std::vector<double> sums(width);
        for (int64_t s = 0; s < shards; ++s) {
            if (std::abs(part_lse(s, t, h)) >= 1e38f) continue;
            const double weight = std::exp(double(part_lse(s, t, h)));
            total += weight;
            for (int64_t d = 0; d < width; ++d) sums[d] += weight * double(parts(s, t, h, d));
        }
        for (int64_t d = 0; d < width; ++d) {
            const double expected = total == 0 ? 0 : sums[d] / total;
            const double rounding = std::abs(expected) * double(std::numeric_limits<T>::epsilon()) / 2;
            EXPECT(is_close(double(out(t, h, d)), expected, total == 0 ? 0 : rounding + 1e-5));
        }
        if (has_lse) EXPECT(is_close_lse(lse(t, h), std::log(total)));
    }
    EXPECT(out.gaps_are_intact() && lse.gaps_are_intact());
}

}  // namespace

int main(int count, char **arguments)
{
    EXPECT(sfa_kernels_abi() == SFA_KERNELS_ABI);
    constexpr int kSeeds = 400;
    for (current_seed = 0; current_seed < kSeeds; ++current_seed) {
        generator.seed(current_seed);
        check_list_visible();
        check_remap();
        check_merge_candidates();
        check_pack_partials();
        check_merge_partials<std::float16_t>(SFA_KERNELS_F16);
        check_merge_partials<std::bfloat16_t>(SFA_KERNELS_BF16);
    }
    check_merge_of_sparse_shards();
    if (count < 2 || std::string_view(arguments[1]) != "released") check_failed_softmax_shows();
    std::printf("6 kernels agree with their formulas on %d cases each; digest %016zx\n", kSeeds, digest);
}
