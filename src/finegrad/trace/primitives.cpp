#include "finegrad/trace/primitives.h"

#include <array>
#include <cstring>
#include <limits>

#include "finegrad/kernels/arrays.h"
#include "finegrad/kernels/matmul.h"
#include "finegrad/kernels/rows.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/observer.h"

namespace finegrad {
namespace {

// A plan sums tile after tile. Past this many terms that would lose accuracy, so the reduction is
// left to the array kernel.
constexpr int64_t kLongReduction = 8192;

void fill(const Array& out, Scalar value) {
  int64_t bits = 0;
  value.store(&bits, out.dtype);
  const Array source{reinterpret_cast<std::byte*>(&bits), Layout().get(), out.dtype};
  kernels::map(Op::Copy, out, {&source, 1});
}

class Reduction final : public Routine {
 public:
  explicit Reduction(Write write) : write_(write) {}
  std::string_view name() const override {
    constexpr std::string_view kNames[] = {
        "", "reduce sum", "reduce sum", "reduce prod", "reduce amax", "reduce amin"};
    return kNames[static_cast<int>(write_)];
  }
  void run(std::span<const Array> outputs, std::span<const Array> inputs) const override {
    fill(outputs[0], identity_of(write_, outputs[0].dtype));
    kernels::combine(write_, outputs[0], inputs[0]);
  }

  static const std::shared_ptr<const Routine>& of(Write write) {
    static const auto all = [] {
      std::array<std::shared_ptr<const Routine>, kWriteCount> made;
      for (int i = 0; i < kWriteCount; ++i) made[i] = std::make_shared<Reduction>(Write(i));
      return made;
    }();
    return all[static_cast<int>(write)];
  }

 private:
  Write write_;
};

void trace_combine(Write write, const View& out, const View& in) {
  const Dims shape = broadcast_shapes("combine", out.layout->sizes, in.layout->sizes);
  Access target = recorder->access(out, shape);
  Access source = recorder->access(in, shape);
  Dims kept = shape;
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (target.layout->strides[dim] == 0) kept[dim] = 1;
  }
  const Layout reduced = Layout::contiguous(kept);
  if (source.layout->numel > kLongReduction * reduced->numel) {
    const Ref<Storage> partial = new_storage(out.dtype(), reduced->numel);
    const Access result = recorder->access({partial.get(), reduced.get(), 0});
    recorder->add({.kind = Kind::Call, .detail = recorder->routine_id(Reduction::of(write))},
                  {&result, 1}, {&source, 1});
    source = result;
    target.layout = Layout(kept, target.layout->strides);
    if (target.shift != kNoId) target.shift_layout = Layout().broadcast(kept);
  }
  recorder->add({.write = write}, {&target, 1}, {&source, 1});
}

Access matrix_access(const MatrixView& matrix) {
  const Layout layout(
      {matrix.rows, matrix.columns},
      {matrix.rows == 1 ? 0 : matrix.row_stride, matrix.columns == 1 ? 0 : matrix.column_stride},
      *matrix.shift);
  return recorder->access({matrix.storage, layout.get(), matrix.offset});
}

kernels::Matrix raw(const MatrixView& matrix) {
  return {matrix.storage->at(matrix.offset), matrix.row_stride, matrix.column_stride};
}

[[gnu::cold]] void note_product(const Observed& op, const MatrixView& out, const MatrixView& a,
                                const MatrixView& b) {
  const bool is_turned = out.row_stride < out.column_stride;
  const Layout layout =
      Layout::contiguous(is_turned ? Dims{out.columns, out.rows} : Dims{out.rows, out.columns});
  op.notes(View{out.storage, layout.get()}, View{a.storage}, View{b.storage});
}

// Whether one row kernel call covers both.
bool same_row(const LayoutData& a, const LayoutData& b) {
  return a.contiguous && b.contiguous && a.numel <= kSingleThreaded &&
         (&a == &b || (a.numel == b.numel && (a.numel == 1 || a.sizes == b.sizes)));
}

}  // namespace

Ref<Storage> zero_storage(DType dtype, int64_t size) {
  const Observed op("zeros");
  Ref<Storage> storage = Storage::allocate(dtype, size);
  if (size <= kSingleThreaded) {
    std::memset(storage->data, 0, size * size_of(dtype));
  } else {
    fill({storage->data, Layout::contiguous({size}).get(), dtype}, 0);
  }
  if (op) op.writes(View{storage.get()});
  if (recorder != nullptr) recorder->declare(*storage, TraceBuffer::Origin::Zeros);
  return storage;
}

Ref<Storage> constant_storage(const void* data, DType dtype, int64_t size) {
  Ref<Storage> storage = Storage::allocate(dtype, size);
  if (size != 0) std::memcpy(storage->data, data, size * size_of(dtype));
  if (const Observed op("tensor"); op) op.writes(View{storage.get()});
  if (recorder != nullptr) recorder->declare(*storage, TraceBuffer::Origin::Constant);
  return storage;
}

Ref<Storage> constant_storage(Scalar value, DType dtype) {
  Ref<Storage> storage = Storage::allocate(dtype, 1);
  value.store(storage->data, dtype);
  if (recorder != nullptr) recorder->declare(*storage, TraceBuffer::Origin::Constant);
  return storage;
}

