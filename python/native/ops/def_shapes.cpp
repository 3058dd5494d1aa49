// The rows that view, join, split or rearrange tensors.
#include "finegrad/ops/compose.h"
#include "finegrad/ops/memory_order.h"
#include "finegrad/ops/rearrange.h"
#include "finegrad/ops/windows.h"
#include "native/ops/table.h"

namespace finegrad::python {
namespace {

using Parts = std::span<const Tensor>;

Tensor reversed_dims(In x) {
  expect(x.rank() <= 2, "t", "at most 2 dimensions", "shape ", x.shape());
  return transpose(x, 0, -1);
}

// PyTorch warns about `.T` of anything else.
Tensor matrix_transpose(In x) { return x.rank() == 2 ? transpose(x, 0, 1) : Tensor(); }

Tensor tile(In x, const Dims& counts) {
  Dims all = counts;
  while (all.size() < x.rank()) all.insert(0, 1);
  return repeat(x, all);
}

Tensor flip_dims(In x, const Dims& dims) {
  return dims.empty() ? clone(x) : in_order_of(x, flip(x, dims));
}

Tensor with_rank(In x, int rank) { return x.rank() < rank ? with_rank(unsqueeze(x, 0), rank) : x; }

Tensor cat_with_rank(Parts parts, int rank, int64_t dim) {
  std::vector<Tensor> raised;
  for (const Tensor& part : parts) raised.push_back(with_rank(part, rank));
  return cat(raised, dim);
}

// Gives the object itself another view. One that stands for a torch.Tensor is left to PyTorch.
template <auto kView, class... P>
nb::object review(PyObject* self, P... rest) {
  if (!is_native(self) || as_native(self)->real != nullptr) return {};
  Tensor& value = as_native(self)->value;
  // A leaf must keep the shape of its gradient, and a view taken without gradients has no history.
  if (value.requires_grad() && (value.root().node->edge_count == 0 || !modes.grad_enabled))
    return {};
  value = kView(value, rest...);
  return nb::borrow(self);
}

Tensor squeeze_all(In x) { return squeeze(x); }
Tensor squeeze_one(In x, int64_t dim) { return squeeze(x, dim); }

// The method also takes the list's items as separate arguments.
template <class F>
void def_variadic(const std::string& name, const std::string& list, F function) {
  def("torch." + name, "input, " + list, function);
  def("." + name, "self, *" + list, function);
}

void def_views() {
  def(".view", "self, *size", view);
  def(".view_as", "self, other", [](In x, In model) { return view(x, model.shape()); });
  def_variadic("reshape", "shape", reshape);
  def(".reshape_as", "self, other", [](In x, In model) { return reshape(x, model.shape()); });
  def(".expand", "self, *size", expand);
  def("broadcast_to", "input, size", expand);
  def(".expand_as", "self, other", [](In x, In model) { return expand(x, model.shape()); });
  def("torch.broadcast_tensors", "*tensors", broadcast_tensors);
  def("torch.meshgrid", "*tensors, indexing", [](Parts parts, std::string_view indexing) {
    expect(indexing == "ij", "meshgrid", "'ij' indexing", indexing);
    return meshgrid(parts);
  });
  def("flatten", "input, start_dim=0, end_dim=-1", flatten, Trait::MayReturnSelf);
  def("ravel", "input", [](In x) { return reshape(contiguous(x), {x.numel()}); });
  def("torch.atleast_1d", "tensor", [](In x) { return with_rank(x, 1); }, Trait::MayReturnSelf);
  def("torch.atleast_2d", "tensor", [](In x) { return with_rank(x, 2); }, Trait::MayReturnSelf);
  def("unflatten", "input, dim, sizes", unflatten);
  def("squeeze", "input", squeeze_all);
  def("squeeze", "input, dim", squeeze_one);
  def("squeeze", "input, dim", squeeze_dims);
  def("unsqueeze", "input, dim", unsqueeze);
  def("transpose swapdims swapaxes", "input, dim0, dim1", transpose);
  def("t", "input", reversed_dims);
  def(".T", "self", matrix_transpose);
  def(".mT", "self", [](In x) { return x.rank() >= 2 ? transpose(x, -2, -1) : Tensor(); });
  def_variadic("permute", "dims", permute);
  def("movedim moveaxis", "input, source, destination", movedim);
  def("select", "input, dim, index", [](In x, int64_t dim, Operand at) {
    if (at.tensor == nullptr) {
      return at.number.dtype() == DType::Int64 ? select(x, dim, at.number.as<int64_t>()) : Tensor();
    }
    return at.tensor->rank() == 0 ? select(x, dim, *at.tensor) : Tensor();
  });
  def("narrow", "input, dim, start, length", narrow);
  def("diagonal", "input, offset=0, dim1=0, dim2=1", diagonal);
  def(".unfold", "self, dimension, size, step", unfold);
  def(".squeeze_", "self", review<squeeze_all>);
  def(".squeeze_", "self, dim", review<squeeze_one, int64_t>);
  def(".unsqueeze_", "self, dim", review<unsqueeze, int64_t>);
}

void def_splits() {
  const auto evenly = [](In x, int64_t size, int64_t dim) { return split(x, size, dim); };
  const auto as_listed = [](In x, std::span<const int64_t> sizes, int64_t dim) {
    return split(x, sizes, dim);
  };
  def("torch.split", "tensor, split_size_or_sections, dim=0", evenly);
  def("torch.split", "tensor, split_size_or_sections, dim=0", as_listed);
  def(".split", "self, split_size, dim=0", evenly);
  def(".split", "self, split_size, dim=0", as_listed);
  def("chunk", "input, chunks, dim=0", chunk);
  def("unbind", "input, dim=0", unbind);
}

void def_copies() {
  def("torch.cat torch.concat torch.concatenate", "tensors, dim=0", cat);
  def("torch.stack", "tensors, dim=0", stack);
  def("torch.vstack torch.row_stack", "tensors",
      [](Parts parts) { return cat_with_rank(parts, 2, 0); });
  def("torch.hstack", "tensors", [](Parts parts) {
    return cat_with_rank(parts, 1, !parts.empty() && parts[0].rank() > 1 ? 1 : 0);
  });
  def_variadic("flip", "dims", flip_dims);
  def("fliplr", "input", [](In x) { return x.rank() > 1 ? flip_dims(x, {1}) : Tensor(); });
  def("flipud .__reversed__", "input",
      [](In x) { return x.rank() > 0 ? flip_dims(x, {0}) : Tensor(); });
  def(".repeat", "self, *repeats", repeat);
  def_variadic("tile", "dims", tile);
  def("repeat_interleave", "input, repeats, dim=None", repeat_interleave);
  def("roll", "input, shifts, dims=None",
      [](In x, const Axes& shifts, const Axes& dims) { return roll(x, shifts, dims); });
  def("F.pad", "input, pad, ~mode='constant', value=None",
      [](In x, const Dims& widths, std::optional<double> value) {
        return pad(x, widths, value.value_or(0));
      });
  def("F.pad", "input, pad, mode, ~value=None",
      [](In x, const Dims& widths, std::string_view mode) {
        if (mode == "reflect") return extend(x, widths, Border::Reflect);
        if (mode == "circular") return extend(x, widths, Border::Circular);
        return mode == "replicate" ? extend(x, widths, Border::Replicate) : Tensor();
      });
  def("diff", "input, ~n=1, dim=-1", diff);
  def("diag", "input, diagonal=0", diag);
  def("diag_embed", "input, offset=0, ~dim1=-2, ~dim2=-1", diag_embed);
  def("tril", "input, diagonal=0", tril, Trait::HasInPlace);
  def("triu", "input, diagonal=0", triu, Trait::HasInPlace);
}

}  // namespace

void def_shapes() {
  def_views();
  def_splits();
  def_copies();
}

}  // namespace finegrad::python
