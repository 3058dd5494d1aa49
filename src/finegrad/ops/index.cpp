#include "finegrad/ops/index.h"

#include "finegrad/ops/compose.h"
#include "finegrad/ops/decisions.h"
#include "finegrad/ops/record.h"

namespace finegrad {
namespace {

// A tensor among the indices, and the first dimension that it applies to.
struct Pick {
  int dim;
  Tensor indices;
};

// A subscript with its integers, slices and new axes applied.
struct Subscript {
  Tensor base;
  std::vector<Pick> picks;
};

// Positions in a tensor: each element of `start`, moved on by its offset.
struct Positions {
  Tensor start;
  Tensor offsets;
};

int dims_taken(const Index& entry) {
  if (const auto* tensor = std::get_if<Tensor>(&entry)) {
    if (is_floating(tensor->dtype())) {
      fail<IndexError>("index: expected integer or bool indices, got ", name_of(tensor->dtype()));
    }
    return tensor->dtype() == DType::Bool ? tensor->rank() : 1;
  }
  return std::holds_alternative<int64_t>(entry) || std::holds_alternative<Slice>(entry) ? 1 : 0;
}

void apply_tensor(Subscript& subscript, int& dim, const Tensor& indices) {
  Tensor& base = subscript.base;
  if (indices.dtype() != DType::Bool) {
    if (indices.rank() == 0) {
      base = select(base, dim, indices);
    } else {
      subscript.picks.push_back({dim++, indices});
    }
  } else if (indices.rank() == 0) {
    base = unsqueeze(base, dim);
    subscript.picks.push_back({dim++, unsqueeze(indices, 0)});
  } else {
    if (!std::equal(indices.shape().begin(), indices.shape().end(), base.shape().begin() + dim)) {
      fail<IndexError>("index: a mask of shape ", indices.shape(), " does not match shape ",
                       base.shape(), " from dimension ", dim);
    }
    subscript.picks.push_back({dim, indices});
    dim += indices.rank();
  }
}

Subscript apply_views(const Tensor& x, std::span<const Index> indices) {
  int spare = x.rank();
  for (const Index& entry : indices) spare -= dims_taken(entry);
  if (spare < 0) fail<IndexError>("index: too many indices for a tensor of shape ", x.shape());
  Subscript subscript{x, {}};
  Tensor& base = subscript.base;
  int dim = 0;
  for (const Index& entry : indices) {
    if (const auto* position = std::get_if<int64_t>(&entry)) {
      base = select(base, dim, *position);
    } else if (const auto* range = std::get_if<Slice>(&entry)) {
      const bool whole = range->start == 0 && range->step == 1 && range->stop >= base.shape()[dim];
      if (!whole) base = slice(base, dim, range->start, range->stop, range->step);
      ++dim;
    } else if (const auto* tensor = std::get_if<Tensor>(&entry)) {
      apply_tensor(subscript, dim, *tensor);
    } else if (std::holds_alternative<NewAxis>(entry)) {
      base = unsqueeze(base, dim++);
    } else {
      dim += std::exchange(spare, 0);
    }
  }
  return subscript;
}

Tensor offsets_of(std::string_view op, const Tensor& indices, const Bound& bound) {
  if (!is_integer(indices.dtype())) {
    fail(op, ": expected integer indices, got ", name_of(indices.dtype()));
  }
  Tensor offsets = allocate(Layout::contiguous(indices.shape()), DType::Int64);
  run_index(op, offsets.view(), indices.view(), bound);
  return offsets;
}

// Replaces dimensions of `base` by those of `offsets`, which go before dimension `at` of the rest.
Positions spread(const Tensor& base, unsigned replaced, int at, const Tensor& offsets) {
  Dims sizes;
  Dims strides;
  for (int dim = 0; dim < base.rank(); ++dim) {
    if ((replaced >> dim & 1) != 0) continue;
    sizes.push_back(base.shape()[dim]);
    strides.push_back(base.strides()[dim]);
  }
  Dims offset_shape = offsets.shape();
  for (int dim = at; dim < sizes.size(); ++dim) offset_shape.push_back(1);
  for (int dim = 0; dim < offsets.rank(); ++dim) {
    sizes.insert(at + dim, offsets.shape()[dim]);
    strides.insert(at + dim, 0);
  }
  return {restride(base, sizes, strides), relabel(offsets, Layout::contiguous(offset_shape))};
}

Positions locate(const Tensor& base, const std::vector<Pick>& picks) {
  Tensor offsets;
  unsigned replaced = 0;
  const auto move_by = [&](int dim, const Tensor& indices) {
    const Tensor moves =
        offsets_of("index", indices, {base.shape()[dim], base.strides()[dim], true});
    offsets = offsets.defined() ? offsets + moves : moves;
    replaced |= 1U << dim;
  };
  for (const auto& [dim, indices] : picks) {
    if (indices.dtype() != DType::Bool) {
      move_by(dim, indices);
      continue;
    }
    const Tensor positions = nonzero(indices);
    for (int k = 0; k < indices.rank(); ++k) move_by(dim + k, select(positions, 1, k));
  }
  // The indexed dimensions keep their place if they are adjacent, and otherwise come first.
  const int first = picks[0].dim;
  const unsigned run = replaced >> first;
  return spread(base, replaced, (run & (run + 1)) == 0 ? first : 0, offsets);
}

Positions locate_along(std::string_view op, const Tensor& x, int64_t dim, const Tensor& indices) {
  const int along = wrap_dim(op, dim, x.rank());
  if (x.rank() != indices.rank() && std::max(x.rank(), indices.rank()) > 1) {
    fail(op, ": indices of shape ", indices.shape(), " do not have the rank of ", x.shape());
  }
  const Tensor base = x.rank() == 0 ? unsqueeze(x, 0) : x;
  Dims strides = indices.shape();
  for (int k = 0; k < indices.rank(); ++k) {
    if (k != along && indices.shape()[k] > base.shape()[k]) {
      fail(op, ": indices of shape ", indices.shape(), " reach past ", x.shape(), " in dimension ",
           k);
    }
    strides[k] = k == along ? 0 : base.strides()[k];
  }
  return {restride(base, indices.shape(), strides),
          offsets_of(op, indices, {base.shape()[along], base.strides()[along], false})};
}

// Reads the positions that `locate_in` finds in `x`. The gradients of a broadcast element would be
// added one by one. Those of a copy are summed as a reduction is, which keeps more digits.
template <class F>
Tensor read(const Tensor& x, const F& locate_in) {
  constexpr int64_t kFewTerms = 64;
  Positions positions = locate_in(x);
  const bool is_wide = positions.start.numel() >= std::max(kFewTerms, x.numel() / 4);
  if (is_wide && x.requires_grad() && x.layout()->may_overlap()) positions = locate_in(clone(x));
  return take(positions.start, positions.offsets);
}

// The one position that `indices` holds along a dimension of `size`, which is cheaper to copy as a
// view than to gather. Nothing in a trace, where it is a value, or if it is out of range.
std::optional<int64_t> only_position(const Tensor& indices, int64_t size) {
  if (is_tracing() || indices.numel() != 1 || !is_integer(indices.dtype())) return std::nullopt;
  const auto position = peek(indices).as<int64_t>();
  return position >= 0 && position < size ? std::optional(position) : std::nullopt;
}

// A view taken only to be written through must share the root even with gradients off.
template <class F>
auto through_root(F make_view) {
  const GradMode views_share_the_root(true);
  return make_view();
}

class Nonzero final : public Routine {
 public:
  std::string_view name() const override { return "nonzero"; }
  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    const LayoutData& mask = *inputs[0].layout;
    const LayoutData& table = *outputs[0].layout;
    auto* out = reinterpret_cast<int64_t*>(outputs[0].data);
    int64_t flat = -1;
    int64_t found = 0;
    for_each_offset(mask.sizes, mask.strides, 0, [&](int64_t at) {
      ++flat;
      if (inputs[0].data[at] == std::byte{0} || found++ >= table.sizes[0]) return;
      int64_t rest = flat;
      for (int dim = mask.rank() - 1; dim >= 0; rest /= mask.sizes[dim--]) {
        out[(found - 1) * table.strides[0] + dim * table.strides[1]] = rest % mask.sizes[dim];
      }
    });
    if (found != table.sizes[0]) fail("nonzero: the number of elements picked has changed");
  }
};

}  // namespace

