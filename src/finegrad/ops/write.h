// Writes in place. Ops that saved the old values get copies first, so a write never spoils a
// gradient. Each checks everything before it changes anything.
#pragma once

#include <span>

#include "finegrad/tape/tensor.h"

namespace finegrad {

// `values` broadcast to `target` and are converted to its dtype.
void assign(const Tensor& target, const Tensor& values);
void assign(const Tensor& target, Scalar value);

// target = op(target, ...), for an op whose result has the target's shape and kind of dtype.
void update(Op op, const Tensor& target);
void update(Op op, const Tensor& target, const Tensor& y);
void update(Op op, const Tensor& target, Scalar y);

// Gives each op that saved values of `storage` its own copy. Writes do this themselves; a host
// calls it before the memory changes by other means.
void protect_saved(Storage& storage);

#define FINEGRAD_UPDATE(Enum, name)                                                        \
  inline void name(const Tensor& target, const Tensor& y) { update(Op::Enum, target, y); } \
  inline void name(const Tensor& target, Scalar y) { update(Op::Enum, target, y); }
FINEGRAD_UPDATE(Add, operator+=)
FINEGRAD_UPDATE(Sub, operator-=)
FINEGRAD_UPDATE(Mul, operator*=)
FINEGRAD_UPDATE(Div, operator/=)
#undef FINEGRAD_UPDATE

}  // namespace finegrad
