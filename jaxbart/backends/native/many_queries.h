// Attention for many queries, as in the encoder. Arithmetic is the limit.
//
// Each lane is a query, so that no sum and no maximum runs across lanes. A tile has up to three
// vectors of queries, transposed on the way in and on the way out:
//
//   scores[key]    += queries[feature] * key[feature]      on the right, each key's or value's
//   mixed[feature] += e^scores[key]    * value[feature]    feature is copied to all lanes
#pragma once

#include "heads.h"

namespace jaxbart {

constexpr int kMaxHeadWidth = 256;
constexpr int kKeysPerChunk = 32;
constexpr int kQueryVectors = 3;
// Keys, or features of the values, handled at once: enough sums to fill the registers.
constexpr int kAtOnce = kRegisters / 4;

// Some visible keys or values as float32. A short last chunk repeats its last row.
struct Chunk {
  int64_t size;
  const float* rows[kKeysPerChunk];
  alignas(Floats) float widened[kKeysPerChunk * kMaxHeadWidth];
};

// Fills `chunk` from the `first` visible key on, and prefetches the next chunk.
template <typename Stored>
void ReadChunk(const Memory& memory, const Head& head, int64_t width, Visible visible,
               int64_t first, Chunk& chunk) {
  const HeadRows<Stored> stored(memory, head.first_key, width);
  chunk.size = std::min<int64_t>(kKeysPerChunk, visible.count - first);
  for (int64_t k = 0; k < CeilDiv(chunk.size, kAtOnce) * kAtOnce; ++k) {
    const int64_t key = visible[first + k];
    if (const int64_t next = first + k + kKeysPerChunk; next < visible.count)
      stored.Prefetch(visible.keys[next]);
    if constexpr (std::is_same_v<Stored, float>) {
      chunk.rows[k] = stored.Row(key);
    } else {
      const Stored* row = stored.Row(key);
      const float scale = stored.Scale(key);
      float* widened = chunk.widened + k * width;
      chunk.rows[k] = widened;
#pragma GCC unroll 4
      for (int64_t i = 0; i < width; i += kLanes) Store(widened + i, Load(row + i) * scale);
    }
  }
}

using ChunkReader = decltype(&ReadChunk<float>);

// This is not inlined, since its sums need all the registers.
template <int kVectors>
[[gnu::noinline]] void MultiplyKeys(const Chunk& chunk, int64_t width, const Floats* queries,
                                    Floats* scores) {
  for (int start = 0; start < chunk.size; start += kAtOnce) {
    Floats sums[kAtOnce * kVectors] = {};
#pragma GCC unroll 2
    for (int64_t i = 0; i < width; ++i) {
      UNROLLED for (int k = 0; k < kAtOnce; ++k) {
        const Floats feature = Splat(chunk.rows[start + k][i]);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[k * kVectors + v] =
              MultiplyAdd(feature, queries[i * kVectors + v], sums[k * kVectors + v]);
        }
      }
    }
    UNROLLED for (const Floats& sum : sums)* scores++ = sum;
  }
}

// Writes the scores, which are -inf where masked, and each query's largest.
template <int kVectors>
void ScoreKeys(const AttentionArguments& a, ChunkReader read, const Head& head,
               const Floats* queries, Visible visible, Floats* scores, Floats* largest) {
  std::fill_n(largest, kVectors, Splat(kLowestScore));
  const float scale = a.scale, soft_cap = a.soft_cap;  // Copies can stay in registers.
  const bool* mask = head.mask;
  const float* bias = head.bias;
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    Chunk chunk;
    read(a.key, head, a.width, visible, first, chunk);
    MultiplyKeys<kVectors>(chunk, a.width, queries, scores + first * kVectors);
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Floats best = largest[v];
      const int64_t group = v * head.group_stride, end = first + chunk.size;
      for (int64_t k = first; k < end; ++k) {
        const int64_t place = group + visible.keys[k] * kLanes;
        Floats score = scores[k * kVectors + v] * scale;
        if (soft_cap) score = SoftCap(score, soft_cap);
        if (bias) score += Load(bias + place);
        score = WidenInt8(mask + place) != 0 ? score : Splat(-INFINITY);
        best = Max(best, scores[k * kVectors + v] = score);
      }
      largest[v] = best;
    }
  }
}

