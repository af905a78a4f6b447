// Walks the queries of a batch, and finds their keys.
#pragma once

#include "paged.h"

namespace emu {

inline bool named(const char *layout, const char *name) { return layout && !strcmp(layout, name); }

// Eight partial sums, which the compiler can keep in vector registers.
inline float dot(const float *left, const float *right, int64_t length) {
    float lanes[8] = {};
    for (int64_t at = 0; at < length; at += 8)
        for (int lane = 0; lane < 8; lane++) lanes[lane] += left[at + lane] * right[at + lane];
    return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

inline void widen(int type, const char *bytes, int64_t length, float *values) {
    if (type == BF16)
        for (int64_t at = 0; at < length; at++) values[at] = from_bf16(peek<uint16_t>(bytes + 2 * at));
    else
        for (int64_t at = 0; at < length; at++) values[at] = load<float>(type, bytes + size_of(type) * at);
}

struct Query {
    int64_t token, request;
    // Its request's queries and keys.
    int64_t queries, keys;
    // The queries of its request that follow it.
    int64_t later;
};

struct Requests {
    Tensor query_lens, key_lens, table;
    // Whether `query_lens` starts with a 0.
    bool leading_zero = false;
    int64_t tokens = 0, block_size = 0;

    int64_t size() const { return query_lens.dim(0) - leading_zero; }

    // Checks the layouts, the lengths and the table, and gives the leading axes of a cache.
    Shape check(const char *query_layout, const char *key_layout, const char *paged, const Tensor &key) {
        EXPECT(named(query_layout, "TND"), "the emulator has only the query layout TND");
        EXPECT(tokens > 0, "there must be at least one query");
        EXPECT(query_lens && size() > 0, "there must be at least one request");
        query_lens.expect(I32, {size() + leading_zero});
        key_lens.expect(I32, {size()});
        if (named(key_layout, "TND")) {
            EXPECT(!table, "keys in TND have no block table");
            return {key.dim(0)};
        }
        EXPECT(named(key_layout, paged), "the key layout must be %s or TND", paged);
        table.expect(I32, {size(), table.dim(1)});
        block_size = key.dim(1);
        EXPECT(table.dim(1) > 0 && key.dim(0) > 0, "the block table and the cache must not be empty");
        EXPECT(block_size > 0 && block_size <= 1024 && block_size % 16 == 0,
               "block size %ld is not a multiple of 16 up to 1024", block_size);
        return {key.dim(0), block_size};
    }

    // Rows past the last request are left out: kernels do not write them.
    std::vector<Query> queries() const {
        std::vector<int64_t> ends = query_lens.integers(), lens = key_lens.integers();
        ASSUME(!leading_zero || ends[0] == 0, "%s must start with 0", query_lens.name);
        std::vector<Query> all;
        for (int64_t request = 0, start = 0; request < size(); request++) {
            int64_t end = ends[request + leading_zero];
            int64_t keys = lens[request] - (!table && request ? lens[request - 1] : 0);
            ASSUME(start <= end && end <= tokens, "%s[%ld] = %ld, after %ld and with %ld queries",
                   query_lens.name, request, end, start, tokens);
            ASSUME(keys >= 0 && (!table || keys <= table.dim(1) * block_size),
                   "request %ld has %ld keys, which its block table cannot hold", request, keys);
            for (int64_t token = start; token < end; token++)
                all.push_back({token, request, end - start, keys, end - token - 1});
            start = end;
        }
        return all;
    }
};

// The rows of one cache tensor.
class KeyRows {
  public:
    KeyRows(const Requests &requests, const Tensor &cache)
        : cache(cache), block_size(requests.block_size), columns(requests.table.dim(1)),
          places((requests.table ? requests.table : requests.key_lens).integers()) {}

    const char *find(int64_t request, int64_t position) const {
        int64_t outer = block_size ? places[request * columns + position / block_size]
                                   : position + (request ? places[request - 1] : 0);
        ASSUME(outer >= 0 && outer < cache.dim(0), "position %ld of request %ld is at %ld, outside %s [%s]",
               position, request, outer, cache.name, text(cache.shape).c_str());
        int64_t offset =
            outer * cache.strides[0] + (block_size ? position % block_size * cache.strides[1] : 0);
        int64_t size = size_of(cache.type);
        return resolve(cache.device, cache.address + offset * size, cache.shape.back() * size, cache.name);
    }

  private:
    const Tensor &cache;
    int64_t block_size, columns;
    std::vector<int64_t> places;
};

// The vendor's operators would copy a strided cache whole on every call, which no caller can want.
inline void expect_cache(const Tensor &cache, int type, Shape leading, const Shape &row) {
    leading.insert(leading.end(), row.begin(), row.end());
    cache.expect(type, leading);
    REQUIRE(cache.dense(), BAD_ARGUMENT, "%s is strided, so the operator would copy all of it", cache.name);
}

} // namespace emu
