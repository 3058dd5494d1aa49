// Ties PyTorch's autograd nodes to the ops that made them.
//
// A thread numbers its nodes in turn, and makes each just before its op runs or saves anything. So
// a number not seen before belongs to the op that comes next. That op also takes the nodes of the
// views before it, which the tracker does not see.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>

namespace finegrad::python {

class Nodes {
 public:
  struct Thread {
    uint64_t count = 0;  // of the nodes that it is known to have made
    uint64_t newest = 0;
    bool is_claimed = true;
  };

  // The log's number for the newest node of a thread that has made `count`.
  uint64_t newest(Thread& thread, uint64_t count) {
    if (count <= thread.count) return thread.newest;
    extend(thread, count, fresh());
    thread.is_claimed = false;
    return thread.newest;
  }

  // The same if no op has claimed that node yet, and otherwise 0.
  uint64_t claim(Thread& thread, uint64_t count) {
    const uint64_t node = newest(thread, count);
    return std::exchange(thread.is_claimed, true) ? 0 : node;
  }

  // The nodes up to `count` that are not known yet count as `node`.
  void extend(Thread& thread, uint64_t count, uint64_t node) {
    if (count <= thread.count) return;
    for (uint64_t made = std::max(thread.count, count - std::min(count, kLongestGap));
         made < count;) {
      numbers_[made++] = node;
    }
    thread = {count, node, true};
  }

  // By PyTorch's number. A node that is older than the log gets one too.
  uint64_t find(uint64_t sequence_number) {
    uint64_t& node = numbers_[sequence_number];
    return node != 0 ? node : node = fresh();
  }

  uint64_t fresh() { return ++last_; }

 private:
  // A longer run was made out of the tracker's sight.
  static constexpr uint64_t kLongestGap = 64;

  std::unordered_map<uint64_t, uint64_t> numbers_;
  uint64_t last_ = 0;
};

}  // namespace finegrad::python
