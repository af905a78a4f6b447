// Tensors and the two-phase operator protocol, from libnnopbase.so.
#pragma once

#include "../runtime/runtime.h"
#include "numbers.h"

// What an operator's first phase checks. Such an error always reaches the caller, who may be probing.
#define EXPECT(condition, ...) REFUSE_UNLESS(condition, emu::TILING_REFUSED, __VA_ARGS__)
// What a kernel relies on. Hardware would fault or, worse, carry on.
#define ASSUME(condition, ...) REQUIRE(condition, emu::DEVICE_FAULT, __VA_ARGS__)

namespace emu {

using In = const aclTensor *;
using Out = aclTensor *;
using Shape = std::vector<int64_t>;
int64_t product(const Shape &shape);
std::string text(const Shape &shape);

struct Tensor {
    static constexpr const char *kind = "tensor";
    const char *name = "";
    bool present = false;
    int type = 0, device = -1;
    Shape shape, strides;
    // Of the first element.
    char *address = nullptr;

    explicit operator bool() const { return present; }
    int64_t elements() const { return product(shape); }
    int64_t dim(size_t axis) const { return axis < shape.size() ? shape[axis] : -1; }
    // Bytes from the first element to the end of the last.
    int64_t extent() const;
    bool dense() const;
    // Whether only axis 0 has gaps.
    bool dense_within_rows() const;
    // The same shape from the same address, as a kernel sees it that ignores the strides from `axis` on.
    Tensor taken_as_dense(size_t axis) const;
    void expect(int wanted_type, const Shape &wanted_shape) const;
    Tensor broadcast(const Shape &target) const;
    // Element `index` of axis 0.
    Tensor at(int64_t index) const;
    // Its bytes, for the check on races.
    Access access(bool written) const;

    // The rest reads or writes device memory, so it is for queued work only. Elements come in row-major
    // order.
    std::vector<char> bytes() const;
    void set_bytes(const char *source) const;
    std::vector<float> floats() const;
    std::vector<int64_t> integers() const;
    void set(const std::vector<float> &values) const;
    void set(const std::vector<int64_t> &values) const;
};

struct TensorList {
    static constexpr const char *kind = "tensor list";
    std::vector<const void *> members;
};

struct Scalar {
    static constexpr const char *kind = "scalar";
    int type;
    float real;
    int64_t integer;
};

// A call in its first phase, and then the executor that the second consumes.
class Operator {
  public:
    static constexpr const char *kind = "executor";
    std::string name;
    int device;
    uint64_t workspace = 0;
    // Whether a part of it runs on the device's slow general-purpose cores.
    bool on_ai_cpu = false;
    // Its line in the trace, if it has one.
    std::string sizes;
    std::function<void()> run;

    Tensor input(const char *what, const void *handle);
    Tensor optional(const char *what, const void *handle);
    Tensor output(const char *what, const void *handle);
    // Refuses outputs that share memory with another operand, unless the two are the same view and that is
    // allowed.
    void check_overlap() const;
    bool in_place_allowed = false;

    // Appends the call to the file that the setting "record" names, as tests/vendor reads it.
    void record(const char *source, const std::string &attributes) const;

    struct Operand {
        const void *handle;
        Tensor tensor;
        bool written;
    };
    std::vector<Operand> operands;
    // Descriptors other than tensors, which must last until the second phase too.
    std::vector<std::pair<const char *, const void *>> descriptors;
    Scalar scalar(const void *handle);
    std::vector<Tensor> list(const char *what, const void *handle);
};

// `prepare` checks the arguments and sets `run`.
int first_phase(const char *name, uint64_t *workspace, void *executor,
                const std::function<void(Operator &)> &prepare);
int second_phase(const char *name, void *workspace, uint64_t bytes, void *executor, void *stream);

} // namespace emu

// Defines both phases of the operator `name`, whose first has the type `declared`. The lambda that prepares
// it follows, and then END_OPERATOR.
#define OPERATOR_AS(name, declared, ...)                                                                    \
    extern "C" aclnnLaunch_fn name;                                                                         \
    extern "C" declared name##GetWorkspaceSize;                                                             \
    extern "C" int32_t name(void *workspace, uint64_t bytes, aclOpExecutor *executor, aclrtStream stream) { \
        return emu::second_phase(#name, workspace, bytes, executor, stream);                                \
    }                                                                                                       \
    extern "C" int32_t name##GetWorkspaceSize(__VA_ARGS__, uint64_t *bytes, aclOpExecutor **executor) {     \
        return emu::first_phase(#name, bytes, executor, [&](emu::Operator &op)
#define OPERATOR(name, ...) OPERATOR_AS(name, name##GetWorkspaceSize_fn, __VA_ARGS__)
#define END_OPERATOR ); \
    }
