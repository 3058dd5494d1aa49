// The rows of torch.nn.functional: activations, layers and losses.
#include "finegrad/ops/activations.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/layers.h"
#include "finegrad/ops/losses.h"
#include "finegrad/ops/recurrent.h"
#include "finegrad/ops/windows.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

using Maybe = const OptionalTensor&;
using Text = std::string_view;

template <Op kOp, class... Parameter>
Tensor activate(In x, Parameter... parameter) {
  expect_floating(info(kOp).name, x);
  return apply(kOp, x, parameter...);
}

Tensor gelu_by(In x, Text approximation) {
  if (approximation == "tanh") return gelu_tanh(x);
  return approximation == "none" ? activate<Op::Gelu>(x) : Tensor();
}

Reduction reduction_named(Text name) {
  if (name == "mean") return Reduction::Mean;
  expect(name == "sum" || name == "none", "reduction", "'none', 'mean' or 'sum'", name);
  return name == "sum" ? Reduction::Sum : Reduction::None;
}

Tensor divergence(In x, In target, Text reduction, bool log_target) {
  // PyTorch warns that 'mean' is seldom what is meant.
  if (reduction == "mean") return {};
  if (reduction != "batchmean") return kl_div(x, target, reduction_named(reduction), log_target);
  const Tensor total = kl_div(x, target, Reduction::Sum, log_target);
  return x.rank() > 0 ? total / x.size(0) : total;
}

template <Op kActivation>
Tensor simple_cell(In x, In hidden, In w_ih, In w_hh, Maybe b_ih, Maybe b_hh) {
  return rnn_cell(x, hidden, {w_ih, w_hh, b_ih, b_hh}, kActivation);
}

using Tensors = std::span<const Tensor>;

// The states are a list for an LSTM, and one tensor for the others.
template <Cell kCell, class States>
std::vector<Tensor> recurrent(In x, States states, Tensors weights, bool has_biases, int64_t depth,
                              double dropped, bool training, bool bidirectional, bool batch_first) {
  expect(dropped == 0 || !training, "rnn", "no dropout", dropped);
  const RecurrentLayers layers{kCell, weights, has_biases, depth, bidirectional, batch_first};
  if constexpr (kCell == Cell::Lstm) {
    return run_layers(layers, x, states);
  } else {
    return run_layers(layers, x, {&states, 1});
  }
}

template <Pooling kHow, int kDepth>
Tensor adaptive(In x, PyObject* size) {
  Axes sizes;
  if (!parse(size, sizes) || sizes.empty()) return {};
  return adaptive_pool(kHow, kDepth, x,
                       is_list_or_tuple(size) ? Dims(sizes) : Dims::filled(kDepth, sizes[0]));
}

// With the padding that is called 'valid', or 'same' where that is equal on both sides.
template <int kDepth>
Tensor convolve_by_name(In x, In weight, Maybe bias, const Axes& stride, Text padding,
                        const Axes& dilation, int64_t groups) {
  Sliding sliding{stride, {0}, dilation};
  if (padding != "valid") {
    const auto is_one = [](int64_t n) { return n == 1; };
    if (padding != "same" || !std::ranges::all_of(stride, is_one) ||
        !std::ranges::all_of(dilation, is_one)) {
      return {};
    }
    sliding.padding = Dims::filled(kDepth, 0);
    for (int i = 0; i < kDepth; ++i) {
      if (weight.size(i + 2) % 2 == 0) return {};
      sliding.padding[i] = weight.size(i + 2) / 2;
    }
  }
  return convolution(kDepth, x, weight, bias, sliding, groups);
}

template <int kDepth>
void def_windows() {
  const std::string name = std::to_string(kDepth) + "d";
  const std::string filter = "input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1";
  def("F.conv" + name, filter,
      [](In x, In weight, Maybe bias, const Axes& stride, const Axes& padding, const Axes& dilation,
         int64_t groups) {
        return convolution(kDepth, x, weight, bias, {stride, padding, dilation}, groups);
      });
  def("F.conv" + name, filter, convolve_by_name<kDepth>);
  const std::string window = "input, kernel_size, stride=None, padding=0, ";
  def("F.max_pool" + name, window + "dilation=1, ~ceil_mode=False, ~return_indices=False",
      [](In x, const Axes& size, const Axes& stride, const Axes& padding, const Axes& dilation) {
        return pool(Pooling::Max, kDepth, x, size,
                    {stride.empty() ? size : stride, padding, dilation});
      });
  def("F.avg_pool" + name,
      window + "~ceil_mode=False, ~count_include_pad=True" +
          (kDepth == 2 ? ", ~divisor_override=None" : ""),
      [](In x, const Axes& size, const Axes& stride, const Axes& padding) {
        return pool(Pooling::Mean, kDepth, x, size, {stride.empty() ? size : stride, padding});
      });
  def("F.adaptive_max_pool" + name, "input, output_size, ~return_indices=False",
      adaptive<Pooling::Max, kDepth>);
  def("F.adaptive_avg_pool" + name, "input, output_size", adaptive<Pooling::Mean, kDepth>);
}

