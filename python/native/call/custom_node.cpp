#include "native/call/custom_node.h"

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/function.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/pool_vector.h"
#include "native/call/encoded.h"
#include "native/call/fallback.h"
#include "native/call/regions.h"
#include "native/call/state.h"
#include "native/tensor/lazy_number.h"

namespace finegrad::python {
namespace {

// From `finegrad._call.functions`, for as long as the process lasts.
struct Known {
  nb::handle context_type, default_backward, once_code;
};
Known known;

constinit thread_local int64_t node_count = 0;

// -1 if it is not among them.
int position_in(Objects objects, PyObject* object) {
  const auto found = std::ranges::find(objects, object);
  return found == objects.end() ? -1 : static_cast<int>(found - objects.begin());
}

// Removes an attribute that one of the context's methods has set.
nb::object take(nb::handle attributes, nb::handle name) {
  nb::object value = nb::borrow(PyDict_GetItem(attributes.ptr(), name.ptr()));
  if (value) PyDict_DelItem(attributes.ptr(), name.ptr());
  return value;
}

Objects items_or_none(const nb::object& sequence) {
  return sequence && is_list_or_tuple(sequence.ptr()) ? items_of(sequence.ptr()) : Objects();
}

// What went into a function and what came out.
struct Ends {
  Objects inputs;
  Objects outputs;
  PoolVector<Tensor> values;  // of the outputs; undefined for those that get no history
};

// A value that forward left for backward.
struct Kept {
  int saved = -1;    // its position among the node's saved values
  int input = -1;    // the input that it is, if that requires a gradient
  Tensor tensor;     // or a tensor with a history of its own
  nb::object model;  // if it is encoded
  nb::object other;  // or anything else
};

// An attribute of the context that is a tensor, or a list or a tuple with tensors.
struct Attribute {
  nb::object name;
  PyTypeObject* container;  // null for a tensor
  PoolVector<Kept> values;
};

class PythonFunction : public Function {
 public:
  PythonFunction(nb::handle type, nb::object context, Objects inputs, Objects outputs)
      : type_(nb::borrow(type)), context_(std::move(context)), is_traced_(is_tracing()) {
    ++node_count;
    if (Regions::current != nullptr) regions_ = Regions::current->weak_from_this();
    for (PyObject* input : inputs) is_tensor_input_.push_back(is_tensor(input) ? 1 : 0);
    for (PyObject* output : outputs) {
      const Tensor* value = tensor_of(output);
      outputs_.push_back(value ? std::optional(OutputSpec{value->shape(), value->dtype()})
                               : std::nullopt);
    }
  }

  std::string_view name() const override {
    return reinterpret_cast<PyTypeObject*>(type_.ptr())->tp_name;
  }

  // Moves the context's tensors into `saved`, so that this can serve later calls.
  void lift(nb::handle attributes, const Ends& ends, PoolVector<Tensor>& saved) {
    const auto keep_all = [&](Objects objects) {
      PoolVector<Kept> values;
      for (PyObject* object : objects) values.push_back(keep(object, ends, saved));
      return values;
    };
    const nb::object to_save = take(attributes, FINEGRAD_NAME("to_save"));
    for (PyObject* object : items_or_none(to_save)) {
      if (object == Py_None || is_tensor(object)) continue;
      fail<TypeError>("save_for_backward can only save variables, but got ",
                      Py_TYPE(object)->tp_name);
    }
    attributes_.push_back({nb::borrow(FINEGRAD_NAME("saved_tensors")), &PyTuple_Type,
                           keep_all(items_or_none(to_save))});
    take(attributes, FINEGRAD_NAME("saved_for_forward"));
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(attributes.ptr(), &at, &name, &value) != 0;) {
      const bool is_sequence = PyList_CheckExact(value) || PyTuple_CheckExact(value);
      const Objects items = is_sequence ? items_of(value) : Objects(&value, 1);
      if (std::ranges::any_of(items, is_tensor)) {
        attributes_.push_back(
            {nb::borrow(name), is_sequence ? Py_TYPE(value) : nullptr, keep_all(items)});
      } else if (is_traced_) {
        require_constant(value);
      }
    }
    for (const Attribute& attribute : attributes_) take(attributes, attribute.name);
    // Most contexts are now empty, and thousands of them would burden the garbage collector.
    needs_ = nb::getattr(context_, FINEGRAD_NAME("needs_input_grad"));
    if (PyDict_GET_SIZE(attributes.ptr()) == 1 && Py_REFCNT(context_.ptr()) == kOwnReferences)
      context_.reset();
  }

