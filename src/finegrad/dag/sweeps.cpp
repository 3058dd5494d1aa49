#include "finegrad/dag/sweeps.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad::dag {
namespace {

using kernels::active_neurons;
using kernels::lanes_of;

constexpr int kWidest = kernels::kTileKinds - 1;
// A network's tiles are shared out in at most this many parts, each of which sums its own weight
// gradients. The number must not depend on the threads.
constexpr int64_t kMostParts = 16;

// A tile's lanes past the batch's end repeat its last sample, and get no gradient.
struct Tile {
  int64_t start;
  int64_t samples;
  int kind;
  int64_t lanes;
};

Tile tile_at(int64_t start, int64_t batch, int64_t element_size) {
  int kind = 0;
  while (kind < kWidest && lanes_of(kind, element_size) < batch - start) ++kind;
  const int64_t lanes = lanes_of(kind, element_size);
  return {start, std::min(lanes, batch - start), kind, lanes};
}

// Calls `body(i)` for each i below `count`. Threads take the next one as they become free.
template <class F>
void share_out(int64_t count, int threads, const F& body) {
  if (threads <= 1 || count <= 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  std::atomic<int64_t> next = 0;
  kernels::parallel_for(threads, threads, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t i = next++; i < count; i = next++) body(i);
  });
}

// One network on one tile.
template <class T>
class TileSweep {
 public:
  TileSweep(const Pass& pass, const Member& member, const Tile& tile)
      : wiring_(*member.wiring),
        weight_(static_cast<const T*>(member.weight)),
        bias_(static_cast<const T*>(member.bias)),
        all_units_(pass.all_units),
        first_result_(all_units_ ? 0 : wiring_.n_units() - wiring_.graph.n_outputs),
        tile_(tile),
        loops_(active_neurons<T>.tiles[tile.kind]) {}

  // `x` and `results` are those of the whole batch, as are the like arguments below.
  void forward(const T* x, T* values, T* results) const {
    take_in(x, 0, wiring_.graph.n_inputs, values, /*repeat_last=*/true);
    for (const Level& level : wiring_.levels_for(all_units_).subspan(1)) {
      for_groups(level, [&](const Group& group) { compute(group, values); });
    }
    give_out(values, first_result_, wiring_.n_units(), results);
  }

  // Without `grad_results`, `grads` is complete already.
  void backward(const T* values, const T* grad_results, T* grads, T* grad_x, T* grad_weight,
                T* grad_bias) const {
    const Backward state{values, grads, grad_weight, grad_bias};
    const bool flows = grad_results != nullptr;
    if (flows) take_in(grad_results, first_result_, wiring_.n_units(), grads, false);
    const std::span<const Level> levels = wiring_.levels_for(all_units_);
    for (size_t i = levels.size() - 1; i > 0; --i) {
      for_groups(levels[i], [&](const Group& group) {
        collect(group, state, flows);
        if (flows) differentiate(group, state);
        if (grad_bias != nullptr) loops_.add_rows(run_of(group), row(grads, group.row), grad_bias);
      });
    }
    for_groups(levels[0], [&](const Group& group) { collect(group, state, grad_x != nullptr); });
    if (grad_x != nullptr) give_out(grads, 0, wiring_.graph.n_inputs, grad_x);
  }

 private:
  struct Backward {
    const T* values;
    T* grads;
    T* grad_weight;
    T* grad_bias;
  };

  template <class U>
  U* row(U* tile, int64_t number) const {
    return tile + number * tile_.lanes;
  }

  // Copies a matrix, whose columns are the units from `first` up to `last`, into their rows.
  void take_in(const T* matrix, int64_t first, int64_t last, T* tile, bool repeat_last) const {
    const int64_t width = last - first;
    for (int64_t unit = first; unit < last; ++unit) {
      const T* from = matrix + tile_.start * width + (unit - first);
      T* to = row(tile, wiring_.row_of[unit]);
#pragma GCC unroll 4
      for (int64_t i = 0; i < tile_.samples; ++i) to[i] = from[i * width];
      std::fill(to + tile_.samples, to + tile_.lanes, repeat_last ? to[tile_.samples - 1] : T{0});
    }
  }

  void give_out(const T* tile, int64_t first, int64_t last, T* matrix) const {
    const int64_t width = last - first;
    for (int64_t unit = first; unit < last; ++unit) {
      const T* from = row(tile, wiring_.row_of[unit]);
      T* to = matrix + tile_.start * width + (unit - first);
#pragma GCC unroll 4
      for (int64_t i = 0; i < tile_.samples; ++i) to[i * width] = from[i];
    }
  }

  // A group writes only its own rows, biases and outgoing edges, so a level needs no locks.
  template <class F>
  void for_groups(const Level& level, const F& body) const {
    const int64_t count = level.last_group - level.first_group;
    share_out(count, count == 1 ? 1 : kernels::threads_for(work_of(level.work, tile_.lanes)),
              [&](int64_t i) { body(wiring_.groups[level.first_group + i]); });
  }

