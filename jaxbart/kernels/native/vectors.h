// AVX2 helpers that both kernels use.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <vector>

#define UNROLLED _Pragma("GCC unroll 16")

namespace jaxbart {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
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

// Working memory that only grows, so that a decoding step allocates and clears nothing.
template <typename T>
T* Reserve(std::vector<T>& scratch, size_t size) {
  if (scratch.size() < size) scratch.resize(size);
  return scratch.data();
}

}  // namespace jaxbart