  Tensors backward(const FunctionContext& context) override {
    open_call(*nearest_call());
    // A plan's function runs again, so its backward gets a context that it cannot spoil.
    const nb::object ctx = is_traced_ || !context_ ? new_context() : context_;
    const nb::object attributes = own(PyObject_GenericGetDict(ctx.ptr(), nullptr));
    attributes[FINEGRAD_NAME("needs_input_grad")] = needs_;
    if (is_traced_ && context_) attributes.attr("update")(context_.attr("__dict__"));
    for (const Attribute& attribute : attributes_)
      attributes[attribute.name] = restore(attribute, context);
    PoolVector<nb::object> held = {ctx};
    const bool materialize = is_true(ctx.attr(FINEGRAD_NAME("materialize_grads")));
    for (size_t i = 0; i < outputs_.size(); ++i) held.push_back(gradient(context, i, materialize));
    const nb::object result = run_backward(held);
    for (const Attribute& attribute : attributes_) take(attributes, attribute.name);
    return gradients_from(result.ptr(), context);
  }

 private:
  Kept keep(PyObject* object, const Ends& ends, PoolVector<Tensor>& saved) const {
    Kept kept;
    const Tensor* value = tape_value_of(object);
    if (encoding_of(object) != nullptr) kept.model = nb::borrow(unwrapped(object));
    const int input = position_in(ends.inputs, object);
    const int output = position_in(ends.outputs, object);
    if (value == nullptr) {
      if (is_traced_) require_constant(object);
      kept.other = nb::borrow(object);
    } else if (value->requires_grad() && input < 0 && output < 0) {
      refuse_replay("a custom Function keeps a tensor with a history of its own");
      kept.tensor = *value;
    } else {
      kept.saved = static_cast<int>(saved.size());
      if (value->requires_grad()) kept.input = input;
      saved.push_back(output >= 0 && ends.values[output].defined() ? ends.values[output] : *value);
    }
    return kept;
  }

  void require_constant(PyObject* value) const {
    settle(value);
    if (is_constant(value)) return;
    refuse_replay(std::string(name()) + " keeps a " + Py_TYPE(value)->tp_name + " on its context");
  }

  // In PyTorch a saved input requires a gradient even where the backward pass creates no graph.
  static Tensor restore(const Kept& kept, const FunctionContext& context) {
    if (kept.saved < 0) return kept.tensor;
    const Tensor& value = context.saved[kept.saved];
    if (kept.input < 0 || value.requires_grad()) return value;
    const Edge& edge = context.edges[kept.input];
    if (!edge.node || !(edge.layout == value.layout())) return make_leaf(value);
    return {Root::make(Ref(&value.storage()), edge.node, edge.offset - value.offset()), edge.layout,
            value.offset(), edge.lineage};
  }

  static nb::object restore(const Attribute& attribute, const FunctionContext& context) {
    nb::list values;
    for (const Kept& kept : attribute.values) {
      values.append(kept.other   ? kept.other
                    : kept.model ? make_encoded(restore(kept, context), kept.model)
                                 : wrapped(restore(kept, context)));
    }
    if (attribute.container == nullptr) return values[0];
    return attribute.container == &PyTuple_Type ? own(PyList_AsTuple(values.ptr())) : values;
  }

  // A copy, since backward functions do write to their arguments.
  nb::object gradient(const FunctionContext& context, size_t i, bool materialize) const {
    if (context.grads[i].defined()) return wrapped(clone(context.grads[i]));
    if (!materialize || !outputs_[i]) return nb::none();
    return wrapped(zeros(outputs_[i]->shape, outputs_[i]->dtype));
  }

  nb::object run_backward(std::span<const nb::object> held) const {
    const Regions::Scope regions(regions_.lock());
    const std::shared_ptr<RegionRunner> region =
        modes.grad_enabled ? nullptr : find_region(type_, Regions::Kind::Backward);
    if (!region) return call_backward(held);
    nb::list roots;
    roots.append(type_);
    for (const nb::object& value : held) roots.append(value);
    return region->run(roots, [&] { return call_backward(held); });
  }

  nb::object call_backward(std::span<const nb::object> held) const {
    nb::object function = type_.attr(FINEGRAD_NAME("backward"));
    if (function.is(known.default_backward)) function = type_.attr(FINEGRAD_NAME("vjp"));
    PoolVector<PyObject*> values;
    for (const nb::object& value : held) values.push_back(value.ptr());
    const Arguments arguments{values.data(), values.size(), nullptr};
    if (modes.grad_enabled && PyFunction_Check(function.ptr()) &&
        known.once_code.is(PyFunction_GET_CODE(function.ptr()))) {
      return run_in_pytorch(function, arguments, "a once_differentiable backward creates a graph");
    }
    return call_with(function, arguments);
  }

