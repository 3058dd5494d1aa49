#include "finegrad/libtorch/imports.h"

#include <unordered_map>

#include "finegrad/autograd/grad.h"
#include "finegrad/ops/create.h"
#include "finegrad/ops/elementwise.h"
#include "finegrad/tensor/error.h"

namespace finegrad::libtorch {
namespace {

using Import = Imports::Import;

// Exact, because the columns of one matrix lie among each other and share nothing.
bool share_bytes(const Array& a, const Array& b) {
  if (a.layout->numel == 0 || b.layout->numel == 0 || !a.overlaps(b)) return false;
  const std::byte* first = std::max(a.data, b.data);
  std::vector<bool> taken(std::min(a.end(), b.end()) - first);
  const auto for_each_byte = [&](const Array& x, const auto& f) {
    const int64_t width = size_of(x.dtype);
    for_each_offset(x.layout->sizes, x.layout->strides, 0, [&](int64_t offset) {
      const int64_t start = x.data - first + offset * width;
      const int64_t end = std::min<int64_t>(start + width, std::ssize(taken));
      for (int64_t i = std::max<int64_t>(start, 0); i < end; ++i) f(i);
    });
  };
  bool meet = false;
  for_each_byte(a, [&](int64_t i) { taken[i] = true; });
  for_each_byte(b, [&](int64_t i) { meet = meet || taken[i]; });
  return meet;
}

class Loan final : public Lender {
 public:
  Loan(const Argument& argument, size_t position, std::weak_ptr<std::vector<Import>> imports)
      : argument_(argument), position_(position), imports_(std::move(imports)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() override { Turns::drop_afterwards(std::move(argument_.owner)); }

  void before_write(Root& /*root*/, bool recorded) override {
    const auto imports = imports_.lock();
    if (!imports) refuse("whose call has ended");
    if (recorded && !argument_.fixed_history.empty()) refuse(argument_.fixed_history);
    if (is_writable_) return;
    if (!argument_.read_only.empty()) refuse(argument_.read_only);
    if (argument_.layout->may_overlap()) refuse("whose elements overlap");
    for (const Import& other : *imports) {
      if (other.position == position_ || !share_bytes(array(), memory_of(other))) continue;
      refuse("which shares elements with another argument");
    }
    is_writable_ = true;
  }

 private:
  Array array() const {
    return {static_cast<std::byte*>(argument_.data), argument_.layout.get(), argument_.dtype};
  }
  // Also of one that is a copy.
  static Array memory_of(const Import& import) {
    return static_cast<const Loan&>(*import.value.storage().lender).array();
  }
  [[noreturn]] void refuse(std::string_view what) const {
    fail(
        "libtorch::wrap: expected a write to a tensor that may change in place, got one to tensor ",
        "argument ", position_, ", ", what, "; write to a clone of it");
  }

  Argument argument_;
  size_t position_;
  std::weak_ptr<std::vector<Import>> imports_;
  bool is_writable_ = false;
};

}  // namespace

Imports::Imports(std::span<const Argument> arguments, bool records) {
  std::unordered_map<const void*, size_t> known;
  for (const Argument& argument : arguments) {
    const size_t position = import_of_.size();
    std::optional<size_t>& index = import_of_.emplace_back();
    if (argument.identity == nullptr) continue;
    index = known.try_emplace(argument.identity, imports_->size()).first->second;
    if (*index < imports_->size()) continue;

    Tensor value = borrow(argument.data, argument.layout, argument.dtype, nullptr);
    const bool overlaps = argument.layout->may_overlap();
    const bool is_copy = overlaps && argument.requires_grad && records;
    if (is_copy) value = clone(value);
    value.storage().lender = std::make_unique<Loan>(argument, position, imports_);
    if (argument.requires_grad && overlaps == is_copy) {
      auto leaf = std::make_shared<Leaf>();
      leaf->has_history = true;  // the loan decides whether it may be written
      value = make_leaf(value, std::move(leaf));
    }
    Ref<Node> leaf = value.root().node;
    imports_->push_back({position, std::move(value), std::move(leaf), is_copy});
  }
}

Tensors Imports::tensors() const {
  Tensors tensors;
  for (const auto& index : import_of_) tensors.push_back(index ? all()[*index].value : Tensor());
  return tensors;
}

}  // namespace finegrad::libtorch
