// An op that PyTorch runs is one node of the tape and one routine of a trace. Neither keeps a graph
// of PyTorch's: the gradient is another such op, which computes the first one again.
#include "native/call/fallback.h"

#include <nanobind/stl/string.h>

#include "finegrad/kernels/arrays.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/function.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/observer.h"
#include "native/call/encoded.h"
#include "native/call/host_routine.h"
#include "native/call/leaks.h"
#include "native/call/members.h"
#include "native/call/placed_ops.h"
#include "native/call/plain_fallback.h"
#include "native/call/state.h"
#include "native/tensor/tally.h"

namespace finegrad::python {
namespace {

nb::handle operations;  // the module `finegrad._call.fallback`

// An object of that module.
class Operation {
 public:
  explicit Operation(const nb::object& object)
      : object_(object), name_(nb::cast<std::string>(object.attr("name"))) {}

  const nb::object& object() const { return object_.get(); }
  std::string_view name() const { return name_; }

 private:
  Held object_;
  std::string name_;
};

class PyTorchRoutine : public HostRoutine {
 public:
  explicit PyTorchRoutine(const nb::object& operation)
      : operation_(operation), has_effects_(is_true(operation.attr("has_effects"))) {}

  std::string_view name() const override { return operation_.name(); }
  bool has_effects() const override { return has_effects_; }
  nb::object operation(size_t /*inputs*/, size_t /*outputs*/) const override {
    return operation_.object();
  }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    run_in_plan(
        [&] { operation_.object().attr("replay")(export_arrays(outputs), export_arrays(inputs)); });
  }

 private:
  Operation operation_;
  bool has_effects_;
};

class PyTorchFunction : public Function {
 public:
  explicit PyTorchFunction(const nb::object& operation) : operation_(operation) {}

  std::string_view name() const override { return operation_.name(); }

  Tensors backward(const FunctionContext& context) override {
    return differentiate_operation(operation_.object(), context);
  }

 private:
  Operation operation_;
};

// `results` are dense torch tensors, of which the last few may be states of random generators.
Tensors record_operation(const nb::object& operation, std::span<const Tensor> inputs,
                         nb::handle results) {
  Tensors values;
  Tensors differentiable;
  {
    const Quiet quiet;
    for (const nb::handle result : results) {
      values.push_back(copy_of(memory_of(result.ptr()).value()));
      const bool has_history = !result.attr(FINEGRAD_NAME("grad_fn")).is_none();
      differentiable.push_back(has_history ? values.back() : Tensor());
    }
  }
  if (is_tracing()) trace_routine(std::make_shared<PyTorchRoutine>(operation), values, inputs);
  if (std::ranges::none_of(differentiable, &Tensor::defined)) return values;
  const Tensors kept = kept_operands(inputs);
  Tensors saved = kept;
  saved.insert(saved.end(), values.end() - nb::cast<int>(operation.attr("state_count")),
               values.end());
  const Tensors recorded =
      record_function(std::make_shared<PyTorchFunction>(operation), kept, differentiable, saved);
  for (size_t i = 0; i < values.size(); ++i) {
    if (differentiable[i].defined()) values[i] = recorded[i];
  }
  return values;
}

// Whether it is a native object that no torch tensor has replaced yet.
bool is_live(PyObject* object) {
  return is_native(object) &&
         (as_native(object)->value.defined() || encoding_of(object) != nullptr);
}

// A dictionary that finds an argument's stand-in under the hash of the tensor itself asks for the
// truth of their comparison, where PyTorch would have stopped at their identity.
bool is_key_comparison(PyObject* function, const Arguments& arguments) {
  static const nb::handle truth = nb::getattr(pytorch.tensor_type, "__bool__").release();
  const Tensor* equal =
      truth.is(function) && active != nullptr ? tensor_of(arguments.values[0]) : nullptr;
  if (equal == nullptr || equal->dtype() != DType::Bool) return false;
  const auto is_key = [&](const Import& import) {
    return as_native(import.object.ptr())->hash != 0 && import.value.shape() == equal->shape();
  };
  if (std::ranges::none_of(active->imports.all(), is_key)) return false;
  const std::vector<bool> values = equal->values<bool>();
  return std::ranges::find(values, false) == values.end();
}

[[gnu::cold]] std::string name_of_function(nb::handle function) {
  return nb::str(nb::getattr(function, "__name__", nb::str("an op of PyTorch's"))).c_str();
}

// One call that finegrad has no op for.
class Fallback {
 public:
  Fallback(PyObject* function, const Arguments& arguments)
      : function_(function), arguments_(arguments) {
    const bool has_inputs = active != nullptr && active->encoded_inputs && is_tracing();
    const nb::object inputs = has_inputs ? active->encoded_inputs : nb::none();
    const Shut shut;
    operation_ = operations.attr("Operation")(nb::handle(function), positional_of(arguments),
                                              keywords_of(arguments), inputs);
    operands_ = operation_.attr("take_operands")();
    name_ = nb::cast<std::string>(operation_.attr("name"));
  }

