#include "finegrad/track/offload/heap_trimmer.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace finegrad::track {

HeapTrimmer::HeapTrimmer(int64_t budget)
    : statistics_(open("/proc/self/statm", O_RDONLY | O_CLOEXEC)),
      slack_(std::max<int64_t>(budget / 5, 8 << 20)) {}

HeapTrimmer::~HeapTrimmer() {
  if (statistics_ >= 0) close(statistics_);
}

void HeapTrimmer::in_forward(int64_t unused) {
  if (trim_if_over()) ceiling_ = resident_bytes() + std::max<int64_t>(unused, 0) + slack_;
}

void HeapTrimmer::in_backward() {
  if (trim_if_over()) ceiling_ = std::max(ceiling_, resident_bytes() + slack_);
}

bool HeapTrimmer::trim_if_over() {
  if (resident_bytes() <= ceiling_) return false;
  malloc_trim(0);
  return true;
}

// The second number in the file counts pages. Without the file, the heap is left alone.
int64_t HeapTrimmer::resident_bytes() const {
  char text[64] = {};
  if (pread(statistics_, text, sizeof(text) - 1, 0) <= 0) return 0;
  char* second = nullptr;
  std::strtoll(text, &second, 10);
  return std::strtoll(second, nullptr, 10) * sysconf(_SC_PAGESIZE);
}

}  // namespace finegrad::track