void trace_map(Op op, const View& out, std::span<const View> in) {
  const Access target = recorder->access(out);
  Access sources[3];
  for (size_t i = 0; i < in.size(); ++i) sources[i] = recorder->access(in[i], out.layout->sizes);
  recorder->add({.op = op}, {&target, 1}, {sources, in.size()});
}

void run_map(Op op, const View& out, std::span<const View> in) {
  const Observed observed(info(op).name);
  if (in.size() == 1 && same_row(*out.layout, *in[0].layout)) {
    kernels::map_kernel(op, out.dtype(), in[0].dtype())(out.data(), in[0].data(), nullptr, nullptr,
                                                        out.layout->numel, 0);
  } else {
    Array arrays[3];
    for (size_t i = 0; i < in.size(); ++i) arrays[i] = in[i].array();
    kernels::map(op, out.array(), {arrays, in.size()});
  }
  if (observed) observed.notes(out, in);
  if (recorder != nullptr) trace_map(op, out, in);
}

void run_fill(const View& out, Scalar value) {
  const Ref<Storage> source = constant_storage(value, out.dtype());
  run_copy(out, {source.get(), Layout().get(), 0});
}

void run_combine(Write write, const View& out, const View& in) {
  const Observed op("reduce");
  if ((write == Write::Add || write == Write::Sum) && same_row(*out.layout, *in.layout)) {
    std::byte* data = out.data();
    kernels::map_kernel(Op::Add, in.dtype(), in.dtype())(data, data, in.data(), nullptr,
                                                         out.layout->numel, 0);
  } else {
    kernels::combine(write, out.array(), in.array());
  }
  if (op) op.notes(out, in);
  if (recorder != nullptr) trace_combine(write, out, in);
}

void run_index(std::string_view op, const View& out, const View& indices, const Bound& bound) {
  auto* offsets = reinterpret_cast<int64_t*>(out.data());
  const int64_t lowest = bound.wraps ? -bound.size : 0;
  const std::byte* data = indices.storage->data;
  const bool is_wide = indices.dtype() == DType::Int64;
  for_each_offset(indices.layout->sizes, indices.layout->strides, indices.offset, [&](int64_t at) {
    const int64_t index = is_wide ? reinterpret_cast<const int64_t*>(data)[at]
                                  : reinterpret_cast<const int32_t*>(data)[at];
    if (index < lowest || index >= bound.size) {
      // Code that catches this has branched on the index.
      if (recorder != nullptr) trace_check(indices);
      fail<IndexError>(op, ": index ", index, " is out of bounds for a dimension of size ",
                       bound.size);
    }
    *offsets++ = (index < 0 ? index + bound.size : index) * bound.stride;
  });
  if (const Observed observed(op); observed) observed.notes(out, indices);
  if (recorder == nullptr) return;
  const Access target = recorder->access(out);
  const Access source = recorder->access(indices);
  recorder->add({.kind = Kind::Index, .detail = recorder->bound_id(bound)}, {&target, 1},
                {&source, 1});
}

void run_take(const View& out, const View& from, const View& offsets) {
  const Observed op("index");
  kernels::take(out.array(), from.array(), offsets.array());
  if (op) op.notes(out, from, offsets);
  if (recorder == nullptr) return;
  const Access source = recorder->access(from, out.layout->sizes, &offsets);
  const Access target = recorder->access(out);
  recorder->add({}, {&target, 1}, {&source, 1});
}

void run_put(Write write, const View& out, const View& offsets, const View& in) {
  const Observed op("index_put");
  kernels::put(write, out.array(), offsets.array(), in.array());
  if (op) op.notes(out, in, offsets);
  if (recorder == nullptr) return;
  const Access target = recorder->access(out, out.layout->sizes, &offsets);
  const Access source = recorder->access(in, out.layout->sizes);
  recorder->add({.write = write}, {&target, 1}, {&source, 1});
}

void run_product(Write write, const MatrixView& out, const MatrixView& a, const MatrixView& b) {
  const Observed op("matmul");
  kernels::matmul(out.storage->dtype, {out.rows, out.columns, a.columns}, raw(out), raw(a), raw(b),
                  write != Write::Store);
  if (op) note_product(op, out, a, b);
  if (recorder == nullptr) return;
  const Access target = matrix_access(out);
  const Access factors[] = {matrix_access(a), matrix_access(b)};
  recorder->add({.kind = Kind::Product, .write = write}, {&target, 1}, factors);
}

void trace_check(const View& view) {
  const Layout layout = Layout::contiguous(view.layout->sizes);
  const Ref<Storage> expected = Storage::allocate(view.dtype(), layout->numel);
  const Array values = view.array();
  kernels::map(Op::Copy, {expected->data, layout.get(), view.dtype()}, {&values, 1});
  recorder->declare(*expected, TraceBuffer::Origin::Constant);
  const Access pair[] = {recorder->access(view),
                         recorder->access({expected.get(), layout.get(), 0})};
  recorder->add({.kind = Kind::Check}, {}, pair);
}

void trace_call(const std::shared_ptr<const Routine>& routine, std::span<const View> outputs,
                std::span<const View> inputs) {
  std::vector<Access> accesses;
  for (const View& view : outputs) accesses.push_back(recorder->access(view));
  for (const View& view : inputs) accesses.push_back(recorder->access(view));
  const std::span<const Access> all = accesses;
  recorder->add({.kind = Kind::Call, .detail = recorder->routine_id(routine)},
                all.first(outputs.size()), all.last(inputs.size()));
}

}  // namespace finegrad
