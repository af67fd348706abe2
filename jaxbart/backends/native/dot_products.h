// The product of few rows, as in a decoding step. Memory is the limit, so the weights are read
// where they lie, once, in order.
//
// Lanes run along the inputs. A tile of four rows and a few outputs keeps a vector of partial sums
// for each pair, and adds up each vector's lanes at the end:
//
//                  ins ->
//   4 rows of x    [====|====|====| ...      each step loads one vector of each row and output
//   kOuts of W     [====|====|====| ...      and does 4 * kOuts multiply-adds
#pragma once

#include "rounding.h"

namespace jaxbart {

constexpr int kDotRows = 4;
constexpr int kDotTaskOuts = 48;  // A task's weights stay in the cache for all tiles of rows.

// Float32 arithmetic, however narrowly the weights are stored.
template <typename Stored>
class FloatDots {
 public:
  using Weight = Stored;
  static constexpr int kOuts = kRegisters * 3 / 4 / kDotRows;

  // Copies the rows into tiles, within which they take turns, a vector at a time.
  FloatDots(const ThreadPool& pool, const Product& p) : ins_(p.ins) {
    static thread_local Scratch scratch;
    tiles_ = scratch.Reserve<Floats>(CeilDiv(p.rows(), kDotRows) * kDotRows * ins_ / kLanes);
    ParallelForRows(pool, p.rows(), ins_, [&](int64_t row) {
      Floats* place = Tile(row - row % kDotRows) + row % kDotRows;
      for (int64_t i = 0; i < ins_; i += kLanes, place += kDotRows) *place = Load(p.Row(row) + i);
    });
  }

  float Scale(int64_t) const { return 1; }

  // Writes sums[out], with a lane for each of the kRows rows from `first` on.
  template <int kRows>
  void Multiply(int64_t first, const Weight* const* weights, Prefetcher& prefetcher,
                FourFloats* totals) const {
    const Floats* x = Tile(first);
    UNROLLED for (int out = 0; out < kOuts; ++out) totals[out] = FourFloats{};
    for (int64_t start = 0; start < ins_; start += kSpan) {
      Floats sums[kOuts][kDotRows] = {};
      for (int64_t i = start; i < std::min(start + kSpan, ins_); i += kLanes, x += kDotRows) {
        UNROLLED for (int step = 0; step < kPrefetchesPerStep; ++step) prefetcher.Step();
        Floats w[kOuts];
        UNROLLED for (int out = 0; out < kOuts; ++out) w[out] = Load(weights[out] + i);
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Floats inputs = InRegister(x[row]);
          UNROLLED for (int out = 0; out < kOuts; ++out) {
            sums[out][row] = MultiplyAdd(inputs, w[out], sums[out][row]);
          }
        }
      }
      UNROLLED for (int out = 0; out < kOuts; ++out) {
        totals[out] += FirstFour(SumEach(sums[out][0], sums[out][1], sums[out][2], sums[out][3]));
      }
    }
  }

  static constexpr int kBytesPerStep = kOuts * kLanes * sizeof(Weight);
  static constexpr int kPrefetchesPerStep = CeilDiv(kBytesPerStep, kCacheLine);

 private:
  Floats* Tile(int64_t first) const { return tiles_ + first * ins_ / kLanes; }

  int64_t ins_;
  Floats* tiles_;
};

// Byte products, summed exactly in 32 bits. A step takes one block of inputs.
class ByteDots {
 public:
  using Weight = int8_t;
  static constexpr int kOuts = kRegisters / 2 / kDotRows;

  ByteDots(const ThreadPool& pool, const Product& p) : ins_(p.ins), rows_(pool, p) {}

  float Scale(int64_t row) const { return rows_.Scale(row); }

