#include "native/track/holders.h"

namespace finegrad::python {
namespace {

// A storage that stays held is looked at ever less often, and so found free an eighth late at most.
constexpr int64_t kPatience = 8;

// While C++ shares a tensor or a storage, it also has a reference to its Python object.
bool is_only_claimed(const std::map<PyObject*, Py_ssize_t>& claims_by_tensor) {
  for (const auto& [tensor, claims] : claims_by_tensor) {
    if (Py_REFCNT(tensor) != 2 * claims) return false;
  }
  const nb::object storage =
      call_method(claims_by_tensor.begin()->first, FINEGRAD_NAME("untyped_storage"));
  const nb::object address = nb::getattr(storage, FINEGRAD_NAME("_cdata"));
  return Py_REFCNT(storage.ptr()) == 2 &&
         int_of(FINEGRAD_TRACK_HELPER("use_count")(address)) == std::ssize(claims_by_tensor) + 1;
}

}  // namespace

Holders::Claim Holders::claim(track::Id storage, nb::handle tensor) {
  Claim claim = std::make_shared<const nb::object>(nb::borrow(tensor));
  const auto [watch, is_new] = watches_.try_emplace(storage, Watch{looks_, {}});
  watch->second.claims.push_back(claim);
  if (is_new) due_.emplace(looks_ + 1, storage);
  return claim;
}

void Holders::look() {
  ++looks_;
  while (!due_.empty() && due_.begin()->first <= looks_) {
    const track::Id storage = due_.extract(due_.begin()).mapped();
    // Calling Python lets other threads in, which may add claims.
    auto watch = watches_.extract(storage);
    if (!watch || !look_at(storage, watch.mapped())) continue;
    due_.emplace(looks_ + 1 + (looks_ - watch.mapped().since) / kPatience, storage);
    watches_.insert(std::move(watch));
  }
}

bool Holders::look_at(track::Id storage, const Watch& watch) {
  std::vector<Claim> alive;
  std::map<PyObject*, Py_ssize_t> claims_by_tensor;
  for (const auto& weak : watch.claims) {
    if (Claim claim = weak.lock()) ++claims_by_tensor[alive.emplace_back(std::move(claim))->ptr()];
  }
  if (alive.empty()) return false;
  if (!is_only_claimed(claims_by_tensor)) return true;
  if (is_true(FINEGRAD_TRACK_HELPER("could_leave")(*alive[0]))) log_.let_go(storage);
  return false;
}

}  // namespace finegrad::python