void def_activations() {
  def("F.relu", "input, inplace=False", [](In x) { return relu(x); });
  def("F.relu6", "input, inplace=False", [](In x) { return hardtanh(x, 0, 6); });
  def("F.leaky_relu", "input, negative_slope=0.01, inplace=False", activate<Op::LeakyRelu, double>);
  def("F.elu", "input, alpha=1.0, inplace=False", activate<Op::Elu, double>);
  def("F.selu", "input, inplace=False", selu);
  def("F.celu", "input, alpha=1.0, inplace=False", celu);
  def("F.silu", "input, inplace=False", activate<Op::Silu>);
  def("F.mish", "input, inplace=False", mish);
  def("F.gelu", "input, *, approximate='none'", gelu_by);
  def("F.logsigmoid", "input", [](In x) { return contiguous(activate<Op::LogSigmoid>(x)); });
  def("F.softplus", "input, beta=1.0, threshold=20.0",
      [](In x, double beta, double limit) { return softplus(x, beta, limit); });
  def("F.softsign", "input", softsign);
  def("F.tanhshrink", "input", [](In x) { return x - tanh(x); });
  def("F.hardtanh", "input, min_val=-1.0, max_val=1.0, inplace=False", hardtanh);
  def("F.hardsigmoid", "input, inplace=False", hardsigmoid);
  def("F.hardswish", "input, inplace=False", hardswish);
  def("F.threshold", "input, threshold, value, inplace=False", threshold);
  def("F.glu", "input, dim=-1", glu);
  def("F.prelu", "input, weight", prelu);
}

void def_layers() {
  def("F.linear", "input, weight, bias=None",
      [](In x, In weight, Maybe bias) { return linear(x, weight, bias); });
  def("F.embedding",
      "input, weight, padding_idx=None, ~max_norm=None, ~norm_type=2.0, ~scale_grad_by_freq=False, "
      "~sparse=False",
      embedding);
  def("F.one_hot", "input, num_classes=-1", one_hot);
  def("F.layer_norm", "input, normalized_shape, weight=None, bias=None, eps=1e-5",
      [](In x, const Dims& shape, Maybe scale, Maybe bias, double eps) {
        return layer_norm(x, shape, scale, bias, eps);
      });
  def("F.rms_norm", "input, normalized_shape, weight=None, eps=None",
      [](In x, const Dims& shape, Maybe scale, std::optional<double> eps) {
        return rms_norm(x, shape, scale, eps);
      });
  def("F.group_norm", "input, num_groups, weight=None, bias=None, eps=1e-5",
      [](In x, int64_t groups, Maybe scale, Maybe bias, double eps) {
        return group_norm(x, groups, scale, bias, eps);
      });
  def("F.batch_norm",
      "input, running_mean, running_var, weight=None, bias=None, ~training=False, momentum=0.1, "
      "eps=1e-5",
      [](In x, In means, In variances, Maybe scale, Maybe bias, double, double eps) {
        return batch_norm(x, means, variances, scale, bias, eps);
      });
  def("F.scaled_dot_product_attention",
      "query, key, value, ~attn_mask=None, ~dropout_p=0.0, ~is_causal=False, *, scale=None",
      attention);
  def("F.normalize", "input, p=2.0, dim=1, eps=1e-12, ~out=None",
      [](In x, double p, const Axes& dims, double eps) { return normalize(x, p, dims, eps); });
  def("F.cosine_similarity", "x1, x2, dim=1, eps=1e-8", cosine_similarity);
}

