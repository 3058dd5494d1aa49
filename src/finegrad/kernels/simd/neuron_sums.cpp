// Weighted sums over a neuron's links, forward and backward. A row of a tile stays in registers;
// with one sample, vectors run across the links instead.
#include <utility>

#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/neuron_sums.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/activations-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

struct Plus {
  template <class P>
  static HWY_INLINE P merge(P a, P b) {
    return a + b;
  }
};

template <class P>
HWY_INLINE typename P::Type sum_of_lanes(P x) {
  return hn::GetLane(merge_lanes<Plus>(x).raw);
}

// Otherwise the compiler loads a vector again for each use, and loads are what these loops wait
// for.
template <class P>
HWY_INLINE P in_register(P x) {
#if HWY_TARGET <= HWY_AVX2
  asm("" : "+v"(x.raw.raw));
#endif
  return x;
}

// The default activation is part of the loops, which saves a tenth of a pass. Others are called.
using Tanh = ActivationRow<Activation::Tanh>;

#define FINEGRAD_EACH_PART(j) _Pragma("GCC unroll 8") for (int j = 0; j < kParts; ++j)

// The loops take their arguments by value, so that no store can alias them.
template <class T, int64_t kLanes>
struct Rows {
  static constexpr int kStep = HWY_MIN(kFull<T>, kLanes);
  static constexpr int kParts = kLanes / kStep;
  using P = Pack<T, kStep>;

  template <bool kTanh>
  static void sum(const Neurons<T> run, const T* bias, const T* tile) {
    for (int64_t i = 0; i < run.count; ++i) {
      P total[kParts];
      FINEGRAD_EACH_PART(j) total[j] = 0;
      for (int64_t k = run.links.first[i], last = run.links.last[i]; k < last; ++k) {
        const T* row = tile + run.links.rows[k] * kLanes;
        const P weight = run.weight[run.links.edges[k]];
        FINEGRAD_EACH_PART(j) total[j] = mul_add(P::load(row + j * kStep), weight, total[j]);
      }
      const P gain = run.gains[i];
      const P offset = bias[run.units[i]];
      T* totals = run.totals + i * kLanes;
      FINEGRAD_EACH_PART(j) {
        const P z = mul_add(total[j], gain, offset);
        (kTanh ? Tanh::of(z) : z).store(totals + j * kStep);
      }
      if (!kTanh && run.activation != nullptr) {
        run.activation->of_row(kLanes, totals, run.values + i * kLanes);
      }
    }
  }

  template <bool kRows, bool kWeights, bool kTanh>
  static void collect(const Neurons<T> run, const NeuronGradients<T> grads) {
    for (int64_t i = run.count - 1; i >= 0; --i) {
      T* own = grads.rows + i * kLanes;
      P total[kParts];
      P value[kParts];
      FINEGRAD_EACH_PART(j) {
        total[j] = kRows && grads.seeded ? P::load(own + j * kStep) : 0;
        value[j] = P::load(run.values + i * kLanes + j * kStep);
      }
      const int64_t last = kRows || kWeights ? run.links.last[i] : 0;
      for (int64_t k = run.links.first[i]; k < last; ++k) {
        const T* row = grads.tile + run.links.rows[k] * kLanes;
        const int64_t edge = run.links.edges[k];
        const P weight = kRows ? run.weight[edge] : 0;
        P dot = 0;
        FINEGRAD_EACH_PART(j) {
          const P grad = in_register(P::load(row + j * kStep));
          total[j] = mul_add(grad, weight, total[j]);
          dot = j == 0 ? grad * value[j] : mul_add(grad, value[j], dot);
        }
        if constexpr (kWeights) grads.weight[edge] += sum_of_lanes(dot);
      }
      if constexpr (kRows) {
        FINEGRAD_EACH_PART(j) {
          (kTanh ? Tanh::back(value[j], value[j], total[j]) : total[j]).store(own + j * kStep);
        }
        if (!kTanh && run.activation != nullptr) {
          run.activation->back_row(kLanes, run.totals + i * kLanes, run.values + i * kLanes, own);
        }
      }
      if (grads.bias != nullptr) grads.bias[run.units[i]] += sum_of_row(own);
    }
  }

  static HWY_INLINE T sum_of_row(const T* row) {
    P total = P::load(row);
    FINEGRAD_EACH_PART(j) if (j > 0) total = total + P::load(row + j * kStep);
    return sum_of_lanes(total);
  }
};

#undef FINEGRAD_EACH_PART

// One sample.
template <class T>
struct Single {
  using One = Pack<T, 1>;
  using P = Pack<T, kShort<T>>;
  // Below this many links, gathering them and summing the lanes costs more than it saves.
  static constexpr int64_t kFewest = 16;

