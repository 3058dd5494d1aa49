// A cumulative product is a linear recurrence, and so is the gradient of a linear recurrence. One
// routine therefore serves every order of derivative.
#include "finegrad/ops/cumprod.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/function.h"
#include "finegrad/ops/rearrange.h"

namespace finegrad {
namespace {

// s[0] = b[0], and s[i] = a[i] * s[i - 1] + b[i], along the last dimension.
class Recurrence final : public Routine {
 public:
  std::string_view name() const override { return "recurrence"; }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    if (is_floating(outputs[0].dtype)) return run_as<double, double>(outputs[0], inputs);
    run_as<int64_t, uint64_t>(outputs[0], inputs);
  }

 private:
  // Integers wrap round, which only unsigned arithmetic may do.
  template <class T, class Arithmetic>
  static void run_as(const Array& output, std::span<const Array> inputs) {
    const std::vector<T> a = read_elements<T>(inputs[0]);
    std::vector<T> s = read_elements<T>(inputs[1]);
    const auto length = static_cast<size_t>(output.layout->sizes.back());
    for (size_t i = 0; i < s.size(); ++i) {
      if (i % length != 0) s[i] = static_cast<T>(static_cast<Arithmetic>(a[i]) * s[i - 1] + s[i]);
    }
    write_elements(output, s);
  }
};

Tensor recurrence(const Tensor& a, const Tensor& b);

Tensors run_recurrence(const Tensors& inputs, Tensors& saved) {
  static const std::shared_ptr<const Routine> routine = std::make_shared<Recurrence>();
  const OutputSpec spec[] = {{inputs[0].shape(), inputs[0].dtype()}};
  Tensors outputs = run_routine(routine, spec, inputs);
  saved = {inputs[0], outputs[0]};
  return outputs;
}

Tensors recurrence_gradients(const FunctionContext& context) {
  const auto reversed = [](const Tensor& x) { return flip(x, {-1}); };
  const Tensor next_factors = pad(reversed(context.saved[0]), {1, -1});
  const Tensor total = reversed(recurrence(next_factors, reversed(context.grads[0])));
  return {total * pad(context.saved[1], {1, -1}), total};
}

Tensor recurrence(const Tensor& a, const Tensor& b) {
  static const auto function = custom_function("cumprod", run_recurrence, recurrence_gradients);
  return function({a, b})[0];
}

}  // namespace

Tensor cumprod(const Tensor& x, int64_t dim) {
  const int64_t length = extent("cumprod", x, dim);
  const Tensor values = is_floating(x.dtype()) ? x : to(x, DType::Int64);
  if (length <= 1) return contiguous_copy(values);
  const Tensor rows = transpose(values, dim, -1);
  // Adding minus zero changes nothing, not even the sign of a zero.
  const Tensor first = pad(narrow(rows, -1, 0, 1), {0, length - 1}, -0.0);
  return contiguous(transpose(recurrence(rows, first), dim, -1));
}

}  // namespace finegrad
