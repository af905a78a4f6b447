// Stands in for the library that is built from kernels/: it queues each launch and translates its pointers.
// The work is done by the plain loops below, or by the simulator build that ASCEND_SFA_SIMULATOR names.
#include <dlfcn.h>

#include "nn/tensor.h"
#include "sfa_kernels.h"

using namespace emu;

namespace {

// Checks the arrays of one launch, and turns their device addresses into host addresses.
struct Arrays {
    int device;
    bool translate;
    std::vector<std::pair<char *, int>> outputs = {};
    std::vector<Access> accesses = {};

    // `strides` leaves out the last axis.
    template <class T> void input(const char *name, T *&pointer, int type, Shape shape, Shape strides) {
        strides.push_back(1);
        for (size_t axis = 0; axis < shape.size(); axis++)
            REQUIRE(shape[axis] >= 1 && strides[axis] >= 0, BAD_ARGUMENT,
                    "%s has shape [%s] and strides [%s]", name, text(shape).c_str(), text(strides).c_str());
        REQUIRE(uintptr_t(pointer) % size_of(type) == 0, BAD_ARGUMENT, "%s is not aligned to its element",
                name);
        Tensor tensor{name, true, type, device, shape, strides, (char *)pointer};
        accesses.push_back(tensor.access(false));
        int64_t bytes = tensor.extent();
        check_range(device, pointer, bytes, name);
        if (translate) pointer = reinterpret_cast<T *>(resolve(device, pointer, bytes, name));
    }

