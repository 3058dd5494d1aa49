// A result is where its op's arguments say, or else on the device if any operand is. PyTorch would
// refuse most ops that mix the two.
#include "native/call/placed_ops.h"

#include "finegrad/ops/elementwise.h"
#include "native/call/encoded.h"
#include "native/call/fallback.h"
#include "native/call/placement.h"
#include "native/ops/native_op.h"

namespace finegrad::python {
namespace {

enum class Side : uint8_t { None, Host, Device };

constinit thread_local PyObject* running_device = nullptr;

bool is_op(const NativeOp* op, std::string_view name) { return op != nullptr && op->name == name; }

Side side_of(PyObject* object) {
  if (is_list_or_tuple(object)) {
    Side side = Side::None;
    for (PyObject* item : items_of(object)) side = std::max(side, side_of(item));
    return side;
  }
  if (PyObject* encoding = encoding_of(object)) object = encoding;
  if (is_native(object) && as_native(object)->value.defined())
    return is_on_host(as_native(object)->value.storage()) ? Side::Host : Side::Device;
  if (!is_tensor(object)) return Side::None;
  const Quiet quiet;
  return is_cpu(unwrapped(object)) ? Side::Host : Side::Device;
}

Side side_of_operands(const NativeOp* op, const Arguments& arguments, const Placement& placement) {
  Side side = Side::None;
  const bool takes_data = is_op(op, "tensor") || is_op(op, "as_tensor");
  for (PyObject* value : all_of(arguments)) {
    if (!takes_data || is_tensor(value)) side = std::max(side, side_of(value));
  }
  if (side != Side::None) return side;
  return placement.is_default() ? Side::Device : Side::Host;
}

// The position of the argument that names a device.
std::optional<size_t> device_argument(const NativeOp* op, PyObject* function,
                                      const Arguments& arguments) {
  for (size_t i = 0; i < keyword_count(arguments); ++i) {
    if (arguments.values[arguments.count + i] != Py_None &&
        PyUnicode_CompareWithASCIIString(items_of(arguments.keywords)[i], "device") == 0) {
      const bool makes_tensors =
          op != nullptr || is_true(devices("makes_tensors")(nb::handle(function)));
      return makes_tensors ? std::optional(arguments.count + i) : std::nullopt;
    }
  }
  if (!is_op(op, "to") || arguments.count < 2) return std::nullopt;
  PyObject* given = arguments.values[1];
  const bool names_one = PyUnicode_Check(given) || PyLong_Check(given) ||
                         nb::handle(given).type().is(devices("Device"));
  return names_one ? std::optional<size_t>(1) : std::nullopt;
}

// None for one that the call does not have.
Side side_named(nb::handle name, const Placement& placement) {
  if (name.is(placement.device())) return Side::Device;
  const Quiet quiet;
  const nb::object device = devices("resolve")(name);
  if (device.equal(placement.device())) return Side::Device;
  return device.is(devices("CPU")) ? Side::Host : Side::None;
}

// Where an op is told to put its result.
Side side_asked(const NativeOp* op, PyObject* function, const Arguments& arguments,
                const Placement& placement) {
  if (is_op(op, "cpu")) return Side::Host;
  if (const std::optional<size_t> named = device_argument(op, function, arguments))
    return side_named(arguments.values[*named], placement);
  if (!is_op(op, "to") && !is_op(op, "type_as")) return Side::None;
  return all_of(arguments).size() > 1 ? side_of(arguments.values[1]) : Side::None;
}

bool has_foreign_dtype(const Arguments& arguments) {
  return std::ranges::any_of(all_of(arguments), [](PyObject* value) {
    DType dtype{};
    return nb::handle(value).type().is(devices("DType")) && !parse(value, dtype);
  });
}

void mark_all_on_host(PyObject* result, Placement& placement) {
  if (is_list_or_tuple(result)) {
    for (PyObject* item : items_of(result)) mark_all_on_host(item, placement);
  } else if (PyObject* encoding = encoding_of(result)) {
    mark_all_on_host(encoding, placement);
  } else if (is_native(result) && as_native(result)->value.defined()) {
    placement.mark_on_host(as_native(result)->value.storage());
  }
}

// On the host a move gives its operand back, where PyTorch makes a copy.
nb::object moved(nb::object result, Side side, const Arguments& arguments, Placement& placement) {
  const Side found = side_of(result.ptr());
  if (found == side || !is_tensor(result.ptr())) return result;
  const Tensor* value = tensor_of(result.ptr());
  if (value == nullptr) {
    const nb::handle target = side == Side::Host ? devices("CPU") : placement.device();
    PyObject* const values[] = {result.ptr(), target.ptr()};
    return run_in_pytorch(devices("move"), {values, 2, nullptr}, "a tensor changed its device");
  }
  const bool is_shared =
      value->storage().lent || std::ranges::any_of(all_of(arguments), [&](PyObject* of) {
        return is_native(of) && as_native(of)->value.defined() &&
               &as_native(of)->value.storage() == &value->storage();
      });
  if (is_shared || found == Side::Host) result = wrapped(clone(*value));
  if (side == Side::Host) mark_all_on_host(result.ptr(), placement);
  return result;
}

bool asks_where(const NativeOp* op) {
  constexpr std::string_view kNames[] = {"device", "is_cpu", "is_cuda", "is_mps", "is_xpu"};
  return op != nullptr && std::ranges::find(kNames, op->name) != std::end(kNames);
}

nb::object where_it_is(const NativeOp& op, const Placement& placement) {
  if (op.name == "device") return nb::borrow(placement.device());
  const nb::object type = placement.device().attr(FINEGRAD_NAME("type"));
  return nb::bool_(op.name.substr(3) == nb::borrow<nb::str>(type).c_str());
}

// Whether it concerns the device's own memory or its types, which a host copy cannot stand for.
bool needs_the_device(const NativeOp* op, PyObject* function, const Arguments& arguments) {
  if (is_op(op, "type")) {
    return arguments.count < 2 || !nb::handle(arguments.values[1]).type().is(devices("DType"));
  }
  return op == nullptr && arguments.count > 0 && side_of(arguments.values[0]) == Side::Device &&
         is_true(devices("needs_the_device")(nb::handle(function)));
}

// `x.cuda(...)` as the device that `x.to` would be given; null for another op.
nb::object cuda_device(PyObject* function, const Arguments& arguments) {
  if (!devices("cuda").is(function) || argument(arguments, 3, "memory_format") != nullptr)
    return {};
  PyObject* given = argument(arguments, 1, "device");
  return given == nullptr || given == Py_None ? nb::str("cuda") : nb::borrow(given);
}

class RunningDevice {
 public:
  explicit RunningDevice(nb::handle device) : outer_(std::exchange(running_device, device.ptr())) {}
  RunningDevice(const RunningDevice&) = delete;
  RunningDevice& operator=(const RunningDevice&) = delete;
  ~RunningDevice() { running_device = outer_; }

