#include "finegrad/ops/losses.h"

#include "finegrad/ops/backward.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/decisions.h"
#include "finegrad/ops/function.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/statistics.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// `losses` is a new result.
Tensor reduced(const Tensor& losses, Reduction reduction) {
  if (reduction == Reduction::None) return losses;
  if (losses.numel() == 1) return relabel(losses, Layout());
  return reduction == Reduction::Mean ? mean(losses) : sum(losses);
}

void expect_matching(std::string_view op, const Tensor& x, const Tensor& target) {
  expect_floating(op, x);
  expect_same_dtype(op, x, target);
  expect_same_shape(op, x, target);
}

Tensor difference(std::string_view op, const Tensor& x, const Tensor& target) {
  expect_matching(op, x, target);
  return x - target;
}

// Quadratic within `delta` of zero, and linear beyond.
Tensor robust_losses(std::string_view op, const Tensor& error, double delta) {
  expect(delta > 0, op, "a positive threshold", delta);
  return huber(error, delta);
}

// `losses` times a weight, if there is one, which must be a constant that broadcasts to them.
Tensor weighted(std::string_view op, const Tensor& losses, const Tensor& weight) {
  if (!weight.defined()) return losses;
  expect_same_dtype(op, losses, weight);
  expect(broadcasts_to(weight.shape(), losses.shape()) && !weight.requires_grad(), op,
         "a weight without gradient that broadcasts to the loss", "shape ", weight.shape());
  return losses * weight;
}

int class_dim(const Tensor& scores) { return scores.rank() > 1 ? 1 : 0; }

// Each class's scores times its weight.
Tensor by_class(std::string_view op, const Tensor& scores, const Tensor& weight) {
  expect(scores.rank() > 0 && scores.numel() > 0, op, "scores for classes", scores.shape());
  if (!weight.defined()) return scores;
  Dims shape = {scores.size(class_dim(scores))};
  expect(weight.shape() == shape, op, "a weight for each class", "shape ", weight.shape());
  while (shape.size() < scores.rank() - 1) shape.push_back(1);
  return weighted(op, scores, reshape(weight, shape));
}

// Each sample's score for its class.
Tensor scores_of(const Tensor& scores, const Tensor& classes) {
  const int dim = class_dim(scores);
  if (!is_tracing() && classes.numel() == 1) {
    if (const auto only = peek(classes).as<int64_t>(); only >= 0) return select(scores, dim, only);
  }
  return squeeze(gather(scores, dim, unsqueeze(classes, dim)), dim);
}

// Whether no sample is ignored. A trace must allow for other classes than these.
bool all_count(const Tensor& classes, int64_t ignored) {
  if (is_tracing() || !classes.layout()->contiguous) return false;
  const auto* first = reinterpret_cast<const int64_t*>(classes.view().data());
  return std::count(first, first + classes.numel(), ignored) == 0;
}

// The loss for class indices, with a share `smoothing` of each target spread over all classes.
Tensor class_loss(std::string_view op, const Tensor& log_probabilities, const Tensor& target,
                  const ClassOptions& options, double smoothing) {
  expect_floating(op, log_probabilities);
  const Tensor scores = by_class(op, log_probabilities, options.weight);
  const int dim = class_dim(scores);
  Dims shape = scores.shape();
  shape.erase(dim);
  expect(target.dtype() == DType::Int64 && target.shape() == shape, op,
         "an int64 class for each sample", name_of(target.dtype()), " of shape ", target.shape());
  if (smoothing == 0 && !options.weight.defined() && all_count(target, options.ignore_index)) {
    return reduced(-scores_of(scores, target), options.reduction);
  }
  const Tensor counts = target != options.ignore_index;
  const Tensor classes = where(counts, target, 0);
  Tensor gains = scores_of(scores, classes);
  if (smoothing > 0) gains = (1 - smoothing) * gains + smoothing * mean(scores, {dim});
  const Tensor losses = contiguous(where(counts, -gains, 0));
  if (options.reduction != Reduction::Mean) return reduced(losses, options.reduction);
  if (!options.weight.defined()) return sum(losses) / sum(counts);
  return sum(losses) / sum(where(counts, options.weight[classes], 0));
}

// PyTorch floors the logs at -100, and the gradient's divisor at 1e-12, so the one is not the
// derivative of the other.
Tensors bernoulli_losses(const Tensors& inputs, Tensors& saved) {
  const Tensor& p = inputs[0];
  const Tensor& target = inputs[1];
  saved = inputs;
  return {(target - 1) * clamp_min(log1p(-p), -100) - target * clamp_min(log(p), -100)};
}

Tensors bernoulli_gradients(const FunctionContext& context) {
  const Tensor& p = context.saved[0];
  const Tensor& grad = context.grads[0];
  return {grad * (p - context.saved[1]) / clamp_min((1 - p) * p, 1e-12F),
          context.needs_grad[1] ? grad * (log1p(-p) - log(p)) : Tensor()};
}

// The gradient is that of each square, or of their sum.
void squared_error_backward(Backward& b) {
  const Tensor slope = 2 * b.grad() * (b.saved_operand(0, 0) - b.saved_operand(1, 1));
  if (b.wants(0)) b.add(0, slope);
  if (b.wants(1)) b.add(1, -slope);
}
constexpr Rule kSquaredError{"mse_loss", squared_error_backward};

