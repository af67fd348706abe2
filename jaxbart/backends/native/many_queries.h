// Attention for many queries, as in the encoder: tiles of them, one in each vector lane.
#pragma once

#include <type_traits>

#include "softmax.h"

namespace jaxbart {

constexpr int kMaxHeadWidth = 256;
constexpr int kKeysPerChunk = 32;
constexpr int kMaxVectors = 3;  // Vectors of queries in a tile.

// Keys, or features of the values, handled at once: enough sums to fill the registers.
template <int kVectors>
constexpr int kGroup = kVectors == 1 ? 8 : kRegisters / 4;

// A byte for each lane.
using VectorMask = std::conditional_t<kLanes == 8, uint64_t, __uint128_t>;

// A chunk of visible keys or values as float32. A short last chunk repeats its last row, to
// fill a group.
template <typename Stored>
struct Chunk {
  int64_t size;
  const float* rows[kKeysPerChunk];
  alignas(Floats) float widened[kKeysPerChunk * kMaxHeadWidth];

  Chunk(const Stored* head, int64_t width, const int32_t* visible, int64_t remaining)
      : size(std::min<int64_t>(kKeysPerChunk, remaining)) {
    for (int64_t k = 0; k < CeilDiv(size, kLanes) * kLanes; ++k) {
      const Stored* row = head + visible[std::min(k, remaining - 1)] * width;
      const Stored* later = head + visible[std::min(k + kKeysPerChunk, remaining - 1)] * width;
      for (int64_t i = 0; i < width; i += kCacheLine / sizeof(Stored)) {
        __builtin_prefetch(later + i);
      }
      if constexpr (std::is_same_v<Stored, float>) {
        rows[k] = row;
      } else {
        rows[k] = widened + k * width;
        for (int64_t i = 0; i < width; i += kLanes) {
          Store(widened + k * width + i, Load(row + i));
        }
      }
    }
  }
};

template <int kVectors, typename Stored>
void ScoreKeys(const Vector* queries, const Stored* keys, int64_t width, Visible visible,
               Vector* scores) {
  constexpr int kKeys = kGroup<kVectors>;
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    Chunk<Stored> chunk(keys, width, visible.keys + first, visible.count - first);
    for (int group = 0; group < chunk.size; group += kKeys) {
      Floats sums[kKeys][kVectors] = {};
      for (int64_t i = 0; i < width; ++i) {
        UNROLLED for (int k = 0; k < kKeys; ++k) {
          Floats key = Splat(chunk.rows[group + k][i]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[k][v] = MultiplyAdd(key, queries[i * kVectors + v].lanes, sums[k][v]);
          }
        }
      }
      UNROLLED for (int j = 0; j < kKeys * kVectors; ++j) {
        scores[(first + group) * kVectors + j].lanes = sums[j / kVectors][j % kVectors];
      }
    }
  }
}

// Turns scores into unnormalised weights, and writes what to divide by.
template <int kVectors>
void Exponentiate(Vector* scores, const VectorMask* mask, int64_t keys, Visible visible,
                  Floats* divisors) {
  Floats largest[kVectors], totals[kVectors] = {};
  UNROLLED for (Floats& lanes : largest) lanes = Splat(kLowestScore);
  for (int64_t k = 0; k < visible.count; ++k) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      __m128i bytes = {};
      std::memcpy(&bytes, mask + v * keys + visible.keys[k], sizeof(VectorMask));
      Floats& score = scores[k * kVectors + v].lanes;
      score = Integers(WIDE(cvtepu8_epi32)(bytes)) != 0 ? score : -INFINITY;
      largest[v] = WIDE(max_ps)(largest[v], score);
    }
  }
  for (int64_t k = 0; k < visible.count; ++k, scores += kVectors) {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      totals[v] += scores[v].lanes = Exp(scores[v].lanes - largest[v]);
    }
  }
  UNROLLED for (int v = 0; v < kVectors; ++v) divisors[v] = Divisor(totals[v]);
}

template <int kVectors, typename Stored>
void MixValues(const Vector* weights, const Stored* values, int64_t width, Visible visible,
               Vector* mixed) {
  constexpr int kFeatures = kGroup<kVectors>;
  std::fill_n(mixed, width * kVectors, Vector{});
  for (int64_t first = 0; first < visible.count; first += kKeysPerChunk) {
    Chunk<Stored> chunk(values, width, visible.keys + first, visible.count - first);
    for (int64_t i = 0; i < width; i += kFeatures) {
      Floats sums[kFeatures * kVectors];
      Vector* so_far = mixed + i * kVectors;
      UNROLLED for (int j = 0; j < kFeatures * kVectors; ++j) sums[j] = so_far[j].lanes;
      for (int64_t k = 0; k < chunk.size; ++k) {
        UNROLLED for (int f = 0; f < kFeatures; ++f) {
          Floats value = Splat(chunk.rows[k][i + f]);
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            Floats& sum = sums[f * kVectors + v];
            sum = MultiplyAdd(value, weights[(first + k) * kVectors + v].lanes, sum);
          }
        }
      }
      UNROLLED for (int j = 0; j < kFeatures * kVectors; ++j) so_far[j].lanes = sums[j];
    }
  }
}

// Attends with one head's queries from vector `first` on, for up to kVectors vectors.
template <typename Stored, int kVectors = kMaxVectors>
void AttendTile(const AttentionArguments& a, int64_t head, int64_t first) {
  if constexpr (kVectors > 1) {
    if (a.groups - first < kVectors) return AttendTile<Stored, kVectors - 1>(a, head, first);
  }
  static thread_local std::vector<Vector> scratch;
  Vector* queries = Reserve(scratch, (2 * a.width + a.keys + kKeysPerChunk) * kVectors);
  Vector *mixed = queries + a.width * kVectors, *scores = mixed + a.width * kVectors;

  const VectorMask* mask = a.MaskOf<VectorMask>(head, first);
  const Visible visible = FindVisible<kVectors>(mask, a.keys);

  const int64_t count = std::min<int64_t>(kVectors * kLanes, a.queries - first * kLanes);
  const int64_t place = (head * a.queries + first * kLanes) * a.width;
  const float scale = 1.0f / std::sqrt(float(a.width));
  std::fill_n(queries, a.width * kVectors, Vector{});
  for (int64_t q = 0; q < count; ++q) {
    for (int64_t i = 0; i < a.width; ++i) {
      const float feature = a.query[place + q * a.width + i];
      queries[i * kVectors + q / kLanes].lanes[q % kLanes] = feature * scale;
    }
  }

  const Stored* key = static_cast<const Stored*>(a.key) + head * a.keys * a.width;
  const Stored* value = static_cast<const Stored*>(a.value) + head * a.keys * a.width;
  ScoreKeys<kVectors>(queries, key, a.width, visible, scores);
  Floats totals[kVectors];
  Exponentiate<kVectors>(scores, mask, a.keys, visible, totals);
  MixValues<kVectors>(scores, value, a.width, visible, mixed);

  for (int64_t j = 0; j < a.width * kVectors; ++j) mixed[j].lanes /= totals[j % kVectors];
  for (int64_t q = 0; q < count; ++q) {
    for (int64_t i = 0; i < a.width; ++i) {
      a.output[place + q * a.width + i] = mixed[i * kVectors + q / kLanes].lanes[q % kLanes];
    }
  }
}

}  // namespace jaxbart
