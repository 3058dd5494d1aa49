#include "finegrad/ops/ordering.h"

#include <numeric>

#include "finegrad/ops/compose.h"

namespace finegrad {
namespace {

// Gives the first positions of each row's order, as many as the output has room for.
class Order final : public Routine {
 public:
  Order(bool descending, bool refuses_ties)
      : descending_(descending), refuses_ties_(refuses_ties) {}

  std::string_view name() const override { return refuses_ties_ ? "topk" : "argsort"; }

  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    const int64_t length = inputs[0].layout->sizes.back();
    const int64_t kept = outputs[0].layout->sizes.back();
    write_elements(outputs[0], is_floating(inputs[0].dtype)
                                   ? order(read_elements<double>(inputs[0]), length, kept)
                                   : order(read_elements<int64_t>(inputs[0]), length, kept));
  }

 private:
  template <class T>
  std::vector<int64_t> order(const std::vector<T>& values, int64_t length, int64_t kept) const {
    std::vector<int64_t> result;
    std::vector<int64_t> positions(length);
    for (const T* row = values.data(); row != values.data() + values.size(); row += length) {
      const auto before = [&](int64_t i, int64_t j) {
        const T low = row[descending_ ? j : i];
        const T high = row[descending_ ? i : j];
        return low < high || (low == low && high != high);
      };
      std::iota(positions.begin(), positions.end(), 0);
      std::stable_sort(positions.begin(), positions.end(), before);
      for (int64_t i = 0; refuses_ties_ && i < std::min(kept, length - 1); ++i) {
        if (!before(positions[i], positions[i + 1])) fail("topk: expected no ties, got one");
      }
      result.insert(result.end(), positions.begin(), positions.begin() + kept);
    }
    return result;
  }

  bool descending_;
  bool refuses_ties_;
};

Tensor first_positions(const Tensor& x, int64_t count, int64_t dim, bool descending,
                       bool refuse_ties) {
  static const std::shared_ptr<const Routine> routines[2][2] = {
      {std::make_shared<Order>(false, false), std::make_shared<Order>(false, true)},
      {std::make_shared<Order>(true, false), std::make_shared<Order>(true, true)}};
  const Tensor rows[] = {x.rank() == 0 ? unsqueeze(x, 0) : transpose(x, dim, -1)};
  OutputSpec spec[] = {{rows[0].shape(), DType::Int64}};
  spec[0].shape[rows[0].rank() - 1] = count;
  const Tensor found = run_routine(routines[descending][refuse_ties], spec, rows)[0];
  return x.rank() == 0 ? squeeze(found) : contiguous(transpose(found, dim, -1));
}

}  // namespace

Tensor argsort(const Tensor& x, int64_t dim, bool descending) {
  return first_positions(x, extent("sort", x, dim), dim, descending, false);
}

std::pair<Tensor, Tensor> sort(const Tensor& x, int64_t dim, bool descending) {
  const Tensor positions = argsort(x, dim, descending);
  return {gather(x, dim, positions), positions};
}

std::pair<Tensor, Tensor> topk(const Tensor& x, int64_t k, int64_t dim, bool largest) {
  expect(k >= 0 && k <= extent("topk", x, dim) && x.rank() > 0, "topk", "k within the dimension",
         k);
  expect(x.dtype() != DType::Bool, "topk", "numbers", "bool");
  const Tensor positions = first_positions(x, k, dim, largest, true);
  return {gather(x, dim, positions), positions};
}

}  // namespace finegrad
