// Runs a call by the first row that takes it, and by PyTorch if none does or the core throws.
#include <sstream>

#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/trace/tracing.h"
#include "native/call/call.h"
#include "native/call/placed_ops.h"
#include "native/ops/lazy_operands.h"
#include "native/ops/native_op.h"
#include "native/tensor/lazy_number.h"
#include "native/tensor/python_api.h"

namespace finegrad::python {
namespace {

bool is_same_handle(const Tensor& a, const Tensor& b) {
  return &a.root() == &b.root() && a.layout() == b.layout() && a.offset() == b.offset() &&
         a.lineage() == b.lineage();
}

void write_back(const Tensor& target, const Tensor& result) {
  if (result.shape() != target.shape() || category(result.dtype()) > category(target.dtype())) {
    fail("a ", name_of(result.dtype()), " result of shape ", result.shape(),
         " does not fit in place; use the form that returns a new tensor");
  }
  assign(target, result);
}

nb::object require_gradient(nb::handle result) {
  if (!is_floating(as_native(result.ptr())->value.dtype())) {
    fail("only a floating-point tensor can require a gradient");
  }
  return result.attr("requires_grad_")();
}

// Applies what the row's trait and its `requires_grad` and `inplace` arguments ask for.
nb::object complete(const Row& row, PyObject* const* values, nb::object result) {
  const auto asked = [&](int place) { return place >= 0 && values[place] == Py_True; };
  if (row.trait == Trait::NamedTuple) return nb::handle(row.named_tuple)(result);
  if (asked(row.requires_grad)) return require_gradient(result);
  const bool in_place = row.trait == Trait::InPlace || asked(row.inplace);
  if (!in_place && row.trait != Trait::MayReturnSelf) return result;
  const Tensor* first = peek(values[0]);
  if (first == nullptr) return result;
  const Tensor& value = as_native(result.ptr())->value;
  if (!is_same_handle(*first, value)) {
    if (!in_place) return result;
    write_back(*first, value);
  }
  return nb::borrow(values[0]);
}

PyObject* run_natively(const NativeOp& op, const Arguments& arguments) {
  if (is_tracing()) [[unlikely]]
    mark_site();
  const Observed observed(op.name);
  Bound bound;
  for (const Row& row : op.rows) {
    PyObject* const* values = arguments.values;
    if (!row.signature.matches_exactly(arguments)) {
      if (!row.signature.bind(arguments, bound)) continue;
      values = bound.values.data();
    }
    if (PyObject* result = row.body.invoke(row.body.function, values)) {
      return complete(row, values, nb::steal(result)).release().ptr();
    }
  }
  return nullptr;
}

void describe_tensors(PyObject* object, std::vector<std::string>& out) {
  constexpr size_t kEnough = 8;
  if (out.size() == kEnough) return;
  if (const Tensor* tensor = peek(object)) {
    std::ostringstream text;
    text << name_of(tensor->dtype()) << ' ' << tensor->shape();
    out.push_back(text.str());
  } else if (is_list_or_tuple(object)) {
    for (PyObject* item : items_of(object)) {
      if (is_tensor(item)) describe_tensors(item, out);
    }
  }
}

// The core's message, led by the op that the user called and followed by its tensors.
std::string describe_failure(const NativeOp& op, const Arguments& arguments, std::string message) {
  if (!message.starts_with(op.name + ":")) message.insert(0, op.name + ": ");
  std::vector<std::string> tensors;
  for (PyObject* value : all_of(arguments)) describe_tensors(value, tensors);
  for (size_t i = 0; i < tensors.size(); ++i) message += (i == 0 ? " (given " : ", ") + tensors[i];
  return tensors.empty() ? message : message + ")";
}

// PyTorch decides whether what the core refused is an error, and of which type.
[[gnu::cold]] PyObject* ask_pytorch(const NativeOp& op, PyObject* function,
                                    const Arguments& arguments, const Error& refusal) {
  try {
    return fall_back(function, arguments).release().ptr();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string message = describe_failure(op, arguments, refusal.what()) +
                                "\nPyTorch: " + nb::str(error.value()).c_str();
    PyErr_SetString(error.type().ptr(), message.c_str());
  } catch (const Error& error) {
    // PyTorch wrote to a copy, and the core refuses to write that back.
    PyErr_SetString(PyExc_RuntimeError, describe_failure(op, arguments, error.what()).c_str());
  }
  // The cause may lie in values, which a replay would not check if the caller carries on.
  refuse_replay(op.name + " raised an exception");
  return nullptr;
}

PyObject* run(const NativeOp* op, PyObject* function, const Arguments& arguments) {
  if (op != nullptr && may_run_natively()) {
    try {
      if (PyObject* result = run_natively(*op, arguments)) return result;
    } catch (const Error& refusal) {
      return ask_pytorch(*op, function, arguments, refusal);
    }
  }
  if (adopt_named_device(op, function, arguments))
    return run_placed(run, op, function, arguments).release().ptr();
  return fall_back(function, arguments).release().ptr();
}

nb::object run_anywhere(const NativeOp* op, PyObject* function, const Arguments& arguments) {
  if (placed_calls != 0) [[unlikely]]
    return run_placed(run, op, function, arguments);
  nb::object result = nb::steal(run(op, function, arguments));
  if (placed_calls != 0 && result) [[unlikely]]
    return place_result(std::move(result), op, function, arguments);
  return result;
}

}  // namespace

PyObject* dispatch(const NativeOp* op, PyObject* function, const Arguments& arguments) noexcept {
  return guarded([&] {
    if (LazyNumbers::exist()) [[unlikely]]
      return run_anywhere(op, function, LazyOperands(op, arguments).arguments());
    return run_anywhere(op, function, arguments);
  });
}

}  // namespace finegrad::python
