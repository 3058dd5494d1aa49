// Many thin products owed to one gradient, paid as one wide product.
//
// A weight used at each step of a loop is owed an outer product for each; these are stacked along
// the inner dimension. A weight used a column at a time is owed the same vector times a number for
// each column; those numbers are lined up into a row.
#pragma once

#include <vector>

#include "finegrad/tape/node.h"
#include "finegrad/trace/primitives.h"

namespace finegrad {

struct Gradients;

class ProductQueue {
 public:
  // Whether out += a b is better queued than run.
  static bool suits(const MatrixView& a, const MatrixView& b);

  // Queues out += a b, where `out` is a part of the gradient in `slot` and names no storage. The
  // factors are copied.
  void push(Gradients& sweep, int32_t slot, const Node& node, const MatrixView& out,
            const MatrixView& a, const MatrixView& b);

  // Pays what is owed to `slot`.
  void flush(Gradients& sweep, int32_t slot) {
    if (slot < std::ssize(places_) && places_[slot] >= 0) settle(sweep, slot);
  }

 private:
  struct Owed {
    const Node* node = nullptr;
    MatrixView out{};   // of the first product
    int64_t depth = 0;  // the inner dimension so far
    int64_t room = 0;   // how deep it may get
    int64_t width = 0;  // the columns so far
    int64_t step = 0;   // from one product's column to the next, if they are lined up
    Ref<Storage> a;     // [depth, rows]
    Ref<Storage> b;     // [depth, width]
  };

  Owed& owed_to(int32_t slot);
  void settle(Gradients& sweep, int32_t slot);
  static Owed open(const Node& node, const MatrixView& out, int64_t depth);
  static bool lines_up(const Owed& owed, const MatrixView& out, const MatrixView& a);
  static void pay(Gradients& sweep, int32_t slot, Owed& owed);

  std::vector<int32_t> places_;  // in `owed_` by slot, or -1
  std::vector<Owed> owed_;
};

}  // namespace finegrad
