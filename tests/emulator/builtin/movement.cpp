// CANN's operators that move data.
#include <set>

#include "../nn/tensor.h"

using namespace emu;

namespace {

size_t axis_of(const Tensor &tensor, int64_t dim) {
    int64_t axes = tensor.shape.size();
    EXPECT(dim >= -axes && dim < axes, "%s has no axis %ld", tensor.name, dim);
    return (dim + axes) % axes;
}

Tensor with_axis_at(Tensor tensor, size_t axis, size_t place) {
    std::swap(tensor.shape[axis], tensor.shape[place]);
    std::swap(tensor.strides[axis], tensor.strides[place]);
    return tensor;
}

void expect_indices(const Tensor &index, const Shape &shape) {
    index.expect(index.type == I64 ? I64 : I32, shape);
}

// Several cores write at once, so which of two rows would win is not defined.
void expect_distinct(const std::vector<int64_t> &slots) {
    std::set<int64_t> seen;
    for (int64_t slot : slots)
        ASSUME(slot < 0 || seen.insert(slot).second, "slot %ld is written twice", slot);
}

// Rows, and the cache that they go to.
using Planes = std::vector<std::pair<Tensor, Tensor>>;

// Whether ScatterPaKvCache's wrapper passes these views on as they are. The A2 and A3 kernel then honours no
// stride but that of the cache's pages, and nothing reports it.
bool reaches_kernel_uncopied(const Planes &planes) {
    bool unit_strides = true, dense_rows = true, padded_pages = false;
    for (auto &[rows, cache] : planes) {
        unit_strides &= rows.strides.back() == 1 && cache.strides.back() == 1;
        dense_rows &= rows.dense();
        padded_pages |= !cache.dense() && cache.dense_within_rows();
    }
    return unit_strides || (dense_rows && padded_pages);
}

} // namespace

OPERATOR(aclnnInplaceCopy, Out self, In src) {
    Tensor target = op.output("self", self), source = op.input("src", src).broadcast(target.shape);
    op.run = [=] {
        if (source.type == target.type) target.set_bytes(source.bytes().data());
        else if (is_float(source.type)) target.set(source.floats());
        else target.set(source.integers());
    };
}
END_OPERATOR

OPERATOR(aclnnInplaceFillScalar, Out self, const aclScalar *value) {
    Tensor target = op.output("self", self);
    Scalar filling = op.scalar(value);
    op.run = [=] {
        if (is_float(filling.type)) target.set(std::vector<float>(target.elements(), filling.real));
        else target.set(std::vector<int64_t>(target.elements(), filling.integer));
    };
}
END_OPERATOR

OPERATOR(aclnnIndexSelect, In self, int64_t dim, In index, Out out) {
    Tensor source = op.input("self", self), rows = op.input("index", index), target = op.output("out", out);
    size_t axis = axis_of(source, dim);
    expect_indices(rows, {rows.dim(0)});
    Shape shape = source.shape;
    shape[axis] = rows.dim(0);
    target.expect(source.type, shape);
    op.run = [rows, from = with_axis_at(source, axis, 0), to = with_axis_at(target, axis, 0)] {
        int64_t next = 0;
        for (int64_t row : rows.integers()) to.at(next++).set_bytes(from.at(row).bytes().data());
    };
}
END_OPERATOR

OPERATOR(aclnnGather, In self, int64_t dim, In index, Out out) {
    Tensor source = op.input("self", self), picks = op.input("index", index), target = op.output("out", out);
    size_t axis = axis_of(source, dim), last = source.shape.size() - 1;
    Shape shape = source.shape;
    shape[axis] = picks.dim(axis);
    expect_indices(picks, shape);
    target.expect(source.type, shape);
    op.run = [=] {
        std::vector<char> from = with_axis_at(source, axis, last).bytes();
        std::vector<int64_t> places = with_axis_at(picks, axis, last).integers();
        int64_t size = size_of(source.type), length = source.dim(axis);
        std::vector<char> to(places.size() * size);
        for (size_t at = 0; at < places.size(); at++) {
            ASSUME(places[at] >= -length && places[at] < length, "index %ld is outside an axis of %ld",
                   places[at], length);
            memcpy(&to[at * size], &from[(at / shape[axis] * length + (places[at] + length) % length) * size],
                   size);
        }
        with_axis_at(target, axis, last).set_bytes(to.data());
    };
}
END_OPERATOR

