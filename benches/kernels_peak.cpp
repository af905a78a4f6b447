// Independent float32 multiply-adds in the widest registers: the most that a core can compute.

// As many chains as hide the instruction's latency on every pipe, and still fit the registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kChains = 24;
#else
constexpr int kLanes = 4, kChains = 12;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// Returns the floating-point operations done. `factor` comes from the caller so that nothing can be folded.
extern "C" double multiply_add(long rounds, float factor)
{
    const Vector x = Vector{} + factor;
    Vector sums[kChains];
    for (int i = 0; i < kChains; ++i) sums[i] = x + float(i);
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
        for (Vector &sum : sums) sum += sum * x;
    }
    for (const Vector &sum : sums) {
        [[maybe_unused]] volatile Vector kept = sum;
    }
    return 2.0 * kLanes * kChains * rounds;
}
