// The members of Tensor that are ops.
#include <ostream>

#include "finegrad/ops/compose.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/index.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"

namespace finegrad {
namespace {

// A longer tensor prints only the ends of each dimension.
constexpr int64_t kMostPrinted = 1000;
constexpr int64_t kAtEachEnd = 3;

constexpr std::string_view kUndefined =
    "expected a tensor with values, got an undefined one, such as a gradient that nothing has "
    "reached; test defined() first";

void print(std::ostream& out, const Array& array, int dim, int64_t offset) {
  if (dim == array.layout->rank()) {
    const Scalar value = Scalar::load(array.data + offset * size_of(array.dtype), array.dtype);
    with_type(array.dtype, [&]<class T>(T) { out << value.as<T>(); });
    return;
  }
  out << '[';
  const int64_t size = array.layout->sizes[dim];
  for (int64_t i = 0; i < size; ++i) {
    if (i != 0) out << ", ";
    if (i == kAtEachEnd && size > 2 * kAtEachEnd && array.layout->numel > kMostPrinted) {
      out << "..., ";
      i = size - kAtEachEnd;
    }
    print(out, array, dim + 1, offset + i * array.layout->strides[dim]);
  }
  out << ']';
}

}  // namespace

void Tensor::fail_undefined() { fail(kUndefined); }

// NOLINTBEGIN(misc-unconventional-assign-operator)
void Tensor::operator=(const Tensor& values) && { assign(*this, values); }
void Tensor::operator=(Scalar value) && { assign(*this, value); }
// NOLINTEND(misc-unconventional-assign-operator)

int64_t Tensor::size(int64_t dim) const {
  if (rank() == 0) fail<IndexError>("size: a 0-d tensor has no dimension ", dim);
  return shape()[wrap_dim("size", dim, rank())];
}

Tensor Tensor::operator[](int64_t index) const { return select(*this, 0, index); }

Selection Tensor::operator[](const Tensor& index) const { return {*this, {index}}; }

Selection Tensor::operator[](std::initializer_list<Index> indices) const {
  return {*this, indices};
}

Scalar Tensor::scalar() const {
  if (!defined()) fail("item: ", kUndefined);
  if (numel() != 1) fail("item: expected one element, got a tensor of shape ", shape());
  return Scalar::load(observe(*this).data, dtype());
}

Tensor::operator bool() const { return scalar().as<bool>(); }

template <class T>
std::vector<T> Tensor::values() const {
  if (!defined()) fail("values: ", kUndefined);
  return read_elements<T>(observe(*this));
}
template std::vector<bool> Tensor::values() const;
template std::vector<int32_t> Tensor::values() const;
template std::vector<int64_t> Tensor::values() const;
template std::vector<float> Tensor::values() const;
template std::vector<double> Tensor::values() const;

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "undefined";
  print(out, observe(tensor), 0, 0);
  return out;
}

}  // namespace finegrad
