// Descriptors, and the two phases of every operator.
#include <fcntl.h>
#include <unistd.h>

#include "tensor.h"

namespace emu {
namespace {

bool same_view(const Tensor &a, const Tensor &b) {
    return a.address == b.address && a.type == b.type && a.shape == b.shape && a.strides == b.strides;
}

// Whether two dense tensors share a byte. Strided ones may interleave, so only their first elements are
// compared.
bool overlap(const Tensor &a, const Tensor &b) {
    if (!a || !b || !a.elements() || !b.elements()) return false;
    if (!a.dense() || !b.dense()) return a.address == b.address;
    return a.address < b.address + b.extent() && b.address < a.address + a.extent();
}

bool is_transposed_dense(const Tensor &view) {
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (size_t axis = 0; axis < view.shape.size(); axis++)
        if (view.shape[axis] > 1) axes.push_back({view.strides[axis], view.shape[axis]});
    std::sort(axes.begin(), axes.end());
    int64_t run = 1;
    for (auto [stride, size] : axes) {
        if (stride != run) return false;
        run *= size;
    }
    return true;
}

// Operators compute a dense result, which ViewCopy then spreads over a strided output. On A2 and A3 the AI cores
// do that for one level of gaps, or for up to three around runs of 32 elements. Axes of size 1 count too.
bool needs_ai_cpu(const Tensor &output) {
    if (output.dense() || is_transposed_dense(output)) return false;
    int64_t gaps = 0, run = 0, next_stride = 1;
    for (size_t axis = output.shape.size(); axis-- > 0;) {
        if (output.strides[axis] != next_stride && gaps++ == 0) run = next_stride;
        if (output.strides[axis] < run) return true;
        next_stride = output.strides[axis] * output.shape[axis];
    }
    return gaps > (run >= 32 ? 3 : 1);
}

template <class Handle> Handle *create(const char *name, const std::function<void *()> &make) {
    void *handle = nullptr;
    call(name, BAD_ARGUMENT, [&] { handle = make(); });
    return static_cast<Handle *>(handle);
}

} // namespace

Tensor Operator::optional(const char *what, const void *handle) {
    Tensor tensor = handle ? *find<Tensor>(handle) : Tensor{};
    tensor.name = what, tensor.device = device;
    if (tensor) check_range(device, tensor.address, tensor.extent(), what);
    operands.push_back({handle, tensor, false});
    return tensor;
}

Tensor Operator::input(const char *what, const void *handle) {
    REQUIRE(handle, NULL_ARGUMENT, "%s is null", what);
    return optional(what, handle);
}

Tensor Operator::output(const char *what, const void *handle) {
    Tensor tensor = input(what, handle);
    for (size_t axis = 0; axis < tensor.shape.size(); axis++)
        REQUIRE(tensor.shape[axis] <= 1 || tensor.strides[axis] > 0 || !tensor.elements(), BAD_ARGUMENT,
                "the output %s is broadcast", what);
    operands.back().written = true;
    return tensor;
}

Scalar Operator::scalar(const void *handle) {
    descriptors.push_back({Scalar::kind, handle});
    return *find<Scalar>(handle);
}

std::vector<Tensor> Operator::list(const char *what, const void *handle) {
    descriptors.push_back({TensorList::kind, handle});
    std::vector<Tensor> tensors;
    for (const void *member : find<TensorList>(handle)->members) tensors.push_back(input(what, member));
    return tensors;
}

void Operator::check_overlap() const {
    for (const Operand &a : operands)
        for (const Operand &b : operands)
            REQUIRE(&a == &b || !a.written || !overlap(a.tensor, b.tensor) ||
                        (in_place_allowed && same_view(a.tensor, b.tensor)),
                    BAD_ARGUMENT, "the output %s overlaps %s", a.tensor.name, b.tensor.name);
}

void Operator::record(const char *source, const std::string &attributes) const {
    std::string path = setting("record");
    if (path.empty()) return;
    std::string line = format("%s %lu %s", source, workspace, name.c_str() + strlen("aclnn"));
    for (bool written : {false, true}) {
        for (const Operand &operand : operands)
            if (operand.written == written)
                line += operand.tensor
                            ? format(" %d:%s", operand.tensor.type, text(operand.tensor.shape).c_str())
                            : " -";
        line += " /";
    }
    line += " " + attributes + "\n";
    // One write to a file in append mode, so that the lines of several processes stay whole.
    int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    bool written = file >= 0 && write(file, line.data(), line.size()) == ssize_t(line.size());
    close(file);
    REQUIRE(written, OPERATOR_RUNTIME, "cannot record to %s", path.c_str());
}

int first_phase(const char *name, uint64_t *workspace, void *executor,
                const std::function<void(Operator &)> &prepare) {
    return call((name + std::string("GetWorkspaceSize")).c_str(), OPERATOR_RUNTIME, [&] {
        REQUIRE(workspace && executor, NULL_ARGUMENT, "workspaceSize or executor is null");
        auto op = std::make_shared<Operator>();
        op->name = name, op->device = current_context()->device;
        prepare(*op);
        op->check_overlap();
        // A strided operand goes through a dense copy.
        for (auto &[handle, tensor, written] : op->operands) {
            if (tensor.dense()) continue;
            op->workspace += (tensor.elements() * size_of(tensor.type) / 512 + 1) * 512;
            op->on_ai_cpu |= written && needs_ai_cpu(tensor);
        }
        *workspace = op->workspace;
        poke(executor, new_handle(op));
    });
}

int second_phase(const char *name, void *workspace, uint64_t bytes, void *executor, void *stream) {
    return release(name, OPERATOR_RUNTIME, [&] {
        auto op = find<Operator>(executor);
        drop_handle(Operator::kind, executor);
        if (failing_on_demand()) return;
        REQUIRE(op->name == name, BAD_ARGUMENT, "the executor is of %s", op->name.c_str());
        REQUIRE(stream_device(stream) == op->device, BAD_ARGUMENT, "the executor is of device %d",
                op->device);
        REQUIRE(bytes >= op->workspace, BAD_ARGUMENT, "the workspace has %lu bytes, but needs %lu", bytes,
                op->workspace);
        REQUIRE(!op->workspace || uintptr_t(workspace) % 32 == 0, BAD_ARGUMENT,
                "the workspace is not aligned");
        Tensor scratch{"the workspace",
                       true,
                       I8,
                       op->device,
                       {int64_t(op->workspace)},
                       {1},
                       static_cast<char *>(workspace)};
        check_range(op->device, workspace, op->workspace, scratch.name);
        for (auto [kind, handle] : op->descriptors) find_handle(kind, handle);
        for (auto &operand : op->operands) {
            if (operand.handle) find<Tensor>(operand.handle);
            REQUIRE(!overlap(operand.tensor, scratch), BAD_ARGUMENT, "%s lies in the workspace",
                    operand.tensor.name);
        }
        std::vector<Access> accesses = {scratch.access(true)};
        for (auto &operand : op->operands)
            if (operand.tensor) accesses.push_back(operand.tensor.access(operand.written));
        declare(stream, name, accesses);
        if (!op->sizes.empty()) trace(op->device, op->sizes);
        if (op->on_ai_cpu) count("aicpu", op->device);
        launch(stream, name, [op, scratch] {
            check_range(op->device, scratch.address, op->workspace, scratch.name);
            for (auto &[handle, tensor, written] : op->operands)
                if (tensor) check_range(op->device, tensor.address, tensor.extent(), tensor.name);
            op->run();
            for (auto &[handle, tensor, written] : op->operands) {
                if (!written || !tensor || !sabotaged(op->name)) continue;
                std::vector<char> values = tensor.bytes();
                for (size_t at = 0; at < values.size(); at += size_of(tensor.type))
                    spoil(tensor.type, &values[at]);
                tensor.set_bytes(values.data());
            }
        });
    });
}

} // namespace emu

