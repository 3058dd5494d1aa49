// Evaluates networks for Python: as an op of the tape inside a body, and elsewhere on the memory of
// torch tensors, under a node of PyTorch's own.
#include "finegrad/dag/evaluate.h"
#include "finegrad/ops/create.h"
#include "finegrad/tensor/observer.h"
#include "finegrad/tensor/pool_vector.h"
#include "native/call/bystanders.h"
#include "native/call/pytorch.h"
#include "native/call/state.h"
#include "native/dag/dag.h"

namespace finegrad::python {
namespace {

using Objects = std::span<PyObject* const>;

// The names of `finegrad._dag.node`, which last as long as the process.
struct Node {
  nb::handle record, mode_queries, forward_ad, forward_level;
};
Node node;

struct EvaluationObject {
  dag::SharedEvaluation evaluation;
};

const dag::Network& as_wiring(PyObject* object) {
  if (Py_TYPE(object) != wiring_type) fail<TypeError>("DagNet: its wiring has been replaced");
  return nb::cast<const dag::Network&>(nb::handle(object));
}

// `wirings` is one, or a list for a population.
dag::SharedEvaluation evaluation_of(PyObject* wirings, bool all_units) {
  if (!is_list_or_tuple(wirings)) return as_wiring(wirings).evaluation(all_units);
  const auto evaluation = std::make_shared<dag::Evaluation>(dag::Evaluation{{}, all_units, true});
  for (PyObject* item : items_of(wirings)) evaluation->wirings.push_back(as_wiring(item).wiring);
  return evaluation;
}

// Whether something watches or transforms PyTorch's ops, and would miss a loop of ours.
bool needs_ops() {
  const auto is_on = [](PyObject* query) { return is_true(own(PyObject_CallNoArgs(query))); };
  return std::ranges::any_of(items_of(node.mode_queries.ptr()), is_on) ||
         PyLong_AsLong(nb::getattr(node.forward_ad, node.forward_level).ptr()) >= 0;
}

// The tensors of one pass, on memory that their objects own.
class Borrowed {
 public:
  explicit Borrowed(size_t count) { tensors_.reserve(count); }

  // False unless it is a plain floating-point tensor on the CPU.
  bool add(PyObject* object) {
    const std::optional<Memory> memory = memory_of(object);
    if (!memory || !is_floating(memory->dtype) || memory->layout->rank() == kMaxRank) return false;
    auto loan = bystanders != 0 ? std::make_unique<Loan>(nb::borrow(object)) : nullptr;
    tensors_.push_back(borrow(memory->data, memory->layout, memory->dtype, std::move(loan)));
    return true;
  }
  bool add(Objects objects) {
    return std::ranges::all_of(objects, [&](PyObject* object) { return add(object); });
  }

  std::span<const Tensor> all() const { return tensors_; }

