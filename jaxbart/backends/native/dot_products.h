// The product with weights read in place: the lanes run along the inputs.
#pragma once

#include "operands.h"

namespace jaxbart {

constexpr int kBlockOuts = 48;  // Outputs per block of weights, which stays in L2.

// Adds one span's products to totals[out], which has a lane for each row of the tile.
template <typename Math, int kRows, int kOuts>
[[gnu::always_inline]] inline auto MultiplyTile(
    const Vector* x, const typename Math::Weight* weights, int64_t ins, int64_t span,
    auto prefetcher, __m128* totals) {
  typename Math::Sum sums[kOuts][kTileRows] = {};
#pragma GCC unroll 4
  for (int64_t i = 0; i < span; i += Math::kStep, x += kTileRows) {
    constexpr int kBytes = kOuts * Math::kStep * sizeof(*weights);
    UNROLLED for (int byte = 0; byte < kBytes; byte += kCacheLine) prefetcher.Step();
    Floats w[kOuts];
    UNROLLED for (int out = 0; out < kOuts; ++out) {
      w[out] = Math::LoadWeights(weights + out * ins + i);
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      Floats input = x[row].lanes;
      asm("" : "+v"(input));  // One load for all outputs, not one folded into each product.
      UNROLLED for (int out = 0; out < kOuts; ++out) {
        sums[out][row] = Math::Accumulate(input, w[out], sums[out][row]);
      }
    }
  }
  UNROLLED for (int out = 0; out < kOuts; ++out) totals[out] += Math::Totals(sums[out]);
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

template <typename Math>
void MultiplyByDots(ffi::ThreadPool& pool, const LinearArguments& a, const PackedRows& rows) {
  using Weight = typename Math::Weight;
  auto multiply = [&](const Weight* weights, int64_t first, int64_t outs, auto prefetcher) {
    for (int64_t tile = 0; tile < rows.tiles; ++tile) {
      __m128 totals[kBlockOuts] = {};
      MultiplyBlock<Math>(rows.Tile(tile), rows.RowsIn(tile), weights, a.ins, outs, prefetcher,
                          totals);
      const __m128 row_scale = _mm_loadu_ps(&rows.scales[tile * kTileRows]);
      for (int64_t out = 0; out < outs; ++out) {
        const __m128 scale = a.scale ? row_scale * a.scale[first + out] : row_scale;
        totals[out] = _mm_fmadd_ps(totals[out], scale, _mm_set1_ps(a.bias[first + out]));
      }
      for (int64_t lane = 0; lane < rows.RowsIn(tile); ++lane) {
        float* y = a.y + rows.places[tile * kTileRows + lane] * a.outs + first;
        for (int64_t out = 0; out < outs; ++out) y[out] = totals[out][lane];
      }
    }
  };
  constexpr int64_t kBytesPerStep = Math::kTileOuts * Math::kStep * sizeof(Weight);
  const int64_t stride = CeilDiv(kBytesPerStep, rows.tiles * CeilDiv(kBytesPerStep, kCacheLine));
  const bool memory_bound = rows.count <= 96 * int64_t(sizeof(Weight));
  ParallelFor(pool, CeilDiv(a.outs, kBlockOuts), [&](int64_t block) {
    const int64_t first = block * kBlockOuts, outs = std::min<int64_t>(kBlockOuts, a.outs - first);
    const Weight* weights = static_cast<const Weight*>(a.weight) + first * a.ins;
    const char* next = reinterpret_cast<const char*>(weights + outs * a.ins);
    if (memory_bound) multiply(weights, first, outs, Prefetcher{next, stride});
    else multiply(weights, first, outs, NoPrefetcher());
  });
}

}  // namespace jaxbart
