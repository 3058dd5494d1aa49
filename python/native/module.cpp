// The extension module `finegrad._native`.
#include "native/call/call.h"
#include "native/cuda/device_program.h"
#include "native/dag/dag.h"
#include "native/export/export.h"
#include "native/ops/ops.h"
#include "native/replay/replay.h"
#include "native/slots/slots.h"
#include "native/split/split.h"
#include "native/tensor/python_api.h"
#include "native/track/outputs.h"
#include "native/track/track.h"

NB_MODULE(_native, module) {
  using namespace finegrad::python;
  // Graphs that are alive at exit are the user's, not leaks.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const finegrad::Error& error) {
      set_python_error(error);
    }
  });
  module.attr("VERSION") = FINEGRAD_VERSION;
  bind_lazy_numbers(module);
  bind_ops(module);
  create_native_tensor_type(module);
  bind_call(module);
  bind_wiring(module);
  bind_dag_calls(module);
  bind_replay(module);
  bind_export(module);
  bind_track(module);
  bind_show(module);
  bind_offload(module);
  bind_split(module);
  bind_cuda(module);
}
