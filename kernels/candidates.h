// The candidate merge: a radix selection over 64-bit keys, score above position. Each core takes whole
// tokens.
//
// The vector unit's sort orders by score alone and leaves ties open, so it cannot give the exact selection.
// Shards stream through UB once for each byte of the key that is needed, so their number is not limited.
#pragma once

#include "tiles.h"

namespace sfa {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

struct CandidatesUb {
    using Locals = Place<IndexRow, UbStart>;
    using ScoreBits = Place<IndexRow, Locals>;
    using Winners = Place<IndexRow, ScoreBits>;
    using Filler = Place<IndexRow, Winners>;
    using Histogram = Place<Row<int32_t, kDigits>, Filler>;
};

// Orders the bits of f32 scores as unsigned integers, with -0.0 as 0.0 and NaN as -inf.
AICORE inline uint32_t score_rank(uint32_t bits)
{
    constexpr uint32_t sign = 0x80000000u, infinity = 0x7f800000u;
    if ((bits & ~sign) > infinity) bits = sign | infinity;
    if (bits == sign) bits = 0;
    return bits & sign ? ~bits : bits | sign;
}

// The winners are the keys with `key >> shift` above `prefix`, and the first `quota` that equal it.
struct Threshold {
    uint64_t prefix;
    int shift, quota;
};

enum class Pass { CountDigits, KeepWinners };

// Visits one token's candidates, and returns how many it kept.
template <Pass pass>
AICORE inline int scan(const SfaMergeCandidates &args, int64_t token, Threshold threshold)
{
    const int topk = args.topk;
    const uint32_t shards = args.shards, interleave = args.interleave;
    SFA_TILE(locals, CandidatesUb::Locals, topk);
    SFA_TILE(scores, CandidatesUb::ScoreBits, topk);
    SFA_TILE(winners, CandidatesUb::Winners, topk);
    SFA_TILE(histogram, CandidatesUb::Histogram, kDigits);
    // Positions cost a division, and matter to the order only once scores have tied.
    const bool needs_position = pass == Pass::KeepWinners || threshold.shift < 32;

    int kept = 0;
    for (uint32_t shard = 0; shard < shards; ++shard) {
        load_row(locals, device<int32_t>(args.candidates) + shard * args.candidates_shard_stride +
                             token * args.candidates_token_stride);
        load_row(scores, device<int32_t>(args.scores) + shard * args.scores_shard_stride +
                             token * args.scores_token_stride);
        SFA_HANDOFF(PIPE_MTE2, PIPE_S);
        for (int i = 0; i < topk; ++i) {
            const int32_t local = SFA_GET(locals, i);
            if (local < 0) continue;
            uint32_t position = 0;
            if (needs_position)
                position = local + (uint32_t(local) / interleave * (shards - 1) + shard) * interleave;
            const uint64_t key = uint64_t(score_rank(SFA_GET(scores, i))) << 32 | uint32_t(~position);
            const uint64_t leading = key >> threshold.shift;
            if constexpr (pass == Pass::CountDigits) {
                if (leading >> kDigitBits != threshold.prefix) continue;
                // Counts past topk decide nothing, and stopping there keeps them within int32.
                const int32_t count = SFA_GET(histogram, leading % kDigits);
                if (count <= topk) SFA_SET(histogram, leading % kDigits, count + 1);
            } else {
                const bool ties = leading == threshold.prefix && threshold.quota > 0;
                if (!ties && leading <= threshold.prefix) continue;
                threshold.quota -= ties;
                SFA_SET(winners, kept, int32_t(position));
                ++kept;
            }
        }
        SFA_HANDOFF(PIPE_S, PIPE_MTE2);
    }
    return kept;
}

// Fixes the threshold a digit at a time, from the top, until all keys that share its prefix fit.
AICORE inline Threshold find_threshold(const SfaMergeCandidates &args, int64_t token)
{
    SFA_TILE(histogram, CandidatesUb::Histogram, kDigits);
    Threshold threshold{0, 64, int(args.topk)};
    for (;;) {
        threshold.shift -= kDigitBits;
        for (int digit = 0; digit < kDigits; ++digit) SFA_SET(histogram, digit, 0);
        scan<Pass::CountDigits>(args, token, threshold);
        int digit = kDigits - 1;
        for (; digit > 0 && SFA_GET(histogram, digit) < threshold.quota; --digit) {
            threshold.quota -= SFA_GET(histogram, digit);
        }
        threshold.prefix = threshold.prefix << kDigitBits | digit;
        if (SFA_GET(histogram, digit) <= threshold.quota || threshold.shift == 0) return threshold;
    }
}

AICORE inline void merge_candidates(const SfaMergeCandidates &args, int64_t core, int64_t cores)
{
    using Writer = IndexWriter<CandidatesUb::Winners, CandidatesUb::Filler>;
    if (core >= args.tokens) return;
    Writer::prepare(args.topk);
    for (int64_t token = core; token < args.tokens; token += cores) {
        const int kept = scan<Pass::KeepWinners>(args, token, find_threshold(args, token));
        SFA_HANDOFF(PIPE_S, PIPE_MTE3);
        Writer::store(device<int32_t>(args.indices) + token * args.indices_stride, kept, args.topk);
        SFA_HANDOFF(PIPE_MTE3, PIPE_S);
    }
}

}  // namespace sfa
