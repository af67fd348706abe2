// softmax(Q Kᵀ / sqrt(width) + bias) V, a head at a time.
//
// Keys that no query at hand may see are never read, so padding, unwritten cache slots and
// abandoned beams cost nothing. Sums run over keys in order, so hidden keys change no bits either.
#pragma once

#include "byte_queries.h"
#include "few_queries.h"
#include "many_queries.h"
#include "parallel.h"

namespace jaxbart {

constexpr int kUsualWidth = 64;

template <typename Stored>
void Attention(const ThreadPool& pool, const AttentionArguments& a) {
  const bool few = a.queries <= 2 * kQuartet;  // As kernels.py decides, to group the mask.
  ParallelFor(pool, a.batch * a.heads, [&](int64_t head) {
    for (int64_t group = 0; group < a.groups; group += few ? 1 : kQueryVectors) {
      if (!few) AttendTile(a, ReadChunk<Stored>, head, group);
      else if (a.width == kUsualWidth) AttendQuartet<Stored, kUsualWidth>(a, head, group);
      else AttendQuartet<Stored, 0>(a, head, group);
    }
  });
}

// For float32 keys and values that are kBlock wide, and groups of kLanes queries.
inline void AttentionInBytes(const ThreadPool& pool, const AttentionArguments& a) {
  ParallelFor(pool, a.batch * a.heads, [&](int64_t head) {
    KeyBlocks blocks(a, head);
    for (int64_t group = 0; group < a.groups; group += kQueryVectors) {
      AttendByteTile(a, blocks, head, group);
    }
  });
}

}  // namespace jaxbart