using namespace emu;

EXPORT(aclTensor *, aclCreateTensor)(const int64_t *shape, uint64_t axes, aclDataType type,
                                     const int64_t *strides, int64_t offset, aclFormat layout,
                                     const int64_t *storage, uint64_t storage_axes, void *data) {
    return create<aclTensor>("aclCreateTensor", [&] {
        REQUIRE(axes <= 8 && (!axes || (shape && strides)) && (!storage_axes || storage), BAD_ARGUMENT,
                "the shape is null or has over 8 axes");
        REQUIRE(size_of(type) && layout == ACL_FORMAT_ND, BAD_ARGUMENT, "unknown dtype %d or format %d", type,
                layout);
        REQUIRE(uintptr_t(data) % 32 == 0, BAD_ARGUMENT, "the data at %p is not aligned to 32 bytes", data);
        Tensor tensor{"",
                      true,
                      type,
                      -1,
                      {shape, shape + axes},
                      {strides, strides + axes},
                      static_cast<char *>(data) + offset * size_of(type)};
        for (size_t axis = 0; axis < axes; axis++)
            REQUIRE(shape[axis] >= 0 && strides[axis] >= 0 && offset >= 0, BAD_ARGUMENT,
                    "a size, a stride or the offset is negative");
        REQUIRE(!tensor.elements() ||
                    offset + tensor.extent() / size_of(type) <= product({storage, storage + storage_axes}),
                BAD_ARGUMENT, "the view [%s] at offset %ld runs past its storage", text(tensor.shape).c_str(),
                offset);
        return new_handle(std::make_shared<Tensor>(tensor));
    });
}

EXPORT(aclScalar *, aclCreateScalar)(void *value, aclDataType type) {
    return create<aclScalar>("aclCreateScalar", [&] {
        REQUIRE(value && size_of(type), BAD_ARGUMENT, "the value is null, or dtype %d is unknown", type);
        int64_t integer = is_float(type) ? truncated(load<double>(type, value)) : load<int64_t>(type, value);
        return new_handle(std::make_shared<Scalar>(Scalar{type, load<float>(type, value), integer}));
    });
}

EXPORT(aclTensorList *, aclCreateTensorList)(const aclTensor *const *tensors, uint64_t size) {
    return create<aclTensorList>("aclCreateTensorList", [&] {
        for (uint64_t at = 0; at < size; at++) find<Tensor>(tensors[at]);
        return new_handle(
            std::make_shared<TensorList>(TensorList{std::vector<const void *>(tensors, tensors + size)}));
    });
}

EXPORT(aclnnStatus, aclDestroyTensor)(const aclTensor *tensor) {
    return release("aclDestroyTensor", BAD_ARGUMENT, [&] { drop_handle(Tensor::kind, tensor); });
}

EXPORT(aclnnStatus, aclDestroyScalar)(const aclScalar *scalar) {
    return release("aclDestroyScalar", BAD_ARGUMENT, [&] { drop_handle(Scalar::kind, scalar); });
}

EXPORT(aclnnStatus, aclDestroyTensorList)(const aclTensorList *list) {
    return release("aclDestroyTensorList", BAD_ARGUMENT, [&] {
        for (const void *member : find<TensorList>(list)->members) drop_handle(Tensor::kind, member);
        drop_handle(TensorList::kind, list);
    });
}

EXPORT(aclnnStatus, aclDestroyAclOpExecutor)(aclOpExecutor *executor) {
    return release("aclDestroyAclOpExecutor", BAD_ARGUMENT, [&] { drop_handle(Operator::kind, executor); });
}
