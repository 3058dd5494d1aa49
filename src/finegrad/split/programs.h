// The three programs of split passes, as text.
//
// The forward one is the trace of a real call. The others are traced from an image of that call's
// tape, on zeros and with stand-ins for custom functions, so that showing them has no effect.
#pragma once

#include <memory>
#include <string>

#include "finegrad/ops/function.h"

namespace finegrad {

class Recorder;

class Programs {
 public:
  struct Source {
    std::string name;
    Tensor tensor;
  };

  // `traced` is a listing of the call, and has stopped. `sources` are the call's `input_count`
  // arguments, then the other tensors that have names.
  Programs(Recorder& traced, std::span<const Source> sources, size_t input_count,
           std::span<const Tensor> outputs);
  Programs(Programs&&) noexcept;
  Programs& operator=(Programs&&) noexcept;
  ~Programs();

  const std::string& text();

 private:
  class Backward;

  std::string text_;
  std::unique_ptr<Backward> backward_;  // until it has been added to the text
};

}  // namespace finegrad
