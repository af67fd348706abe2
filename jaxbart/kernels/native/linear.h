// y = x W^T * scale + bias, reading W as checkpoints store it, [out, in], with no repacking.
//
// Every output is summed in one fixed order, so a row's result has the same bits whatever other
// rows are in the call.
#pragma once

#include <cmath>
#include <cstring>

#include "parallel.h"
#include "vectors.h"

namespace jaxbart {

constexpr int kTileRows = 4;    // Rows multiplied at once.
constexpr int kSpan = 1024;     // Inputs per pass: a tile of rows then stays in L1.
constexpr int kBlockOuts = 48;  // Outputs per block of weights, which stays in L2.

// The arithmetic for float weights: float32, however narrowly they are stored.
template <typename Stored>
struct FloatMath {
  using Weight = Stored;
  using Sum = __m256;
  static constexpr int kStep = 8, kTileOuts = 3;

  static __m256 LoadWeights(const Weight* weights) { return Load(weights); }
  static __m256 MultiplyAdd(__m256 x, __m256 w, __m256 sum) { return _mm256_fmadd_ps(x, w, sum); }
  static __m256 ToFloat(__m256 sum) { return sum; }

  static float PackRow(const float* row, int64_t ins, Vector* packed) {
    for (int64_t i = 0; i < ins; i += kStep, packed += kTileRows) packed->lanes = Load(row + i);
    return 1.0f;
  }
};

// The arithmetic for int8 weights. AVX2 multiplies 16-bit integers as fast as 8-bit ones, so
// rows are rounded to 16 bits, which keeps the detail beside BART's outlying features.
// A lane adds kSpan / 8 products of at most 127 * 32767, which fits in 32 bits.
struct Int8Math {
  using Weight = int8_t;
  using Sum = __v8si;
  static constexpr int kStep = 16, kTileOuts = 2;

  static __m256 LoadWeights(const Weight* weights) {
    return __m256(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(weights))));
  }
  static Sum MultiplyAdd(__m256 x, __m256 w, Sum sum) {
    return sum + Sum(_mm256_madd_epi16(__m256i(x), __m256i(w)));
  }
  static __m256 ToFloat(Sum sum) { return _mm256_cvtepi32_ps(__m256i(sum)); }

  static float PackRow(const float* row, int64_t ins, Vector* packed) {
    // Magnitudes compare as integers, among which NaN is the largest, so it reaches the result.
    __m256i largest = _mm256_setzero_si256();
    for (int64_t i = 0; i < ins; i += kLanes) {
      __m256 magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), Load(row + i));
      largest = _mm256_max_epi32(largest, __m256i(magnitudes));
    }
    float peak = 1e-30f;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (float value = __m256(largest)[lane]; value > peak || std::isnan(value)) peak = value;
    }
    __m256 factor = _mm256_set1_ps(32767.0f / peak);
    for (int64_t i = 0; i < ins; i += kStep, packed += kTileRows) {
      __m256i low = _mm256_cvtps_epi32(Load(row + i) * factor);
      __m256i high = _mm256_cvtps_epi32(Load(row + i + kLanes) * factor);
      packed->lanes = __m256(_mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0b11011000));
    }
    return peak / 32767.0f;
  }
};

// With few rows, memory is the limit: walk the next block of weights into the cache, at an even
// pace, while this one is being multiplied.
struct Prefetcher {
  const char* next;
  int64_t stride;

  void Step() {
    _mm_prefetch(next, _MM_HINT_T1);
    next += stride;
  }
};

// With many rows, arithmetic is the limit and prefetching only adds instructions.
struct NoPrefetcher {
  void Step() {}
};

// Adds one span's products to totals[out], which has a lane for each row of the tile.
template <typename Math, int kRows, int kOuts>
[[gnu::always_inline]] inline auto MultiplyTile(
    const Vector* x, const typename Math::Weight* weights, int64_t ins, int64_t span,
    auto prefetcher, __m128* totals) {
  typename Math::Sum sums[kOuts][kTileRows] = {};
#pragma GCC unroll 4
  for (int64_t i = 0; i < span; i += Math::kStep, x += kTileRows) {
    prefetcher.Step();
    if (kOuts * Math::kStep * sizeof(*weights) > kCacheLine) prefetcher.Step();
    __m256 w[kOuts];
    UNROLLED for (int out = 0; out < kOuts; ++out) {
      w[out] = Math::LoadWeights(weights + out * ins + i);
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      __m256 input = x[row].lanes;
      asm("" : "+x"(input));  // One load for all outputs, not one folded into each product.
      UNROLLED for (int out = 0; out < kOuts; ++out) {
        sums[out][row] = Math::MultiplyAdd(input, w[out], sums[out][row]);
      }
    }
  }
  UNROLLED for (int out = 0; out < kOuts; ++out) {
    totals[out] += SumEach(Math::ToFloat(sums[out][0]), Math::ToFloat(sums[out][1]),
                           Math::ToFloat(sums[out][2]), Math::ToFloat(sums[out][3]));
  }
  return prefetcher;
}

