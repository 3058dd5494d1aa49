#include "finegrad/export/terms.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

namespace finegrad::exporting {
namespace {

// Up to here a float32 holds every integer.
constexpr double kExactIntegers = 1 << 24;

// PyTorch rounds it back to the same float32, and 0.1 reads better than 0.10000000149011612.
Scalar as_written(Scalar value, DType dtype) {
  if (dtype != DType::Float32) return value;
  std::array<char, 32> text{};
  const char* end = std::to_chars(text.data(), text.data() + text.size(), value.as<float>()).ptr;
  double shortest = 0;
  std::from_chars(text.data(), end, shortest);
  const bool is_same = static_cast<float>(shortest) == value.as<float>() &&
                       std::abs(shortest) <= std::numeric_limits<float>::max();
  return is_same ? shortest : value;
}

Scalar number_in(const Term& term) {
  return as_written(scalar_of(term.bits[0], term.dtype), term.dtype);
}

Keywords made_as(DType dtype) { return {{"dtype", dtype}, {"device", Global{}}}; }

// The arguments of the `arange` that gives a constant, if one does.
std::optional<Arguments> as_range(const Term& term) {
  const auto at = [&](size_t i) { return scalar_of(term.bits[i], term.dtype); };
  if (term.dtype == DType::Bool || !(std::abs(at(0).as<double>()) < kExactIntegers) ||
      !(std::abs(at(term.bits.size() - 1).as<double>()) < kExactIntegers) ||
      !(std::abs(at(1).as<double>()) < kExactIntegers)) {
    return {};
  }
  const auto first = at(0).as<int64_t>();
  const int64_t step = at(1).as<int64_t>() - first;
  int64_t next = first;
  for (const int64_t bits : term.bits) {
    if (step == 0 || Term::number(next, term.dtype, 0).bits[0] != bits) return {};
    next += step;
  }
  if (first == 0 && step == 1) return Arguments(1, next);
  return Arguments{first, next, step};
}

Id materialise(Writer& out, const Term& term, const Shape& shape) {
  if (term.bits.size() < 2) {
    const Scalar value = term.bits.empty() ? Scalar(false) : number_in(term);
    return out.derive("torch.full", {shape, value}, shape, term.dtype, made_as(term.dtype));
  }
  if (std::optional<Arguments> range = as_range(term)) {
    return out.derive("torch.arange", std::move(*range), {numel(shape)}, term.dtype,
                      made_as(term.dtype));
  }
  const int64_t item = size_of(term.dtype);
  std::vector<std::byte> bytes(term.bits.size() * item);
  for (size_t i = 0; i < term.bits.size(); ++i)
    scalar_of(term.bits[i], term.dtype).store(&bytes[i * item], term.dtype);
  return out.table(std::move(bytes), shape, term.dtype);
}

int64_t bits_of(Scalar value) {
  return is_floating(value.dtype()) ? std::bit_cast<int64_t>(value.as<double>())
                                    : value.as<int64_t>();
}

// Where dimension `dim` is once those of size 1 are gone.
int64_t squeezed_position(const Shape& shape, int64_t dim) {
  return dim - std::count(shape.begin(), shape.begin() + dim, 1);
}

Id squeezed_tensor(Writer& out, const Term& term) {
  return tensor_of(out, term, squeezed(term.shape));
}

// In the shape that broadcasts to `squeezed(shape)`.
Id aligned_tensor(Writer& out, const Term& term, const Shape& shape) {
  Shape own;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != 1 && (term.shape[dim] != 1 || !own.empty())) own.push_back(term.shape[dim]);
  }
  return tensor_of(out, term, own);
}

Term replaced(Term term, Id tensor, Shape shape) {
  term.bits.clear();
  term.tensor = tensor;
  term.shape = std::move(shape);
  return term;
}

}  // namespace

