// Work on one row at a time, which XLA would spread over several passes through memory.
#pragma once

#include <cmath>

#include "elementwise.h"

namespace jaxbart {

// Layer norm; without `centre`, its root-mean-square form. `width` is a multiple of kLanes, and
// `bias` may be null.
inline void NormalizeRow(const float* x, const float* scale, const float* bias, int64_t width,
                         bool centre, float epsilon, float* y) {
  Floats sum = {}, squares = {};
  for (int64_t i = 0; i < width; i += kLanes) sum += Load(x + i);
  const float mean = centre ? Reduce(Add, sum)[0] / width : 0;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats centred = Load(x + i) - mean;
    squares = MultiplyAdd(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(Reduce(Add, squares)[0] / width + epsilon);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats scaled = (Load(x + i) - mean) * factor * Load(scale + i);
    Store(y + i, bias ? scaled + Load(bias + i) : scaled);
  }
}

// Returns whether no value was changed. `size` is a multiple of kLanes.
inline bool NarrowToFloat16(const float* x, int64_t size, Float16* narrow) {
  Integers changed = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    StoreAsFloat16(narrow + i, Load(x + i));
    changed |= Load(narrow + i) != Load(x + i);
  }
  return Reduce(Add, changed)[0] == 0;
}

// ln Σ e^x.
inline float LogSumExp(const float* x, int64_t size) {
  auto load = [&](int64_t i) { return LoadUpTo(x + i, size - i, -INFINITY); };
  Floats largest = Splat(-INFINITY), total = {};
  for (int64_t i = 0; i < size; i += kLanes) largest = Max(load(i), largest);
  const float shift = Reduce(Max, largest)[0];
  if (std::isinf(shift)) return shift;
  for (int64_t i = 0; i < size; i += kLanes) total += Exp(load(i) - shift);
  return shift + std::log(Reduce(Add, total)[0]);
}

// Integers in the order of the floats whose bits they are given, with NaN on top, as XLA has it.
inline auto Rank(auto bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// The `k` largest of `x` and their places, best first. Among equals the earlier wins.
inline void TopK(const float* x, int64_t size, int64_t k, float* best, int32_t* places) {
  constexpr int kStretch = 64;
  auto rank = [](const float* value) { return Rank(LoadAs<int32_t>(value)); };
  int64_t kept = 0;
  auto consider = [&](int64_t i) {
    if (kept == k && rank(x + i) <= rank(best + k - 1)) return;
    int64_t at = kept < k ? kept++ : k - 1;
    for (; at > 0 && rank(best + at - 1) < rank(x + i); --at) {
      best[at] = best[at - 1];
      places[at] = places[at - 1];
    }
    best[at] = x[i];
    places[at] = i;
  };
  for (int64_t start = 0; start < size; start += kStretch) {
    // Few stretches hold anything better than the worst that is kept.
    if (kept == k && start + kStretch <= size) {
      Integers top = Splat(INT32_MIN);
      UNROLLED for (int i = 0; i < kStretch; i += kLanes) {
        top = Max(top, Rank(LoadAs<Integers>(x + start + i)));
      }
      if (Reduce(Max, top)[0] <= rank(best + k - 1)) continue;
    }
    for (int64_t i = start; i < std::min(start + kStretch, size); ++i) consider(i);
  }
}

}  // namespace jaxbart
