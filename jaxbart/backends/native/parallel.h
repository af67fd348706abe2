// A parallel loop on borrowed threads: the kernels start none of their own.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "vectors.h"

namespace jaxbart {

struct ThreadPool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Calls body(0) ... body(tasks - 1). Each thread walks a run of its own, so that it reads memory
// in order, and then helps with the others' runs. The caller works too and waits only for tasks
// that have begun, so a busy pool costs speed but cannot deadlock.
template <typename Body>
void ParallelFor(const ThreadPool& pool, int64_t tasks, const Body& body) {
  const int64_t threads = std::min(pool.threads, tasks);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task);
    return;
  }
  struct alignas(kCacheLine) Run {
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
    pool.schedule([work, helper] { work(helper); });
  }
  work(0);
  for (int64_t index = 0, spins = 0; index < threads; ++index) {
    while ((*runs)[index].finished < start(index + 1) - start(index)) {
      ++spins < 4096 ? Pause() : std::this_thread::yield();
    }
  }
}

// Calls body(row) for each of `rows`, in tasks large enough to repay waking a thread.
template <typename Body>
void ParallelForRows(const ThreadPool& pool, int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kElementsPerTask = 32768;
  const int64_t rows_per_task = CeilDiv(kElementsPerTask, width);
  ParallelFor(pool, CeilDiv(rows, rows_per_task), [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) body(row);
  });
}

}  // namespace jaxbart
