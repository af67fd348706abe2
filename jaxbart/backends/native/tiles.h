// Multiplies a panel of panels.h with Intel's AMX. Its eight registers are tiles of 16 lines of 64
// bytes. Two hold a block of 32 rows, two hold that block's weights for 32 outputs, and four hold
// the sums:
//
//                 weights 6   weights 7
//      rows 4      sums 0      sums 1
//      rows 5      sums 2      sums 3
#pragma once

#include <type_traits>

#include "vectors.h"

#if defined(__AMX_TILE__) || defined(__AMXTILE__)  // The second is clang 14's name.
#define JAXBART_HAS_TILES
#endif

namespace jaxbart {

#ifdef JAXBART_HAS_TILES
constexpr bool kHasTiles = true;

// Holds this thread's tiles while it lives. XLA may give them other shapes between our tasks.
class Tiles {
 public:
  Tiles() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    _tile_loadconfig(&kShapes);
  }
  ~Tiles() { _tile_release(); }

  // As MultiplyPanel, for up to 32 rows. It may write all 32 rows of `totals`.
  template <int kVectors, typename Rows>
  void Multiply(const Rows& rows, int64_t first, int64_t count, const Integers* panel,
                Floats* totals, int64_t stride) const {
    constexpr bool kIsInt8 = std::is_same_v<typename Rows::Weight, int8_t>;
    constexpr int kPanelStride = kVectors * kVectorBytes;
    const bool has_lower_half = count > kLines;
    asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
    for (int v = 0; v < kVectors; v += 2) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      const Integers* weights = panel + v;
      for (const auto& block : rows.Tile(first)) {
        // The weights stream past the L1 cache, which keeps the rows for the next outputs.
        _tile_loadd(4, block.bytes[0], sizeof(block.bytes[0]));
        _tile_stream_loadd(6, weights, kPanelStride);
        _tile_stream_loadd(7, weights + 1, kPanelStride);
        weights += kLines * kVectors;
        if constexpr (kIsInt8) {
          _tile_dpbsud(0, 4, 6);
          _tile_dpbsud(1, 4, 7);
        } else {
          _tile_dpbf16ps(0, 4, 6);
          _tile_dpbf16ps(1, 4, 7);
        }
        if (!has_lower_half) continue;
        _tile_loadd(5, block.bytes[kLines], sizeof(block.bytes[0]));
        if constexpr (kIsInt8) {
          _tile_dpbsud(2, 5, 6);
          _tile_dpbsud(3, 5, 7);
        } else {
          _tile_dpbf16ps(2, 5, 6);
          _tile_dpbf16ps(3, 5, 7);
        }
      }
      _tile_stored(0, totals + v, stride * kVectorBytes);
      _tile_stored(1, totals + v + 1, stride * kVectorBytes);
      _tile_stored(2, totals + kLines * stride + v, stride * kVectorBytes);
      _tile_stored(3, totals + kLines * stride + v + 1, stride * kVectorBytes);
    }
    if constexpr (kIsInt8) {
      for (int64_t row = 0; row < count; ++row, totals += stride) {
        const int32_t excess = rows.Excess(first + row);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          totals[v] = ToFloats(Integers(totals[v]) - excess);
        }
      }
    }
  }

 private:
  static constexpr int kLines = 16;
};
#else
constexpr bool kHasTiles = false;

struct Tiles {
  template <int kVectors>
  void Multiply(const auto&...) const;
};
#endif

}  // namespace jaxbart
