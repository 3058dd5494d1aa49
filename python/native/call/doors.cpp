// Every swap, and the `__torch_function__` handlers that catch what no swap does.
//
// A swap is for the whole process, so each door leads to its original on threads without an active
// call. Where it can, a swap changes a function pointer inside PyTorch's own object: that keeps the
// object's identity, and also catches aliases made earlier. The rest replace a dictionary's entry.
#include "native/call/doors.h"

#include <Python.h>
#include <structmember.h>

#include <deque>
#include <unordered_map>

#include "native/call/custom_function.h"
#include "native/call/fallback.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

using Handler = nb::object (*)(nb::handle original, const Arguments& arguments);

nb::object route(PyObject* function, const Arguments& arguments) {
  return own(dispatch(find_op(function), function, arguments));
}

// A callable that takes the place of `original` in a module or a class.
struct Door {
  PyObject ob_base;
  vectorcallfunc vectorcall;
  Handler handler;
  PyObject* original;
};
PyTypeObject* door_type = nullptr;

Door& as_door(PyObject* object) { return *reinterpret_cast<Door*>(object); }

Arguments vector_arguments(PyObject* const* values, size_t count, PyObject* keywords) {
  return {values, static_cast<size_t>(PyVectorcall_NARGS(count)), keywords};
}

PyObject* call_door(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  const Door& door = as_door(self);
  return guarded(
      [&] { return door.handler(door.original, vector_arguments(values, count, keywords)); });
}

PyObject* bind_door(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

PyObject* door_attribute(PyObject* self, PyObject* name) {
  return PyObject_GetAttr(as_door(self).original, name);
}

nb::object make_door(Handler handler) {
  static PyMemberDef offsets[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Door, vectorcall), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind_door)},
                                {Py_tp_getattro, reinterpret_cast<void*>(door_attribute)},
                                {Py_tp_members, offsets},
                                {}};
  static PyType_Spec spec = {"finegrad._native.Door", sizeof(Door), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION,
                             slots};
  if (door_type == nullptr) {
    door_type = reinterpret_cast<PyTypeObject*>(own(PyType_FromSpec(&spec)).release().ptr());
  }
  nb::object door = own(PyType_GenericAlloc(door_type, 0));
  as_door(door.ptr()).vectorcall = call_door;
  as_door(door.ptr()).handler = handler;
  as_door(door.ptr()).original = Py_NewRef(Py_None);
  return door;
}

// An entry of a module's or a class's dictionary.
class EntrySwap {
 public:
  EntrySwap(nb::handle owner, nb::handle name, Handler handler)
      : owner_(nb::borrow(owner)), name_(nb::borrow(name)), door_(make_door(handler)) {
    adopt(PyDict_GetItem(entries(), name_.ptr()));
  }

  void swap_in() {
    PyObject* entry = PyDict_GetItem(entries(), name_.ptr());
    if (entry != replaced_.ptr() && entry != replacement_.ptr()) adopt(entry);
    set(replacement_);
  }

  // Whatever the body has put there meanwhile stays.
  void swap_out() {
    if (PyDict_GetItem(entries(), name_.ptr()) == replacement_.ptr()) set(replaced_);
  }

  PyObject* original_of(PyObject* object) const {
    return object == replacement_.ptr() && replaced_ ? replaced_.ptr() : nullptr;
  }

 private:
  PyTypeObject* type() const {
    return PyType_Check(owner_.ptr()) ? reinterpret_cast<PyTypeObject*>(owner_.ptr()) : nullptr;
  }
  PyObject* entries() const { return type() ? type()->tp_dict : PyModule_GetDict(owner_.ptr()); }

  void adopt(PyObject* entry) {
    replaced_ = nb::borrow(entry);
    nb::object original =
        nb::borrow(entry != nullptr ? entry : _PyType_Lookup(type(), name_.ptr()));
    const PyTypeObject* kind = Py_TYPE(original.ptr());
    const bool takes_class = kind == &PyClassMethod_Type || kind == &PyClassMethodDescr_Type;
    if (kind == &PyClassMethod_Type || kind == &PyStaticMethod_Type) {
      original = original.attr("__func__");
    }
    Py_SETREF(as_door(door_.ptr()).original, original.release().ptr());
    replacement_ = takes_class ? own(PyClassMethod_New(door_.ptr())) : door_;
  }

  // Going round `setattr` leaves the slots of every subclass alone; they look the name up anyway.
  void set(nb::handle value) {
    const int failed = value ? PyDict_SetItem(entries(), name_.ptr(), value.ptr())
                             : PyDict_DelItem(entries(), name_.ptr());
    if (failed != 0) throw nb::python_error();
    if (type() != nullptr) PyType_Modified(type());
  }