 private:
  PyObject* outer_;
};

Placement* native_placement() { return may_run_natively() ? current_placement() : nullptr; }

}  // namespace

nb::handle device_of_running_op() { return running_device != nullptr ? running_device : Py_None; }

bool adopt_named_device(const NativeOp* op, PyObject* function, const Arguments& arguments) {
  if (active == nullptr || active->imports.placement) return false;
  PyObject* keyword = argument(arguments, arguments.count, "device");
  if (keyword != nullptr && is_cpu_device(keyword)) return false;
  nb::object name = cuda_device(function, arguments);
  if (const std::optional<size_t> named = device_argument(op, function, arguments))
    name = nb::borrow(arguments.values[*named]);
  if (!name) return false;
  const Quiet quiet;
  return Placement::adopt(devices("resolve")(name));
}

nb::object place_result(nb::object result, const NativeOp* op, PyObject* function,
                        const Arguments& arguments) {
  Placement* placement = native_placement();
  if (placement == nullptr) return result;
  if (const Side asked = side_asked(op, function, arguments, *placement); asked != Side::None)
    return moved(std::move(result), asked, arguments, *placement);
  const Side side = side_of_operands(op, arguments, *placement);
  if (side == Side::Host) mark_all_on_host(result.ptr(), *placement);
  const bool was_held = arguments.count == 1 && asks_where(op) && peek(arguments.values[0]);
  return was_held && side == Side::Device ? where_it_is(*op, *placement) : result;
}

nb::object run_placed(RunOp run, const NativeOp* op, PyObject* function,
                      const Arguments& arguments) {
  const Placement* placement = native_placement();
  if (placement == nullptr)
    return place_result(own(run(op, function, arguments)), op, function, arguments);
  if (needs_the_device(op, function, arguments))
    return run_in_pytorch(function, arguments, "an op needs the device's own tensors");
  if (const nb::object device = cuda_device(function, arguments);
      device && side_named(device, *placement) == Side::Device) {
    PyObject* const values[] = {arguments.values[0], placement->device().ptr()};
    PyObject* to = devices("move").ptr();
    return run_placed(run, find_op(to), to, {values, 2, nullptr});
  }

  Side side = side_asked(op, function, arguments, *placement);
  std::vector<PyObject*> values;
  Arguments given = arguments;
  if (const std::optional<size_t> named = device_argument(op, function, arguments);
      named && side != Side::None && !has_foreign_dtype(arguments)) {
    values.assign(all_of(arguments).begin(), all_of(arguments).end());
    values[*named] = devices("CPU").ptr();
    given.values = values.data();
  }
  if (side == Side::None) side = side_of_operands(op, arguments, *placement);
  const RunningDevice running(side == Side::Device ? placement->device() : nb::handle());
  return place_result(own(run(op, function, given)), op, function, arguments);
}

}  // namespace finegrad::python
