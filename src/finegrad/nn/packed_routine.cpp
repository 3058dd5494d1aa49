#include "finegrad/nn/packed_routine.h"

#include "finegrad/kernels/arrays.h"
#include "finegrad/tensor/pool_vector.h"

namespace finegrad {

void PackedRoutine::run(std::span<const Array> outputs, std::span<const Array> inputs) const {
  const auto is_packed = [](const Array& array) { return array.layout->contiguous; };
  if (fills_outputs() && std::ranges::all_of(outputs, is_packed) &&
      std::ranges::all_of(inputs, is_packed)) {
    return run_packed(outputs, inputs);
  }
  PoolVector<std::pair<Ref<Storage>, Layout>> copies;
  PoolVector<Array> packed;
  const auto pack = [&](const Array& array) {
    packed.push_back(array);
    if (array.layout->contiguous) return false;
    copies.emplace_back(Storage::allocate(array.dtype, array.layout->numel),
                        Layout::contiguous(array.layout->sizes));
    packed.back() = {copies.back().first->data, copies.back().second.get(), array.dtype};
    return true;
  };
  for (const Array& output : outputs) {
    pack(output);
    if (fills_outputs()) continue;
    std::fill_n(packed.back().data, output.layout->numel * size_of(output.dtype), std::byte{});
  }
  for (const Array& input : inputs) {
    if (pack(input)) kernels::map(Op::Copy, packed.back(), {&input, 1});
  }
  const std::span<const Array> all = packed;
  run_packed(all.first(outputs.size()), all.last(inputs.size()));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].layout->contiguous) kernels::map(Op::Copy, outputs[i], all.subspan(i, 1));
  }
}

}  // namespace finegrad
