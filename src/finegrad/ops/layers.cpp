#include "finegrad/ops/layers.h"

#include <cmath>
#include <limits>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/fused.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/rearrange.h"
#include "finegrad/ops/record.h"
#include "finegrad/ops/statistics.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// Over the last dimensions of `x`, which must have the sizes `shape`.
Tensor normalized(std::string_view op, const Tensor& x, const Dims& shape, bool centred,
                  const Tensor& scale, const Tensor& bias, double eps) {
  expect_floating(op, x);
  const int lead = x.rank() - shape.size();
  expect(!shape.empty() && lead >= 0 &&
             std::equal(shape.begin(), shape.end(), x.shape().begin() + lead),
         op, "an input that ends in the normalized shape", x.shape(), " and ", shape);
  for (const Tensor* parameter : {&scale, &bias}) {
    if (!parameter->defined()) continue;
    expect_same_dtype(op, x, *parameter);
    expect(parameter->shape() == shape, op, "parameters of the normalized shape",
           parameter->shape(), " and ", shape);
  }
  Tensor result = fused_norm(x, shape.size(), centred, scale, bias, eps);
  if (result.defined()) return result;
  Dims dims;
  for (int dim = lead; dim < x.rank(); ++dim) dims.push_back(dim);
  result = contiguous(centred ? x - mean(x, dims, true) : x);
  result = result * rsqrt(mean(square(result), dims, true) + eps);
  if (scale.defined()) result = result * scale;
  return bias.defined() ? result + bias : result;
}

void expect_channels(std::string_view op, const Tensor& x) {
  expect_floating(op, x);
  expect(x.rank() >= 2 && x.numel() > 0, op, "a batch of channels", "shape ", x.shape());
  expect_small(op, x.numel());
  expect_row_major(op, x);
}

// `x` combined with a value for each channel, if there are any.
Tensor by_channel(std::string_view op, Op combine, const Tensor& x, Tensor values) {
  if (!values.defined()) return x;
  expect_same_dtype(op, x, values);
  expect(values.shape() == Dims{x.size(1)}, op, "a value for each channel", values.shape());
  while (values.rank() < x.rank() - 1) values = unsqueeze(values, -1);
  return apply(combine, x, values);
}

Tensor channel_affine(std::string_view op, const Tensor& x, const Tensor& scale,
                      const Tensor& bias) {
  return by_channel(op, Op::Add, by_channel(op, Op::Mul, x, scale), bias);
}

// PyTorch floors the norm's value, and leaves its gradient as it was.
Tensor direction(const Tensor& x, int64_t dim, double eps) {
  const Tensor length = vector_norm(x, 2, {dim}, true);
  return x / (length + relu(eps - detach(length)));
}

// What the input and the state add to each of a cell's gates.
std::pair<Tensor, Tensor> gate_terms(std::string_view op, const Tensor& x, const Tensor& hidden,
                                     const CellWeights& weights, int64_t gates) {
  expect_floating(op, x);
  expect_same_dtype(op, x, hidden);
  expect_rank(op, hidden, 2);
  Tensor from_input = linear(x, weights.input, weights.input_bias);
  Tensor from_state = linear(hidden, weights.hidden, weights.hidden_bias);
  expect_same_shape(op, from_input, from_state);
  expect(from_state.shape() == Dims{hidden.size(0), gates * hidden.size(1)}, op,
         "weights for each gate", weights.hidden.shape(), " for a state of ", hidden.shape());
  return {std::move(from_input), std::move(from_state)};
}

}  // namespace

Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<int64_t> padding) {
  const Observed observed("embedding");
  expect_rank("embedding", weight, 2);
  Tensor rows = index_select(weight, 0, flatten(indices));
  if (indices.rank() != 1) {
    Dims shape = indices.shape();
    shape.push_back(weight.size(1));
    rows = relabel(rows, Layout::contiguous(shape));
  }
  if (!padding) return rows;
  const int64_t row = *padding < 0 ? *padding + weight.size(0) : *padding;
  expect(row >= 0 && row < weight.size(0), "embedding", "a padding index in the table", *padding);
  return where(unsqueeze(indices == row, -1), detach(rows), rows);
}

Tensor one_hot(const Tensor& indices, int64_t classes) {
  expect(indices.dtype() == DType::Int64, "one_hot", "int64 indices", name_of(indices.dtype()));
  const int64_t count = classes == -1 ? amax(indices).item<int64_t>() + 1 : classes;
  expect(count > 0, "one_hot", "a positive number of classes", count);
  const Tensor positions = unsqueeze(indices, -1);
  Dims shape = indices.shape();
  shape.push_back(count);
  Tensor result = zeros(shape, DType::Int64);
  scatter(result, -1, positions, expand(constant(1, DType::Int64), positions.shape()));
  return result;
}

Tensor layer_norm(const Tensor& x, const Dims& shape, const Tensor& scale, const Tensor& bias,
                  double eps) {
  const Observed observed("layer_norm");
  return normalized("layer_norm", x, shape, true, scale, bias, eps);
}

