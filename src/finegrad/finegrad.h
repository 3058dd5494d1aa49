// The C++ API. This is the one header to include: the others may move or change.
//
// What is named below is public, with its documented members and its options, and stays
// compatible. Every other name that these headers declare is finegrad's own, and may change in any
// release. That includes `Op`, `Layout`, `Storage`, `Node`, `Root`, `Function` and `Passes`, and
// each member, parameter or overload that mentions such a type.
#pragma once

// Tensor, Tensors, Dims, DType, Scalar, name_of(DType), NoGrad, GradMode, modes.default_float
// Error, IndexError, ValueError, TypeError
#include "finegrad/tape/tensor.h"
#include "finegrad/tensor/error.h"

// tensor, full, full_like, zeros, ones, eye, arange
#include "finegrad/ops/create.h"
// The operators, to, clone, contiguous, where, and the function of each row of
// kernels/op_table.inc except norm_root and huber.
#include "finegrad/ops/elementwise.h"
// Index, Slice, NewAxis, Ellipsis, index, index_put, index_select, gather, scatter, nonzero
#include "finegrad/ops/index.h"
// cat, stack
#include "finegrad/ops/join.h"
// All of these five.
#include "finegrad/ops/losses.h"
#include "finegrad/ops/matmul.h"
#include "finegrad/ops/rearrange.h"
#include "finegrad/ops/reduce.h"
#include "finegrad/ops/statistics.h"
// select, slice, narrow, transpose, permute, unsqueeze, squeeze, expand, diagonal, view, reshape,
// unbind, split, detach
#include "finegrad/ops/views.h"
// assign, and the operators that write in place
#include "finegrad/ops/write.h"

// grad, backward, GradOptions
#include "finegrad/autograd/grad.h"
// custom_function, FunctionContext
#include "finegrad/ops/function.h"
// jit, Jitted with its `replayed` and `reason`
#include "finegrad/jit/jit.h"
// split, SplitPasses, SavedTensors, SavedTensor
#include "finegrad/split/split.h"

// nn::Module, nn::Members, nn::Structure, nn::JittedModule, nn::Linear, nn::Conv2d, nn::Embedding,
// nn::Sequential, conv2d, ConvOptions, adaptive_avg_pool2d
#include "finegrad/nn/layers.h"
// nn::Optimizer, nn::SGD, nn::Adam
#include "finegrad/nn/optimizers.h"
// nn::DagNet, dag::Edge, dag::Unit, dag::Graph, dag::Origins, dag::Activation, dag::Aggregation,
// dag::make_graph
#include "finegrad/dag/dag_net.h"
// NamedTensors, save_safetensors, load_safetensors
#include "finegrad/io/safetensors.h"
// All of these four.
#include "finegrad/nn/gradcheck.h"
#include "finegrad/nn/map.h"
#include "finegrad/nn/random.h"
#include "finegrad/nn/span_loop.h"

// track::Scope, track::Report with the records in it, track::save
#include "finegrad/track/scope.h"
#include "finegrad/track/show/show.h"
