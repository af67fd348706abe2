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

// For each group of kLanes queries, from the first key that it may see to just past the last.
inline std::vector<Range> VisibleRanges(const ThreadPool& pool, const AttentionArguments& a) {
  std::vector<Range> ranges(a.batch * a.groups);
  ParallelForRows(pool, ranges.size(), a.keys, [&](int64_t group) {
    const bool* mask = a.mask + group * a.keys * kLanes;
    int64_t begin = 0, end = a.keys;
    while (begin < a.keys && !IsSeen<kLanes>(mask, begin)) ++begin;
    while (begin < end && !IsSeen<kLanes>(mask, end - 1)) --end;
    ranges[group] = {begin, begin < end ? end : 0};
  });
  return ranges;
}

// Writes the relative bias of `count` groups for the keys in `range`, laid out as a whole bias is.
// Valid until this thread's next call.
inline const float* LookUpBias(const AttentionArguments& a, int64_t head, int64_t first_group,
                               int count, Range range) {
  const int64_t input = head / a.heads;
  const int32_t reach = a.relative.reach, *keys = a.relative.key_positions + input * a.keys;
  const float* middle = a.relative.table + head % a.heads * (2 * reach + 1) + reach;
  static thread_local Scratch scratch;
  Floats* bias = scratch.Reserve<Floats>(count * a.keys);
  for (int v = 0; v < count; ++v) {
    const int32_t* queries =
        a.relative.query_positions + (input * a.groups + first_group + v) * kLanes;
    // Each run of consecutive positions reads consecutive entries. Most groups are a single run.
    Integers lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (lane && queries[lane] == queries[lane - 1] + 1) continue;
      const int32_t start = queries[lane] - lane;
      for (int64_t key = range.begin; key < range.end; ++key) {
        const Floats run = Load(middle + std::clamp(start - keys[key], -reach, reach + 1 - kLanes));
        bias[v * a.keys + key] = lanes >= lane ? run : bias[v * a.keys + key];
      }
    }
  }
  return reinterpret_cast<const float*>(bias);
}

// Calls attend.operator()<groups>(head, range) for each tile of some `groups` of one head's
// queries. A tile reads all that any of its groups sees. So groups that see different keys, as
// short packed inputs do, go one at a time.
void ForEachTile(const AttentionArguments& a, const std::vector<Range>& all_ranges, int64_t index,
                 Range groups, auto attend) {
  static_assert(kQueryVectors == 3);
  for (int64_t group = groups.begin, count; group < groups.end; group += count) {
    const Range* own = &all_ranges[index / a.heads * a.groups + group];
    Range range = own[0];
    int64_t needed = range.size();
    for (count = 1; count < std::min<int64_t>(kQueryVectors, groups.end - group); ++count) {
      const Range wider{std::min(range.begin, own[count].begin),
                        std::max(range.end, own[count].end)};
      needed += own[count].size();
      if (5 * (count + 1) * wider.size() > 6 * needed) break;  // A fifth more work is too much.
      range = wider;
    }
    Head head(a, index, group);
    if (a.relative.table) head.bias = LookUpBias(a, index, group, count, range);
    if (count == 1) attend.template operator()<1>(head, range);
    else if (count == 2) attend.template operator()<2>(head, range);
    else attend.template operator()<3>(head, range);
  }
}

template <typename Stored>
void AttendFew(const ThreadPool& pool, const AttentionArguments& a) {
  const auto attend = a.queries == 1
                          ? (a.width == kUsualWidth ? AttendQuartet<1, Stored, kUsualWidth>
                                                    : AttendQuartet<1, Stored, 0>)
                          : (a.width == kUsualWidth ? AttendQuartet<kQuartet, Stored, kUsualWidth>
                                                    : AttendQuartet<kQuartet, Stored, 0>);
  // Where inputs are enough to keep the threads busy, a task takes all the heads of one.
  const int64_t heads = a.batch >= 8 * pool.threads && a.groups == 1 ? a.heads : 1;
  ParallelFor(pool, a.batch * a.heads / heads, [&](int64_t task) {
    for (int64_t group = 0; group < a.groups; ++group)
      attend(a, {task * heads, (task + 1) * heads}, group);
  });
}

template <typename Stored>
void Attention(const ThreadPool& pool, const AttentionArguments& a) {
  if (a.queries <= 2 * kQuartet) return AttendFew<Stored>(pool, a);  // As kernels.py decides.
  const std::vector<Range> ranges = VisibleRanges(pool, a);
  // The few key-value heads of one long prompt would leave threads idle, so those are divided.
  const int64_t heads = a.batch * a.heads;
  const int64_t size = heads >= 4 * pool.threads ? a.groups : 2 * kQueryVectors;
  const int64_t parts = CeilDiv(a.groups, size);
  ParallelFor(pool, heads * parts, [&](int64_t task) {
    const Range groups{task % parts * size, std::min(a.groups, (task % parts + 1) * size)};
    ForEachTile(a, ranges, task / parts, groups, [&]<int kVectors>(const Head& head, Range range) {
      AttendTile<kVectors>(a, ReadChunk<Stored>, head, range);
    });
  });
}

// For float32 keys and values that are kBlock wide, and groups of kLanes queries.
inline void AttentionInBytes(const ThreadPool& pool, const AttentionArguments& a) {
  const std::vector<Range> ranges = VisibleRanges(pool, a);
  ParallelFor(pool, a.batch * a.heads, [&](int64_t index) {
    KeyBlocks blocks(a, index);
    ForEachTile(a, ranges, index, {0, a.groups}, [&]<int kVectors>(const Head& head, Range range) {
      AttendByteTile<kVectors>(a, blocks, head, range);
    });
  });
}

}  // namespace jaxbart
