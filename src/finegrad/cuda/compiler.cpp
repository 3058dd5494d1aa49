#include "finegrad/cuda/compiler.h"

#include <memory>
#include <vector>

#include "finegrad/tensor/error.h"

namespace finegrad::cuda {
namespace {

// Contraction would round a * b + c differently from PyTorch and from the host.
constexpr const char* kOptions[] = {"--std=c++17", "--fmad=false",
                                    "--device-as-default-execution-space"};

void check(int status, const char* action) {
  if (status != 0) fail("NVRTC could not ", action, " (error ", status, ")");
}

std::string read(void* program, int (*get_size)(void*, size_t*), int (*get)(void*, char*)) {
  size_t size = 0;
  check(get_size(program, &size), "measure its output");
  std::string bytes(size, '\0');
  check(get(program, bytes.data()), "give its output");
  return bytes;
}

}  // namespace

std::string Compiler::compile(const std::string& source, int architecture) const {
  void* program = nullptr;
  check(calls_.create_program(&program, source.c_str(), "finegrad.cu", 0, nullptr, nullptr),
        "take the source");
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, calls_.destroy_program);
  const std::string target = "--gpu-architecture=sm_" + std::to_string(architecture);
  std::vector<const char*> options(std::begin(kOptions), std::end(kOptions));
  options.push_back(target.c_str());
  if (calls_.compile_program(program, static_cast<int>(options.size()), options.data()) != 0) {
    fail("NVRTC could not compile for sm_", architecture, ": ",
         read(program, calls_.get_log_size, calls_.get_log).c_str());
  }
  return read(program, calls_.get_cubin_size, calls_.get_cubin);
}

std::string Compiler::identity() const {
  int major = 0;
  int minor = 0;
  check(calls_.get_version(&major, &minor), "tell its version");
  std::string text = std::to_string(major) + '.' + std::to_string(minor);
  for (const char* option : kOptions) text.append(" ").append(option);
  return text;
}

}  // namespace finegrad::cuda