  nb::object owner_, name_, door_;
  nb::object replaced_;  // null if the class inherits the name
  nb::object replacement_;
};

// A function pointer in one of CPython's structures.
struct PointerSwap {
  void** place;
  void* replacement;
  void* replaced;
};

template <class F>
PointerSwap pointer_swap(F*& place, F* replacement) {
  return {reinterpret_cast<void**>(&place), reinterpret_cast<void*>(replacement),
          reinterpret_cast<void*>(place)};
}

struct Builtin {
  vectorcallfunc original;  // null if it has only `tp_call`
  const NativeOp* op;
};

struct Doors {
  std::deque<EntrySwap> entries;
  std::vector<PointerSwap> pointers;
  std::unordered_map<PyObject*, Builtin> builtins;
  std::unordered_map<PyTypeObject*, newfunc> constructors;
  std::vector<nb::object> module_types;  // whose attribute lookup is swapped
  getattrofunc module_lookup = nullptr;
  PyMappingMethods subscripts{};
  nb::object mode, push_mode, pop_mode, get_item, set_item;
  nb::object global_hooks, module_call_impl, module_getattr, legacy_dtypes, stand_ins;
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

nb::object intercept_tensor(nb::handle /*original*/, const Arguments& arguments) {
  return with_intercepted(arguments, route);
}

nb::object intercept_mode(nb::handle /*original*/, const Arguments& arguments) {
  return with_intercepted(arguments, [](PyObject* function, const Arguments& inner) {
    return active != nullptr ? route(function, inner) : call_with(function, inner);
  });
}

// PyTorch's functions in Python call this as (function, relevant_args, *args, **kwargs).
nb::object handle_function(nb::handle original, const Arguments& arguments) {
  if (active == nullptr || arguments.count < 2) return call_with(original, arguments);
  return route(arguments.values[0], without_first(arguments, 2));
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
  const Builtin& builtin = doors.builtins.find(self)->second;
  // PyTorch refuses a native object as `self` before it looks for `__torch_function__`.
  const bool is_ours = active != nullptr || (arguments.count > 0 && is_native(values[0]));
  return is_ours ? dispatch(builtin.op, self, arguments) : call_original(self, builtin, arguments);
}

PyObject* get_grad_mode(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  if (active != nullptr) return Py_NewRef(modes.grad_enabled ? Py_True : Py_False);
  return call_original(self, doors.builtins[self], vector_arguments(values, count, keywords));
}

PyObject* set_grad_mode(PyObject* self, PyObject* const* values, size_t count, PyObject* keywords) {
  const Arguments arguments = vector_arguments(values, count, keywords);
  const Shut shut;
  PyObject* result = call_original(self, doors.builtins[self], arguments);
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

// `Variable(x)`, and `FloatTensor([...])` with its kin.

nb::object construct_in_pytorch(PyTypeObject* type, const Arguments& arguments) {
  return run_in_pytorch(reinterpret_cast<PyObject*>(type), arguments,
                        std::string(type->tp_name) + " was called in a form that only PyTorch has");
}

nb::object construct_variable(PyTypeObject* type, const Arguments& arguments) {
  PyObject* data = argument(arguments, 0, "data");
  PyObject* requires_grad = argument(arguments, 1, "requires_grad");
  if (data == nullptr || !is_tensor(data) || all_of(arguments).size() > (requires_grad ? 2 : 1)) {
    return construct_in_pytorch(type, arguments);
  }
  const nb::object alias = call_method(data, FINEGRAD_NAME("detach"));
  return alias.attr(FINEGRAD_NAME("requires_grad_"))(
      nb::handle(requires_grad ? requires_grad : Py_False));
}

nb::object construct_legacy(PyTypeObject* type, const Arguments& arguments) {
  PyObject* data = all_of(arguments).size() == 1 ? arguments.values[0] : Py_None;
  if (!PyList_CheckExact(data) && !PyTuple_CheckExact(data)) {
    return construct_in_pytorch(type, arguments);
  }
  static const nb::handle make = nb::getattr(pytorch.module, "tensor").release();
  static const nb::handle names = nb::make_tuple("dtype").release();
  const nb::object dtype = doors.legacy_dtypes[nb::handle(reinterpret_cast<PyObject*>(type))];
  PyObject* const values[] = {data, dtype.ptr()};
  return route(make.ptr(), {values, 1, names.ptr()});
}

template <nb::object (*kConstruct)(PyTypeObject*, const Arguments&)>
PyObject* construct(PyTypeObject* type, PyObject* args, PyObject* kwargs) {
  PyTypeObject* known = type;
  while (!doors.constructors.contains(known)) known = known->tp_base;
  const bool is_ours = active != nullptr || (Py_SIZE(args) > 0 && is_native(items_of(args)[0]));
  if (!is_ours || known != type) return doors.constructors[known](type, args, kwargs);
  return guarded([&] {
    return with_arguments(args, kwargs,
                          [&](const Arguments& all) { return kConstruct(type, all); });
  });
}

// A native object answers for the torch tensor that it stands for, or for one of its dtype.
nb::object is_instance(nb::handle original, const Arguments& arguments) {
  if (arguments.count != 2 || arguments.keywords != nullptr) return call_with(original, arguments);
  PyObject* values[] = {unwrapped(arguments.values[0]), arguments.values[1]};
  if (is_native(values[0])) {
    values[0] =
        items_of(doors.stand_ins.ptr())[static_cast<int>(as_native(values[0])->value.dtype())];
  }
  return call_with(original, {values, 2, nullptr});
}

// Modules.

// `Module.__getattr__` without the exception that precedes it. What this does not find at once is
// left to the original.
PyObject* module_attribute(PyObject* self, PyObject* name) {
  if (active != nullptr && _PyType_Lookup(Py_TYPE(self), name) == nullptr) {
    const nb::object attributes = nb::steal(PyObject_GenericGetDict(self, nullptr));
    if (!attributes) return nullptr;
    if (PyObject* found = PyDict_GetItem(attributes.ptr(), name)) return Py_NewRef(found);
    for (const nb::handle kind :
         {FINEGRAD_NAME("_parameters"), FINEGRAD_NAME("_buffers"), FINEGRAD_NAME("_modules")}) {
      PyObject* members = PyDict_GetItem(attributes.ptr(), kind.ptr());
      if (members == nullptr || !PyDict_CheckExact(members)) break;
      if (PyObject* found = PyDict_GetItem(members, name)) return Py_NewRef(found);
    }
  }
  return doors.module_lookup(self, name);
}

void swap_module_lookup(PyTypeObject* type) {
  const auto inherits = [&](nb::handle name, PyObject* expected) {
    return _PyType_Lookup(type, name.ptr()) == expected;
  };
  const nb::handle generic = FINEGRAD_NAME("__getattribute__");
  if (type->tp_getattro != doors.module_lookup ||
      !inherits(FINEGRAD_NAME("__getattr__"), doors.module_getattr.ptr()) ||
      !inherits(generic, _PyType_Lookup(&PyBaseObject_Type, generic.ptr()))) {
    return;
  }
  doors.module_types.push_back(nb::borrow(reinterpret_cast<PyObject*>(type)));
  type->tp_getattro = module_attribute;
}

// The first two kinds are hooks on the backward pass.
bool has_hooks(nb::handle module, size_t first, size_t last) {
  const nb::handle kinds[] = {FINEGRAD_NAME("_backward_hooks"),
                              FINEGRAD_NAME("_backward_pre_hooks"), FINEGRAD_NAME("_forward_hooks"),
                              FINEGRAD_NAME("_forward_pre_hooks")};
  for (size_t i = first; i < last; ++i) {
    if (is_true(items_of(doors.global_hooks.ptr())[i]) || is_true(nb::getattr(module, kinds[i]))) {
      return true;
    }
  }
  return false;
}

nb::object call_module(nb::handle original, const Arguments& arguments) {
  if (active == nullptr || arguments.count == 0) return call_with(original, arguments);
  PyObject* module = arguments.values[0];
  swap_module_lookup(Py_TYPE(module));
  if (has_hooks(module, 0, 2)) {
    return run_in_pytorch(original, arguments, "a module has a backward hook");
  }
  if (!nb::getattr(module, FINEGRAD_NAME("_compiled_call_impl")).is_none()) {
    return run_in_pytorch(original, arguments, "a module is compiled");
  }
  if (has_hooks(module, 2, 4) ||
      _PyType_Lookup(Py_TYPE(module), FINEGRAD_NAME("_call_impl").ptr()) !=
          doors.module_call_impl.ptr()) {
    return call_with(original, arguments);
  }
  return call_with(nb::getattr(module, FINEGRAD_NAME("forward")), without_first(arguments));
}

// What only PyTorch implements.

nb::object leave_to_pytorch(nb::handle original, const Arguments& arguments) {
  if (active == nullptr && !has_native(arguments)) return call_unwrapped(original, arguments);
  return run_in_pytorch(
      original, arguments,
      std::string(nb::str(original.attr("__qualname__")).c_str()) + " ran in PyTorch");
}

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
    passive = !adopt_modes() || is_true(pytorch.module.attr("needs_pytorch")());
  }
  // A thread without a call may have nothing to do with the bodies that are running.
  if (state == nullptr) return result;
  if (passive && !state->passive) hand_over_for("it enters a mode that only PyTorch implements");
  state->passive = passive;
  active = passive ? nullptr : state;
  return result;
}

