// The CUDA driver's calls that finegrad makes, as NVIDIA's header declares them and with the rules
// that its documentation gives. A module's image is the path of a library built with host.h.
#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <string>
#include <type_traits>
#include <vector>

#include "finegrad/cuda/api.h"

// A row of api.h fits a declaration if each parameter is the same, or is a handle or an enum there.
template <class Ours, class Theirs>
constexpr bool kFits = std::is_same_v<Ours, Theirs> ||
                       (std::is_same_v<Ours, int> && std::is_enum_v<Theirs> && sizeof(Theirs) == 4);
template <class Theirs>
constexpr bool kFits<void*, Theirs*> = std::is_void_v<Theirs> || std::is_class_v<Theirs>;
template <class Theirs>
constexpr bool kFits<void**, Theirs**> = kFits<void*, Theirs*>;

template <class... Ours, class Result, class... Theirs>
constexpr bool fits(int (*)(Ours...), Result (*)(Theirs...)) {
  return kFits<int, Result> && (kFits<Ours, Theirs> && ...);
}

#define CHECK_ROW(member, symbol, ...) \
  static_assert(fits(static_cast<int (*)(__VA_ARGS__)>(nullptr), decltype(&symbol){}), #symbol);
FINEGRAD_DRIVER_CALLS(CHECK_ROW)
FINEGRAD_NVRTC_CALLS(CHECK_ROW)

namespace ours = finegrad::cuda;
static_assert(ours::kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(ours::kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(ours::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(ours::kCaptureThreadLocal == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
static_assert(CUDA_SUCCESS == 0 && NVRTC_SUCCESS == 0);

// For the tests to read and set.
extern "C" {
int64_t driver_modules = 0, driver_captures = 0, driver_graph_launches = 0, driver_live_graphs = 0;
int64_t driver_last_stream = 0;
char driver_failing_call[64] = "";
}

struct CUfunc_st {
  unsigned long argument_bytes;
  void (*run)(const void* argument, unsigned blocks, unsigned threads);
};

namespace {

struct Launch {
  CUfunction kernel;
  std::vector<char> argument;
  unsigned blocks, threads;

  void run() const { kernel->run(argument.data(), blocks, threads); }
};

bool has_started = false;
thread_local int contexts = 0;
CUstream capturing = nullptr;
std::vector<Launch> captured;

}  // namespace

struct CUgraph_st {
  std::vector<Launch> launches;
};
struct CUgraphExec_st : CUgraph_st {};

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define STARTED REQUIRE(has_started, NOT_INITIALIZED)
#define IN_CONTEXT                        \
  REQUIRE(contexts > 0, INVALID_CONTEXT); \
  REQUIRE(std::string(driver_failing_call) != __func__, UNKNOWN)

CUresult cuInit(unsigned flags) {
  REQUIRE(flags == 0, INVALID_VALUE);
  has_started = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "an error of the stand-in driver";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  STARTED;
  REQUIRE(ordinal == 0, INVALID_DEVICE);
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  STARTED;
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  STARTED;
  *context = reinterpret_cast<CUcontext>(&has_started);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context == reinterpret_cast<CUcontext>(&has_started), INVALID_CONTEXT);
  ++contexts;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  IN_CONTEXT;
  --contexts;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL));
  REQUIRE(*module != nullptr, INVALID_IMAGE);
  ++driver_modules;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  IN_CONTEXT;
  *kernel = static_cast<CUfunction>(dlsym(module, (std::string(name) + "_entry").c_str()));
  REQUIRE(*kernel != nullptr, NOT_FOUND);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void** arguments, void** extra) {
  IN_CONTEXT;
  REQUIRE(blocks > 0 && blocks < 1U << 31 && threads > 0 && threads <= 1024, INVALID_VALUE);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && shared == 0, INVALID_VALUE);
  REQUIRE(extra == nullptr && kernel->argument_bytes <= 4096, INVALID_VALUE);
  const auto* bytes = static_cast<const char*>(arguments[0]);
  const Launch launch{kernel, {bytes, bytes + kernel->argument_bytes}, blocks, threads};
  if (capturing != nullptr && stream == capturing) {
    captured.push_back(launch);
  } else {
    driver_last_stream = reinterpret_cast<int64_t>(stream);
    launch.run();
  }
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  IN_CONTEXT;
  // A blocking stream would tie a capture to the default stream.
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, STREAM_CAPTURE_IMPLICIT);
  *stream = reinterpret_cast<CUstream>(&captured);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  IN_CONTEXT;
  REQUIRE(stream != nullptr, STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(capturing == nullptr, ILLEGAL_STATE);
  capturing = stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  IN_CONTEXT;
  REQUIRE(stream != nullptr && stream == capturing, ILLEGAL_STATE);
  capturing = nullptr;
  *graph = new CUgraph_st{std::move(captured)};
  ++driver_captures;
  ++driver_live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  *executable = new CUgraphExec_st{*graph};
  ++driver_live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  IN_CONTEXT;
  // The table of bases was filled on the stream of the last launch.
  REQUIRE(reinterpret_cast<int64_t>(stream) == driver_last_stream, INVALID_HANDLE);
  ++driver_graph_launches;
  for (const Launch& launch : executable->launches) launch.run();
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  --driver_live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  delete executable;
  --driver_live_graphs;
  return CUDA_SUCCESS;
}
