// Keys and values rounded to bytes, as byte_queries.h multiplies them.
#pragma once

#include "many_queries.h"
#include "rounding.h"

namespace jaxbart {

// Heads are kBlock wide, and keys come kBlock at a time, so both multiplications have this many
// quads.
constexpr int kQuads = kBlock / 4;

// Without VNNI, a pair of products has to fit 16 bits; see short_sums.h. So attention's weights get
// 7 bits, and a key is rounded so that no two neighbours' magnitudes add up to more than 128.
constexpr float kLargestWeight = kHasShortSums ? 128 : 255;

inline float QuantizeKey(const float* key, int8_t* bytes) {
  if constexpr (!kHasShortSums) return QuantizeRotated(key, kBlock, bytes);
  const float* rotated = RotateRow(key, kBlock);
  Integers pairs = {};
  UNROLLED for (int i = 0; i < kBlock; i += kLanes) {
    const Floats own = Abs(Load(rotated + i));
    pairs = Max(pairs, Integers(own + Shuffle<Partner<1>>(own, own)));
  }
  const float largest = LargestMagnitude(pairs);
  RoundBlock(rotated, 127 / largest, bytes);
  return largest / 127 / kGain;
}

// A quad is four bytes that AddByteProducts multiplies and sums together.
struct alignas(kVectorBytes) KeyBlock {
  int32_t keys[kBlock][kQuads];    // [key][quad of features]
  int32_t values[kQuads][kBlock];  // [quad of keys][feature]
  int32_t key_excess[kBlock];      // What flipping the queries adds to a key's scores.
  float key_scales[kBlock];
  // A value's scale is folded into its weight, by adding its logarithm to the score.
  float log_value_scales[kBlock], inverse_value_scales[kBlock];

  // Past the last of `count` keys, that one is repeated.
  void Fill(const float* float_keys, const float* float_values, int64_t count) {
    for (int64_t k = 0; k < std::min<int64_t>(kBlock, CeilDiv(count, kAtOnce) * kAtOnce); ++k) {
      const int64_t place = std::min(k, count - 1) * kBlock;
      key_scales[k] = QuantizeKey(float_keys + place, reinterpret_cast<int8_t*>(keys[k]));
      Integers excess = {};
      UNROLLED for (int quad = 0; quad < kQuads; quad += kLanes) {
        excess = AddByteProducts(excess, Splat(kWeightFlip), LoadAs<Integers>(keys[k] + quad));
      }
      key_excess[k] = Reduce(Add, excess)[0];

      int8_t bytes[kBlock];
      const float scale = Quantize(float_values + place, kBlock, bytes);
      log_value_scales[k] = std::log(scale);
      inverse_value_scales[k] = std::isnan(scale) ? 0 : 1 / scale;  // A hidden NaN stays hidden.
      UNROLLED for (int f = 0; f < kBlock; f += kLanes) {
        const Integers so_far = k % 4 ? LoadAs<Integers>(values[k / 4] + f) : Integers{};
        Store(values[k / 4] + f, so_far | (WidenInt8(bytes + f) & 0xff) << k % 4 * 8);
      }
    }
  }
};

// Where each block of one input's keys begins, and then where the last ends.
inline std::vector<int64_t> BlockStarts(const AttentionArguments& a, int64_t input) {
  const int32_t* segments = a.key_segments ? a.key_segments + input * a.keys : nullptr;
  std::vector<int64_t> starts = {0};
  for (int64_t key = 1; key < a.keys; ++key) {
    const bool begins_segment = segments && segments[key] != segments[key - 1];
    if (begins_segment || key == starts.back() + kBlock) starts.push_back(key);
  }
  starts.push_back(a.keys);
  return starts;
}

// A head's keys and values in blocks, each filled when a query first sees it.
class KeyBlocks {
 public:
  KeyBlocks(const AttentionArguments& a, int64_t head_index)
      : keys_(a.key, head_index * a.keys, kBlock),
        values_(a.value, head_index * a.keys, kBlock),
        starts_(BlockStarts(a, head_index / a.heads)),
        is_filled_(starts_.size()) {
    static thread_local Scratch scratch;
    blocks_ = scratch.Reserve<KeyBlock>(starts_.size() - 1);
  }

  // Calls use(block, its keys up to the range's end) for each block that has keys in `range`.
  void ForEachIn(Range range, auto use) {
    auto index =
        std::upper_bound(starts_.begin(), starts_.end(), range.begin) - starts_.begin() - 1;
    for (; starts_[index] < range.end; ++index) {
      const int64_t begin = starts_[index], end = starts_[index + 1];
      if (!is_filled_[index])
        blocks_[index].Fill(keys_.Row(begin), values_.Row(begin), end - begin);
      is_filled_[index] = true;
      use(blocks_[index], Range{begin, std::min(end, range.end)});
    }
  }

 private:
  HeadRows<float> keys_, values_;
  std::vector<int64_t> starts_;
  std::vector<bool> is_filled_;
  KeyBlock* blocks_;
};

}  // namespace jaxbart
