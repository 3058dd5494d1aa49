// The C++ API: tensors, their ops, gradients, custom functions and `jit`.
#pragma once

#include "finegrad/autograd/grad.h"
#include "finegrad/jit/jit.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/function.h"
#include "finegrad/ops/index.h"
#include "finegrad/ops/matmul.h"
#include "finegrad/ops/reduce.h"
#include "finegrad/ops/views.h"
#include "finegrad/ops/write.h"
#include "finegrad/tensor/error.h"
