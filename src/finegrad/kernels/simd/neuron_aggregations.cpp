// Neurons that multiply their terms or choose among them, and the gradients of those terms.
#include "finegrad/kernels/neurons.h"
#include "finegrad/kernels/simd/targets.h"
#include "finegrad/tensor/pool_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "finegrad/kernels/simd/neuron_aggregations.cpp"
#include <hwy/foreach_target.h>

#include "finegrad/kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace finegrad::kernels::HWY_NAMESPACE {
namespace {

// The terms of one neuron, in one pack of lanes.
template <class P>
class Terms {
 public:
  using T = typename P::Type;

  HWY_INLINE Terms(const Neurons<T>& run, int64_t i, const T* tile, int64_t lanes)
      : count(run.links.last[i] - run.links.first[i]),
        rows_(run.links.rows + run.links.first[i]),
        edges_(run.links.edges + run.links.first[i]),
        weight_(run.weight),
        tile_(tile),
        lanes_(lanes) {}

  HWY_INLINE P operator[](int64_t k) const {
    return P::load(tile_ + rows_[k] * lanes_) * weight_[edges_[k]];
  }

  const int64_t count;

 private:
  const int32_t* rows_;
  const int32_t* edges_;
  const T* weight_;
  const T* tile_;
  int64_t lanes_;
};

template <class P>
HWY_INLINE P fold(Aggregation how, const Terms<P>& terms) {
  P result = terms.count == 0 ? 1 : terms[0];
  for (int64_t k = 1; k < terms.count; ++k) {
    const P term = terms[k];
    if (how == Aggregation::Product) {
      result = result * term;
    } else if (how == Aggregation::Max) {
      result = maximum(result, term);
    } else if (how == Aggregation::Min) {
      result = minimum(result, term);
    } else {
      result = where((abs(term) > abs(result)) | isnan(term), term, result);
    }
  }
  return result;
}

template <class P>
struct Middle {
  P low, high;
};

// Sorts every lane at once, by Batcher's merge exchange. A NaN spreads to every place.
template <class P>
HWY_INLINE Middle<P> middle_of(const Terms<P>& terms, PoolVector<typename P::Type>& room) {
  const int64_t n = terms.count;
  room.resize(n * P::kCount);
  typename P::Type* sorted = room.data();
  for (int64_t k = 0; k < n; ++k) terms[k].store(sorted + k * P::kCount);
  int64_t top = 1;
  while (2 * top < n) top *= 2;
  for (int64_t p = top; p > 0; p /= 2) {
    for (int64_t q = 2 * top, bit = 0, gap = p; q > p; q /= 2, bit = p, gap = q - p) {
      for (int64_t k = 0; k + gap < n; ++k) {
        if ((k & p) != bit) continue;
        const P a = P::load(sorted + k * P::kCount);
        const P b = P::load(sorted + (k + gap) * P::kCount);
        minimum(a, b).store(sorted + k * P::kCount);
        maximum(a, b).store(sorted + (k + gap) * P::kCount);
      }
    }
  }
  return {P::load(sorted + (n - 1) / 2 * P::kCount), P::load(sorted + n / 2 * P::kCount)};
}

// Adds `grad` to the row of one term that equals `chosen`: the one after `skipped` others that do.
template <class P>
HWY_INLINE void give(const Terms<P>& terms, P chosen, P skipped, P grad, typename P::Type* rows,
                     int64_t lanes) {
  for (int64_t k = 0; k < terms.count; ++k, rows += lanes) {
    const P term = terms[k];
    const auto matches = (term == chosen) | isnan(term);
    (P::load(rows) + where(matches & (skipped == 0), grad, 0)).store(rows);
    skipped = skipped - where(matches, 1, 0);
  }
}

// The same for the term that a stable sort puts at `rank`, whose value is `chosen`.
template <class P>
HWY_INLINE void give_by_rank(const Terms<P>& terms, P chosen, int64_t rank, P grad,
                             typename P::Type* rows, int64_t lanes) {
  P skipped = where(isnan(chosen), 0, rank);
  for (int64_t k = 0; k < terms.count; ++k) skipped = skipped - where(terms[k] < chosen, 1, 0);
  give(terms, chosen, skipped, grad, rows, lanes);
}

// Each term gets the product of those before it and of those after it, so a zero does no harm.
template <class P>
HWY_INLINE void give_products(const Terms<P>& terms, P grad, typename P::Type* rows,
                              int64_t lanes) {
  for (int64_t k = 0; k < terms.count; ++k) {
    grad.store(rows + k * lanes);
    grad = grad * terms[k];
  }
  P after = 1;
  for (int64_t k = terms.count - 1; k >= 0; --k) {
    (P::load(rows + k * lanes) * after).store(rows + k * lanes);
    after = after * terms[k];
  }
}

template <class P, class T>
void aggregate_by(Aggregation how, int64_t lanes, const Neurons<T>& run, const T* bias,
                  const T* tile) {
  PoolVector<T> room;
  for (int64_t i = 0; i < run.count; ++i) {
    for (int64_t lane = 0; lane < lanes; lane += P::kCount) {
      const Terms<P> terms(run, i, tile + lane, lanes);
      P result;
      if (how == Aggregation::Median) {
        const Middle<P> middle = middle_of(terms, room);
        result = middle.low * 0.5 + middle.high * 0.5;
      } else {
        result = fold(how, terms);
      }
      (result * run.gains[i] + bias[run.units[i]]).store(run.totals + i * lanes + lane);
    }
    if (run.activation == nullptr) continue;
    if (lanes == 1) {
      run.values[i] = run.activation->of_one(run.totals[i]);
    } else {
      run.activation->of_row(lanes, run.totals + i * lanes, run.values + i * lanes);
    }
  }
}

template <class P, class T>
void spread_by(Aggregation how, int64_t lanes, const Neurons<T>& run, const T* tile, const T* grads,
               T* term_grads) {
  PoolVector<T> room;
  for (int64_t i = 0; i < run.count; ++i) {
    for (int64_t lane = 0; lane < lanes; lane += P::kCount) {
      const P grad = P::load(grads + i * lanes + lane) * run.gains[i];
      if (how == Aggregation::Sum) {
        grad.store(term_grads + i * lanes + lane);
        continue;
      }
      const Terms<P> terms(run, i, tile + lane, lanes);
      T* rows = term_grads + (run.links.first[i] - run.links.first[0]) * lanes + lane;
      for (int64_t k = 0; k < terms.count; ++k) P(0).store(rows + k * lanes);
      if (how == Aggregation::Product) {
        give_products(terms, grad, rows, lanes);
      } else if (how == Aggregation::Median) {
        const Middle<P> middle = middle_of(terms, room);
        give_by_rank(terms, middle.low, (terms.count - 1) / 2, grad * 0.5, rows, lanes);
        give_by_rank(terms, middle.high, terms.count / 2, grad * 0.5, rows, lanes);
      } else {
        give(terms, fold(how, terms), P(0), grad, rows, lanes);
      }
    }
  }
}

template <class T>
void aggregate(Aggregation how, int64_t lanes, const Neurons<T>& run, const T* bias,
               const T* tile) {
  if (lanes == 1) return aggregate_by<Pack<T, 1>>(how, lanes, run, bias, tile);
  aggregate_by<Pack<T, kMedium<T>>>(how, lanes, run, bias, tile);
}

template <class T>
void spread(Aggregation how, int64_t lanes, const Neurons<T>& run, const T* tile, const T* grads,
            T* term_grads) {
  if (lanes == 1) return spread_by<Pack<T, 1>>(how, lanes, run, tile, grads, term_grads);
  spread_by<Pack<T, kMedium<T>>>(how, lanes, run, tile, grads, term_grads);
}

void install() {
  active_neurons<float>.aggregate = aggregate<float>;
  active_neurons<double>.aggregate = aggregate<double>;
  active_neurons<float>.spread = spread<float>;
  active_neurons<double>.spread = spread<double>;
}

}  // namespace
}  // namespace finegrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace finegrad::kernels {
HWY_EXPORT(install);
void install_neuron_aggregations() { HWY_DYNAMIC_DISPATCH(install)(); }
}  // namespace finegrad::kernels
#endif
