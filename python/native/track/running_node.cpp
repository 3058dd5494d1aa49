// PyTorch frees a chain of nodes by a loop, unless they have Python objects: each of those frees
// the next, and a long chain overflows the stack. Asking for a node gives it such an object for
// life. So its type is made to defer deep frees, as Python's own containers do.
#include "native/track/running_node.h"

namespace finegrad::python {
namespace {

// All of PyTorch's types of node share one.
destructor free_node = nullptr;

void free_node_without_recursion(PyObject* node) {
  PyObject_GC_UnTrack(node);
  Py_TRASHCAN_BEGIN(node, free_node_without_recursion) free_node(node);
  Py_TRASHCAN_END
}

nb::object safe_to_free(nb::object node) {
  static const destructor usual = as_type(FINEGRAD_TRACK_HELPER("AccumulateGrad"))->tp_dealloc;
  PyTypeObject* type = Py_TYPE(node.ptr());
  // A leaf's node ends its chain, and the leaf may still reach it by a weak reference.
  if (type->tp_dealloc == usual && !node.type().is(FINEGRAD_TRACK_HELPER("AccumulateGrad"))) {
    free_node = std::exchange(type->tp_dealloc, free_node_without_recursion);
  }
  return node;
}

}  // namespace

nb::object running_node() { return safe_to_free(FINEGRAD_TRACK_HELPER("running_node")()); }

nb::object maker_of(nb::handle tensor) {
  return safe_to_free(nb::getattr(tensor, FINEGRAD_NAME("grad_fn")));
}

}  // namespace finegrad::python
