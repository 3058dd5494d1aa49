// The forward and backward passes of one network over one tile of the batch.
#pragma once

#include <algorithm>
#include <cmath>

#include "finegrad/dag/sweeps.h"
#include "finegrad/kernels/rows.h"
#include "finegrad/kernels/threads.h"

namespace finegrad::dag {

inline constexpr int kWidest = kernels::kTileKinds - 1;

// A tile's lanes past the batch's end repeat its last sample, and get no gradient.
struct Tile {
  int64_t start;
  int64_t samples;
  int kind;
  int64_t lanes;
};

inline Tile tile_at(int64_t start, int64_t batch, int64_t element_size) {
  int kind = 0;
  while (kind < kWidest && kernels::lanes_of(kind, element_size) < batch - start) ++kind;
  const int64_t lanes = kernels::lanes_of(kind, element_size);
  return {start, std::min(lanes, batch - start), kind, lanes};
}

template <class T>
class TileSweep {
 public:
  TileSweep(const Pass& pass, const Member& member, const Tile& tile)
      : wiring_(*member.wiring),
        weight_(static_cast<const T*>(member.weight)),
        bias_(static_cast<const T*>(member.bias)),
        all_units_(pass.all_units),
        first_result_(all_units_ ? 0 : wiring_.n_units() - wiring_.graph.n_outputs),
        tile_(tile) {}

  // `x` and `results` are those of the whole batch, as are the like arguments below.
  void forward(const T* x, T* values, T* results) const {
    take_inputs(x, values);
    for (const Stage& stage : wiring_.stages_for(all_units_).subspan(1)) {
      for_groups(stage, [&](const Group& group) { compute(group, values); }, /*backwards=*/false);
    }
    give_out(values, first_result_, wiring_.n_units(), results);
  }

  // For values that a backward pass will read. The lanes past the batch's end get zero gradients,
  // whose products with an infinite value or slope would add NaN to the sums over all lanes.
  void defuse_spare_lanes(T* values) const {
    if (tile_.samples == tile_.lanes) return;
    const int32_t last_group = wiring_.stages_for(all_units_).back().last_group;
    for (const Group& group : std::span(wiring_.groups).first(last_group)) {
      clear_if_huge(row(values, group.row), group.count);
      if (group.total_row != group.row) clear_if_huge(row(values, group.total_row), group.count);
    }
  }

  // Without `grad_results`, `grads` is complete already. `values` is only read.
  void backward(T* values, const T* grad_results, T* grads, T* grad_x, T* grad_weight,
                T* grad_bias) const {
    const bool flows = grad_results != nullptr;
    if (flows) take_seeds(grad_results, grads);
    const std::span<const Stage> stages = wiring_.stages_for(all_units_);
    for (int64_t number = std::ssize(stages) - 1; number >= 0; --number) {
      const Stage& stage = stages[number];
      const bool is_inputs = number == 0;
      const Backward state{values, grads, grad_weight, is_inputs ? nullptr : grad_bias,
                           is_inputs ? grad_x != nullptr : flows};
      for_groups(
          stage, [&](const Group& group) { differentiate(group, state); }, /*backwards=*/true);
    }
    if (grad_x != nullptr) give_out(grads, 0, wiring_.graph.n_inputs, grad_x);
  }

 private:
  struct Backward {
    T* values;
    T* grads;
    T* grad_weight;
    T* grad_bias;
    bool computes_rows;
  };

  template <class U>
  U* row(U* tile, int64_t number) const {
    return tile + number * tile_.lanes;
  }

  // The spare lanes of `count` rows. Huge is enough, as the slope of `inv` is its value squared.
  void clear_if_huge(T* rows, int64_t count) const {
    constexpr T kHuge = std::is_same_v<T, float> ? 1e18 : 1e153;
    for (T* lanes = rows; lanes != row(rows, count); lanes += tile_.lanes) {
      if (std::abs(lanes[tile_.samples]) < kHuge) continue;
      std::fill(lanes + tile_.samples, lanes + tile_.lanes, T{0});
    }
  }

