// Parallel loops on OpenMP's pool, which a process shares with PyTorch along with its thread count.
#pragma once

#include <cstdint>

namespace finegrad::kernels {

// How many threads `work` pays for; a unit is about one element through one cheap SIMD op. Always 1
// inside a parallel loop.
int threads_for(int64_t work);

void run_ranges(int64_t count, int threads, void (*body)(const void*, int64_t, int64_t),
                const void* context);

// Calls `body(begin, end)` on consecutive ranges that cover [0, count), one for each thread. The
// first exception reaches the caller.
template <class F>
void parallel_for(int64_t count, int threads, const F& body) {
  if (threads <= 1 || count <= 1) return body(int64_t{0}, count);
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const F*>(context))(begin, end);
  };
  run_ranges(count, threads, call, &body);
}

}  // namespace finegrad::kernels
