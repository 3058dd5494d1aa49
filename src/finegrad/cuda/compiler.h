// NVRTC, loaded at run time.
#pragma once

#include <string>

#include "finegrad/cuda/api.h"

namespace finegrad::cuda {

class Compiler {
 public:
  explicit Compiler(const std::string& library) : calls_(library.c_str()) {}

  // Machine code for an architecture such as 90. Throws an Error with the compiler's log.
  std::string compile(const std::string& source, int architecture) const;
  // Its version and options: all but the arguments that `compile` depends on.
  std::string identity() const;

 private:
  NvrtcCalls calls_;
};

}  // namespace finegrad::cuda
