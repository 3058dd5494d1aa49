#include "finegrad/dag/sweeps.h"

#include <atomic>
#include <optional>
#include <utility>

#include "finegrad/dag/tile_sweep.h"
#include "finegrad/tensor/pool_vector.h"
#include "finegrad/tensor/storage.h"

namespace finegrad::dag {
namespace {

using kernels::lanes_of;

// A network's tiles are shared out in at most this many parts, each of which sums its own weight
// gradients. The number must not depend on the threads.
constexpr int64_t kMostParts = 16;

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

template <class T>
T* moved(T* pointer, int64_t offset) {
  return pointer == nullptr ? nullptr : pointer + offset;
}

struct Span {
  int64_t begin, end;
};

// One network's sums of weight and bias gradients, a pair for each part of its tiles. They meet in
// a fixed binary tree, so a thread can merge its own while they are in its cache.
template <class T>
class PartSums {
 public:
  // The first part's are the member's own gradients.
  PartSums(const Member& member, int64_t parts)
      : member_(member),
        parts_(parts),
        weights_(member.grad_weight == nullptr ? 0 : member.wiring->n_edges()),
        biases_(member.grad_bias == nullptr ? 0 : member.wiring->n_units()),
        others_(parts == 1 ? Ref<Storage>()
                           : Storage::allocate(dtype_of<T>, (parts - 1) * (weights_ + biases_))) {}

  // These are null if that gradient is not asked for.
  T* weight(int64_t part) const { return place(member_.grad_weight, part, 0); }
  T* bias(int64_t part) const { return place(member_.grad_bias, part, weights_); }

  void clear(int64_t part) const {
    std::fill_n(weight(part), weights_, T{0});
    std::fill_n(bias(part), biases_, T{0});
  }

  // Does the additions that are still due and involve only these parts.
  void merge(Span parts) {
    for (int64_t gap = 1; gap < parts_; gap *= 2) {
      for (int64_t part = 0; part + gap < parts_; part += 2 * gap) {
        if (part < parts.begin || std::min(part + 2 * gap, parts_) > parts.end) continue;
        if (std::exchange(is_merged_[part + gap], true)) continue;
        add(weight(part), weight(part + gap), weights_);
        add(bias(part), bias(part + gap), biases_);
      }
    }
  }

 private:
  T* place(void* own, int64_t part, int64_t offset) const {
    if (own == nullptr || part == 0) return static_cast<T*>(own);
    return reinterpret_cast<T*>(others_->data) + (part - 1) * (weights_ + biases_) + offset;
  }

  static void add(T* total, const T* part, int64_t size) {
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) total[i] += part[i];
  }

  const Member& member_;
  int64_t parts_;
  int64_t weights_;
  int64_t biases_;
  Ref<Storage> others_;
  bool is_merged_[kMostParts] = {};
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
    starts_.reserve(pass.members.size());
    Starts next{0, 0};
    for (const Member& member : pass.members) {
      const Wiring& wiring = *member.wiring;
      starts_.push_back(next);
      next.values += tiles_size(wiring.value_rows, pass.batch, dtype_of<T>);
      next.grads += tiles_size(wiring.grad_rows, pass.batch, dtype_of<T>);
      for (const Stage& stage : wiring.stages_for(pass.all_units)) {
        work_ += work_of(stage.work, pass.batch);
        if (stage.is_wide) wide_work_ += work_of(stage.work, pass.batch);
      }
    }
  }

  void forward(const T* x, T* results, T* values) const {
    const int64_t parts = parts_of(4 * kMostParts);
    for_parts(parts, [&](int64_t m, Span own) {
      const Member& member = pass_.members[m];
      const int64_t first = own.begin * tiles_ / parts;
      const Room room(values, starts_[m].values, member.wiring->value_rows, tile(first));
      for (int64_t t = first; t < own.end * tiles_ / parts; ++t) {
        const TileSweep<T> sweep(pass_, member, tile(t));
        sweep.forward(x, room.at(t), results + m * pass_.batch * n_results_);
        if (values != nullptr) sweep.defuse_spare_lanes(room.at(t));
      }
    });
  }

  void backward(T* values, const T* grad_results, T* grads, T* grad_x) const {
    const int64_t parts = parts_of(kMostParts);
    PoolVector<PartSums<T>> sums;
    sums.reserve(pass_.members.size());
    for (const Member& member : pass_.members) sums.emplace_back(member, parts);
    for_parts(parts, [&](int64_t m, Span own) {
      const Member& member = pass_.members[m];
      const Room room(grads, starts_[m].grads, member.wiring->grad_rows,
                      tile(own.begin * tiles_ / parts));
      for (int64_t part = own.begin; part < own.end; ++part) {
        sums[m].clear(part);
        // The last tile goes first, since one of a single lane sets the sums and does not add.
        for (int64_t t = (part + 1) * tiles_ / parts - 1; t >= part * tiles_ / parts; --t) {
          TileSweep<T>(pass_, member, tile(t))
              .backward(values + starts_[m].values + t * kLanes * member.wiring->value_rows,
                        moved(grad_results, m * pass_.batch * n_results_), room.at(t),
                        moved(grad_x, m * pass_.batch * n_inputs_), sums[m].weight(part),
                        sums[m].bias(part));
        }
        sums[m].merge({own.begin, part + 1});
      }
    });
    for (PartSums<T>& own : sums) own.merge({0, parts});
  }

 private:
  static constexpr int64_t kLanes = lanes_of(kWidest, sizeof(T));

  struct Starts {
    int64_t values, grads;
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

  Tile tile(int64_t number) const { return tile_at(number * kLanes, pass_.batch, sizeof(T)); }

  // For each member, if all are to have about `most` together.
  int64_t parts_of(int64_t most) const {
    return std::max<int64_t>(std::min(most / std::ssize(pass_.members), tiles_), 1);
  }

  // Calls `body(member, some of its parts)`. One network's parts are alike, and each thread keeps
  // its own from pass to pass. With fewer parts than threads, wide levels use the threads instead.
  template <class F>
  void for_parts(int64_t parts, const F& body) const {
    const int64_t count = parts * std::ssize(pass_.members);
    int threads = kernels::threads_for(work_);
    if (count < threads && wide_work_ > work_ / 2) threads = 1;
    if (pass_.members.size() == 1) {
      return kernels::parallel_for(parts, threads,
                                   [&](int64_t begin, int64_t end) { body(0, Span{begin, end}); });
    }
    share_out(count, threads, [&](int64_t i) { body(i / parts, Span{i % parts, i % parts + 1}); });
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

void sweep_backward(const Pass& pass, void* values, const void* grad_results, void* grads,
                    void* grad_x) {
  with_real_type(pass.dtype, [&]<class T>(T) {
    Sweep<T>(pass).backward(static_cast<T*>(values), static_cast<const T*>(grad_results),
                            static_cast<T*>(grads), static_cast<T*>(grad_x));
  });
}

}  // namespace finegrad::dag