Term Term::constant(Grid bits, DType dtype) {
  return {std::move(bits.shape), dtype, kNoId, std::move(bits.at)};
}

Term Term::number(Scalar value, DType dtype, size_t rank) {
  const Scalar held = with_type(dtype, [&]<class T>(T) { return Scalar(value.as<T>()); });
  return {Shape(rank, 1), dtype, kNoId, {bits_of(held)}};
}

Term Term::as(Shape other) const {
  Term same = *this;
  same.shape = std::move(other);
  return same;
}

Shape bits_of(std::span<const std::byte> bytes, DType dtype) {
  Shape bits;
  for (size_t at = 0; at < bytes.size(); at += size_of(dtype))
    bits.push_back(bits_of(Scalar::load(&bytes[at], dtype)));
  return bits;
}

Scalar scalar_of(int64_t bits, DType dtype) {
  if (is_floating(dtype)) return std::bit_cast<double>(bits);
  return dtype == DType::Bool ? Scalar(bits != 0) : Scalar(bits);
}

Shape common_shape(std::span<const Term> terms) {
  Shape shape = terms[0].shape;
  for (const Term& term : terms) {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (term.shape[dim] != 1) shape[dim] = term.shape[dim];
    }
  }
  return shape;
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Id tensor_of(Writer& out, const Term& term, const Shape& shape) {
  return out.reshape(term.is_constant() ? materialise(out, term, shape) : term.tensor, shape);
}

Argument operand_of(Writer& out, const Term& term, const Shape& shape, bool may_be_number) {
  if (may_be_number && term.is_number()) return number_in(term);
  return Name{aligned_tensor(out, term, shape)};
}

Id filled(Writer& out, const Shape& shape, Scalar value, DType dtype) {
  if (Term::number(value, dtype, 0).is(0))
    return out.call("torch.zeros", Arguments(1, shape), shape, dtype, made_as(dtype));
  return out.call("torch.full", {shape, as_written(value, dtype)}, shape, dtype, made_as(dtype));
}

Term expand(Writer& out, Term term, const Shape& shape) {
  if (term.shape == shape) return term;
  const Shape sizes = squeezed(shape);
  const Id tensor = term.is_number() ? materialise(out, term, sizes)
                                     : out.view(".expand", aligned_tensor(out, term, shape),
                                                Arguments(sizes.begin(), sizes.end()), sizes);
  return replaced(std::move(term), tensor, shape);
}

Term permute(Writer& out, Term term, const Shape& order) {
  Shape moved;
  for (const int64_t dim : order) {
    if (term.shape[dim] != 1) moved.push_back(squeezed_position(term.shape, dim));
  }
  const Shape shape = picked(term.shape, order);
  if (std::ranges::is_sorted(moved)) return term.as(shape);
  if (term.is_constant()) {
    const Shape strides = picked(row_major_strides(term.shape), order);
    return Term::constant({shape, picked(term.bits, offsets_of(shape, strides))}, term.dtype);
  }
  const Id tensor = out.permute(squeezed_tensor(out, term), moved);
  return replaced(std::move(term), tensor, shape);
}

Term flip(Writer& out, Term term, const Shape& strides) {
  Arguments arguments(1);
  for (int64_t dim = 0; dim < std::ssize(strides); ++dim) {
    if (strides[dim] < 0 && term.shape[dim] != 1)
      arguments.emplace_back(squeezed_position(term.shape, dim));
  }
  if (arguments.size() == 1) return term;
  arguments[0] = Name{squeezed_tensor(out, term)};
  const Id tensor = out.derive(".flip", std::move(arguments), squeezed(term.shape), term.dtype);
  return replaced(term, tensor, term.shape);
}

