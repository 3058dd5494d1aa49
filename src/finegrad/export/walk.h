// The addresses that one operand of a step visits, across its lanes and elements.
#pragma once

#include "finegrad/export/writer.h"

namespace finegrad::exporting {

// An address is a block's number in its high bits, and an element of that block in the rest.
inline constexpr int kBlockBits = 40;
constexpr Id block_of(int64_t address) { return static_cast<Id>(address >> kBlockBits); }
constexpr int64_t start_of(Id block) { return int64_t{block} << kBlockBits; }
constexpr int64_t offset_of(int64_t address) { return address - start_of(block_of(address)); }

// Row-major numbers, which are the same all along a dimension of size 1.
struct Grid {
  Shape shape;
  Shape at;

  Grid stretched(const Shape& to) const;
  // With size 1 wherever it does not vary.
  Grid collapsed() const;
};

// A position's address is `rest` there, plus its indices times `strides`. Whatever can be a stride
// is one, and the stride is 0 where `rest` varies.
struct Walk {
  Shape shape;
  Shape strides;
  Grid rest;

  static Walk through(const Shape& shape, Grid addresses);
  static Walk strided(Shape shape, Shape strides, int64_t start);
  // Rows of `size` elements, one for each start.
  static Walk of_rows(const Shape& lanes, Shape starts, int64_t size, int64_t pitch);

  int rank() const { return static_cast<int>(shape.size()); }
  bool varies(int dim) const { return rest.shape[dim] != 1; }
  bool is_strided() const { return rest.at.size() == 1; }
  bool is_in_one_block() const;
  // Its shape, with size 1 wherever the address stays the same.
  Shape moving_shape() const;
  // Of each position of `moving_shape`.
  Grid addresses() const;
  // Whether its strides alone may lead to one address twice.
  bool strides_may_meet() const;
  // From the first address that its strides reach to the last.
  int64_t reach() const;

  Walk slice(int dim, int64_t begin, int64_t end) const;
  Walk operator+(const Walk& other) const;

 private:
  void settle();
};

// A dimension, and where its pieces end.
struct Split {
  int dim;
  Shape ends;
};

// Into a few pieces, each with a stride along that dimension.
std::optional<Split> split_into_runs(const Walk& walk);
// Into pieces that lie in fewer blocks.
std::optional<Split> split_by_block(const Walk& walk);

// The nested loops that lists of one length came from: the shape in which they have most strides.
class Nesting {
 public:
  explicit Nesting(int64_t count) : count_(count) {}
  void fit(const Shape& addresses);
  // Makes `length` positions an inner loop, if that fits the others.
  void nest(int64_t length);
  Shape shape() const;

 private:
  bool cut(const Shape& addresses, int64_t unit);

  int64_t count_;
  Shape cuts_;  // ascending; each divides the next
};

Shape row_major_strides(const Shape& shape);
// Of each position, in row-major order.
Shape offsets_of(const Shape& shape, const Shape& strides);
// The dimensions of a size other than 1, by falling stride.
Shape by_falling_stride(const Shape& shape, const Shape& strides);
Shape picked(const Shape& from, const Shape& positions);
// The order that undoes `order`.
Shape inverse(const Shape& order);

}  // namespace finegrad::exporting
