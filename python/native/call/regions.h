// How a custom Function or a nested decorated call asks to run from recorded paths.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <utility>

namespace finegrad::python {

namespace nb = nanobind;

class RegionRunner {
 public:
  using Body = std::function<nb::object()>;
  virtual ~RegionRunner() = default;

  // What `body` returns, or its like made without running it. `roots` is a tuple from which all
  // that the body reads can be reached.
  virtual nb::object run(const nb::object& roots, const Body& body) = 0;
};

// The regions of one decorated function.
class Regions : public std::enable_shared_from_this<Regions> {
 public:
  enum class Kind : uint8_t { Forward, Backward, Nested };
  virtual ~Regions() = default;

  // For a Function's class, or a function. Null if this call is better off running its code.
  virtual std::shared_ptr<RegionRunner> find(nb::handle owner, Kind kind) = 0;

  // Null where a call may not be replayed.
  static inline constinit thread_local Regions* current = nullptr;

  // Makes some regions, or none, this thread's until the end of a scope.
  class Scope {
   public:
    explicit Scope(std::shared_ptr<Regions> regions)
        : regions_(std::move(regions)), outer_(std::exchange(current, regions_.get())) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { current = outer_; }

   private:
    std::shared_ptr<Regions> regions_;
    Regions* outer_;
  };
};

inline std::shared_ptr<RegionRunner> find_region(nb::handle owner, Regions::Kind kind) {
  return Regions::current == nullptr ? nullptr : Regions::current->find(owner, kind);
}

}  // namespace finegrad::python
