// The lists of trusted files, pure callables and immutable types.
#include "native/replay/trust.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

#include "native/dag/dag.h"

namespace finegrad::python {
namespace {

// A list is words between spaces.
bool lists(std::string_view list, std::string_view word) {
  if (word.empty()) return false;
  for (size_t at = list.find(word); at != std::string_view::npos; at = list.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || list[at - 1] == ' ') && (end == list.size() || list[end] == ' ')) return true;
  }
  return false;
}

constexpr std::string_view kTorchFolders = "nn/modules distributions";
constexpr std::string_view kTorchFiles =
    "_VF.py _jit_internal.py _tensor.py functional.py overrides.py _functorch/utils.py "
    "autograd/__init__.py autograd/function.py autograd/grad_mode.py autograd/graph.py "
    "autograd/variable.py nn/_reduction.py nn/functional.py nn/init.py nn/parameter.py "
    "utils/_contextlib.py";
// These files also hold functions that change global settings.
constexpr std::string_view kMixedTorchFiles =
    "__init__.py backends/__init__.py compiler/__init__.py jit/_trace.py";
constexpr std::string_view kPureTorchFunctions =
    "__get__ __getattr__ _check _check_with is_compiling is_dynamo_compiling is_exporting "
    "is_storage is_tensor "
    "is_tracing sym_float sym_int sym_max sym_min sym_not";
constexpr std::string_view kNumpyFiles =
    "_core/_methods.py _core/fromnumeric.py _core/multiarray.py _core/numeric.py "
    "_core/function_base.py _core/shape_base.py";
constexpr std::string_view kStandardFiles = "abc.py enum.py typing.py";

// `copy.copy`, which reads all attributes of its argument and nothing else.
constexpr std::string_view kCopyFiles = "copy.py copyreg.py";
constexpr std::string_view kCopyFunctions =
    "__newobj__ _copy_immutable _reconstruct _slotnames copy";

constexpr std::string_view kLibraryPackages =
    "_operator abc builtins cmath collections copy copyreg dataclasses enum functools itertools "
    "math numpy operator torch";

constexpr std::string_view kPureModules = "_bisect _heapq _operator cmath math";
constexpr std::string_view kPureBuiltins =
    "abs all any ascii bin callable chr divmod format hex isinstance issubclass iter len max min "
    "next oct ord pow repr round sorted sum";
constexpr std::string_view kDynamicBuiltins = "delattr getattr hasattr setattr vars";
constexpr std::string_view kPureNumpyFunctions = "arange array asanyarray asarray zeros";
// Each function of these reaches `__torch_function__`, and so the trace, apart from the exceptions.
constexpr std::string_view kTorchOpModules =
    "torch._C._fft torch._C._linalg torch._C._nn torch._C._sparse torch._C._special";
constexpr std::string_view kUnseenTorchOps =
    "_nnpack_available _print from_file from_numpy frombuffer";
// They report what the guard of every call already covers.
constexpr std::string_view kTorchQueries =
    "_has_torch_function _has_torch_function_unary _has_torch_function_variadic get_default_dtype "
    "is_anomaly_enabled is_autocast_enabled is_grad_enabled is_inference_mode_enabled";

constexpr std::string_view kPureTypeModules = "_collections collections itertools types typing";
constexpr std::string_view kPureTypes =
    "NoneType NotImplementedType array.array builtin_function_or_method classmethod_descriptor "
    "ellipsis function functools.partial method method_descriptor module numpy.ndarray "
    "operator.itemgetter torch._C.TensorBase torch._C._FunctionBase torch._C._LegacyVariableBase "
    "torch._C._TensorMeta torch.tensortype wrapper_descriptor";
constexpr std::string_view kDynamicTypes = "operator.attrgetter operator.methodcaller";
// Immutable types whose repr shows all of their state.
constexpr std::string_view kPrintableValues =
    "complex range torch.device torch.dtype torch.finfo torch.iinfo torch.layout "
    "torch.memory_format";

constexpr std::string_view kDynamicAttributes =
    "__delattr__ __dict__ __getattr__ __getattribute__ __getstate__ __reduce__ __reduce_ex__ "
    "__setattr__ format format_map";