void def_recurrent() {
  const Text layers =
      "input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first";
  def("torch.rnn_tanh", layers, recurrent<Cell::Tanh, In>);
  def("torch.rnn_relu", layers, recurrent<Cell::Relu, In>);
  def("torch.gru", layers, recurrent<Cell::Gru, In>);
  def("torch.lstm", layers, recurrent<Cell::Lstm, Tensors>);
  const Text cell = "input, hx, w_ih, w_hh, b_ih=None, b_hh=None";
  def("torch.rnn_tanh_cell", cell, simple_cell<Op::Tanh>);
  def("torch.rnn_relu_cell", cell, simple_cell<Op::Relu>);
  def("torch.gru_cell", cell, [](In x, In hidden, In w_ih, In w_hh, Maybe b_ih, Maybe b_hh) {
    return gru_cell(x, hidden, {w_ih, w_hh, b_ih, b_hh});
  });
  def("torch.lstm_cell", cell,
      [](In x, std::span<const Tensor> state, In w_ih, In w_hh, Maybe b_ih, Maybe b_hh) {
        expect(state.size() == 2, "lstm_cell", "a state of two tensors", state.size());
        return lstm_cell(x, state[0], state[1], {w_ih, w_hh, b_ih, b_hh});
      });
}

void def_losses() {
  const std::string reducing = "~size_average=None, ~reduce=None, reduction='mean'";
  const std::string by_class =
      "input, target, weight=None, ~size_average=None, ignore_index=-100, ~reduce=None, "
      "reduction='mean'";
  def("F.mse_loss", "input, target, " + reducing + ", ~weight=None",
      [](In x, In y, Text how) { return mse_loss(x, y, reduction_named(how)); });
  def("F.l1_loss", "input, target, " + reducing + ", ~weight=None",
      [](In x, In y, Text how) { return l1_loss(x, y, reduction_named(how)); });
  def("F.smooth_l1_loss", "input, target, " + reducing + ", beta=1.0",
      [](In x, In y, Text how, double beta) {
        return smooth_l1_loss(x, y, reduction_named(how), beta);
      });
  def("F.huber_loss", "input, target, reduction='mean', delta=1.0, ~weight=None",
      [](In x, In y, Text how, double delta) {
        return huber_loss(x, y, reduction_named(how), delta);
      });
  def("F.nll_loss", by_class, [](In x, In y, Maybe weight, int64_t ignored, Text how) {
    return nll_loss(x, y, {weight, ignored, reduction_named(how)});
  });
  def("F.cross_entropy", by_class + ", label_smoothing=0.0",
      [](In x, In y, Maybe weight, int64_t ignored, Text how, double smoothing) {
        return cross_entropy(x, y, {weight, ignored, reduction_named(how)}, smoothing);
      });
  def("F.binary_cross_entropy", "input, target, weight=None, " + reducing,
      [](In x, In y, Maybe weight, Text how) {
        return binary_cross_entropy(x, y, weight, reduction_named(how));
      });
  def("F.binary_cross_entropy_with_logits",
      "input, target, weight=None, " + reducing + ", pos_weight=None",
      [](In x, In y, Maybe weight, Text how, Maybe positive) {
        return binary_cross_entropy_with_logits(x, y, weight, reduction_named(how), positive);
      });
  def("F.margin_ranking_loss", "input1, input2, target, margin=0, " + reducing,
      [](In a, In b, In signs, double margin, Text how) {
        return margin_ranking_loss(a, b, signs, margin, reduction_named(how));
      });
  def("F.triplet_margin_loss",
      "anchor, positive, negative, margin=1.0, p=2, eps=1e-6, ~swap=False, " + reducing,
      [](In anchor, In near, In far, double margin, double p, double eps, Text how) {
        return triplet_margin_loss(anchor, near, far, margin, p, eps, reduction_named(how));
      });
  def("F.poisson_nll_loss",
      "input, target, log_input=True, ~full=False, ~size_average=None, eps=1e-8, ~reduce=None, "
      "reduction='mean'",
      [](In x, In y, bool log_input, double eps, Text how) {
        return poisson_nll_loss(x, y, log_input, eps, reduction_named(how));
      });
  def("F.kl_div", "input, target, " + reducing + ", log_target=False", divergence);
}

}  // namespace

void def_nn() {
  def_activations();
  def_layers();
  def_recurrent();
  def_windows<1>();
  def_windows<2>();
  def_losses();
}

}  // namespace finegrad::python
