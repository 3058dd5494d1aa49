// Compares a program's first run on a device with one on the host: its outputs, the values that it
// keeps for the backward pass, and whether its checks hold.
#include <cmath>

#include "finegrad/plan/compile.h"
#include "native/cuda/device_program.h"

namespace finegrad::python {
namespace {

// Sums over many values, since one that is a difference of near-equal terms is mostly rounding.
class Difference {
 public:
  void add(const std::byte* got, const std::byte* expected, DType dtype, int64_t size,
           int64_t pitch = 1) {
    with_type(dtype, [&]<class T>(T) {
      for (int64_t i = 0; i < size; ++i)
        add(reinterpret_cast<const T*>(got)[i * pitch],
            reinterpret_cast<const T*>(expected)[i * pitch]);
    });
  }

  void require_below(double tolerance, const std::string& what) const {
    if (unequal_ > 0) fail(what, " differs from the host's in ", unequal_, " elements");
    const double relative = std::sqrt(error_) / (std::sqrt(size_) + kSmallNorm);
    if (relative > tolerance) fail(what, " differs from the host's by ", relative, " of its norm");
  }

 private:
  static constexpr double kSmallNorm = 0.1;

  template <class T>
  void add(T got, T expected) {
    if constexpr (std::is_floating_point_v<T>) {
      if (std::isfinite(got) && std::isfinite(expected)) {
        error_ += std::pow(static_cast<double>(got) - expected, 2);
        size_ += std::pow(static_cast<double>(expected), 2);
        return;
      }
      if (std::isnan(got) && std::isnan(expected)) return;
    }
    unequal_ += got == expected ? 0 : 1;
  }

  double error_ = 0, size_ = 0;
  int64_t unequal_ = 0;
};

}  // namespace

ProgramRun run_on_host(const plan::Program& program, std::span<Storage* const> inputs) {
  fetch(inputs);
  std::vector<std::byte*> bases;
  for (const Storage* input : inputs) bases.push_back(input->data);
  return {program, bases, {}};
}

void compare_with_host(const plan::Program& program, std::span<Storage* const> inputs,
                       const DeviceRun& run) {
  const ProgramRun host = run_on_host(program, inputs);
  if (host.miss.has_value() != run.miss.has_value())
    fail("only on the ", run.miss ? "device, " : "host, ",
         (run.miss ? run.miss : host.miss)->reason);
  if (host.miss) return;

  nb::list tensors;
  for (const nb::object& output : run.outputs) tensors.append(output);
  if (!program.kept.empty()) tensors.append(run.arena);
  const nb::object copies = devices("download")(tensors);
  const auto data = [&](size_t i, DType dtype, int64_t size) {
    const std::optional<Memory> memory = memory_of(nb::object(copies[i]).ptr());
    if (!memory || memory->dtype != dtype || memory->layout->numel < size)
      fail("a result has another size or dtype than the host's");
    return memory->data;
  };
  const bool has_singles =
      std::ranges::any_of(program.source->trace.buffers,
                          [](const TraceBuffer& of) { return of.dtype == DType::Float32; });
  const bool convolves = std::ranges::any_of(program.source->trace.routines, [](const auto& of) {
    return of->name().find("conv") != std::string_view::npos;
  });
  const auto tolerance = nb::cast<double>(devices("tolerance")(has_singles, convolves));
  for (size_t i = 0; i < host.outputs.size(); ++i) {
    const Storage& expected = *host.outputs[i];
    Difference difference;
    difference.add(data(i, expected.dtype, expected.size), expected.data, expected.dtype,
                   expected.size);
    difference.require_below(tolerance, "result " + std::to_string(i));
  }
  if (program.kept.empty()) return;
  const std::byte* arena = data(host.outputs.size(), DType::Bool, program.arena_bytes);
  Difference difference;
  for (size_t i = 0; i < program.kept.size(); ++i) {
    const TraceBuffer& kept = program.source->trace.buffers[program.source->request.kept[i]];
    const int64_t start = program.kept[i].offset * size_of(kept.dtype);
    difference.add(arena + start, host.arena->data + start, kept.dtype, kept.size,
                   program.kept[i].pitch);
  }
  difference.require_below(tolerance, "what it keeps for the backward pass");
}

}  // namespace finegrad::python
