// The most that one thread can do, with the kernels' own instructions. limits.py times these.
#include "vectors.h"

using namespace jaxbart;

constexpr int kChains = 12;  // Enough independent sums to hide an instruction's latency.

// Returns the number of multiply-adds that it did.
template <typename Vector>
int64_t Repeat(int64_t turns, int products_per_lane, auto multiply_add) {
  Vector sums[kChains], operand = InRegister(Vector{});
  UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = Vector(InRegister(Splat(float(i))));
  for (int64_t turn = 0; turn < turns; ++turn) {
    UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = multiply_add(sums[i], operand);
  }
  UNROLLED for (int i = 0; i < kChains; ++i) [[maybe_unused]] volatile Vector used = sums[i];
  return turns * kChains * kLanes * products_per_lane;
}

extern "C" int64_t multiply_floats(int64_t turns) {
  return Repeat<Floats>(turns, 1, [](Floats sum, Floats x) { return MultiplyAdd(sum, x, sum); });
}

extern "C" int64_t multiply_bytes(int64_t turns) {
  return Repeat<Integers>(turns, 4,
                          [](Integers sum, Integers x) { return AddByteProducts(sum, sum, x, x); });
}

extern "C" int64_t read_memory(const char* memory, int64_t bytes) {
  constexpr int kStreams = 8;  // A processor fetches several faster than one.
  const int64_t length = bytes / kStreams / kCacheLine * kCacheLine;
  Integers sum = {};
  for (int64_t i = 0; i < length; i += kCacheLine) {
    UNROLLED for (int j = 0; j < kStreams; ++j) sum += LoadAs<Integers>(memory + j * length + i);
  }
  [[maybe_unused]] volatile Integers used = sum;
  return length * kStreams;
}
