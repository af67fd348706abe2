// The operations of x86.h for 64-bit Arm: NEON, with its byte dot products.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace jaxbart {

constexpr int kLanes = 4, kRegisters = 32;

using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));
using FourFloats = Floats;
using FourIntegers = Integers;

inline auto InRegister(auto vector) {
  asm("" : "+w"(vector));
  return vector;
}

inline void Pause() { asm volatile("yield"); }

inline Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
inline Integers Round(Floats values) { return vcvtnq_s32_f32(values); }

inline Floats WidenFloat16(const void* place) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(static_cast<const uint16_t*>(place))));
}
inline Integers WidenUint16(const void* place) {
  return Integers(vmovl_u16(vld1_u16(static_cast<const uint16_t*>(place))));
}
inline Integers WidenInt8(const void* place) {
  uint32_t bytes;
  std::memcpy(&bytes, place, sizeof(bytes));
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

inline void StoreAsFloat16(void* place, Floats values) {
  vst1_u16(static_cast<uint16_t*>(place), vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

inline Integers NarrowToBytes(Integers a, Integers b, Integers c, Integers d) {
  const int16x8_t low = vcombine_s16(vqmovn_s32(a), vqmovn_s32(b));
  const int16x8_t high = vcombine_s16(vqmovn_s32(c), vqmovn_s32(d));
  return Integers(vcombine_s8(vqmovn_s16(low), vqmovn_s16(high)));
}

inline Integers LoadFours(const char* const* lines, int64_t offset) {
  return Integers(vld1q_s8(reinterpret_cast<const int8_t*>(lines[0] + offset)));
}

// Both operands are signed here, and their products are summed in 32 bits.
constexpr int32_t kWeightFlip = 0;

inline Integers AddByteProducts(Integers sums, Integers weights, Integers inputs,
                                Integers = Integers{}) {
  return vdotq_s32(sums, int8x16_t(weights), int8x16_t(inputs));
}

}  // namespace jaxbart
