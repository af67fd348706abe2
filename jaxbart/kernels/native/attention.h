// softmax(Q K^T / sqrt(width)) V, a head at a time.
//
// Keys that no query at hand may see are never read, so padding, unwritten cache slots and
// abandoned beams cost nothing. Sums run over keys in order, so hidden keys change no bits either.
#pragma once

#include "few_queries.h"
#include "many_queries.h"
#include "parallel.h"

namespace jaxbart {

template <typename Stored>
void Attention(ffi::ThreadPool& pool, const AttentionArguments& a) {
  ParallelFor(pool, a.batch * a.heads, [&](int64_t head) {
    if (a.queries <= kLanes) return AttendFew<Stored>(a, head);
    for (int64_t first = 0; first * kLanes < a.queries; first += kMaxVectors) {
      AttendTile<Stored>(a, head, first);
    }
  });
}

}  // namespace jaxbart
