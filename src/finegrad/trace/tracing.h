// What code outside the engine may ask of, and tell, the trace that this thread is making.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace finegrad {

class Recorder;

// Null unless this thread is tracing.
extern constinit thread_local Recorder* recorder;

inline bool is_tracing() { return recorder != nullptr; }

// Names the place in the user's code, callers included, that the following ops come from. Only ops
// of one site are batched. Without it, return addresses serve. Call only while tracing.
void set_site(uint64_t site);

// Prevents replay of the call being traced, if any. The first reason given is kept.
void refuse_replay(std::string_view reason);

// Hides a scope's ops from the trace.
class Untraced {
 public:
  Untraced() : paused_(std::exchange(recorder, nullptr)) {}
  Untraced(const Untraced&) = delete;
  Untraced& operator=(const Untraced&) = delete;
  ~Untraced() { recorder = paused_; }

 private:
  Recorder* paused_;
};

}  // namespace finegrad
