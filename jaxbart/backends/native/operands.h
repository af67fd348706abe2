// What the forms of the product share: the arithmetic of each type of weight, and packed rows.
#pragma once

#include <cmath>

#include "parallel.h"
#include "vectors.h"

namespace jaxbart {

constexpr int kTileRows = 4;  // Rows multiplied at once.
constexpr int kSpan = 1024;   // Inputs per pass: a tile of rows then stays in L1.
constexpr int kTilesPerTask = 8;

struct LinearArguments {
  const float* x;
  const void* weight;
  const float *scale, *bias;  // `scale` is null for float weights.
  const bool* live;           // Other rows cost nothing and come out as zeros.
  float* y;
  int64_t rows, ins, outs;
};

// The arithmetic for float weights: float32, however narrowly they are stored.
template <typename Stored>
struct FloatMath {
  using Weight = Stored;
  using Sum = Floats;
  static constexpr int kStep = kLanes, kTileOuts = kRegisters * 3 / 4 / kTileRows;

  static Floats LoadWeights(const Weight* weights) { return Load(weights); }
  static Sum Accumulate(Floats x, Floats w, Sum sum) { return MultiplyAdd(x, w, sum); }
  static __m128 Totals(const Sum* rows) { return SumEach(rows[0], rows[1], rows[2], rows[3]); }

  static float PackRow(const float* row, int64_t ins, Vector* packed) {
    for (int64_t i = 0; i < ins; i += kStep, packed += kTileRows) packed->lanes = Load(row + i);
    return 1.0f;
  }
};

// The arithmetic for int8 weights. 16-bit integers multiply about as fast as 8-bit ones, so
// rows are rounded to 15 bits, which keeps the detail beside BART's outlying features.
// A span's sum then fits 32 bits, so it is exact in whatever order it is taken.
struct Int8Math {
  using Weight = int8_t;
  using Sum = Integers;
  static constexpr int kStep = 2 * kLanes, kTileOuts = kRegisters / 2 / kTileRows;
  static constexpr float kLargest = 16383.0f;

  static Floats LoadWeights(const Weight* weights) {
    return Floats(WIDE(cvtepi8_epi16)(LoadHalf(weights)));
  }
  static Sum Accumulate(Floats x, Floats w, Sum sum) {
    return sum + Sum(WIDE(madd_epi16)(Bits(x), Bits(w)));
  }
  static __m128 Totals(const Sum* rows) {
    return _mm_cvtepi32_ps(SumEach(rows[0], rows[1], rows[2], rows[3]));
  }

  static float PackRow(const float* row, int64_t ins, Vector* packed) {
    // Magnitudes compare as integers, among which NaN is the largest, so it reaches the result.
    Bits largest = {};
    for (int64_t i = 0; i < ins; i += kLanes) {
      largest = WIDE(max_epi32)(largest, Bits(Integers(Load(row + i)) & 0x7fffffff));
    }
    float peak = 1e-30f;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (float value = Floats(largest)[lane]; value > peak || std::isnan(value)) peak = value;
    }
    Floats factor = Splat(kLargest / peak);
    for (int64_t i = 0; i < ins; i += kStep, packed += kTileRows) {
      Bits low = WIDE(cvtps_epi32)(Load(row + i) * factor);
      Bits high = WIDE(cvtps_epi32)(Load(row + i + kLanes) * factor);
      packed->lanes = Floats(Narrow(low, high));
    }
    return peak / kLargest;
  }
};

// The live rows, in tiles whose rows take turns, a vector at a time.
struct PackedRows {
  std::vector<int64_t> places;  // Of each live row, among all rows.
  std::vector<float> scales;
  const Vector* vectors;  // Valid until this thread packs again.
  int64_t count, tiles, tile_size;

  const Vector* Tile(int64_t tile) const { return vectors + tile * tile_size; }
  int64_t RowsIn(int64_t tile) const {
    return std::min<int64_t>(kTileRows, count - tile * kTileRows);
  }
};

// Also zeroes the results of the other rows.
inline std::vector<int64_t> FindLiveRows(const LinearArguments& a) {
  std::vector<int64_t> places;
  for (int64_t row = 0; row < a.rows; ++row) {
    if (a.live[row]) places.push_back(row);
    else std::fill_n(a.y + row * a.outs, a.outs, 0.0f);
  }
  return places;
}

template <typename Math>
PackedRows PackRows(ffi::ThreadPool& pool, const LinearArguments& a, std::vector<int64_t> places) {
  PackedRows rows{std::move(places)};
  rows.count = rows.places.size();
  rows.tiles = CeilDiv(rows.count, kTileRows);
  rows.tile_size = a.ins / Math::kStep * kTileRows;
  rows.scales.resize(rows.tiles * kTileRows);

  static thread_local std::vector<Vector> scratch;
  Vector* packed = Reserve(scratch, rows.tiles * rows.tile_size);
  rows.vectors = packed;
  constexpr int kRowsPerTask = kTilesPerTask * kTileRows;
  ParallelFor(pool, CeilDiv(rows.count, kRowsPerTask), [&](int64_t task) {
    const int64_t end = std::min(rows.count, (task + 1) * kRowsPerTask);
    for (int64_t r = task * kRowsPerTask; r < end; ++r) {
      Vector* place = packed + r / kTileRows * rows.tile_size + r % kTileRows;
      rows.scales[r] = Math::PackRow(a.x + rows.places[r] * a.ins, a.ins, place);
    }
  });
  return rows;
}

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

}  // namespace jaxbart
