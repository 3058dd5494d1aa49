#include "native/call/plain_op.h"

#include <bit>

#include "finegrad/kernels/arrays.h"
#include "finegrad/ops/create.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

// A list may change after the call, so a copy is kept.
nb::object frozen(PyObject* constant) {
  if (!PyList_Check(constant)) return nb::borrow(constant);
  nb::list items;
  for (PyObject* item : items_of(constant)) items.append(frozen(item));
  return items;
}

// Of two constants that have the same types throughout.
bool is_same_constant(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (is_list_or_tuple(a)) return std::ranges::equal(items_of(a), items_of(b), is_same_constant);
  if (!PyFloat_Check(a)) return nb::handle(a).equal(nb::handle(b));
  return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
         std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
}

void copy_into(const Array& output, const std::optional<Memory>& memory, std::string_view name) {
  if (!memory || memory->dtype != output.dtype || !(memory->layout->sizes == output.layout->sizes))
    fail(name, " gave a result of another shape or dtype");
  const Array values = memory->array();
  kernels::map(Op::Copy, output, {&values, 1});
}

// One backward pass of PyTorch's, through any number of graphs.
class Pass {
 public:
  // `seeds` has one for each result that `seeded` marks.
  void add(const nb::list& inputs, PyObject* result, const std::vector<bool>& wanted,
           const std::vector<bool>& seeded, const nb::list& seeds) {
    const std::span<PyObject* const> results = tensors_in(result);
    for (size_t i = 0, next = 0; i < seeded.size(); ++i) {
      if (!seeded[i]) continue;
      const nb::object seed = seeds[next++];
      if (!nb::getattr(results[i], FINEGRAD_NAME("requires_grad")).is(Py_True)) continue;
      outputs_.append(nb::handle(results[i]));
      seeds_.append(seed);
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) inputs_.append(inputs[i]);
    }
  }

  // The same for a graph that is made anew. PyTorch's gradient mode must be on.
  void recompute(const PlainOp& op, const nb::list& inputs, const std::vector<bool>& wanted,
                 const std::vector<bool>& seeded, const nb::list& seeds) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) call_method(nb::object(inputs[i]), FINEGRAD_NAME("requires_grad_"));
    }
    add(inputs, op.call(inputs).ptr(), wanted, seeded, seeds);
  }

  // A gradient or None for each input that was wanted.
  nb::tuple run() const {
    static const nb::handle engine = nb::getattr(pytorch.engine, "run_backward").release();
    return nb::borrow<nb::tuple>(engine(nb::tuple(outputs_), nb::tuple(seeds_), true, false,
                                        nb::tuple(inputs_), true, false));
  }

 private:
  nb::list outputs_, seeds_, inputs_;
};

// With the tensor that owns it, which is a copy if the gradient is sparse or negated.
std::pair<Memory, nb::object> memory_of_gradient(nb::handle gradient) {
  if (const std::optional<Memory> memory = memory_of(gradient.ptr()))
    return {*memory, nb::borrow(gradient)};
  const nb::object plain =
      pytorch.module.attr("plain_gradient")(gradient).attr("to")(gradient.attr("dtype"));
  return {memory_of(plain.ptr()).value(), plain};
}

}  // namespace

// The gradients of some inputs in a plan: its inputs are the op's, then the seeds.
class PlainOp::Gradient final : public HostRoutine {
 public:
  Gradient(std::shared_ptr<const PlainOp> op, std::vector<bool> wanted, std::vector<bool> seeded)
      : op_(std::move(op)),
        name_(op_->name_ + " backward"),
        wanted_(std::move(wanted)),
        seeded_(std::move(seeded)) {}

  std::string_view name() const override { return name_; }

