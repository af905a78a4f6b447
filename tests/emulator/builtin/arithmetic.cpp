// CANN's operators that compute. Operands must share one type, since promotion would hide a mistake.
#include "../nn/tensor.h"

using namespace emu;

namespace {

// Reads integers as int64 and floats as f32, and lets `change` rewrite them with the scalar in the same type.
template <class Change>
void map(Operator &op, const Tensor &source, Scalar scalar, const Tensor &target, Change change) {
    EXPECT(is_float(source.type) || !is_float(scalar.type), "an integer tensor needs an integer scalar");
    op.in_place_allowed = true;
    auto apply = [=](auto values, auto operand) {
        change(values, operand);
        target.set(values);
    };
    op.run = [=] {
        is_float(source.type) ? apply(source.floats(), rounded(source.type, scalar.real))
                              : apply(source.integers(), scalar.integer);
    };
}

std::vector<float> read_like(const std::vector<float> &, const Tensor &tensor) { return tensor.floats(); }
std::vector<int64_t> read_like(const std::vector<int64_t> &, const Tensor &tensor) {
    return tensor.integers();
}

template <class Test> void compare(Operator &op, In self, const aclScalar *other, Out out, Test test) {
    Tensor source = op.input("self", self), target = op.output("out", out);
    target.expect(BOOL, source.shape);
    map(op, source, op.scalar(other), target, [=](auto &values, auto bound) {
        for (auto &value : values) value = test(value, bound);
    });
}

template <class Function> void map_floats(Operator &op, In self, Out out, Function function) {
    Tensor source = op.input("self", self), target = op.output("out", out);
    EXPECT(is_float(source.type), "self must be a float");
    target.expect(source.type, source.shape);
    map(op, source, {}, target, [=](auto &values, auto) {
        for (auto &value : values) value = function(value);
    });
}

} // namespace

OPERATOR(aclnnAdd, In self, In other, const aclScalar *alpha, Out out) {
    Tensor target = op.output("out", out), left = op.input("self", self), right = op.input("other", other);
    EXPECT(left.type == target.type && right.type == target.type, "the types differ");
    for (size_t back = 1; back <= target.shape.size(); back++)
        EXPECT(target.shape.end()[-back] == 1 ||
                   target.shape.end()[-back] == left.dim(left.shape.size() - back) ||
                   target.shape.end()[-back] == right.dim(right.shape.size() - back),
               "out is larger than the operands broadcast to");
    map(op, left.broadcast(target.shape), op.scalar(alpha), target,
        [right = right.broadcast(target.shape)](auto &values, auto factor) {
            auto others = read_like(values, right);
            // Any other factor goes to Axpy, which computes int32 in f32.
            bool in_f32 = factor != 1 && right.type == I32;
            for (size_t at = 0; at < values.size(); at++) {
                if (in_f32) values[at] = float(values[at]) + float(factor) * float(others[at]);
                else values[at] += factor * others[at];
            }
        });
}
END_OPERATOR

OPERATOR(aclnnMul, In self, In other, Out out) {
    Tensor target = op.output("out", out), left = op.input("self", self), right = op.input("other", other);
    for (const Tensor &tensor : {left, right, target}) tensor.expect(F32, target.shape);
    op.run = [=] {
        std::vector<float> values = left.floats(), factors = right.floats();
        for (size_t at = 0; at < values.size(); at++) values[at] *= factors[at];
        target.set(values);
    };
}
END_OPERATOR

OPERATOR(aclnnMuls, In self, const aclScalar *other, Out out) {
    Tensor source = op.input("self", self), target = op.output("out", out);
    EXPECT(source.type == I32, "the emulator multiplies only int32");
    target.expect(I32, source.shape);
    map(op, source, op.scalar(other), target, [](auto &values, auto factor) {
        for (auto &value : values) value *= factor;
    });
}
END_OPERATOR

OPERATOR(aclnnFloorDivides, In self, const aclScalar *other, Out out) {
    Tensor source = op.input("self", self), target = op.output("out", out);
    target.expect(source.type, source.shape);
    Scalar divisor = op.scalar(other);
    EXPECT(divisor.real != 0, "the divisor is 0");
    // The wrapper promotes to the scalar's type. The kernel divides int64 as integers, with no step that would
    // round a negative quotient down, and everything else in f32.
    bool wide = divisor.type == I64;
    if (wide) op.workspace = 2 * size_of(I64) * source.elements();
    map(op, source, divisor, target, [=](auto &values, auto by) {
        for (auto &value : values) {
            if (wide) value /= by;
            else value = std::floor(float(value) / float(by));
        }
    });
}
END_OPERATOR

OPERATOR(aclnnLeScalar, In self, const aclScalar *other, Out out) {
    compare(op, self, other, out, std::less_equal<>());
}
END_OPERATOR
OPERATOR(aclnnNeScalar, In self, const aclScalar *other, Out out) {
    compare(op, self, other, out, std::not_equal_to<>());
}
END_OPERATOR

