#include "finegrad/ops/ordering.h"

#include <cmath>
#include <numeric>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/memory_order.h"

namespace finegrad {
namespace {

// Picks positions in each row, as many as the output has room for.
class Picker final : public Routine {
 public:
  enum Kind : uint8_t { kSorted, kTop, kRunning };

  Picker(Kind kind, bool descending) : kind_(kind), descending_(descending) {}

  std::string_view name() const override {
    constexpr std::string_view kNames[][2] = {
        {"argsort", "argsort descending"}, {"topk smallest", "topk"}, {"cummin", "cummax"}};
    return kNames[kind_][descending_ ? 1 : 0];
  }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    if (is_floating(inputs[0].dtype)) return run_as<double>(outputs[0], inputs[0]);
    run_as<int64_t>(outputs[0], inputs[0]);
  }

 private:
  template <class T>
  void run_as(const Array& output, const Array& input) const {
    const std::vector<T> values = read_elements<T>(input);
    const int64_t kept = output.layout->sizes.back();
    std::vector<int64_t> positions(input.layout->sizes.back());
    std::vector<int64_t> result;
    for (size_t start = 0; start < values.size(); start += positions.size()) {
      std::iota(positions.begin(), positions.end(), 0);
      kind_ == kRunning ? follow(&values[start], positions)
                        : order(&values[start], positions, kept);
      result.insert(result.end(), positions.begin(), positions.begin() + kept);
    }
    write_elements(output, result);
  }

  template <class T>
  void order(const T* row, std::vector<int64_t>& positions, int64_t kept) const {
    const auto before = [&](int64_t i, int64_t j) {
      const T low = row[descending_ ? j : i];
      const T high = row[descending_ ? i : j];
      return low < high || (std::isnan(high) && !std::isnan(low));
    };
    if (kind_ == kSorted) return std::stable_sort(positions.begin(), positions.end(), before);
    // One more than is kept shows a tie for the last place.
    const int64_t ranked = std::min<int64_t>(kept + 1, std::ssize(positions));
    std::partial_sort(positions.begin(), positions.begin() + ranked, positions.end(), before);
    for (int64_t i = 0; i + 1 < ranked; ++i) {
      if (!before(positions[i], positions[i + 1])) fail("topk: expected no ties, got one");
    }
  }

  template <class T>
  void follow(const T* row, std::vector<int64_t>& positions) const {
    for (size_t i = 1; i < positions.size(); ++i) {
      const T best = row[positions[i - 1]];
      const bool takes_over = std::isnan(row[i]) || (descending_ ? row[i] >= best : row[i] <= best);
      if (!takes_over) positions[i] = positions[i - 1];
    }
  }

  Kind kind_;
  bool descending_;
};

template <Picker::Kind kKind>
Tensor positions_in(const Tensor& x, int64_t count, int64_t dim, bool descending) {
  static const std::shared_ptr<const Routine> up = std::make_shared<Picker>(kKind, false);
  static const std::shared_ptr<const Routine> down = std::make_shared<Picker>(kKind, true);
  const Tensor rows[] = {x.rank() == 0 ? unsqueeze(x, 0) : transpose(x, dim, -1)};
  OutputSpec spec[] = {{rows[0].shape(), DType::Int64}};
  spec[0].shape[rows[0].rank() - 1] = count;
  const Tensor found = run_routine(descending ? down : up, spec, rows)[0];
  return x.rank() == 0 ? squeeze(found) : contiguous(transpose(found, dim, -1));
}

std::pair<Tensor, Tensor> with_values(const Tensor& x, int64_t dim, const Tensor& positions) {
  return {gather(x, dim, positions), positions};
}

}  // namespace

Tensor argsort(const Tensor& x, int64_t dim, bool descending) {
  return in_order_of(x, positions_in<Picker::kSorted>(x, extent("sort", x, dim), dim, descending));
}

std::pair<Tensor, Tensor> sort(const Tensor& x, int64_t dim, bool descending) {
  const Tensor positions = argsort(x, dim, descending);
  return {in_order_of(x, gather(x, dim, positions)), positions};
}

std::pair<Tensor, Tensor> topk(const Tensor& x, int64_t k, int64_t dim, bool largest) {
  expect(k >= 0 && k <= extent("topk", x, dim) && x.rank() > 0, "topk", "k within the dimension",
         k);
  expect(x.dtype() != DType::Bool, "topk", "numbers", "bool");
  return with_values(x, dim, positions_in<Picker::kTop>(x, k, dim, largest));
}

Tensor searchsorted(const Tensor& bounds, const Tensor& values, bool right) {
  expect_rank("searchsorted", bounds, 1);
  expect_same_dtype("searchsorted", bounds, values);
  expect_small("searchsorted", bounds.numel() * values.numel());
  const Tensor column = unsqueeze(values, -1);
  const Tensor before = logical_not(right ? bounds > column : bounds >= column);
  // Counting agrees with PyTorch's bisection only where the bounds are in order.
  const Tensor rises = slice(before, -1, 1, bounds.numel()) > slice(before, -1, 0, -1);
  expect(!any(rises), "searchsorted", "sorted bounds", "others");
  return sum(before, {-1});
}

std::pair<Tensor, Tensor> cummax(const Tensor& x, int64_t dim) {
  return with_values(x, dim,
                     positions_in<Picker::kRunning>(x, extent("cummax", x, dim), dim, true));
}

std::pair<Tensor, Tensor> cummin(const Tensor& x, int64_t dim) {
  return with_values(x, dim,
                     positions_in<Picker::kRunning>(x, extent("cummin", x, dim), dim, false));
}

}  // namespace finegrad
