// The kernels of lines.h. Each formula is written once, for one line whose elements are neighbours
// (`Along`) and for a pack of neighbouring lines (`Across`).
#include "finegrad/kernels/lines.h"

#include <algorithm>

#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/lines.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/math-inl.h"

// A function of one place in a line, which it calls `at`.
#undef FINEGRAD_AT
#define FINEGRAD_AT [&](auto at) HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

// A place in a line, one pack wide.
template <class P>
struct At {
  using T = typename P::Type;
  int64_t i;

  HWY_INLINE P operator()(const T* line) const { return P::load(line + i); }
  // A value that belongs to the whole line.
  template <int N>
  HWY_INLINE P operator()(Pack<T, N> value) const {
    if constexpr (N == P::kCount) {
      return value;
    } else {
      return hn::GetLane(value.raw);
    }
  }
  HWY_INLINE P put(T* line, P value, bool add = false) const {
    (add ? P::load(line + i) + value : value).store(line + i);
    return value;
  }
};

// Cheap terms are summed in several chains, which hides the latency of an addition.
template <int kChainCount>
struct Summing {
  static constexpr double kStart = -0.0;
  static constexpr int kChains = kChainCount;
  template <class P>
  static HWY_INLINE P merge(P x, P y) {
    return x + y;
  }
};

using Total = Summing<1>;
using CheapTotal = Summing<4>;

// It may miss a NaN, which then reaches the results through `x - peak`.
struct Peak {
  static constexpr double kStart = -std::numeric_limits<double>::infinity();
  static constexpr int kChains = 4;
  template <class P>
  static HWY_INLINE P merge(P x, P y) {
    return hn::Max(x.raw, y.raw);
  }
};

template <class T>
struct Along {
  using Value = Pack<T, 1>;
  int64_t count;

  template <class F>
  HWY_INLINE void each(const F& f) const {
    for_each_pack<T>(0, count, Step<F>{f});
  }

  template <class Merge, class F>
  HWY_INLINE Value fold(const F& f) const {
    Value all = Merge::kStart;
    int64_t i = 0;
    if constexpr (Merge::kChains != 1) fold_packs<Merge, kFull<T>, Merge::kChains>(f, i, all);
    if constexpr (kFull<T> != kShort<T>) fold_packs<Merge, kFull<T>>(f, i, all);
    if constexpr (kShort<T> != 1) fold_packs<Merge, kShort<T>>(f, i, all);
#pragma GCC unroll 1
    for (; i < count; ++i) all = Merge::merge(all, f(At<Value>{i}));
    return all;
  }

 private:
  template <class F>
  struct Step {
    const F& f;
    template <class P>
    HWY_INLINE void at(int64_t i) const {
      f(At<P>{i});
    }
  };

  // In blocks, so that a long sum keeps its accuracy.
  template <class Merge, int N, int kChains = 1, class F>
  HWY_INLINE void fold_packs(const F& f, int64_t& i, Value& all) const {
    constexpr int64_t kStep = int64_t{N} * kChains;
    while (i + kStep <= count) {
      Pack<T, N> chains[kChains];
#pragma GCC unroll 4
      for (auto& chain : chains) chain = Merge::kStart;
      for (const int64_t end = std::min(count, i + 128 * kStep); i + kStep <= end;) {
#pragma GCC unroll 4
        for (int k = 0; k < kChains; ++k, i += N) {
          chains[k] = Merge::merge(chains[k], f(At<Pack<T, N>>{i}));
        }
      }
#pragma GCC unroll 4
      for (int k = 1; k < kChains; ++k) chains[0] = Merge::merge(chains[0], chains[k]);
      all = Merge::merge(all, merge_lanes<Merge>(chains[0]));
    }
  }
};

template <class P>
struct Across {
  using Value = P;
  int64_t count;
  int64_t stride;

  template <class F>
  HWY_INLINE void each(const F& f) const {
    for (int64_t i = 0; i < count; ++i) f(At<P>{i * stride});
  }

  template <class Merge, class F>
  HWY_INLINE P fold(const F& f) const {
    P all = Merge::kStart;
    for (int64_t i = 0; i < count; ++i) all = Merge::merge(all, f(At<P>{i * stride}));
    return all;
  }
};

template <class Line, class T>
HWY_INLINE auto total_of(const Line& line, const T* x) {
  return line.template fold<CheapTotal>(FINEGRAD_AT { return at(x); });
}

