// AVX2 helpers that both kernels use.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <vector>

#define UNROLLED _Pragma("GCC unroll 16")

namespace jaxbart {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
using Integers = __v8su;  // Unsigned, so that sums may wrap around.
constexpr int kLanes = 8;
constexpr int kCacheLine = 64;

// Wrapped, because std::vector would drop a bare __m256's alignment.
struct Vector {
  __m256 lanes;
};

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline __m256 Load(const float* values) { return _mm256_loadu_ps(values); }

inline __m256 Load(const Bfloat16* values) {
  __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(values));
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

inline __m256 Load(const Float16* values) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(values)));
}

// The sum of each vector's lanes.
inline __m128 SumEach(__m256 a, __m256 b, __m256 c, __m256 d) {
  __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

inline __m128i SumEach(Integers a, Integers b, Integers c, Integers d) {
  __m256i halves = _mm256_hadd_epi32(_mm256_hadd_epi32(__m256i(a), __m256i(b)),
                                     _mm256_hadd_epi32(__m256i(c), __m256i(d)));
  return _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

// Transposes the 4 x 4 words of 32 bits in each half of four vectors.
inline void TransposeHalves(__m256i* v) {
  const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
  const __m256i c = _mm256_unpackhi_epi32(v[0], v[1]), d = _mm256_unpackhi_epi32(v[2], v[3]);
  v[0] = _mm256_unpacklo_epi64(a, b);
  v[1] = _mm256_unpackhi_epi64(a, b);
  v[2] = _mm256_unpacklo_epi64(c, d);
  v[3] = _mm256_unpackhi_epi64(c, d);
}

// Working memory that only grows, so that a decoding step allocates and clears nothing.
template <typename T>
T* Reserve(std::vector<T>& scratch, size_t size) {
  if (scratch.size() < size) scratch.resize(size);
  return scratch.data();
}

}  // namespace jaxbart