// Sums the values into `mixed`, each weighed by e^(score - largest), and the weights into `totals`.
template <int kVectors>
void MixValues(const AttentionArguments& a, ChunkReader read, const Head& head, Visible visible,
               const Floats* scores, const Floats* largest, Floats* mixed, Floats* totals) {
  std::fill_n(mixed, a.width * kVectors, Floats{});
  std::fill_n(totals, kVectors, Floats{});
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    Chunk chunk;
    read(a.value, head, a.width, visible, first, chunk);
    Floats weights[kKeysPerChunk][kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      Floats total = totals[v];
      for (int64_t k = 0; k < chunk.size; ++k) {
        total += weights[k][v] = Exp(scores[(first + k) * kVectors + v] - largest[v]);
      }
      totals[v] = total;
    }
    for (int64_t i = 0; i < a.width; i += kAtOnce) {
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

// Writes one group of queries as [feature][stride].
inline void ReadQueries(const Head& head, int64_t first, int64_t width, Floats* queries,
                        int stride) {
  const float* lines[kLanes];
  for (int q = 0; q < kLanes; ++q) lines[q] = head.Query(first + q);
  for (int64_t i = 0; i < width; i += kLanes) Transpose(lines, i, queries + i * stride, stride);
}

// The reverse, dividing each query's output by its total weight.
inline void WriteOutputs(const Head& head, int64_t first, int64_t width, const Floats* mixed,
                         int stride, Floats totals) {
  const Floats shares = 1.0f / (totals == 0.0f ? Splat(1.0f) : totals);
  for (int64_t i = 0; i < width; i += kLanes) {
    const float* lines[kLanes];
    for (int f = 0; f < kLanes; ++f) {
      lines[f] = reinterpret_cast<const float*>(mixed + (i + f) * stride);
    }
    Floats outputs[kLanes];
    Transpose(lines, 0, outputs, 1);
    for (int64_t q = 0; q < std::min<int64_t>(kLanes, head.queries - first); ++q) {
      Store(head.Output(first + q) + i, outputs[q] * shares[q]);
    }
  }
}

// Attends with kVectors groups of a head's queries, which see no key outside `range`.
template <int kVectors>
void AttendTile(const AttentionArguments& a, ChunkReader read, const Head& head, Range range) {
  const Visible visible = FindVisible<kVectors, kLanes>(head, range);

  static thread_local Scratch scratch;
  Floats* queries = scratch.Reserve<Floats>((2 * a.width + visible.count + kAtOnce) * kVectors);
  Floats *mixed = queries + a.width * kVectors, *scores = mixed + a.width * kVectors;
  Floats largest[kVectors], totals[kVectors];

  for (int v = 0; v < kVectors; ++v) ReadQueries(head, v * kLanes, a.width, queries + v, kVectors);
  // A head's part of each row is too short for the processor to foresee the next.
  for (int64_t q = 0; q < kVectors * kLanes; ++q) {
    for (int64_t i = 0; i < a.width; i += kCacheLine / 4) {
      __builtin_prefetch(head.Output(q) + i, /*write=*/1);
      __builtin_prefetch(head.Query(q + kVectors * kLanes) + i);
    }
  }
  ScoreKeys<kVectors>(a, read, head, queries, visible, scores, largest);
  MixValues<kVectors>(a, read, head, visible, scores, largest, mixed, totals);
  for (int v = 0; v < kVectors; ++v) {
    WriteOutputs(head, v * kLanes, a.width, mixed + v, kVectors, totals[v]);
  }
}

}  // namespace jaxbart
