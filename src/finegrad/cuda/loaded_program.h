// A translation's launches as CUDA graphs, for one stream.
//
// Kernels find their memory through a table of bases on the device, which a small launch fills
// before each graph. So a graph is captured once, and still every run has memory of its own.
#pragma once

#include "finegrad/cuda/driver.h"
#include "finegrad/cuda/translate.h"

namespace finegrad::cuda {

class LoadedProgram {
 public:
  // Device memory that outlives this: a copy of the constants, and 8 bytes for each base.
  struct Memory {
    int64_t constants;
    int64_t table;
  };

  LoadedProgram(Device& device, const Translation& translation, const Device::Compile& compile,
                Memory memory, Stream stream);

  // Enqueues a piece that is launches. `bases` are the addresses of this run's.
  void launch(size_t piece, std::span<const int64_t> bases) const;

 private:
  Device& device_;
  Memory memory_;
  Stream stream_;
  Kernel setter_ = nullptr;
  std::vector<Graph> graphs_;  // by piece
};

}  // namespace finegrad::cuda
