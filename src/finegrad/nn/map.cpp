// Counts are not atomic, so no two slices share a tensor: each borrows its arguments' memory under
// leaves of its own, and has a tape of its own. Threads see the caller's tensors only as raw
// arrays.
#include "finegrad/nn/map.h"

#include <atomic>

#include "finegrad/autograd/grad.h"
#include "finegrad/autograd/history.h"
#include "finegrad/kernels/arrays.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/nn/slices.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/decisions.h"
#include "finegrad/ops/rearrange.h"
#include "finegrad/ops/record.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

constexpr std::string_view kOp = "map";

int all_threads() { return kernels::threads_for(INT64_MAX); }

Dims trailing(const Dims& shape, int dims) { return std::span(shape.begin() + dims, shape.end()); }

Dims joined(Dims front, const Dims& back) {
  for (const int64_t size : back) front.push_back(size);
  return front;
}

struct ReadOnly final : Lender {
  void before_write(Root& /*root*/, bool /*recorded*/) override {
    fail(kOp, ": the function wrote to an argument; write to a clone of it");
  }
};

// A contiguous tensor as rows, one for each position in its first `dims` dimensions. Without such
// dimensions, every row is the whole. Any thread may use it.
class Rows {
 public:
  Rows() = default;
  Rows(Tensor values, int dims)
      : values_(std::move(values)),
        layout_(Layout::contiguous(trailing(values_.shape(), dims))),
        step_(dims == 0 ? 0 : layout_->numel) {}

  const Tensor& values() const { return values_; }
  const Dims& shape() const { return layout_->sizes; }
  Array operator[](int64_t row) const {
    return {values_.storage().at(values_.offset() + row * step_), layout_.get(), values_.dtype()};
  }
  Tensor lend(int64_t row) const {
    return borrow((*this)[row].data, layout_, values_.dtype(), std::make_unique<ReadOnly>());
  }

 private:
  Tensor values_;
  Layout layout_;
  int64_t step_ = 0;
};

// The function's arguments and results for one slice.
struct Call {
  Tensors arguments;
  Tensors results;
};

// The node saves this as the lender of an empty tensor, so the sweep that frees what nodes have
// saved frees the slices' tapes too.
struct Tapes final : Lender {
  std::vector<Rows> arguments;
  std::vector<Call> slices;
  std::vector<uint64_t> paths;  // as in `run_slices`
};

// Calls `f` with the storages of these tensors, and with those that their histories saved.
template <class F>
void for_each_storage(const Tensors& tensors, const F& f) {
  for (const Tensor& x : tensors) {
    if (x.defined()) f(x.storage());
  }
  const History history(tensors);
  for (const History::Entry& entry : history.entries()) {
    for (const Saved& saved : entry.node->saved()) {
      if (saved.storage) f(*saved.storage);
    }
  }
}

// Tells the trace that a slice may use these.
void declare_own(const Tensors& tensors) {
  for_each_storage(tensors, [](Storage& storage) {
    if (!recorder->knows(storage)) recorder->declare(storage, TraceBuffer::Origin::Input);
  });
}

// A custom function can take or save a tensor that no op reads, which a trace would miss.
void trace_history(const Call& slice) {
  for_each_storage(slice.results, [](const Storage& storage) { recorder->buffer_of(storage); });
  const History history(slice.results);
  for (const History::Entry& entry : history.entries()) {
    const auto is_it = [&](const Tensor& x) { return x.root().node.get() == entry.node; };
    if (entry.node->is_leaf() && std::ranges::none_of(slice.arguments, is_it)) {
      refuse_replay("it reaches a leaf that is not an argument");
    }
  }
}

class Map final : public Function {
 public:
  Map(std::function<Tensors(const Tensors&)> f, const Dims& leading, size_t sliced)
      : f_(std::move(f)),
        leading_(leading),
        count_(Layout::contiguous(leading)->numel),
        sliced_(sliced) {}

  std::string_view name() const override { return kOp; }

  // The plain loop, which a plan can batch and a sweep can differentiate twice.
  Tensors in_turn(const Tensors& arguments) const {
    Tensors rows = arguments;
    for (size_t i = 0; i < sliced_; ++i) rows[i] = flatten(rows[i], 0, leading_.size() - 1);
    std::vector<Tensors> columns;
    Tensors first;
    for (int64_t row = 0; row < count_; ++row) {
      Tensors given = rows;
      for (size_t i = 0; i < sliced_; ++i) given[i] = rows[i][row];
      const Tensors results = f_(given);
      if (row == 0) first = results;
      expect_alike(results, first, row);
      columns.resize(results.size());
      for (size_t i = 0; i < results.size(); ++i) columns[i].push_back(results[i]);
    }
    Tensors stacked;
    for (const Tensors& column : columns) stacked.push_back(unflatten(stack(column), 0, leading_));
    return stacked;
  }

