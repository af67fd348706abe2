// The float product of many rows: weights and rows are both turned into panels, so that each
// weight is widened once and no sum runs across lanes.
//
// The sums keep the order of dot_products.h, and so its bits. There each lane sums every kLanes-th
// input, and then neighbours are added pairwise. Here each such strand is a pass of its own.
#pragma once

#include <bit>

#include "operands.h"

namespace jaxbart {

constexpr int kOutVectors = 3, kOutsPerTask = kOutVectors * kLanes;
constexpr int kRowsAtOnce = kLanes / 2;
constexpr int kLevels = std::bit_width(unsigned(kLanes));  // Of the pairwise sum of the strands.

// Writes `steps` vectors of each of kLanes lines as [strand][step], with a lane for each line.
template <typename Stored>
void TransposeLines(auto line_at, int64_t steps, Vector* panel, int64_t stride) {
  const Stored* lines[kLanes];
  Vector square[kLanes];
  const __m128i* widened[kLanes];
  for (int line = 0; line < kLanes; ++line) {
    lines[line] = line_at(line);
    widened[line] = reinterpret_cast<const __m128i*>(square + line);
  }
  for (int64_t step = 0; step < steps; ++step) {
    UNROLLED for (int j = 0; j < kLanes; ++j) square[j].lanes = Load(lines[j] + step * kLanes);
    UNROLLED for (int strand = 0; strand < kLanes; strand += 4) {
      Bits words[4];
      UNROLLED for (int j = 0; j < 4; ++j) words[j] = LoadFours(widened + j, strand / 4);
      TransposeFours(words);
      UNROLLED for (int j = 0; j < 4; ++j) {
        panel[((strand + j) * steps + step) * stride].lanes = Floats(words[j]);
      }
    }
  }
}

using RowSums = Floats[kRowsAtOnce * kOutVectors];

// `pending[level]` is the sum of 2^level earlier strands, which waits for its neighbour.
[[gnu::noinline]] inline void MultiplyStrand(const float* x, const Vector* weights, int64_t steps,
                                             int strand, RowSums* pending) {
  RowSums sums = {};
#pragma GCC unroll 2
  for (int64_t step = 0; step < steps; ++step, x += kLanes, weights += kOutVectors) {
    __builtin_prefetch(x + steps * kLanes);
    Floats w[kOutVectors];
    UNROLLED for (int v = 0; v < kOutVectors; ++v) w[v] = weights[v].lanes;
    UNROLLED for (int j = 0; j < kRowsAtOnce * kOutVectors; ++j) {
      sums[j] = MultiplyAdd(Splat(x[j / kOutVectors]), w[j % kOutVectors], sums[j]);
    }
  }
  for (; strand % 2; strand /= 2, ++pending) {
    UNROLLED for (int j = 0; j < kRowsAtOnce * kOutVectors; ++j) sums[j] += (*pending)[j];
  }
  UNROLLED for (int j = 0; j < kRowsAtOnce * kOutVectors; ++j) (*pending)[j] = sums[j];
}

// Adds one span's products for kLanes rows to `totals`, which is [row][vector of outputs].
inline void MultiplyStrands(const Vector* x, const Vector* weights, int64_t steps, Vector* totals) {
  RowSums pending[2][kLevels];
  for (int strand = 0; strand < kLanes; ++strand, x += steps, weights += steps * kOutVectors) {
    for (int half = 0; half < 2; ++half) {
      const float* rows = reinterpret_cast<const float*>(x) + half * kRowsAtOnce;
      MultiplyStrand(rows, weights, steps, strand, pending[half]);
    }
  }
  for (auto& half : pending) {
    for (const Floats& sum : half[kLevels - 1]) totals++->lanes += sum;
  }
}

template <typename Stored>
void MultiplyByFloatPanels(ffi::ThreadPool& pool, const LinearArguments& a,
                           const std::vector<int64_t>& places) {
  const int64_t count = places.size(), groups = CeilDiv(count, kLanes);
  auto steps_from = [&](int64_t in) { return std::min<int64_t>(kSpan, a.ins - in) / kLanes; };

  // Past the last row or output, that one is repeated.
  static thread_local std::vector<Vector> row_scratch;
  Vector* const rows = Reserve(row_scratch, groups * a.ins);
  ParallelFor(pool, groups, [&](int64_t group) {
    for (int64_t in = 0; in < a.ins; in += kSpan) {
      auto row = [&](int j) {
        return a.x + places[std::min(group * kLanes + j, count - 1)] * a.ins + in;
      };
      TransposeLines<float>(row, steps_from(in), rows + group * a.ins + in, 1);
    }
  });

  ParallelFor(pool, CeilDiv(a.outs, kOutsPerTask), [&](int64_t task) {
    const int64_t first = task * kOutsPerTask;
    static thread_local std::vector<Vector> scratch;
    Vector* const panel = Reserve(scratch, (kSpan + groups * kLanes) * kOutVectors);
    Vector* const totals = panel + kSpan * kOutVectors;
    std::fill_n(totals, groups * kLanes * kOutVectors, Vector{});
    for (int64_t in = 0; in < a.ins; in += kSpan) {
      for (int v = 0; v < kOutVectors; ++v) {
        auto weights = [&](int j) {
          const int64_t out = std::min(first + v * kLanes + j, a.outs - 1);
          return static_cast<const Stored*>(a.weight) + out * a.ins + in;
        };
        TransposeLines<Stored>(weights, steps_from(in), panel + v, kOutVectors);
      }
      for (int64_t group = 0; group < groups; ++group) {
        MultiplyStrands(rows + group * a.ins + in, panel, steps_from(in),
                        totals + group * kLanes * kOutVectors);
      }
    }
    const int64_t outs = std::min<int64_t>(kOutsPerTask, a.outs - first);
    for (int64_t row = 0; row < count; ++row) {
      const float* total = reinterpret_cast<const float*>(totals + row * kOutVectors);
      float* y = a.y + places[row] * a.outs + first;
      int64_t out = 0;
      for (; out + kLanes <= outs; out += kLanes) {
        Store(y + out, Load(total + out) + Load(a.bias + first + out));
      }
      for (; out < outs; ++out) y[out] = total[out] + a.bias[first + out];
    }
  });
}

}  // namespace jaxbart