  kernels::Neurons<T> run_of(const Group& group, const LinkTable& table,
                             const int32_t* ends) const {
    return {group.count,
            {&table.first[group.row], ends + group.row, table.rows.data(), table.edges.data()},
            &wiring_.unit_of[group.row],
            &wiring_.gains[group.row],
            weight_};
  }
  kernels::Neurons<T> run_of(const Group& group) const {
    return run_of(group, wiring_.sources, &wiring_.sources.first[1]);
  }

  void compute(const Group& group, T* values) const {
    T* totals = row(values, group.total_row);
    if (group.aggregation == Aggregation::Sum) {
      loops_.sum(run_of(group), bias_, values, totals);
    } else {
      active_neurons<T>.aggregate(group.aggregation, tile_.lanes, run_of(group), bias_, values,
                                  totals);
    }
    if (group.activation == Activation::Identity) return;
    active_neurons<T>.activate[static_cast<int>(group.activation)](group.count * tile_.lanes,
                                                                   totals, row(values, group.row));
  }

  // Readers that no result depends on are left out: their values may be NaN.
  void collect(const Group& group, const Backward& state, bool wants_grads) const {
    if (!wants_grads && state.grad_weight == nullptr) return;
    const auto loop = !wants_grads                   ? loops_.collect_weights
                      : state.grad_weight == nullptr ? loops_.collect_grads
                                                     : loops_.collect_both;
    const int32_t* ends =
        all_units_ ? &wiring_.readers.first[1] : wiring_.needed_readers_end.data();
    loop(run_of(group, wiring_.readers, ends), state.grads, row(state.values, group.row),
         all_units_ || group.is_output, row(state.grads, group.row), state.grad_weight);
  }

  void differentiate(const Group& group, const Backward& state) const {
    T* grads = row(state.grads, group.row);
    if (group.activation != Activation::Identity) {
      active_neurons<T>.differentiate[static_cast<int>(group.activation)](
          group.count * tile_.lanes, row(state.values, group.total_row),
          row(state.values, group.row), grads);
    }
    if (group.term_row == group.row) return;
    active_neurons<T>.spread(group.aggregation, tile_.lanes, run_of(group), state.values, grads,
                             row(state.grads, group.term_row));
  }

  const Wiring& wiring_;
  const T* weight_;
  const T* bias_;
  const bool all_units_;
  const int64_t first_result_;
  const Tile tile_;
  const typename kernels::NeuronKernels<T>::ForTile& loops_;
};

// All networks on all tiles.
template <class T>
class Sweep {
 public:
  explicit Sweep(const Pass& pass)
      : pass_(pass),
        tiles_((pass.batch + kLanes - 1) / kLanes),
        n_inputs_(pass.members[0].wiring->graph.n_inputs),
        n_results_(pass.all_units ? pass.members[0].wiring->n_units()
                                  : pass.members[0].wiring->graph.n_outputs) {
    starts_.push_back({0, 0});
    for (const Member& member : pass.members) {
      const Wiring& wiring = *member.wiring;
      starts_.push_back(
          {starts_.back().values + tiles_size(wiring.value_rows, pass.batch, pass.dtype),
           starts_.back().grads + tiles_size(wiring.grad_rows, pass.batch, pass.dtype)});
      for (const Level& level : wiring.levels_for(pass.all_units)) {
        const int64_t work = work_of(level.work, pass.batch);
        work_ += work;
        if (kernels::threads_for(work / std::max<int64_t>(tiles_, 1)) > 1) wide_work_ += work;
      }
    }
  }

  void forward(const T* x, T* results, T* values) const {
    for_parts(std::min(tiles_, 4 * kMostParts), [&](int64_t m, int64_t /*part*/, Span span) {
      const Member& member = pass_.members[m];
      Room room(values, starts_[m].values, member.wiring->value_rows, tile(span.begin));
      for (int64_t t = span.begin; t < span.end; ++t) {
        TileSweep<T>(pass_, member, tile(t))
            .forward(x, room.at(t), results + m * pass_.batch * n_results_);
      }
    });
  }

  void backward(const T* values, const T* grad_results, T* grads, T* grad_x) const {
    const int64_t parts = std::clamp<int64_t>(kMostParts / std::ssize(pass_.members), 1,
                                              std::max<int64_t>(tiles_, 1));
    // The first part of a member sums into its gradients, and each other part into memory here.
    PoolVector<int64_t> offsets(1);
    for (const Member& member : pass_.members) {
      offsets.push_back(offsets.back() + (parts - 1) * sums_size(member));
    }
    const pool::Buffer spare(offsets.back() * sizeof(T));
    const auto sums_of = [&](int64_t m, int64_t part) {
      return sums_in(pass_.members[m], reinterpret_cast<T*>(spare.data()) + offsets[m], part);
    };
    for_parts(parts, [&](int64_t m, int64_t part, Span span) {
      const Member& member = pass_.members[m];
      const auto [weight, bias] = sums_of(m, part);
      std::ranges::fill(weight, T{0});
      std::ranges::fill(bias, T{0});
      Room room(grads, starts_[m].grads, member.wiring->grad_rows, tile(span.begin));
      for (int64_t t = span.begin; t < span.end; ++t) {
        TileSweep<T>(pass_, member, tile(t))
            .backward(values + starts_[m].values + t * kLanes * member.wiring->value_rows,
                      moved(grad_results, m * pass_.batch * n_results_), room.at(t),
                      moved(grad_x, m * pass_.batch * n_inputs_), weight.data(), bias.data());
      }
    });
    for (int64_t m = 0; m < std::ssize(pass_.members); ++m) {
      for (int64_t part = 1; part < parts; ++part) {
        add(sums_of(m, 0).weight, sums_of(m, part).weight);
        add(sums_of(m, 0).bias, sums_of(m, part).bias);
      }
    }
  }