Term narrow(Writer& out, Term term, int dim, int64_t begin, int64_t end) {
  if (term.shape[dim] == 1) return term;
  Shape shape = term.shape;
  shape[dim] = end - begin;
  Arguments indices(squeezed_position(term.shape, dim), Slice{});
  indices.push_back(shape[dim] == 1 ? Argument(begin) : Argument(Slice{begin, end}));
  const Id tensor = out.subscript(squeezed_tensor(out, term), std::move(indices), squeezed(shape));
  return replaced(std::move(term), tensor, std::move(shape));
}

Term cat(Writer& out, std::vector<Term> pieces, const Split& split) {
  const auto differs = [&](const Term& piece) { return piece.offsets != pieces[0].offsets; };
  if (std::ranges::any_of(pieces, differs)) {
    for (Term& piece : pieces) piece = plain(out, piece);
  }
  Shape shape = common_shape(pieces);
  const int64_t along = squeezed_position(shape, split.dim);
  const bool stacks = split.ends.back() == std::ssize(pieces);
  Arguments tensors;
  for (size_t i = 0; i < pieces.size(); ++i) {
    shape[split.dim] = split.ends[i] - (i == 0 ? 0 : split.ends[i - 1]);
    Shape sizes = squeezed(shape);
    if (!stacks && shape[split.dim] == 1) sizes.insert(sizes.begin() + along, 1);
    const Term& piece = pieces[i];
    tensors.emplace_back(Name{piece.is_number()
                                  ? materialise(out, piece, sizes)
                                  : tensor_of(out, expand(out, piece, shape), sizes)});
  }
  shape[split.dim] = split.ends.back();
  const Id tensor = out.derive(stacks ? "torch.stack" : "torch.cat", {tensors, along},
                               squeezed(shape), pieces[0].dtype);
  return replaced(std::move(pieces[0]), tensor, std::move(shape));
}

Term index_select(Writer& out, Term term, int dim, const Term& index) {
  if (term.shape[dim] == 1) return term;
  const int64_t count = numel(index.shape);
  const int64_t along = squeezed_position(term.shape, dim);
  Shape sizes = squeezed(term.shape);
  sizes[along] = count;
  const Id tensor =
      out.derive(".index_select",
                 {Name{squeezed_tensor(out, term)}, along, Name{tensor_of(out, index, {count})}},
                 std::move(sizes), term.dtype);
  term.shape[dim] = count;
  return replaced(term, tensor, term.shape);
}

Term reduce(Writer& out, Write write, const Term& term, const Shape& from, const Shape& to) {
  Shape wide = term.shape;
  Shape left = term.shape;
  for (size_t dim = 0; dim < from.size(); ++dim) {
    if (from[dim] != to[dim]) wide[dim] = from[dim], left[dim] = 1;
  }
  if (wide == left) return term;
  if (wide == term.shape && (write == Write::Add || write == Write::Sum)) {
    if (std::optional<Term> product = as_matrix_product(out, term, left)) return *product;
  }
  Shape dims;
  for (int64_t dim = 0; dim < std::ssize(from); ++dim) {
    if (from[dim] != to[dim]) dims.push_back(squeezed_position(wide, dim));
  }
  Id tensor = squeezed_tensor(out, expand(out, plain(out, term), wide));
  const bool is_extreme = write == Write::Max || write == Write::Min;
  Keywords keywords;
  if (!is_extreme && term.dtype < DType::Int64) keywords.emplace_back("dtype", term.dtype);
  if (write != Write::Product) {
    const char* method = write == Write::Max ? ".amax" : write == Write::Min ? ".amin" : ".sum";
    const Argument along = dims.size() == 1 ? Argument(dims[0]) : Argument(dims);
    return {left, term.dtype,
            out.call(method, {Name{tensor}, along}, squeezed(left), term.dtype, keywords)};
  }
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    Shape sizes = out[tensor].shape;
    sizes.erase(sizes.begin() + *dim);
    tensor = out.call(".prod", {Name{tensor}, *dim}, std::move(sizes), term.dtype, keywords);
  }
  return {left, term.dtype, tensor};
}

}  // namespace finegrad::exporting
