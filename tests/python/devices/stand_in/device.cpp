// A PyTorch device whose memory is the host's, for machines without a GPU.
//
// It is as strict as CUDA where that could hide a fault: ops refuse operands on the CPU, it has its
// own random numbers and its own thread for backward passes, new memory holds garbage, and a write
// past the end of an allocation aborts. It counts the times that the host would have had to wait.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <set>
#include <span>

extern "C" {
int64_t stand_in_waits = 0;
}

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr size_t kFence = 64;
constexpr int kGarbage = 0xfb;

// The fallback's own copies are no transfers.
thread_local bool in_fallback = false;

c10::Device device() { return {kType, 0}; }

struct Allocator final : c10::Allocator {
  static void release(void* context) {
    const std::unique_ptr<std::vector<unsigned char>> block(
        static_cast<std::vector<unsigned char>*>(context));
    for (size_t i = 0; i < kFence; ++i) {
      if ((*block)[i] != kGarbage || (*block)[block->size() - 1 - i] != kGarbage) std::abort();
    }
    std::fill(block->begin(), block->end(), kGarbage);
  }

  c10::DataPtr allocate(size_t size) override {
    auto* block = new std::vector<unsigned char>(size + 2 * kFence, kGarbage);
    return {size == 0 ? nullptr : block->data() + kFence, block, release, device()};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};
Allocator allocator;
const c10::AllocatorRegisterer<kType> allocator_registered(&allocator);

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, device()); }

  c10::Device exchangeDevice(c10::Device) const override { return device(); }
  c10::Device getDevice() const override { return device(); }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

at::Generator own_generator = at::detail::createCPUGenerator(1);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
const bool hooks_registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// The same memory as a tensor of the CPU's.
at::Tensor on_cpu(const at::Tensor& x) {
  if (x.is_cpu()) return x;
  at::Tensor alias = at::detail::empty_cpu({0}, x.scalar_type());
  c10::Storage storage(c10::Storage::use_byte_size_t(), x.storage().nbytes(),
                       c10::DataPtr(x.storage().mutable_data(), c10::kCPU));
  alias.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  alias._set_conj(x.is_conj());
  alias._set_neg(x.is_neg());
  return alias;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& x, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat>) {
  if (x.sizes() == sizes) return x;
  x.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t bytes = (x.storage_offset() + x.numel()) * x.itemsize();
  if (bytes <= x.storage().nbytes()) return x;
  c10::DataPtr larger = allocator.allocate(bytes);
  std::copy_n(static_cast<const char*>(x.storage().data()), x.storage().nbytes(),
              static_cast<char*>(larger.get()));
  x.storage().set_data_ptr_noswap(std::move(larger));
  x.storage().set_nbytes(bytes);
  return x;
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  if (to.is_cpu() && !in_fallback) ++stand_in_waits;
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, to.is_cpu() ? to.resize_(from.sizes()) : resize(to, from.sizes(), {}), false);
}

void swap_generators() {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = cpu.get_state();
  cpu.set_state(own_generator.get_state());
  own_generator.set_state(state);
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> waiting = {"aten::_local_scalar_dense", "aten::nonzero",
                                                "aten::equal", "aten::masked_select"};
  const std::string& name = op.schema().name();
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    TORCH_CHECK(!value.toTensor().is_cpu() || value.toTensor().dim() == 0 ||
                    name == "aten::_index_put_impl_",
                name, ": expected all tensors to be on the same device");
  }
  // Its schema does not say that it writes the running statistics, so they would not be copied
  // back.
  if (name == "aten::native_batch_norm") {
    for (c10::IValue& statistic : std::span(stack->end() - 5, 2)) {
      if (statistic.isTensor() && statistic.toTensor().defined())
        statistic = on_cpu(statistic.toTensor());
    }
  }
  stand_in_waits += waiting.count(name);
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  const auto toggle = [&] {
    in_fallback = !in_fallback;
    if (draws) swap_generators();
  };
  toggle();
  const std::shared_ptr<void> undo(nullptr, [&](void*) { toggle(); });
  at::native::cpu_fallback(op, stack);
}

}  // namespace

// Exchanges the states of its generator and the CPU's.
extern "C" void stand_in_swap_generators() { swap_generators(); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>());
}
