// softmax(Q K^T / sqrt(width)) V, a head at a time.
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
void Attention(ffi::ThreadPool& pool, const AttentionArguments& a, int64_t queries_per_group) {
  const bool few = queries_per_group == kQuartet;
  const auto attend = !few                     ? AttendTile<Stored>
                      : a.width == kUsualWidth ? AttendQuartet<Stored, kUsualWidth>
                                               : AttendQuartet<Stored, 0>;
  ParallelFor(pool, a.batch * a.heads, [&](int64_t head) {
    for (int64_t group = 0; group < a.groups; group += few ? 1 : kMaxVectors) {
      attend(a, head, group);
    }
  });
}

}  // namespace jaxbart
