#include "finegrad/cuda/loaded_program.h"

#include <algorithm>

namespace finegrad::cuda {

LoadedProgram::LoadedProgram(Device& device, const Translation& translation,
                             const Device::Compile& compile, Memory memory, Stream stream)
    : device_(device), memory_(memory), stream_(stream) {
  const Device::Scope scope(device);
  const std::vector<Kernel> kernels =
      device.load(translation.source, translation.kernel_count, compile);
  setter_ = kernels[0];
  for (const Translation::Piece& piece : translation.pieces) {
    const auto* launches = std::get_if<Translation::Launches>(&piece);
    const auto launch_all = [&](Stream captured) {
      for (KernelCall call : *launches) {
        call.words[kBasesWord] = memory.table;
        call.words[kTablesWord] = memory.constants + translation.tables_start;
        device.launch(kernels[call.kernel], call.threads, call.words, captured);
      }
    };
    graphs_.push_back(launches != nullptr ? device.capture(launch_all) : nullptr);
  }
}

// The table is filled for each piece, as another thread may run the program between two of them.
void LoadedProgram::launch(size_t piece, std::span<const int64_t> bases) const {
  const Device::Scope scope(device_);
  constexpr size_t kRoom = kSetterWords - 2;
  for (size_t first = 0; first < bases.size(); first += kRoom) {
    const auto part = bases.subspan(first, std::min(kRoom, bases.size() - first));
    std::array<int64_t, kSetterWords> words = {memory_.table + 8 * static_cast<int64_t>(first),
                                               std::ssize(part)};
    std::ranges::copy(part, words.begin() + 2);
    device_.launch(setter_, std::ssize(part), words, stream_);
  }
  device_.launch(graphs_[piece], stream_);
}

}  // namespace finegrad::cuda