 private:
  static constexpr int64_t kLanes = lanes_of(kWidest, sizeof(T));

  struct Starts {
    int64_t values, grads;
  };
  struct Span {
    int64_t begin, end;
  };
  // Each is null and empty if it is not asked for.
  struct Sums {
    std::span<T> weight, bias;
  };

  // A member's tiles in `kept`, or if that is null, one scratch tile that serves for all.
  class Room {
   public:
    Room(T* kept, int64_t start, int64_t rows, const Tile& widest)
        : first_(moved(kept, start)), stride_(kept == nullptr ? 0 : kLanes * rows) {
      if (kept != nullptr) return;
      first_ = reinterpret_cast<T*>(scratch_.emplace(rows * widest.lanes * sizeof(T)).data());
    }
    T* at(int64_t tile) const { return first_ + tile * stride_; }

   private:
    T* first_;
    int64_t stride_;
    std::optional<pool::Buffer> scratch_;
  };

  template <class U>
  static U* moved(U* pointer, int64_t offset) {
    return pointer == nullptr ? nullptr : pointer + offset;
  }

  static void add(std::span<T> total, std::span<const T> part) {
#pragma omp simd
    for (size_t i = 0; i < total.size(); ++i) total[i] += part[i];
  }

  static int64_t sums_size(const Member& member) {
    const Sums own = sums_in(member, nullptr, 0);
    return std::ssize(own.weight) + std::ssize(own.bias);
  }

  static Sums sums_in(const Member& member, T* spare, int64_t part) {
    const auto place = [](void* wanted, T* start, int64_t size) {
      return wanted == nullptr ? std::span<T>() : std::span<T>(start, size);
    };
    T* weight =
        part == 0 ? static_cast<T*>(member.grad_weight) : spare + (part - 1) * sums_size(member);
    const std::span<T> weights = place(member.grad_weight, weight, member.wiring->n_edges());
    T* bias = part == 0 ? static_cast<T*>(member.grad_bias) : weight + weights.size();
    return {weights, place(member.grad_bias, bias, member.wiring->n_units())};
  }

  Tile tile(int64_t number) const { return tile_at(number * kLanes, pass_.batch, sizeof(T)); }

  // Calls `body(member, part, tiles)`. With fewer parts than threads, wide levels use them instead.
  template <class F>
  void for_parts(int64_t parts, const F& body) const {
    const int64_t count = parts * std::ssize(pass_.members);
    const int threads = kernels::threads_for(work_);
    const bool by_levels = count < threads && wide_work_ > work_ / 2;
    share_out(count, by_levels ? 1 : threads, [&](int64_t i) {
      const int64_t part = i % parts;
      body(i / parts, part, Span{part * tiles_ / parts, (part + 1) * tiles_ / parts});
    });
  }

  const Pass& pass_;
  const int64_t tiles_;
  const int64_t n_inputs_;
  const int64_t n_results_;
  PoolVector<Starts> starts_;
  int64_t work_ = 0;
  int64_t wide_work_ = 0;
};

template <class F>
void with_real_type(DType dtype, const F& f) {
  dtype == DType::Float32 ? f(float{}) : f(double{});
}

}  // namespace

int64_t tiles_size(int64_t rows, int64_t batch, DType dtype) {
  const int64_t widest = lanes_of(kWidest, size_of(dtype));
  const int64_t whole = batch / widest * widest;
  const int64_t lanes = whole + (whole == batch ? 0 : tile_at(whole, batch, size_of(dtype)).lanes);
  // The next member's tiles start on a cache line too.
  return (rows * lanes + widest - 1) / widest * widest;
}

void sweep_forward(const Pass& pass, const void* x, void* results, void* values) {
  with_real_type(pass.dtype, [&]<class T>(T) {
    Sweep<T>(pass).forward(static_cast<const T*>(x), static_cast<T*>(results),
                           static_cast<T*>(values));
  });
}

void sweep_backward(const Pass& pass, const void* values, const void* grad_results, void* grads,
                    void* grad_x) {
  with_real_type(pass.dtype, [&]<class T>(T) {
    Sweep<T>(pass).backward(static_cast<const T*>(values), static_cast<const T*>(grad_results),
                            static_cast<T*>(grads), static_cast<T*>(grad_x));
  });
}

}  // namespace finegrad::dag
