// Why a call was not replayed, and what its author can do about it.
#pragma once

#include <memory>
#include <string>
#include <utility>

namespace finegrad::python {

struct ReasonText {
  std::string cause;
  std::string remedy;
};

// Null for no reason. Shared, so that reporting a lasting one costs a call nothing.
using Reason = std::shared_ptr<const ReasonText>;

inline constexpr const char* kMoveOut = "Move that out of the decorated function.";

inline Reason because(std::string cause, std::string remedy = {}) {
  return std::make_shared<ReasonText>(ReasonText{std::move(cause), std::move(remedy)});
}

}  // namespace finegrad::python
