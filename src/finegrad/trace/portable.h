// A portable trace is one that can be restated for another library or device: it holds no region,
// and no routine where the op can be traced in parts.
#pragma once

#include <cstdint>
#include <utility>

namespace finegrad {

// Says, until the end of a scope, whether this thread's traces are to be portable.
class Portable {
 public:
  explicit Portable(bool wanted) : outer_(std::exchange(current_, wanted)) {}
  Portable(const Portable&) = delete;
  Portable& operator=(const Portable&) = delete;
  ~Portable() { current_ = outer_; }

  static bool current() { return current_; }

  // How often this thread may have kept a gradient from following the values, as `detach` does.
  // A trace does not show it.
  static inline constinit thread_local int64_t stopped_gradients = 0;

 private:
  static inline constinit thread_local bool current_ = false;
  bool outer_;
};

}  // namespace finegrad
