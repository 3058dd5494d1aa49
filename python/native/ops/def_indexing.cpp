// The rows that read or write chosen elements.
#include "finegrad/ops/compose.h"
#include "finegrad/ops/indexed.h"
#include "finegrad/ops/memory_order.h"
#include "native/ops/subscript.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

// Binds an op that writes in place as `name_`, and as `name` on a copy.
template <auto kWrite, auto kCopy, class... P>
void def_both(const std::string& name, std::string_view signature, void (* /*types*/)(In, P...)) {
  def("." + name + "_", signature, kWrite);
  def(name, signature, [](In x, P... rest) {
    Tensor copy = kCopy(x);
    kWrite(copy, rest...);
    return copy;
  });
}

template <auto kWrite, auto kCopy = contiguous_copy>
void def_write(const std::string& name, std::string_view signature) {
  def_both<kWrite, kCopy>(name, signature, kWrite);
}

template <bool kAdds>
void scatter_tensor(In x, int64_t dim, In indices, In values) {
  scatter(x, dim, indices, values, kAdds);
}

void put(In x, std::span<const Tensor> indices, In values, bool accumulate) {
  const auto is_plain = [](In part) { return part.rank() > 0; };
  expect(!indices.empty(), "index_put", "indices", "none");
  expect_same_dtype("index_put", x, values);
  // A subscript would take 0-d tensors for ints, which decides where the picked dimensions go.
  expect(std::ranges::all_of(indices, is_plain) || std::ranges::none_of(indices, is_plain),
         "index_put", "indices that are all 0-d or all not", "a mixture");
  index_put(x, std::vector<Index>(indices.begin(), indices.end()), values, accumulate);
}

void fill(In x, Operand value) {
  if (value.tensor == nullptr) return assign(x, checked("fill_", value.number, x.dtype()));
  expect_rank("fill_", *value.tensor, 0);
  assign(x, *value.tensor);
}

Tensor nonzero_table(In x) { return column_major(nonzero(x)); }

std::vector<Tensor> nonzero_columns(In x) {
  return unbind(nonzero_table(x.rank() == 0 ? unsqueeze(x, 0) : x), 1);
}

}  // namespace

void def_indexing() {
  def(".__getitem__", "self, key", get_item);
  def(".__setitem__", "self, key, value", [](In x, PyObject* key, Operand values) {
    return set_item(x, key, values) ? nb::none() : nb::object();
  });
  def("index_select", "input, dim, index", index_select);
  def("gather", "input, dim, index, *, ~sparse_grad=False", gather);
  def("take", "input, index", take_flat);
  def("take_along_dim", "input, indices, dim=None", take_along_dim);
  def("masked_select", "input, mask", masked_select);
  def("nonzero argwhere", "input", nonzero_table);
  def("nonzero", "input, *, as_tuple", [](In x, bool as_tuple) {
    return nb::steal(as_tuple ? to_python(nonzero_columns(x)) : to_python(nonzero_table(x)));
  });
  def("torch.where", "condition", nonzero_columns);

  def_write<scatter_tensor<false>>("scatter", "input, dim, index, src");
  def_write<scatter_fill>("scatter", "input, dim, index, value");
  def_write<scatter_tensor<true>>("scatter_add", "input, dim, index, src");
  def_write<index_add>("index_add", "input, dim, index, source, *, alpha=1");
  def_write<index_copy>("index_copy", "input, dim, index, source");
  def_write<index_fill, clone>("index_fill", "input, dim, index, value");
  def_write<put, clone>("index_put", "input, indices, values, accumulate=False");
  def(".fill_", "self, value", fill);
  def(".fill_diagonal_", "self, fill_value, ~wrap=False", [](In x, Scalar value) {
    expect_rank("fill_diagonal_", x, 2);
    assign(diagonal(x), checked("fill_diagonal_", value, x.dtype()));
  });
  def(".zero_", "self", [](In x) { assign(x, false); });
  def(".copy_", "self, other, non_blocking=False", [](In x, In y, bool) {
    expect(y.rank() <= x.rank(), "copy_", "values that broadcast to the target", y.shape());
    assign(x, y);
  });
}

}  // namespace finegrad::python
