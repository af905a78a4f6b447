// Runs the launchers on seeded random cases and compares them with the formulas of csrc/sfa_kernels.h in
// float64. Exit status: 0 all agree, 1 a wrong result, 2 the pipe checker found a race.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <stdfloat>
#include <vector>

#include "sfa_kernels.h"

namespace {

constexpr float kInf = std::numeric_limits<float>::infinity(), kNan = std::numeric_limits<float>::quiet_NaN();

std::mt19937 generator;
int current_seed;

#define EXPECT(condition) \
    if (!(condition))     \
    std::fprintf(stderr, "seed %d, line %d: %s\n", current_seed, __LINE__, #condition), std::exit(1)

int64_t between(int64_t least, int64_t most) { return std::uniform_int_distribution(least, most)(generator); }
float uniform(float least, float most) { return std::uniform_real_distribution(least, most)(generator); }
template <class T> T one_of(std::initializer_list<T> values)
{
    return values.begin()[between(0, values.size() - 1)];
}

// A strided array with random gaps. Everything starts as the byte 0xFF, which is NaN in each float type, so
// that stray reads show; outputs start as 0xA5, so that stray and missing writes do.
template <class T> struct Array {
    std::vector<int64_t> strides;
    std::vector<T> storage;
    std::vector<bool> visited;
    int64_t start = between(1, 9);

    Array(std::vector<int64_t> shape, int fill = 0xFF, bool dense = false) : strides(shape.size())
    {
        int64_t extent = 1;
        for (size_t axis = shape.size(); axis-- > 0;) {
            strides[axis] = extent;
            extent = extent * shape[axis] + (dense ? 0 : one_of({0, 0, 1, 19}));
        }
        storage.resize(start + extent + 32);
        visited.resize(storage.size());
        std::memset(static_cast<void *>(storage.data()), fill, storage.size() * sizeof(T));
    }

    T *data() { return &storage[start]; }

    T &operator()(auto... index)
    {
        int64_t offset = start, axis = 0;
        ((offset += index * strides[axis++]), ...);
        visited[offset] = true;
        return storage[offset];
    }

    bool gaps_are_intact() const
    {
        const std::vector<unsigned char> untouched(sizeof(T), 0xA5);
        for (size_t i = 0; i < storage.size(); ++i) {
            if (!visited[i] && std::memcmp(&storage[i], untouched.data(), sizeof(T))) return false;
        }
        return true;
    }
};

template <class T> Array<T> output(std::vector<int64_t> shape) { return Array<T>(shape, 0xA5); }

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

int64_t any_topk() { return one_of({1, 2, 7, 33, 64, 300, 2048, SFA_KERNELS_MAX_TOPK}); }
int64_t any_width() { return one_of({1, 16, 37, 512, SFA_KERNELS_MAX_WIDTH}); }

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

// The positions that a shard holds, in order, found by dealing positions out: no index arithmetic.
std::vector<std::vector<int32_t>> deal(int64_t shards, int64_t interleave, int64_t rounds)
{
    std::vector<std::vector<int32_t>> held(shards);
    for (int32_t position = 0; rounds-- > 0;) {
        for (auto &shard : held)
            std::generate_n(std::back_inserter(shard), interleave, [&] { return position++; });
    }
    return held;
}

void check_list_visible()
{
    const int64_t tokens = between(1, 9), topk = any_topk();
    auto indices = output<int32_t>({tokens, topk});
    Array<int32_t> counts({tokens});
    for (int64_t t = 0; t < tokens; ++t)
        counts(t) = one_of<int64_t>({-3, 0, topk, INT32_MAX, between(0, topk)});
    run(sfa_launch_list_visible, {indices.data(), counts.data(), tokens, topk, indices.strides[0]});
    for (int64_t t = 0; t < tokens; ++t) {
        for (int64_t i = 0; i < topk; ++i) EXPECT(indices(t, i) == (i < counts(t) ? i : -1));
    }
    EXPECT(indices.gaps_are_intact());
}

void check_remap()
{
    const int64_t tokens = between(1, 7), topk = any_topk(), shards = between(1, 6),
                  shard = between(0, shards - 1);
    const int64_t interleave = one_of({1, 3, 128}), rounds = 40;
    const auto held = deal(shards, interleave, rounds)[shard];
    auto local = output<int32_t>({tokens, topk});
    Array<int32_t> positions({tokens, topk});
    std::vector<std::vector<int32_t>> expected(tokens);
    for (int64_t t = 0; t < tokens; ++t) {
        const int holes = one_of({0, 3, 10});
        for (int64_t i = 0; i < topk; ++i) {
            const int32_t x =
                between(0, 9) < holes ? one_of({-1, INT32_MIN}) : between(0, shards * held.size() - 1);
            const auto [first, last] = std::ranges::equal_range(held, positions(t, i) = x);
            if (first != last) expected[t].push_back(first - held.begin());
        }
    }
    run(sfa_launch_remap, {local.data(), positions.data(), tokens, topk, local.strides[0],
                           positions.strides[0], shard, shards, interleave});
    for (int64_t t = 0; t < tokens; ++t) expect_row(local, t, expected[t], topk);
    EXPECT(local.gaps_are_intact());
}

float any_score(int style)
{
    if (style == 0) return uniform(-50, 50);
    if (style == 1) return std::bit_cast<float>(uint32_t(0x3f800000 + between(0, 600)));
    if (style == 2) return one_of({0.0f, -0.0f});
    if (style == 3) return one_of({kNan, -kNan, -kInf});
    return one_of({0.0f, -0.0f, kNan, -kInf, kInf, 1.0f, -1.0f, 1e-42f, -1e-42f});
}

void check_merge_candidates()
{
    const int64_t tokens = between(1, 4), topk = any_topk(),
                  shards = topk > 64 ? between(1, 4) : one_of({1, 2, 3, 70});
    const int64_t interleave = one_of({1, 3, 128});
    const auto held = deal(shards, interleave, 2 * topk / interleave + 1);
    auto indices = output<int32_t>({tokens, topk});
    Array<int32_t> candidates({shards, tokens, topk});
    Array<float> scores({shards, tokens, topk});
    std::vector<std::vector<int32_t>> expected(tokens);
    for (int64_t t = 0; t < tokens; ++t) {
        const int style = between(0, 4), holes = one_of({0, 0, 3, 9, 10});
        std::vector<std::pair<double, int32_t>> ranked;
        for (int64_t s = 0; s < shards; ++s) {
            std::vector<int32_t> locals(held[s].size());
            std::ranges::iota(locals, 0);
            std::ranges::shuffle(locals, generator);
            for (int64_t i = 0; i < topk; ++i) {
                const float score = scores(s, t, i) = any_score(style);
                if (between(0, 9) < holes) continue;
                ranked.emplace_back(std::isnan(score) ? kInf : -score,
                                    held[s][candidates(s, t, i) = locals[i]]);
                expected[t].push_back(ranked.back().second);
            }
        }
        std::ranges::sort(ranked);
        std::vector<bool> loses(shards * held[0].size());
        for (size_t i = topk; i < ranked.size(); ++i) loses[ranked[i].second] = true;
        std::erase_if(expected[t], [&](int32_t position) { return loses[position]; });
    }
    run(sfa_launch_merge_candidates, {indices.data(), candidates.data(), scores.data(), shards, tokens, topk,
                                      interleave, indices.strides[0], candidates.strides[0],
                                      candidates.strides[1], scores.strides[0], scores.strides[1]});
    for (int64_t t = 0; t < tokens; ++t) expect_row(indices, t, expected[t], topk);
    EXPECT(indices.gaps_are_intact());
}

void check_pack_partials()
{
    const int64_t tokens = between(1, 4), groups = between(1, 3), heads = one_of({1, 3, 8, 21}),
                  width = any_width();
    const int64_t source_heads = groups * heads + one_of({0, 5});
    const bool has_lse = between(0, 2), has_live = between(0, 1);
    const int32_t live = has_live ? between(0, tokens + 1) : tokens;
    auto out = output<uint16_t>({tokens, groups, heads, width});
    auto lse = output<float>({tokens, groups, heads});
    Array<uint16_t> source({tokens, source_heads, width}, 0xFF, true);
    Array<float> max({tokens, source_heads}, 0xFF, true), sum({tokens, source_heads}, 0xFF, true);
    for (int64_t t = 0; t < std::min<int64_t>(live, tokens); ++t) {
        for (int64_t n = 0; n < groups * heads; ++n) {
            for (int64_t d = 0; d < width; ++d) source(t, n, d) = generator();
            using Pair = std::pair<float, float>;
            const Pair filled{uniform(-200, 200), uniform(1, 2048)};
            std::tie(max(t, n), sum(t, n)) =
                one_of<Pair>({filled, filled, {0, 0}, {-2e38f, 17}, {0, 1}, {kNan, kNan}});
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
                t >= live || max(t, n) == -2e38f ? -kInf : max(t, n) + std::log(double(sum(t, n)));
            if (has_lse) EXPECT(is_close_lse(lse(t, n / heads, n % heads), expected));
        }
    }
    EXPECT(out.gaps_are_intact() && lse.gaps_are_intact());
}

template <class T> void check_merge_partials(int64_t dtype)
{
    const int64_t tokens = between(1, 3), heads = one_of({1, 3, 8, 21}), width = any_width();
    const int64_t shards = width > 64 ? between(1, 4) : one_of({1, 2, 6, 130});
    const bool has_lse = between(0, 1);
    auto out = output<T>({tokens, heads, width});
    auto lse = output<float>({tokens, heads});
    Array<T> parts({shards, tokens, heads, width});
    Array<float> part_lse({shards, tokens, heads});
    // All heads may share their values; such a stride cannot move as a block.
    if (between(0, 5) == 0) parts.strides[2] = 0;
    for (int64_t row = 0; row < tokens * heads; ++row) {
        const int64_t t = row / heads, h = row % heads;
        const int empties = one_of({0, 0, 5, 10});
        const float centre = one_of({0, 200, -200}), spread = one_of({3, 120});
        for (int64_t s = 0; s < shards; ++s) {
            const bool empty = between(0, 9) < empties;
            part_lse(s, t, h) =
                empty ? one_of({-kInf, kInf, -2e38f, -1e38f}) : centre + uniform(-spread, spread);
            if (!empty && between(0, 300) == 0) part_lse(s, t, h) = kNan;
            for (int64_t d = 0; d < width && !empty; ++d) parts(s, t, h, d) = T(uniform(-4, 4));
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

int main()
{
    EXPECT(sfa_kernels_abi() == SFA_KERNELS_ABI);
    constexpr int kSeeds = 150;
    for (current_seed = 0; current_seed < kSeeds; ++current_seed) {
        generator.seed(current_seed);
        check_list_visible();
        check_remap();
        check_merge_candidates();
        check_pack_partials();
        check_merge_partials<std::float16_t>(SFA_KERNELS_F16);
        check_merge_partials<std::bfloat16_t>(SFA_KERNELS_BF16);
    }
    std::printf("6 kernels agree with their formulas on %d cases each\n", kSeeds);
}
