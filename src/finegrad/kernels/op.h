// The names of the elementwise ops and of the ways to write a result.
#pragma once

#include <cstdint>
#include <iterator>
#include <string_view>

#include "finegrad/tensor/dtype.h"

namespace finegrad {

enum class Op : uint8_t {
  Copy,   // also converts between dtypes
  Where,  // (bool condition, x, y)
#define FINEGRAD_UNARY(Enum, ...) Enum,
#define FINEGRAD_BINARY(Enum, ...) Enum,
#include "finegrad/kernels/op_table.inc"
};

// The dtypes in which an op computes.
enum class Domain : uint8_t {
  Real,    // floating point; other operands are converted first
  Number,  // all but bool
  Any,
  Bits,  // bool and integers
  Test,  // any, with a bool result
};

struct OpInfo {
  std::string_view name;
  int arity;
  Domain domain;
};

inline constexpr OpInfo kOps[] = {
    {"copy", 1, Domain::Any},
    {"where", 3, Domain::Any},
#define FINEGRAD_UNARY(Enum, name, domain, ...) {#name, 1, Domain::domain},
#define FINEGRAD_BINARY(Enum, name, domain, ...) {#name, 2, Domain::domain},
#include "finegrad/kernels/op_table.inc"
};
inline constexpr int kOpCount = static_cast<int>(std::size(kOps));

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }

// How a value meets what its destination already holds.
enum class Write : uint8_t {
  Store,
  Add,  // one at a time, in order
  Sum,  // adds in whatever order is fastest
  Product,
  Max,  // NaN wins, here and in Min
  Min,
};
inline constexpr int kWriteCount = 6;

// The result of combining no values.
Scalar identity_of(Write write, DType dtype);

}  // namespace finegrad
