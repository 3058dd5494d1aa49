// finegrad's half of a call from libtorch: from lent memory to a description of the results. It
// runs in one turn and knows no libtorch type; call.cpp does the other half, outside the turn.
//
// A backward pass is a call too. Its arguments are the seeds, and its body is a sweep.
#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <span>

#include "finegrad/autograd/history.h"
#include "finegrad/libtorch/turns.h"
#include "finegrad/ops/function.h"

namespace finegrad::libtorch {

struct Argument {
  const void* identity = nullptr;  // null if it is undefined
  std::shared_ptr<void> owner;     // keeps `data` alive
  void* data = nullptr;
  Layout layout;
  DType dtype = DType::Float32;
  bool requires_grad = false;
  bool has_version = true;  // or else a later write would go unnoticed
  // What it is, if that forbids all writes, or those that join the history.
  std::string_view read_only = {};
  std::string_view fixed_history = {};
};

// Outputs that share a history: what a node of libtorch's keeps. Use it only during a turn.
struct Part {
  Tensors outputs;
  std::vector<Ref<Node>> leaves;
  std::vector<Ref<Storage>> watched;  // saved by the tape, and within libtorch's reach
  std::optional<History> history;
  bool is_shared = false;  // with the graph of a gradient, so that no sweep may free it

  // Whether the backward of the outputs that have a seed reads `watched[position]`.
  bool reads(size_t position, std::span<const Tensor> seeds);
  // A gradient for each leaf, in memory of its own, or an undefined tensor.
  Tensors sweep(std::span<const Tensor> seeds, const std::vector<bool>& asked, bool keep);
};

// Something of the call's: an argument, what it made, or what it has from the part that it sweeps.
struct Origin {
  enum class Kind : uint8_t { None, Argument, Made, Parent };
  Kind kind = Kind::None;
  size_t index = 0;
};

struct Place {
  Layout layout;
  int64_t offset = 0;  // from an argument's first element, or in a block
};

struct Outcome {
  // A storage that libtorch takes a share in.
  struct Block {
    std::shared_ptr<void> owner;
    void* data;
    int64_t size;
    DType dtype;
  };
  // A new tensor that is no view, on an argument's memory or on a block.
  struct Base {
    Origin memory;
    Place place;
  };
  // An argument or a base, or a view of one.
  struct Result {
    Origin of;
    std::optional<Place> view = {};
    bool is_detached = false;
  };
  struct Write {
    size_t argument;
    std::optional<size_t> base;  // that has its new history
  };
  struct Joint {
    std::shared_ptr<Part> part;
    std::vector<size_t> bases;   // one for each output
    std::vector<Origin> leaves;  // arguments, or the parent's leaves
  };

  std::vector<Block> blocks;
  std::vector<Base> bases;
  std::vector<Result> results;
  std::vector<Write> writes;
  std::vector<Joint> joints;
  std::vector<Origin> watched;  // as in each part: arguments, blocks, or those of the parent
  std::exception_ptr error;     // comes with no results, but with the writes that preceded it
};

using Body = std::function<Tensors(std::span<const Tensor>)>;

// Nothing gets a history unless `callers.grad_enabled`. `parent` is the part that `body` sweeps.
Outcome cross(Turns& turns, std::span<const Argument> arguments, Modes callers, const Body& body,
              const Part* parent);

}  // namespace finegrad::libtorch
