// The standard modules, with PyTorch's parameter names and initialisation. To do without a bias,
// assign it an undefined tensor.
#pragma once

#include "finegrad/nn/images.h"
#include "finegrad/nn/module.h"

namespace finegrad::nn {

struct Linear : Module {
  Linear(int64_t in, int64_t out);
  Tensor operator()(const Tensor& x) const;
  void members(Members& add) override;

  Tensor weight;
  Tensor bias;
};

struct Conv2d : Module {
  // `window` is a height and a width, or one number for both.
  Conv2d(int64_t in, int64_t out, const Dims& window, const ConvOptions& options = {});
  Tensor operator()(const Tensor& x) const;
  void members(Members& add) override;

  Tensor weight;
  Tensor bias;

 private:
  ConvOptions options_;
};

struct Embedding : Module {
  Embedding(int64_t count, int64_t features);
  Tensor operator()(const Tensor& indices) const;
  void members(Members& add) override;

  Tensor weight;
};

// Applies its stages in turn. A stage is a module, or any function of one tensor such as `relu`.
// Both count in the names: "0.weight", "2.weight".
class Sequential : public Module {
 public:
  template <class... Stages>
  explicit Sequential(Stages... stages) {
    (append(std::move(stages)), ...);
  }
  Tensor operator()(const Tensor& x) const;
  void members(Members& add) override;

 private:
  struct Stage {
    std::shared_ptr<Module> module;
    std::function<Tensor(const Tensor&)> apply;
  };

  template <class F>
  void append(F stage) {
    if constexpr (std::derived_from<F, Module>) {
      const auto module = std::make_shared<F>(std::move(stage));
      stages_.push_back({module, [own = module.get()](const Tensor& x) { return (*own)(x); }});
    } else {
      stages_.push_back({nullptr, std::move(stage)});
    }
  }

  std::vector<Stage> stages_;
};

}  // namespace finegrad::nn
