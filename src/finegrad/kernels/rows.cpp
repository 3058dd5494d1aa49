// Fills the tables of kernels for one SIMD target.
#include "finegrad/kernels/rows.h"

#include "finegrad/kernels/lines.h"
#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/row_arithmetic.h"
#include "finegrad/kernels/simd/targets.h"
#include "finegrad/tensor/error.h"

// After the choice of targets.
#include <hwy/targets.h>

namespace finegrad::kernels {

constinit Kernels active = {};
constinit ProductKernels active_products = {};

namespace {

// 101 is the earliest priority that is open to programs.
[[gnu::constructor(101)]] void install() {
  install_maps();
  install_derivatives();
  install_tiles();
  install_products();
  install_lines();
  install_row_arithmetic();
  install_neuron_sums();
  install_neuron_aggregations();
  install_neuron_activations();
}

}  // namespace

std::vector<std::string> simd_targets() {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    names.emplace_back(hwy::TargetName(target));
  }
  return names;
}

void use_simd_target(const std::string& name) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (name != hwy::TargetName(target)) continue;
    hwy::SetSupportedTargetsForTest(target);
    install();
    hwy::SetSupportedTargetsForTest(0);
    return;
  }
  fail<ValueError>("use_simd_target: expected a name that simd_targets() lists, but got '", name,
                   "'");
}

}  // namespace finegrad::kernels
