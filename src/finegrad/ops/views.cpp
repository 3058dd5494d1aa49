#include "finegrad/ops/views.h"

#include <bit>
#include <numeric>

#include "finegrad/ops/create.h"
#include "finegrad/ops/decisions.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/record.h"
#include "finegrad/tensor/error.h"
#include "finegrad/trace/portable.h"

namespace finegrad {
namespace {

int dim_of(std::string_view op, const Tensor& x, int64_t dim) {
  if (dim >= 0 && dim < x.rank()) return static_cast<int>(dim);
  if (x.rank() == 0) fail<IndexError>(op, ": a 0-d tensor has no dimension to index");
  return wrap_dim(op, dim, x.rank());
}

// `shape` with its -1 worked out.
Dims infer_shape(std::string_view op, const Tensor& x, Dims shape) {
  int64_t* open = nullptr;
  int64_t known = 1;
  bool valid = true;
  for (int64_t& size : shape) {
    if (size == -1 && open == nullptr) {
      open = &size;
    } else {
      valid = valid && size >= 0 && !__builtin_mul_overflow(known, size, &known);
    }
  }
  if (!valid || (open == nullptr ? known != x.numel() : known == 0 || x.numel() % known != 0)) {
    fail(op, ": a tensor of shape ", x.shape(), " cannot take the shape ", shape);
  }
  if (open != nullptr) *open = x.numel() / known;
  return shape;
}

// Strides under which `shape` visits the elements of `from` in the same order, if there are any.
// Working inwards out, each new dimension takes its size from the current evenly spaced run.
std::optional<Dims> strides_for(const LayoutData& from, const Dims& shape) {
  if (from.contiguous) return Layout::contiguous(shape)->strides;
  Dims strides = shape;
  int next = from.rank() - 1;
  int64_t stride = 1;
  int64_t left = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    while (left % shape[dim] != 0) {
      if (from.sizes[next] != 1) {
        if (left == 1) stride = from.strides[next];
        if (from.strides[next] != stride * left) return std::nullopt;
        left *= from.sizes[next];
      }
      --next;
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
  }
  return strides;
}

// The storage of the shift that `index` adds to `earlier`.
Ref<Storage> traced_shift(const Tensor& index, const Bound& bound, const Shift& earlier) {
  if (Ref<Storage> known = recorder->shift_for(index.view(), bound, earlier)) return known;
  const Layout scalar;
  const Layout single({}, {}, index.layout()->shift);
  Ref<Storage> amount = new_storage(DType::Int64, 1);
  run_index("index", {amount.get(), scalar.get(), 0},
            {&index.storage(), single.get(), index.offset()}, bound);
  if (earlier.amount) {
    const View terms[] = {{amount.get(), scalar.get(), 0}, {earlier.amount.get(), scalar.get(), 0}};
    Ref<Storage> total = new_storage(DType::Int64, 1);
    run_map(Op::Add, {total.get(), scalar.get(), 0}, terms);
    amount = std::move(total);
  }
  return recorder->shift_for(index.view(), bound, earlier) = amount;
}

// Undefined if no strides give that shape.
Tensor try_view(const Tensor& x, const Dims& sizes) {
  if (has_shadows(x)) return shadowed(x, [&](const Tensor& t) { return try_view(t, sizes); });
  const std::optional<Dims> strides = strides_for(*x.layout(), sizes);
  return strides ? restride(x, sizes, *strides) : Tensor();
}

Tensor descended(const Tensor& x, const Tensor& view, std::vector<Shadow> shadows) {
  return {Ref(&view.root()), view.layout(), view.offset(),
          x.lineage().child(view.lineage().serial(), std::move(shadows))};
}

}  // namespace

Tensor make_view(const Tensor& x, Layout layout, int64_t delta) {
  Root& root = x.root();
  if (decisions != nullptr) [[unlikely]]
    decisions->view(*root.storage);
  if (root.node && !modes.grad_enabled) {
    Ref<Root> alias = Root::make(root.storage);
    alias->kind = Root::Kind::NoGradView;
    ++Portable::stopped_gradients;
    return {std::move(alias), std::move(layout), x.offset() + delta};
  }
  uint32_t& serial = root.storage->views;
  serial += serial != ~uint32_t{0} ? 1 : 0;
  return {Ref(&root), std::move(layout), x.offset() + delta,
          root.node ? x.lineage().child(serial) : Lineage::first(serial)};
}

Tensor anchored(const Tensor& x, Tensor view) {
  if (!view.requires_grad() || !view.layout()->may_overlap()) return view;
  return descended(x, view, {{nullptr, Layout::contiguous(view.shape()), 0}});
}

Tensor shadowed(const Tensor& x, const std::function<Tensor(const Tensor&)>& op) {
  Tensor view = op({Ref(&x.root()), x.layout(), x.offset()});
  if (!view.defined() || !view.requires_grad()) return view;
  const Untraced shadows_have_no_values;
  std::vector<Shadow> shadows;
  for (const Shadow& shadow : x.lineage().shadows()) {
    const Tensor moved = op({Ref(&x.root()), shadow.layout, shadow.offset});
    if (moved.defined()) shadows.push_back({shadow.anchor, moved.layout(), moved.offset()});
  }
  if (has_shadows(view)) shadows.push_back({nullptr, view.lineage().shadows()[0].layout, 0});
  return descended(x, view, std::move(shadows));
}

Tensor pinned(const Tensor& x) {
  const Shift& shift = x.layout()->shift;
  if (!shift.amount) return x;
  if (recorder != nullptr) trace_check({shift.amount.get(), Layout().get(), 0});
  return {Ref(&x.root()), Layout(x.shape(), x.strides()), x.offset(), x.lineage()};
}

Tensor restride(const Tensor& x, const Dims& sizes, const Dims& strides, int64_t delta) {
  return make_view(x, Layout(sizes, strides, x.layout()->shift), delta);
}

Tensor select(const Tensor& x, int64_t dim, int64_t index) {
  if (has_shadows(x)) return shadowed(x, [=](const Tensor& t) { return select(t, dim, index); });
  const int along = dim_of("index", x, dim);
  const int64_t size = x.shape()[along];
  if (index < -size || index >= size) {
    fail<IndexError>("index: index ", index, " is out of bounds for dimension ", along,
                     " of shape ", x.shape());
  }
  return make_view(x, x.layout().without(along),
                   (index < 0 ? index + size : index) * x.strides()[along]);
}

Tensor select(const Tensor& x, int64_t dim, const Tensor& index) {
  if (has_shadows(x)) return shadowed(x, [=](const Tensor& t) { return select(t, dim, index); });
  if (!is_integer(index.dtype()) || index.numel() != 1) {
    fail<IndexError>("index: expected one integer, got a ", name_of(index.dtype()),
                     " tensor of shape ", index.shape());
  }
  if (recorder == nullptr) {
    return select(x, dim, peek(index).as<int64_t>());
  }
  FINEGRAD_NOTE_CALLER();
  const int along = dim_of("index", x, dim);
  const Shift& earlier = x.layout()->shift;
  const Shift shift{traced_shift(index, {x.shape()[along], x.strides()[along], true}, earlier)};
  const Layout rest = x.layout().without(along);
  return make_view(x, Layout(rest->sizes, rest->strides, shift), shift.value() - earlier.value());
}

Tensor slice(const Tensor& x, int64_t dim, int64_t start, int64_t stop, int64_t step) {
  if (has_shadows(x))
    return shadowed(x, [=](const Tensor& t) { return slice(t, dim, start, stop, step); });
  const int along = dim_of("slice", x, dim);
  if (step <= 0) fail<ValueError>("slice: expected a step greater than zero, got ", step);
  Dims sizes = x.shape();
  Dims strides = x.strides();
  const int64_t size = sizes[along];
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  stop = std::clamp<int64_t>(stop < 0 ? stop + size : stop, start, size);
  sizes[along] = step == 1 || stop == start ? stop - start : (stop - start - 1) / step + 1;
  strides[along] *= std::min(step, std::max<int64_t>(size, 1));
  return restride(x, sizes, strides, start * x.strides()[along]);
}

Tensor narrow(const Tensor& x, int64_t dim, int64_t start, int64_t length) {
  const int64_t size = x.shape()[dim_of("narrow", x, dim)];
  if (start < -size || start > size) {
    fail<IndexError>("narrow: start ", start, " is outside dimension ", dim, " of ", x.shape());
  }
  if (start < 0) start += size;
  if (length < 0 || length > size - start) {
    fail("narrow: ", length, " elements from ", start, " do not fit in dimension ", dim, " of ",
         x.shape());
  }
  return slice(x, dim, start, start + length);
}

Tensor transpose(const Tensor& x, int64_t a, int64_t b) {
  if (has_shadows(x)) return shadowed(x, [=](const Tensor& t) { return transpose(t, a, b); });
  Dims sizes = x.shape();
  Dims strides = x.strides();
  const int first = wrap_dim("transpose", a, x.rank());
  const int second = wrap_dim("transpose", b, x.rank());
  std::swap(sizes[first], sizes[second]);
  std::swap(strides[first], strides[second]);
  return restride(x, sizes, strides);
}

Tensor permute(const Tensor& x, const Dims& order) {
  if (has_shadows(x)) return shadowed(x, [&](const Tensor& t) { return permute(t, order); });
  Dims sizes;
  Dims strides;
  unsigned seen = 0;
  for (const int64_t dim : order) {
    const int from = wrap_dim("permute", dim, x.rank());
    seen |= 1U << from;
    sizes.push_back(x.shape()[from]);
    strides.push_back(x.strides()[from]);
  }
  if (order.size() != x.rank() || std::popcount(seen) != x.rank()) {
    fail("permute: ", order, " is not an order of the dimensions of ", x.shape());
  }
  return restride(x, sizes, strides);
}

Tensor unsqueeze(const Tensor& x, int64_t dim) {
  if (has_shadows(x)) return shadowed(x, [=](const Tensor& t) { return unsqueeze(t, dim); });
  const int at = wrap_dim("unsqueeze", dim, x.rank() + 1);
  Dims sizes = x.shape();
  Dims strides = x.strides();
  strides.insert(at, at == x.rank() ? 1 : sizes[at] * strides[at]);
  sizes.insert(at, 1);
  return restride(x, sizes, strides);
}

Tensor squeeze(const Tensor& x, int64_t dim) {
  if (has_shadows(x)) return shadowed(x, [=](const Tensor& t) { return squeeze(t, dim); });
  const int at = wrap_dim("squeeze", dim, x.rank());
  return make_view(x, x.rank() > 0 && x.shape()[at] == 1 ? x.layout().without(at) : x.layout(), 0);
}

Tensor squeeze(const Tensor& x) {
  if (has_shadows(x)) return shadowed(x, [](const Tensor& t) { return squeeze(t); });
  Layout layout = x.layout();
  for (int dim = x.rank() - 1; dim >= 0; --dim) {
    if (x.shape()[dim] == 1) layout = layout.without(dim);
  }
  return make_view(x, layout, 0);
}

Tensor expand(const Tensor& x, const Dims& shape) {
  if (has_shadows(x)) return shadowed(x, [&](const Tensor& t) { return expand(t, shape); });
  Dims sizes = shape;
  const int lead = shape.size() - x.rank();
  for (int dim = 0; lead >= 0 && dim < x.rank(); ++dim) {
    if (sizes[lead + dim] == -1) sizes[lead + dim] = x.shape()[dim];
  }
  if (!broadcasts_to(x.shape(), sizes)) {
    fail("expand: shape ", x.shape(), " does not stretch to ", shape);
  }
  Tensor stretched = make_view(x, x.layout().broadcast(sizes), 0);
  return stretched.numel() > x.numel() ? anchored(x, std::move(stretched)) : stretched;
}

Tensor diagonal(const Tensor& x, int64_t offset, int64_t a, int64_t b) {
  if (has_shadows(x))
    return shadowed(x, [=](const Tensor& t) { return diagonal(t, offset, a, b); });
  const int rows = wrap_dim("diagonal", a, x.rank());
  const int columns = wrap_dim("diagonal", b, x.rank());
  if (rows == columns) {
    fail("diagonal: expected two different dimensions of ", x.shape(), ", got ", a, " and ", b);
  }
  const int64_t down = offset < 0 ? -std::max(offset, -x.shape()[rows]) : 0;
  const int64_t right = std::clamp<int64_t>(offset, 0, x.shape()[columns]);
  const int64_t length = std::min(x.shape()[rows] - down, x.shape()[columns] - right);
  const Layout rest = x.layout().without(std::max(rows, columns)).without(std::min(rows, columns));
  Dims sizes = rest->sizes;
  Dims strides = rest->strides;
  sizes.push_back(length);
  strides.push_back(x.strides()[rows] + x.strides()[columns]);
  return restride(x, sizes, strides,
                  length == 0 ? 0 : down * x.strides()[rows] + right * x.strides()[columns]);
}

Tensor view(const Tensor& x, const Dims& shape) {
  Tensor result = try_view(x, infer_shape("view", x, shape));
  if (!result.defined()) {
    fail("view: shape ", x.shape(), " with strides ", x.strides(), " cannot be viewed as ", shape,
         "; use reshape");
  }
  return result;
}

Tensor reshape(const Tensor& x, const Dims& shape) {
  const Dims sizes = infer_shape("reshape", x, shape);
  Tensor result = try_view(x, sizes);
  return result.defined() ? result : relabel(contiguous(x), Layout::contiguous(sizes));
}

std::vector<Tensor> unbind(const Tensor& x, int64_t dim) {
  const int along = dim_of("unbind", x, dim);
  std::vector<Tensor> parts;
  parts.reserve(x.shape()[along]);
  for (int64_t i = 0; i < x.shape()[along]; ++i) parts.push_back(select(x, along, i));
  return parts;
}

std::vector<Tensor> split(const Tensor& x, int64_t size, int64_t dim) {
  const int64_t total = x.shape()[dim_of("split", x, dim)];
  if (size < 0 || (size == 0 && total != 0)) {
    fail("split: dimension ", dim, " of ", x.shape(), " cannot be cut into parts of ", size);
  }
  std::vector<int64_t> sizes(total == 0 ? 1 : (total - 1) / size + 1, size);
  sizes.back() = total - size * (std::ssize(sizes) - 1);
  return split(x, sizes, dim);
}

std::vector<Tensor> split(const Tensor& x, std::span<const int64_t> sizes, int64_t dim) {
  const int along = dim_of("split", x, dim);
  std::vector<Tensor> parts;
  parts.reserve(sizes.size());
  int64_t start = 0;
  for (const int64_t size : sizes) {
    parts.push_back(narrow(x, along, start, size));
    start += size;
  }
  if (start != x.shape()[along]) {
    fail("split: the sizes add up to ", start, ", not to dimension ", dim, " of ", x.shape());
  }
  return parts;
}

Tensor detach(const Tensor& x, Root::Kind kind) {
  if (x.requires_grad()) ++Portable::stopped_gradients;
  Ref<Root> alias = Root::make(Ref(&x.storage()));
  alias->kind = x.root().kind == Root::Kind::Unversioned ? Root::Kind::Unversioned : kind;
  return {std::move(alias), x.layout(), x.offset()};
}

}  // namespace finegrad
