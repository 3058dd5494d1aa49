#include "finegrad/cuda/driver.h"

#include <algorithm>

#include "finegrad/cuda/kernel_text.h"
#include "finegrad/tensor/error.h"

namespace finegrad::cuda {
namespace {

constexpr int64_t kBlockThreads = 256;
static_assert(kSetterWords <= kBlockThreads);

void* handle_of(Stream stream) { return reinterpret_cast<void*>(stream); }

}  // namespace

Device::Scope::Scope(const Device& device) : device_(device) {
  device.check(device.calls_.push_context(device.context_), "enter the context");
}

Device::Scope::~Scope() {
  void* context = nullptr;
  device_.calls_.pop_context(&context);
}

Device::Device(const std::string& driver, int ordinal) : calls_(driver.c_str()) {
  int device = 0;
  check(calls_.init(0), "start");
  check(calls_.get_device(&device, ordinal), "find the device");
  for (const int attribute : {kComputeCapabilityMajor, kComputeCapabilityMinor}) {
    int digit = 0;
    check(calls_.get_attribute(&digit, attribute, device), "describe the device");
    architecture_ = 10 * architecture_ + digit;
  }
  check(calls_.retain_context(&context_, device), "open the context");
}

void Device::check(int status, const char* action) const {
  if (status == 0) return;
  const char* text = nullptr;
  calls_.get_error_string(status, &text);
  fail("the CUDA driver could not ", action, ": ", text != nullptr ? text : "unknown error", " (",
       status, ")");
}

std::vector<Kernel> Device::load(const std::string& source, size_t count, const Compile& compile) {
  if (!modules_.contains(source)) {
    void* module = nullptr;
    check(calls_.load_module(&module, compile(source, architecture_).data()), "load the kernels");
    modules_.emplace(source, module);
  }
  std::vector<Kernel> kernels(count);
  for (size_t i = 0; i < count; ++i) {
    check(calls_.get_function(&kernels[i], modules_.at(source), kernel_name(i).c_str()),
          "find a kernel");
  }
  return kernels;
}

void Device::launch(Kernel kernel, int64_t threads, std::span<int64_t> words, Stream stream) const {
  const int64_t block = std::min(threads, kBlockThreads);
  void* argument = words.data();
  check(calls_.launch_kernel(kernel, (threads + block - 1) / block, 1, 1, block, 1, 1, 0,
                             handle_of(stream), &argument, nullptr),
        "launch a kernel");
}

Graph Device::capture(const std::function<void(Stream)>& work) {
  if (capturing_ == nullptr)
    check(calls_.create_stream(&capturing_, kStreamNonBlocking), "make a stream");
  check(calls_.begin_capture(capturing_, kCaptureThreadLocal), "begin a capture");
  void* captured = nullptr;
  try {
    work(reinterpret_cast<Stream>(capturing_));
  } catch (...) {
    if (calls_.end_capture(capturing_, &captured) == 0) calls_.destroy_graph(captured);
    throw;
  }
  check(calls_.end_capture(capturing_, &captured), "end a capture");
  const Graph recorded(captured, calls_.destroy_graph);
  void* executable = nullptr;
  check(calls_.instantiate_graph(&executable, captured, 0), "instantiate a graph");
  return {executable, calls_.destroy_executable};
}

void Device::launch(const Graph& graph, Stream stream) const {
  check(calls_.launch_graph(graph.get(), handle_of(stream)), "launch a graph");
}

}  // namespace finegrad::cuda
