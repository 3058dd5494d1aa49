// The part of NVIDIA's C interfaces that finegrad calls, declared here so that building needs no
// toolkit. A test compares each row with the declaration in `cuda.h` or `nvrtc.h`.
#pragma once

#include <cstddef>

// X(member, symbol, parameters...). Each returns an enum that is 0 for success, and each `void*`
// that is not memory is one of NVIDIA's handles.
// clang-format off
#define FINEGRAD_DRIVER_CALLS(X) \
  X(init, cuInit, unsigned) \
  X(get_error_string, cuGetErrorString, int, const char**) \
  X(get_device, cuDeviceGet, int*, int) \
  X(get_attribute, cuDeviceGetAttribute, int*, int, int) \
  X(retain_context, cuDevicePrimaryCtxRetain, void**, int) \
  X(push_context, cuCtxPushCurrent_v2, void*) \
  X(pop_context, cuCtxPopCurrent_v2, void**) \
  X(load_module, cuModuleLoadData, void**, const void*) \
  X(get_function, cuModuleGetFunction, void**, void*, const char*) \
  X(launch_kernel, cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, void*, void**, void**) \
  X(create_stream, cuStreamCreate, void**, unsigned) \
  X(begin_capture, cuStreamBeginCapture_v2, void*, int) \
  X(end_capture, cuStreamEndCapture, void*, void**) \
  X(instantiate_graph, cuGraphInstantiateWithFlags, void**, void*, unsigned long long) \
  X(destroy_graph, cuGraphDestroy, void*) \
  X(launch_graph, cuGraphLaunch, void*, void*) \
  X(destroy_executable, cuGraphExecDestroy, void*)

#define FINEGRAD_NVRTC_CALLS(X) \
  X(get_version, nvrtcVersion, int*, int*) \
  X(create_program, nvrtcCreateProgram, void**, const char*, const char*, int, \
    const char* const*, const char* const*) \
  X(compile_program, nvrtcCompileProgram, void*, int, const char* const*) \
  X(get_log_size, nvrtcGetProgramLogSize, void*, size_t*) \
  X(get_log, nvrtcGetProgramLog, void*, char*) \
  X(get_cubin_size, nvrtcGetCUBINSize, void*, size_t*) \
  X(get_cubin, nvrtcGetCUBIN, void*, char*) \
  X(destroy_program, nvrtcDestroyProgram, void**)
// clang-format on

namespace finegrad::cuda {

inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr int kCaptureThreadLocal = 1;

// A library that stays open for the life of the process. Throws an Error if it cannot be opened.
class Library {
 public:
  explicit Library(const char* path);
  // Throws an Error if the library lacks it.
  void* find(const char* symbol) const;

 private:
  void* handle_;
};

#define FINEGRAD_CALL_MEMBER(member, symbol, ...) \
  int (*member)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(find(#symbol));

struct DriverCalls : Library {
  using Library::Library;
  FINEGRAD_DRIVER_CALLS(FINEGRAD_CALL_MEMBER)
};

struct NvrtcCalls : Library {
  using Library::Library;
  FINEGRAD_NVRTC_CALLS(FINEGRAD_CALL_MEMBER)
};

#undef FINEGRAD_CALL_MEMBER

}  // namespace finegrad::cuda