    template <class T> void output(const char *name, T *&pointer, int type, Shape shape, Shape strides) {
        input(name, pointer, type, shape, strides);
        accesses.back().written = true;
        outputs.push_back({reinterpret_cast<char *>(pointer), type});
    }
};

void at_most(const char *name, int64_t value, int64_t limit) {
    REQUIRE(value >= 1 && value <= limit, BAD_ARGUMENT, "%s is %ld, outside 1 to %ld", name, value, limit);
}

void describe(Arrays &arrays, SfaListVisible &a) {
    at_most("topk", a.topk, SFA_KERNELS_MAX_TOPK);
    arrays.output("indices", a.indices, I32, {a.tokens, a.topk}, {a.indices_stride});
    arrays.input("counts", a.counts, I32, {a.tokens}, {});
}

void compute(const SfaListVisible &a) {
    for (int64_t t = 0; t < a.tokens; t++)
        for (int64_t j = 0; j < a.topk; j++) a.indices[t * a.indices_stride + j] = j < a.counts[t] ? j : -1;
}

void describe(Arrays &arrays, SfaRemap &a) {
    at_most("topk", a.topk, SFA_KERNELS_MAX_TOPK);
    at_most("shard + 1", a.shard + 1, a.shards);
    at_most("interleave", a.interleave, SFA_KERNELS_MAX_COUNT);
    arrays.output("local", a.local, I32, {a.tokens, a.topk}, {a.local_stride});
    arrays.input("positions", a.positions, I32, {a.tokens, a.topk}, {a.positions_stride});
}

void compute(const SfaRemap &a) {
    for (int64_t t = 0; t < a.tokens; t++) {
        int32_t *next = a.local + t * a.local_stride, *end = next + a.topk;
        for (int64_t j = 0; j < a.topk; j++) {
            int64_t x = a.positions[t * a.positions_stride + j], run = x / a.interleave;
            if (x >= 0 && run % a.shards == a.shard)
                *next++ = run / a.shards * a.interleave + x % a.interleave;
        }
        std::fill(next, end, -1);
    }
}

void describe(Arrays &arrays, SfaPackPartials &a) {
    at_most("width", a.width, SFA_KERNELS_MAX_WIDTH);
    at_most("groups * heads", a.groups * a.heads, a.source_heads);
    arrays.output("out", a.out, F16, {a.tokens, a.groups, a.heads, a.width},
                  {a.out_token_stride, a.out_group_stride, a.out_head_stride});
    arrays.input("source", a.source, F16, {a.tokens * a.source_heads * a.width}, {});
    if (a.live_tokens) arrays.input("live_tokens", a.live_tokens, I32, {1}, {});
    if (!a.lse) return;
    arrays.output("lse", a.lse, F32, {a.tokens, a.groups, a.heads}, {a.lse_token_stride, a.lse_group_stride});
    arrays.input("softmax_max", a.softmax_max, F32, {a.tokens * a.source_heads}, {});
    arrays.input("softmax_sum", a.softmax_sum, F32, {a.tokens * a.source_heads}, {});
}

void compute(const SfaPackPartials &a) {
    for (int64_t t = 0; t < a.tokens; t++)
        for (int64_t head = 0; head < a.groups * a.heads; head++) {
            int64_t g = head / a.heads, h = head % a.heads, from = t * a.source_heads + head;
            bool live = !a.live_tokens || t < *a.live_tokens;
            auto *out = static_cast<uint16_t *>(a.out) + t * a.out_token_stride + g * a.out_group_stride +
                        h * a.out_head_stride;
            if (live) std::copy_n(static_cast<const uint16_t *>(a.source) + from * a.width, a.width, out);
            else std::fill_n(out, a.width, 0);
            if (!a.lse) continue;
            float max = live ? a.softmax_max[from] : 0;
            float sum = live ? a.softmax_sum[from] : 0;
            float &lse = a.lse[t * a.lse_token_stride + g * a.lse_group_stride + h];
            if (!(max < INFINITY && sum < INFINITY)) lse = NAN;
            else lse = sum == 0 || max <= -1e38f ? -INFINITY : max + std::log(sum);
        }
}

void describe(Arrays &arrays, SfaMergePartials &a) {
    at_most("width", a.width, SFA_KERNELS_MAX_WIDTH);
    REQUIRE(is_half(a.dtype), BAD_ARGUMENT, "dtype %ld is not a 16-bit float", a.dtype);
    arrays.output("out", a.out, a.dtype, {a.tokens, a.heads, a.width},
                  {a.out_token_stride, a.out_head_stride});
    if (a.lse) arrays.output("lse", a.lse, F32, {a.tokens, a.heads}, {a.lse_token_stride});
    arrays.input("parts", a.parts, a.dtype, {a.shards, a.tokens, a.heads, a.width},
                 {a.parts_shard_stride, a.parts_token_stride, a.parts_head_stride});
    arrays.input("part_lse", a.part_lse, F32, {a.shards, a.tokens, a.heads},
                 {a.part_lse_shard_stride, a.part_lse_token_stride});
}

void compute(const SfaMergePartials &a) {
    for (int64_t t = 0; t < a.tokens; t++)
        for (int64_t h = 0; h < a.heads; h++) {
            auto lse = [&](int64_t s) {
                return a.part_lse[s * a.part_lse_shard_stride + t * a.part_lse_token_stride + h];
            };
            auto empty = [&](int64_t s) { return lse(s) <= -1e38f || lse(s) == INFINITY; };
            float top = -INFINITY, total = 0;
            std::vector<float> sums(a.width);
            for (int64_t s = 0; s < a.shards; s++) top = empty(s) ? top : std::max(top, lse(s));
            for (int64_t s = 0; s < a.shards; s++) {
                if (empty(s)) continue;
                auto *part = static_cast<const uint16_t *>(a.parts) + s * a.parts_shard_stride +
                             t * a.parts_token_stride + h * a.parts_head_stride;
                float weight = std::exp(lse(s) - top);
                total += weight;
                for (int64_t d = 0; d < a.width; d++) sums[d] += weight * load<float>(a.dtype, part + d);
            }
            auto *out = static_cast<uint16_t *>(a.out) + t * a.out_token_stride + h * a.out_head_stride;
            for (int64_t d = 0; d < a.width; d++) store(a.dtype, out + d, total == 0 ? 0 : sums[d] / total);
            if (a.lse) a.lse[t * a.lse_token_stride + h] = top + std::log(total);
        }
}

void describe(Arrays &arrays, SfaMergeCandidates &a) {
    at_most("topk", a.topk, SFA_KERNELS_MAX_TOPK);
    at_most("interleave", a.interleave, SFA_KERNELS_MAX_COUNT);
    Shape shape = {a.shards, a.tokens, a.topk};
    arrays.output("indices", a.indices, I32, {a.tokens, a.topk}, {a.indices_stride});
    arrays.input("candidates", a.candidates, I32, shape,
                 {a.candidates_shard_stride, a.candidates_token_stride});
    arrays.input("scores", a.scores, F32, shape, {a.scores_shard_stride, a.scores_token_stride});
}

void compute(const SfaMergeCandidates &a) {
    for (int64_t t = 0; t < a.tokens; t++) {
        // The negated score and the position, so that the best is the least.
        std::vector<std::pair<float, int64_t>> found;
        for (int64_t s = 0; s < a.shards; s++)
            for (int64_t j = 0; j < a.topk; j++) {
                int64_t y = a.candidates[s * a.candidates_shard_stride + t * a.candidates_token_stride + j];
                float score = a.scores[s * a.scores_shard_stride + t * a.scores_token_stride + j];
                int64_t position = (y / a.interleave * a.shards + s) * a.interleave + y % a.interleave;
                if (y >= 0) found.push_back({std::isnan(score) ? INFINITY : -score, position});
            }
        auto ranked = found;
        std::sort(ranked.begin(), ranked.end());
        int32_t *next = a.indices + t * a.indices_stride, *end = next + a.topk;
        for (auto &candidate : found)
            if (next < end && (int64_t(found.size()) <= a.topk || candidate <= ranked[a.topk - 1]))
                *next++ = candidate.second;
        std::fill(next, end, -1);
    }
}

// Null unless a simulator build was asked for. Asking for one that cannot be used must not pass unnoticed.
void *simulated(const char *name) {
    const char *path = getenv("ASCEND_SFA_SIMULATOR");
    if (!path || !*path) return nullptr;
    static void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    void *function = library ? dlsym(library, name) : nullptr;
    if (!function) fprintf(stderr, "emulator: no %s in ASCEND_SFA_SIMULATOR=%s\n", name, path), abort();
    return function;
}

template <class Arguments>
int32_t queue(const char *name, void *stream, uint32_t cores, const Arguments *given) {
    int status = call(name, BAD_ARGUMENT, [&] {
        REQUIRE(given, NULL_ARGUMENT, "the arguments are null");
        at_most("cores", cores, SFA_KERNELS_MAX_CORES);
        int device = stream_device(stream);
        Arguments on_device = *given;
        if (on_device.tokens == 0) return;
        Arrays checked{device, false};
        describe(checked, on_device);
        declare(stream, name, checked.accesses);
        launch(stream, name, [=] {
            Arguments on_host = on_device;
            Arrays translated{device, true};
            describe(translated, on_host);
            auto simulator =
                reinterpret_cast<int32_t (*)(void *, uint32_t, const Arguments *)>(simulated(name));
            int result = simulator ? simulator(nullptr, cores, &on_host) : (compute(on_host), 0);
            ASSUME(result == 0, "the simulator returned %d", result);
            for (auto [host, type] : translated.outputs)
                if (sabotaged(name)) spoil(type, host);
        });
    });
    return status ? SFA_KERNELS_REFUSED : SFA_KERNELS_OK;
}

} // namespace

#define LAUNCHER(name, Arguments)                                       \
    int32_t name(void *stream, uint32_t cores, const Arguments *args) { \
        return queue(#name, stream, cores, args);                       \
    }

uint32_t sfa_kernels_abi(void) { return SFA_KERNELS_ABI; }
const char *sfa_kernels_target(void) {
    return simulated("sfa_kernels_abi") ? "emulator with the simulator" : "emulator";
}
LAUNCHER(sfa_launch_list_visible, SfaListVisible)
LAUNCHER(sfa_launch_remap, SfaRemap)
LAUNCHER(sfa_launch_pack_partials, SfaPackPartials)
LAUNCHER(sfa_launch_merge_partials, SfaMergePartials)
LAUNCHER(sfa_launch_merge_candidates, SfaMergeCandidates)
