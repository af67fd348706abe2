// A parallel loop on XLA's own thread pool, so that the kernels start no threads.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxbart {

namespace ffi = xla::ffi;

// Calls body(0) ... body(tasks - 1). Each thread walks a run of its own, so that it reads memory
// in order, and then helps with the others' runs. The caller works too and waits only for tasks
// that have begun, so a busy pool costs speed but cannot deadlock.
template <typename Body>
void ParallelFor(ffi::ThreadPool& pool, int64_t tasks, const Body& body) {
  const int64_t threads = std::min(pool.num_threads(), tasks);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  struct alignas(64) Run {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  // Shared, because a helper may wake after the loop has returned. It then claims nothing.
  auto runs = std::make_shared<std::vector<Run>>(threads);
  auto start = [tasks, threads](int64_t run) { return run * tasks / threads; };
  auto work = [runs, threads, start, &body](int64_t own) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t index = (own + turn) % threads;
      Run& run = (*runs)[index];
      for (int64_t task; (task = start(index) + run.claimed++) < start(index + 1); run.finished++) {
        body(task);
      }
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) {
    pool.Schedule([work, helper] { work(helper); });
  }
  work(0);
  for (int64_t index = 0, spins = 0; index < threads; ++index) {
    while ((*runs)[index].finished < start(index + 1) - start(index)) {
      ++spins < 4096 ? _mm_pause() : std::this_thread::yield();
    }
  }
}

}  // namespace jaxbart
