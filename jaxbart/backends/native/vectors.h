// Vectors as wide as the build's target, AVX2 or AVX-512, and helpers that both kernels use.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <vector>

#define UNROLLED _Pragma("GCC unroll 32")

namespace jaxbart {

#ifdef __AVX512F__
#define WIDE(intrinsic) _mm512_##intrinsic
using Floats = __m512;
using Bits = __m512i;
using HalfBits = __m256i;
using Integers = __v16su;  // Unsigned, so that sums may wrap around.
constexpr int kRegisters = 32;

inline Floats Repeat(__m128 four) { return _mm512_broadcast_f32x4(four); }

// Four words from each of the places `lines[0]`, `lines[4]` and so on.
inline Bits LoadFours(const __m128i* const* lines, int64_t at) {
  const __m256i low = _mm256_loadu2_m128i(lines[4] + at, lines[0] + at);
  const __m256i high = _mm256_loadu2_m128i(lines[12] + at, lines[8] + at);
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

// Two vectors of 32-bit integers as one of 16-bit integers.
inline Bits Narrow(Bits low, Bits high) {
  return _mm512_permutexvar_epi64(Bits{0, 2, 4, 6, 1, 3, 5, 7}, _mm512_packs_epi32(low, high));
}

// Adds up a vector's groups of four lanes, neighbours first.
inline __m128 SumFours(Floats v) {
  const Floats pairs = v + _mm512_shuffle_f32x4(v, v, 0b10110001);
  return _mm512_castps512_ps128(pairs) + _mm512_extractf32x4_ps(pairs, 2);
}

inline __m128i SumFours(Integers v) {
  const __m256i half =
      _mm256_add_epi32(_mm512_castsi512_si256(Bits(v)), _mm512_extracti64x4_epi64(Bits(v), 1));
  return _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
}
#else
#define WIDE(intrinsic) _mm256_##intrinsic
using Floats = __m256;
using Bits = __m256i;
using HalfBits = __m128i;
using Integers = __v8su;
constexpr int kRegisters = 16;

inline Floats Repeat(__m128 four) { return _mm256_set_m128(four, four); }

inline Bits LoadFours(const __m128i* const* lines, int64_t at) {
  return _mm256_loadu2_m128i(lines[4] + at, lines[0] + at);
}

inline Bits Narrow(Bits low, Bits high) {
  return _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0b11011000);
}

inline __m128 SumFours(Floats v) { return _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1); }

inline __m128i SumFours(Integers v) {
  return _mm_add_epi32(_mm256_castsi256_si128(Bits(v)), _mm256_extracti128_si256(Bits(v), 1));
}
#endif

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kCacheLine = 64;

// Wrapped, because std::vector would drop a bare vector's alignment.
struct Vector {
  Floats lanes;
};

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline Floats Splat(float value) { return WIDE(set1_ps)(value); }
inline Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return WIDE(fmadd_ps)(a, b, sum); }
inline void Store(float* place, Floats values) { WIDE(storeu_ps)(place, values); }

inline HalfBits LoadHalf(const void* place) {
  HalfBits half;
  std::memcpy(&half, place, sizeof(half));
  return half;
}

inline Floats Load(const float* values) { return WIDE(loadu_ps)(values); }
inline Floats Load(const Float16* values) { return WIDE(cvtph_ps)(LoadHalf(values)); }
inline Floats Load(const Bfloat16* values) {
  return Floats(Integers(WIDE(cvtepu16_epi32)(LoadHalf(values))) << 16);
}

// The sum of each vector's lanes.
template <typename Lanes>
inline auto SumEach(Lanes a, Lanes b, Lanes c, Lanes d) {
  auto add_neighbours = [](Lanes left, Lanes right) {
    return Lanes(WIDE(shuffle_ps)(Floats(left), Floats(right), 0b10001000)) +
           Lanes(WIDE(shuffle_ps)(Floats(left), Floats(right), 0b11011101));
  };
  return SumFours(add_neighbours(add_neighbours(a, b), add_neighbours(c, d)));
}

// Transposes each square of 4 x 4 words in four vectors.
inline void TransposeFours(Bits* v) {
  const Bits a = WIDE(unpacklo_epi32)(v[0], v[1]), b = WIDE(unpacklo_epi32)(v[2], v[3]);
  const Bits c = WIDE(unpackhi_epi32)(v[0], v[1]), d = WIDE(unpackhi_epi32)(v[2], v[3]);
  v[0] = WIDE(unpacklo_epi64)(a, b);
  v[1] = WIDE(unpackhi_epi64)(a, b);
  v[2] = WIDE(unpacklo_epi64)(c, d);
  v[3] = WIDE(unpackhi_epi64)(c, d);
}

// Working memory that only grows, so that a decoding step allocates and clears nothing.
template <typename T>
T* Reserve(std::vector<T>& scratch, size_t size) {
  if (scratch.size() < size) scratch.resize(size);
  return scratch.data();
}

}  // namespace jaxbart
