// The operations that need x86's own instructions: AVX2 or AVX-512, and their extensions.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace jaxbart {

#ifdef __AVX512F__
#define WIDE(intrinsic) _mm512_##intrinsic
constexpr int kLanes = 16, kRegisters = 32;
using Bits = __m512i;
using HalfBits = __m256i;
#else
#define WIDE(intrinsic) _mm256_##intrinsic
constexpr int kLanes = 8, kRegisters = 16;
using Bits = __m256i;
using HalfBits = __m128i;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using FourFloats = float __attribute__((vector_size(16)));
using FourIntegers = int32_t __attribute__((vector_size(16)));

// Makes the compiler put a vector in a register here. Left alone, it loads an operand again for
// each product, or regroups integer sums until they no longer fit the registers.
inline auto InRegister(auto vector) {
  asm("" : "+v"(vector));
  return vector;
}

inline void Pause() { _mm_pause(); }

inline Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return WIDE(fmadd_ps)(a, b, sum); }
inline Integers Round(Floats values) { return Integers(WIDE(cvtps_epi32)(values)); }

// The `kBytes` at `place`, in the low end of a register.
template <typename Register, int kBytes = sizeof(Register)>
inline Register LoadBits(const void* place) {
  if constexpr (kBytes == 8) return _mm_loadl_epi64(static_cast<const __m128i*>(place));
  Register bits;
  std::memcpy(&bits, place, sizeof(bits));
  return bits;
}

// These fill a vector from kLanes narrower numbers.
inline Floats WidenFloat16(const void* place) { return WIDE(cvtph_ps)(LoadBits<HalfBits>(place)); }
inline Integers WidenUint16(const void* place) {
  return Integers(WIDE(cvtepu16_epi32)(LoadBits<HalfBits>(place)));
}
inline Integers WidenInt8(const void* place) {
  return Integers(WIDE(cvtepi8_epi32)(LoadBits<__m128i, kLanes>(place)));
}

inline void StoreAsFloat16(void* place, Floats values) {
  const HalfBits narrow = WIDE(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT);
  std::memcpy(place, &narrow, sizeof(narrow));
}

// Four vectors of small integers as one vector of bytes, in order.
inline Integers NarrowToBytes(Integers a, Integers b, Integers c, Integers d) {
  const Bits bytes =
      WIDE(packs_epi16)(WIDE(packs_epi32)(Bits(a), Bits(b)), WIDE(packs_epi32)(Bits(c), Bits(d)));
#ifdef __AVX512F__
  const Integers order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Integers(_mm512_permutexvar_epi32(Bits(order), bytes));
#else
  return Integers(_mm256_permutevar8x32_epi32(bytes, Bits(Integers{0, 4, 1, 5, 2, 6, 3, 7})));
#endif
}

// A vector of 16 bytes from each of `lines[0]`, `lines[4]` and so on, at `offset` bytes.
inline Integers LoadFours(const char* const* lines, int64_t offset) {
  auto pair = [&](int first) {
    const __m256i low = _mm256_castsi128_si256(LoadBits<__m128i>(lines[first] + offset));
    return _mm256_inserti128_si256(low, LoadBits<__m128i>(lines[first + 4] + offset), 1);
  };
#ifdef __AVX512F__
  return Integers(_mm512_inserti64x4(_mm512_castsi256_si512(pair(0)), pair(8), 1));
#else
  return Integers(pair(0));
#endif
}

// x86 multiplies unsigned bytes by signed ones. Flipping a weight's top bit adds 128 to it.
constexpr int32_t kWeightFlip = int32_t(0x80808080);

// AddByteProducts adds to each lane the four products of its flipped `weights` and its `inputs`,
// times `multiplier`, which fills both halves of a lane.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
inline Integers AddByteProducts(Integers sums, Integers weights, Integers inputs,
                                Integers = Integers{}) {
#ifdef __AVX512F__
  return Integers(_mm512_dpbusd_epi32(Bits(sums), Bits(weights), Bits(inputs)));
#else
  return Integers(_mm256_dpbusd_avx_epi32(Bits(sums), Bits(weights), Bits(inputs)));
#endif
}
#else
// Without VNNI, pairs of products are first summed in 16 bits, so inputs have to be smaller; see
// short_sums.h. The instruction that widens those sums also multiplies them, which wins that back.
#define JAXBART_HAS_SHORT_SUMS
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

inline Shorts MultiplyPairs(Integers weights, Integers inputs) {
  return Shorts(WIDE(maddubs_epi16)(Bits(weights), Bits(inputs)));
}
inline Integers WidenPairs(Shorts sums, Integers multiplier) {
  return Integers(WIDE(madd_epi16)(Bits(sums), Bits(multiplier)));
}
inline Integers AddByteProducts(Integers sums, Integers weights, Integers inputs,
                                Integers multiplier = 0x10001 - Integers{}) {
  return InRegister(sums + WidenPairs(MultiplyPairs(weights, inputs), multiplier));
}
#endif

#ifdef __AVX512BF16__
// Adds to each lane the two products of its bfloat16 `weights` and `inputs`.
inline Floats AddBfloat16Products(Floats sums, Integers weights, Integers inputs) {
  return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
}
#endif

#undef WIDE

}  // namespace jaxbart