  // `plain` is the same call, if it may be one.
  nb::object run(const std::optional<PlainCall>& plain) {
    await_hand_over();
    if (active == nullptr && !any_live()) return call_unwrapped(function_, arguments_);
    const bool is_held = nearest_call() != nullptr && may_run_natively() &&
                         std::ranges::all_of(operands(), operand_value_of);
    if (!is_held && has("is_query") && !any_live()) return call_unwrapped(function_, arguments_);
    if (is_held && !has("needs_real_tensors") && !writes_to_mirror()) {
      if (nb::object result = run_on_tape()) {
        if (plain && has("is_plain"))
          plain->learn(nb::getattr(operation_, "name"), {has("has_effects"), has("written")});
        return result;
      }
    }
    count_fallback(nb::str(name_.c_str()));
    const std::string reason = name_ + " ran on PyTorch's own tensors";
    if (any_live() || has("may_change_operands") || nearest_call()->imports.any_written()) {
      return run_in_pytorch(function_, arguments_, reason);
    }
    refuse_replay(reason);
    return call_unwrapped(function_, arguments_);
  }

 private:
  std::span<PyObject* const> operands() const { return items_of(operands_.ptr()); }
  bool has(const char* trait) const { return is_true(operation_.attr(trait)); }
  bool any_live() const { return std::ranges::any_of(operands(), is_live); }
  bool writes_to_mirror() const {
    for (const nb::handle position : operation_.attr("written")) {
      if (mirror_of(operand_value_of(operands()[nb::cast<size_t>(position)])->storage()))
        return true;
    }
    return false;
  }

  // Null, with nothing changed, if the op turns out to need PyTorch's own tensors.
  nb::object run_on_tape() {
    const Busy busy(*nearest_call());
    nb::list models;
    for (PyObject* operand : operands()) {
      inputs_.push_back(*operand_value_of(operand));
      models.append(nb::handle(tensor_of(operand) == nullptr ? unwrapped(operand) : Py_None));
    }
    nb::object outcome;
    const bool is_traced = is_tracing();
    try {
      const InPyTorch in_pytorch;
      const Quiet quiet;
      outcome = operation_.attr("start")(export_inputs(inputs_), models, is_traced,
                                         device_of_running_op());
    } catch (const nb::python_error&) {
      refuse_replay(name_ + " raised an exception");
      throw;
    }
    if (outcome.is_none()) return {};
    if (has("is_counted")) count_fallback(nb::str(name_.c_str()));
    if (!has("can_replay")) refuse_replay(name_ + " gave a result that a plan cannot check");
    if (is_tracing()) mark_site();
    if (has("is_recorded"))
      outputs_ = record_operation(operation_, inputs_, nb::object(outcome.attr("outputs")));
    write_back();
    nb::list tensors;
    for (const nb::handle place : outcome.attr("places")) tensors.append(result_at(place));
    const Shut shut;
    return outcome.attr("assemble")(tensors);
  }

  // PyTorch wrote to copies, which are the first outputs.
  void write_back() {
    // A plan's writes always advance the version.
    const bool is_unversioned = has("writes_unversioned") && !is_tracing();
    size_t next = 0;
    for (const nb::handle position : operation_.attr("written")) {
      const Tensor& target = inputs_[nb::cast<size_t>(position)];
      assign(is_unversioned ? detach(target, Root::Kind::Unversioned) : target, outputs_[next++]);
    }
  }

  nb::object result_at(nb::handle place) {
    const auto kind = nb::cast<std::string>(place.attr("kind"));
    const auto position = nb::cast<size_t>(place.attr("position"));
    if (kind == "operand") return nb::borrow(operands()[position]);
    Tensor value =
        kind == "view" ? view_of(position, nb::getattr(place, "geometry")) : outputs_[position];
    if (kind == "leaf") value = make_mirrored_leaf(value);
    const nb::object model = place.attr("model");
    return model.is_none() ? wrapped(std::move(value)) : make_encoded(std::move(value), model);
  }

  Tensor view_of(size_t position, nb::handle geometry) const {
    // Integers among the other operands may have chosen the view.
    for (size_t i = 0; i < inputs_.size() && is_tracing(); ++i) {
      if (i != position && !is_floating(inputs_[i].dtype())) observe(inputs_[i]);
    }
    Dims sizes;
    Dims strides;
    parse(items_of(geometry.ptr())[0], sizes);
    parse(items_of(geometry.ptr())[1], strides);
    const Tensor& base = inputs_[position];
    return anchored(base, restride(base, sizes, strides, nb::cast<int64_t>(geometry[2])));
  }

  PyObject* function_;
  const Arguments& arguments_;
  nb::object operation_;
  nb::object operands_;  // the tensors among the arguments, each once
  std::string name_;
  Tensors inputs_;
  Tensors outputs_;
};

}  // namespace

nb::list export_inputs(std::span<const Tensor> inputs) {
  if (observer != nullptr) {
    for (const Tensor& input : inputs) observer->touch(input.view(), Observer::Touch::Read);
  }
  nb::list tensors;
  for (const Tensor& input : inputs) {
    tally.fallback_elements += input.numel();
    const nb::object tensor = export_tensor(input);
    if (input.requires_grad()) call_method(tensor, FINEGRAD_NAME("requires_grad_"));
    tensors.append(tensor);
  }
  return tensors;
}

