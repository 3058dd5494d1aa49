// The exceptions that finegrad throws. Each is named for the Python exception it becomes.
#pragma once

#include <sstream>
#include <stdexcept>

namespace finegrad {

// RuntimeError in Python, and the base of the others.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct IndexError : Error {
  using Error::Error;
};
struct ValueError : Error {
  using Error::Error;
};
struct TypeError : Error {
  using Error::Error;
};

// Throws an `E` whose message is the parts, streamed one after another.
template <class E = Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw E(message.str());
}

}  // namespace finegrad
