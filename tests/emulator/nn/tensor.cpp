// Strided access to device memory.
#include "tensor.h"

namespace emu {
namespace {

// Calls `visit(host, bytes)` for each contiguous run, in row-major order.
template <class Visit> void for_each_run(const Tensor &tensor, Visit visit) {
    if (tensor.elements() == 0) return;
    char *base = resolve(tensor.device, tensor.address, tensor.extent(), tensor.name);
    int64_t size = size_of(tensor.type), run = 1;
    int outer = tensor.shape.size();
    while (outer > 0 && (tensor.shape[outer - 1] == 1 || tensor.strides[outer - 1] == run))
        run *= tensor.shape[--outer];
    Shape index(outer);
    for (int64_t offset = 0;;) {
        visit(base + offset * size, run * size);
        int axis = outer - 1;
        for (; axis >= 0 && ++index[axis] == tensor.shape[axis]; axis--) {
            offset -= (index[axis] - 1) * tensor.strides[axis];
            index[axis] = 0;
        }
        if (axis < 0) return;
        offset += tensor.strides[axis];
    }
}

template <class T> std::vector<T> read_as(const Tensor &tensor) {
    std::vector<T> values(tensor.elements());
    T *next = values.data();
    int64_t type = tensor.type, size = size_of(type);
    for_each_run(tensor, [&](const char *host, int64_t bytes) {
        for (int64_t at = 0; at < bytes; at += size) *next++ = load<T>(type, host + at);
    });
    return values;
}

template <class T> void write_as(const Tensor &tensor, const std::vector<T> &values) {
    ASSUME(int64_t(values.size()) == tensor.elements(), "the emulator miscounted %s", tensor.name);
    const T *next = values.data();
    int64_t type = tensor.type, size = size_of(type);
    for_each_run(tensor, [&](char *host, int64_t bytes) {
        for (int64_t at = 0; at < bytes; at += size) store(type, host + at, *next++);
    });
}

} // namespace

int64_t product(const Shape &shape) {
    int64_t total = 1;
    for (int64_t size : shape) total *= size;
    return total;
}

std::string text(const Shape &shape) {
    std::string sizes;
    for (int64_t size : shape) sizes += (sizes.empty() ? "" : ",") + std::to_string(size);
    return sizes;
}

int64_t Tensor::extent() const {
    int64_t last = 0;
    for (size_t axis = 0; axis < shape.size(); axis++) last += (shape[axis] - 1) * strides[axis];
    return elements() ? (last + 1) * size_of(type) : 0;
}

bool Tensor::dense() const {
    int64_t run = 1;
    for (size_t axis = shape.size(); axis-- > 0; run *= shape[axis])
        if (shape[axis] > 1 && strides[axis] != run) return elements() == 0;
    return true;
}

bool Tensor::dense_within_rows() const {
    return dense() || (at(0).dense() && strides[0] >= at(0).elements());
}

Tensor Tensor::taken_as_dense(size_t axis) const {
    Tensor seen = *this;
    int64_t run = 1;
    for (size_t inner = shape.size(); inner-- > axis; run *= shape[inner]) seen.strides[inner] = run;
    return seen;
}

void Tensor::expect(int wanted_type, const Shape &wanted_shape) const {
    EXPECT(present, "%s must not be null", name);
    EXPECT(type == wanted_type, "%s has dtype %d, expected %d", name, type, wanted_type);
    EXPECT(shape == wanted_shape, "%s has shape [%s], expected [%s]", name, text(shape).c_str(),
           text(wanted_shape).c_str());
}

Tensor Tensor::broadcast(const Shape &target) const {
    Tensor wide = *this;
    wide.shape = target;
    wide.strides.assign(target.size(), 0);
    bool fits = shape.size() <= target.size();
    for (size_t axis = 0; fits && axis < shape.size(); axis++) {
        size_t place = target.size() - shape.size() + axis;
        if (shape[axis] == target[place]) wide.strides[place] = strides[axis];
        else fits = shape[axis] == 1;
    }
    EXPECT(fits, "%s [%s] does not broadcast to [%s]", name, text(shape).c_str(), text(target).c_str());
    return wide;
}

Tensor Tensor::at(int64_t index) const {
    ASSUME(index >= 0 && index < dim(0), "index %ld is outside %s [%s]", index, name, text(shape).c_str());
    Tensor part = *this;
    part.address += index * strides[0] * size_of(type);
    part.shape.erase(part.shape.begin());
    part.strides.erase(part.strides.begin());
    return part;
}

Access Tensor::access(bool written) const {
    int64_t size = size_of(type);
    Access access{name, address, size, written};
    for (size_t axis = 0; axis < shape.size(); axis++) access.axes.push_back({shape[axis], strides[axis] * size});
    return access;
}

std::vector<char> Tensor::bytes() const {
    std::vector<char> all;
    all.reserve(elements() * size_of(type));
    for_each_run(*this, [&](const char *host, int64_t bytes) { all.insert(all.end(), host, host + bytes); });
    return all;
}

void Tensor::set_bytes(const char *source) const {
    for_each_run(*this, [&](char *host, int64_t bytes) { memcpy(host, source, bytes), source += bytes; });
}

std::vector<float> Tensor::floats() const { return read_as<float>(*this); }
std::vector<int64_t> Tensor::integers() const { return read_as<int64_t>(*this); }
void Tensor::set(const std::vector<float> &values) const { write_as(*this, values); }
void Tensor::set(const std::vector<int64_t> &values) const { write_as(*this, values); }

} // namespace emu
