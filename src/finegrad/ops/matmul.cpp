#include "finegrad/ops/matmul.h"

#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/postponing.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// Which of a matrix's two dimensions a tensor has: a vector lacks one, and a dot product both.
struct Has {
  bool rows, columns;
};

// How a product reads its operands and its result.
struct Form {
  static constexpr uint8_t kRows = 1, kColumns = 2, kTurned = 4;

  explicit Form(uint8_t code)
      : a{(code & kRows) != 0, true},
        b{true, (code & kColumns) != 0},
        turned((code & kTurned) != 0) {}
  Has result() const { return {a.rows, b.columns}; }

  Has a, b;
  bool turned;  // the second operand is a matrix that stands for its transpose
};

// The edge to a bias, which only a product outside a trace has.
constexpr size_t kBias = 2;

// Matrices along the leading dimensions of a view.
struct Stack {
  Stack(const View& view, Has has) : layout(view.layout) {
    int dim = layout->rank();
    first = {view.storage, &layout->shift, view.offset, 1, 1, 0, 0};
    if (has.columns) {
      first.columns = layout->sizes[--dim];
      first.column_stride = layout->strides[dim];
    }
    if (has.rows) {
      first.rows = layout->sizes[--dim];
      first.row_stride = layout->strides[dim];
    }
    depth = dim;
  }

  Stack transposed() const {
    Stack other = *this;
    other.first = first.transposed();
    return other;
  }
  Stack at(int dim, int64_t index) const {
    Stack other = *this;
    other.first.offset += index * layout->strides[dim];
    return other;
  }

  const LayoutData* layout;
  MatrixView first;
  int depth;
};

Stack factor(const View& view, const Form& form, size_t operand) {
  if (operand == 0) return {view, form.a};
  return form.turned ? Stack(view, form.b).transposed() : Stack(view, form.b);
}

void multiply(Write write, const Stack& out, const Stack& a, const Stack& b, int dim = 0) {
  if (dim == out.depth) return run_product(write, out.first, a.first, b.first);
  for (int64_t i = 0; i < out.layout->sizes[dim]; ++i) {
    std::optional<Recorder::Within> one_site_for_all;
    if (recorder != nullptr && dim + 1 == out.depth) one_site_for_all.emplace(recorder->site());
    multiply(write, out.at(dim, i), a.at(dim, i), b.at(dim, i), dim + 1);
  }
}

// The other factor is saved in the slot of the operand whose gradient reads it.
Tensor gradient_by_ops(const Backward& b, const Form& form, size_t operand) {
  const Tensor grad = b.grad();
  const Tensor other = b.saved_operand(operand, 1 - operand);
  const auto turn = [](const Tensor& x) { return transpose(x, -1, -2); };
  // The sum over the rows, if there are any, of their outer products.
  const auto outer = [&](const Tensor& x, const Tensor& y, bool has_rows) {
    if (has_rows) return matmul(turn(x), y);
    return y.rank() == 0 ? x * y : matmul(unsqueeze(x, -1), unsqueeze(y, 0));
  };
  if (operand == 1) {
    return form.turned ? outer(grad, other, form.a.rows) : outer(other, grad, form.a.rows);
  }
  if (form.b.columns) return matmul(grad, form.turned ? other : turn(other));
  return form.a.rows ? outer(grad, other, false) : grad * other;
}

void add_by_products(Backward& b, const Form& form, size_t operand) {
  const Edge& edge = b.edge(operand);
  const int32_t slot = b.target_slot(operand);
  const Stack grad({b.buffer()->storage.get(), b.node.layout.get(), 0}, form.result());
  const Stack other = factor(b.node.saved()[operand].view(), form, 1 - operand).transposed();
  const Stack& left = operand == 0 ? grad : other;
  const Stack& right = operand == 0 ? other : grad;
  Stack out = factor({nullptr, edge.layout.get(), edge.offset}, form, operand);
  if (!b.sweep.recorded && out.depth == 0 && ProductQueue::suits(left.first, right.first)) {
    return b.sweep.products.push(b.sweep, slot, *edge.node, out.first, left.first, right.first);
  }
  const bool first =
      !b.sweep.recorded && !b.sweep.buffers[slot] && edge.layout->covers(edge.node->size);
  if (first) b.sweep.buffers[slot] = Root::make(new_storage(b.node.dtype, edge.node->size));
  out.first.storage = b.sweep.writable(slot, *edge.node).storage.get();
  multiply(first ? Write::Store : Write::Sum, out, left, right);
}