  // Fills `tapes`, and returns results without history, or nothing if threads cannot share `f`.
  std::optional<Tensors> on_threads(const Tensors& arguments, Tapes& tapes) const {
    std::vector<bool> needs_grad;
    for (const Tensor& x : arguments) needs_grad.push_back(records(x));
    const bool recorded = std::ranges::count(needs_grad, true) > 0;
    for (size_t i = 0; i < arguments.size(); ++i) {
      // The tapes read these later, when the caller may have written to its own.
      const Tensor x = detach(arguments[i]);
      tapes.arguments.emplace_back(recorded ? contiguous_copy(x) : contiguous(x), dims_of(i));
    }
    tapes.slices.resize(recorded ? count_ : 1);
    tapes.paths.resize(count_);
    std::vector<Rows> outputs;
    const auto forward = [&](int64_t row, int /*part*/) {
      Call slice;
      for (size_t i = 0; i < arguments.size(); ++i) {
        slice.arguments.push_back(tapes.arguments[i].lend(row).set_requires_grad(needs_grad[i]));
      }
      if (is_tracing()) declare_own(slice.arguments);
      slice.results = f_(slice.arguments);
      confirm_slice();
      expect_alike(slice.results, row == 0 ? slice.results : tapes.slices[0].results, row);
      if (is_tracing()) trace_history(slice);
      if (row == 0) outputs = room_for(slice.results);
      gather(slice.results, outputs, row);
      if (recorded || row == 0) tapes.slices[row] = std::move(slice);
    };
    const Observed op(kOp);
    if (const Unobserved slices; run_slices(tapes.paths, all_threads(), forward))
      return std::nullopt;
    if (op) op.notes(values_of(outputs), arguments);
    return values_of(outputs);
  }

  // The saved tensors are the arguments, then the tapes.
  Tensors backward(const FunctionContext& context) override {
    if (modes.grad_enabled) return backward_with_history(context);
    refuse_replay("it runs the backward of an earlier map");
    const Untraced untraced;
    const auto& tapes = static_cast<const Tapes&>(*context.saved.back().storage().lender);
    std::vector<Rows> seeds;
    for (const Tensor& seed : context.grads) {
      seeds.push_back(seed.defined() ? Rows(contiguous(seed), leading_.size()) : Rows());
    }
    // A shared argument has a row of partial sums for each thread.
    const int threads = static_cast<int>(std::min<int64_t>(all_threads(), count_));
    const std::vector<size_t> asked = positions_of(context.needs_grad);
    std::vector<Rows> sums;
    for (const size_t i : asked) {
      const Rows& x = tapes.arguments[i];
      const Dims front = i < sliced_ ? leading_ : Dims{threads};
      sums.emplace_back(zeros(joined(front, x.shape()), x.values().dtype()), front.size());
    }
    std::vector<std::atomic<bool>> reached(asked.size());
    const auto backward = [&](int64_t row, int part) {
      const Tensors found = sweep(tapes.slices[row], asked, seeds, row);
      confirm_slice();
      for (size_t k = 0; k < asked.size(); ++k) {
        if (!found[k].defined()) continue;
        const Array into = sums[k][asked[k] < sliced_ ? row : part];
        kernels::combine(Write::Sum, into, found[k].view().array());
        if (!reached[k]) reached[k] = true;
      }
    };
    std::vector<uint64_t> paths = tapes.paths;
    {
      const Unobserved slices;
      if (const auto left = run_slices(paths, threads, backward)) {
        for (const int64_t row : *left) backward(row, 0);
      }
    }
    if (const Observed op(kOp); op) op.notes(values_of(sums), context.grads);
    // The sweep adds up the partial sums, as it does whatever an input broadcasts to.
    Tensors gradients(context.needs_grad.size());
    for (size_t k = 0; k < asked.size(); ++k) {
      if (reached[k]) gradients[asked[k]] = sums[k].values();
    }
    return gradients;
  }

 private:
  int dims_of(size_t argument) const { return argument < sliced_ ? leading_.size() : 0; }

  std::vector<Rows> room_for(const Tensors& first) const {
    std::vector<Rows> outputs;
    const Untraced they_are_not_the_slices;
    for (const Tensor& x : first) {
      const Layout layout = Layout::contiguous(joined(leading_, x.shape()));
      outputs.emplace_back(allocate(layout, x.dtype()), leading_.size());
    }
    return outputs;
  }

