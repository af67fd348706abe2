// The int8 product of many rows. Arithmetic is the limit, so each task first transposes its weights
// into panels, and then no sum has to run across lanes.
//
// Lanes run along the outputs, and each holds the weights of four neighbouring inputs, a quad:
//
//                  outs ->
//   a panel        [====|====|====]      each step loads kPanelVectors vectors for one quad, copies
//   quads |        [====|====|====]      each row's quad to all lanes, and adds their products to
//         v         ...                  the kPanelRows * kPanelVectors sums, held in registers
#pragma once

#include "rounding.h"

namespace jaxbart {

constexpr int kPanelRows = kRegisters == 32 ? 6 : 4, kPanelVectors = kRegisters / 8;
constexpr int kPanelOuts = kPanelVectors * kLanes;
constexpr int kQuadsPerBlock = kBlock / 4;
// Each task reads all the rows. When they are many it takes more panels, as many as L2 holds well.
constexpr int kManyRows = 128, kMostPanelBytes = 256 * 1024, kMostTaskOuts = 128;

// Writes the flipped weights of the outputs from `first` on as [quad][vector].
inline void FillBytePanel(const Product& p, int64_t first, Integers* panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    const char* lines[kLanes];
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
      lines[lane] = p.WeightsOf<char>(first + v * kLanes + lane);
    }
    for (int64_t quad = 0; quad < p.ins / 4; quad += 4) {
      Integers columns[4];
      LoadColumns(lines, quad * 4, columns);
      UNROLLED for (int j = 0; j < 4; ++j) {
        panel[(quad + j) * kPanelVectors + v] = columns[j] ^ kWeightFlip;
      }
    }
  }
}

// Multiplies up to kRows rows from `first` on by one panel, into `totals`, which is [row][stride].
template <int kRows = kPanelRows>
[[gnu::noinline]] void MultiplyBytePanel(const Product& p, const ByteRows<kPanelRows>& rows,
                                         int64_t first, const Integers* panel,
                                         Prefetcher& shared_prefetcher, Floats* totals,
                                         int64_t stride) {
  if constexpr (kRows > 1) {
    if (p.rows() - first < kRows) {
      return MultiplyBytePanel<kRows - 1>(p, rows, first, panel, shared_prefetcher, totals, stride);
    }
  }
  Integers sums[kRows][kPanelVectors];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (Integers& sum : sums[row]) sum = Splat(-rows.Excess(first + row));
  }
  Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
  const ByteBlock<kPanelRows>*block = rows.Tile(first), *end = block + p.ins / kBlock;
  for (; block < end; ++block) {
#pragma GCC unroll 4
    for (int quad = 0; quad < kQuadsPerBlock; ++quad, panel += kPanelVectors) {
      prefetcher.Step();
      Integers w[kPanelVectors];
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) w[v] = InRegister(panel[v]);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Integers inputs = Splat(LoadAs<int32_t>(block->bytes[row] + 4 * quad));
        const Integers multiplier = Splat(block->multipliers[row]);
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          sums[row][v] = AddByteProducts(sums[row][v], w[v], inputs, multiplier);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (int v = 0; v < kPanelVectors; ++v) totals[row * stride + v] =
        ToFloats(sums[row][v]);
  }
}

inline void MultiplyByInt8Panels(const ThreadPool& pool, const Product& p) {
  const ByteRows<kPanelRows> rows(pool, p);
  const int64_t panel_bytes = kPanelOuts * p.ins, panel_size = panel_bytes / kVectorBytes;
  const int64_t most_panels = p.rows() < kManyRows ? 1 : kMostTaskOuts / kPanelOuts;
  const int64_t panels = std::clamp<int64_t>(kMostPanelBytes / panel_bytes, 1, most_panels);
  const int64_t task_outs = panels * kPanelOuts, task_vectors = panels * kPanelVectors;
  const int64_t stride = CeilDiv(kPanelVectors * kVectorBytes, CeilDiv(p.rows(), kPanelRows));

  ParallelFor(pool, CeilDiv(p.outs, task_outs), [&](int64_t task) {
    const int64_t first_out = task * task_outs;
    const int64_t used = std::min(panels, CeilDiv(p.outs - first_out, kPanelOuts));
    static thread_local Scratch scratch;
    Integers* weights = scratch.Reserve<Integers>(panels * panel_size + kPanelRows * task_vectors);
    Floats* totals = reinterpret_cast<Floats*>(weights + panels * panel_size);
    for (int64_t i = 0; i < used; ++i) {
      FillBytePanel(p, first_out + i * kPanelOuts, weights + i * panel_size);
    }
    Prefetcher prefetcher{p.WeightsOf<char>(first_out + task_outs), stride};
    for (int64_t first = 0; first < p.rows(); first += kPanelRows) {
      for (int64_t i = 0; i < used; ++i) {
        MultiplyBytePanel(p, rows, first, weights + i * panel_size, prefetcher,
                          totals + i * kPanelVectors, task_vectors);
      }
      for (int64_t row = first; row < std::min(first + kPanelRows, p.rows()); ++row) {
        const auto* sums = reinterpret_cast<const float*>(totals + (row - first) * task_vectors);
        p.Finish(row, first_out, task_outs, sums, rows.Scale(row));
      }
    }
  });
}

}  // namespace jaxbart
