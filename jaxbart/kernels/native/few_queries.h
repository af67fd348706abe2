// Attention for the few queries of a decoding step, which would leave most lanes empty. Here the
// lanes run along a head's width instead, for four queries at a time.
#pragma once

#include "softmax.h"

namespace jaxbart {

constexpr int kQuartet = 4;
constexpr int kKeysAhead = 12;
constexpr int kKeysPerRun = 64;  // Few enough that their values stay in L1 for every slice.

template <typename Stored>
inline void PrefetchRow(const Stored* row, int64_t width) {
  for (int64_t i = 0; i < width; i += kCacheLine / sizeof(Stored)) __builtin_prefetch(row + i);
}

// Writes four lanes of each key's scores. Meanwhile the values travel to the cache.
template <typename Stored>
void ScoreQuartet(const float* const* queries, const Stored* keys, const Stored* values,
                  int64_t width, Visible visible, float* scores) {
  const float scale = 1.0f / std::sqrt(float(width));
  for (int64_t k = 0; k < visible.count; ++k) {
    PrefetchRow(keys + visible.keys[std::min(k + kKeysAhead, visible.count - 1)] * width, width);
    PrefetchRow(values + visible.keys[k] * width, width);
    const Stored* key = keys + visible.keys[k] * width;
    __m256 sums[kQuartet] = {};
#pragma GCC unroll 4
    for (int64_t i = 0; i < width; i += kLanes) {
      const __m256 features = Load(key + i);
      UNROLLED for (int q = 0; q < kQuartet; ++q) {
        sums[q] = _mm256_fmadd_ps(features, Load(queries[q] + i), sums[q]);
      }
    }
    _mm_store_ps(scores + k * kLanes, SumEach(sums[0], sums[1], sums[2], sums[3]) * scale);
  }
}

// Adds a run of values to `mixed`, for kSlices vectors of their width.
template <int kSlices, typename Stored>
inline void MixSlices(const float* weights, const Stored* values, int64_t width, Visible run,
                      Vector* mixed) {
  __m256 sums[kSlices * kQuartet];
  UNROLLED for (int j = 0; j < kSlices * kQuartet; ++j) sums[j] = mixed[j].lanes;
  for (int64_t k = 0; k < run.count; ++k) {
    UNROLLED for (int slice = 0; slice < kSlices; ++slice) {
      const __m256 features = Load(values + run.keys[k] * width + slice * kLanes);
      UNROLLED for (int q = 0; q < kQuartet; ++q) {
        __m256& sum = sums[slice * kQuartet + q];
        sum = _mm256_fmadd_ps(features, _mm256_set1_ps(weights[k * kLanes + q]), sum);
      }
    }
  }
  UNROLLED for (int j = 0; j < kSlices * kQuartet; ++j) mixed[j].lanes = sums[j];
}

template <typename Stored>
void MixQuartet(const float* weights, const Stored* values, int64_t width, Visible visible,
                Vector* mixed) {
  std::fill_n(mixed, width / kLanes * kQuartet, Vector{});
  for (int64_t first = 0; first < visible.count; first += kKeysPerRun) {
    const Visible run{visible.keys + first, std::min<int64_t>(kKeysPerRun, visible.count - first)};
    for (int64_t i = 0; i < width; i += 2 * kLanes) {
      Vector* sums = mixed + i / kLanes * kQuartet;
      if (i + kLanes < width) MixSlices<2>(weights + first * kLanes, values + i, width, run, sums);
      else MixSlices<1>(weights + first * kLanes, values + i, width, run, sums);
    }
  }
}

// Attends with all of one head's queries, of which there are at most kLanes.
template <typename Stored>
void AttendFew(const AttentionArguments& a, int64_t head) {
  static thread_local std::vector<Vector> scratch;
  Vector* scores = Reserve(scratch, a.keys + a.width / kLanes * kQuartet);
  Vector* mixed = scores + a.keys;
  const uint64_t* mask = a.mask + head / a.heads * a.keys;
  const Visible visible = FindVisible<1>(mask, a.keys);
  const Stored* key = static_cast<const Stored*>(a.key) + head * a.keys * a.width;
  const Stored* value = static_cast<const Stored*>(a.value) + head * a.keys * a.width;
  auto place = [&](int64_t q) { return (head * a.queries + std::min(q, a.queries - 1)) * a.width; };
  auto lanes_from = [&](int64_t q) { return reinterpret_cast<float*>(scores) + q; };

  for (int64_t first = 0; first < a.queries; first += kQuartet) {
    const float* queries[kQuartet];
    for (int q = 0; q < kQuartet; ++q) queries[q] = a.query + place(first + q);
    ScoreQuartet(queries, key, value, a.width, visible, lanes_from(first));
  }
  const __m256 totals = Exponentiate(scores, 1, mask, visible);
  for (int64_t q = 0; q < a.queries; ++q) {
    if (q % kQuartet == 0) MixQuartet(lanes_from(q), value, a.width, visible, mixed);
    for (int64_t i = 0; i < a.width; i += kLanes) {
      const __m256 sum = mixed[i / kLanes * kQuartet + q % kQuartet].lanes;
      _mm256_storeu_ps(a.output + place(q) + i, sum / totals[q]);
    }
  }
}

}  // namespace jaxbart
