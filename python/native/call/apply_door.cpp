// An alias such as `relu = Relu.apply` may be a bound C function, which holds the definition of its
// method and nothing else of the class. So the pointer that is swapped lies in that definition.
#include "native/call/apply_door.h"

#include "native/call/custom_function.h"
#include "native/call/fallback.h"
#include "native/call/pytorch.h"
#include "native/call/swaps.h"

namespace finegrad::python {
namespace {

PyMethodDef* definition = nullptr;  // PyTorch's
PyMethodDef original;
nb::handle original_method;
int open_count = 0;  // the GIL guards it

struct Application {
  PyObject* type;
  PyFrameObject* caller;
};
constinit thread_local const Application* innermost = nullptr;

PyObject* apply_in_pytorch(PyObject* type, PyObject* args, PyObject* kwargs) {
  const auto apply =
      reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void*>(original.ml_meth));
  const Application application{type, PyEval_GetFrame()};
  const Application* outer = std::exchange(innermost, &application);
  PyObject* result = apply(type, args, kwargs);
  innermost = outer;
  return result;
}

PyObject* apply(PyObject* type, PyObject* args, PyObject* kwargs) {
  return guarded([&] {
    const bool is_ours = active != nullptr || with_arguments(args, kwargs, has_native);
    if (!is_ours) return own(apply_in_pytorch(type, args, kwargs));
    const nb::object all = nb::make_tuple(nb::handle(type)) + nb::handle(args);
    return with_arguments(all.ptr(), kwargs, [](const Arguments& arguments) {
      return apply_function(original_method, arguments);
    });
  });
}

}  // namespace

void load_apply_door() {
  const nb::object method = pytorch.functions.attr("base_apply");
  require_swappable(method, &PyClassMethodDescr_Type);
  definition = reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  if (definition->ml_flags != (METH_CLASS | METH_VARARGS | METH_KEYWORDS)) {
    fail("import finegrad: expected PyTorch's Function.apply to take a tuple and a dict, got ",
         "another convention. Install a version of PyTorch that finegrad's README names.");
  }
  original = *definition;
  original_method = own(PyDescr_NewClassMethod(PyDescr_TYPE(method.ptr()), &original)).release();
}

ApplyDoor::ApplyDoor() {
  if (open_count++ == 0)
    definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(apply));
}

ApplyDoor::~ApplyDoor() {
  if (--open_count == 0) definition->ml_meth = original.ml_meth;
}

PyTypeObject* function_being_applied() {
  const bool is_direct = innermost != nullptr && innermost->caller == PyEval_GetFrame();
  return is_direct ? as_type(innermost->type) : nullptr;
}

}  // namespace finegrad::python