template <class Line, class T>
HWY_INLINE auto squares_about(const Line& line, const T* x, typename Line::Value centre) {
  return line.template fold<CheapTotal>(FINEGRAD_AT {
    const auto deviation = at(x) - at(centre);
    return deviation * deviation;
  });
}

template <LineOp kOp, class Line, class T>
HWY_INLINE typename Line::Value centre_of(const Line& line, const T* x) {
  if constexpr (kOp == LineOp::Squares) return 0;
  return total_of(line, x) / line.count;
}

template <LineOp kOp, class Line, class T>
HWY_INLINE void exponential_value(const Line& line, T* out, const T* x) {
  using Value = typename Line::Value;
  Value peak = line.template fold<Peak>(FINEGRAD_AT { return at(x); });
  if constexpr (kOp == LineOp::LogSumExp) peak = where(isinf(peak), 0, peak);
  const Value total = line.template fold<Total>(FINEGRAD_AT {
    const auto weight = exp(at(x) - at(peak));
    return kOp == LineOp::Softmax ? at.put(out, weight) : weight;
  });
  const Value norm = kOp == LineOp::Softmax ? 1 / total : log(total);
  if constexpr (kOp == LineOp::LogSumExp) {
    (norm + peak).store(out);
  } else if constexpr (kOp == LineOp::Softmax) {
    line.each(FINEGRAD_AT { at.put(out, at(out) * at(norm)); });
  } else {
    line.each(FINEGRAD_AT { at.put(out, at(x) - at(peak) - at(norm)); });
  }
}

template <LineOp kOp, class Line, class T>
HWY_INLINE void value(const Line& line, T* out, const T* x) {
  if constexpr (kOp == LineOp::Sum) {
    (total_of(line, x) + 0).store(out);
  } else if constexpr (kOp == LineOp::Mean) {
    ((total_of(line, x) + 0) / line.count).store(out);
  } else if constexpr (kOp == LineOp::Squares || kOp == LineOp::SquaredDeviations) {
    squares_about(line, x, centre_of<kOp>(line, x)).store(out);
  } else {
    exponential_value<kOp>(line, out, x);
  }
}

template <LineOp kOp, class Line, class T>
HWY_INLINE void derivative(const Line& line, T* out, const T* x, const T* r, const T* g, bool add) {
  using Value = typename Line::Value;
  if constexpr (kOp == LineOp::Sum || kOp == LineOp::Mean) {
    const Value share = kOp == LineOp::Sum ? Value::load(g) : Value::load(g) / line.count;
    line.each(FINEGRAD_AT { at.put(out, at(share), add); });
  } else if constexpr (kOp == LineOp::Squares || kOp == LineOp::SquaredDeviations) {
    const Value centre = centre_of<kOp>(line, x);
    const Value twice = 2 * Value::load(g);
    line.each(FINEGRAD_AT { at.put(out, at(twice) * (at(x) - at(centre)), add); });
  } else if constexpr (kOp == LineOp::LogSumExp) {
    const Value grad = Value::load(g);
    const Value result = Value::load(r);
    line.each(FINEGRAD_AT { at.put(out, at(grad) * exp(at(x) - at(result)), add); });
  } else if constexpr (kOp == LineOp::Softmax) {
    const Value dot = line.template fold<CheapTotal>(FINEGRAD_AT { return at(g) * at(r); });
    line.each(FINEGRAD_AT { at.put(out, at(r) * (at(g) - at(dot)), add); });
  } else {
    const Value total = total_of(line, g);
    line.each(FINEGRAD_AT { at.put(out, at(g) - exp(at(r)) * at(total), add); });
  }
}

template <class T>
HWY_INLINE T* element(std::byte* data, int64_t i = 0) {
  return data == nullptr ? nullptr : reinterpret_cast<T*>(data) + i;
}

template <class T>
HWY_INLINE const T* element(const std::byte* data, int64_t i = 0) {
  return data == nullptr ? nullptr : reinterpret_cast<const T*>(data) + i;
}

// The lines at one position of the outer dimension.
template <LineOp kOp, bool kBack, class T>
struct Slab {
  const Lines& lines;
  const LineArgs& args;
  int64_t outer;

