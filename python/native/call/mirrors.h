// Leaves whose elements overlap. Each element needs a gradient of its own, so such a leaf is a copy
// that mirrors its original: it follows writes to that, and leaves writes to itself to PyTorch.
#pragma once

#include <optional>
#include <vector>

#include "finegrad/autograd/grad.h"
#include "native/call/write_dates.h"

namespace finegrad::python {

// `make_leaf`, with a mirror for a copy. Writes to its memory are dated.
Tensor make_mirrored_leaf(const Tensor& x, std::shared_ptr<Leaf> leaf = std::make_shared<Leaf>());

struct Mirror;

// The lender of a storage that may have mirrors.
struct Mirrored : Dated {
  std::vector<Mirror*> mirrors;
  bool is_on_host = false;  // in a call that has a device, PyTorch would keep it on the CPU

  void after_write(Root& root, bool recorded) override;
  void refresh() const;
};

// The lender of a mirror's storage.
struct Mirror final : Mirrored {
  Tensor original;  // without history
  Storage* copy;
  Layout layout;  // of the copy

  Mirror(Tensor from, const Tensor& to);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror() override;
  void before_write(Root& root, bool recorded) override;

  // The same elements as a view of the copy has, as a view of the original if there is one.
  std::optional<Tensor> in_original(const Tensor& view) const;
};

inline const Mirror* mirror_of(const Storage& storage) {
  return dynamic_cast<const Mirror*>(storage.lender.get());
}

}  // namespace finegrad::python