// As in PyTorch, it saves its operands, which are often alive anyway, and not their difference.
Tensor squared_error(const Tensor& x, const Tensor& target, bool summed) {
  Tensor result;
  {
    const NoGrad has_own_rule;
    const Tensor error = difference("mse_loss", x, target);
    result = summed ? sum_of_squares(error) : square(error);
  }
  if (!records(x, target)) return result;
  Node& node = attach(result, kSquaredError, 2, 2);
  node.edges()[0] = x.edge();
  node.edges()[1] = target.edge();
  save(node.saved()[0], x);
  save(node.saved()[1], target);
  return result;
}

}  // namespace

Tensor mse_loss(const Tensor& x, const Tensor& target, Reduction reduction) {
  const Observed op("mse_loss");
  const bool summed = reduction != Reduction::None && x.numel() > 1;
  const Tensor squares = squared_error(x, target, summed);
  if (!summed) return reduced(squares, reduction);
  return reduction == Reduction::Sum ? squares : squares / x.numel();
}

Tensor l1_loss(const Tensor& x, const Tensor& target, Reduction reduction) {
  return reduced(abs(difference("l1_loss", x, target)), reduction);
}

Tensor smooth_l1_loss(const Tensor& x, const Tensor& target, Reduction reduction, double beta) {
  if (beta == 0) return l1_loss(x, target, reduction);
  const Tensor losses =
      robust_losses("smooth_l1_loss", difference("smooth_l1_loss", x, target), beta);
  return reduced(beta == 1 ? losses : losses / beta, reduction);
}

Tensor huber_loss(const Tensor& x, const Tensor& target, Reduction reduction, double delta) {
  return reduced(robust_losses("huber_loss", difference("huber_loss", x, target), delta),
                 reduction);
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target,
                const ClassOptions& options) {
  const Observed observed("nll_loss");
  return class_loss("nll_loss", log_probabilities, target, options, 0);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const ClassOptions& options,
                     double label_smoothing) {
  const Observed observed("cross_entropy");
  constexpr std::string_view kOp = "cross_entropy";
  expect(label_smoothing >= 0 && label_smoothing <= 1, kOp, "smoothing from 0 to 1",
         label_smoothing);
  const int dim = class_dim(logits);
  const Tensor scores = log_softmax(logits, dim);
  if (target.shape() != logits.shape()) {
    return class_loss(kOp, scores, target, options, label_smoothing);
  }
  expect_same_dtype(kOp, logits, target);
  expect(options.ignore_index < 0, kOp, "no ignored class with probabilities",
         options.ignore_index);
  const Tensor gains = by_class(kOp, scores, options.weight);
  const double even_share = label_smoothing / static_cast<double>(logits.size(dim));
  const Tensor shares = label_smoothing > 0 ? target * (1 - label_smoothing) + even_share : target;
  return reduced(-sum(gains * shares, {dim}), options.reduction);
}

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, const Tensor& weight,
                            Reduction reduction) {
  constexpr std::string_view kOp = "binary_cross_entropy";
  static const auto function =
      custom_function(std::string(kOp), bernoulli_losses, bernoulli_gradients);
  expect_matching(kOp, probabilities, target);
  const auto in_range = [](const Tensor& x) { return (x >= 0) & (x <= 1); };
  expect(static_cast<bool>(all(in_range(probabilities) & in_range(target))), kOp,
         "values from 0 to 1", "others");
  return reduced(weighted(kOp, function({probabilities, target})[0], weight), reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const Tensor& weight, Reduction reduction,
                                        const Tensor& positive_weight) {
  constexpr std::string_view kOp = "binary_cross_entropy_with_logits";
  expect_matching(kOp, logits, target);
  Tensor gains = log_sigmoid(logits);
  if (positive_weight.defined()) {
    gains = gains * (weighted(kOp, target, positive_weight - 1) + 1);
  }
  return reduced(weighted(kOp, (1 - target) * logits - gains, weight), reduction);
}

Tensor margin_ranking_loss(const Tensor& a, const Tensor& b, const Tensor& signs, double margin,
                           Reduction reduction) {
  const Tensor lead = difference("margin_ranking_loss", a, b);
  expect_rank("margin_ranking_loss", signs, a.rank());
  return reduced(clamp_min(-signs * lead + margin, 0), reduction);
}

Tensor triplet_margin_loss(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                           double margin, double order, double eps, Reduction reduction) {
  constexpr std::string_view kOp = "triplet_margin_loss";
  expect(margin > 0 && anchor.rank() > 0, kOp, "vectors and a positive margin", margin);
  const auto distance = [&](const Tensor& other) {
    return vector_norm(difference(kOp, anchor, other) + eps, order, {-1});
  };
  return reduced(clamp_min(margin + distance(positive) - distance(negative), 0), reduction);
}

Tensor poisson_nll_loss(const Tensor& x, const Tensor& target, bool log_input, double eps,
                        Reduction reduction) {
  expect_floating("poisson_nll_loss", x);
  return reduced(log_input ? exp(x) - target * x : x - target * log(x + eps), reduction);
}

Tensor kl_div(const Tensor& log_probabilities, const Tensor& target, Reduction reduction,
              bool log_target) {
  expect_matching("kl_div", log_probabilities, target);
  if (log_target) return reduced(exp(target) * (target - log_probabilities), reduction);
  return reduced(xlogy(target, target) - target * log_probabilities, reduction);
}

}  // namespace finegrad