// Skips a step that PyTorch's C++ would refuse for native objects.
nb::object unless_native(nb::handle original, const Arguments& arguments) {
  const bool holds_native = arguments.count == 1 && is_list_or_tuple(arguments.values[0]) &&
                            std::ranges::any_of(items_of(arguments.values[0]), is_native);
  return holds_native ? nb::borrow(arguments.values[0]) : call_with(original, arguments);
}

void add_entries(const char* list, Handler handler) {
  for (const nb::handle entry : nb::getattr(pytorch.module, list)) {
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
  if (place == nullptr ||
      !doors.builtins.try_emplace(object, Builtin{*place, find_op(object)}).second) {
    return;
  }
  function.inc_ref();
  doors.pointers.push_back(pointer_swap(*place, replacement));
}

PyTypeObject* as_type(nb::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }

void add_constructor(nb::handle type, newfunc replacement) {
  doors.constructors[as_type(type)] = as_type(type)->tp_new;
  doors.pointers.push_back(pointer_swap(as_type(type)->tp_new, replacement));
}

nb::object find(const char* name) { return nb::getattr(pytorch.module, name); }

void load_pointer_swaps() {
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
  add_constructor(find("Variable"), construct<construct_variable>);
  for (const nb::handle type : doors.legacy_dtypes)
    add_constructor(type, construct<construct_legacy>);
}

}  // namespace

