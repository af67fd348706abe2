// y = activation(x Wᵀ + bias), in the form that suits the number of rows.
//
// Floats are summed in one fixed order and integers exactly, so a row's result has the same bits
// whatever other rows are in the call.
#pragma once

#include "dot_products.h"
#include "float_panels.h"
#include "panels.h"

namespace jaxbart {

// A taller tile widens each weight less often, where there are registers for it.
constexpr int kTallTileRows = kRegisters / 4;

inline void MultiplyInInt8(const ThreadPool& pool, const Product& p) {
  // Fewer rows would not repay the making of panels. They repay it sooner for a small layer, whose
  // weights are in a cache and whose dot products would be short.
  const bool is_small = p.ins <= 512 && p.outs <= 4096;
  const int least_rows = kHasShortSums ? (is_small ? 7 : 14) : (is_small ? 10 : 20);
  if (p.rows() >= least_rows) MultiplyByPanels<ByteRows<kPanelRows>>(pool, p);
  else MultiplyByDots<ByteDots>(pool, p);
}

template <typename Stored>
void MultiplyInFloat32(const ThreadPool& pool, const Product& p) {
  // With 8 lanes, the short strands of a narrow layer repay their panels later.
  const int least_rows = kLanes == 8 && p.ins <= 512 ? kMostDotRows : 48;
  if (p.rows() >= least_rows) MultiplyByFloatPanels<Stored>(pool, p);
  else if (p.rows() > 4) MultiplyByDots<FloatDots<Stored, kTallTileRows>>(pool, p);
  else MultiplyByDots<FloatDots<Stored, 4>>(pool, p);
}

// With AMX even one row takes the tiles, since vectors would sum in another order.
inline void MultiplyInBfloat16(const ThreadPool& pool, const Product& p) {
#ifdef __AVX512BF16__
  using Rows = Bfloat16Rows<kPanelRows>;
  if constexpr (!kHasTiles) {
    if (p.rows() == 1) return MultiplyWithoutPanels<Rows, 1>(pool, p);
    if (p.rows() <= 4) return MultiplyWithoutPanels<Rows, 4>(pool, p);
  }
  MultiplyByPanels<Rows>(pool, p);
#endif
}

// For the gradient of that, since XLA's transposes take longer than the multiplications. Both of
// the sizes are multiples of 2 * kLanes.
inline void TransposeBfloat16(const ThreadPool& pool, const Bfloat16* x, int64_t rows,
                              int64_t columns, Bfloat16* y) {
  ParallelFor(pool, columns / (2 * kLanes), [&](int64_t task) {
    Integers pairs[kLanes];  // Each lane has a column's numbers from two neighbouring rows.
    const float* lines[kLanes];
    for (int i = 0; i < kLanes; ++i) lines[i] = reinterpret_cast<const float*>(pairs + i);
    for (int64_t row = 0; row < rows; row += 2 * kLanes) {
      for (const int64_t column : {2 * task * kLanes, (2 * task + 1) * kLanes}) {
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          const Bfloat16* upper = x + (row + 2 * i) * columns + column;
          pairs[i] = WidenUint16(upper) | WidenUint16(upper + columns) << 16;
        }
        Floats turned[kLanes];
        Transpose(lines, 0, turned, 1);
        UNROLLED for (int i = 0; i < kLanes; ++i) Store(y + (column + i) * rows + row, turned[i]);
      }
    }
  });
}

// Multiplies those of `rows` rows that are `live`. The others cost nothing and come out as zeros.
inline void Linear(const ThreadPool& pool, decltype(&MultiplyInInt8) multiply, Product p,
                   const bool* live, int64_t rows) {
  // Every task reads all the rows, so many long ones go in parts that suit the L2 cache.
  const int64_t parts = p.ins < 2048 ? 1 : std::max<int64_t>(rows / 384, 1);
  p.live.reserve(rows);
  for (int64_t part = 0; part < parts; ++part, p.live.clear()) {
    for (int64_t row = part * rows / parts; row < (part + 1) * rows / parts; ++row) {
      if (live[row]) p.live.push_back(row);
      else std::fill_n(p.y + row * p.outs, p.outs, 0.0f);
    }
    if (!p.live.empty()) multiply(pool, p);
  }
}

#ifdef JAXBART_HAS_TILES
// Whether the tiles give the bits that VNNI and float32 vectors do, on whole and partial tiles.
// Inputs and weights are small whole numbers, whose sums are exact in any order.
inline bool TilesAgreeWithVectors() {
  constexpr int kRows = 37, kIns = 192, kOuts = 83;
  constexpr int kSize = (kRows + kOuts) * kIns, kWeights = kRows * kIns;  // After the rows.
  std::vector<float> floats(kSize), scale(kOuts, 1);
  std::vector<int8_t> bytes(kSize);
  std::vector<Bfloat16> halves(kSize);
  for (uint32_t i = 0, state = 1; i < kSize; ++i, state = state * 1664525 + 1013904223) {
    floats[i] = bytes[i] = state >> 24;
    halves[i] = Bfloat16(std::bit_cast<uint32_t>(floats[i]) >> 16);
  }
  auto result = [&](auto multiply, const auto& x, const auto& weights) {
    std::vector<float> y(kRows * kOuts);
    bool live[kRows];
    std::fill_n(live, kRows, true);
    const Product p{x.data(), &weights[kWeights], scale.data(), nullptr, y.data(), kIns, kOuts};
    Linear({.threads = 1}, multiply, p, live, kRows);
    return y;
  };
  return result(MultiplyInInt8, floats, bytes) == result(MultiplyByDots<ByteDots>, floats, bytes) &&
         result(MultiplyInBfloat16, halves, halves) ==
             result(MultiplyInFloat32<Bfloat16>, floats, halves);
}
#endif

}  // namespace jaxbart
