// softmax(Q K^T / sqrt(width)) V, for eight queries at a time, one in each vector lane.
//
// Keys that none of the eight may see are never read, so padding, unwritten cache slots and
// abandoned beams cost nothing. Sums run over keys in order, so hidden keys change no bits either.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "parallel.h"
#include "vectors.h"

namespace jaxbart {

constexpr int kMaxHeadWidth = 256;
constexpr int kKeysPerChunk = 16;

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

// A chunk of visible keys or values as float32. A short last chunk repeats its last row.
template <typename Stored>
struct Chunk {
  const float* rows[kKeysPerChunk];
  alignas(32) float widened[kKeysPerChunk * kMaxHeadWidth];

  Chunk(const Stored* head, int64_t width, const int32_t* visible, int64_t remaining) {
    for (int64_t k = 0; k < kKeysPerChunk; ++k) {
      const Stored* row = head + visible[std::min(k, remaining - 1)] * width;
      const Stored* later = head + visible[std::min(k + kKeysPerChunk, remaining - 1)] * width;
      for (int64_t i = 0; i < width; i += kCacheLine / sizeof(Stored)) __builtin_prefetch(later + i);
      if constexpr (std::is_same_v<Stored, float>) {
        rows[k] = row;
      } else {
        rows[k] = widened + k * width;
        for (int64_t i = 0; i < width; i += kLanes) {
          _mm256_store_ps(widened + k * width + i, Load(row + i));
        }
      }
    }
  }
};

template <typename Stored>
void ScoreKeys(const __m256* queries, const Stored* keys, int64_t width, const int32_t* visible,
               int64_t count, Vector* scores) {
  for (int64_t first = 0; first < count; first += kKeysPerChunk) {
    Chunk<Stored> chunk(keys, width, visible + first, count - first);
    for (int group = 0; group < kKeysPerChunk; group += kLanes) {
      __m256 sums[kLanes] = {};
      for (int64_t i = 0; i < width; ++i) {
        UNROLLED for (int k = 0; k < kLanes; ++k) {
          sums[k] = _mm256_fmadd_ps(_mm256_set1_ps(chunk.rows[group + k][i]), queries[i], sums[k]);
        }
      }
      UNROLLED for (int k = 0; k < kLanes; ++k) scores[first + group + k].lanes = sums[k];
    }
  }
}

// Turns scores into unnormalised weights, and returns what to divide by.
inline __m256 Exponentiate(Vector* scores, const uint64_t* mask, const int32_t* visible,
                           int64_t count) {
  __m256 largest = _mm256_set1_ps(-3e38f), total = _mm256_setzero_ps();
  for (int64_t k = 0; k < count; ++k) {
    __m256i sees = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(mask[visible[k]]));
    __m256 hidden = __m256(_mm256_cmpeq_epi32(sees, _mm256_setzero_si256()));
    scores[k].lanes = _mm256_blendv_ps(scores[k].lanes, _mm256_set1_ps(-INFINITY), hidden);
    largest = _mm256_max_ps(largest, scores[k].lanes);
  }
  for (int64_t k = 0; k < count; ++k) total += scores[k].lanes = Exp(scores[k].lanes - largest);
  // The best key weighs 1, so this only spares a query that sees nothing from 0 / 0.
  return _mm256_max_ps(_mm256_set1_ps(1.0f), total);
}

template <typename Stored>
void MixValues(const Vector* weights, const Stored* values, int64_t width, const int32_t* visible,
               int64_t count, __m256* mixed) {
  std::fill_n(mixed, width, _mm256_setzero_ps());
  for (int64_t first = 0; first < count; first += kKeysPerChunk) {
    Chunk<Stored> chunk(values, width, visible + first, count - first);
    const int64_t size = std::min<int64_t>(kKeysPerChunk, count - first);
    for (int64_t i = 0; i < width; i += kLanes) {
      __m256 sums[kLanes];
      UNROLLED for (int j = 0; j < kLanes; ++j) sums[j] = mixed[i + j];
      for (int64_t k = 0; k < size; ++k) {
        UNROLLED for (int j = 0; j < kLanes; ++j) {
          __m256 value = _mm256_set1_ps(chunk.rows[k][i + j]);
          sums[j] = _mm256_fmadd_ps(value, weights[first + k].lanes, sums[j]);
        }
      }
      UNROLLED for (int j = 0; j < kLanes; ++j) mixed[i + j] = sums[j];
    }
  }
}

struct AttentionArguments {
  const float* query;        // [batch, heads, queries, width]
  const void *key, *value;   // [batch, heads, keys, width]
  const uint64_t* mask;      // [batch, tiles, keys], a byte for each of a tile's eight queries
  float* output;             // as `query`
  int64_t batch, heads, queries, keys, width;
};

template <typename Stored>
void AttendTile(const AttentionArguments& a, int64_t head, int64_t tile) {
  static thread_local std::vector<int32_t> visible_scratch;
  static thread_local std::vector<Vector> score_scratch;
  int32_t* visible = Reserve(visible_scratch, a.keys);
  Vector* scores = Reserve(score_scratch, a.keys + kKeysPerChunk);

  const uint64_t* mask = a.mask + (head / a.heads * CeilDiv(a.queries, kLanes) + tile) * a.keys;
  int64_t count = 0;
  for (int32_t key = 0; key < a.keys; ++key) {
    visible[count] = key;
    count += mask[key] != 0;
  }

  const int64_t lanes = std::min<int64_t>(kLanes, a.queries - tile * kLanes);
  const int64_t place = (head * a.queries + tile * kLanes) * a.width;
  const float scale = 1.0f / std::sqrt(float(a.width));
  __m256 queries[kMaxHeadWidth], mixed[kMaxHeadWidth];
  std::fill_n(queries, a.width, _mm256_setzero_ps());
  for (int64_t lane = 0; lane < lanes; ++lane) {
    const float* query = a.query + place + lane * a.width;
    for (int64_t i = 0; i < a.width; ++i) queries[i][lane] = query[i] * scale;
  }

  const int64_t offset = head * a.keys * a.width;
  ScoreKeys(queries, static_cast<const Stored*>(a.key) + offset, a.width, visible, count, scores);
  const __m256 total = Exponentiate(scores, mask, visible, count);
  MixValues(scores, static_cast<const Stored*>(a.value) + offset, a.width, visible, count, mixed);

  for (int64_t i = 0; i < a.width; ++i) mixed[i] /= total;
  for (int64_t lane = 0; lane < lanes; ++lane) {
    for (int64_t i = 0; i < a.width; ++i) a.output[place + lane * a.width + i] = mixed[i][lane];
  }
}

template <typename Stored>
void Attention(ffi::ThreadPool& pool, const AttentionArguments& a) {
  ParallelFor(pool, a.batch * a.heads, [&](int64_t head) {
    for (int64_t tile = 0; tile * kLanes < a.queries; ++tile) AttendTile<Stored>(a, head, tile);
  });
}

}  // namespace jaxbart
