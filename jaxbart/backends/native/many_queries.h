// Attention for many queries, as in the encoder. Arithmetic is the limit.
//
// Each lane is a query, so that no sum and no maximum runs across lanes. A tile has up to three
// vectors of queries, transposed on the way in and on the way out:
//
//   queries [width][vector]  x  a key's features, each copied to all lanes    ->  scores [key][vector]
//   e^scores [key][vector]   x  a value's features, each copied to all lanes  ->  mixed [width][vector]
#pragma once

#include "heads.h"

namespace jaxbart {

constexpr int kMaxHeadWidth = 256;
constexpr int kKeysPerChunk = 32;
constexpr int kQueryVectors = 3;
// Keys, or features of the values, handled at once: enough sums to fill the registers.
constexpr int kAtOnce = kRegisters / 4;

// A chunk of visible keys or values as float32. A short last chunk repeats its last row.
template <typename Stored>
struct Chunk {
  int64_t size;
  const float* rows[kKeysPerChunk];
  alignas(Floats) float widened[kKeysPerChunk * kMaxHeadWidth];

  Chunk(const HeadRows<Stored>& stored, Visible visible, int64_t first)
      : size(std::min<int64_t>(kKeysPerChunk, visible.count - first)) {
    for (int64_t k = 0; k < CeilDiv(size, kAtOnce) * kAtOnce; ++k) {
      const int64_t key = visible[first + k];
      stored.Prefetch(visible[first + k + kKeysPerChunk]);
      if constexpr (std::is_same_v<Stored, float>) {
        rows[k] = stored.Row(key);
      } else {
        rows[k] = widened + k * stored.width;
        for (int64_t i = 0; i < stored.width; i += kLanes) {
          Store(widened + k * stored.width + i, Load(stored.Row(key) + i) * stored.Scale(key));
        }
      }
    }
  }
};

// Writes the scores, which are -inf where masked, and each query's largest.
template <int kVectors, typename Stored>
void ScoreKeys(const Head<Stored>& head, const Floats* queries, Visible visible, Floats* scores,
               Floats* largest) {
  std::fill_n(largest, kVectors, Splat(kLowestScore));
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    const Chunk<Stored> chunk(head.keys, visible, first);
    for (int start = 0; start < chunk.size; start += kAtOnce) {
      Floats sums[kAtOnce][kVectors] = {};
      for (int64_t i = 0; i < head.keys.width; ++i) {
        UNROLLED for (int k = 0; k < kAtOnce; ++k) {
          const Floats feature = Splat(chunk.rows[start + k][i]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[k][v] = MultiplyAdd(feature, queries[i * kVectors + v], sums[k][v]);
          }
        }
      }
      UNROLLED for (int j = 0; j < kAtOnce * kVectors; ++j) {
        scores[(first + start) * kVectors + j] = sums[j / kVectors][j % kVectors];
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Floats best = largest[v];
      for (int64_t k = first; k < first + chunk.size; ++k) {
        const int64_t place = v * head.group_stride + visible.keys[k] * kLanes;
        Floats score = scores[k * kVectors + v];
        if (head.bias) score += Load(head.bias + place);
        score = WidenInt8(head.mask + place) != 0 ? score : Splat(-INFINITY);
        best = Max(best, scores[k * kVectors + v] = score);
      }
      largest[v] = best;
    }
  }
}

// Sums the values into `mixed`, each weighed by e^(score - largest), and the weights into `totals`.
template <int kVectors, typename Stored>
void MixValues(const HeadRows<Stored>& values, Visible visible, const Floats* scores,
               const Floats* largest, Floats* mixed, Floats* totals) {
  std::fill_n(mixed, values.width * kVectors, Floats{});
  std::fill_n(totals, kVectors, Floats{});
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    const Chunk<Stored> chunk(values, visible, first);
    Floats weights[kKeysPerChunk][kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Floats total = totals[v];
      for (int64_t k = 0; k < chunk.size; ++k) {
        total += weights[k][v] = Exp(scores[(first + k) * kVectors + v] - largest[v]);
      }
      totals[v] = total;
    }
    for (int64_t i = 0; i < values.width; i += kAtOnce) {
      Floats sums[kAtOnce * kVectors];
      Floats* so_far = mixed + i * kVectors;
      UNROLLED for (int j = 0; j < kAtOnce * kVectors; ++j) sums[j] = so_far[j];
      for (int64_t k = 0; k < chunk.size; ++k) {
        UNROLLED for (int f = 0; f < kAtOnce; ++f) {
          const Floats feature = Splat(chunk.rows[k][i + f]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[f * kVectors + v] = MultiplyAdd(feature, weights[k][v], sums[f * kVectors + v]);
          }
        }
      }
      UNROLLED for (int j = 0; j < kAtOnce * kVectors; ++j) so_far[j] = sums[j];
    }
  }
}

// Attends with up to kVectors groups of a head's queries, from `first_group` on.
template <typename Stored, int kVectors = kQueryVectors>
void AttendTile(const AttentionArguments& a, int64_t input, int64_t head_index,
                int64_t first_group) {
  if constexpr (kVectors > 1) {
    if (a.groups - first_group < kVectors) {
      return AttendTile<Stored, kVectors - 1>(a, input, head_index, first_group);
    }
  }
  const Head<Stored> head(a, input, head_index, first_group, a.width);
  const Visible visible = FindVisible<kVectors, kLanes>(head.mask, a.keys);

  static thread_local Scratch scratch;
  Floats* queries = scratch.Reserve<Floats>((2 * a.width + a.keys + kAtOnce) * kVectors);
  Floats *mixed = queries + a.width * kVectors, *scores = mixed + a.width * kVectors;

  const float scale = 1 / std::sqrt(float(a.width));
  for (int v = 0; v < kVectors && visible.count; ++v) {
    for (int64_t i = 0; i < a.width; i += kLanes) {
      Transpose([&](int q) { return Load(head.Query(v * kLanes + q) + i) * scale; },
                [&](int f, Floats feature) { queries[(i + f) * kVectors + v] = feature; });
    }
  }
  Floats largest[kVectors], totals[kVectors];
  ScoreKeys<kVectors>(head, queries, visible, scores, largest);
  MixValues<kVectors>(head.values, visible, scores, largest, mixed, totals);
  for (int v = 0; v < kVectors; ++v) {
    for (int64_t i = 0; i < a.width; i += kLanes) {
      Transpose([&](int f) { return mixed[(i + f) * kVectors + v]; },
                [&](int q, Floats features) {
                  if (v * kLanes + q >= head.queries) return;
                  Store(head.Output(v * kLanes + q) + i, features * (1 / Divisor(totals[v][q])));
                });
    }
  }
}

}  // namespace jaxbart
