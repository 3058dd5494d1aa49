// One GPU, through the driver that is loaded at run time. It allocates no memory and never waits.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "finegrad/cuda/api.h"

namespace finegrad::cuda {

using Stream = uintptr_t;  // as PyTorch gives it
using Kernel = void*;
using Graph = std::shared_ptr<void>;

// It works in the device's primary context, which is PyTorch's. One thread uses it at a time, and
// it outlives its graphs. Each member throws an Error for an error of the driver's.
class Device {
 public:
  using Compile = std::function<std::string(const std::string& source, int architecture)>;

  // Makes the context current on this thread until the end of a scope. The members below need one.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Device& device_;
  };

  Device(const std::string& driver, int ordinal);

  // The first `count` kernels of a source, which is compiled only once.
  std::vector<Kernel> load(const std::string& source, size_t count, const Compile& compile);
  void launch(Kernel kernel, int64_t threads, std::span<int64_t> words, Stream stream) const;
  // The launches that `work` makes on the stream that it is given.
  Graph capture(const std::function<void(Stream)>& work);
  void launch(const Graph& graph, Stream stream) const;

 private:
  void check(int status, const char* action) const;

  DriverCalls calls_;
  void* context_ = nullptr;
  int architecture_ = 0;
  void* capturing_ = nullptr;  // the default stream cannot be captured
  std::unordered_map<std::string, void*> modules_;
};

}  // namespace finegrad::cuda
