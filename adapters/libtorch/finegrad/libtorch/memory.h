// How libtorch's tensors look to finegrad, and finegrad's memory to libtorch.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/variable.h>

#include "finegrad/libtorch/crossing.h"
#include "finegrad/tensor/error.h"

namespace finegrad::libtorch {

// In the order of `DType`.
inline constexpr at::ScalarType kScalarTypes[kDTypeCount] = {at::kBool, at::kInt, at::kLong,
                                                             at::kFloat, at::kDouble};

inline Modes callers_modes() {
  const bool is_double = at::get_default_dtype_as_scalartype() == at::kDouble;
  return {c10::GradMode::is_enabled(), is_double ? DType::Float64 : DType::Float32};
}

// Whether its values are simply those in its memory.
inline bool is_plain(const at::Tensor& x) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kOthers({Key::Python, Key::Functionalize, Key::Negative,
                                         Key::ZeroTensor, Key::Batched, Key::FuncTorchBatched,
                                         Key::FuncTorchGradWrapper});
  return x.layout() == at::kStrided && !x.is_nested() && x.has_storage() &&
         !x.key_set().has_any(kOthers);
}

inline void expect_usable(const at::Tensor& x, size_t position) {
  const auto refuse = [&](std::string_view expected, const auto&... got) {
    fail("libtorch::wrap: expected tensor argument ", position, " to ", expected, ", got ", got...);
  };
  if (!x.is_cpu()) refuse("be on the CPU", x.device(), "; move it with cpu()");
  if (!is_plain(x)) {
    refuse("be a plain strided tensor", "one that is sparse, lazily negated, of a subclass or ",
           "under a transform; pass its to_dense() or clone(), outside any transform");
  }
  if (std::ranges::count(kScalarTypes, x.scalar_type()) == 0) {
    refuse("be bool, int32, int64, float32 or float64", x.scalar_type(), "; convert it with to()");
  }
  if (x.dim() > kMaxRank) refuse("have at most 8 dimensions", x.dim(), "; flatten some");
  if (x._fw_grad(0).defined()) {
    refuse("have no tangent", "one in forward-mode AD, which finegrad lacks; use reverse mode");
  }
}

// Why libtorch would not let a write change the history of `x`; empty if it would.
inline std::string_view why_fixed(const at::Tensor& x) {
  namespace autograd = torch::autograd;
  const autograd::DifferentiableViewMeta* view = autograd::impl::get_view_autograd_meta(x);
  const bool is_view = view != nullptr && view->has_bw_view();
  if (is_view && view->get_creation_meta() != autograd::CreationMeta::DEFAULT) {
    return "a view that was made without gradients, by a custom function or as one of several";
  }
  const bool is_leaf = x.requires_grad() && (is_view ? x._base().is_leaf() : x.is_leaf());
  return is_leaf ? "a leaf that requires a gradient, or a view of one" : "";
}

inline Argument lend(const at::Tensor& x, size_t position) {
  if (!x.defined()) return {};
  expect_usable(x, position);
  const auto dims = [](at::IntArrayRef list) { return Dims(std::span(list.data(), list.size())); };
  const bool is_frozen = x.is_inference() && !c10::InferenceMode::is_enabled();
  return {
      .identity = x.unsafeGetTensorImpl(),
      .owner = std::make_shared<c10::Storage>(x.storage()),
      .data = x.data_ptr(),
      .layout = Layout(dims(x.sizes()), dims(x.strides())),
      .dtype = static_cast<DType>(std::ranges::find(kScalarTypes, x.scalar_type()) - kScalarTypes),
      .requires_grad = x.requires_grad(),
      .has_version = !x.is_inference(),
      .read_only = is_frozen ? "an inference tensor outside InferenceMode" : "",
      .fixed_history = c10::GradMode::is_enabled() ? why_fixed(x) : ""};
}

inline at::IntArrayRef as_array(const Dims& dims) { return {dims.begin(), dims.end()}; }

// A tensor without history, and with a version of its own.
inline at::Tensor tensor_on(c10::Storage storage, at::ScalarType type, const Layout& layout,
                            int64_t offset) {
  at::Tensor x = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(type));
  x.unsafeGetTensorImpl()->set_sizes_and_strides(as_array(layout->sizes), as_array(layout->strides),
                                                 offset);
  return x;
}

// It has an allocator, so that `resize_` can move it to libtorch's own memory.
inline c10::Storage storage_on(Outcome::Block block) {
  using Owner = std::shared_ptr<void>;
  const c10::DeleterFnPtr drop = [](void* owner) { delete static_cast<Owner*>(owner); };
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(block.size * size_of(block.dtype)),
          c10::DataPtr(block.data, new Owner(std::move(block.owner)), drop, c10::kCPU),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

}  // namespace finegrad::libtorch