// One tile of `rows` rows times one block of weights.
template <typename Math, int kRows = kTileRows>
[[gnu::noinline]] void MultiplyBlock(const Vector* x, int64_t rows,
                                             const typename Math::Weight* weights, int64_t ins,
                                             int64_t outs, auto& prefetcher, __m128* totals) {
  if constexpr (kRows > 1) {
    if (rows < kRows) {
      return MultiplyBlock<Math, kRows - 1>(x, rows, weights, ins, outs, prefetcher, totals);
    }
  }
  for (int64_t i = 0; i < ins; i += kSpan, x += kSpan / Math::kStep * kTileRows) {
    int64_t span = std::min<int64_t>(kSpan, ins - i), out = 0;
    for (; out + Math::kTileOuts <= outs; out += Math::kTileOuts) {
      prefetcher = MultiplyTile<Math, kRows, Math::kTileOuts>(x, weights + out * ins + i, ins, span,
                                                              prefetcher, totals + out);
    }
    for (; out < outs; ++out) {
      MultiplyTile<Math, kRows, 1>(x, weights + out * ins + i, ins, span, NoPrefetcher(),
                                   totals + out);
    }
  }
}

struct LinearArguments {
  const float* x;
  const void* weight;
  const float *scale, *bias;  // `scale` is null for float weights.
  const bool* live;           // Other rows cost nothing and come out as zeros.
  float* y;
  int64_t rows, ins, outs;
};

template <typename Math>
void Linear(ffi::ThreadPool& pool, const LinearArguments& a) {
  using Weight = typename Math::Weight;
  std::vector<int64_t> live_rows;
  for (int64_t row = 0; row < a.rows; ++row) {
    if (a.live[row]) live_rows.push_back(row);
    else std::fill_n(a.y + row * a.outs, a.outs, 0.0f);
  }
  const int64_t rows = live_rows.size(), tiles = CeilDiv(rows, kTileRows);
  if (rows == 0) return;

  static thread_local std::vector<Vector> scratch;
  const int64_t tile_size = a.ins / Math::kStep * kTileRows;
  Vector* packed = Reserve(scratch, tiles * tile_size);
  std::vector<float> row_scales(tiles * kTileRows);
  constexpr int kRowsPerTask = 32;
  ParallelFor(pool, CeilDiv(rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t r = task * kRowsPerTask; r < std::min(rows, (task + 1) * kRowsPerTask); ++r) {
      Vector* place = packed + r / kTileRows * tile_size + r % kTileRows;
      row_scales[r] = Math::PackRow(a.x + live_rows[r] * a.ins, a.ins, place);
    }
  });

  auto multiply = [&](const Weight* weights, int64_t first, int64_t outs, auto prefetcher) {
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t tile_rows = std::min<int64_t>(kTileRows, rows - tile * kTileRows);
      __m128 totals[kBlockOuts] = {};
      MultiplyBlock<Math>(packed + tile * tile_size, tile_rows, weights, a.ins, outs, prefetcher,
                          totals);
      const __m128 row_scale = _mm_loadu_ps(&row_scales[tile * kTileRows]);
      for (int64_t out = 0; out < outs; ++out) {
        const __m128 scale = a.scale ? row_scale * a.scale[first + out] : row_scale;
        totals[out] = _mm_fmadd_ps(totals[out], scale, _mm_set1_ps(a.bias[first + out]));
      }
      for (int64_t lane = 0; lane < tile_rows; ++lane) {
        float* y = a.y + live_rows[tile * kTileRows + lane] * a.outs + first;
        for (int64_t out = 0; out < outs; ++out) y[out] = totals[out][lane];
      }
    }
  };
  constexpr int64_t kBytesPerStep = Math::kTileOuts * Math::kStep * sizeof(Weight);
  const int64_t stride = CeilDiv(kBytesPerStep, tiles * CeilDiv(kBytesPerStep, kCacheLine));
  const bool memory_bound = rows <= 96 * int64_t(sizeof(Weight));
  ParallelFor(pool, CeilDiv(a.outs, kBlockOuts), [&](int64_t block) {
    const int64_t first = block * kBlockOuts, outs = std::min<int64_t>(kBlockOuts, a.outs - first);
    const Weight* weights = static_cast<const Weight*>(a.weight) + first * a.ins;
    const char* next = reinterpret_cast<const char*>(weights + outs * a.ins);
    if (memory_bound) multiply(weights, first, outs, Prefetcher{next, stride});
    else multiply(weights, first, outs, NoPrefetcher());
  });
}

}  // namespace jaxbart
