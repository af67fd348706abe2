// Multiplies few rows, as in a decoding step. Memory is the limit, so the weights are read
// where they lie, once.
//
// Lanes run along the inputs. A tile of a few rows and outputs keeps a vector of partial sums for
// each pair, and adds up each vector's lanes at the end:
//
//                     ins ->
//   kTileRows of x    [====|====|====| ...      each step loads one vector of each row and output
//   kOuts of W        [====|====|====| ...      and does kTileRows * kOuts multiply-adds
//
// A tile's outputs lie far apart, and the next tile takes the one after each. That makes kOuts
// streams through memory, which a processor fetches a quarter faster than a single one.
#pragma once

#include "rounding.h"

namespace jaxbart {

constexpr int kDotTaskOuts = 48;  // A task's weights stay in L2 for all tiles of rows.
constexpr int kMostDotRows = 128;
constexpr int kL1Bytes = 32 * 1024;

// Where a tile reads its weights, and what it prefetches meanwhile from further along each stream.
template <typename Weight, int kOuts>
struct Streams {
  const Weight* weights[kOuts];
  int64_t ahead, stride;  // In bytes.

  // Call it for each cache line that is read of one stream.
  void Prefetch() {
    UNROLLED for (const Weight* stream : weights) {
      __builtin_prefetch(reinterpret_cast<const char*>(stream) + ahead, 0, /*locality=*/2);
    }
    ahead += stride;
  }
};

// Float32 arithmetic, in whatever type the weights are stored.
template <typename Stored, int kRowsInTile>
class FloatDots {
 public:
  using Weight = Stored;
  using Input = float;
  static constexpr int kTileRows = kRowsInTile, kOuts = kRegisters * 3 / 4 / kTileRows;

  // Copies the rows into tiles, within which they take turns, a vector at a time.
  FloatDots(const ThreadPool& pool, const Product& p) : ins_(p.ins) {
    static thread_local Scratch scratch;
    tiles_ = scratch.Reserve<Floats>(CeilDiv(p.rows(), kTileRows) * kTileRows * ins_ / kLanes);
    ParallelForRows(pool, p.rows(), ins_, [&](int64_t row) {
      Floats* place = Tile(row - row % kTileRows) + row % kTileRows;
      for (int64_t i = 0; i < ins_; i += kLanes, place += kTileRows) *place = Load(p.Row(row) + i);
    });
  }

  float Scale(int64_t) const { return 1; }

  // Adds to totals[out][row / 4], with a lane for each of the kRows rows from `first` on.
  template <int kRows>
  void Multiply(int64_t first, Streams<Weight, kOuts> streams,
                FourFloats (*totals)[kTileRows / 4]) const {
    const Floats* x = Tile(first);
    for (int64_t start = 0; start < ins_; start += kSpan) {
      Floats sums[kOuts][kTileRows] = {};
      for (int64_t i = start; i < std::min(start + kSpan, ins_); i += kLanes, x += kTileRows) {
        if (i % (kCacheLine / sizeof(Weight)) == 0) streams.Prefetch();
        Floats w[kOuts];
        UNROLLED for (int out = 0; out < kOuts; ++out) w[out] = Load(streams.weights[out] + i);
        UNROLLED for (int row = 0; row < kRows; ++row) {
          const Floats inputs = InRegister(x[row]);
          UNROLLED for (int out = 0; out < kOuts; ++out) {
            sums[out][row] = MultiplyAdd(inputs, w[out], sums[out][row]);
          }
        }
      }
      UNROLLED for (int out = 0; out < kOuts; ++out) {
        UNROLLED for (int row = 0; row < kRows; row += 4) {
          const Floats* four = sums[out] + row;
          totals[out][row / 4] += FirstFour(SumEach(four[0], four[1], four[2], four[3]));
        }
      }
    }
  }

 private:
  Floats* Tile(int64_t first) const { return tiles_ + first * ins_ / kLanes; }

  int64_t ins_;
  Floats* tiles_;
};

// Byte products, summed exactly in 32 bits. A step takes one block of inputs.
class ByteDots {
 public:
  using Weight = int8_t;
  using Input = int8_t;
  static constexpr int kTileRows = 4, kOuts = kRegisters / 2 / kTileRows;

