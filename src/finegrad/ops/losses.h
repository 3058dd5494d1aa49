// The common losses, as in torch.nn.functional. Inputs and targets have one shape and one dtype,
// except for class indices. A weight may be undefined.
#pragma once

#include "finegrad/tape/tensor.h"

namespace finegrad {

enum class Reduction : uint8_t { None, Mean, Sum };

Tensor mse_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::Mean);
Tensor l1_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::Mean);
Tensor smooth_l1_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::Mean,
                      double beta = 1);
Tensor huber_loss(const Tensor& x, const Tensor& target, Reduction reduction = Reduction::Mean,
                  double delta = 1);

// How the classes of a classification loss count.
struct ClassOptions {
  Tensor weight;
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::Mean;
};

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target,
                const ClassOptions& options = {});
// `target` holds class indices, or probabilities in the shape of `logits`.
Tensor cross_entropy(const Tensor& logits, const Tensor& target, const ClassOptions& options = {},
                     double label_smoothing = 0);

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target,
                            const Tensor& weight = {}, Reduction reduction = Reduction::Mean);
Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const Tensor& weight = {},
                                        Reduction reduction = Reduction::Mean,
                                        const Tensor& positive_weight = {});
Tensor kl_div(const Tensor& log_probabilities, const Tensor& target, Reduction reduction,
              bool log_target = false);

Tensor margin_ranking_loss(const Tensor& a, const Tensor& b, const Tensor& signs, double margin = 0,
                           Reduction reduction = Reduction::Mean);
Tensor triplet_margin_loss(const Tensor& anchor, const Tensor& positive, const Tensor& negative,
                           double margin = 1, double order = 2, double eps = 1e-6,
                           Reduction reduction = Reduction::Mean);
// Without the term that depends only on the target.
Tensor poisson_nll_loss(const Tensor& x, const Tensor& target, bool log_input = true,
                        double eps = 1e-8, Reduction reduction = Reduction::Mean);

}  // namespace finegrad
