// Lays out the rows of a matrix multiplication in int8 or bfloat16. For int8 they are rotated, as
// the weights were (functional/int8.py), and then rounded to bytes.
#pragma once

#include <bit>
#include <cmath>
#include <span>

#include "product.h"
#include "short_sums.h"

namespace jaxbart {

constexpr float kGain = 8;  // The rotation here is not normalised, and scales make up for that.

template <int kDistance>
constexpr int SecondOfPair(int lane) {
  return lane & kDistance ? lane + kLanes : lane;
}

// The stages of a Hadamard transform that stay within a vector: (a, b) becomes (a + b, a - b).
template <int kDistance = 1>
inline Floats RotateLanes(Floats v) {
  if constexpr (kDistance >= kLanes) {
    return v;
  } else {
    const Floats signs = Shuffle<SecondOfPair<kDistance>>(Splat(1.0f), Splat(-1.0f));
    return RotateLanes<2 * kDistance>(MultiplyAdd(v, signs, Shuffle<Partner<kDistance>>(v, v)));
  }
}

// Writes a block times the Hadamard matrix of ±1.
inline void RotateBlock(const float* block, float* rotated) {
  Floats v[kBlockVectors];
  UNROLLED for (int i = 0; i < kBlockVectors; ++i) v[i] = RotateLanes(Load(block + i * kLanes));
  UNROLLED for (int stage = 0; stage < std::countr_zero(unsigned(kBlockVectors)); ++stage) {
    UNROLLED for (int i = 0; i < kBlockVectors; ++i) {
      const int partner = i ^ (1 << stage);
      if (partner < i) continue;
      const Floats a = v[i], b = v[partner];
      v[i] = a + b;
      v[partner] = a - b;
    }
  }
  UNROLLED for (int i = 0; i < kBlockVectors; ++i) Store(rotated + i * kLanes, v[i]);
}

inline void RoundBlock(const float* block, float factor, int8_t* bytes) {
  UNROLLED for (int i = 0; i < kBlockVectors; i += 4) {
    auto round = [&](int j) { return Round(Load(block + (i + j) * kLanes) * factor); };
    Store(bytes + i * kLanes, NarrowToBytes(round(0), round(1), round(2), round(3)));
  }
}

// Valid until this thread's next call.
inline const float* RotateRow(const float* row, int64_t width) {
  static thread_local Scratch scratch;
  float* rotated = scratch.Reserve<float>(width);
  for (int64_t i = 0; i < width; i += kBlock) RotateBlock(row + i, rotated + i);
  return rotated;
}

// Rounds a weight's row, a key or a value to 8 bits, and returns its scale.
inline float Quantize(const float* row, int64_t width, int8_t* bytes) {
  const float largest = LargestMagnitude(row, width);
  for (int64_t i = 0; i < width; i += kBlock) RoundBlock(row + i, 127 / largest, bytes + i);
  return largest / 127;
}

inline float QuantizeRotated(const float* row, int64_t width, int8_t* bytes) {
  return Quantize(RotateRow(row, width), width, bytes) / kGain;
}

// One block of each of a tile's rows. A rotated input is about byte * multiplier * its row's scale.
// Multipliers are 1 where bytes can use all 8 bits. Elsewhere they are small whole numbers, so a
// block of small inputs is rounded more finely, and sums stay exact.
template <int kRows>
struct alignas(kVectorBytes) ByteBlock {
  int8_t bytes[kRows][kBlock];
  int32_t multipliers[kRows];  // In both halves, as AddByteProducts takes them.
  [[no_unique_address]] ShortSumNotes<kRows> notes;
};

// The live rows as bytes, in tiles of kRows. The rest of a short last tile holds anything.
template <int kRows>
class ByteRows {
 public:
  using Weight = int8_t;
  using Sums = Integers;
  static constexpr int32_t kFlip = kWeightFlip;
  static constexpr auto AddProducts = AddByteProducts;

  ByteRows(const ThreadPool& pool, const Product& p)
      : blocks_(p.ins / kBlock), scales_(p.rows()), excess_(p.rows()) {
    static thread_local Scratch scratch;
    tiles_ = scratch.Reserve<ByteBlock<kRows>>(CeilDiv(p.rows(), kRows) * blocks_);
    ParallelForRows(pool, p.rows(), p.ins, [&](int64_t row) { RoundRow(p.Row(row), row); });
  }

  // The tile that begins with row `first`.
  std::span<const ByteBlock<kRows>> Tile(int64_t first) const {
    return {tiles_ + first / kRows * blocks_, size_t(blocks_)};
  }
  float Scale(int64_t row) const { return scales_[row]; }
  // What flipping the weights adds to each of a row's sums: its product with flipped zeros.
  int32_t Excess(int64_t row) const { return excess_[row]; }

 private:
  void RoundRow(const float* inputs, int64_t row) {
    const float* rotated = RotateRow(inputs, blocks_ * kBlock);
    const RowSteps steps(rotated, blocks_);
    Integers excess = {};
    for (int64_t b = 0; b < blocks_; ++b) {
      ByteBlock<kRows>& block = tiles_[row / kRows * blocks_ + b];
      const int32_t multiplier = steps.Multiplier(b);
      int8_t* bytes = block.bytes[row % kRows];
      RoundBlock(rotated + b * kBlock, 1 / (steps.unit * multiplier), bytes);
      const Integers both_halves = Splat(block.multipliers[row % kRows] = multiplier * 0x10001);
      Integers own = {};
      UNROLLED for (int i = 0; i < kBlock; i += kVectorBytes) {
        own = AddByteProducts(own, Splat(kWeightFlip), LoadAs<Integers>(bytes + i), both_halves);
      }
      block.notes.Take(row % kRows, bytes, own, steps.IsOutlier(b));
      excess += own;
    }
    scales_[row] = steps.unit / kGain;
    excess_[row] = Reduce(Add, excess)[0];
  }

  int64_t blocks_;
  ByteBlock<kRows>* tiles_;
  std::vector<float> scales_;
  std::vector<int32_t> excess_;
};

#ifdef __AVX512BF16__
// The same for bfloat16, where a block holds 32 inputs and nothing is scaled or flipped.
template <int kRows>
class Bfloat16Rows {
 public:
  using Weight = Bfloat16;
  using Sums = Floats;
  static constexpr int32_t kFlip = 0;
  static Floats AddProducts(Floats sums, Integers weights, Integers inputs, Integers = Integers{}) {
    return AddBfloat16Products(sums, weights, inputs);
  }

  Bfloat16Rows(const ThreadPool& pool, const Product& p) : blocks_(2 * p.ins / kBlock) {
    static thread_local Scratch scratch;
    tiles_ = scratch.Reserve<ByteBlock<kRows>>(CeilDiv(p.rows(), kRows) * blocks_);
    ParallelForRows(pool, p.rows(), p.ins, [&](int64_t row) {
      for (int64_t b = 0; b < blocks_; ++b) {
        std::memcpy(tiles_[row / kRows * blocks_ + b].bytes[row % kRows],
                    p.Row<Bfloat16>(row) + b * kBlock / 2, kBlock);
      }
    });
  }

  std::span<const ByteBlock<kRows>> Tile(int64_t first) const {
    return {tiles_ + first / kRows * blocks_, size_t(blocks_)};
  }
  float Scale(int64_t) const { return 1; }
  float Excess(int64_t) const { return 0; }

 private:
  int64_t blocks_;
  ByteBlock<kRows>* tiles_;
};
#endif

}  // namespace jaxbart