  ByteDots(const ThreadPool& pool, const Product& p) : ins_(p.ins), rows_(pool, p) {}

  float Scale(int64_t row) const { return rows_.Scale(row); }

  template <int kRows>
  void Multiply(int64_t first, Streams<Weight, kOuts> streams, FourFloats (*totals)[1]) const {
    const ByteBlock<kTileRows>* block = rows_.Tile(first).data();
    Integers sums[kOuts][kTileRows] = {};
    for (int64_t start = 0; start < ins_; start += kBlock, ++block) {
      streams.Prefetch();
      UNROLLED for (int i = 0; i < kBlock; i += kVectorBytes) {
        Integers w[kOuts];
        UNROLLED for (int out = 0; out < kOuts; ++out) {
          w[out] = LoadAs<Integers>(streams.weights[out] + start + i) ^ kWeightFlip;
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
      totals[out][0] += __builtin_convertvector(FirstFour(total) - excess, FourFloats);
    }
  }

 private:
  int64_t ins_;
  ByteRows<kTileRows> rows_;
};

// kDotTaskOuts outputs of all rows. Each stream is a run of kRun of those outputs.
template <typename Dots>
class DotTask {
 public:
  DotTask(const Product& p, const Dots& dots, int64_t first_out)
      : p_(p), dots_(dots), first_out_(first_out), tiles_(CeilDiv(p.rows(), kTileRows)) {}

  // Tiles of rows take turns output by output if L1 holds them all, and otherwise run by run.
  void Run() {
    const bool rows_fit = p_.rows() * p_.ins * sizeof(typename Dots::Input) <= kL1Bytes;
    const int turn = rows_fit ? 1 : kRun;
    for (int begin = 0; begin < kRun; begin += turn) {
      for (int64_t tile = 0; tile < tiles_; ++tile) MultiplyTile(tile, begin, begin + turn);
    }
    for (int64_t row = 0; row < p_.rows(); ++row) {
      p_.Finish(row, first_out_, kDotTaskOuts, sums_[row], dots_.Scale(row));
    }
  }

 private:
  using Weight = typename Dots::Weight;
  static constexpr int kTileRows = Dots::kTileRows, kOuts = Dots::kOuts;
  static constexpr int kRun = kDotTaskOuts / kOuts;

  // Multiplies up to kRows rows of a tile by the outputs from `begin` to `end` of each run.
  template <int kRows = kTileRows>
  [[gnu::noinline, gnu::flatten]] void MultiplyTile(int64_t tile, int begin, int end) {
    const int64_t first_row = tile * kTileRows;
    if constexpr (constexpr int kFewer = kRows - kTileRows / 4; kFewer > 0) {
      if (p_.rows() - first_row <= kFewer) return MultiplyTile<kFewer>(tile, begin, end);
    }
    // Each tile fetches its share of the next turn's weights, so that memory works at an even pace.
    const int64_t bytes = p_.ins * sizeof(Weight), next = end < kRun ? end : kDotTaskOuts;
    Streams<Weight, kOuts> streams{.ahead = (next - begin) * bytes + tile * bytes / tiles_,
                                   .stride = CeilDiv(kCacheLine, tiles_)};
    for (int out = begin; out < end; ++out) {
      UNROLLED for (int j = 0; j < kOuts; ++j) {
        streams.weights[j] = p_.WeightsOf<Weight>(first_out_ + j * kRun + out);
      }
      FourFloats totals[kOuts][kTileRows / 4] = {};
      dots_.template Multiply<kRows>(first_row, streams, totals);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int j = 0; j < kOuts; ++j) {
          sums_[first_row + row][j * kRun + out] = totals[j][row / 4][row % 4];
        }
      }
    }
  }

  const Product& p_;
  const Dots& dots_;
  const int64_t first_out_, tiles_;
  float sums_[kMostDotRows][kDotTaskOuts];
};

template <typename Dots>
void MultiplyByDots(const ThreadPool& pool, const Product& p) {
  const Dots dots(pool, p);
  ParallelFor(pool, CeilDiv(p.outs, kDotTaskOuts),
              [&](int64_t task) { DotTask<Dots>(p, dots, task * kDotTaskOuts).Run(); });
}

}  // namespace jaxbart