 private:
  PoolVector<Tensor> tensors_;
};

nb::object run_on_tape(const dag::SharedEvaluation& evaluation, Objects objects) {
  PoolVector<Tensor> operands;
  for (PyObject* object : objects) {
    const Tensor* operand = peek(object);
    if (operand == nullptr || operand->rank() == kMaxRank) return nb::none();
    operands.push_back(*operand);
  }
  if (is_tracing()) mark_site();
  return wrapped(dag::evaluate(evaluation, operands));
}

// `networks` is the arguments that `evaluation` was made from.
nb::object run_for_pytorch(const dag::SharedEvaluation& evaluation, Objects networks,
                           Objects given) {
  if (needs_ops()) return nb::none();
  // The first place is for what the node keeps.
  PoolVector<PyObject*> arguments(1 + given.size());
  std::ranges::transform(given, arguments.begin() + 1, unwrapped);
  const Objects objects = std::span(arguments).subspan(1);
  Borrowed operands(objects.size());
  if (!operands.add(objects)) return nb::none();
  const auto needs_grad = [](PyObject* object) {
    return nb::getattr(object, FINEGRAD_NAME("requires_grad")).is(Py_True);
  };
  const bool records =
      pytorch.is_grad_enabled().is(Py_True) && std::ranges::any_of(objects, needs_grad);
  const Untraced untraced;
  std::optional<Shown> shown(std::in_place);
  const dag::Problem::Forward done = [&] {
    const Observed op("dag_net");
    auto made = dag::Problem(evaluation, operands.all()).forward(operands.all(), records);
    if (op) op.notes(std::array{made.result, made.values}, operands.all());
    return made;
  }();
  if (!records) return export_tensor(done.result);
  const nb::tuple kept = nb::make_tuple(positional_of({networks.data(), networks.size(), nullptr}),
                                        EvaluationObject{evaluation}, export_tensor(done.values),
                                        export_tensor(done.result));
  shown.reset();
  arguments[0] = kept.ptr();
  return call_with(node.record, {arguments.data(), arguments.size(), nullptr});
}

// (wirings, all_units, x, weight, bias, ...). None if PyTorch's ops must do it.
PyObject* dag_call(PyObject* /*module*/, PyObject* const* values, Py_ssize_t count) {
  return guarded([&] {
    if (count < 3) fail<TypeError>("dag_call: expected wirings, a flag and operands");
    const dag::SharedEvaluation evaluation = evaluation_of(values[0], is_true(values[1]));
    const Objects operands(values + 2, count - 2);
    const bool has_natives = std::ranges::any_of(operands, is_native);
    if (has_natives) await_hand_over();
    if (active != nullptr || (has_natives && may_run_natively())) {
      return run_on_tape(evaluation, operands);
    }
    return run_for_pytorch(evaluation, {values, 2}, operands);
  });
}

// `saved` is the values and then the operands. None if PyTorch's ops must do it.
nb::object dag_backward(const EvaluationObject& self, const nb::tuple& saved, nb::handle grad,
                        const nb::tuple& needs) {
  Borrowed tensors(saved.size() + 1);
  if (needs_ops() || !tensors.add(grad.ptr()) || !tensors.add(items_of(saved.ptr()))) {
    return nb::none();
  }
  std::vector<bool> needs_grad;
  for (PyObject* flag : items_of(needs.ptr()).subspan(1)) needs_grad.push_back(flag == Py_True);
  const std::span<const Tensor> all = tensors.all();
  const Untraced untraced;
  const Shown shown;
  const Observed pass(Observer::Pass::Backward);
  const Observed op("dag_net_backward");
  const Tensors found = dag::Problem(self.evaluation, all.subspan(2))
                            .backward(all.subspan(2), all[1], all[0], needs_grad);
  if (op) op.notes(found, all);
  nb::list gradients;
  gradients.append(nb::none());
  for (const Tensor& x : found) gradients.append(x.defined() ? export_tensor(x) : nb::none());
  return nb::tuple(gradients);
}

void check_shapes(nb::handle wirings, bool all_units, const nb::list& shapes) {
  std::vector<Dims> all(shapes.size());
  std::vector<const Dims*> pointers;
  for (size_t i = 0; i < all.size(); ++i) {
    for (const nb::handle size : shapes[i]) all[i].push_back(nb::cast<int64_t>(size));
    pointers.push_back(&all[i]);
  }
  dag::check_shapes(*evaluation_of(wirings.ptr(), all_units), pointers);
}

}  // namespace

void bind_dag_calls(nb::module_& module) {
  static PyMethodDef calls[] = {
      {"dag_call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(dag_call)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), calls) != 0) throw nb::python_error();
  nb::class_<EvaluationObject>(module, "DagEvaluation").def("backward", dag_backward);
  module.def("check_dag_shapes", check_shapes);
  module.def("set_dag_node", [](nb::object record, nb::tuple queries, const nb::tuple& level) {
    node = {record.release(), queries.release(), nb::object(level[0]).release(),
            nb::object(level[1]).release()};
  });
}

}  // namespace finegrad::python
