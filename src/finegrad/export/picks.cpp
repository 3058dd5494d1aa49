#include "finegrad/export/picks.h"

#include <numeric>

namespace finegrad::exporting {
namespace {

// A view of overlapping windows gets a dense gradient, so it may be only this much larger than its
// tensor and what is read from it.
constexpr int64_t kLargestView = 4;

// The walk's strided dimensions and one more, along which `index` picks.
struct Picks {
  Walk view;   // that dimension is the last
  Term index;  // broadcasts to the walk
};

Term add_indices(Writer& out, const Term& a, const Term& b) {
  return a.is(0) ? b : b.is(0) ? a : apply(out, Op::Add, {a, b}, DType::Int64);
}

Walk view_along(const Walk& walk, int64_t start, int64_t step, int64_t count) {
  Shape shape = walk.shape;
  Shape strides = walk.strides;
  shape.push_back(count);
  strides.push_back(step);
  return Walk::strided(std::move(shape), std::move(strides), start);
}

Picks picks_from(Writer& out, const Walk& walk, std::optional<Term> shift, int64_t start,
                 int64_t step, int64_t count) {
  Grid fixed = walk.rest;
  for (int64_t& address : fixed.at) address = (offset_of(address) - start) / step;
  Term index = Term::constant(std::move(fixed), DType::Int64);
  if (shift && shift->offsets) shift->offsets->scale /= step;
  if (shift) index = add_indices(out, plain(out, *shift), index);
  return {view_along(walk, start, step, count), std::move(index)};
}

// With no strided dimension left, the tensor is one vector.
Picks flat_picks(Writer& out, int64_t size, const Walk& walk, const std::optional<Term>& shift) {
  Walk rest = walk;
  std::ranges::fill(rest.strides, 0);
  Picks picks = picks_from(out, rest, shift, 0, 1, size);
  for (int dim = 0; dim < walk.rank(); ++dim) {
    if (walk.strides[dim] == 0) continue;
    Shape line(walk.rank(), 1);
    line[dim] = walk.shape[dim];
    const Term steps = Term::constant({line, offsets_of(line, walk.strides)}, DType::Int64);
    // As a tensor, so that the sum is worked out when it runs and needs no table.
    picks.index = add_indices(out, picks.index,
                              {line, DType::Int64, tensor_of(out, steps, {walk.shape[dim]})});
  }
  return picks;
}

Picks picks_of(Writer& out, int64_t size, const Walk& walk, const std::optional<Term>& shift,
               bool is_written) {
  const auto is_negative = [](int64_t stride) { return stride < 0; };
  if ((shift && !shift->offsets) || std::ranges::any_of(walk.strides, is_negative))
    return flat_picks(out, size, walk, shift);
  const auto [low, high] = std::ranges::minmax(walk.rest.at);
  const Offsets moves = shift ? *shift->offsets : Offsets{0, 1};
  int64_t step = moves.scale;
  for (const int64_t address : walk.rest.at) step = std::gcd(step, address - low);
  if (step == 0) return flat_picks(out, size, walk, shift);
  const int64_t count = (high - low + (moves.count - 1) * moves.scale) / step + 1;

  const auto suits = [&](int64_t start, int64_t length) {
    const Walk view = view_along(walk, start, step, length);
    return start + view.reach() < size &&
           (is_written ? !view.strides_may_meet()
                       : numel(view.moving_shape()) <= kLargestView * (size + numel(walk.shape)));
  };
  // All of a dimension reads better than the part of it that is picked from.
  int64_t period = size;
  for (const int64_t stride : walk.strides) {
    if (stride > step) period = std::min(period, stride);
  }
  const int64_t first = offset_of(low);
  const int64_t before = first % period / step;
  if (before + count <= period / step && suits(first - before * step, period / step))
    return picks_from(out, walk, shift, first - before * step, step, period / step);
  return suits(first, count) ? picks_from(out, walk, shift, first, step, count)
                             : flat_picks(out, size, walk, shift);
}

// The operands of `gather` and `scatter`: the strided dimensions by falling stride, and among them
// one that stands for all in which only the index moves.
class Arranged {
 public:
  // Dimensions in which nothing moves count as picked if `all_count`.
  Arranged(Writer& out, const Numbered& tensor, const Picks& picks, bool all_count) : out_(out) {
    const Walk& walk = picks.view;
    const int rank = walk.rank() - 1;
    Shape strided;
    Shape counts = walk.moving_shape();
    counts[rank] = 0;  // stays, whatever its size
    for (const int64_t dim : by_falling_stride(counts, walk.strides)) {
      strided.push_back(dim);
      if (dim != rank) {
        order_.push_back(dim);
        continue;
      }
      along = std::ssize(order_);
      for (int other = 0; other < rank; ++other) {
        if (walk.strides[other] == 0) order_.push_back(other);
      }
    }
    wide_ = Shape(walk.shape.begin(), walk.shape.end() - 1);
    shape = picked(walk.shape, strided);
    const Shape view_shape = shape;
    shape[along] = 1;
    for (int dim = 0; dim < rank; ++dim) {
      if (walk.strides[dim] != 0) {
        is_vector &= picks.index.shape[dim] == 1;
        continue;
      }
      if (!all_count) wide_[dim] = picks.index.shape[dim];
      shape[along] *= wide_[dim];
    }
    const Walk ordered = Walk::strided(view_shape, picked(walk.strides, strided), walk.rest.at[0]);
    source = view(out, tensor, ordered);
    Shape stretched = wide_;
    for (int dim = 0; dim < rank; ++dim) {
      if (walk.strides[dim] != 0) stretched[dim] = picks.index.shape[dim];
    }
    index = permute(out, expand(out, picks.index, stretched), order_);
    stretched.push_back(shape[along]);
    index.shape = picked(stretched, strided);
  }