OPERATOR(aclnnInplaceMaskedFillScalar, Out self, In mask, const aclScalar *value) {
    Tensor target = op.output("self", self), chosen = op.input("mask", mask).broadcast(target.shape);
    EXPECT(chosen.type == BOOL, "mask must be bool");
    map(op, target, op.scalar(value), target, [=](auto &values, auto filling) {
        std::vector<char> flags = chosen.bytes();
        for (size_t at = 0; at < values.size(); at++) {
            ASSUME(flags[at] == 0 || flags[at] == 1, "the mask holds %d", flags[at]);
            if (flags[at]) values[at] = filling;
        }
    });
}
END_OPERATOR

OPERATOR(aclnnLog, In self, Out out) {
    map_floats(op, self, out, [](float value) { return std::log(value); });
}
END_OPERATOR

OPERATOR(aclnnSoftmax, In self, int64_t dim, Out out) {
    Tensor source = op.input("self", self), target = op.output("out", out);
    EXPECT(source.type == F32 && dim == 0, "the emulator takes only f32, along axis 0");
    target.expect(F32, source.shape);
    op.run = [=] {
        std::vector<float> values = source.floats();
        size_t columns = values.size() / source.dim(0);
        for (size_t column = 0; column < columns; column++) {
            float peak = -INFINITY, total = 0;
            for (size_t at = column; at < values.size(); at += columns) peak = std::max(peak, values[at]);
            for (size_t at = column; at < values.size(); at += columns)
                total += values[at] = std::exp(values[at] - peak);
            for (size_t at = column; at < values.size(); at += columns) values[at] /= total;
        }
        target.set(values);
    };
}
END_OPERATOR

OPERATOR(aclnnNanToNum, In self, float nan, float high, float low, Out out) {
    map_floats(op, self, out, [=](float value) {
        return std::isnan(value) ? nan : !std::isinf(value) ? value : value > 0 ? high : low;
    });
}
END_OPERATOR

OPERATOR(aclnnDynamicQuant, In x, In smooth_scales, In y, In scale) {
    Tensor source = op.input("x", x), target = op.output("y", y), scales = op.output("scale", scale);
    EXPECT(is_half(source.type) && source.shape.size() >= 2 && !smooth_scales,
           "x must be 16-bit with two axes or more, and not smoothed");
    target.expect(I8, source.shape);
    scales.expect(F32, {source.shape.begin(), source.shape.end() - 1});
    op.run = [=] {
        std::vector<float> values = source.floats(), factors;
        for (size_t start = 0, width = source.shape.back(); start < values.size(); start += width) {
            float largest = 0;
            for (size_t at = start; at < start + width; at++)
                largest = std::max(largest, std::fabs(values[at]));
            factors.push_back(largest / 127);
            for (size_t at = start; at < start + width; at++)
                values[at] = std::nearbyint(values[at] / factors.back());
        }
        target.set(values);
        scales.set(factors);
    };
}
END_OPERATOR

// As on the device, an empty part is weighted by 0 and not skipped, and all parts empty gives NaN.
OPERATOR(aclnnAttentionUpdate, const aclTensorList *lse, const aclTensorList *local_out, int64_t update_type,
         Out out, Out lse_out) {
    std::vector<Tensor> logs = op.list("lse", lse), parts = op.list("localOut", local_out);
    Tensor target = op.output("out", out), total = lse_out ? op.output("lseOut", lse_out) : Tensor{};
    int64_t rows = target.dim(0), width = target.dim(1);
    EXPECT(!parts.empty() && parts.size() <= 128 && logs.size() == parts.size(),
           "there must be 1 to 128 parts, each with its lse");
    EXPECT(update_type == total.present, "lseOut must be null for updateType 0, and given for 1");
    EXPECT(is_float(target.type) && width > 0 && width % 8 == 0 && width <= 512,
           "out must be float, and a multiple of 8 up to 512 wide");
    if (total) total.expect(F32, {rows});
    for (size_t s = 0; s < parts.size(); s++) {
        logs[s].expect(F32, {rows});
        parts[s].expect(target.type, target.shape);
        for (const Tensor &member : {logs[s], parts[s]})
            REQUIRE(!member.dense() || uintptr_t(member.address) % 32 == 0, BAD_ARGUMENT,
                    "%s[%zu] is not aligned to 32 bytes", member.name, s);
    }
    op.run = [=] {
        std::vector<std::vector<float>> weights;
        std::vector<float> top(rows, -INFINITY), sums(rows), result(rows * width);
        for (const Tensor &log : logs) weights.push_back(log.floats());
        for (int64_t row = 0; row < rows; row++) {
            for (auto &part : weights)
                top[row] = std::max(top[row], part[row] = part[row] == INFINITY ? -INFINITY : part[row]);
            for (auto &part : weights) sums[row] += std::exp(part[row] - top[row]);
            top[row] += std::log(sums[row]);
            for (auto &part : weights) part[row] = std::exp(part[row] - top[row]);
        }
        for (size_t s = 0; s < parts.size(); s++) {
            std::vector<float> values = parts[s].floats();
            for (size_t at = 0; at < values.size(); at++) result[at] += weights[s][at / width] * values[at];
        }
        target.set(result);
        if (total) total.set(top);
    };
}
END_OPERATOR
