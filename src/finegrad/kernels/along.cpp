// Kernels that go in order along the last dimension of an array.
#include <functional>

#include "finegrad/kernels/arrays.h"
#include "finegrad/kernels/nest.h"
#include "finegrad/kernels/scalar_math.h"

namespace finegrad::kernels {
namespace {

// The last dimension of an array. A scalar is a line of one element.
Axis last_axis(const Array& array) {
  const LayoutData& layout = *array.layout;
  if (layout.rank() == 0) return {1, 0, nullptr};
  return {layout.sizes.back(), layout.strides.back(), nullptr};
}

// Describes the first element of each line.
void drop_last(const Array& array, LayoutData& starts) {
  for (int dim = 0; dim + 1 < array.layout->rank(); ++dim) {
    starts.sizes.push_back(array.layout->sizes[dim]);
    starts.strides.push_back(array.layout->strides[dim]);
  }
}

// Calls `f(out, in)` for each element of `out` and the line of `in` that belongs to it.
template <class Out, class In, class F>
void for_each_line(const Array& out, const Array& in, const F& f) {
  if (in.layout->rank() <= 1) {
    return f(reinterpret_cast<Out*>(out.data), reinterpret_cast<const In*>(in.data));
  }
  LayoutData layout;
  drop_last(in, layout);
  const Array starts = {in.data, &layout, in.dtype};
  const Nest<2> nest({&out, &starts}, 1);
  const auto run_row = [&](const Nest<2>::Patches& patches) {
    auto* to = reinterpret_cast<Out*>(patches[0].data);
    const auto* from = reinterpret_cast<const In*>(patches[1].data);
    for (int64_t i = 0; i < patches[0].columns.count; ++i) {
      f(to + i * patches[0].columns.stride, from + i * patches[1].columns.stride);
    }
  };
  nest.share(4 * last_axis(in).count,
             [&](const Nest<2>& part) { part.for_each_tile({1, part.loops[0].size}, run_row); });
}

template <class T, class Better>
int64_t first_extreme(const T* line, const Axis& axis, Better better) {
  int64_t found = 0;
  T extreme = line[0];
  for (int64_t i = 0; i < axis.count; ++i) {
    const T value = line[i * axis.stride];
    if (std::isnan(static_cast<double>(value))) return i;
    if (better(value, extreme)) {
      extreme = value;
      found = i;
    }
  }
  return found;
}

// Floats run in double precision, as they do in PyTorch.
template <class T, class Merge>
void scan_line(T* to, int64_t to_stride, const T* from, const Axis& axis, Merge merge) {
  using Running = std::conditional_t<std::is_floating_point_v<T>, double, Wrapping<T>>;
  auto running = static_cast<Running>(from[0]);
  to[0] = from[0];
  for (int64_t i = 1; i < axis.count; ++i) {
    running = merge(running, static_cast<Running>(from[i * axis.stride]));
    to[i * to_stride] = static_cast<T>(running);
  }
}

}  // namespace

void find_extreme(Write write, const Array& out, const Array& in) {
  if (out.layout->numel == 0) return;
  const Axis axis = last_axis(in);
  with_type(in.dtype, [&]<class T>(T) {
    for_each_line<int64_t, T>(out, in, [&](int64_t* to, const T* line) {
      *to = write == Write::Max ? first_extreme(line, axis, std::greater<T>())
                                : first_extreme(line, axis, std::less<T>());
    });
  });
}

void scan(Write write, const Array& out, const Array& in) {
  if (out.layout->numel == 0) return;
  const Axis axis = last_axis(in);
  const int64_t out_stride = last_axis(out).stride;
  LayoutData layout;
  drop_last(out, layout);
  with_type(in.dtype, [&]<class T>(T) {
    for_each_line<T, T>({out.data, &layout, out.dtype}, in, [&](T* to, const T* line) {
      if (write == Write::Product) return scan_line(to, out_stride, line, axis, std::multiplies());
      scan_line(to, out_stride, line, axis, std::plus());
    });
  });
}

}  // namespace finegrad::kernels