  // Lane by lane, which is faster than the processor's own gather.
  static HWY_INLINE P gather(const T* from, const int32_t* places) {
    if constexpr (P::kCount == 4) {
      return zip<false>(zip<false, P>(from[places[0]], from[places[2]]),
                        zip<false, P>(from[places[1]], from[places[3]]));
    } else if constexpr (P::kCount == 2) {
      return zip<false, P>(from[places[0]], from[places[1]]);
    } else {
      return from[places[0]];
    }
  }

  // The weighted sum of the links from `k` up to `last`, which fill whole vectors.
  template <bool kWeights>
  static HWY_INLINE T dot_of_many(const Neurons<T>& run, int64_t k, int64_t last, const T* tile,
                                  T value, T* grad_weight) {
    P total = 0;
    for (; k < last; k += P::kCount) {
      const P rows = gather(tile, run.links.rows + k);
      total = mul_add(rows, gather(run.weight, run.links.edges + k), total);
      if constexpr (kWeights) {
        T products[P::kCount];
        (rows * value).store(products);
#pragma GCC unroll 4
        for (int j = 0; j < P::kCount; ++j) grad_weight[run.links.edges[k + j]] = products[j];
      }
    }
    return sum_of_lanes(total);
  }

  // The weighted sum of a neuron's links. If asked, their products with `value` go to the weights.
  template <bool kWeights>
  static HWY_INLINE One dot(const Neurons<T>& run, int64_t i, const T* tile, T value,
                            T* grad_weight) {
    int64_t k = run.links.first[i];
    const int64_t last = run.links.last[i];
    T total = 0;
    if (HWY_UNLIKELY(last - k >= kFewest)) {
      const int64_t rest = last - (last - k) % P::kCount;
      total = dot_of_many<kWeights>(run, std::exchange(k, rest), rest, tile, value, grad_weight);
    }
    for (; k < last; ++k) {
      const T row = tile[run.links.rows[k]];
      const int64_t edge = run.links.edges[k];
      total += row * run.weight[edge];
      if constexpr (kWeights) grad_weight[edge] = row * value;
    }
    return total;
  }

  template <bool kTanh>
  static void sum(const Neurons<T> run, const T* bias, const T* tile) {
    for (int64_t i = 0; i < run.count; ++i) {
      const One z = mul_add(dot<false>(run, i, tile, 0, nullptr), run.gains[i], bias[run.units[i]]);
      (kTanh ? Tanh::of(z) : z).store(run.totals + i);
      if (!kTanh && run.activation != nullptr)
        run.values[i] = run.activation->of_one(run.totals[i]);
    }
  }

  template <bool kRows, bool kWeights, bool kTanh>
  static void collect(const Neurons<T> run, const NeuronGradients<T> grads) {
    for (int64_t i = run.count - 1; i >= 0; --i) {
      const T value = run.values[i];
      if constexpr (kRows) {
        One grad = dot<kWeights>(run, i, grads.tile, value, grads.weight);
        if (grads.seeded) grad = grad + grads.rows[i];
        (kTanh ? Tanh::back(One(value), One(value), grad) : grad).store(grads.rows + i);
        if (!kTanh && run.activation != nullptr) {
          grads.rows[i] = run.activation->back_one(run.totals[i], value, grads.rows[i]);
        }
      } else if constexpr (kWeights) {
        for (int64_t k = run.links.first[i]; k < run.links.last[i]; ++k) {
          grads.weight[run.links.edges[k]] = grads.tile[run.links.rows[k]] * value;
        }
      }
      if (grads.bias != nullptr) grads.bias[run.units[i]] = grads.rows[i];
    }
  }
};

template <class T, int kKind, bool kTanh>
void install_loops() {
  using L = std::conditional_t<kKind == 0, Single<T>, Rows<T, lanes_of(kKind, sizeof(T))>>;
  // Emulated vectors gain nothing from it, and take long to compile.
  constexpr bool kInline = kTanh && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;
  active_neurons<T>.tiles[kKind][kTanh ? 1 : 0] = {
      L::template sum<kInline>,
      {{L::template collect<false, false, false>, L::template collect<false, true, false>},
       {L::template collect<true, false, kInline>, L::template collect<true, true, kInline>}}};
}

template <class T, int kKind>
void install_tile() {
  install_loops<T, kKind, false>();
  install_loops<T, kKind, true>();
  if constexpr (kKind + 1 < kTileKinds) install_tile<T, kKind + 1>();
}

void install() {
  install_tile<float, 0>();
  install_tile<double, 0>();
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_neuron_sums() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