OPERATOR(aclnnSort, In self, bool stable, int64_t dim, bool descending, Out values, Out indices) {
    Tensor source = op.input("self", self), sorted = op.output("values", values),
           order = op.output("indices", indices);
    size_t axis = axis_of(source, dim), last = source.shape.size() - 1;
    EXPECT(source.type != BOOL, "self must not be bool");
    sorted.expect(source.type, source.shape);
    order.expect(I64, source.shape);
    op.on_ai_cpu = !is_float(source.type);
    // An estimate of the kernel's lists of keys and indices.
    op.workspace = 32 * source.elements();
    auto sort = [=](auto keys) {
        auto result = keys;
        std::vector<int64_t> places(keys.size());
        for (size_t start = 0, length = source.dim(axis); start < keys.size(); start += length) {
            // NaN is the greatest. An unstable sort shows it by reversing equal keys.
            auto less = [&](int64_t a, int64_t b) {
                return keys[start + a] < keys[start + b] ||
                       (keys[start + a] == keys[start + a] && keys[start + b] != keys[start + b]);
            };
            for (size_t at = 0; at < length; at++) places[start + at] = stable ? at : length - 1 - at;
            std::stable_sort(&places[start], &places[start] + length,
                             [&](int64_t a, int64_t b) { return descending ? less(b, a) : less(a, b); });
            for (size_t at = 0; at < length; at++) result[start + at] = keys[start + places[start + at]];
        }
        with_axis_at(sorted, axis, last).set(result);
        with_axis_at(order, axis, last).set(places);
    };
    op.run = [sort, rows = with_axis_at(source, axis, last)] {
        is_float(rows.type) ? sort(rows.floats()) : sort(rows.integers());
    };
}
END_OPERATOR

OPERATOR(aclnnScatterNdUpdate, Out var, In indices, In updates) {
    Tensor target = op.output("var", var), rows = op.input("indices", indices),
           source = op.input("updates", updates);
    expect_indices(rows, {rows.dim(0), 1});
    EXPECT(!target.shape.empty(), "var must have an axis");
    // The wrapper would scatter into a dense copy, and then fail to copy that back.
    EXPECT(target.dense_within_rows(), "var may have gaps on axis 0 only");
    Shape shape = target.shape;
    shape[0] = rows.dim(0);
    source.expect(target.type, shape);
    op.run = [=] {
        std::vector<int64_t> slots = rows.integers();
        expect_distinct(slots);
        for (size_t row = 0; row < slots.size(); row++)
            target.at(slots[row]).set_bytes(source.at(row).bytes().data());
    };
}
END_OPERATOR

OPERATOR(aclnnScatterPaKvCache, In key, Out key_cache, In slot_mapping, In value, Out value_cache,
         In compress_lens, In compress_offsets, In seq_lens, char *cache_mode, char *scatter_mode,
         const aclIntArray *strides, const aclIntArray *offsets) {
    EXPECT(!compress_lens && !compress_offsets && !seq_lens && !strides && !offsets,
           "the emulator has no compression or strides");
    EXPECT(cache_mode && scatter_mode && !strcmp(cache_mode, "Norm") && !strcmp(scatter_mode, "None"),
           "the modes must be Norm and None");
    Tensor slots = op.input("slotMapping", slot_mapping);
    Planes planes = {{op.input("key", key), op.output("keyCache", key_cache)},
                     {op.input("value", value), op.output("valueCache", value_cache)}};
    op.in_place_allowed = true;
    expect_indices(slots, {slots.dim(0)});
    Tensor first = planes[0].second;
    EXPECT(is_half(first.type) || first.type == I8, "the caches must be float16, bfloat16 or int8");
    for (auto &[rows, cache] : planes) {
        cache.expect(first.type, {first.dim(0), first.dim(1), cache.dim(2), cache.dim(3)});
        rows.expect(first.type, {slots.dim(0), cache.dim(2), cache.dim(3)});
    }
    EXPECT(slots.dim(0) <= first.dim(0) * first.dim(1), "%ld rows, but the cache has only %ld slots",
           slots.dim(0), first.dim(0) * first.dim(1));
    if (reaches_kernel_uncopied(planes))
        for (auto &[rows, cache] : planes) {
            rows = rows.taken_as_dense(0);
            cache = cache.taken_as_dense(1);
        }
    op.run = [=] {
        std::vector<int64_t> places = slots.integers();
        expect_distinct(places);
        for (auto &[rows, cache] : planes)
            for (size_t row = 0; row < places.size(); row++)
                if (places[row] >= 0)
                    cache.at(places[row] / cache.dim(1))
                        .at(places[row] % cache.dim(1))
                        .set_bytes(rows.at(row).bytes().data());
    };
}
END_OPERATOR
