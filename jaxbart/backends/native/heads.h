// What both forms of attention share: finding the keys to read, and weighing them.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace jaxbart {

constexpr float kLowestScore = -3e38f;  // Finite, or subtracting it from -inf would give NaN.

struct AttentionArguments {
  const float* query;       // [batch, heads, queries, width]
  const void *key, *value;  // [batch, heads, keys, width]
  const void* mask;         // [batch, groups, keys, queries of a group]
  float* output;            // as `query`
  int64_t batch, heads, queries, groups, keys, width;

  // For each key, a word with a byte for each of the group's queries.
  template <typename Word>
  const Word* MaskOf(int64_t head, int64_t group) const {
    return static_cast<const Word*>(mask) + (head / heads * groups + group) * keys;
  }
};

// The keys that a tile reads.
struct Visible {
  const int32_t* keys;
  int64_t count;
};

// Valid until this thread's next call.
template <int kGroups, typename Word>
Visible FindVisible(const Word* mask, int64_t total) {
  static thread_local std::vector<int32_t> scratch;
  int32_t* keys = Reserve(scratch, total);
  int64_t count = 0;
  for (int32_t key = 0; key < total; ++key) {
    Word seen = 0;
    UNROLLED for (int group = 0; group < kGroups; ++group) seen |= mask[group * total + key];
    keys[count] = key;
    count += seen != 0;
  }
  return {keys, count};
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2; exactly 0 where float32 would underflow.
inline Floats Exp(Floats x) {
  const Bits exponent = WIDE(cvtps_epi32)(x * 1.44269504f);
  const Floats n = WIDE(cvtepi32_ps)(exponent);
  // ln(2) in two parts, the first short enough to multiply exactly.
  Floats r = x - n * 0.693145751953125f - n * 1.42860682e-6f;
  Floats series = Splat(1.0f / 5040);
  UNROLLED for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = MultiplyAdd(series, r, Splat(term));
  }
  return x < -87.0f ? 0.0f : series * Floats((Integers(exponent) + 127) << 23);
}

// The best key weighs 1, so this only spares a query that sees nothing from 0 / 0.
inline auto Divisor(auto total) { return total < 1.0f ? 1.0f : total; }

}  // namespace jaxbart