Tensor rms_norm(const Tensor& x, const Dims& shape, const Tensor& scale,
                std::optional<double> eps) {
  const double rounding = x.dtype() == DType::Float32 ? std::numeric_limits<float>::epsilon()
                                                      : std::numeric_limits<double>::epsilon();
  if (x.rank() >= 4) expect_row_major("rms_norm", x);
  return normalized("rms_norm", x, shape, false, scale, {}, eps.value_or(rounding));
}

Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& scale, const Tensor& bias,
                  double eps) {
  constexpr std::string_view kOp = "group_norm";
  expect_channels(kOp, x);
  expect(groups > 0 && x.size(1) % groups == 0 && x.numel() > groups * x.size(0), kOp,
         "equal groups of several elements", groups, " for ", x.shape());
  const Tensor rows = reshape(x, {x.size(0), groups, -1});
  const Tensor unit = layer_norm(rows, {rows.size(2)}, {}, {}, eps);
  return channel_affine(kOp, reshape(unit, x.shape()), scale, bias);
}

Tensor batch_norm(const Tensor& x, const Tensor& means, const Tensor& variances,
                  const Tensor& scale, const Tensor& bias, double eps) {
  const Observed observed("batch_norm");
  constexpr std::string_view kOp = "batch_norm";
  expect_channels(kOp, x);
  expect(eps > 0 && !means.requires_grad() && !variances.requires_grad(), kOp,
         "a positive eps, and statistics without gradients", "others");
  expect_same_dtype(kOp, x, variances);
  const Tensor centred = by_channel(kOp, Op::Sub, x, means);
  return channel_affine(kOp, by_channel(kOp, Op::Mul, centred, rsqrt(variances + eps)), scale,
                        bias);
}

Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 std::optional<double> scale) {
  const Observed observed("attention");
  constexpr std::string_view kOp = "attention";
  for (const Tensor* x : {&query, &key, &value}) {
    expect(x->rank() >= 2 && x->numel() > 0, kOp, "rows with elements", "shape ", x->shape());
  }
  expect_floating(kOp, query);
  expect_small(kOp, query.numel() / query.size(-1) * key.size(-2));
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(query.size(-1))));
  const Tensor scores = matmul(query, transpose(key, -1, -2)) * factor;
  // PyTorch gives no weight to a row whose scores are all minus infinity.
  const Tensor is_blank = all(scores == -std::numeric_limits<double>::infinity(), {-1}, true);
  Tensor result = matmul(where(is_blank, 0, softmax(where(is_blank, 0, scores), -1)), value);
  if (is_row_major(query)) return result;
  // For heads of one shape, PyTorch has a kernel whose result follows the query.
  const auto has_heads = [&](const Tensor& x) {
    return x.rank() == 4 && x.size(0) == query.size(0) && x.size(1) == query.size(1) &&
           x.size(3) == query.size(3) && x.strides()[3] == 1;
  };
  const bool follows = has_heads(query) && has_heads(key) && has_heads(value);
  return follows ? in_order_of(query, result) : result;
}

Tensor normalize(const Tensor& x, double order, const Dims& dims, double eps) {
  return x / clamp_min(vector_norm(x, order, dims, true), eps);
}

Tensor cosine_similarity(const Tensor& a, const Tensor& b, int64_t dim, double eps) {
  expect_same_dtype("cosine_similarity", a, b);
  expect(eps >= 0, "cosine_similarity", "an eps that is not negative", eps);
  const Dims shape = broadcast_shapes("cosine_similarity", a.shape(), b.shape());
  return sum(direction(expand(a, shape), dim, eps) * direction(expand(b, shape), dim, eps), {dim});
}

Tensor rnn_cell(const Tensor& x, const Tensor& hidden, const CellWeights& weights, Op activation) {
  const auto [from_input, from_state] = gate_terms("rnn_cell", x, hidden, weights, 1);
  return apply(activation, from_input + from_state);
}

Tensor gru_cell(const Tensor& x, const Tensor& hidden, const CellWeights& weights) {
  const auto [from_input, from_state] = gate_terms("gru_cell", x, hidden, weights, 3);
  const int64_t width = hidden.size(1);
  const Tensor gates =
      sigmoid(narrow(from_input, 1, 0, 2 * width) + narrow(from_state, 1, 0, 2 * width));
  const Tensor recalled = narrow(gates, 1, 0, width) * narrow(from_state, 1, 2 * width, width);
  const Tensor draft = tanh(narrow(from_input, 1, 2 * width, width) + recalled);
  return (hidden - draft) * narrow(gates, 1, width, width) + draft;
}

std::pair<Tensor, Tensor> lstm_cell(const Tensor& x, const Tensor& hidden, const Tensor& memory,
                                    const CellWeights& weights) {
  expect_same_shape("lstm_cell", hidden, memory);
  expect_same_dtype("lstm_cell", hidden, memory);
  const auto [from_input, from_state] = gate_terms("lstm_cell", x, hidden, weights, 4);
  const std::vector<Tensor> gates = chunk(from_input + from_state, 4, 1);
  const Tensor kept = sigmoid(gates[1]) * memory;
  const Tensor updated = kept + sigmoid(gates[0]) * tanh(gates[2]);
  return {sigmoid(gates[3]) * tanh(updated), updated};
}

}  // namespace finegrad