void load_doors() {
  doors.mode = find("make_mode")(make_door(intercept_mode));
  doors.push_mode = find("push_mode");
  doors.pop_mode = find("pop_mode");
  doors.get_item = pytorch.tensor_type.attr("__getitem__");
  doors.set_item = pytorch.tensor_type.attr("__setitem__");
  doors.global_hooks = find("GLOBAL_MODULE_HOOKS");
  doors.legacy_dtypes = find("LEGACY_DTYPES");
  doors.stand_ins = find("STAND_INS");
  const nb::object module = find("Module");
  doors.module_call_impl = module.attr("_call_impl");
  doors.module_getattr = module.attr("__getattr__");
  doors.module_lookup = as_type(module)->tp_getattro;
  load_pointer_swaps();
  add_entries("ISINSTANCE", is_instance);
  add_entries("TORCH_FUNCTION_HANDLERS", handle_function);
  add_entries("MODULE_CALL", call_module);
  add_entries("FUNCTION_APPLY", apply_function);
  add_entries("BOUND_FUNCTION_APPLY", apply_bound_function);
  add_entries("WRAPPER_CHECKS", unless_native);
  add_entries("MODE_CHANGES", follow_modes);
  add_entries("PYTORCH_ONLY", leave_to_pytorch);
}

void open_doors() {
  doors.push_mode(doors.mode);
  if (doors.depth++ > 0) return;
  for (const PointerSwap& swap : doors.pointers) *swap.place = swap.replacement;
  for (EntrySwap& swap : doors.entries) swap.swap_in();
}

void close_doors() {
  if (--doors.depth == 0) {
    for (const PointerSwap& swap : doors.pointers) {
      if (*swap.place == swap.replacement) *swap.place = swap.replaced;
    }
    for (EntrySwap& swap : doors.entries) swap.swap_out();
    for (const nb::object& type : std::exchange(doors.module_types, {})) {
      getattrofunc& lookup = as_type(type)->tp_getattro;
      if (lookup == module_attribute) lookup = doors.module_lookup;
    }
  }
  doors.pop_mode();
}

PyObject* unswapped(PyObject* object) noexcept {
  if (Py_IS_TYPE(object, door_type)) return as_door(object).original;
  if (!Py_IS_TYPE(object, &PyClassMethod_Type)) return object;
  for (const EntrySwap& swap : doors.entries) {
    if (PyObject* original = swap.original_of(object)) return original;
  }
  return object;
}

void add_bridge_members(PyTypeObject* type) {
  nb::setattr(reinterpret_cast<PyObject*>(type), "__torch_function__",
              own(PyClassMethod_New(make_door(intercept_tensor).ptr())));
}

}  // namespace finegrad::python
