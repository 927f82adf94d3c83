// Threads, for code that is compiled once. Without OpenMP everything runs on the calling thread.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace probestore {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls work(task, thread) for each task below `tasks`, with thread below `threads`. A free thread takes the next
// task, so one that loses its core holds nothing up. `work` must not throw.
template <class Work>
void parallel_for(int64_t tasks, [[maybe_unused]] int threads, const Work& work) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    std::atomic<int64_t> next{0};
    // The team keeps its full size even for few tasks: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) work(task, omp_get_thread_num());
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) work(task, 0);
}

// parallel_for, for work that may throw std::bad_alloc. That is thrown again once every thread has finished.
template <class Work>
void parallel_for_allocating(int64_t tasks, int threads, const Work& work) {
  std::atomic<bool> is_out_of_memory{false};
  parallel_for(tasks, threads, [&](int64_t task, int thread) {
    try {
      if (!is_out_of_memory) work(task, thread);
    } catch (const std::bad_alloc&) {
      is_out_of_memory = true;
    }
  });
  if (is_out_of_memory) throw std::bad_alloc();
}

}  // namespace probestore
