#include "finegrad/dag/evaluate.h"

#include "finegrad/autograd/grad.h"
#include "finegrad/dag/levels.h"
#include "finegrad/ops/compose.h"
#include "finegrad/tensor/pool_vector.h"
#include "finegrad/trace/portable.h"

namespace finegrad::dag {
namespace {

Tensor evaluate_in_ops(const Evaluation& evaluation, std::span<const Tensor> operands) {
  Tensors results;
  for (size_t m = 0; m < evaluation.wirings.size(); ++m) {
    results.push_back(evaluate_by_levels(*evaluation.wirings[m], operands[0],
                                         operands[weight_of(m)], operands[bias_of(m)],
                                         evaluation.all_units));
  }
  return evaluation.is_population ? stack(results) : results[0];
}

// Saves the operands, and then the values.
class Derivative final : public Function {
 public:
  explicit Derivative(Problem problem) : problem_(std::move(problem)) {}
  std::string_view name() const override { return "DagNet"; }

  Tensors backward(const FunctionContext& context) override {
    if (modes.grad_enabled) return with_history(operands_of(context), context);
    return problem_.backward(operands_of(context), context.saved.back(), context.grads[0],
                             context.needs_grad);
  }

  bool is_separable() const override { return true; }
  Tensors first_half(const FunctionContext& context, const std::vector<bool>& later,
                     Postponed& rest) override {
    std::vector<bool> now = context.needs_grad;
    for (size_t i = 1; i < now.size(); ++i) now[i] = now[i] && !later[i];
    if (now == context.needs_grad) return backward(context);
    rest.finish = [problem = problem_](const FunctionContext& second) {
      std::vector<bool> wanted = second.needs_grad;
      wanted[0] = false;
      return problem.finish_backward(second.saved.back(), second.grads[0], wanted);
    };
    for (size_t i = 0; i < now.size(); ++i) rest.unread.push_back(i);
    return problem_.backward(operands_of(context), context.saved.back(), context.grads[0], now,
                             &rest.kept.emplace_back());
  }

 private:
  static std::span<const Tensor> operands_of(const FunctionContext& context) {
    return context.saved.first(context.saved.size() - 1);
  }

  // Copies stand for the operands, since one of those may have been computed from another.
  Tensors with_history(std::span<const Tensor> operands, const FunctionContext& context) const {
    Tensors copies(operands.begin(), operands.end());
    Tensors wanted;
    for (size_t i = 0; i < copies.size(); ++i) {
      if (context.needs_grad[i]) wanted.push_back(copies[i] = clone(copies[i]));
    }
    const Tensor result = evaluate_in_ops(problem_.evaluation(), copies);
    const Tensors found = grad({&result, 1}, wanted, context.grads, {.create_graph = true});
    Tensors gradients(operands.size());
    auto next = found.begin();
    for (size_t i = 0; i < copies.size(); ++i) {
      if (context.needs_grad[i]) gradients[i] = *next++;
    }
    return gradients;
  }

  Problem problem_;
};

}  // namespace

Tensor evaluate(const SharedEvaluation& evaluation, std::span<const Tensor> operands) {
  Problem problem(evaluation, operands);
  if (Portable::current()) return evaluate_in_ops(*evaluation, operands);
  const bool records = modes.grad_enabled && std::ranges::any_of(operands, &Tensor::requires_grad);
  const Problem::Forward done = problem.forward(operands, records);
  if (!records) return done.result;
  PoolVector<Tensor> saved;
  saved.reserve(operands.size() + 1);
  saved.assign(operands.begin(), operands.end());
  saved.push_back(done.values);
  return record_function(
      std::allocate_shared<Derivative>(PoolAllocator<Derivative>(), std::move(problem)), operands,
      {&done.result, 1}, saved)[0];
}

}  // namespace finegrad::dag