  nb::object operation(size_t /*inputs*/, size_t /*outputs*/) const override {
    const auto positions = [](const std::vector<bool>& marks) {
      nb::list marked;
      for (size_t i = 0; i < marks.size(); ++i) {
        if (marks[i]) marked.append(i);
      }
      return marked;
    };
    nb::object gradient = nb::module_::import_("finegrad._call.fallback")
                              .attr("Gradient")(op_->operation(wanted_.size(), seeded_.size()),
                                                positions(wanted_), positions(seeded_));
    gradient.attr("reached") = positions(wanted_);
    return gradient;
  }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    const auto as_lanes = [](std::span<const Array> arrays) {
      std::vector<LaneArray> lanes;
      for (const Array& array : arrays) lanes.push_back({array});
      return lanes;
    };
    run_lanes(1, as_lanes(outputs), as_lanes(inputs));
  }

  // Starting PyTorch's engine costs more than most gradients, so all lanes share one pass.
  void run_lanes(int64_t count, std::span<const LaneArray> outputs,
                 std::span<const LaneArray> inputs) const override {
    run_in_plan([&] {
      const TorchGradMode recording(true);
      Pass pass;
      std::vector<Array> arrays(inputs.size());
      for (int64_t lane = 0; lane < count; ++lane) {
        for (size_t i = 0; i < inputs.size(); ++i) arrays[i] = inputs[i][lane];
        pass.recompute(*op_, export_arrays(std::span(arrays).first(wanted_.size())), wanted_,
                       seeded_, export_arrays(std::span(arrays).subspan(wanted_.size())));
      }
      const nb::tuple gradients = pass.run();
      for (size_t i = 0; i < gradients.size(); ++i) {
        if (gradients[i].is_none()) fail(name_, " gave no gradient");
        copy_into(outputs[i % outputs.size()][static_cast<int64_t>(i / outputs.size())],
                  memory_of_gradient(gradients[i]).first, name_);
      }
    });
  }

 private:
  std::shared_ptr<const PlainOp> op_;
  std::string name_;
  std::vector<bool> wanted_, seeded_;
};

class PlainOp::Derivative final : public Function {
 public:
  Derivative(std::shared_ptr<const PlainOp> op, std::span<const Tensor> inputs, nb::object graph)
      : op_(std::move(op)), graph_(std::move(graph)) {
    for (const Tensor& input : inputs) storages_.push_back(&input.storage());
  }

  std::string_view name() const override { return op_->name(); }

  // PyTorch computes a convolution's gradients apart, and only those asked for.
  bool is_separable() const override { return graph_.get() && name().starts_with("conv"); }

  Tensors backward(const FunctionContext& context) override {
    if (modes.grad_enabled) {
      return differentiate_operation(op_->operation(context.saved.size(), context.grads.size()),
                                     context);
    }
    std::vector<bool> seeded;
    Tensors seeds;
    for (const Tensor& seed : context.grads) {
      seeded.push_back(seed.defined());
      if (seed.defined()) seeds.push_back(seed);
    }
    Tensors gradients = run(context, seeded, seeds);
    if (is_tracing()) trace(context, std::move(seeded), seeds, gradients);
    return gradients;
  }

 private:
  // A write gives a node copies of what it saved, and PyTorch's graph then has the new values.
  bool is_current(std::span<const Tensor> saved) const {
    const auto storage_of = [](const Tensor& x) { return &x.storage(); };
    return graph_.get() && std::ranges::equal(saved, storages_, {}, storage_of);
  }

  Tensors run(const FunctionContext& context, const std::vector<bool>& seeded,
              const Tensors& seeds) const {
    const Quiet quiet;
    Pass pass;
    nb::list given;
    for (const Tensor& seed : seeds) given.append(export_tensor(seed));
    if (is_current(context.saved)) {
      const std::span<PyObject* const> graph = items_of(graph_.get().ptr());
      pass.add(nb::borrow<nb::list>(graph[0]), graph[1], context.needs_grad, seeded, given);
    } else {
      const TorchGradMode recording(true);
      pass.recompute(*op_, export_inputs(context.saved), context.needs_grad, seeded, given);
    }
    const nb::tuple found = pass.run();
    Tensors gradients(context.needs_grad.size());
    for (size_t i = 0, next = 0; i < gradients.size(); ++i) {
      if (!context.needs_grad[i]) continue;
      const nb::object gradient = found[next++];
      if (!gradient.is_none()) gradients[i] = copy_of(memory_of_gradient(gradient).first);
    }
    return gradients;
  }

  void trace(const FunctionContext& context, std::vector<bool> seeded, const Tensors& seeds,
             const Tensors& gradients) const {
    std::vector<bool> reached;
    Tensors outputs;
    for (const Tensor& gradient : gradients) {
      reached.push_back(gradient.defined());
      if (gradient.defined()) outputs.push_back(gradient);
    }
    if (outputs.empty()) return;
    std::vector<bool> choice = reached;
    choice.insert(choice.end(), seeded.begin(), seeded.end());
    std::shared_ptr<const Routine> routine = op_->gradients_[choice].lock();
    if (!routine) {
      routine = std::make_shared<Gradient>(op_, std::move(reached), std::move(seeded));
      op_->gradients_[choice] = routine;
    }
    Tensors inputs(context.saved.begin(), context.saved.end());
    inputs.insert(inputs.end(), seeds.begin(), seeds.end());
    trace_routine(routine, outputs, inputs);
  }

