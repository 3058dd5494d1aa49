// Each member settles the usual cases on the tape. For the rest, errors included, it gives null and
// PyTorch runs the member on its own tensors.
#include "native/call/members.h"

#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "native/call/encoded.h"
#include "native/call/fallback.h"
#include "native/call/state.h"
#include "native/call/sweeps.h"

namespace finegrad::python {
namespace {

using Member = nb::object (*)(nb::handle function, const Arguments& arguments);

struct Row {
  const char* name;  // its key in `finegrad._call.members.MEMBERS`
  Member run;
};

nb::handle positions;  // callable to position in the table

// The tensor of an object that the body made; null for an import or a torch tensor.
Tensor* inner_tensor(PyObject* object) {
  return is_native(object) && as_native(object)->real == nullptr ? &as_native(object)->value
                                                                 : nullptr;
}

// Whether the torch tensor behind it is up to date with the tape.
bool is_settled(PyObject* object) {
  if (inner_tensor(object) != nullptr) return false;
  const State* state = nearest_call();
  return state == nullptr || !state->imports.any_written();
}

Leaf* inner_leaf(PyObject* object) {
  const Tensor* value = inner_tensor(object);
  return value != nullptr && is_inner_leaf(*value) ? as_leaf(value->root().node.get()) : nullptr;
}

// A tensor that the body computed from one that requires a gradient.
const Tensor* inner_result(PyObject* object) {
  const Tensor* value = inner_tensor(object);
  return value != nullptr && value->requires_grad() && !is_inner_leaf(*value) ? value : nullptr;
}

nb::object get_grad(nb::handle function, const Arguments& arguments) {
  PyObject* self = arguments.values[0];
  if (const Leaf* leaf = inner_leaf(self)) return wrapped_or_none(leaf->grad);
  if (inner_tensor(self) != nullptr) return nb::none();
  refuse_replay("it reads the .grad of a tensor from outside");
  return call_unwrapped(function, arguments);
}

nb::object set_grad(nb::handle function, const Arguments& arguments) {
  PyObject* self = arguments.values[0];
  PyObject* given = arguments.values[1];
  if (inner_tensor(self) == nullptr && !is_native(given)) {
    refuse_replay("it sets the .grad of a tensor from outside");
    return call_unwrapped(function, arguments);
  }
  Leaf* leaf = inner_leaf(self);
  if (leaf == nullptr) return {};
  const Tensor& value = *inner_tensor(self);
  const Tensor* gradient = tensor_of(given);
  const bool fits = gradient != nullptr && gradient->shape() == value.shape() &&
                    gradient->dtype() == value.dtype() && given != self;
  if (given != Py_None && !fits) return {};
  leaf->grad = fits ? *gradient : Tensor();
  return nb::none();
}

nb::object get_grad_fn(nb::handle function, const Arguments& arguments) {
  PyObject* self = arguments.values[0];
  if (inner_tensor(self) != nullptr) return inner_result(self) ? nb::object() : nb::none();
  if (!is_settled(self)) return {};
  nb::object node = call_unwrapped(function, arguments);
  if (!node.is_none()) refuse_replay("it reads a grad_fn");
  return node;
}

nb::object get_is_leaf(nb::handle function, const Arguments& arguments) {
  PyObject* self = arguments.values[0];
  if (inner_tensor(self) != nullptr) return nb::bool_(inner_result(self) == nullptr);
  return is_settled(self) ? call_unwrapped(function, arguments) : nb::object();
}

nb::object get_data(nb::handle /*function*/, const Arguments& arguments) {
  const Tensor* value = tensor_of(arguments.values[0]);
  return value == nullptr ? nb::object() : wrapped(detach(*value, Root::Kind::Unversioned));
}

nb::object require_grad(nb::handle /*function*/, const Arguments& arguments) {
  PyObject* self = arguments.values[0];
  PyObject* given = argument(arguments, 1, "requires_grad");
  if (given == nullptr && all_of(arguments).size() == 1) given = Py_True;
  const Tensor* value = tensor_of(self);
  if (value == nullptr || (given != Py_True && given != Py_False)) return {};
  const bool wanted = given == Py_True;
  if (value->requires_grad() == wanted) return nb::borrow(self);
  Tensor* inner = inner_tensor(self);
  if (inner == nullptr || !is_floating(inner->dtype()) || inner_result(self) != nullptr) return {};
  *inner = wanted ? make_mirrored_leaf(*inner) : detach(*inner);
  return nb::borrow(self);
}

nb::object set_requires_grad(nb::handle function, const Arguments& arguments) {
  // Unlike the method, the property may be set only on a leaf.
  if (inner_result(arguments.values[0]) != nullptr) return {};
  return require_grad(function, arguments) ? nb::none() : nb::object();
}

// PyTorch gives a view a new history whenever its base is written, and its hooks stay behind.
nb::object register_hook(nb::handle /*function*/, const Arguments& arguments) {
  const nb::handle self = arguments.values[0];
  const Tensor* value = inner_result(self.ptr());
  PyObject* given = argument(arguments, 1, "hook");
  if (value == nullptr || given == nullptr || value->lineage()) return {};
  const auto run = [hook = nb::borrow(given)](const Tensor& gradient) {
    State& state = *nearest_call();
    open_call(state);
    state.holders.push_back(hook);
    const nb::object passed = wrapped(clone(gradient));
    const nb::object result = hook(passed);
    return gradient_of(result.is_none() ? passed.ptr() : result.ptr());
  };
  const std::function<void()> remove = add_hook(*value, run);
  return pytorch.members.attr("HookHandle")(self, nb::handle(given), value->root().node->order,
                                            nb::cpp_function([remove] { remove(); }));
}

// A computed tensor's gradient is retained by PyTorch, which follows it through writes.
nb::object retain_grad(nb::handle /*function*/, const Arguments& arguments) {
  return inner_leaf(arguments.values[0]) != nullptr ? nb::none() : nb::object();
}

nb::object get_retains_grad(nb::handle /*function*/, const Arguments& arguments) {
  return inner_tensor(arguments.values[0]) == nullptr ? nb::object() : nb::bool_(false);
}

// `repr` and `format`, which show whether a tensor has a history.
nb::object describe(nb::handle function, const Arguments& arguments) {
  PyObject* self = arguments.values[0];
  const Tensor* value = tensor_of(self);
  if (value != nullptr) observe(*value);
  const Tensor* inner = inner_tensor(self);
  if (inner == nullptr)
    return is_settled(self) ? call_unwrapped(function, arguments) : nb::object();
  nb::object shown;
  {
    const Quiet quiet;
    shown = pytorch.members.attr("look_alike")(export_tensor(*inner), inner->requires_grad(),
                                               inner_result(self) != nullptr);
  }
  std::vector<PyObject*> values(all_of(arguments).begin(), all_of(arguments).end());
  values[0] = shown.ptr();
  return call_unwrapped(function, {values.data(), arguments.count, arguments.keywords});
}

// Memory that finegrad lent to PyTorch cannot grow, so a tensor that must moves out of it first.
nb::object resize(nb::handle function, const Arguments& arguments) {
  hand_over_for("it resizes a tensor", all_of(arguments));
  const nb::object make_room = pytorch.members.attr("make_room")(function);
  call_unwrapped(make_room, arguments);
  return {};
}

constexpr Row kRows[] = {
    {"resize_", resize},
    {"resize_as_", resize},
    {"repr", describe},
    {"format", describe},
    {"grad", get_grad},
    {"grad=", set_grad},
    {"grad_fn", get_grad_fn},
    {"is_leaf", get_is_leaf},
    {"data", get_data},
    {"requires_grad_", require_grad},
    {"requires_grad=", set_requires_grad},
    {"register_hook", register_hook},
    {"retain_grad", retain_grad},
    {"retains_grad", get_retains_grad},
    {"backward", tensor_backward},
    {"autograd.backward", autograd_backward},
    {"autograd.grad", autograd_grad},
};

}  // namespace

void load_members() {
  const nb::object callables = pytorch.members.attr("MEMBERS");
  positions = nb::dict().release();
  for (size_t i = 0; i < std::size(kRows); ++i) positions[callables[kRows[i].name]] = i;
}

nb::object run_member(PyObject* function, const Arguments& arguments) {
  PyObject* position = PyDict_GetItem(positions.ptr(), function);
  if (position == nullptr || arguments.count == 0) return {};
  const Row& row = kRows[PyLong_AsSize_t(position)];
  if (is_tracing()) mark_site();
  if (may_run_natively() && std::ranges::none_of(all_of(arguments), encoding_of)) {
    if (nb::object result = row.run(function, arguments)) return result;
  }
  return run_in_pytorch(function, arguments,
                        std::string(row.name) + " ran on PyTorch's own tensors");
}

bool is_inner_leaf(const Tensor& value) {
  const Node* node = value.root().node.get();
  return node != nullptr && node->is_leaf() && !value.lineage() && source_of(node) == nullptr;
}

}  // namespace finegrad::python
