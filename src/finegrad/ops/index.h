// Subscripts in all of PyTorch's forms, and gathers and scatters along one dimension.
#pragma once

#include <limits>
#include <span>
#include <variant>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// start:stop:step. `Slice{}` is the whole dimension.
struct Slice {
  int64_t start = 0;
  int64_t stop = std::numeric_limits<int64_t>::max();
  int64_t step = 1;
};
struct NewAxis {};
struct Ellipsis {};

// One entry of a subscript. A tensor holds integers or is a bool mask; a 0-d integer tensor acts as
// an integer.
class Index : public std::variant<int64_t, Slice, NewAxis, Ellipsis, Tensor> {
 public:
  using variant::variant;
};

// A view, unless a tensor of one or more dimensions or a mask is among the indices.
Tensor index(const Tensor& x, std::span<const Index> indices);

// x[indices] = values. Of repeated positions the last wins, or with `accumulate` all are added.
void index_put(const Tensor& x, std::span<const Index> indices, const Tensor& values,
               bool accumulate = false);

// As in PyTorch; negative indices are out of range here.
Tensor index_select(const Tensor& x, int64_t dim, const Tensor& indices);
Tensor gather(const Tensor& x, int64_t dim, const Tensor& indices);
// In place. With `accumulate` it is scatter_add_.
void scatter(const Tensor& x, int64_t dim, const Tensor& indices, const Tensor& values,
             bool accumulate = false);

// The positions of the non-zero elements, [count, rank]. A replay checks the count.
Tensor nonzero(const Tensor& x);

// What a subscript with tensors gives in C++: the values picked, which can also be assigned to.
class Selection : public Tensor {
 public:
  Selection(const Tensor& base, std::vector<Index> indices);
  Selection(const Selection&) = default;
  ~Selection() = default;

  // NOLINTBEGIN(misc-unconventional-assign-operator): a temporary selection has nothing to return
  void operator=(const Selection& values) && { write(values); }
  void operator=(const Tensor& values) && { write(values); }
  void operator=(Scalar value) &&;
  // NOLINTEND(misc-unconventional-assign-operator)

  // Updates the values picked, and then the tensor that they came from.
  template <class Y>
  void modify(Op op, const Y& y) const {
    update(op, *this, y);
    write(*this);
  }

 private:
  void write(const Tensor& values) const { index_put(base_, indices_, values); }

  Tensor base_;
  std::vector<Index> indices_;
};

#define FINEGRAD_UPDATE(Enum, name)           \
  template <class Y>                          \
  void name(Selection&& target, const Y& y) { \
    target.modify(Op::Enum, y);               \
  }
FINEGRAD_UPDATE(Add, operator+=)
FINEGRAD_UPDATE(Sub, operator-=)
FINEGRAD_UPDATE(Mul, operator*=)
FINEGRAD_UPDATE(Div, operator/=)
#undef FINEGRAD_UPDATE

}  // namespace finegrad
