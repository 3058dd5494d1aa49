#include "native/ops/draw.h"

#include <array>

#include "finegrad/kernels/arrays.h"
#include "finegrad/ops/create.h"
#include "finegrad/tensor/pool.h"
#include "finegrad/trace/portable.h"
#include "native/call/plain_fallback.h"
#include "native/call/state.h"

namespace finegrad::python {
namespace {

// PyTorch makes normal numbers in blocks of this many if a tensor is contiguous and holds a block,
// and otherwise one by one.
constexpr int64_t kNormalBlock = 16;
// Larger draws gain nothing from sharing a call.
constexpr int64_t kMostJoined = 1024;
constexpr size_t kMostRoutines = 64;

constexpr std::array kMethods = {"uniform_", "normal_", "exponential_", "bernoulli_", "random_"};

const char* method_of(Law law) { return kMethods.at(static_cast<size_t>(law)); }

nb::tuple parameters_of(const Distribution& of) {
  if (of.law == Law::Integers)
    return nb::make_tuple(static_cast<int64_t>(of.first), static_cast<int64_t>(of.second));
  const bool has_two = of.law == Law::Uniform || of.law == Law::Normal;
  return has_two ? nb::make_tuple(of.first, of.second) : nb::make_tuple(of.first);
}

class Draw final : public Routine {
 public:
  explicit Draw(const Distribution& distribution) : distribution_(distribution) {}

  const Distribution& distribution() const { return distribution_; }
  std::string_view name() const override { return method_of(distribution_.law); }
  bool needs_host() const override { return true; }
  bool has_effects() const override { return true; }

  void run(std::span<const Array> outputs, std::span<const Array> /*inputs*/) const override {
    if (outputs[0].layout->contiguous) return run_in_plan([&] { fill(outputs[0]); });
    fill_lanes(1, {outputs[0]}, 1);
  }

  void run_lanes(int64_t count, std::span<const LaneArray> outputs,
                 std::span<const LaneArray> inputs) const override {
    const int64_t spacing = count > 1 ? joined_spacing(outputs[0].first) : 0;
    if (spacing == 0) return Routine::run_lanes(count, outputs, inputs);
    fill_lanes(count, outputs[0], spacing);
  }

 private:
  void fill(const Array& array) const {
    export_array(array).attr(method_of(distribution_.law))(*parameters_of(distribution_));
  }

  // Draws for all lanes at once, into elements that lie `spacing` apart.
  void fill_lanes(int64_t count, const LaneArray& lanes, int64_t spacing) const {
    const DType dtype = lanes.first.dtype;
    const int64_t size = lanes.first.layout->numel;
    const int64_t lane_bytes = size * spacing * size_of(dtype);
    const pool::Buffer room(count * lane_bytes);
    const Layout all({count * size}, {spacing});
    run_in_plan([&] { fill({room.data(), all.get(), dtype}); });

    const Dims& shape = lanes.first.layout->sizes;
    Dims strides = Layout::contiguous(shape)->strides;
    for (int dim = 0; dim < strides.size(); ++dim) strides[dim] *= spacing;
    const Layout one(shape, strides);
    for (int64_t lane = 0; lane < count; ++lane) {
      const Array values{room.data() + lane * lane_bytes, one.get(), dtype};
      kernels::map(Op::Copy, lanes[lane], {&values, 1});
    }
  }

  // The spacing at which one call gives the numbers of several like this one; 0 if none does.
  int64_t joined_spacing(const Array& lane) const {
    const int64_t size = lane.layout->numel;
    if (size == 0 || size > kMostJoined) return 0;
    const int64_t spacing = distribution_.law == Law::Normal && size < kNormalBlock ? 2 : 1;
    if (distribution_.law == Law::Normal && spacing == 1 && size % kNormalBlock != 0) return 0;
    bool joins = false;
    run_in_plan([&] {
      const nb::object ask = nb::module_::import_("finegrad._call.draws").attr("can_join");
      joins = is_true(ask(method_of(distribution_.law), parameters_of(distribution_),
                          nb::steal(to_python(lane.dtype)), size, spacing));
    });
    return joins ? spacing : 0;
  }

  Distribution distribution_;
};

// Only calls of one routine object are batched.
std::shared_ptr<const Routine> routine_for(const Distribution& distribution) {
  static auto& recent = *new std::vector<std::shared_ptr<const Draw>>;  // the GIL guards it
  const auto found = std::ranges::find(recent, distribution, &Draw::distribution);
  if (found != recent.end()) return *found;
  if (recent.size() == kMostRoutines) recent.clear();
  return recent.emplace_back(std::make_shared<Draw>(distribution));
}

}  // namespace

bool can_draw() { return active != nullptr && !active->imports.placement && !Portable::current(); }

Tensor draw(const Distribution& distribution, const Dims& shape, DType dtype) {
  const Busy busy(*active);  // PyTorch releases the GIL
  const OutputSpec output{shape, dtype};
  return run_routine(routine_for(distribution), {&output, 1}, {})[0];
}

}  // namespace finegrad::python
