// Lanes that share a factor, or add to the same place, are one larger product.
#include "finegrad/export/steps.h"

namespace finegrad::exporting {
namespace {

Shape joined(std::initializer_list<Shape> parts) {
  Shape all;
  for (const Shape& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

}  // namespace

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
