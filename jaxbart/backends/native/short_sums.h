// Int8 on x86 without VNNI. There, one multiplication gives sums of two byte products in 16 bits,
// and a second widens them to 32. The processor's multipliers are the limit, so four such sums are
// added up before they are widened: five multiplications then do the work of eight.
//
// The eight inputs in one sum are an octet: two neighbours from each quarter of a block. A row is
// rounded so that each octet's magnitudes add up to at most 255, and so no weights can overflow it.
// That would cost a block with an outlier feature one bit, so such blocks are summed pair by pair.
#pragma once

#include <cmath>

#include "product.h"

namespace jaxbart {

#ifdef JAXBART_HAS_SHORT_SUMS
constexpr bool kHasShortSums = true;
constexpr int kQuarter = kBlock / 4;

// How finely a row is rounded: each block in steps of `unit` times its multiplier.
class RowSteps {
 public:
  // Valid until this thread makes the next.
  RowSteps(const float* row, int64_t blocks) {
    static thread_local Scratch scratch;
    sizes_ = scratch.Reserve<Sizes>(blocks);
    float total = 0;
    for (int64_t b = 0; b < blocks; ++b) total += (sizes_[b] = Measure(row + b * kBlock)).pair;
    outlier_ = kOutlier * total / blocks;
    for (int64_t b = 0; b < blocks; ++b) largest_ = std::max(largest_, Size(b));
    unit = std::isnan(total) ? total : largest_ / (kLargestSize * kLargestMultiplier);
  }

  bool IsOutlier(int64_t block) const { return sizes_[block].pair > outlier_; }
  int32_t Multiplier(int64_t block) const {
    const float share = Size(block) / largest_;
    return share > 0 ? std::ceil(share * kLargestMultiplier) : 1;
  }

  float unit;

 private:
  static constexpr int kLargestSize = 251;  // Rounding may add 4 to an octet.
  static constexpr int kLargestMultiplier = 16;
  static constexpr float kOutlier = 2;  // As a multiple of the mean block.

  // The largest sums of magnitudes. A pair counts twice, since flipped weights reach 255.
  struct Sizes {
    float pair, octet;
  };

  static Sizes Measure(const float* block) {
    Integers largest_pair = {}, largest_octet = {};
    UNROLLED for (int i = 0; i < kQuarter; i += kLanes) {
      Floats octets = {};
      UNROLLED for (int quarter = 0; quarter < 4; ++quarter) {
        const Floats own = Abs(Load(block + quarter * kQuarter + i));
        const Floats pairs = own + Shuffle<Partner<1>>(own, own);
        largest_pair = Max(largest_pair, Integers(pairs));
        octets += pairs;
      }
      largest_octet = Max(largest_octet, Integers(octets));
    }
    return {2 * LargestMagnitude(largest_pair), LargestMagnitude(largest_octet)};
  }

  float Size(int64_t block) const {
    const auto [pair, octet] = sizes_[block];
    return IsOutlier(block) ? pair : std::max(pair, octet);
  }

  Sizes* sizes_;
  float outlier_, largest_ = 0;
};

// What MultiplyInShorts needs to know of one block of each row. The excess is what flipping the
// weights adds to a sum.
template <int kRows>
struct ShortSumNotes {
  int32_t octet_excess[kRows][4];  // For each quad of a quarter, that of its two octets.
  int32_t block_excess[kRows];
  bool is_outlier[kRows];

  void Take(int row, const int8_t* bytes, Integers excess, bool outlier) {
    Shorts octets = {};
    UNROLLED for (int i = 0; i < kBlock; i += kVectorBytes) {
      octets += MultiplyPairs(Splat(kWeightFlip), LoadAs<Integers>(bytes + i));
    }
    auto add = [](Integers a, Integers b) { return Integers(Shorts(a) + Shorts(b)); };
    Store(octet_excess[row], FirstFour(Reduce<4>(add, Integers(octets))));
    block_excess[row] = Reduce(Add, excess)[0];
    is_outlier[row] = outlier;
  }

  bool HasOutlier(int64_t rows) const {
    static_assert(kRows == sizeof(uint64_t));
    return LoadAs<uint64_t>(is_outlier) << 8 * (kRows - rows);
  }
};

// Adds the products of a block of `count` rows to `sums`. Here the weights stay in registers.
template <bool kInOctets, int kRows, int kVectors>
[[gnu::noinline]] void MultiplyBlock(const auto& block, int64_t count, const Integers* panel,
                                     Prefetcher prefetcher, Integers (&sums)[kRows][kVectors]) {
  for (int quad = 0; quad < 4; ++quad) {
    Integers w[4][kVectors];
    UNROLLED for (int quarter = 0; quarter < 4; ++quarter) {
      prefetcher.Step();
      const Integers* own = panel + (4 * quarter + quad) * kVectors;
      UNROLLED for (int v = 0; v < kVectors; ++v) w[quarter][v] = InRegister(own[v]);
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
      if (row == count) break;
      const Integers multiplier = Splat(block.multipliers[row]);
      Shorts octets[kVectors];  // They may wrap around on the way, and are right in the end.
      UNROLLED for (Shorts& sum : octets) sum = -Shorts(Splat(block.notes.octet_excess[row][quad]));
      UNROLLED for (int quarter = 0; quarter < 4; ++quarter) {
        const Integers inputs =
            Splat(LoadAs<int32_t>(block.bytes[row] + quarter * kQuarter + 4 * quad));
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          if (kInOctets) octets[v] = InRegister(octets[v] + MultiplyPairs(w[quarter][v], inputs));
          else sums[row][v] = AddByteProducts(sums[row][v], w[quarter][v], inputs, multiplier);
        }
      }
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        if (kInOctets) sums[row][v] += WidenPairs(octets[v], multiplier);
        else if (quad == 0) sums[row][v] -= block.notes.block_excess[row];
      }
    }
  }
}

// As MultiplyPanel in panels.h.
template <int kRows, int kVectors>
void MultiplyInShorts(auto blocks, int64_t count, const Integers* panel, Prefetcher& prefetcher,
                      Floats* totals, int64_t stride) {
  Integers sums[kRows][kVectors];
  UNROLLED for (auto& row : sums) {
    UNROLLED for (Integers& sum : row) sum = InRegister(Integers{});  // Or it calls memset.
  }
  for (const auto& block : blocks) {
    if (block.notes.HasOutlier(count)) MultiplyBlock<false>(block, count, panel, prefetcher, sums);
    else MultiplyBlock<true>(block, count, panel, prefetcher, sums);
    panel += kBlock / 4 * kVectors;
    prefetcher.next += kBlock / 4 * prefetcher.stride;
  }
  for (int row = 0; row < count; ++row, totals += stride) {
    UNROLLED for (int v = 0; v < kVectors; ++v) totals[v] = ToFloats(sums[row][v]);
  }
}
#else
// Products are summed in 32 bits at once, so each input only has to fit its byte.
constexpr bool kHasShortSums = false;

struct RowSteps {
  float unit;

  RowSteps(const float* row, int64_t blocks) : unit(LargestMagnitude(row, blocks * kBlock) / 127) {}
  bool IsOutlier(int64_t) const { return false; }
  int32_t Multiplier(int64_t) const { return 1; }
};

template <int kRows>
struct ShortSumNotes {
  void Take(const auto&...) {}
};

template <int kRows, int kVectors>
void MultiplyInShorts(const auto&...);
#endif

}  // namespace jaxbart
