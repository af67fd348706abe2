// many_queries.h in int8, for the encoder of an int8 model on x86. In float32, attention would
// take a third of that encoder's time.
//
// Queries and keys are rotated and rounded as a linear layer's rows are, and each value is rounded
// on a scale of its own. Keys are taken a block at a time. A block's weights are rounded relative
// to its own best key, so that a key which takes most of the attention costs the others no
// precision, and its sums are then merged into the running ones. Blocks are counted from the start
// of their segment and a hidden key weighs exactly 0, so padding, packing and other queries change
// no bits.
#pragma once

#include "key_blocks.h"

namespace jaxbart {

// Adds to sums[j] the products of `tile`, which has a query in each lane, with the quads
// shared[j * kStride], shared[j * kStride + kQuadStride] and so on, each copied to all lanes.
template <int kStride, int kQuadStride, int kVectors>
[[gnu::always_inline]] inline void MultiplyQuads(const Integers (*tile)[kVectors],
                                                 const int32_t* shared, int64_t quads,
                                                 Integers (*sums)[kVectors]) {
  for (int64_t quad = 0; quad < quads; ++quad, shared += kQuadStride) {
    UNROLLED for (int j = 0; j < kAtOnce; ++j) {
      const Integers bytes = Splat(shared[j * kStride]);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[j][v] = AddByteProducts(sums[j][v], tile[quad][v], bytes);
      }
    }
  }
}

// Attention so far, for kVectors groups of a head's queries.
template <int kVectors>
class ByteTile {
 public:
  ByteTile(const Head& head, float score_scale) : head_(head) {
    for (int v = 0; v < kVectors; ++v) {
      int8_t bytes[kLanes][kBlock];
      const char* lines[kLanes];
      for (int q = 0; q < kLanes; ++q) {
        const float scale = QuantizeRotated(head.Query(v * kLanes + q), kBlock, bytes[q]);
        query_scales_[v][q] = scale * score_scale;
        lines[q] = reinterpret_cast<const char*>(bytes[q]);
      }
      for (int quad = 0; quad < kQuads; quad += 4) {
        Integers columns[4];
        LoadColumns(lines, 4 * quad, columns);
        UNROLLED for (int j = 0; j < 4; ++j) queries_[quad + j][v] = columns[j] ^ kWeightFlip;
      }
      largest_[v] = Splat(kLowestScore);
    }
  }

  // Takes in `count` keys of the block that begins with key `first`.
  void Attend(const KeyBlock& block, int64_t first, int64_t count) {
    Score(block, count);
    Floats old_share[kVectors], new_share[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const Floats best = FinishScores(block, first, count, v), largest = Max(best, largest_[v]);
      old_share[v] = Exp(largest_[v] - largest);
      new_share[v] = Exp(best - largest);
      totals_[v] = totals_[v] * old_share[v] + Weigh(block, count, v, best) * new_share[v];
      largest_[v] = largest;
    }
    Mix(block, count, old_share, new_share);
  }

  void Write() const {
    for (int v = 0; v < kVectors; ++v) {
      WriteOutputs(head_, v * kLanes, kBlock, &mixed_[0][v], kVectors, totals_[v]);
    }
  }

 private:
  [[gnu::noinline]] void Score(const KeyBlock& block, int64_t count) {
    for (int64_t start = 0; start < count; start += kAtOnce) {
      Integers sums[kAtOnce][kVectors];
      UNROLLED for (int j = 0; j < kAtOnce * kVectors; ++j) {
        sums[j / kVectors][j % kVectors] = Splat(-block.key_excess[start + j / kVectors]);
      }
      MultiplyQuads<kQuads, 1>(queries_, block.keys[start], kQuads, sums);
      UNROLLED for (int j = 0; j < kAtOnce * kVectors; ++j) {
        scores_[start + j / kVectors][j % kVectors] = ToFloats(sums[j / kVectors][j % kVectors]);
      }
    }
  }

  // Scales, biases and masks one group's scores, and returns the largest.
  Floats FinishScores(const KeyBlock& block, int64_t first, int64_t count, int v) {
    const int64_t place = v * head_.group_stride + first * kLanes;
    const bool* mask = head_.mask + place;
    const float* bias = head_.bias ? head_.bias + place : nullptr;
    const Floats query_scales = query_scales_[v];
    Floats best = Splat(kLowestScore);
    for (int64_t k = 0; k < count; ++k) {
      Floats score = MultiplyAdd(scores_[k][v] * query_scales, Splat(block.key_scales[k]),
                                 Splat(block.log_value_scales[k]));
      if (bias) score += Load(bias + k * kLanes);
      scores_[k][v] = score = WidenInt8(mask + k * kLanes) != 0 ? score : Splat(-INFINITY);
      best = Max(best, score);
    }
    for (int64_t k = count; k % 4; ++k) scores_[k][v] = Splat(-INFINITY);
    return best;
  }

  // Writes one group's weights as bytes, relative to `best`, and returns their unrounded sum.
  Floats Weigh(const KeyBlock& block, int64_t count, int v, Floats best) {
    Floats total = {};
    for (int64_t k = 0; k < count; k += 4) {
      Integers quad = {};
      UNROLLED for (int j = 0; j < 4; ++j) {
        const Floats weight = kLargestWeight * Exp(scores_[k + j][v] - best);
        total = MultiplyAdd(weight, Splat(block.inverse_value_scales[k + j]), total);
        quad |= Round(weight) << 8 * j;
      }
      weights_[k / 4][v] = quad;
    }
    return total;
  }

  [[gnu::noinline]] void Mix(const KeyBlock& block, int64_t count, const Floats* old_share,
                             const Floats* new_share) {
    for (int start = 0; start < kBlock; start += kAtOnce) {
      Integers sums[kAtOnce][kVectors] = {};
      MultiplyQuads<1, kBlock>(weights_, &block.values[0][start], CeilDiv(count, 4), sums);
      UNROLLED for (int j = 0; j < kAtOnce * kVectors; ++j) {
        const int f = j / kVectors, v = j % kVectors;
        Floats& mixed = mixed_[start + f][v];
        mixed = MultiplyAdd(ToFloats(sums[f][v]), new_share[v], mixed * old_share[v]);
      }
    }
  }

  const Head& head_;
  Integers queries_[kQuads][kVectors], weights_[kQuads][kVectors];
  Floats query_scales_[kVectors], scores_[kBlock][kVectors];
  Floats largest_[kVectors], totals_[kVectors] = {}, mixed_[kBlock][kVectors] = {};
};

// Attends with kVectors groups of a head's queries, which see no key outside `range`.
template <int kVectors>
void AttendByteTile(const AttentionArguments& a, KeyBlocks& blocks, const Head& head, Range range) {
  if (!range.size()) {
    for (int64_t q = 0; q < std::min<int64_t>(kVectors * kLanes, head.queries); ++q) {
      std::fill_n(head.Output(q), kBlock, 0.0f);
    }
    return;
  }
  ByteTile<kVectors> tile(head, a.scale);
  blocks.ForEachIn(range, [&](const KeyBlock& block, Range keys) {
    tile.Attend(block, keys.begin, keys.size());
  });
  tile.Write();
}

}  // namespace jaxbart
