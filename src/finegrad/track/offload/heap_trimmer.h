// Returns the heap's free pages to the system when the process has grown well past its budget.
//
// glibc keeps a freed tensor's pages, yet cannot put another aligned block of that size in its
// place. Left alone, a process keeps most of what offloading frees. A page that is returned costs
// a fault when it is next used, so the heap is allowed some slack.
#pragma once

#include <cstdint>

namespace finegrad::track {

class HeapTrimmer {
 public:
  explicit HeapTrimmer(int64_t budget);
  HeapTrimmer(const HeapTrimmer&) = delete;
  HeapTrimmer& operator=(const HeapTrimmer&) = delete;
  ~HeapTrimmer();

  // `unused` is the part of the budget that the step may yet take up.
  void in_forward(int64_t unused);
  // Gradients are no part of the budget, so the ceiling rises with them.
  void in_backward();

 private:
  bool trim_if_over();
  int64_t resident_bytes() const;

  int statistics_;
  int64_t slack_;
  int64_t ceiling_ = 0;
};

}  // namespace finegrad::track
