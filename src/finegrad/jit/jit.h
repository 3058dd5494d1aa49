// finegrad::jit: a callable whose later calls replay a batched, fused plan.
#pragma once

#include <list>
#include <tuple>
#include <typeinfo>

#include "finegrad/jit/replay.h"
#include "finegrad/ops/elementwise.h"

namespace finegrad {

// What a `Jitted` remembers: for each recent kind of arguments, a plan or why there is none.
class PlanCache {
 public:
  using Body = std::function<std::vector<Tensor>(std::span<const Tensor>)>;

  explicit PlanCache(Passes passes) : passes_(passes) {}

  // `settings` stands for the arguments that are not tensors.
  std::vector<Tensor> call(std::span<const Tensor> arguments, std::string settings,
                           const Body& body);

  bool replayed() const { return reason_.empty(); }
  const std::string& reason() const { return reason_; }
  // Of the last call, if that has one.
  const Replayer* plan() const { return entries_.empty() ? nullptr : entries_.front().plan.get(); }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<Replayer> plan;
    std::string refusal;
    int64_t misses = 0;  // in a row
    int64_t rest = 0;    // eager calls before the next attempt
  };

  std::vector<Tensor> first_call(Entry& entry, std::span<const Tensor> arguments, const Body& body);
  std::vector<Tensor> record(Entry& entry, std::span<const Tensor> arguments, const Body& body);

  Passes passes_;
  bool running_ = false;
  std::list<Entry> entries_;  // the latest first
  std::string reason_ = "it has not been called";
};

// Calls `F` eagerly the first time that it sees some shapes, records it the second time, and
// replays it from then on. `F` takes tensors and plain numbers, and returns a tensor or a vector of
// them.
//
// A replay does not run `F`, so `F` must depend on nothing but its arguments and on state that
// never changes, and have no other effect than its result. It stays eager if it uses a tensor that
// is not an argument, or writes to or returns an argument's memory. Use one object from one thread
// at a time.
template <class F>
class Jitted {
 public:
  explicit Jitted(F function, Passes passes = {})
      : function_(std::move(function)), cache_(passes) {}

  template <class... Arguments>
  auto operator()(const Arguments&... arguments) {
    using Result = std::invoke_result_t<const F&, Passed<Arguments>...>;
    std::vector<Tensor> tensors;
    std::string settings;
    (flatten(arguments, tensors, settings), ...);
    std::vector<Tensor> results =
        cache_.call(tensors, std::move(settings), [&](std::span<const Tensor> given) {
          [[maybe_unused]] const Tensor* next = given.data();
          // Braces, so that the arguments are taken in order.
          const std::tuple<Passed<Arguments>...> passed{rebuild(arguments, next)...};
          if constexpr (TensorLike<Result>) {
            return std::vector<Tensor>{std::apply(std::as_const(function_), passed)};
          } else {
            return std::apply(std::as_const(function_), passed);
          }
        });
    if constexpr (TensorLike<Result>) {
      return Tensor(results[0]);
    } else {
      return results;
    }
  }

  // Whether the last call was a replay, and if not, why.
  bool replayed() const { return cache_.replayed(); }
  const std::string& reason() const { return cache_.reason(); }
  const Replayer* plan() const { return cache_.plan(); }

 private:
  template <class T>
  using Passed = std::conditional_t<TensorLike<T>, Tensor, T>;

  template <class T>
  static void flatten(const T& argument, std::vector<Tensor>& tensors, std::string& settings) {
    if constexpr (TensorLike<T>) {
      tensors.push_back(argument);
      settings += 't';
    } else if constexpr (std::same_as<T, std::vector<Tensor>>) {
      tensors.insert(tensors.end(), argument.begin(), argument.end());
      settings += 'v' + std::to_string(argument.size());
    } else {
      static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>,
                    "finegrad::jit takes tensors, vectors of tensors and plain numbers");
      settings += typeid(T).name();
      settings.append(reinterpret_cast<const char*>(&argument), sizeof(T));
    }
  }

  template <class T>
  static Passed<T> rebuild(const T& argument, const Tensor*& next) {
    if constexpr (TensorLike<T>) {
      return *next++;
    } else if constexpr (std::same_as<T, std::vector<Tensor>>) {
      next += argument.size();
      return T(next - argument.size(), next);
    } else {
      return argument;
    }
  }

  F function_;
  PlanCache cache_;
};

template <class F>
Jitted<F> jit(F function) {
  return Jitted<F>(std::move(function));
}

}  // namespace finegrad
