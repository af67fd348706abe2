// Vectors as wide as the build's target. A vector has kLanes lanes of 32 bits, and arithmetic and
// comparisons on it work lane by lane. Only x86.h and arm.h name a processor's instructions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#ifdef __aarch64__
#include "arm.h"
#else
#include "x86.h"
#endif

// An array of vectors stays in registers only if every loop over it is unrolled.
#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

namespace jaxbart {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
constexpr int kCacheLine = 64;
constexpr int kVectorBytes = sizeof(Floats);

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline Floats Splat(float value) { return value - Floats{}; }
inline Integers Splat(int32_t value) { return value - Integers{}; }
inline Floats ToFloats(auto values) { return __builtin_convertvector(values, Floats); }
inline Floats Abs(Floats values) { return Floats(Integers(values) & 0x7fffffff); }
inline constexpr auto Add = [](auto a, auto b) { return a + b; };
inline constexpr auto Max = [](auto a, auto b) { return a > b ? a : b; };

// Memory is read and written at any alignment.
template <typename Value>
inline Value LoadAs(const void* place) {
  Value value;
  std::memcpy(&value, place, sizeof(value));
  return value;
}

inline void Store(void* place, auto value) { std::memcpy(place, &value, sizeof(value)); }

// kLanes numbers as float32, however they are stored.
inline Floats Load(const float* values) { return LoadAs<Floats>(values); }
inline Floats Load(const Float16* values) { return WidenFloat16(values); }
inline Floats Load(const Bfloat16* values) { return Floats(WidenUint16(values) << 16); }
inline Floats Load(const int8_t* values) { return ToFloats(WidenInt8(values)); }

// For the end of an array: only the first `count` lanes touch memory.
inline Floats LoadUpTo(const float* values, int64_t count, float filler = 0) {
  if (count >= kLanes) return Load(values);
  Floats some = Splat(filler);
  std::memcpy(&some, values, count * sizeof(float));
  return some;
}

inline void StoreUpTo(float* place, int64_t count, Floats values) {
  if (count >= kLanes) return Store(place, values);
  std::memcpy(place, &values, count * sizeof(float));
}

// Lane i of the result is lane kSource(i) of `a` followed by `b`.
template <int (*kSource)(int), typename Vector>
inline Vector Shuffle(Vector a, Vector b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>)->Vector {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
    return __builtin_shuffle(a, b, Integers{kSource(kLane)...});
#endif
  }
  (std::make_integer_sequence<int, kLanes>());
}

template <int kDistance>
constexpr int Partner(int lane) {
  return lane ^ kDistance;
}

// Shuffles within each group of four lanes are the cheapest. 0 to 3 pick from `a`, 4 to 7 from `b`.
template <int... kPicks>
constexpr int InFours(int lane) {
  const int picks[] = {kPicks...}, pick = picks[lane % 4];
  return lane / 4 * 4 + pick % 4 + pick / 4 * kLanes;
}

// Combines the lanes that are kDistance or more apart, nearest first, and gives each the result.
template <int kDistance = 1, typename Vector>
inline Vector Reduce(auto combine, Vector v) {
  if constexpr (kDistance >= kLanes) return v;
  else return Reduce<2 * kDistance>(combine, combine(v, Shuffle<Partner<kDistance>>(v, v)));
}

// Magnitudes are compared by their bits, which puts NaN on top. The result is never 0.
inline float LargestMagnitude(Integers magnitudes) {
  return std::max(Floats(Reduce(Max, magnitudes))[0], 1e-30f);
}

inline float LargestMagnitude(const float* values, int64_t count) {
  Integers largest = {};
  for (int64_t i = 0; i < count; i += kLanes)
    largest = Max(largest, Integers(Abs(Load(values + i))));
  return LargestMagnitude(largest);
}

// The sums of four vectors' lanes, in each group of four lanes. Neighbours are added first.
template <typename Vector>
inline Vector SumEach(Vector a, Vector b, Vector c, Vector d) {
  auto add_neighbours = [](Vector left, Vector right) {
    // x86 has this shuffle for floats only.
    return Vector(Shuffle<InFours<0, 2, 4, 6>>(Floats(left), Floats(right))) +
           Vector(Shuffle<InFours<1, 3, 5, 7>>(Floats(left), Floats(right)));
  };
  return Reduce<4>(Add, add_neighbours(add_neighbours(a, b), add_neighbours(c, d)));
}

inline FourFloats FirstFour(Floats v) { return LoadAs<FourFloats>(&v); }
inline FourIntegers FirstFour(Integers v) { return LoadAs<FourIntegers>(&v); }

// Reads four lanes' worth from each of kLanes lines, at `offset` bytes, and transposes them:
// lane i of columns[j] is the j-th of line i.
inline void LoadColumns(const char* const* lines, int64_t offset, Integers columns[4]) {
  Integers v[4];
  UNROLLED for (int j = 0; j < 4; ++j) v[j] = LoadFours(lines + j, offset);
  const Integers a = Shuffle<InFours<0, 4, 1, 5>>(v[0], v[1]);
  const Integers b = Shuffle<InFours<0, 4, 1, 5>>(v[2], v[3]);
  const Integers c = Shuffle<InFours<2, 6, 3, 7>>(v[0], v[1]);
  const Integers d = Shuffle<InFours<2, 6, 3, 7>>(v[2], v[3]);
  columns[0] = Shuffle<InFours<0, 1, 4, 5>>(a, b);
  columns[1] = Shuffle<InFours<2, 3, 6, 7>>(a, b);
  columns[2] = Shuffle<InFours<0, 1, 4, 5>>(c, d);
  columns[3] = Shuffle<InFours<2, 3, 6, 7>>(c, d);
}

// Transposes a square: a vector from each of kLanes lines, `offset` floats in. Column j goes to
// columns[j * stride].
[[gnu::noinline]] inline void Transpose(const float* const* lines, int64_t offset, Floats* columns,
                                        int64_t stride) {
  UNROLLED for (int first = 0; first < kLanes; first += 4) {
    Integers four[4];
    LoadColumns(reinterpret_cast<const char* const*>(lines), (offset + first) * sizeof(float),
                four);
    UNROLLED for (int j = 0; j < 4; ++j) columns[(first + j) * stride] = Floats(four[j]);
  }
}

// A thread's working memory. It only grows, so a decoding step allocates and clears nothing.
class Scratch {
 public:
  // Valid until the next call.
  template <typename Element>
  Element* Reserve(int64_t count) {
    const size_t needed = CeilDiv(count * sizeof(Element), kCacheLine);
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed);
    return reinterpret_cast<Element*>(lines_.data());
  }

 private:
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

}  // namespace jaxbart
