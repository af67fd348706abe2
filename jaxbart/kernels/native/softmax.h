// What both forms of attention share: finding the keys to read, and weighing them.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace jaxbart {

struct AttentionArguments {
  const float* query;       // [batch, heads, queries, width]
  const void *key, *value;  // [batch, heads, keys, width]
  const uint64_t* mask;     // [batch, vectors, keys], a byte for each of a vector's eight queries
  float* output;            // as `query`
  int64_t batch, heads, queries, keys, width;
};

// The keys that a tile reads.
struct Visible {
  const int32_t* keys;
  int64_t count;
};

// Valid until this thread's next call.
template <int kVectors>
Visible FindVisible(const uint64_t* mask, int64_t total) {
  static thread_local std::vector<int32_t> scratch;
  int32_t* keys = Reserve(scratch, total);
  int64_t count = 0;
  for (int32_t key = 0; key < total; ++key) {
    uint64_t seen = 0;
    UNROLLED for (int v = 0; v < kVectors; ++v) seen |= mask[v * total + key];
    keys[count] = key;
    count += seen != 0;
  }
  return {keys, count};
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2; exactly 0 where float32 would underflow.
inline __m256 Exp(__m256 x) {
  __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  // ln(2) in two parts, the first short enough to multiply exactly.
  __m256 r = x - n * 0.693145751953125f - n * 1.42860682e-6f;
  __m256 series = _mm256_set1_ps(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = _mm256_fmadd_ps(series, r, _mm256_set1_ps(term));
  }
  __m256i exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
  __m256 underflows = _mm256_cmp_ps(x, _mm256_set1_ps(-87.0f), _CMP_LT_OQ);
  return _mm256_andnot_ps(underflows, series * __m256(_mm256_slli_epi32(exponent, 23)));
}

// Turns one vector's scores into unnormalised weights, and returns what to divide by.
inline __m256 Exponentiate(Vector* scores, int stride, const uint64_t* mask, Visible visible) {
  __m256 largest = _mm256_set1_ps(-3e38f), total = _mm256_setzero_ps();
  for (int64_t k = 0; k < visible.count; ++k) {
    __m256i sees = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(mask[visible.keys[k]]));
    __m256 hidden = __m256(_mm256_cmpeq_epi32(sees, _mm256_setzero_si256()));
    __m256& score = scores[k * stride].lanes;
    score = _mm256_blendv_ps(score, _mm256_set1_ps(-INFINITY), hidden);
    largest = _mm256_max_ps(largest, score);
  }
  for (int64_t k = 0; k < visible.count; ++k) {
    total += scores[k * stride].lanes = Exp(scores[k * stride].lanes - largest);
  }
  // The best key weighs 1, so this only spares a query that sees nothing from 0 / 0.
  return _mm256_max_ps(_mm256_set1_ps(1.0f), total);
}

}  // namespace jaxbart
