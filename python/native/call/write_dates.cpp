#include "native/call/write_dates.h"

#include "finegrad/autograd/view_set.h"
#include "finegrad/tensor/error.h"

namespace finegrad::python {
namespace {

std::optional<uint64_t> date_of(const Storage& storage) {
  const auto* dated = dynamic_cast<const Dated*>(storage.lender.get());
  if (dated == nullptr || dated->views_written != storage.views_written) return std::nullopt;
  return dated->written_at;
}

}  // namespace

void Dated::after_write(Root& root, bool recorded) {
  if (recorded || root.kind == Root::Kind::Unversioned) return;
  written_at = Node::now();
  views_written = root.storage->views_written;
}

void require_certain_gradient(std::span<const Tensor> outputs, std::span<const Tensor> views) {
  if (!has_doubtful_gradient(outputs, views, date_of)) return;
  fail("grad: expected a view whose own gradient is certain, got one whose base was written in ",
       "place after it was taken; take the view after the write, or use a clone of it");
}

}  // namespace finegrad::python
