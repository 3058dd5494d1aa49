// Runs ranges on OpenMP's pool, and keeps away from that pool where it cannot be used.
#include "finegrad/kernels/threads.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <exception>

namespace finegrad::kernels {
namespace {

// About 15 microseconds, several times the cost of waking a thread.
constexpr int64_t kWorkPerThread = int64_t{1} << 16;

// A forked child has the pool's records but not its threads, and would wait for them for ever.
bool forked = false;

[[gnu::constructor]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

bool pool_is_usable() { return !forked && omp_get_level() == 0; }

}  // namespace

int threads_for(int64_t work) {
  if (work < 2 * kWorkPerThread || !pool_is_usable()) return 1;
  return static_cast<int>(std::min<int64_t>(work / kWorkPerThread, omp_get_max_threads()));
}

void run_ranges(int64_t count, int threads, void (*body)(const void*, int64_t, int64_t),
                const void* context) {
  const int64_t parts = std::min<int64_t>(count, threads);
  const auto start = [&](int64_t part) {
    return part * (count / parts) + std::min(part, count % parts);
  };
  std::exception_ptr error;
  int64_t failed_part = parts;
  // The whole team starts even for a few parts: OpenMP ends the threads that a team leaves out.
#pragma omp parallel for schedule(static, 1) if (pool_is_usable())
  for (int64_t part = 0; part < parts; ++part) {
    try {
      body(context, start(part), start(part + 1));
    } catch (...) {
#pragma omp critical(finegrad_error)
      if (part < failed_part) {
        failed_part = part;
        error = std::current_exception();
      }
    }
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace finegrad::kernels
