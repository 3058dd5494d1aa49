#include "finegrad/ops/write.h"

#include <array>

#include "finegrad/ops/backward.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/ops/views.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

constexpr size_t kEarlier = 0;  // the edge to the root's values before the write
constexpr size_t kValues = 1;

// Takes the written region's gradient, clears it if the write replaced the values, and hands the
// whole buffer on to the earlier version: the cost is that of the region.
void write_backward(Backward& b) {
  const Tensor offsets = b.node.saved_count == 0 ? Tensor() : b.saved(0);
  const bool from_itself = b.edge(kValues).node == b.edge(kEarlier).node;
  Tensor region;
  if (b.wants(kValues)) {
    region = offsets.defined() ? take(b.grad(), offsets) : from_itself ? clone(b.grad()) : b.grad();
    if (!from_itself) b.add(kValues, std::exchange(region, {}));
  }
  if (b.wants(kEarlier)) {
    if (static_cast<Write>(b.node.code) == Write::Store) {
      b.sweep.writable(b.slot, b.node);
      write(Write::Store, b.grad(), constant(0, b.node.dtype), offsets);
    }
    b.sweep.add(b.target_slot(kEarlier), *b.edge(kEarlier).node, std::move(b.buffer()));
  }
  if (region.defined()) b.add(kValues, region);
}
constexpr Rule kWrite{"write", write_backward};

// A loop that adds every element it read to one running sum loses more digits than PyTorch, which
// sums each op's terms apart. So does this, where a buffer of the source's size costs little.
void take_backward(Backward& b) {
  constexpr int64_t kFewTerms = 64;
  Node& source = *b.edge(0).node;
  Ref<Root>& total = b.sweep.buffers[b.target_slot(0)];
  Ref<Root> earlier;
  if (b.node.layout->numel >= std::max(kFewTerms, source.size)) std::swap(earlier, total);
  write(Write::Sum, b.target(0), b.grad(), b.saved(0));
  if (earlier) b.sweep.add(b.target_slot(0), source, std::exchange(total, std::move(earlier)));
}
constexpr Rule kTake{"index", take_backward};

// Whether writing `target` might change `values`, in this call or in a replay of it.
bool may_alias(const Tensor& target, const Tensor& values, bool moved) {
  if (&target.storage() == &values.storage() &&
      (moved || target.layout()->shift.amount || values.layout()->shift.amount)) {
    return true;
  }
  if (!moved) return target.view().array().overlaps(values.view().array());
  const Layout all = Layout::contiguous({target.storage().size});
  return View{&target.storage(), all.get(), 0}.array().overlaps(values.view().array());
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return &a.storage() == &b.storage() && a.offset() == b.offset() && a.layout() == b.layout();
}

// PyTorch gives the views that are older than a write a new history.
void date_views(Storage& storage, bool recorded) {
  storage.views_written = storage.views;
  storage.write_recorded = recorded;
}

void check_writable(const Root& root, bool recorded) {
  if (recorded && root.node && root.node->is_read_only()) {
    fail(
        "a leaf tensor that requires grad, or a view of one, cannot be changed in place while "
        "gradients are on; change a clone, or turn gradients off");
  }
  if (modes.grad_enabled && root.kind == Root::Kind::NoGradView) {
    fail("a view that was taken with gradients off cannot be changed in place while they are on");
  }
}

void record_write(Write mode, const Tensor& target, Edge values, const Tensor& offsets) {
  Root& root = target.root();
  Ref<Node> node = Node::make(kWrite, 2, offsets.defined() ? 1 : 0);
  node->code = static_cast<uint8_t>(mode);
  node->dtype = target.dtype();
  node->size = root.node ? root.node->size : root.storage->size;
  node->layout = target.layout();
  node->offset = target.offset() + root.origin;
  node->edges()[kEarlier].node = std::move(root.node);
  node->edges()[kValues] = std::move(values);
  if (offsets.defined()) save(node->saved()[0], offsets);
  root.node = std::move(node);
}

void check_fits(std::string_view op, const Tensor& target, const Dims& shape) {
  if (!broadcasts_to(shape, target.shape())) {
    fail(op, ": values of shape ", shape, " do not fit a target of shape ", target.shape());
  }
  if (target.layout()->dense) return;
  for (int dim = 0; dim < target.rank(); ++dim) {
    if (target.strides()[dim] == 0 && target.shape()[dim] > 1) {
      fail(op, ": several elements of the target, of shape ", target.shape(),
           ", are the same memory; clone it first");
    }
  }
}

void check_kind(Op op, const Tensor& target, DType result) {
  if (category(result) > category(target.dtype())) {
    fail(info(op).name, "_: a ", name_of(result), " result cannot be stored in a ",
         name_of(target.dtype()), " tensor");
  }
}