// Ways out of the objects that are walked, and facts about a tensor that no plan checks.
constexpr std::string_view kUnlistedAttributes =
    "__annotate__ __builtins__ __closure__ __code__ __defaults__ __globals__ __kwdefaults__ "
    "__self__ __subclasses__ __traceback__ __type_params__ ag_frame cr_frame gi_frame "
    "const_data_ptr data_ptr tofile";
constexpr std::string_view kUnlistedInLibraries =
    "_InferenceMode _push_node_creation_hook _set_multithreading_enabled _set_view_replay_enabled "
    "warn";

constexpr const char* kImplicitAttributes[] = {
    "__call__",        "__getattr__",         "__setattr__", "__wrapped__",
    "_backward_hooks", "_backward_pre_hooks", "_call_impl",  "_compiled_call_impl",
    "_forward_hooks",  "_forward_pre_hooks",  "apply",       "backward",
    "forward",         "setup_context",       "vjp"};
constexpr const char* kUnsafeArrayAttributes[] = {"as_tensor", "base",  "buffer_info", "ctypes",
                                                  "dump",      "flags", "setflags",    "asarray"};
constexpr const char* kUnsafeGeneratorAttributes[] = {"clone_state",  "get_offset",  "get_state",
                                                      "initial_seed", "manual_seed", "seed",
                                                      "set_offset",   "set_state"};

constexpr int kDeepestValue = 16;

Known objects;
struct Folders {
  std::string torch, numpy, standard, finegrad;
} folders;
PyTypeObject* python_class = nullptr;
PyTypeObject* torch_size = nullptr;
PyTypeObject* legacy_tensor_type = nullptr;

// The rest of `file` after `folder`; empty if it lies elsewhere.
std::string_view inside(std::string_view file, const std::string& folder) {
  return file.starts_with(folder) ? file.substr(folder.size()) : std::string_view();
}

std::string_view before_last(std::string_view text, char separator) {
  const size_t at = text.rfind(separator);
  return at == std::string_view::npos ? std::string_view() : text.substr(0, at);
}

// The private functions that are not operators are bound by hand, and reach no trace.
bool is_operator(std::string_view name) {
  return !name.starts_with("_cu") &&
         nb::hasattr(nb::module_::import_("torch").attr("ops").attr("aten"),
                     std::string(name).c_str());
}

bool is_numpy_value(PyTypeObject* type) {
  return !is_python_class(type) && PyType_IsSubtype(type, objects.numpy_scalar) != 0 &&
         type != objects.numpy_void;
}

bool is_value(PyObject* object, int depth) {
  PyTypeObject* type = Py_TYPE(object);
  if (type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type ||
      type == &PyBool_Type || type == &PyBytes_Type || type == &PyCode_Type ||
      type == wiring_type || object == Py_None || object == Py_Ellipsis ||
      object == Py_NotImplemented) {
    return true;
  }
  if (type == &PyList_Type || type == &PyDict_Type || depth == 0) return false;
  if (type == &PyTuple_Type || type == torch_size) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PyTuple_GET_SIZE(object),
                       [&](PyObject* item) { return is_value(item, depth - 1); });
  }
  if (type == &PySlice_Type) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    return is_value(slice->start, depth - 1) && is_value(slice->stop, depth - 1) &&
           is_value(slice->step, depth - 1);
  }
  return !is_python_class(type) &&
         (lists(kPrintableValues, type->tp_name) || is_numpy_value(type) ||
          PyType_IsSubtype(type, objects.numpy_dtype) != 0);
}

}  // namespace

std::string_view text_of(PyObject* string) {
  if (string == nullptr || !PyUnicode_Check(string)) return {};
  Py_ssize_t size = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(string, &size);
  if (characters != nullptr) return {characters, static_cast<size_t>(size)};
  PyErr_Clear();  // A lone surrogate, which no name holds.
  return {};
}

