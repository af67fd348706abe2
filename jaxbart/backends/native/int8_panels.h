// The int8 product of many rows: weights are turned into panels whose lanes run along the outputs.
//
// Only some of a core's vector units multiply, but all of them add. Winograd's inner product (1968)
// trades half of the multiplications for additions,
//
//   x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1,
//
// where the last two terms, the excess, are summed once for each row and once for each output.
#pragma once

#include "operands.h"

namespace jaxbart {

constexpr int kPanelVectors = 2, kPanelOuts = kPanelVectors * kLanes;
constexpr int kPanelsPerBlock = 2;
constexpr int kQuads = Int8Math::kStep / 4;  // Groups of four inputs in a vector of a row.
constexpr int kLinesPerStep = CeilDiv(kPanelOuts * Int8Math::kStep, 4 * kCacheLine);

// Four inputs' weights for a vector of outputs, as two pairs of 16 bits in each lane.
struct Quad {
  Bits first, second;
};

// One span of inputs for kPanelOuts outputs.
struct Panel {
  Quad quads[kSpan / 4][kPanelVectors];
  Integers excess[kPanelVectors];
};

inline Integers PairProducts(Bits a, Bits b) { return Integers(WIDE(madd_epi16)(a, b)); }

// Each lane's bytes `kByte` and `kByte + 1`, widened.
template <int kByte>
inline Bits WidenPair(Bits bytes) {
  constexpr uint32_t kFirstLane = (kByte << 8) + ((kByte + 1) << 24);
  const auto lanes = Integers(Repeat(__m128(_mm_setr_epi32(0, 1, 2, 3))));
  const Integers places = lanes * 0x04000400u + kFirstLane;
  return WIDE(srai_epi16)(WIDE(shuffle_epi8)(bytes, Bits(places)), 8);
}

// Past the last of `outs` outputs, that one is repeated.
inline void FillPanel(const int8_t* weights, int64_t ins, int64_t outs, int64_t span,
                      Panel& panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const __m128i* lines[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t out = std::min(v * kLanes + lane, outs - 1);
      lines[lane] = reinterpret_cast<const __m128i*>(weights + out * ins);
    }
    Integers excess = {};
    for (int64_t step = 0; step < span / sizeof(__m128i); ++step) {
      Bits bytes[4];
      UNROLLED for (int j = 0; j < 4; ++j) bytes[j] = LoadFours(lines + j, step);
      TransposeFours(bytes);
      UNROLLED for (int j = 0; j < 4; ++j) {
        const Quad quad{WidenPair<0>(bytes[j]), WidenPair<2>(bytes[j])};
        panel.quads[step * 4 + j][v] = quad;
        excess += PairProducts(quad.first, quad.second);
      }
    }
    panel.excess[v] = excess;
  }
}

// The excess of each row of a tile, over one span.
inline void SumRowExcess(const Vector* x, int64_t span, uint32_t* excess) {
  Integers sums[kTileRows] = {};
  for (int64_t i = 0; i < span; i += Int8Math::kStep) {
    UNROLLED for (int row = 0; row < kTileRows; ++row) {
      const Bits pairs = Bits(x++->lanes);
      sums[row] += PairProducts(pairs, WIDE(srli_epi64)(pairs, 32));
    }
  }
  _mm_storeu_si128(reinterpret_cast<__m128i*>(excess), SumEach(sums[0], sums[1], sums[2], sums[3]));
}

using PanelTotals = Floats[kTileRows][kPanelVectors];

[[gnu::noinline]] inline Prefetcher MultiplyPanel(const Vector* x, const uint32_t* row_excess,
                                                  const Panel& panel, int64_t span,
                                                  Prefetcher prefetcher, PanelTotals& totals) {
  Integers sums[kTileRows][kPanelVectors];
  UNROLLED for (int row = 0; row < kTileRows; ++row) {
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = -(panel.excess[v] + row_excess[row]);
    }
  }
  auto* quads = panel.quads;
  for (int64_t i = 0; i < span; i += Int8Math::kStep, x += kTileRows) {
    UNROLLED for (int line = 0; line < kLinesPerStep; ++line) prefetcher.Step();
    UNROLLED for (int j = 0; j < kQuads; ++j, ++quads) {
      Quad w[kPanelVectors];
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        w[v] = (*quads)[v];
        asm("" : "+v"(w[v].first), "+v"(w[v].second));  // One load for all rows.
      }
      UNROLLED for (int row = 0; row < kTileRows; ++row) {
        const float* pairs = reinterpret_cast<const float*>(x + row) + 2 * j;
        const Bits first = Bits(Splat(pairs[0]));
        const Bits second = Bits(Splat(pairs[1]));
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          sums[row][v] += PairProducts(WIDE(add_epi16)(first, w[v].second),
                                       WIDE(add_epi16)(second, w[v].first));
          asm("" : "+v"(sums[row][v]));  // Regrouped, the sums would not fit the registers.
        }
      }
    }
  }
  UNROLLED for (int row = 0; row < kTileRows; ++row) {
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
      totals[row][v] += WIDE(cvtepi32_ps)(Bits(sums[row][v]));
    }
  }
  return prefetcher;
}

