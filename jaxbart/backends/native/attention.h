// softmax(Q Kᵀ / sqrt(width) + bias) V, a head at a time.
//
// Keys that no query at hand may see are never read, so padding, unwritten cache slots and
// abandoned beams cost nothing. Sums run over keys in order, so hidden keys change no bits either.
#pragma once

#include "few_queries.h"
#include "many_queries.h"
#include "parallel.h"

namespace jaxbart {

constexpr int kUsualWidth = 64;

template <typename Stored>
void Attention(const ThreadPool& pool, const AttentionArguments& a) {
  // With four lanes both forms have groups of four, so the number of queries decides.
  const bool few = a.queries <= 2 * kQuartet;
  const auto attend = !few                     ? AttendTile<Stored>
                      : a.width == kUsualWidth ? AttendQuartet<Stored, kUsualWidth>
                                               : AttendQuartet<Stored, 0>;
  ParallelFor(pool, a.batch * a.heads, [&](int64_t task) {
    for (int64_t group = 0; group < a.groups; group += few ? 1 : kQueryVectors) {
      attend(a, task / a.heads, task % a.heads, group);
    }
  });
}

}  // namespace jaxbart
