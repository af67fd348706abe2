// Multiplies many rows in int8, or any number in bfloat16. Each task first transposes its weights
// into panels, so that no sum has to run across lanes.
//
// Lanes run along the outputs. Each lane holds a quad: four bytes of weights, for four neighbouring
// inputs in int8 or two in bfloat16.
//
//                  outs ->
//   a panel        [====|====|====]      each step loads kPanelVectors vectors for one quad, copies
//   quads |        [====|====|====]      each row's quad to all lanes, and adds their products to
//         v         ...                  the kPanelRows * kPanelVectors sums, held in registers
//
// With AMX, tiles.h multiplies the same panels by the same rows; without VNNI, short_sums.h does.
#pragma once

#include "rounding.h"
#include "tiles.h"

namespace jaxbart {

constexpr int kPanelRows = kHasTiles ? 32 : kHasShortSums ? 8 : kRegisters == 32 ? 6 : 4;
constexpr int kPanelVectors = kRegisters / 8, kPanelOuts = kPanelVectors * kLanes;
constexpr int kQuadsPerBlock = kBlock / 4;
// Each task reads all the rows. When they are many it takes more panels, as many as L2 holds well.
constexpr int kManyRows = 128, kMostPanelBytes = 256 * 1024, kTaskOuts = 64;

// Calls use(quad / 4, quad % 4, weights) for each quad, with a lane for each output from `first`
// on.
template <typename Rows>
[[gnu::always_inline]] inline void ForEachQuad(const Product& p, int64_t first, auto use) {
  using Weight = typename Rows::Weight;
  const int64_t line_bytes = p.ins * sizeof(Weight);
  const char* lines[kLanes];
  UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
    lines[lane] = reinterpret_cast<const char*>(p.WeightsOf<Weight>(first + lane));
  }
  const char* next_lines = lines[0] + kLanes * line_bytes;
  for (int64_t quad = 0; quad < line_bytes / 4; quad += 4) {
    Integers columns[4];
    LoadColumns(lines, quad * 4, columns);
    UNROLLED for (int j = 0; j < 4; ++j) {
      __builtin_prefetch(next_lines + (quad + j) * kVectorBytes);
      use(quad / 4, j, columns[j] ^ Rows::kFlip);
    }
  }
}

// Writes the weights of the outputs from `first` on as [quad][vector].
template <typename Rows>
void FillPanel(const Product& p, int64_t first, Integers* panel) {
  for (int v = 0; v < kPanelVectors; ++v) {
    ForEachQuad<Rows>(p, first + v * kLanes, [&](int64_t four, int j, Integers weights) {
      panel[(4 * four + j) * kPanelVectors + v] = weights;
    });
  }
}

// Multiplies `count` rows from `first` on by one panel, into `totals`, which is [row][stride].
template <typename Rows, int kRows = kPanelRows>
[[gnu::noinline]] void MultiplyPanel(const Rows& rows, int64_t first, int64_t count,
                                     const Integers* panel, Prefetcher& shared_prefetcher,
                                     Floats* totals, int64_t stride) {
  if constexpr (kRows > 1) {
    if (count < kRows) {
      return MultiplyPanel<Rows, kRows - 1>(rows, first, count, panel, shared_prefetcher, totals,
                                            stride);
    }
  }
  typename Rows::Sums sums[kRows][kPanelVectors];
  UNROLLED for (int row = 0; row < kRows; ++row) {
    UNROLLED for (auto& sum : sums[row]) sum = Splat(-rows.Excess(first + row));
  }
  Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
  for (const auto& block : rows.Tile(first)) {
#pragma GCC unroll 4
    for (int quad = 0; quad < kQuadsPerBlock; ++quad, panel += kPanelVectors) {
      prefetcher.Step();
      Integers w[kPanelVectors];
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) w[v] = InRegister(panel[v]);
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const Integers inputs = Splat(LoadAs<int32_t>(block.bytes[row] + 4 * quad));
        const Integers multiplier = Splat(block.multipliers[row]);
        UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
          sums[row][v] = Rows::AddProducts(sums[row][v], w[v], inputs, multiplier);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
  UNROLLED for (int j = 0; j < kRows * kPanelVectors; ++j) {
    const int row = j / kPanelVectors, v = j % kPanelVectors;
    totals[row * stride + v] = ToFloats(sums[row][v]);
  }
}

// `Rows` is ByteRows or Bfloat16Rows.
template <typename Rows>
void MultiplyByPanels(const ThreadPool& pool, const Product& p) {
  using Weight = typename Rows::Weight;
  const Rows rows(pool, p);
  const int64_t panel_bytes = kPanelOuts * p.ins * sizeof(Weight);
  const int64_t panel_size = panel_bytes / kVectorBytes;
  const int64_t most_panels = (p.rows() < kManyRows ? 1 : 2) * kTaskOuts / kPanelOuts;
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
      FillPanel<Rows>(p, first_out + i * kPanelOuts, weights + i * panel_size);
    }
    const Tiles tiles;
    const auto* next_task = p.WeightsOf<Weight>(first_out + task_outs);
    Prefetcher prefetcher{reinterpret_cast<const char*>(next_task), stride};
    for (int64_t first = 0; first < p.rows(); first += kPanelRows) {
      const int64_t count = std::min<int64_t>(kPanelRows, p.rows() - first);
      for (int64_t row = 0; row < count; ++row)
        p.PrefetchResults(first + row, first_out, task_outs);
      for (int64_t i = 0; i < used; ++i) {
        const Integers* panel = weights + i * panel_size;
        Floats* sums = totals + i * kPanelVectors;
        if constexpr (kHasTiles) {
          tiles.Multiply<kPanelVectors>(rows, first, count, panel, sums, task_vectors);
        } else if constexpr (kHasShortSums) {
          MultiplyInShorts<kPanelRows, kPanelVectors>(rows.Tile(first), count, panel, prefetcher,
                                                      sums, task_vectors);
        } else {
          MultiplyPanel(rows, first, count, panel, prefetcher, sums, task_vectors);
        }
      }
      for (int64_t row = 0; row < count; ++row) {
        const auto* sums = reinterpret_cast<const float*>(totals + row * task_vectors);
        p.Finish(first + row, first_out, task_outs, sums, rows.Scale(first + row));
      }
    }
  });
}

// The same sums for up to kRows rows of bfloat16. Each weight is used once, so none is stored.
template <typename Rows, int kRows>
void MultiplyWithoutPanels(const ThreadPool& pool, const Product& p) {
  const Rows rows(pool, p);
  ParallelFor(pool, CeilDiv(p.outs, kLanes), [&](int64_t task) {
    const auto* blocks = rows.Tile(0).data();
    Floats sums[kRows] = {};
    ForEachQuad<Rows>(p, task * kLanes, [&](uint64_t four, int j, Integers weights) {
      UNROLLED for (int row = 0; row < kRows; ++row) {
        const int8_t* inputs = blocks[four / 4].bytes[row] + four % 4 * 16 + j * 4;
        sums[row] = Rows::AddProducts(sums[row], weights, Splat(LoadAs<int32_t>(inputs)));
      }
    });
    float totals[kRows][kLanes];
    UNROLLED for (int row = 0; row < kRows; ++row) Store(totals[row], sums[row]);
    for (int row = 0; row < p.rows(); ++row) p.Finish(row, task * kLanes, kLanes, totals[row], 1);
  });
}

}  // namespace jaxbart