  Term from_walk(const Term& values) const {
    return permute(out_, expand(out_, values, wide_), order_).as(shape);
  }
  Term to_walk(const Term& values) const {
    return permute(out_, values.as(picked(wide_, order_)), inverse(order_));
  }
  Name full(const Term& term) const { return {tensor_of(out_, expand(out_, term, shape))}; }

  Term source;
  Term index;
  Shape shape;  // of what is picked
  int64_t along = 0;
  bool is_vector = true;  // the index is the same all along the strided dimensions

 private:
  Writer& out_;
  Shape order_;
  Shape wide_;
};

// Gives each position that a later lane overwrites the value that stays, and no gradient.
Term without_overwritten(Writer& out, const Arranged& at, const Term& source, int64_t per_lane) {
  const Shape& shape = at.index.shape;
  Shape line(shape.size(), 1);
  line[at.along] = shape[at.along];
  const Term turns = Term::constant({line, offsets_of(line, Shape(line.size(), 1))}, DType::Int64);
  Shape all = shape;
  all[at.along] = at.source.shape[at.along];
  const Name index{tensor_of(out, at.index)};
  const Name latest{out.call(".scatter_reduce",
                             {Name{filled(out, all, 0, DType::Int64)}, at.along, index,
                              Name{tensor_of(out, expand(out, turns, shape))}, "amax"},
                             all, DType::Int64)};
  const Term last{shape, DType::Int64,
                  out.call(".gather", {latest, at.along, index}, shape, DType::Int64)};
  const auto lane_of = [&](const Term& turn) {
    const Term length = Term::number(per_lane, DType::Int64, shape.size());
    return per_lane == 1 ? turn : apply(out, Op::FloorDivide, {turn, length}, DType::Int64);
  };
  const Term stays = apply(out, Op::Equal, {lane_of(last), lane_of(turns)}, DType::Bool);
  const Name values{out.detach(at.full(source).id)};
  const Id finals = out.call(".gather", {values, at.along, at.full(last)}, at.shape, source.dtype);
  return apply(out, Op::Where, {stays, source, {at.shape, source.dtype, finals}}, source.dtype);
}

}  // namespace

bool meets_itself(const Walk& walk) {
  if (walk.moving_shape() != walk.shape) return true;
  if (walk.is_strided() && !walk.strides_may_meet()) return false;
  Shape addresses = walk.addresses().at;
  std::ranges::sort(addresses);
  return std::ranges::adjacent_find(addresses) != addresses.end();
}

Term gather(Writer& out, const Numbered& source, const Walk& walk,
            const std::optional<Term>& shift) {
  const Arranged at(out, source, picks_of(out, source.size(), walk, shift, false), false);
  Term result = at.source;
  if (at.is_vector) {
    result = index_select(out, result, static_cast<int>(at.along), at.index);
    return at.to_walk(expand(out, result, at.shape));
  }
  // The backward of `gather` keeps its operand, which must then not change.
  Id operand = tensor_of(out, at.source);
  if (source.may_change) operand = out.clone(operand);
  result.tensor =
      out.derive(".gather", {Name{operand}, at.along, at.full(at.index)}, at.shape, result.dtype);
  return at.to_walk(result);
}

void scatter(Writer& out, Writing how, const Numbered& target, const Walk& walk,
             const std::optional<Term>& shift, const Term& values) {
  const Picks picks = picks_of(out, target.size(), walk, shift, true);
  const Arranged at(out, target, picks, true);
  const Id view = tensor_of(out, at.source);
  const auto put = [&](const char* by_vector, const char* otherwise, const Argument& source) {
    const Name index =
        at.is_vector ? Name{tensor_of(out, at.index, {at.shape[at.along]})} : at.full(at.index);
    out.change(at.is_vector ? by_vector : otherwise, view, {at.along, index, source});
  };
  if (how.write == Write::Store && values.is_number())
    return put(".index_fill_", ".scatter_", operand_of(out, values, walk.shape));
  Term source = at.from_walk(values);
  if (how.write == Write::Add || how.write == Write::Sum)
    return put(".index_add_", ".scatter_add_", at.full(source));
  if (how.write != Write::Store) {
    const char* mode = how.write == Write::Product ? "prod"
                       : how.write == Write::Max   ? "amax"
                                                   : "amin";
    const Id result =
        out.call(".scatter_reduce",
                 {Name{out.clone(view)}, at.along, at.full(at.index), at.full(source), mode},
                 at.source.shape, values.dtype);
    return out.change(".copy_", view, {Name{result}});
  }
  if (at.shape[at.along] == 1 || (!shift && !meets_itself(walk)))
    return put(".index_copy_", ".scatter_", at.full(source));
  int64_t per_lane = 1;
  for (int dim = how.lanes; dim < walk.rank(); ++dim) {
    if (picks.view.strides[dim] == 0) per_lane *= walk.shape[dim];
  }
  if (per_lane != at.shape[at.along]) source = without_overwritten(out, at, source, per_lane);
  out.change(".scatter_", view, {at.along, at.full(at.index), at.full(source)});
}

}  // namespace finegrad::exporting
