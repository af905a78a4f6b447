// Seeded random values, and arrays that show stray reads and writes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

constexpr float kInf = std::numeric_limits<float>::infinity(), kNan = std::numeric_limits<float>::quiet_NaN();

inline std::mt19937 generator;
inline int current_seed;

#define EXPECT(condition) \
    if (!(condition))     \
    std::fprintf(stderr, "seed %d, line %d: %s\n", current_seed, __LINE__, #condition), std::exit(1)

inline int64_t between(int64_t least, int64_t most)
{
    return std::uniform_int_distribution(least, most)(generator);
}
inline float uniform(float least, float most)
{
    return std::uniform_real_distribution(least, most)(generator);
}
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
