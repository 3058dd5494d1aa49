// Modules: structs that name their tensors, so that those can be trained, saved and replayed.
#pragma once

#include "finegrad/io/named_tensors.h"
#include "finegrad/jit/jit.h"
#include "finegrad/ops/function.h"

namespace finegrad {
namespace nn {

class Module;

// Collects what a module names. An undefined tensor is left out.
class Members {
 public:
  void operator()(const std::string& name, Tensor& tensor);
  void operator()(const std::string& name, Module& child);

 private:
  friend class Module;
  friend class Substitution;
  explicit Members(const Module& module);

  struct Entry {
    std::string name;
    Tensor* member;
    size_t parameter;  // tied members have the same one
  };
  std::string prefix_;
  std::vector<Entry> entries_;
  Tensors parameters_;
};

// A copy of a module shares its tensors, which is how to tie weights.
class Module {
 public:
  virtual ~Module() = default;

  // Each tensor once, in the order named.
  Tensors parameters() const;
  // Under PyTorch's names, such as "encoder.0.weight". A tied tensor is there under each of its.
  NamedTensors state_dict() const;
  // Writes `state` into the parameters, converting between floating-point dtypes. If a name is
  // missing or unknown, or a value does not fit, it throws and changes nothing.
  void load_state_dict(const NamedTensors& state);

 private:
  friend class Members;
  // Calls `add(name, member)` for each tensor and each child module, and does nothing else.
  virtual void members(Members& add) = 0;
};

// A line for each parameter, and the total.
std::ostream& operator<<(std::ostream& out, const Module& module);

// For finegrad's own layers: a module uses other tensors as its parameters until a scope ends.
class Substitution {
 public:
  Substitution(Module& module, const Tensors& parameters);
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution();

 private:
  Members own_;
};

// What `jit(module, f)` returns.
template <class F>
class JittedModule {
  struct Body {
    Module* module;
    F function;

    template <class... Arguments>
    auto operator()(const Tensors& parameters, const Arguments&... arguments) const {
      const Substitution scope(*module, parameters);
      return function(arguments...);
    }
  };

 public:
  JittedModule(Module& module, F function)
      : module_(&module), jitted_(Body{&module, std::move(function)}) {}

  template <class... Arguments>
  auto operator()(const Arguments&... arguments) {
    return jitted_(module_->parameters(), arguments...);
  }
  bool replayed() const { return jitted_.replayed(); }
  const std::string& reason() const { return jitted_.reason(); }

 private:
  Module* module_;
  Jitted<Body> jitted_;
};

}  // namespace nn

// `jit` for a function that refers to `module`, whose parameters then count as arguments. The
// module must outlive the result, and nothing in it but its parameters may change.
template <class F>
nn::JittedModule<F> jit(nn::Module& module, F function) {
  return {module, std::move(function)};
}

}  // namespace finegrad