  template <int kRows>
  void Multiply(int64_t first, const Weight* const* weights, Prefetcher& prefetcher,
                FourFloats* totals) const {
    const ByteBlock<kDotRows>* block = rows_.Tile(first);
    Integers sums[kOuts][kDotRows] = {};
    for (int64_t start = 0; start < ins_; start += kBlock, ++block) {
      UNROLLED for (int step = 0; step < kPrefetchesPerStep; ++step) prefetcher.Step();
      UNROLLED for (int i = 0; i < kBlock; i += kVectorBytes) {
        Integers w[kOuts];
        UNROLLED for (int out = 0; out < kOuts; ++out) {
          w[out] = LoadAs<Integers>(weights[out] + start + i) ^ kWeightFlip;
        }
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Integers inputs = InRegister(LoadAs<Integers>(block->bytes[row] + i));
          const Integers multiplier = Splat(block->multipliers[row]);
          UNROLLED for (int out = 0; out < kOuts; ++out) {
            sums[out][row] = AddByteProducts(sums[out][row], w[out], inputs, multiplier);
          }
        }
      }
    }
    FourIntegers excess = {};
    UNROLLED for (int row = 0; row < kRows; ++row) excess[row] = rows_.Excess(first + row);
    UNROLLED for (int out = 0; out < kOuts; ++out) {
      const Integers total = SumEach(sums[out][0], sums[out][1], sums[out][2], sums[out][3]);
      totals[out] = __builtin_convertvector(FirstFour(total) - excess, FourFloats);
    }
  }

  static constexpr int kBytesPerStep = kOuts * kBlock;
  static constexpr int kPrefetchesPerStep = CeilDiv(kBytesPerStep, kCacheLine);

 private:
  int64_t ins_;
  ByteRows<kDotRows> rows_;
};

// Multiplies up to kRows rows from `first_row` on by a task's outputs.
template <typename Dots, int kRows = kDotRows>
[[gnu::noinline, gnu::flatten]] void MultiplyDotTile(const Product& p, const Dots& dots,
                                                     int64_t first_row, int64_t first_out,
                                                     Prefetcher& shared_prefetcher) {
  if constexpr (kRows > 1) {
    if (p.rows() - first_row < kRows) {
      return MultiplyDotTile<Dots, kRows - 1>(p, dots, first_row, first_out, shared_prefetcher);
    }
  }
  Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
  float sums[kRows][kDotTaskOuts] = {};
  for (int64_t out = 0; out < kDotTaskOuts && first_out + out < p.outs; out += Dots::kOuts) {
    const typename Dots::Weight* weights[Dots::kOuts];
    UNROLLED for (int j = 0; j < Dots::kOuts; ++j) {
      weights[j] = p.WeightsOf<typename Dots::Weight>(first_out + out + j);
    }
    FourFloats totals[Dots::kOuts];
    dots.template Multiply<kRows>(first_row, weights, prefetcher, totals);
    UNROLLED for (int row = 0; row < kRows; ++row) {
      UNROLLED for (int j = 0; j < Dots::kOuts; ++j) sums[row][out + j] = totals[j][row];
    }
  }
  shared_prefetcher = prefetcher;
  for (int row = 0; row < kRows; ++row) {
    p.Finish(first_row + row, first_out, kDotTaskOuts, sums[row], dots.Scale(first_row + row));
  }
}

template <typename Dots>
void MultiplyByDots(const ThreadPool& pool, const Product& p) {
  const Dots dots(pool, p);
  // All tiles of rows together prefetch as many weights as one of them reads.
  const int64_t tiles = CeilDiv(p.rows(), kDotRows);
  const int64_t stride = CeilDiv(Dots::kBytesPerStep, tiles * Dots::kPrefetchesPerStep);
  ParallelFor(pool, CeilDiv(p.outs, kDotTaskOuts), [&](int64_t task) {
    const int64_t first_out = task * kDotTaskOuts;
    const auto* next = p.WeightsOf<typename Dots::Weight>(first_out + kDotTaskOuts);
    Prefetcher prefetcher{reinterpret_cast<const char*>(next), stride};
    for (int64_t row = 0; row < p.rows(); row += kDotRows) {
      MultiplyDotTile(p, dots, row, first_out, prefetcher);
    }
  });
}

}  // namespace jaxbart
