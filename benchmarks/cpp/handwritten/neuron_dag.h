// The neuron_dag workload by hand. A neuron's values for kBatch samples are a few SIMD registers.
#pragma once

#include <Eigen/Core>
#include <cstdint>

template <int kBatch>
struct NeuronDag {
  static constexpr int kInputs = 16;
  static constexpr int kOutputs = 8;
  static constexpr int kFanIn = 8;

  using Unit = Eigen::Array<float, kBatch, 1>;
  // A column for each neuron.
  using Units = Eigen::Array<float, kBatch, Eigen::Dynamic>;
  using Inputs = Eigen::Array<float, kBatch, kInputs, Eigen::RowMajor>;
  using Outputs = Eigen::Array<float, kBatch, kOutputs, Eigen::RowMajor>;

  // `sources` has the neuron that each edge reads. Fills `values`, `count` by kBatch, for the
  // backward pass.
  static void forward(int64_t count, const int64_t* sources, const float* x, const float* weight,
                      const float* bias, float* values, float* out) {
    Eigen::Map<Units> units(values, kBatch, count);
    units.template leftCols<kInputs>() = Inputs::Map(x);
    for (int64_t i = kInputs; i < count; ++i) {
      const int64_t first = (i - kInputs) * kFanIn;
      Unit total = Unit::Constant(bias[i]);
      for (int64_t edge = first; edge < first + kFanIn; ++edge) {
        total += units.col(sources[edge]) * weight[edge];
      }
      if (i < count - kOutputs) total = total.tanh();
      units.col(i) = total;
    }
    Outputs::Map(out) = units.template rightCols<kOutputs>();
  }

  static void backward(int64_t count, const int64_t* sources, const float* weight,
                       const float* values, const float* grad, float* grad_x, float* grad_weight,
                       float* grad_bias) {
    const Eigen::Map<const Units> units(values, kBatch, count);
    Units grad_units = Units::Zero(kBatch, count);
    grad_units.template rightCols<kOutputs>() = Outputs::Map(grad);
    for (int64_t i = count - 1; i >= kInputs; --i) {
      const int64_t first = (i - kInputs) * kFanIn;
      Unit grad_total = grad_units.col(i);
      if (i < count - kOutputs) grad_total *= 1 - units.col(i).square();
      grad_bias[i] = grad_total.sum();
      for (int64_t edge = first; edge < first + kFanIn; ++edge) {
        grad_weight[edge] = (grad_total * units.col(sources[edge])).sum();
        grad_units.col(sources[edge]) += grad_total * weight[edge];
      }
    }
    Eigen::ArrayXf::Map(grad_bias, kInputs).setZero();
    Inputs::Map(grad_x) = grad_units.template leftCols<kInputs>();
  }
};