  std::shared_ptr<const PlainOp> op_;
  Held graph_;
  std::vector<const Storage*> storages_;  // of the inputs, which the graph keeps alive
};

PlainOp::PlainOp(const PlainCall& call, std::string name, Manner manner)
    : function_(nb::borrow(call.function)),
      keywords_(nb::borrow(call.arguments.keywords)),
      constants_(nb::list()),
      name_(std::move(name)),
      manner_(manner) {
  auto constants = nb::borrow<nb::list>(constants_.get());
  for (PyObject* value : all_of(call.arguments)) {
    tensor_counts_.push_back(is_tensor(value)        ? -1
                             : is_tensor_list(value) ? static_cast<int>(Py_SIZE(value))
                                                     : 0);
    constants.append(tensor_counts_.back() == 0 ? frozen(value) : nb::none());
  }
}

bool PlainOp::has_constants_of(const Arguments& arguments) const {
  const std::span<PyObject* const> constants = items_of(constants_.get().ptr());
  for (size_t i = 0; i < constants.size(); ++i) {
    if (tensor_counts_[i] == 0 && !is_same_constant(constants[i], arguments.values[i]))
      return false;
  }
  return true;
}

nb::tuple PlainOp::fill(const nb::list& tensors) const {
  const std::span<PyObject* const> constants = items_of(constants_.get().ptr());
  nb::object values = own(PyTuple_New(std::ssize(constants)));
  Py_ssize_t next = 0;
  for (size_t i = 0; i < constants.size(); ++i) {
    const int count = tensor_counts_[i];
    nb::object value = count == 0  ? nb::borrow(constants[i])
                       : count < 0 ? nb::borrow(items_of(tensors.ptr())[next])
                                   : own(PyList_GetSlice(tensors.ptr(), next, next + count));
    next += std::abs(count);
    PyTuple_SET_ITEM(values.ptr(), i, value.release().ptr());
  }
  return nb::steal<nb::tuple>(values.release());
}

nb::object PlainOp::call(const nb::list& tensors) const {
  const nb::tuple values = fill(tensors);
  if (in_place()) {
    nb::object copy = call_method(nb::object(values[0]), FINEGRAD_NAME("clone"));
    PyTuple_SetItem(values.ptr(), 0, copy.release().ptr());
  }
  PyObject* keywords = keywords_.get().ptr();
  const size_t count = values.size() - (keywords != nullptr ? Py_SIZE(keywords) : 0);
  nb::object result = call_with(function_.get(), {items_of(values.ptr()).data(), count, keywords});
  gives_sequence_ = is_list_or_tuple(result.ptr());
  return result;
}

nb::object PlainOp::operation(size_t inputs, size_t outputs) const {
  const Quiet quiet;
  // An operation keeps only the places of its tensors.
  nb::list tensors;
  for (size_t i = 0; i < inputs; ++i) tensors.append(export_tensor(zeros({1})));
  const nb::tuple values = fill(tensors);
  PyObject* keywords = keywords_.get().ptr();
  const Arguments arguments{items_of(values.ptr()).data(),
                            values.size() - (keywords != nullptr ? Py_SIZE(keywords) : 0),
                            keywords};
  return nb::module_::import_("finegrad._call.fallback")
      .attr("plain_operation")(function_.get(), positional_of(arguments), keywords_of(arguments),
                               outputs, gives_sequence_, manner_.is_random);
}

std::shared_ptr<Function> PlainOp::derivative(std::span<const Tensor> inputs,
                                              nb::object graph) const {
  return std::make_shared<Derivative>(shared_from_this(), inputs, std::move(graph));
}

void PlainOp::run(std::span<const Array> outputs, std::span<const Array> inputs) const {
  run_in_plan([&] {
    const nb::object result = call(export_arrays(inputs));
    PyObject* object = result.ptr();
    const std::span<PyObject* const> results = tensors_in(object);
    if (results.size() != outputs.size()) fail(name_, " gave another number of results");
    for (size_t i = 0; i < outputs.size(); ++i) copy_into(outputs[i], memory_of(results[i]), name_);
  });
}

}  // namespace finegrad::python