  template <class Line>
  HWY_INLINE void run(const Line& line, int64_t inner) const {
    const int64_t in_x = outer * lines.count * lines.inner + inner;
    const int64_t in_result = reduces(kOp) ? outer * lines.inner + inner : in_x;
    T* out = reinterpret_cast<T*>(args.out) + (kBack ? in_x : in_result);
    if constexpr (kBack) {
      derivative<kOp>(line, out, element<T>(args.x, in_x), element<T>(args.result, in_result),
                      element<T>(args.grad, in_result), args.add);
    } else {
      value<kOp>(line, out, element<T>(args.x, in_x));
    }
  }

  template <class P>
  HWY_INLINE void at(int64_t inner) const {
    run(Across<P>{lines.count, lines.inner}, inner);
  }
};

template <LineOp kOp, bool kBack, class T>
void for_each_line(const Lines& lines, const LineArgs& args) {
  for (int64_t outer = 0; outer < lines.outer; ++outer) {
    const Slab<kOp, kBack, T> slab{lines, args, outer};
    if (lines.inner == 1) {
      slab.run(Along<T>{lines.count}, 0);
    } else {
      for_each_pack<T>(0, lines.inner, slab);
    }
  }
}

template <class T>
void norm_value(const Norm& norm, const std::byte* biases, double eps, std::byte* results) {
  using Value = Pack<T, 1>;
  const Along<T> line{norm.count};
  const T* scale = element<T>(norm.scale);
  const T* bias = element<T>(biases);
  for (int64_t row = 0; row < norm.rows; ++row) {
    const T* x = element<T>(norm.x, row * line.count);
    T* out = element<T>(results, row * line.count);
    const Value mean = norm.centred ? total_of(line, x) / line.count : Value(0);
    const Value factor = 1 / sqrt(squares_about(line, x, mean) / line.count + eps);
    mean.store(element<T>(norm.moments, 2 * row));
    factor.store(element<T>(norm.moments, 2 * row + 1));
    line.each(FINEGRAD_AT {
      auto y = (at(x) - at(mean)) * at(factor);
      if (scale != nullptr) y = y * at(scale);
      at.put(out, bias != nullptr ? y + at(bias) : y);
    });
  }
}

template <class T>
void norm_derivative(const Norm& norm, const NormGradients& to) {
  using Value = Pack<T, 1>;
  const Along<T> line{norm.count};
  const T* scale = element<T>(norm.scale);
  T* to_scale = element<T>(to.scale);
  T* to_bias = element<T>(to.bias);
  const bool add = to.add_to_x;
  for (int64_t row = 0; row < norm.rows; ++row) {
    const T* x = element<T>(norm.x, row * line.count);
    const T* g = element<T>(to.grad, row * line.count);
    const Value mean = Value::load(element<T>(norm.moments, 2 * row));
    const Value factor = Value::load(element<T>(norm.moments, 2 * row + 1));
    const auto unit = FINEGRAD_AT { return (at(x) - at(mean)) * at(factor); };
    const auto to_unit = FINEGRAD_AT { return scale != nullptr ? at(g) * at(scale) : at(g); };
    const Value stretch = line.template fold<Total>(FINEGRAD_AT {
      if (to_scale != nullptr) at.put(to_scale, at(g) * unit(at), true);
      if (to_bias != nullptr) at.put(to_bias, at(g), true);
      return to_unit(at) * unit(at);
    }) / line.count;
    if (to.x == nullptr) continue;
    const Value drift =
        norm.centred ? line.template fold<CheapTotal>(to_unit) / line.count : Value(0);
    T* out = element<T>(to.x, row * line.count);
    line.each(FINEGRAD_AT {
      at.put(out, (to_unit(at) - at(drift) - unit(at) * at(stretch)) * at(factor), add);
    });
  }
}

template <class T, int... kOp>
void install_dtype(std::integer_sequence<int, kOp...> /*ops*/) {
  active_lines[static_cast<int>(dtype_of<T>)] = {
      {for_each_line<static_cast<LineOp>(kOp), false, T>...},
      {for_each_line<static_cast<LineOp>(kOp), true, T>...},
      norm_value<T>,
      norm_derivative<T>};
}

void install() {
  install_dtype<float>(std::make_integer_sequence<int, kLineOpCount>());
  install_dtype<double>(std::make_integer_sequence<int, kLineOpCount>());
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_lines() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