  // The inputs' rows are the first, in order.
  void take_inputs(const T* x, T* values) const {
    const int64_t width = wiring_.graph.n_inputs;
    if (width == 0) return;
    int64_t repeating[kernels::lanes_of(kWidest, sizeof(T))];
    kernels::Axis samples{tile_.lanes, width, nullptr};
    if (tile_.samples < tile_.lanes) {
      for (int64_t i = 0; i < tile_.lanes; ++i)
        repeating[i] = std::min(i, tile_.samples - 1) * width;
      samples.table = repeating;
    }
    kernels::active.load[static_cast<int>(dtype_of<T>)](values, x + tile_.start * width,
                                                        {width, 1, nullptr}, samples);
  }

  void take_seeds(const T* grad_results, T* grads) const {
    const int64_t width = wiring_.n_units() - first_result_;
    for (int64_t column = 0; column < width; ++column) {
      const T* from = grad_results + tile_.start * width + column;
      T* to = row(grads, wiring_.row_of[first_result_ + column]);
#pragma GCC unroll 4
      for (int64_t i = 0; i < tile_.samples; ++i) to[i] = from[i * width];
      std::fill(to + tile_.samples, to + tile_.lanes, T{0});
    }
  }

  // Copies the rows of the units from `first` up to `last` into the columns of a matrix.
  void give_out(const T* tile, int64_t first, int64_t last, T* matrix) const {
    const int64_t width = last - first;
    for (int64_t unit = first; unit < last; ++unit) {
      const T* from = row(tile, wiring_.row_of[unit]);
      T* to = matrix + tile_.start * width + (unit - first);
#pragma GCC unroll 4
      for (int64_t i = 0; i < tile_.samples; ++i) to[i * width] = from[i];
    }
  }

  // A group writes only its own rows, biases and outgoing edges, so threads need no locks. Each
  // takes the same groups in both passes.
  template <class F>
  void for_groups(const Stage& stage, const F& body, bool backwards) const {
    const int threads = stage.is_wide ? kernels::threads_for(work_of(stage.work, tile_.lanes)) : 1;
    const Group* groups = wiring_.groups.data() + stage.first_group;
    kernels::parallel_for(stage.last_group - stage.first_group, threads,
                          [&](int64_t begin, int64_t end) {
                            for (int64_t i = begin; i < end; ++i)
                              body(groups[backwards ? begin + end - 1 - i : i]);
                          });
  }

  kernels::Neurons<T> run_of(const Group& group, T* values, const LinkTable& table,
                             const int32_t* ends) const {
    const auto* activation =
        &kernels::active_neurons<T>.activations[static_cast<int>(group.activation)];
    return {group.count,
            {&table.first[group.row], ends + group.row, table.rows.data(), table.edges.data()},
            &wiring_.unit_of[group.row],
            &wiring_.gains[group.row],
            group.activation == Activation::Identity ? nullptr : activation,
            weight_,
            row(values, group.total_row),
            row(values, group.row)};
  }
  kernels::Neurons<T> run_of(const Group& group, T* values) const {
    return run_of(group, values, wiring_.sources, &wiring_.sources.first[1]);
  }

  const typename kernels::NeuronKernels<T>::ForTile& loops_of(const Group& group) const {
    return kernels::active_neurons<T>.tiles[tile_.kind]
                                           [group.activation == Activation::Tanh ? 1 : 0];
  }

  void compute(const Group& group, T* values) const {
    const kernels::Neurons<T> run = run_of(group, values);
    if (group.aggregation == Aggregation::Sum) return loops_of(group).sum(run, bias_, values);
    kernels::active_neurons<T>.aggregate(group.aggregation, tile_.lanes, run, bias_, values);
  }

  void differentiate(const Group& group, const Backward& state) const {
    // Readers that no result depends on are left out: their values may be NaN.
    const int32_t* ends =
        all_units_ ? &wiring_.readers.first[1] : wiring_.needed_readers_end.data();
    T* rows = row(state.grads, group.row);
    loops_of(group).collect[state.computes_rows ? 1 : 0][state.grad_weight != nullptr ? 1 : 0](
        run_of(group, state.values, wiring_.readers, ends),
        {state.grads, rows, all_units_ || group.is_output, state.grad_weight, state.grad_bias});
    if (!state.computes_rows || group.term_row == group.row) return;
    kernels::active_neurons<T>.spread(group.aggregation, tile_.lanes, run_of(group, state.values),
                                      state.values, rows, row(state.grads, group.term_row));
  }

  const Wiring& wiring_;
  const T* weight_;
  const T* bias_;
  const bool all_units_;
  const int64_t first_result_;
  const Tile tile_;
};

}  // namespace finegrad::dag
