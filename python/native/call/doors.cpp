// Every swap, and the `__torch_function__` handlers that catch what no swap does.
//
// A swap is for the whole process, so each door leads to its original on threads without an active
// call. Where it can, a swap changes a pointer inside PyTorch's own object: that keeps the object's
// identity and the interpreter's caches, and also catches aliases made earlier. The rest replace a
// dictionary's entry.
#include "native/call/doors.h"

#include <deque>

#include "native/call/apply_door.h"
#include "native/call/constructors.h"
#include "native/call/custom_function.h"
#include "native/call/fallback.h"
#include "native/call/module_calls.h"
#include "native/call/state.h"
#include "native/call/swaps.h"
#include "native/ops/identity_map.h"

namespace finegrad::python {
namespace {

struct Builtin {
  vectorcallfunc original;  // null if it has only `tp_call`
  const NativeOp* op;
};

struct Doors {
  std::deque<EntrySwap> entries;
  std::vector<PointerSwap> pointers;
  IdentityMap<Builtin> builtins;
  PyMappingMethods subscripts{};
  nb::object mode, push_mode, pop_mode, get_item, set_item;
  nb::object stand_ins, composites, redispatch;
  nb::object compiler;
  std::optional<ApplyDoor> apply;
  bool has_compiler = false;
  int depth = 0;
};
Doors& doors = *new Doors;  // outlives the interpreter

// The handlers of `__torch_function__`: (self, function, types, args, kwargs).

template <class F>
nb::object with_intercepted(const Arguments& arguments, const F& f) {
  PyObject* args = argument(arguments, 3, "args");
  const nb::object items = args == nullptr ? nb::tuple() : own(PySequence_Tuple(args));
  if (arguments.count < 2) fail<TypeError>("__torch_function__: expected a function to run");
  return with_arguments(items.ptr(), argument(arguments, 4, "kwargs"),
                        [&](const Arguments& inner) { return f(arguments.values[1], inner); });
}

// A thread without a call runs ops on torch tensors alone unseen, so a torch tensor that it may
// use must have its writes' history already.
void settle_writes() {
  const State* state = nearest_call();
  if (state != nullptr && state->imports.any_recorded())
    hand_over_for("it writes to a tensor that another thread may use");
}

nb::object intercept_tensor(nb::handle /*original*/, const Arguments& arguments) {
  return with_intercepted(arguments, [](PyObject* function, const Arguments& inner) {
    nb::object result = route(function, inner);
    if (own_call() == nullptr && inner.count > 0 && is_real(inner.values[0])) settle_writes();
    return result;
  });
}

nb::object start_work(nb::handle original, const Arguments& arguments) {
  if (active != nullptr) settle_writes();
  return call_with(original, arguments);
}

nb::object intercept_mode(nb::handle /*original*/, const Arguments& arguments) {
  return with_intercepted(arguments, [](PyObject* function, const Arguments& inner) {
    return active != nullptr ? route(function, inner) : call_with(function, inner);
  });
}

// PyTorch's functions in Python call this as (function, relevant_args, *args, **kwargs).
nb::object handle_function(nb::handle original, const Arguments& arguments) {
  if (active == nullptr || arguments.count < 2) return call_with(original, arguments);
  PyObject* function = arguments.values[0];
  const Arguments own_arguments = without_first(arguments, 2);
  const std::span<PyObject* const> composites = items_of(doors.composites.ptr());
  if (std::ranges::find(composites, function) == composites.end()) {
    return route(function, own_arguments);
  }
  return doors.redispatch(nb::handle(function), nb::tuple(), positional_of(own_arguments),
                          keywords_of(own_arguments));
}

// For one that takes no tensor, and so looks for no `__torch_function__`.
nb::object route_function(nb::handle original, const Arguments& arguments) {
  return active != nullptr ? route(original.ptr(), arguments) : call_with(original, arguments);
}

// PyTorch's functions and methods in C++.

PyObject* call_original(PyObject* self, const Builtin& builtin, const Arguments& arguments) {
  if (builtin.original != nullptr) {
    return builtin.original(self, arguments.values, arguments.count, arguments.keywords);
  }
  return guarded([&] {
    const nb::object keywords = arguments.keywords ? keywords_of(arguments) : nb::object();
    return own(PyCFunction_Type.tp_call(self, positional_of(arguments).ptr(), keywords.ptr()));
  });
}

PyObject* call_builtin(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  const Arguments arguments = vector_arguments(values, count, keywords);
  const Builtin& builtin = *doors.builtins.find(self);
  // PyTorch refuses a native object as `self` before it looks for `__torch_function__`.
  const bool is_ours = active != nullptr || (arguments.count > 0 && is_native(values[0]));
  return is_ours ? dispatch(builtin.op, self, arguments) : call_original(self, builtin, arguments);
}

PyObject* get_grad_mode(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  if (active != nullptr) return Py_NewRef(modes.grad_enabled ? Py_True : Py_False);
  return call_original(self, *doors.builtins.find(self), vector_arguments(values, count, keywords));
}

PyObject* set_grad_mode(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  const Arguments arguments = vector_arguments(values, count, keywords);
  const Shut shut;
  const bool is_unchanged =
      arguments.count == 1 &&
      nb::steal(PyObject_CallNoArgs(pytorch.is_grad_enabled.ptr())).is(values[0]);
  PyObject* result = is_unchanged ? Py_NewRef(Py_None)
                                  : call_original(self, *doors.builtins.find(self), arguments);
  if (result != nullptr && (shut.was_active() || own_call() == nullptr)) {
    modes.grad_enabled = values[0] == Py_True;
  }
  return result;
}

PyObject* get_subscript(PyObject* self, PyObject* key) {
  if (active == nullptr) return doors.subscripts.mp_subscript(self, key);
  PyObject* const values[] = {self, key};
  return guarded([&] { return route(doors.get_item.ptr(), {values, 2, nullptr}); });
}

int set_subscript(PyObject* self, PyObject* key, PyObject* value) {
  if (active == nullptr || value == nullptr) {
    return doors.subscripts.mp_ass_subscript(self, key, value);
  }
  PyObject* const values[] = {self, key, value};
  const auto write = [&] { return route(doors.set_item.ptr(), {values, 3, nullptr}); };
  return nb::steal(guarded(write)) ? 0 : -1;
}

// A native object answers for the torch tensor that it stands for, or for one of its dtype.
nb::object is_instance(nb::handle original, const Arguments& arguments) {
  if (arguments.count != 2 || arguments.keywords != nullptr) return call_with(original, arguments);
  if (is_native(arguments.values[0])) await_hand_over();
  PyObject* values[] = {unwrapped(arguments.values[0]), arguments.values[1]};
  if (values[1] == reinterpret_cast<PyObject*>(native_tensor_type))
    values[1] = pytorch.tensor_type.ptr();
  if (is_native(values[0])) {
    // A class such as `nn.Buffer` knows its instances by an attribute.
    if (as_native(values[0])->dict != nullptr && is_true(call_with(original, arguments))) {
      return nb::borrow(Py_True);
    }
    values[0] =
        items_of(doors.stand_ins.ptr())[static_cast<int>(as_native(values[0])->value.dtype())];
  }
  return call_with(original, {values, 2, nullptr});
}

// What only PyTorch implements.

nb::object leave_to_pytorch(nb::handle original, const Arguments& arguments) {
  if (active == nullptr && !has_native(arguments)) return call_unwrapped(original, arguments);
  return run_in_pytorch(
      original, arguments,
      std::string(nb::str(original.attr("__name__")).c_str()) + " ran in PyTorch");
}

constexpr std::string_view kOtherMode = "it enters a mode that only PyTorch implements";

// After a change of PyTorch's modes, finegrad follows it, or stands back until it is undone.
nb::object follow_modes(nb::handle original, const Arguments& arguments) {
  State* state = own_call();
  const bool is_body = state == nullptr || (state->open && (active != nullptr || state->passive));
  if (!is_body || doors.depth == 0) return call_with(original, arguments);
  nb::object result;
  bool passive = false;
  {
    const Shut shut;
    if (shut.was_active()) pytorch.set_grad_enabled(modes.grad_enabled);
    result = call_with(original, arguments);
    passive = !adopt_modes() || is_true(pytorch.modes.attr("needs_pytorch")());
  }
  // A thread without a call may have nothing to do with the bodies that are running.
  if (state == nullptr) {
    forget_modes();
    return result;
  }
  if (passive && !state->passive) hand_over_for(kOtherMode);
  state->passive = passive;
  active = passive ? nullptr : state;
  return result;
}

// For a mode that would also apply to the tensors being handed over.
nb::object enter_mode(nb::handle original, const Arguments& arguments) {
  if (active != nullptr && active->open) hand_over_for(kOtherMode);
  return follow_modes(original, arguments);
}

// Skips a step that PyTorch's C++ would refuse for native objects.
nb::object unless_native(nb::handle original, const Arguments& arguments) {
  const bool holds_native = arguments.count == 1 && is_list_or_tuple(arguments.values[0]) &&
                            std::ranges::any_of(items_of(arguments.values[0]), is_native);
  return holds_native ? nb::borrow(arguments.values[0]) : call_with(original, arguments);
}

// Keeps an alias of `Function.apply` from finding defaults by `inspect`, which no guard can follow.
// The door at which it ends finds them.
nb::object has_setup(nb::handle original, const Arguments& arguments) {
  return active != nullptr ? nb::borrow(Py_False) : call_with(original, arguments);
}

// Compiled code could not take native objects, so a body runs the function that was compiled.
nb::object choose_compiler(nb::handle original, const Arguments& arguments) {
  return own_call() != nullptr && own_call()->open ? nb::none() : call_with(original, arguments);
}

// `torch.cond` and its like need the compiler to see the tensors that their functions close over.
nb::object run_control_flow(nb::handle original, const Arguments& arguments) {
  const bool is_body = own_call() != nullptr && own_call()->open;
  return call_with(is_body ? nb::getattr(pytorch.doors, "run_control_flow") : original, arguments);
}

// PyTorch loads its compiler only on first use.
void find_compiler() {
  if (doors.has_compiler) return;
  const nb::handle module =
      PyDict_GetItem(PyImport_GetModuleDict(), items_of(doors.compiler.ptr())[0]);
  const nb::object name = doors.compiler[1];
  doors.has_compiler = module && nb::hasattr(module, name);
  if (doors.has_compiler) doors.entries.emplace_back(module, name, choose_compiler);
}

void swap_in() {
  if (doors.depth++ > 0) return;
  find_compiler();
  doors.apply.emplace();
  for (const PointerSwap& swap : doors.pointers) *swap.place = swap.replacement;
  for (EntrySwap& swap : doors.entries) swap.swap_in();
}

void swap_out() {
  if (--doors.depth > 0) return;
  for (const PointerSwap& swap : doors.pointers) {
    if (*swap.place == swap.replacement) *swap.place = swap.replaced;
  }
  for (EntrySwap& swap : doors.entries) swap.swap_out();
  doors.apply.reset();
  restore_module_lookups();
}

// A module that a body loads may keep what it finds, so it finds the originals, unless another
// thread could be relying on the swaps.
nb::object load_module(nb::handle original, const Arguments& arguments) {
  const InPyTorch in_pytorch;
  PyThreadState* first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  if (doors.depth == 0 || PyThreadState_Next(first) != nullptr)
    return call_with(original, arguments);
  swap_out();
  const nb::object module = nb::steal(guarded([&] { return call_with(original, arguments); }));
  {
    const nb::error_scope pending;
    swap_in();
  }
  return own(Py_XNewRef(module.ptr()));
}

void add_entries(const char* list, Handler handler) {
  for (const nb::handle entry : nb::getattr(pytorch.doors, list)) {
    nb::getattr(entry[0], entry[1]);  // raises if this PyTorch lacks it
    doors.entries.emplace_back(nb::object(entry[0]), nb::object(entry[1]), handler);
  }
}

void add_builtin(nb::handle function, vectorcallfunc replacement) {
  PyObject* object = function.ptr();
  vectorcallfunc* place = nullptr;
  if (PyCFunction_CheckExact(object))
    place = &reinterpret_cast<PyCFunctionObject*>(object)->vectorcall;
  if (Py_IS_TYPE(object, &PyMethodDescr_Type)) {
    place = &reinterpret_cast<PyMethodDescrObject*>(object)->vectorcall;
  }
  if (place == nullptr || doors.builtins.find(object) != nullptr) return;
  doors.builtins.add(object, {*place, find_op(object)});
  function.inc_ref();
  doors.pointers.push_back(pointer_swap(*place, replacement));
}

nb::object find(const char* name) { return nb::getattr(pytorch.doors, name); }

// For a function in Python that is called from C, as a special method is.
template <Handler kHandler>
void add_function(nb::handle function) {
  require_swappable(function, &PyFunction_Type);
  static const nb::handle original = find("copy_function")(function).release();
  const vectorcallfunc replacement = [](PyObject*, PyObject* const* values, size_t count,
                                        PyObject* keywords) {
    return guarded([&] { return kHandler(original, vector_arguments(values, count, keywords)); });
  };
  doors.pointers.push_back(
      pointer_swap(reinterpret_cast<PyFunctionObject*>(function.ptr())->vectorcall, replacement));
}

void load_pointer_swaps() {
  add_function<call_module>(find("module_call"));
  add_function<set_module_attribute>(find("module_setattr"));
  add_function<leave_to_pytorch>(find("new_parameter"));
  if (const nb::object apply = find("function_apply"); Py_IS_TYPE(apply.ptr(), &PyClassMethod_Type))
    doors.pointers.push_back(class_method_swap(apply, apply_function));
  add_builtin(pytorch.is_grad_enabled, get_grad_mode);
  add_builtin(pytorch.set_grad_enabled, set_grad_mode);
  for (const EntryPoint& entry : entry_points()) {
    add_builtin(nb::getattr(entry.module, entry.name), call_builtin);
  }
  for (const nb::handle method : find("TENSOR_METHODS")) add_builtin(method, call_builtin);
  doors.subscripts = *as_type(pytorch.tensor_type)->tp_as_mapping;
  for (const nb::handle type : {pytorch.tensor_type, pytorch.parameter_type}) {
    PyMappingMethods& slots = *as_type(type)->tp_as_mapping;
    doors.pointers.push_back(pointer_swap(slots.mp_subscript, get_subscript));
    doors.pointers.push_back(pointer_swap(slots.mp_ass_subscript, set_subscript));
  }
  add_constructor_swaps(doors.pointers);
}

}  // namespace

void load_doors() {
  doors.mode = pytorch.modes.attr("make_mode")(make_door(intercept_mode));
  doors.push_mode = pytorch.modes.attr("push_mode");
  doors.pop_mode = pytorch.modes.attr("pop_mode");
  doors.get_item = pytorch.tensor_type.attr("__getitem__");
  doors.set_item = pytorch.tensor_type.attr("__setitem__");
  doors.stand_ins = find("STAND_INS");
  doors.composites = find("COMPOSITES");
  doors.redispatch = find("redispatch");
  doors.compiler = find("COMPILER_CHOICE");
  load_apply_door();
  doors.entries.emplace_back(nb::module_::import_("torch"), nb::str("broadcast_shapes"),
                             route_function);
  load_module_calls();
  load_pointer_swaps();
  add_entries("ISINSTANCE", is_instance);
  add_entries("TORCH_FUNCTION_HANDLERS", handle_function);

  add_entries("WRAPPER_CHECKS", unless_native);
  add_entries("SETUP_CHECKS", has_setup);
  add_entries("MODULE_LOADER", load_module);
  add_entries("THREAD_STARTS", start_work);
  add_entries("MODE_ENTRIES", enter_mode);
  add_entries("MODE_CHANGES", follow_modes);
  add_entries("CONTROL_FLOW", run_control_flow);
  add_entries("PYTORCH_ONLY", leave_to_pytorch);
}

void open_doors() {
  doors.push_mode(doors.mode);
  swap_in();
}

void close_doors() {
  swap_out();
  doors.pop_mode();
}

void add_bridge_members(PyTypeObject* type) {
  nb::setattr(reinterpret_cast<PyObject*>(type), "__torch_function__",
              own(PyClassMethod_New(make_door(intercept_tensor).ptr())));
}

}  // namespace finegrad::python