Tensor index(const Tensor& x, std::span<const Index> indices) {
  const Subscript subscript = apply_views(x, indices);
  if (!subscript.picks.empty()) {
    // Offsets lose the shadows. A mask costs as much as a copy does, which keeps them.
    if (has_shadows(x) && subscript.picks[0].indices.dtype() == DType::Bool)
      return index(clone(x), indices);
    return read(subscript.base, [&](const Tensor& from) { return locate(from, subscript.picks); });
  }
  const Tensor& base = subscript.base;
  const bool unchanged = &base.root() == &x.root() && base.lineage() == x.lineage();
  return unchanged ? expand(base, base.shape()) : base;
}

void index_put(const Tensor& x, std::span<const Index> indices, const Tensor& values,
               bool accumulate) {
  const Subscript subscript = through_root([&] { return apply_views(x, indices); });
  const Tensor& base = subscript.base;
  if (subscript.picks.empty()) {
    return accumulate ? update(Op::Add, base, values) : assign(base, values);
  }
  Tensor source = to(values, x.dtype());
  // One value under one mask needs no count of the mask, so its replay holds for any mask.
  const auto& [dim, mask] = subscript.picks[0];
  if (subscript.picks.size() == 1 && mask.dtype() == DType::Bool && source.numel() == 1 &&
      !accumulate) {
    Tensor condition = mask;
    while (dim + condition.rank() < base.rank()) condition = unsqueeze(condition, -1);
    return assign(base, where(condition, reshape(source, {}), base));
  }
  const Positions positions = through_root([&] { return locate(base, subscript.picks); });
  const Dims& shape = positions.start.shape();
  while (source.rank() > shape.size() && source.shape()[0] == 1) source = select(source, 0, 0);
  if (!broadcasts_to(source.shape(), shape)) {
    fail("index_put: values of shape ", values.shape(), " do not fit a selection of shape ", shape);
  }
  write(accumulate ? Write::Add : Write::Store, positions.start, source, positions.offsets);
}

