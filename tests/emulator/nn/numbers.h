// Element types, and their conversions with rounding to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emu {

// Numbered as in aclDataType.
enum Type { F32 = 0, F16 = 1, I8 = 2, I32 = 3, U8 = 4, I16 = 6, I64 = 9, BOOL = 12, BF16 = 27 };

// 0 for a type that the emulator lacks.
inline int64_t size_of(int type) {
    switch (type) {
    case I8:
    case U8:
    case BOOL: return 1;
    case F16:
    case BF16:
    case I16: return 2;
    case F32:
    case I32: return 4;
    case I64: return 8;
    default: return 0;
    }
}

inline bool is_half(int type) { return type == F16 || type == BF16; }
inline bool is_float(int type) { return type == F32 || is_half(type); }

template <class T> T peek(const void *bytes) {
    T value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

template <class T> void poke(void *bytes, T value) { memcpy(bytes, &value, sizeof value); }

inline float from_bf16(uint16_t bits) {
    uint32_t wide = uint32_t(bits) << 16;
    return peek<float>(&wide);
}

inline uint16_t to_bf16(float value) {
    uint32_t bits = peek<uint32_t>(&value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_f16(uint16_t bits) {
    uint32_t shifted = uint32_t(bits & 0x7fff) << 13;
    float size = (bits & 0x7c00) != 0x7c00 ? peek<float>(&shifted) * 0x1p112f : bits & 0x3ff ? NAN : INFINITY;
    return bits & 0x8000 ? -size : size;
}

inline uint16_t to_f16(float value) {
    uint16_t sign = std::signbit(value) ? 0x8000 : 0;
    float size = std::fabs(value);
    if (std::isnan(value)) return 0x7fff;
    if (size >= 65520) return sign | 0x7c00;
    if (size < 0x1p-14f) return sign | uint16_t(std::nearbyint(size * 0x1p24f));
    uint32_t bits = peek<uint32_t>(&size) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline float rounded(int type, float value) {
    return type == BF16 ? from_bf16(to_bf16(value)) : type == F16 ? from_f16(to_f16(value)) : value;
}

template <class T> T load(int type, const void *bytes) {
    switch (type) {
    case F32: return peek<float>(bytes);
    case F16: return from_f16(peek<uint16_t>(bytes));
    case BF16: return from_bf16(peek<uint16_t>(bytes));
    case I8: return peek<int8_t>(bytes);
    case I16: return peek<int16_t>(bytes);
    case I32: return peek<int32_t>(bytes);
    case I64: return peek<int64_t>(bytes);
    default: return peek<uint8_t>(bytes);
    }
}

inline int64_t truncated(int64_t value) { return value; }
inline int64_t truncated(double value) {
    return std::isnan(value) ? 0 : std::fmax(-9e18, std::fmin(9e18, value));
}

template <class T> void store(int type, void *bytes, T value) {
    switch (type) {
    case F32: return poke<float>(bytes, value);
    case F16: return poke(bytes, to_f16(value));
    case BF16: return poke(bytes, to_bf16(value));
    case BOOL: return poke<uint8_t>(bytes, value != 0);
    case I16: return poke<int16_t>(bytes, truncated(value));
    case I32: return poke<int32_t>(bytes, truncated(value));
    case I64: return poke<int64_t>(bytes, truncated(value));
    default: return poke<uint8_t>(bytes, truncated(value));
    }
}

// Makes one element plainly wrong, yet not so wild that it would fault as an index.
inline void spoil(int type, void *bytes) {
    float value = load<float>(type, bytes);
    store(type, bytes,
          is_float(type) ? (std::fabs(value) < 1e4f ? 8 + std::fabs(value) * 2 : 0)
          : value > 0    ? value - 1
                         : value + 1);
}

} // namespace emu
