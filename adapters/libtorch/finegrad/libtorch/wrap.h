// Calls a function of finegrad's tensors on libtorch's, without a copy, as one node of its
// autograd.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <tuple>

#include "finegrad/finegrad.h"
#include "finegrad/libtorch/turns.h"

namespace finegrad::libtorch {

// What `Wrapped` does once it has listed the tensors among its arguments.
std::vector<at::Tensor> call(Turns& turns, std::span<const at::Tensor> arguments,
                             const std::function<Tensors(std::span<const Tensor>)>& body);

// Takes an at::Tensor where `F` takes a Tensor, and a list of them for a vector. Other arguments
// pass as they are. `F` returns a tensor or a vector of them. Copies of this share one `F`, whose
// calls and backward passes take turns.
template <class F>
class Wrapped {
 public:
  explicit Wrapped(F function) : function_(turns_->adopt(std::move(function))) {}

  template <class... Arguments>
  auto operator()(const Arguments&... arguments) const {
    using Result = std::invoke_result_t<F&, const Inner<Arguments>&...>;
    constexpr bool kIsOne = TensorLike<std::remove_cvref_t<Result>>;
    std::vector<at::Tensor> outer;
    (list(arguments, outer), ...);
    std::vector<at::Tensor> results = call(*turns_, outer, [&](std::span<const Tensor> rest) {
      // Braces, so that each argument takes its tensors in order.
      const std::tuple<Inner<Arguments>...> inner{take(arguments, rest)...};
      if constexpr (kIsOne) {
        return Tensors(1, std::apply(*function_, inner));
      } else {
        return Tensors(std::apply(*function_, inner));
      }
    });
    if constexpr (kIsOne) {
      return std::move(results[0]);
    } else {
      return results;
    }
  }

  // For an `F` that `jit` made: whether the last call was a replay, and if not, why.
  bool replayed() const { return reason().empty(); }
  std::string reason() const {
    const Turns::Turn turn(*turns_);
    return function_->reason();
  }

 private:
  template <class T>
  static constexpr bool kIsTensor = std::derived_from<T, at::Tensor>;
  template <class T>
  static constexpr bool kIsList = !kIsTensor<T> && std::is_convertible_v<const T&, at::TensorList>;
  template <class T>
  using Inner =
      std::conditional_t<kIsTensor<T>, Tensor, std::conditional_t<kIsList<T>, Tensors, const T&>>;

  template <class T>
  static void list(const T& argument, std::vector<at::Tensor>& tensors) {
    if constexpr (kIsTensor<T> || kIsList<T>) {
      for (const at::Tensor& x : at::TensorList(argument)) tensors.push_back(x);
    }
  }

  template <class T>
  static Inner<T> take(const T& argument, std::span<const Tensor>& rest) {
    if constexpr (kIsTensor<T> || kIsList<T>) {
      const std::span<const Tensor> own = rest.first(at::TensorList(argument).size());
      rest = rest.subspan(own.size());
      if constexpr (kIsList<T>) {
        return Tensors(own.begin(), own.end());
      } else {
        return own[0];
      }
    } else {
      return argument;
    }
  }

  std::shared_ptr<Turns> turns_ = std::make_shared<Turns>();
  std::shared_ptr<F> function_;
};

// `wrap(f)` runs `f` eagerly, and `wrap(finegrad::jit(f))` replays it.
template <class F>
Wrapped<F> wrap(F function) {
  return Wrapped<F>(std::move(function));
}

}  // namespace finegrad::libtorch