Tensor index_select(const Tensor& x, int64_t dim, const Tensor& indices) {
  FINEGRAD_NOTE_CALLER();
  const int along = wrap_dim("index_select", dim, x.rank());
  if (indices.rank() > 1 || (x.rank() == 0 && indices.numel() != 1)) {
    fail<IndexError>("index_select: indices of shape ", indices.shape(),
                     " are not a vector of positions in ", x.shape());
  }
  if (x.rank() == 0) return gather(x, 0, reshape(indices, {}));
  if (const std::optional<int64_t> position = only_position(indices, x.shape()[along])) {
    Dims shape = x.shape();
    shape[along] = 1;
    return relabel(contiguous_copy(select(x, along, *position)), Layout::contiguous(shape));
  }
  return read(x, [&](const Tensor& from) {
    const Tensor offsets = offsets_of("index_select", reshape(indices, {indices.numel()}),
                                      {from.shape()[along], from.strides()[along], false});
    return spread(from, 1U << along, along, offsets);
  });
}

Tensor gather(const Tensor& x, int64_t dim, const Tensor& indices) {
  FINEGRAD_NOTE_CALLER();
  if (x.rank() == 1 && indices.rank() == 1) {
    const int64_t size = x.shape()[wrap_dim("gather", dim, 1)];
    if (only_position(indices, size)) return index_select(x, 0, indices);
  }
  return read(x, [&](const Tensor& from) { return locate_along("gather", from, dim, indices); });
}

void scatter(const Tensor& x, int64_t dim, const Tensor& indices, const Tensor& values,
             bool accumulate) {
  FINEGRAD_NOTE_CALLER();
  if (values.dtype() != x.dtype()) {
    fail("scatter: expected ", name_of(x.dtype()), " values, got ", name_of(values.dtype()));
  }
  Tensor source = values;
  for (int k = 0; k < values.rank(); ++k) {
    if (values.rank() != indices.rank() || values.shape()[k] < indices.shape()[k]) {
      fail("scatter: values of shape ", values.shape(), " do not cover indices of shape ",
           indices.shape());
    }
    source = slice(source, k, 0, indices.shape()[k]);
  }
  const Positions positions =
      through_root([&] { return locate_along("scatter", x, dim, indices); });
  write(accumulate ? Write::Add : Write::Store, positions.start, source, positions.offsets);
}

Tensor nonzero(const Tensor& x) {
  static const auto routine = std::make_shared<Nonzero>();
  const Tensor mask = to(x, DType::Bool);
  const OutputSpec table{{sum(mask).item<int64_t>(), x.rank()}, DType::Int64};
  return run_routine(routine, {&table, 1}, {&mask, 1})[0];
}

Selection::Selection(const Tensor& base, std::vector<Index> indices)
    : Tensor(index(base, indices)), base_(base), indices_(std::move(indices)) {}

void Selection::operator=(Scalar value) && {  // NOLINT(misc-unconventional-assign-operator)
  write(constant(value, dtype()));
}

}  // namespace finegrad
