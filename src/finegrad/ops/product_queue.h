// Many thin products owed to one gradient, paid as one wide product.
//
// A weight used at each step of a loop is owed an outer product for each; these are stacked along
// the inner dimension. A weight used a column at a time is owed the same vector times a number for
// each column; those numbers are lined up into a row.
#pragma once

#include <map>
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

  bool empty() const { return owed_.empty(); }
  // Pays what is owed to `slot`.
  void flush(Gradients& sweep, int32_t slot);

 private:
  struct Owed {
    const Node* node;
    MatrixView out;            // of the first product
    int64_t depth = 0;         // the inner dimension so far
    int64_t width = 0;         // the columns so far
    int64_t step = 0;          // from one product's column to the next, if they are lined up
    std::vector<std::byte> a;  // [depth, rows]
    std::vector<std::byte> b;  // [depth, width]
  };

  static bool lines_up(const Owed& owed, const MatrixView& out, const MatrixView& a);
  static void pay(Gradients& sweep, int32_t slot, Owed& owed);

  std::map<int32_t, Owed> owed_;
};

}  // namespace finegrad