Author author_of(PyCodeObject* code) {
  const std::string_view file = text_of(code->co_filename);
  if (const std::string_view own = inside(file, folders.finegrad); !own.empty()) {
    // A DagNet is part of the model: its call reads state, and its other files may do anything.
    if (own == "_dag/module.py") return Author::Library;
    return own.starts_with("_dag/") ? Author::User : Author::Finegrad;
  }
  const std::string_view in_torch = inside(file, folders.torch);
  const bool trusted =
      lists(kTorchFiles, in_torch) || lists(kTorchFolders, before_last(in_torch, '/')) ||
      (lists(kMixedTorchFiles, in_torch) && lists(kPureTorchFunctions, text_of(code->co_name))) ||
      (lists(kCopyFiles, inside(file, folders.standard)) &&
       lists(kCopyFunctions, text_of(code->co_name))) ||
      lists(kNumpyFiles, inside(file, folders.numpy)) ||
      lists(kStandardFiles, inside(file, folders.standard)) || file == "<frozen abc>";
  return trusted ? Author::Library : Author::User;
}

bool is_project_file(std::string_view file) {
  return !file.starts_with(folders.standard) && !file.starts_with("<frozen") &&
         file.find("-packages/") == std::string_view::npos;
}

bool is_library_module(std::string_view name) {
  return lists(kLibraryPackages, name.substr(0, name.find('.')));
}

bool is_library_class(PyTypeObject* type) {
  const std::string_view module = text_of(PyDict_GetItemString(type->tp_dict, "__module__"));
  return module == "torch" || module.starts_with("torch.");
}

bool is_python_class(PyTypeObject* type) {
  // PyTorch's metaclass gives the subclasses of its tensor another traversal.
  return type->tp_traverse == python_class->tp_traverse ||
         ((type->tp_flags & Py_TPFLAGS_HEAPTYPE) != 0 &&
          std::strcmp(c_base(Py_TYPE(type))->tp_name, "torch._C._TensorMeta") == 0);
}

bool has_dict(const PyTypeObject* type) {
#ifdef Py_TPFLAGS_MANAGED_DICT
  if ((type->tp_flags & Py_TPFLAGS_MANAGED_DICT) != 0) return true;
#endif
  return type->tp_dictoffset != 0;
}

PyTypeObject* c_base(PyTypeObject* type) {
  while (is_python_class(type)) type = type->tp_base;
  return type;
}

Verdict judge_c_function(PyObject* function) {
  const auto* builtin = reinterpret_cast<PyCFunctionObject*>(function);
  const std::string_view name = builtin->m_ml->ml_name;
  const nb::object home = builtin->m_self != nullptr && PyModule_Check(builtin->m_self)
                              ? nb::getattr(builtin->m_self, "__name__")
                              : nb::borrow(builtin->m_module);
  const std::string_view module = text_of(home.ptr());
  if (module == "builtins" && lists(kDynamicBuiltins, name)) return Verdict::Dynamic;
  const bool is_torch_op =
      lists(kTorchOpModules, module) ||
      text_of(nb::getattr(function, "__qualname__").ptr()).starts_with("_VariableFunctionsClass.");
  const bool pure = lists(kPureModules, module) ||
                    (module == "builtins" && lists(kPureBuiltins, name)) ||
                    (module == "_functools" && name == "reduce") ||
                    (module == "_collections" && name == "_count_elements") ||
                    (module.starts_with("numpy.") && lists(kPureNumpyFunctions, name)) ||
                    (module == "torch._C" && lists(kTorchQueries, name)) ||
                    (is_torch_op && !lists(kUnseenTorchOps, name) &&
                     (!name.starts_with('_') || is_operator(name)));
  return pure ? Verdict::Pure : Verdict::Unlisted;
}

bool is_pure_wrapper(PyObject* object) {
  const std::string_view type = Py_TYPE(object)->tp_name;
  if (type == "numpy.ufunc" || type == "numpy._ArrayFunctionDispatcher") return true;
  // The annotations of an inner function, such as `Optional[int]`, go through these caches.
  return type == "functools._lru_cache_wrapper" &&
         text_of(nb::getattr(object, "__module__", nb::none()).ptr()) == "typing";
}

Verdict judge_c_type(PyTypeObject* type) {
  const std::string_view name = type->tp_name;
  if (lists(kDynamicTypes, name)) return Verdict::Dynamic;
  const bool pure =
      PyDict_GetItemString(PyEval_GetBuiltins(), type->tp_name) == nb::handle(type).ptr() ||
      lists(kPureTypeModules, before_last(name, '.')) || lists(kPureTypes, name) ||
      lists(kPrintableValues, name) || name.starts_with("torch.return_types.") ||
      type == torch_size || Py_TYPE(type) == legacy_tensor_type || is_numpy_value(type) ||
      PyType_IsSubtype(type, objects.numpy_dtype) != 0;
  return pure ? Verdict::Pure : Verdict::Unlisted;
}