void product_backward(Backward& b) {
  const Form form(b.node.code);
  for (size_t operand = 0; operand < 2; ++operand) {
    if (!b.wants(operand)) continue;
    if (b.sweep.create_graph || b.edge(operand).layout->may_overlap()) {
      b.add(operand, gradient_by_ops(b, form, operand));
    } else {
      add_by_products(b, form, operand);
    }
  }
  if (b.node.edge_count > kBias && b.wants(kBias)) b.add(kBias, b.grad());
}

// Vectors, matrices, or stacks of the same leading shape. `bias` is a row, or undefined.
Tensor product(const Tensor& a, const Tensor& b, bool turned = false, const Tensor& bias = {}) {
  const auto code =
      static_cast<uint8_t>((a.rank() > 1 ? Form::kRows : 0) | (b.rank() > 1 ? Form::kColumns : 0) |
                           (turned ? Form::kTurned : 0));
  const Form form(code);
  Dims shape = a.shape();
  shape.erase(a.rank() - 1);
  if (form.b.columns) shape.push_back(turned ? b.shape()[0] : b.shape().back());
  Tensor result = allocate(Layout::contiguous(shape), a.dtype());
  const Observed op(turned ? "linear" : "matmul");
  if (op) op.notes(result, a, b);
  multiply(Write::Store, {result.view(), form.result()}, {a.view(), form.a},
           factor(b.view(), form, 1));
  if (bias.defined()) run_combine(Write::Add, result.view(), bias.view());
  const bool learns_bias = bias.defined() && records(bias);
  if (records(a, b) || learns_bias) {
    Node& node = attach(result, kProduct, learns_bias ? 3 : 2, 2);
    node.code = code;
    node.edges()[0] = a.edge();
    node.edges()[1] = b.edge();
    if (learns_bias) node.edges()[kBias] = bias.edge();
    if (a.requires_grad()) save(node.saved()[0], b);
    if (b.requires_grad()) save(node.saved()[1], a);
  }
  return result;
}

Dims leading(const Tensor& x, int trailing) {
  return std::span(x.shape().begin(), static_cast<size_t>(std::max(x.rank() - trailing, 0)));
}

// The same where `b` is at most a matrix, and `a` may have more dimensions.
Tensor product_of_rows(const Tensor& a, const Tensor& b, bool turned, const Tensor& bias) {
  if (a.rank() <= 2) return product(a, b, turned, bias);
  Dims shape = leading(a, 1);
  const Tensor rows = reshape(a, {Layout::contiguous(shape)->numel, a.shape().back()});
  const Tensor result = product(rows, b, turned, bias);
  if (b.rank() == 2) shape.push_back(result.shape().back());
  return relabel(result, Layout::contiguous(shape));
}

// Whether the operands are those of an ordinary layer, which can then be one node.
bool is_layer(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (is_tracing() || x.rank() == 0 || weight.rank() != 2) return false;
  return is_floating(x.dtype()) && weight.dtype() == x.dtype() &&
         x.shape().back() == weight.shape()[1] &&
         (!bias.defined() ||
          (bias.dtype() == x.dtype() && bias.rank() == 1 && bias.numel() == weight.shape()[0]));
}

Tensor stretch(const Tensor& x, Dims batch) {
  batch.push_back(-1);
  batch.push_back(-1);
  return expand(x, batch);
}

}  // namespace

constinit const Rule kProduct{"matmul", product_backward};

Tensor matmul(const Tensor& a, const Tensor& b) {
  FINEGRAD_NOTE_CALLER();
  if (a.rank() == 0 || b.rank() == 0 || a.shape().back() != b.shape()[std::max(b.rank() - 2, 0)]) {
    fail("matmul: shapes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  }
  if (a.dtype() != b.dtype() || a.dtype() == DType::Bool) {
    fail("matmul: expected numbers of one dtype, got ", name_of(a.dtype()), " and ",
         name_of(b.dtype()));
  }
  if (b.rank() <= 2) return product_of_rows(a, b, false, {});
  const Dims batch = broadcast_shapes("matmul", leading(a, 2), leading(b, 2));
  const Tensor result =
      product(stretch(a.rank() == 1 ? unsqueeze(a, 0) : a, batch), stretch(b, batch));
  return a.rank() == 1 ? relabel(result, result.layout().without(batch.size())) : result;
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (is_layer(x, weight, bias)) return product_of_rows(x, weight, true, bias);
  if (weight.rank() > 2) fail("linear: expected a weight matrix, got shape ", weight.shape());
  Tensor result = matmul(x, transpose(weight, 0, -1));
  if (!bias.defined()) return result;
  if (bias.dtype() != result.dtype() || !broadcasts_to(bias.shape(), result.shape())) {
    fail("linear: a ", name_of(bias.dtype()), " bias of shape ", bias.shape(), " does not fit a ",
         name_of(result.dtype()), " result of shape ", result.shape());
  }
  return result + bias;
}

}  // namespace finegrad
