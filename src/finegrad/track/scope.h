// Tracking of finegrad's own tensors from C++.
#pragma once

#include "finegrad/nn/module.h"
#include "finegrad/track/log.h"
#include "finegrad/track/report.h"

namespace finegrad::track {

class Source;

// Records what this thread does to tensors, from its construction until `stop` or its end. A thread
// has one at a time. Past `max_events`, recording stops, and `stop` prints a warning.
class Scope {
 public:
  explicit Scope(int64_t max_events = kMaxEvents);
  // The model names the parameters, and through them the modules.
  explicit Scope(const nn::Module& model, int64_t max_events = kMaxEvents);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  // Names the storage of `tensor`. After `stop`, it must be one that the log has seen.
  void name(const Tensor& tensor, std::string_view name);
  void stop();
  // Of all that has been recorded so far.
  Report report();

 private:
  void name_gradients();

  std::shared_ptr<Log> log_;
  std::unique_ptr<Source> source_;
  NamedTensors parameters_;
  bool is_stopped_ = false;
};

}  // namespace finegrad::track