  static void expect_alike(const Tensors& results, const Tensors& first, int64_t row) {
    expect(results.size() == first.size(), kOp, "as many results from every slice", results.size(),
           " from slice ", row, " and ", first.size(), " from the first");
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor& x = results[i];
      expect(x.defined(), kOp, "defined results", "an undefined one from slice ", row);
      expect(x.shape() == first[i].shape() && x.dtype() == first[i].dtype(), kOp,
             "one shape and dtype from every slice", name_of(x.dtype()), ' ', x.shape(),
             " from slice ", row, " and ", name_of(first[i].dtype()), ' ', first[i].shape(),
             " from the first");
    }
  }

  static void gather(const Tensors& results, const std::vector<Rows>& outputs, int64_t row) {
    for (size_t i = 0; i < results.size(); ++i) {
      const Array from = results[i].view().array();
      kernels::map(Op::Copy, outputs[i][row], {&from, 1});
    }
  }

  static Tensors values_of(const std::vector<Rows>& rows) {
    Tensors values;
    for (const Rows& each : rows) values.push_back(each.values());
    return values;
  }

  static std::vector<size_t> positions_of(const std::vector<bool>& flags) {
    std::vector<size_t> positions;
    for (size_t i = 0; i < flags.size(); ++i) {
      if (flags[i]) positions.push_back(i);
    }
    return positions;
  }

  // The gradients of the arguments at `asked`. Results that need no gradient take no seed.
  static Tensors gradients_of(const Call& slice, const std::vector<size_t>& asked, Tensors seeds,
                              GradOptions options) {
    for (size_t i = 0; i < seeds.size(); ++i) {
      if (!slice.results[i].requires_grad()) seeds[i] = Tensor();
    }
    Tensors inputs;
    for (const size_t i : asked) inputs.push_back(slice.arguments[i]);
    return grad(slice.results, inputs, seeds, options);
  }

  static Tensors sweep(const Call& slice, const std::vector<size_t>& asked,
                       const std::vector<Rows>& seeds, int64_t row) {
    Tensors own;
    for (const Rows& seed : seeds)
      own.push_back(seed.values().defined() ? seed.lend(row) : Tensor());
    if (is_tracing()) {
      declare_own(slice.results);
      declare_own(own);
    }
    return gradients_of(slice, asked, std::move(own), {.retain_graph = true});
  }

  // The slices' tapes end at leaves of their own, so this runs `f` again on the caller's tape.
  // Clones keep apart arguments that are one tensor, or that depend on each other.
  Tensors backward_with_history(const FunctionContext& context) const {
    Call whole;
    for (const Tensor& x : context.saved.first(context.needs_grad.size())) {
      whole.arguments.push_back(clone(x));
    }
    whole.results = in_turn(whole.arguments);
    const std::vector<size_t> asked = positions_of(context.needs_grad);
    const Tensors found = gradients_of(whole, asked, {context.grads.begin(), context.grads.end()},
                                       {.create_graph = true});
    Tensors gradients(context.needs_grad.size());
    for (size_t k = 0; k < asked.size(); ++k) gradients[asked[k]] = found[k];
    return gradients;
  }

  std::function<Tensors(const Tensors&)> f_;
  Dims leading_;
  int64_t count_;
  size_t sliced_;  // how many of the arguments, from the first
};

Dims leading_sizes(int dims, const Tensors& inputs) {
  expect(!inputs.empty() && dims > 0, kOp, "inputs and leading dimensions", inputs.size(),
         " inputs and ", dims, " dimensions");
  for (const Tensor& x : inputs) {
    expect(x.rank() >= dims &&
               std::equal(x.shape().begin(), x.shape().begin() + dims, inputs[0].shape().begin()),
           kOp, "inputs that share their leading dimensions", "shapes ", inputs[0].shape(), " and ",
           x.shape(), " for ", dims, " of them");
  }
  const Dims leading = std::span(inputs[0].shape().begin(), dims);
  expect(std::ranges::min(leading) > 0, kOp, "a slice, to learn the results' shapes from", "shape ",
         inputs[0].shape());
  return leading;
}

}  // namespace

Tensors map(const std::function<Tensors(const Tensors&)>& f, int dims, const Tensors& inputs,
            const Tensors& shared) {
  Tensors arguments = inputs;
  arguments.insert(arguments.end(), shared.begin(), shared.end());
  expect(std::ranges::all_of(arguments, &Tensor::defined), kOp, "tensors", "an undefined one");
  const auto node = std::make_shared<Map>(f, leading_sizes(dims, inputs), inputs.size());
  if (is_tracing() || decisions != nullptr) return node->in_turn(arguments);

  auto tapes = std::make_unique<Tapes>();
  const std::optional<Tensors> results = node->on_threads(arguments, *tapes);
  if (!results) return node->in_turn(arguments);
  Tensors saved = arguments;
  saved.push_back(borrow(nullptr, Layout::contiguous({0}), DType::Bool, std::move(tapes)));
  return record_function(node, arguments, *results, saved);
}

Tensor map(const std::function<Tensor(const Tensor&)>& f, int dims, const Tensor& x) {
  return map([f](const Tensors& slices) { return Tensors{f(slices[0])}; }, dims, Tensors{x})[0];
}

}  // namespace finegrad
