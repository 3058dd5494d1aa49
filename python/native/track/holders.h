// Tells the log when nothing but autograd's saves holds a storage any longer.
#pragma once

#include <map>

#include "native/track/storages.h"

namespace finegrad::python {

class Holders {
 public:
  // A save's tensor. The save owns this, and has one more reference to the tensor itself.
  using Claim = std::shared_ptr<const nb::object>;

  explicit Holders(track::Log& log) : log_(log) {}

  Claim claim(track::Id storage, nb::handle tensor);
  // For each save and unpack, before it is logged. Needs an `Unwatched`.
  void look();

 private:
  struct Watch {
    int64_t since = 0;
    std::vector<std::weak_ptr<const nb::object>> claims;
  };

  // Whether there is reason to look again.
  bool look_at(track::Id storage, const Watch& watch);

  track::Log& log_;
  int64_t looks_ = 0;
  std::unordered_map<track::Id, Watch> watches_;
  std::multimap<int64_t, track::Id> due_;
};

}  // namespace finegrad::python