void store_result(Op op, const Tensor& target, const Tensor& result) {
  check_kind(op, target, result.dtype());
  check_fits(info(op).name, target, result.shape());
  write(Write::Store, target, to(result, target.dtype()));
}

}  // namespace

void protect_saved(Storage& storage) {
  // Many ops often save one view; they share its copy.
  struct Copy {
    Layout from;
    int64_t offset = 0;
    Tensor values;
  };
  std::array<Copy, 8> recent;
  const Ref<Storage> alive(&storage);
  while (Saved* reader = storage.readers) {
    Copy& copy = recent[hash_of(reader->layout->hash, reader->offset) % recent.size()];
    if (!copy.values.defined() || copy.offset != reader->offset || !(copy.from == reader->layout)) {
      copy = {reader->layout, reader->offset,
              allocate(Layout::dense_like(reader->layout), storage.dtype)};
      run_copy(copy.values.view(), reader->view());
      // It may get the history of the original, so its views need labels that no others have.
      copy.values.storage().views = Lineage::kAnonymous;
    }
    reader->clear();
    save(*reader, copy.values);
  }
}

void write(Write mode, const Tensor& target, const Tensor& values, const Tensor& offsets) {
  Root& root = target.root();
  Storage& storage = *root.storage;
  const bool recorded = is_floating(storage.dtype) && records(target, values);
  check_writable(root, recorded);
  if (mode == Write::Store && !offsets.defined() && is_same_view(target, values) &&
      (!recorded || &root == &values.root())) {
    if (values.lineage().serial() > storage.views_written) date_views(storage, false);
    return;
  }
  if (may_alias(target, values, offsets.defined())) {
    return write(mode, target, clone(values), offsets);
  }
  if (root.kind == Root::Kind::Unversioned && storage.lent) {
    refuse_replay("it writes to an input through .data");
  }
  const Observed op(mode == Write::Store ? "assign" : "accumulate");
  if (op) op.touch(target, Observer::Touch::Update);
  Edge source = recorded ? values.edge() : Edge{};
  if (storage.lender) storage.lender->before_write(root, recorded);
  if (storage.readers != nullptr && root.kind != Root::Kind::Unversioned) protect_saved(storage);

  if (offsets.defined()) {
    run_put(mode, target.view(), offsets.view(), values.view());
  } else if (mode == Write::Store) {
    run_copy(target.view(), values.view());
  } else {
    run_combine(mode, target.view(), values.view());
  }
  ++storage.version;
  if (root.kind != Root::Kind::Unversioned) date_views(storage, recorded);
  if (recorded) record_write(mode, target, std::move(source), offsets);
  if (storage.lender) storage.lender->after_write(root, recorded);
}

Tensor take(const Tensor& from, const Tensor& offsets) {
  Tensor result = allocate(Layout::contiguous(from.shape()), from.dtype());
  run_take(result.view(), from.view(), offsets.view());
  if (records(from)) {
    Node& node = attach(result, kTake, 1, 1);
    node.edges()[0] = from.edge();
    save(node.saved()[0], offsets);
  }
  return result;
}

void assign(const Tensor& target, const Tensor& values) {
  FINEGRAD_NOTE_CALLER();
  if (values.rank() > target.rank() && values.shape()[0] == 1) {
    return assign(target, select(values, 0, 0));
  }
  check_fits("assign", target, values.shape());
  if (values.dtype() == target.dtype()) return write(Write::Store, target, values);
  write(Write::Store, target, to(values, target.dtype()));
}

void assign(const Tensor& target, Scalar value) {
  FINEGRAD_NOTE_CALLER();
  if (target.layout()->dense) return write(Write::Store, target, constant(value, target.dtype()));
  Dims once = target.shape();
  for (int dim = 0; dim < target.rank(); ++dim) {
    if (target.strides()[dim] == 0) once[dim] = 1;
  }
  write(Write::Store,
        {Ref(&target.root()), Layout(once, target.strides(), target.layout()->shift),
         target.offset()},
        constant(value, target.dtype()));
}

void update(Op op, const Tensor& target) { store_result(op, target, apply(op, target)); }

void update(Op op, const Tensor& target, const Tensor& y) {
  FINEGRAD_NOTE_CALLER();
  const DType dtype = target.dtype();
  if ((op != Op::Add && op != Op::Sub) || y.dtype() != dtype || dtype == DType::Bool) {
    return store_result(op, target, apply(op, target, y));
  }
  check_fits(op == Op::Add ? "add_" : "sub_", target, y.shape());
  if (op == Op::Add) return write(Write::Add, target, y);
  write(Write::Add, target, neg(y));
}

void update(Op op, const Tensor& target, Scalar y) {
  FINEGRAD_NOTE_CALLER();
  if ((op == Op::Add || op == Op::Sub) && result_type(target, y) == target.dtype()) {
    return update(op, target, constant(y, target.dtype()));
  }
  store_result(op, target, apply(op, target, y));
}

}  // namespace finegrad
