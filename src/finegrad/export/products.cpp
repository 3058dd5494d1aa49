// Lanes that share a factor, or add to the same place, are one larger product.
#include <set>

#include "finegrad/export/steps.h"

namespace finegrad::exporting {
namespace {

Shape joined(std::initializer_list<Shape> parts) {
  Shape all;
  for (const Shape& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

// The coarsest shape whose dimensions merge into those of either shape, if there is one.
std::optional<Shape> refinement(const Shape& a, const Shape& b) {
  std::set<int64_t> strides = {numel(a)};
  for (const Shape* shape : {&a, &b}) {
    for (const int64_t stride : row_major_strides(squeezed(*shape))) strides.insert(stride);
  }
  Shape sizes;
  int64_t inner = 1;
  for (const int64_t stride : strides) {
    if (stride % inner != 0) return {};
    sizes.insert(sizes.begin(), stride / std::exchange(inner, stride));
  }
  return squeezed(sizes);
}

// `part`, which broadcasts to `whole`, in the dimensions of a refinement of that.
Shape refined(const Shape& part, const Shape& whole, Shape fine) {
  auto size = fine.rbegin();
  for (size_t back = 1; back <= whole.size(); ++back) {
    const bool is_broadcast = back > part.size() || part[part.size() - back] == 1;
    for (int64_t left = whole[whole.size() - back]; left > 1; ++size) {
      left /= *size;
      if (is_broadcast) *size = 1;
    }
  }
  return fine;
}

// Batches of matrices times vectors are faster as they are, and a dot product is no shorter.
bool suits_a_matrix_product(const Shape& a, const Shape& b, const Shape& result) {
  bool has_rows = false, has_columns = false, has_batch = false;
  for (size_t dim = 0; dim < result.size(); ++dim) {
    if (result[dim] == 1 && a[dim] != b[dim]) return false;
    if (result[dim] != 1) (b[dim] == 1 ? has_rows : a[dim] == 1 ? has_columns : has_batch) = true;
  }
  return has_batch ? has_rows && has_columns : has_rows || has_columns;
}

}  // namespace

std::optional<Term> as_matrix_product(Writer& out, const Term& term, const Shape& to) {
  // Some devices multiply no matrices of integers.
  if (term.is_constant() || !is_floating(term.dtype) || numel(term.shape) == 0) return {};
  const Id id = out.unshaped(term.tensor);
  const Statement& product = out[id];
  if (product.target != "operator.mul" || !out.is_same_since(id, id)) return {};
  const std::optional<Shape> fine = refinement(product.shape, term.shape);
  if (!fine) return {};
  std::vector<Term> factors;
  for (const Argument& argument : product.arguments) {
    const auto* name = std::get_if<Name>(&argument.value);
    if (name == nullptr || !out.is_same_since(name->id, id)) return {};
    factors.push_back({refined(out[name->id].shape, product.shape, *fine), term.dtype, name->id});
  }
  const Shape result = refined(to, term.shape, *fine);
  if (!suits_a_matrix_product(factors[0].shape, factors[1].shape, result)) return {};
  // Each element is a lane, with a product of two matrices of one number.
  std::vector<bool> summed;
  for (const int64_t size : result) summed.push_back(size == 1);
  for (Term& factor : factors) factor.shape = joined({factor.shape, {1, 1}});
  return translate_product(out, factors[0], factors[1], joined({*fine, {1, 1, 1}}), summed).as(to);
}

Term translate_product(Writer& out, Term a, Term b, const Shape& full,
                       const std::vector<bool>& summed) {
  // Both factors get the dimensions of `full`.
  const int64_t lanes = std::ssize(summed);
  const int64_t rank = lanes + 3;
  a.shape.insert(a.shape.begin() + lanes + 1, 1);
  b.shape.insert(b.shape.begin() + lanes, 1);
  Shape order = offsets_of({rank}, {1});
  std::swap(order[lanes + 1], order[lanes + 2]);
  b = permute(out, b, order);

  Shape batch, rows, columns, inner;
  Shape a_shape = a.shape;
  Shape b_shape = b.shape;
  for (int64_t dim = 0; dim < rank; ++dim) {
    if (dim == rank - 1 || (dim < lanes && summed[dim])) {
      inner.push_back(dim);
      a_shape[dim] = b_shape[dim] = full[dim];
    } else {
      (b.shape[dim] == 1 ? rows : a.shape[dim] == 1 ? columns : batch).push_back(dim);
    }
  }
  const auto count = [](const Shape& shape, const Shape& dims) {
    return numel(picked(shape, dims));
  };
  const int64_t height = count(a_shape, rows);
  const int64_t width = count(b_shape, columns);
  const int64_t length = count(full, inner);
  Shape left = {height, length};
  Shape right = {length, width};
  Shape result = {height, width};
  if (!batch.empty()) {
    for (Shape* shape : {&left, &right, &result}) shape->insert(shape->begin(), count(full, batch));
  } else {
    if (height == 1) left = {length};
    if (width == 1) right = {length};
    result = squeezed(result);
  }
  a = permute(out, expand(out, a, a_shape), joined({batch, rows, inner, columns}));
  b = permute(out, expand(out, b, b_shape), joined({batch, inner, columns, rows}));
  const Id product =
      out.call("operator.matmul", {Name{tensor_of(out, a, left)}, Name{tensor_of(out, b, right)}},
               result, a.dtype);

  const Shape shape = joined({picked(full, batch), picked(a_shape, rows), picked(b_shape, columns),
                              Shape(inner.size(), 1)});
  Term total =
      permute(out, {shape, a.dtype, product}, inverse(joined({batch, rows, columns, inner})));
  total.shape.pop_back();
  return total;
}

}  // namespace finegrad::exporting
