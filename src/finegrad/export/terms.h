// The operands of a step, and the ops on them. Nothing is written until it has to be: a constant
// stays a number, and a tensor is reshaped only when an op needs that.
#pragma once

#include "finegrad/export/walk.h"

namespace finegrad::exporting {

// Offsets that are `scale` times an index below `count`.
struct Offsets {
  int64_t scale;
  int64_t count;

  bool operator==(const Offsets& other) const = default;
};

struct Term {
  Shape shape;  // of its step, with size 1 wherever it is broadcast
  DType dtype;
  Id tensor = kNoId;                    // with these elements in this order, in any shape
  Shape bits = {};                      // or a constant's elements, integers being their values
  std::optional<Offsets> offsets = {};  // if so, the tensor holds the indices

  static Term constant(Grid bits, DType dtype);
  static Term number(Scalar value, DType dtype, size_t rank);

  bool is_constant() const { return tensor == kNoId; }
  bool is_number() const { return is_constant() && bits.size() == 1; }
  bool is(Scalar value) const { return is_number() && bits == number(value, dtype, 0).bits; }
  // The same elements in another shape.
  Term as(Shape other) const;
};

// The elements of `dtype` in `bytes`, as `Term::bits`.
Shape bits_of(std::span<const std::byte> bytes, DType dtype);
Scalar scalar_of(int64_t bits, DType dtype);
// The shape to which terms of one rank stretch.
Shape common_shape(std::span<const Term> terms);
Shape squeezed(Shape shape);

// `term` as a tensor of `shape`, which has as many elements.
Id tensor_of(Writer& out, const Term& term, const Shape& shape);
inline Id tensor_of(Writer& out, const Term& term) { return tensor_of(out, term, term.shape); }
// As a number or a tensor that broadcasts to `squeezed(shape)`.
Argument operand_of(Writer& out, const Term& term, const Shape& shape, bool may_be_number = true);
// A new tensor.
Id filled(Writer& out, const Shape& shape, Scalar value, DType dtype);

Term expand(Writer& out, Term term, const Shape& shape);
Term permute(Writer& out, Term term, const Shape& order);
// Along each dimension whose stride is negative.
Term flip(Writer& out, Term term, const Shape& strides);
Term narrow(Writer& out, Term term, int dim, int64_t begin, int64_t end);
// The pieces are stretched to end at `split.ends`.
Term cat(Writer& out, std::vector<Term> pieces, const Split& split);
// `index` is a vector.
Term index_select(Writer& out, Term term, int dim, const Term& index);
// Combines the elements of a term of shape `from`, leaving `to`.
Term reduce(Writer& out, Write write, const Term& term, const Shape& from, const Shape& to);
// That sum as a matrix product, if `term` multiplies two tensors and stretches one to do so.
std::optional<Term> as_matrix_product(Writer& out, const Term& term, const Shape& to);

// Offsets as their values.
Term plain(Writer& out, Term term);
// An op of the table, or Copy or Where.
Term apply(Writer& out, Op op, std::vector<Term> operands, DType to);

}  // namespace finegrad::exporting