nb::list export_arrays(std::span<const Array> arrays) {
  nb::list tensors;
  for (const Array& array : arrays) tensors.append(export_array(array));
  return tensors;
}

Tensor copy_of(const Memory& memory) {
  const Layout layout = memory.layout->dense ? memory.layout : Layout::dense_like(memory.layout);
  Tensor copy(Root::make(Storage::allocate(memory.dtype, layout->numel)), layout);
  const Array values = memory.array();
  kernels::map(Op::Copy, copy.view().array(), {&values, 1});
  if (const Observed op("copy"); op) op.writes(copy);
  return copy;
}

Tensors kept_operands(std::span<const Tensor> inputs) {
  Tensors kept(inputs.begin(), inputs.end());
  for (Tensor& input : kept) {
    const Node* node = input.root().node.get();
    if (node == nullptr || !node->is_read_only()) input = clone(input);
  }
  return kept;
}

void run_in_plan(const std::function<void()>& work) {
  const nb::gil_scoped_acquire gil;
  const Quiet quiet;
  try {
    work();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(nb::str(error.value()).c_str());
  }
}

void count_fallback(nb::handle name) {
  if (nearest_call() == nullptr) return;
  const nb::dict& counts = nearest_call()->fallbacks;
  PyObject* before = PyDict_GetItem(counts.ptr(), name.ptr());
  counts[name] = before != nullptr ? PyLong_AsLongLong(before) + 1 : 1;
}

Tensors differentiate_operation(const nb::object& operation, const FunctionContext& context) {
  Tensors inputs(context.saved.begin(), context.saved.end());
  nb::list seeded;
  nb::list wanted;
  for (size_t i = 0; i < context.grads.size(); ++i) {
    if (!context.grads[i].defined()) continue;
    seeded.append(i);
    inputs.push_back(context.grads[i]);
  }
  for (size_t i = 0; i < context.needs_grad.size(); ++i) {
    if (context.needs_grad[i]) wanted.append(i);
  }
  nb::object gradient;
  nb::object results;
  {
    const InPyTorch in_pytorch;
    const Quiet quiet;
    gradient = operations.attr("Gradient")(operation, wanted, seeded);
    results = gradient.attr("start")(export_inputs(inputs));
  }
  Tensors gradients(context.needs_grad.size());
  const Tensors found = record_operation(gradient, inputs, results);
  size_t next = 0;
  for (const nb::handle i : gradient.attr("reached"))
    gradients[nb::cast<size_t>(i)] = found[next++];
  return gradients;
}

void load_fallback() { operations = nb::module_::import_("finegrad._call.fallback").release(); }

nb::object fall_back(PyObject* function, const Arguments& arguments) {
  await_hand_over();
  if (nb::object result = run_member(function, arguments)) return result;
  const auto is_plain = [](PyObject* value) {
    return is_native(value) ? !is_live(value) : !is_container(value) && !PySlice_Check(value);
  };
  if (active == nullptr && std::ranges::all_of(all_of(arguments), is_plain))
    return call_unwrapped(function, arguments);
  if (is_key_comparison(function, arguments)) return nb::bool_(true);
  const Observed op(observer != nullptr ? name_of_function(function) : "");
  std::optional<PlainCall> plain =
      active != nullptr ? PlainCall::of(function, arguments) : std::nullopt;
  if (nb::object result = plain ? plain->run() : nb::object()) return result;
  if (plain) plain->inputs.clear();
  return Fallback(function, arguments).run(plain);
}

nb::object call_unwrapped(nb::handle function, const Arguments& arguments) {
  std::vector<PyObject*> values;
  for (PyObject* value : all_of(arguments)) {
    unwrap_items(value);
    values.push_back(unwrapped(value));
  }
  const InPyTorch in_pytorch;
  nb::object result = call_with(function, {values.data(), arguments.count, arguments.keywords});
  const auto same = std::ranges::find(values, result.ptr());
  return same == values.end() ? result : nb::borrow(arguments.values[same - values.begin()]);
}

nb::object run_in_pytorch(nb::handle function, const Arguments& arguments,
                          std::string_view reason) {
  hand_over_for(reason, all_of(arguments));
  return call_unwrapped(function, arguments);
}

Tensor gradient_of(PyObject* object) {
  if (const Tensor* value = tensor_of(object)) return *value;
  if (!is_tensor(object)) {
    fail("expected a gradient to be a Tensor or None, got ", Py_TYPE(object)->tp_name);
  }
  const nb::object plain = run_in_pytorch(nb::getattr(pytorch.module, "plain_gradient"),
                                          {&object, 1, nullptr}, "a gradient has another dtype");
  const Tensor* value = tensor_of(plain.ptr());
  if (value == nullptr)
    fail("expected a gradient on the CPU with at most ", kMaxRank, " dimensions");
  return *value;
}

bool is_constant(nb::handle value) {
  const Shut shut;
  return is_true(operations.attr("is_constant")(value));
}

}  // namespace finegrad::python