Verdict judge_attribute(std::string_view name, Author author) {
  if (author != Author::User) {
    return lists(kUnlistedInLibraries, name) ? Verdict::Unlisted : Verdict::Pure;
  }
  if (lists(kUnlistedAttributes, name)) return Verdict::Unlisted;
  return lists(kDynamicAttributes, name) ? Verdict::Dynamic : Verdict::Pure;
}

std::span<const char* const> implicit_attributes() { return kImplicitAttributes; }
std::span<const char* const> unsafe_array_attributes() { return kUnsafeArrayAttributes; }
std::span<const char* const> unsafe_generator_attributes() { return kUnsafeGeneratorAttributes; }

bool is_value(PyObject* object) { return is_value(object, kDeepestValue); }

bool same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (a == nullptr || b == nullptr || Py_TYPE(a) != Py_TYPE(b)) return false;
  PyTypeObject* type = Py_TYPE(a);
  if (type == &PyFloat_Type) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  if (type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type) {
    return nb::handle(a).equal(nb::handle(b));
  }
  if (type == &PyTuple_Type || type == torch_size) {
    PyObject** items = PySequence_Fast_ITEMS(a);
    PyObject** others = PySequence_Fast_ITEMS(b);
    return std::equal(items, items + PyTuple_GET_SIZE(a), others, others + PyTuple_GET_SIZE(b),
                      same_value);
  }
  if (type == &PyCode_Type || type == wiring_type || !is_value(a) || !is_value(b)) return false;
  // How NumPy prints a number depends on its settings.
  if (is_numpy_value(type)) {
    const auto state = [](nb::handle x) {
      return nb::make_tuple(x.attr("dtype"), x.attr("tobytes")());
    };
    return state(a).equal(state(b));
  }
  return nb::repr(a).equal(nb::repr(b));
}

const Known& known() { return objects; }

void load_known() {
  const nb::object resolve = nb::module_::import_("pkgutil").attr("resolve_name");
  const auto type = [&](const char* name) { return as_type(resolve(name).release()); };
  const auto type_of = [&](const char* name) { return Py_TYPE(resolve(name).release().ptr()); };
  const auto folder_of = [&](const char* module) {
    const nb::object file = resolve(module).attr("__file__");
    return std::string(before_last(text_of(file.ptr()), '/')) + '/';
  };
  folders = {folder_of("torch"), folder_of("numpy"), folder_of("enum"), folder_of("finegrad")};

  nb::list hooks;
  for (const auto [name, value] :
       nb::borrow<nb::dict>(resolve("torch.nn.modules.module:__dict__"))) {
    if (text_of(name.ptr()).starts_with("_global_") && PyDict_Check(value.ptr())) {
      hooks.append(value);
    }
  }
  objects = {.array = type("array:array"),
             .deque = type("collections:deque"),
             .default_dict = type("collections:defaultdict"),
             .simple_namespace = type("types:SimpleNamespace"),
             .partial = type("functools:partial"),
             .ndarray = type("numpy:ndarray"),
             .numpy_scalar = type("numpy:generic"),
             .numpy_void = type("numpy:void"),
             .numpy_dtype = type("numpy:dtype"),
             .module = type("torch.nn:Module"),
             .function = type("torch.autograd:Function"),
             .generator = type("torch:Generator"),
             .autograd_grad = resolve("torch.autograd:grad").release(),
             .shallow_copy = resolve("copy:copy").release(),
             .default_generator = resolve("torch:default_generator").release(),
             .enums_and_numbers =
                 nb::make_tuple(resolve("enum:Enum"), resolve("numbers:Number")).release(),
             .global_hooks = nb::tuple(hooks).release()};
  python_class = objects.module;
  torch_size = type("torch:Size");
  legacy_tensor_type = type_of("torch:FloatTensor");
}

}  // namespace finegrad::python