  Tensors gradients_from(PyObject* result, const FunctionContext& context) const {
    Objects given = spread(result);
    const size_t count = is_tensor_input_.size();
    while (given.size() > count && given.back() == Py_None) given = given.first(given.size() - 1);
    if (given.size() != count) {
      fail("function ", name(), "Backward returned an incorrect number of gradients (expected ",
           count, ", got ", given.size(), ")");
    }
    Tensors gradients(count);
    for (size_t i = 0; i < count; ++i) {
      if (given[i] == Py_None) continue;
      if (is_tensor_input_[i] == 0) {
        fail("function ", name(), "Backward returned a gradient different than None at position ",
             i + 1, ", but the corresponding forward input was not a Variable");
      }
      Tensor gradient = gradient_of(given[i]);
      if (context.needs_grad[i]) gradients[i] = to(gradient, context.edges[i].node->dtype);
    }
    return gradients;
  }

  static constexpr Py_ssize_t kOwnReferences = 2;  // to the context: this one's and `apply`'s

  nb::object type_;
  nb::object needs_;
  nb::object context_;  // null if it holds nothing else
  std::weak_ptr<Regions> regions_;
  bool is_traced_;
  PoolVector<uint8_t> is_tensor_input_;
  PoolVector<std::optional<OutputSpec>> outputs_;
  PoolVector<Attribute> attributes_;
};

PoolVector<Tensor> tensors_of(Objects objects) {
  PoolVector<Tensor> tensors;
  tensors.reserve(objects.size());
  for (PyObject* object : objects) {
    const Tensor* value = tensor_of(object);
    tensors.push_back(value != nullptr ? *value : Tensor());
  }
  return tensors;
}

// The object for one output, given its value with the function's history, if it gets one.
nb::object deliver(PyObject* output, const Tensor& recorded, Objects inputs, Objects dirty) {
  const Tensor* value = tensor_of(output);
  if (value == nullptr) return nb::borrow(output);
  if (contains(dirty, output)) {
    if (recorded.defined() && recorded.requires_grad()) assign(*value, recorded);
    return nb::borrow(output);
  }
  const bool is_new = is_native(output) && as_native(output)->real == nullptr &&
                      !value->requires_grad() && !contains(inputs, output);
  if (!is_new) return wrapped(recorded.defined() ? recorded : detach(*value));
  if (recorded.defined()) as_native(output)->value = recorded;
  return nb::borrow(output);
}

}  // namespace

void load_custom_nodes() {
  const auto find = [](const char* name) { return nb::getattr(pytorch.functions, name).release(); };
  known = {find("Context"), find("DEFAULT_BACKWARD"), find("ONCE_DIFFERENTIABLE")};
}

int64_t custom_nodes_made() { return node_count; }

nb::object new_context() { return known.context_type(); }

nb::object record_custom_call(nb::handle type, const nb::object& context, Objects inputs,
                              PyObject* result, bool is_recorded) {
  const Objects outputs = spread(result);
  const nb::object attributes = own(PyObject_GenericGetDict(context.ptr(), nullptr));
  const nb::object dirty = take(attributes, FINEGRAD_NAME("dirty_tensors"));
  const nb::object constant = take(attributes, FINEGRAD_NAME("non_differentiable"));
  for (PyObject* written : items_or_none(dirty)) {
    if (contains(outputs, written)) continue;
    fail("Some elements marked as dirty during the forward method were not returned as output. ",
         "The inputs that are modified inplace must all be outputs of the Function.");
  }
  Tensors recorded(outputs.size());
  if (is_recorded) {
    auto function = std::allocate_shared<PythonFunction>(PoolAllocator<PythonFunction>(), type,
                                                         context, inputs, outputs);
    Ends ends{inputs, outputs, tensors_of(outputs)};
    for (size_t i = 0; i < outputs.size(); ++i) {
      Tensor& value = ends.values[i];
      if (contains(items_or_none(constant), outputs[i])) value = Tensor();
      // The new values of a written input must not be taken for the input.
      if (value.defined() && contains(items_or_none(dirty), outputs[i]))
        value = clone(detach(value));
    }
    PoolVector<Tensor> saved;
    function->lift(attributes, ends, saved);
    if (is_tracing()) mark_site();
    recorded = record_function(std::move(function), tensors_of(inputs), ends.values, saved);
  }
  if (!PyTuple_Check(result)) return deliver(result, recorded[0], inputs, items_or_none(dirty));
  nb::list delivered;
  for (size_t i = 0; i < outputs.size(); ++i) {
    delivered.append(deliver(outputs[i], recorded[i], inputs, items_or_none(dirty)));
  }
  return own(PyList_AsTuple(delivered.ptr()));
}

}  // namespace finegrad::python
