#include "finegrad/dag/levels.h"

#include <limits>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/ordering.h"

namespace finegrad::dag {
namespace {

Tensor quick_tanh(const Tensor& z) { return tanh(z); }
Tensor clip(const Tensor& z, double limit) { return clamp_max(clamp_min(z, -limit), limit); }

Tensor activate(Activation activation, const Tensor& z) {
  switch (activation) {
#define FINEGRAD_ACTIVATION(Enum, name, Reads, value, gradient) \
  case Activation::Enum:                                        \
    return value;
#include "finegrad/kernels/activation_table.inc"
  }
  return z;
}

// `terms` is [rows, degree, batch].
Tensor aggregate(Aggregation how, const Tensor& terms) {
  const auto pick = [&](const Tensor& places) { return gather(terms, 1, places); };
  switch (how) {
    case Aggregation::Product:
      return prod(terms, {1});
    case Aggregation::Max:
      return squeeze(pick(argmax(terms, 1, true)), 1);
    case Aggregation::Min:
      return squeeze(pick(argmin(terms, 1, true)), 1);
    case Aggregation::MaxAbs:
      return squeeze(pick(argmax(abs(terms), 1, true)), 1);
    case Aggregation::Median: {
      const int64_t n = terms.size(1);
      const Tensor middle = pick(slice(argsort(terms, 1), 1, (n - 1) / 2, n / 2 + 1));
      return where(any(isnan(terms), {1}), std::numeric_limits<double>::quiet_NaN(),
                   mean(middle, {1}));
    }
    default:
      return sum(terms, {1});
  }
}

}  // namespace

Tensor index_tensor(std::span<const int32_t> numbers) {
  const std::vector<int64_t> wide(numbers.begin(), numbers.end());
  return tensor<int64_t>(wide, {std::ssize(wide)});
}

std::vector<Step> steps_of(const Wiring& wiring, bool all_units) {
  const std::vector<int32_t>& first = wiring.sources.first;
  std::vector<Step> steps;
  const int32_t last_group = wiring.stages_for(all_units).back().last_group;
  for (int32_t number = wiring.stages[0].last_group; number < last_group; ++number) {
    const Group& group = wiring.groups[number];
    for (int32_t row = group.row; row < group.row + group.count; ++row) {
      const int64_t degree = first[row + 1] - first[row];
      if (steps.empty() || wiring.levels[row] != wiring.levels[row - 1] ||
          steps.back().activation != group.activation ||
          steps.back().aggregation != group.aggregation ||
          (steps.back().degree != degree && group.aggregation != Aggregation::Sum)) {
        steps.push_back(
            {row, 0, first[row], 0, group.activation, group.aggregation, degree, false});
      }
      Step& step = steps.back();
      ++step.count;
      step.link_count += degree;
      if (step.degree != degree) step.degree = -1;
      step.has_gains = step.has_gains || wiring.gains[row] != 1;
    }
  }
  return steps;
}

std::vector<int32_t> readers_within(const Wiring& wiring, std::span<const Step> steps) {
  std::vector<int32_t> readers;
  for (const Step& step : steps) {
    for (int32_t i = 0; i < step.count; ++i)
      readers.resize(wiring.sources.first[step.row + i + 1], i);
  }
  return readers;
}

Tensor evaluate_by_levels(const Wiring& wiring, const Tensor& x, const Tensor& weight,
                          const Tensor& bias, bool all_units) {
  const std::vector<Step> steps = steps_of(wiring, all_units);
  const std::vector<int32_t> readers = readers_within(wiring, steps);
  const int64_t rows = steps.back().row + steps.back().count;
  const auto indices = [](const std::vector<int32_t>& all, int64_t start, int64_t count) {
    return index_tensor(std::span(all).subspan(start, count));
  };
  const Tensor weights =
      unsqueeze(index_select(weight, 0, indices(wiring.sources.edges, 0, std::ssize(readers))), 1);
  const Tensor biases = unsqueeze(index_select(bias, 0, indices(wiring.unit_of, 0, rows)), 1);

  Dims shape = x.shape();
  shape[x.rank() - 1] = 1;
  const int64_t batch = Layout::contiguous(shape)->numel;
  const Tensor values = zeros({rows, batch}, x.dtype());
  const int64_t n_inputs = wiring.graph.n_inputs;
  assign(narrow(values, 0, 0, n_inputs), transpose(reshape(x, {batch, n_inputs}), 0, 1));
  for (const Step& step : steps) {
    const Tensor terms =
        index_select(values, 0, indices(wiring.sources.rows, step.link, step.link_count)) *
        narrow(weights, 0, step.link, step.link_count);
    Tensor total;
    if (step.degree >= 0) {
      total = aggregate(step.aggregation, reshape(terms, {step.count, step.degree, batch}));
    } else {
      total = zeros({step.count, batch}, x.dtype());
      const Index places(indices(readers, step.link, step.link_count));
      index_put(total, {&places, 1}, terms, /*accumulate=*/true);
    }
    if (step.has_gains) {
      const auto gains = std::span(wiring.gains).subspan(step.row, step.count);
      total = total * to(tensor<double>(gains, {step.count, 1}), x.dtype());
    }
    assign(narrow(values, 0, step.row, step.count),
           activate(step.activation, total + narrow(biases, 0, step.row, step.count)));
  }
  const int64_t width = all_units ? wiring.n_units() : wiring.graph.n_outputs;
  shape[x.rank() - 1] = width;
  const Tensor results =
      index_select(values, 0, indices(wiring.row_of, wiring.n_units() - width, width));
  return reshape(contiguous(transpose(results, 0, 1)), shape);
}

}  // namespace finegrad::dag
