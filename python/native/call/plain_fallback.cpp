#include "native/call/plain_fallback.h"

#include <unordered_map>

#include "finegrad/ops/create.h"
#include "finegrad/ops/write.h"
#include "native/call/placed_ops.h"
#include "native/call/plain_op.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

constexpr size_t kMostKinds = 4096;
constexpr int kDeepestConstant = 3;

struct Kind {
  nb::object function;  // keeps its address from being reused
  nb::object name;
  Manner manner;
  std::shared_ptr<const PlainOp> last = {};  // calls with the same constants share it, and batch
};
// The GIL guards it, and it outlives the interpreter.
auto& kinds = *new std::unordered_map<uint64_t, Kind>;

uint64_t address(const void* object) { return reinterpret_cast<uintptr_t>(object); }

// Of a number only 0 and 1 count, as a probability or a length may make an op do nothing.
bool add_constant(PyObject* value, uint64_t& hash, int depth = kDeepestConstant) {
  static const nb::handle plain_types = nb::getattr(pytorch.module, "PLAIN_CONSTANTS").release();
  PyTypeObject* type = Py_TYPE(value);
  hash = hash_mix(hash, address(type));
  if (type == &PyFloat_Type) {
    const double number = PyFloat_AS_DOUBLE(value);
    hash = hash_mix(hash, number == 0 ? 0 : number == 1 ? 1 : 2);
  } else if (int64_t number = 0; type == &PyLong_Type && parse_long(value, number)) {
    hash = hash_mix(hash, std::clamp<int64_t>(number, -1, 2));
  } else if (PySequence_Contains(plain_types.ptr(), nb::handle(type).ptr()) != 1) {
    return false;
  } else if (is_list_or_tuple(value)) {
    hash = hash_mix(hash, Py_SIZE(value));
    return depth > 0 && std::ranges::all_of(items_of(value), [&](PyObject* item) {
             return add_constant(item, hash, depth - 1);
           });
  } else {
    hash = hash_mix(hash, PyObject_Hash(value));
  }
  return true;
}

bool add_tensor(PyObject* value, PlainCall& call) {
  const Tensor* tensor = tensor_of(value);
  if (tensor == nullptr) return false;
  const LayoutData& layout = *call.inputs.emplace_back(*tensor).layout();
  for (const int fact : {static_cast<int>(tensor->dtype()), layout.rank(), int{layout.dense},
                         int{layout.contiguous}, int{tensor->requires_grad()}}) {
    call.kind = hash_mix(call.kind + 1, fact);
  }
  return true;
}

bool add_argument(PyObject* value, PlainCall& call) {
  if (is_tensor(value)) return add_tensor(value, call);
  if (!is_tensor_list(value)) return add_constant(value, call.kind);
  call.kind = hash_mix(call.kind, Py_SIZE(value));
  return std::ranges::all_of(items_of(value),
                             [&](PyObject* item) { return add_tensor(item, call); });
}

bool has_layout_of(const Tensor& copy, const Tensor& original) {
  return copy.layout() == Layout::dense_like(Layout(original.shape(), original.strides()));
}

// Copies of a result's tensors, and which of those have a history. None if any is not new.
struct Results {
  Tensors values, differentiable;

  bool take(PyObject* result, std::span<const Tensor> inputs) {
    for (PyObject* real : tensors_in(result)) {
      const std::optional<Memory> memory = memory_of(real);
      const auto shares = [&](const Tensor& x) {
        return x.view().array().overlaps(memory->array());
      };
      if (!memory || std::ranges::any_of(inputs, shares)) return false;
      values.push_back(copy_of(*memory));
      const bool has_history = nb::getattr(real, FINEGRAD_NAME("requires_grad")).is(Py_True);
      differentiable.push_back(has_history ? values.back() : Tensor());
    }
    return true;
  }

  nb::object shaped_like(nb::handle result) {
    if (!is_list_or_tuple(result.ptr())) return wrapped(std::move(values[0]));
    nb::list items;
    for (Tensor& value : values) items.append(wrapped(std::move(value)));
    return result.type()(items);
  }
};

}  // namespace

std::optional<PlainCall> PlainCall::of(PyObject* function, const Arguments& arguments) {
  // Other callables may be made anew for each call.
  if (!PyCFunction_Check(function) && !PyFunction_Check(function) &&
      !Py_IS_TYPE(function, &PyMethodDescr_Type)) {
    return std::nullopt;
  }
  PlainCall call{function, arguments};
  call.kind = hash_mix(address(function),
                       (modes.grad_enabled ? 1 : 0) + (device_of_running_op().is_none() ? 0 : 2));
  if (arguments.keywords != nullptr) add_constant(arguments.keywords, call.kind);
  for (PyObject* value : all_of(arguments)) {
    if (!add_argument(value, call)) return std::nullopt;
  }
  return call;
}

void PlainCall::learn(nb::handle name, Manner manner) const {
  if (kinds.size() == kMostKinds) kinds.clear();
  kinds.try_emplace(kind, Kind{nb::borrow(function), nb::borrow(name), manner});
}

nb::object PlainCall::run() {
  const auto found = kinds.find(kind);
  if (found == kinds.end()) return {};
  Kind& known = found->second;
  if (!known.last || !known.last->has_constants_of(arguments))
    known.last = std::make_shared<PlainOp>(*this, nb::str(known.name).c_str(), known.manner);
  // PyTorch releases the GIL, and another thread may then change the table.
  const std::shared_ptr<const PlainOp> op = known.last;
  const nb::object name = known.name;

  const Tensor target = op->in_place() ? inputs[0] : Tensor();
  if (target.defined() && mirror_of(target.storage()) != nullptr) return {};
  const Busy busy(*nearest_call());
  if (is_tracing()) mark_site();
  const bool records = modes.grad_enabled && std::ranges::any_of(inputs, &Tensor::requires_grad);
  if (records) inputs = kept_operands(inputs);
  nb::list operands;
  nb::object result;
  Results results;
  try {
    const InPyTorch in_pytorch;
    const Quiet quiet;
    operands = export_inputs(inputs);
    result = op->call(operands);
    // A random op has no view to give, and must not run twice.
    if (!results.take(result.ptr(), inputs)) return op->has_effects() ? result : nb::object();
    // An op such as `squeeze_` changes nothing for some shapes.
    if (target.defined() && !op->has_effects() && !has_layout_of(results.values[0], target))
      return {};
  } catch (const nb::python_error&) {
    refuse_replay(std::string(op->name()) + " raised an exception");
    throw;
  }
  count_fallback(name);
  trace_routine(op, results.values, inputs);
  if (std::ranges::any_of(results.differentiable, &Tensor::defined)) {
    const nb::object graph = is_tracing() ? nb::object() : nb::make_tuple(operands, result);
    const Tensors recorded =
        record_function(op->derivative(inputs, graph), inputs, results.differentiable, inputs);
    for (size_t i = 0; i < recorded.size(); ++i) {
      if (recorded[i].defined()) results.values[i] = recorded[i];
    }
  }
  if (!target.defined()) return results.shaped_like(result);
  assign(target, results.values[0]);
  return nb::borrow(arguments.values[0]);
}

}  // namespace finegrad::python
