// How the engine tells a tracker what it does to tensors. With none, each hook is one test.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "finegrad/tensor/view.h"

namespace finegrad {

struct Node;
namespace plan {
struct Program;
}

// A program that has run to its end.
struct ObservedRun {
  const plan::Program& program;
  std::span<std::byte* const> inputs;
  Storage& arena;
  std::span<const Ref<Storage>> outputs;
  std::span<const int64_t> times;  // on the steady clock: before the first step, and after each
};

// Scopes nest. The outermost op gives its name to all that happens in it, and a node's backward is
// such an op.
class Observer {
 public:
  enum class Pass : uint8_t { Backward, Optimizer };
  enum class Touch : uint8_t {
    Read,
    Write,   // makes the storage, unless that has been seen before
    Update,  // writes to a storage that may be older than the observer
    Offer,   // the next program may take it as an input
  };

  virtual void begin(std::string_view op) = 0;
  virtual void begin(Pass pass) = 0;
  // `incoming` is the node's gradient, if it has one buffer.
  virtual void begin(Node& node, Storage* incoming) = 0;
  virtual void end() noexcept = 0;

  virtual void touch(const View& view, Touch how) = 0;
  // The op fills the node's saved values afterwards.
  virtual void made(Node& node) = 0;
  virtual void ran(const ObservedRun& run) = 0;

 protected:
  ~Observer() = default;
};

// An observer hears of a storage's death through a lender of its own. A lender that takes the place
// of that one derives from this too, and keeps it.
struct Successor {
  virtual ~Successor() = default;
  std::unique_ptr<Lender> earlier;
};

// Null unless this thread is being tracked.
extern constinit thread_local Observer* observer;

// One scope of the observer's, if there is one.
class Observed {
 public:
  template <class... Subject>
  [[gnu::always_inline]] explicit Observed(Subject&&... subject) : observer_(observer) {
    if (observer_ != nullptr) [[unlikely]]
      observer_->begin(std::forward<Subject>(subject)...);
  }
  Observed(const Observed&) = delete;
  Observed& operator=(const Observed&) = delete;
  [[gnu::always_inline]] ~Observed() {
    if (observer_ != nullptr) [[unlikely]]
      observer_->end();
  }

  [[gnu::always_inline]] explicit operator bool() const {
    return __builtin_expect(observer_ != nullptr ? 1 : 0, 0) != 0;
  }

  // These need an observer. They take views, tensors or lists of them, and skip what is undefined.
  template <class... Operands>
  void reads(const Operands&... operands) const {
    (touch(operands, Observer::Touch::Read), ...);
  }
  template <class... Operands>
  void writes(const Operands&... operands) const {
    (touch(operands, Observer::Touch::Write), ...);
  }
  template <class Results, class... Operands>
  void notes(const Results& results, const Operands&... operands) const {
    reads(operands...);
    writes(results);
  }
  template <class Operand>
  [[gnu::cold]] void touch(const Operand& operand, Observer::Touch how) const {
    if constexpr (requires { operand.begin(); }) {
      for (const auto& each : operand) touch(each, how);
    } else if constexpr (requires { operand.defined(); }) {
      if (operand.defined()) observer_->touch(operand.view(), how);
    } else if (operand.storage != nullptr) {
      observer_->touch(operand, how);
    }
  }

 private:
  Observer* observer_;
};

// Hides the inner workings of something that is reported as a whole.
class Unobserved {
 public:
  Unobserved() : paused_(std::exchange(observer, nullptr)) {}
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;
  ~Unobserved() { observer = paused_; }

 private:
  Observer* paused_;
};

}  // namespace finegrad
