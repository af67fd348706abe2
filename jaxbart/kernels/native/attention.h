// softmax(Q K^T / sqrt(width)) V, for a tile of up to 24 queries at a time, one per vector lane.
//
// Keys that none of a tile's queries may see are never read, so padding, unwritten cache slots and
// abandoned beams cost nothing. Sums run over keys in order, so hidden keys change no bits either.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "parallel.h"
#include "vectors.h"

namespace jaxbart {

constexpr int kMaxHeadWidth = 256;
constexpr int kKeysPerChunk = 32;
constexpr int kMaxVectors = 3;  // Vectors of queries in a tile.

// Keys, or features of the values, handled at once: enough sums to fill the registers.
template <int kVectors>
constexpr int kGroup = kVectors == 1 ? 8 : 4;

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

// A chunk of visible keys or values as float32. A short last chunk repeats its last row, to
// fill a group.
template <typename Stored>
struct Chunk {
  int64_t size;
  const float* rows[kKeysPerChunk];
  alignas(32) float widened[kKeysPerChunk * kMaxHeadWidth];

  Chunk(const Stored* head, int64_t width, const int32_t* visible, int64_t remaining)
      : size(std::min<int64_t>(kKeysPerChunk, remaining)) {
    for (int64_t k = 0; k < CeilDiv(size, kLanes) * kLanes; ++k) {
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

// The keys that a tile reads.
struct Visible {
  const int32_t* keys;
  int64_t count;
};

template <int kVectors, typename Stored>
void ScoreKeys(const Vector* queries, const Stored* keys, int64_t width, Visible visible,
               Vector* scores) {
  constexpr int kKeys = kGroup<kVectors>;
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    Chunk<Stored> chunk(keys, width, visible.keys + first, visible.count - first);
    for (int group = 0; group < chunk.size; group += kKeys) {
      __m256 sums[kKeys][kVectors] = {};
      for (int64_t i = 0; i < width; ++i) {
        UNROLLED for (int k = 0; k < kKeys; ++k) {
          __m256 key = _mm256_set1_ps(chunk.rows[group + k][i]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[k][v] = _mm256_fmadd_ps(key, queries[i * kVectors + v].lanes, sums[k][v]);
          }
        }
      }
      UNROLLED for (int j = 0; j < kKeys * kVectors; ++j) {
        scores[(first + group) * kVectors + j].lanes = sums[j / kVectors][j % kVectors];
      }
    }
  }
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

template <int kVectors, typename Stored>
void MixValues(const Vector* weights, const Stored* values, int64_t width, Visible visible,
               Vector* mixed) {
  constexpr int kFeatures = kGroup<kVectors>;
  std::fill_n(mixed, width * kVectors, Vector{});
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    Chunk<Stored> chunk(values, width, visible.keys + first, visible.count - first);
    for (int64_t i = 0; i < width; i += kFeatures) {
      __m256 sums[kFeatures * kVectors];
      UNROLLED for (int j = 0; j < kFeatures * kVectors; ++j) sums[j] = mixed[i * kVectors + j].lanes;
      for (int64_t k = 0; k < chunk.size; ++k) {
        UNROLLED for (int f = 0; f < kFeatures; ++f) {
          __m256 value = _mm256_set1_ps(chunk.rows[k][i + f]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            __m256& sum = sums[f * kVectors + v];
            sum = _mm256_fmadd_ps(value, weights[(first + k) * kVectors + v].lanes, sum);
          }
        }
      }
      UNROLLED for (int j = 0; j < kFeatures * kVectors; ++j) mixed[i * kVectors + j].lanes = sums[j];
    }
  }
}

struct AttentionArguments {
  const float* query;       // [batch, heads, queries, width]
  const void *key, *value;  // [batch, heads, keys, width]
  const uint64_t* mask;     // [batch, vectors, keys], a byte for each of a vector's eight queries
  float* output;            // as `query`
  int64_t batch, heads, queries, keys, width;
};

// Attends with one head's queries from vector `first` on, for up to kVectors vectors.
template <typename Stored, int kVectors = kMaxVectors>
void AttendTile(const AttentionArguments& a, int64_t head, int64_t first) {
  const int64_t vectors = CeilDiv(a.queries, kLanes);
  if constexpr (kVectors > 1) {
    if (vectors - first < kVectors) return AttendTile<Stored, kVectors - 1>(a, head, first);
  }
  static thread_local std::vector<int32_t> key_scratch;
  static thread_local std::vector<Vector> scratch;
  int32_t* keys = Reserve(key_scratch, a.keys);
  Vector* queries = Reserve(scratch, (2 * a.width + a.keys + kKeysPerChunk) * kVectors);
  Vector *mixed = queries + a.width * kVectors, *scores = mixed + a.width * kVectors;

  const uint64_t* mask = a.mask + (head / a.heads * vectors + first) * a.keys;
  Visible visible{keys, 0};
  for (int32_t key = 0; key < a.keys; ++key) {
    uint64_t seen = 0;
    UNROLLED for (int v = 0; v < kVectors; ++v) seen |= mask[v * a.keys + key];
    keys[visible.count] = key;
    visible.count += seen != 0;
  }

  const int64_t count = std::min<int64_t>(kVectors * kLanes, a.queries - first * kLanes);
  const int64_t place = (head * a.queries + first * kLanes) * a.width;
  const float scale = 1.0f / std::sqrt(float(a.width));
  std::fill_n(queries, a.width * kVectors, Vector{});
  for (int64_t q = 0; q < count; ++q) {
    for (int64_t i = 0; i < a.width; ++i) {
      queries[i * kVectors + q / kLanes].lanes[q % kLanes] = a.query[place + q * a.width + i] * scale;
    }
  }

  const int64_t offset = head * a.keys * a.width;
  ScoreKeys<kVectors>(queries, static_cast<const Stored*>(a.key) + offset, a.width, visible, scores);
  __m256 totals[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    totals[v] = Exponentiate(scores + v, kVectors, mask + v * a.keys, visible);
  }
  MixValues<kVectors>(scores, static_cast<const Stored*>(a.value) + offset, a.width, visible, mixed);

  for (int64_t j = 0; j < a.width * kVectors; ++j) mixed[j].lanes /= totals[j % kVectors];
  for (int64_t q = 0; q < count; ++q) {
    for (int64_t i = 0; i < a.width; ++i) {
      a.output[place + q * a.width + i] = mixed[i * kVectors + q / kLanes].lanes[q % kLanes];
    }
  }
}

template <typename Stored>
void Attention(ffi::ThreadPool& pool, const AttentionArguments& a) {
  ParallelFor(pool, a.batch * a.heads, [&](int64_t head) {
    for (int64_t first = 0; first * kLanes < a.queries; first += kMaxVectors) {
      AttendTile<Stored>(a, head, first);
    }
  });
}

}  // namespace jaxbart
