// Weighted sums over a neuron's links, forward and backward. A row of a tile stays in registers;
// with one sample, vectors run across the links instead.
#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/neuron_sums.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/pack-inl.h"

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

#define FINEGRAD_EACH_PART(j) _Pragma("GCC unroll 32") for (int j = 0; j < kParts; ++j)

template <class T, int64_t kLanes>
struct Rows {
  static constexpr int kStep = HWY_MIN(kFull<T>, kLanes);
  static constexpr int kParts = kLanes / kStep;
  using P = Pack<T, kStep>;

  static void sum(const Neurons<T>& given, const T* bias, const T* tile, T* totals) {
    const Neurons<T> run = given;  // a copy, which no store can alias
    for (int64_t i = 0; i < run.count; ++i, totals += kLanes) {
      P total[kParts];
      FINEGRAD_EACH_PART(j) total[j] = 0;
      for (int64_t k = run.links.first[i], last = run.links.last[i]; k < last; ++k) {
        const T* row = tile + run.links.rows[k] * kLanes;
        const P weight = run.weight[run.links.edges[k]];
        FINEGRAD_EACH_PART(j) total[j] = mul_add(P::load(row + j * kStep), weight, total[j]);
      }
      const P gain = run.gains[i];
      const P offset = bias[run.units[i]];
      FINEGRAD_EACH_PART(j) mul_add(total[j], gain, offset).store(totals + j * kStep);
    }
  }

  template <bool kGrads, bool kWeights>
  static void collect(const Neurons<T>& given, const T* tile, const T* values, bool seeded,
                      T* grads, T* grad_weight) {
    const Neurons<T> run = given;
    for (int64_t i = 0; i < run.count; ++i) {
      P total[kParts];
      P value[kParts];
      FINEGRAD_EACH_PART(j) {
        total[j] = kGrads && seeded ? P::load(grads + i * kLanes + j * kStep) : 0;
        value[j] = kWeights ? P::load(values + i * kLanes + j * kStep) : 0;
      }
      for (int64_t k = run.links.first[i], last = run.links.last[i]; k < last; ++k) {
        const T* row = tile + run.links.rows[k] * kLanes;
        const int64_t edge = run.links.edges[k];
        const P weight = kGrads ? run.weight[edge] : 0;
        P dot = 0;
        FINEGRAD_EACH_PART(j) {
          const P grad = P::load(row + j * kStep);
          total[j] = mul_add(grad, weight, total[j]);
          dot = j == 0 ? grad * value[j] : mul_add(grad, value[j], dot);
        }
        if constexpr (kWeights) grad_weight[edge] += sum_of_lanes(dot);
      }
      if constexpr (kGrads) {
        FINEGRAD_EACH_PART(j) total[j].store(grads + i * kLanes + j * kStep);
      }
    }
  }

  static void add_rows(const Neurons<T>& run, const T* grads, T* grad_bias) {
    for (int64_t i = 0; i < run.count; ++i, grads += kLanes) {
      P total = P::load(grads);
      FINEGRAD_EACH_PART(j) if (j > 0) total = total + P::load(grads + j * kStep);
      grad_bias[run.units[i]] += sum_of_lanes(total);
    }
  }
};

#undef FINEGRAD_EACH_PART

// One sample.
template <class T>
struct Single {
  using P = Pack<T, kFull<T>>;
  // Below this many links, gathering them and summing the lanes costs more than it saves.
  static constexpr int64_t kFewest = 4 * P::kCount;

  static HWY_INLINE P gather(const T* from, const int32_t* places) {
    const typename P::D tag;
    const auto indices = hn::LoadU(hn::Rebind<int32_t, typename P::D>(), places);
    if constexpr (sizeof(T) == sizeof(int32_t)) {
      return hn::GatherIndex(tag, from, indices);
    } else {
      return hn::GatherIndex(tag, from,
                             hn::PromoteTo(hn::RebindToSigned<typename P::D>(), indices));
    }
  }

  // The weighted sum of a neuron's links. If asked, their products with `value` go to the weights.
  template <bool kWeights>
  static HWY_INLINE T dot(const Neurons<T>& run, int64_t i, const T* tile, T value,
                          T* grad_weight) {
    const Links& links = run.links;
    int64_t k = links.first[i];
    const int64_t last = links.last[i];
    T total = 0;
    if (last - k >= kFewest) {
      P totals = 0;
      for (; k + P::kCount <= last; k += P::kCount) {
        const P rows = gather(tile, links.rows + k);
        totals = mul_add(rows, gather(run.weight, links.edges + k), totals);
        if constexpr (kWeights) {
          T products[P::kCount];
          (rows * value).store(products);
          for (int j = 0; j < P::kCount; ++j) grad_weight[links.edges[k + j]] += products[j];
        }
      }
      total = sum_of_lanes(totals);
    }
    for (; k < last; ++k) {
      const T row = tile[links.rows[k]];
      const int64_t edge = links.edges[k];
      total += row * run.weight[edge];
      if constexpr (kWeights) grad_weight[edge] += row * value;
    }
    return total;
  }

  static void sum(const Neurons<T>& given, const T* bias, const T* tile, T* totals) {
    const Neurons<T> run = given;
    for (int64_t i = 0; i < run.count; ++i) {
      const T total = dot<false>(run, i, tile, 0, nullptr);
      totals[i] = total * static_cast<T>(run.gains[i]) + bias[run.units[i]];
    }
  }

  template <bool kGrads, bool kWeights>
  static void collect(const Neurons<T>& given, const T* tile, const T* values, bool seeded,
                      T* grads, T* grad_weight) {
    if constexpr (kGrads) {
      const Neurons<T> run = given;
      for (int64_t i = 0; i < run.count; ++i) {
        grads[i] = dot<kWeights>(run, i, tile, values[i], grad_weight) + (seeded ? grads[i] : 0);
      }
    } else {
      Rows<T, 1>::template collect<false, true>(given, tile, values, seeded, grads, grad_weight);
    }
  }
};

template <class T, int kKind>
void install_tile() {
  using Wide = Rows<T, lanes_of(kKind, sizeof(T))>;
  using Loops = std::conditional_t<kKind == 0, Single<T>, Wide>;
  active_neurons<T>.tiles[kKind] = {Loops::sum, Loops::template collect<true, false>,
                                    Loops::template collect<false, true>,
                                    Loops::template collect<true, true>, Wide::add_rows};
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
