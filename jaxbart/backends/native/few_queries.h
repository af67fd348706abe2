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

// Writes each key's four scores and returns the largest. Meanwhile the values travel to the cache.
template <typename Stored>
__m128 ScoreQuartet(const Vector* queries, const Stored* keys, const Stored* values, int64_t width,
                    const uint32_t* mask, Visible visible, __m128* scores) {
  const float scale = 1.0f / std::sqrt(float(width));
  __m128 largest = _mm_set1_ps(kLowestScore);
  for (int64_t k = 0; k < visible.count; ++k) {
    const int64_t index = visible.keys[k];
    PrefetchRow(keys + visible.keys[std::min(k + kKeysAhead, visible.count - 1)] * width, width);
    PrefetchRow(values + index * width, width);
    Floats sums[kQuartet] = {};
    const Vector* query = queries;
#pragma GCC unroll 8
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats features = Load(keys + index * width + i);
      UNROLLED for (Floats& sum : sums) sum = MultiplyAdd(features, query++->lanes, sum);
    }
    const auto sees = __v4si(_mm_cvtepu8_epi32(_mm_cvtsi32_si128(mask[index])));
    scores[k] = sees != 0 ? SumEach(sums[0], sums[1], sums[2], sums[3]) * scale : -INFINITY;
    largest = _mm_max_ps(largest, scores[k]);
  }
  return largest;
}

// Turns scores into unnormalised weights, and returns what to divide by.
inline __m128 ExponentiateQuartet(Vector* scores, int64_t keys, __m128 largest) {
  for (int64_t v = 0; v < CeilDiv(keys * kQuartet, kLanes); ++v) {
    scores[v].lanes = Exp(scores[v].lanes - Repeat(largest));
  }
  __m128 total = {};
  for (int64_t k = 0; k < keys; ++k) total += reinterpret_cast<const __m128*>(scores)[k];
  return Divisor(total);
}

// Adds a run of values to `mixed`, from feature `first` on, up to kSlices vectors at a time.
template <typename Stored, int kSlices = kRegisters / 2 / kQuartet>
inline void MixRun(const float* weights, const Stored* values, int64_t width, Visible run,
                   Vector* mixed, int64_t first = 0) {
  for (; first + kSlices * kLanes <= width; first += kSlices * kLanes) {
    Vector* so_far = mixed + first / kLanes * kQuartet;
    Floats sums[kSlices * kQuartet];
    UNROLLED for (int j = 0; j < kSlices * kQuartet; ++j) sums[j] = so_far[j].lanes;
    for (int64_t k = 0; k < run.count; ++k) {
      UNROLLED for (int slice = 0; slice < kSlices; ++slice) {
        const Floats features = Load(values + run.keys[k] * width + first + slice * kLanes);
        UNROLLED for (int q = 0; q < kQuartet; ++q) {
          Floats& sum = sums[slice * kQuartet + q];
          sum = MultiplyAdd(features, Splat(weights[k * kQuartet + q]), sum);
        }
      }
    }
    UNROLLED for (int j = 0; j < kSlices * kQuartet; ++j) so_far[j].lanes = sums[j];
  }
  if constexpr (kSlices > 1) MixRun<Stored, kSlices / 2>(weights, values, width, run, mixed, first);
}

// Attends with one quartet of a head's queries. `kWidth`, if not 0, lets the loops be unrolled.
template <typename Stored, int kWidth>
[[gnu::flatten]] void AttendQuartet(const AttentionArguments& a, int64_t head, int64_t quartet) {
  const int64_t width = kWidth ? kWidth : a.width, vectors = width / kLanes * kQuartet;
  static thread_local std::vector<Vector> scratch;
  Vector* queries = Reserve(scratch, 2 * vectors + CeilDiv(a.keys * kQuartet, kLanes));
  Vector *mixed = queries + vectors, *scores = mixed + vectors;

  const uint32_t* mask = a.MaskOf<uint32_t>(head, quartet);
  const Visible visible = FindVisible<1>(mask, a.keys);
  const Stored* key = static_cast<const Stored*>(a.key) + head * a.keys * width;
  const Stored* value = static_cast<const Stored*>(a.value) + head * a.keys * width;

  // The queries take turns, a vector at a time. A short quartet repeats its last one.
  const int64_t first = quartet * kQuartet, count = std::min<int64_t>(kQuartet, a.queries - first);
  auto place = [&](int64_t v) {
    const int64_t query = head * a.queries + first + std::min(v % kQuartet, count - 1);
    return query * width + v / kQuartet * kLanes;
  };
  for (int64_t v = 0; v < vectors; ++v) queries[v].lanes = Load(a.query + place(v));

  const __m128 largest =
      ScoreQuartet(queries, key, value, width, mask, visible, reinterpret_cast<__m128*>(scores));
  const __m128 totals = ExponentiateQuartet(scores, visible.count, largest);
  std::fill_n(mixed, vectors, Vector{});
  for (int64_t k = 0; k < visible.count; k += kKeysPerRun) {
    const Visible run{visible.keys + k, std::min<int64_t>(kKeysPerRun, visible.count - k)};
    MixRun(reinterpret_cast<const float*>(scores) + k * kQuartet, value, width, run, mixed);
  }
  for (int64_t v = 0; v < vectors; ++v) {
    if (v % kQuartet < count) Store(a.output + place(v), mixed[v].lanes / totals[v % kQuartet]);
  }
}

}  // namespace jaxbart