inline void StoreTotals(const LinearArguments& a, const PackedRows& rows, int64_t tile,
                        int64_t first_out, const PanelTotals& totals) {
  for (int64_t row = 0; row < rows.RowsIn(tile); ++row) {
    const float row_scale = rows.scales[tile * kTileRows + row];
    float* y = a.y + rows.places[tile * kTileRows + row] * a.outs;
    for (int64_t v = 0, out = first_out; v < kPanelVectors; ++v, out += kLanes) {
      if (out + kLanes <= a.outs) {
        const Floats scale = Load(a.scale + out) * row_scale;
        Store(y + out, MultiplyAdd(totals[row][v], scale, Load(a.bias + out)));
        continue;
      }
      for (int64_t o = out; o < a.outs; ++o) {
        y[o] = std::fma(totals[row][v][o - out], a.scale[o] * row_scale, a.bias[o]);
      }
    }
  }
}

inline void MultiplyByInt8Panels(ffi::ThreadPool& pool, const LinearArguments& a,
                                 const PackedRows& rows) {
  const int64_t spans = CeilDiv(a.ins, kSpan);
  auto length = [&](int64_t span) { return std::min<int64_t>(kSpan, a.ins - span * kSpan); };
  auto inputs = [&](int64_t tile, int64_t span) {
    return rows.Tile(tile) + span * (kSpan / Int8Math::kStep * kTileRows);
  };
  std::vector<uint32_t> all_excess(rows.tiles * spans * kTileRows);
  auto excess = [&](int64_t tile, int64_t span) {
    return &all_excess[(tile * spans + span) * kTileRows];
  };
  ParallelFor(pool, CeilDiv(rows.tiles, kTilesPerTask), [&](int64_t task) {
    const int64_t end = std::min(rows.tiles, (task + 1) * kTilesPerTask);
    for (int64_t tile = task * kTilesPerTask; tile < end; ++tile) {
      for (int64_t s = 0; s < spans; ++s) SumRowExcess(inputs(tile, s), length(s), excess(tile, s));
    }
  });

  const auto* weights = static_cast<const int8_t*>(a.weight);
  constexpr int kOuts = kPanelsPerBlock * kPanelOuts;
  ParallelFor(pool, CeilDiv(a.outs, kOuts), [&](int64_t block) {
    const int64_t first = block * kOuts, end = std::min(first + kOuts, a.outs);
    static thread_local std::vector<Panel> scratch;
    Panel *const panels = Reserve(scratch, kPanelsPerBlock * spans), *panel = panels;
    for (int64_t out = first; out < end; out += kPanelOuts) {
      for (int64_t s = 0; s < spans; ++s) {
        FillPanel(weights + out * a.ins + s * kSpan, a.ins, end - out, length(s), *panel++);
      }
    }
    Prefetcher prefetcher{reinterpret_cast<const char*>(weights + end * a.ins),
                          CeilDiv(kPanelOuts * Int8Math::kStep, kLinesPerStep * rows.tiles)};
    for (int64_t tile = 0; tile < rows.tiles; ++tile) {
      panel = panels;
      for (int64_t out = first; out < end; out += kPanelOuts) {
        PanelTotals totals = {};
        for (int64_t s = 0; s < spans; ++s) {
          prefetcher = MultiplyPanel(inputs(tile, s), excess(tile, s), *panel++, length(s),
                                     prefetcher, totals);
        }
        StoreTotals(a, rows, tile, out, totals);
      }
    }
  });
}

}  // namespace jaxbart
