// The lateral_planes workload by hand. Planes are SIMD lanes, a group of them stays in the L1 cache
// for all its steps, and threads share the groups.
#include <Eigen/Core>
#include <cmath>
#include <cstdint>

namespace {

constexpr int kSide = 12;
constexpr int kCells = kSide * kSide;
constexpr int kLanes = 16;
constexpr int kGroupSize = kLanes * kCells;
constexpr int kSteps = 20;
constexpr float kPull = 0.25F;
constexpr float kGrid = 4096;

// A row for each plane, and a column for each cell.
using Group = Eigen::Array<float, kLanes, kCells>;
using Planes = Eigen::Array<float, kLanes, kCells, Eigen::RowMajor>;

int compare(float a, float b) { return static_cast<int>(a > b) - static_cast<int>(a < b); }

// Each pair of neighbours is compared once, before either changes, so `v` is updated in place. At
// an edge, a cell is its own neighbour.
void step(const Group& field, float rate, Group& v) {
  int from_above[kSide][kLanes] = {};
  int from_left[kLanes] = {};
  for (int y = 0; y < kSide; ++y) {
    for (int x = 0; x < kSide; ++x) {
      const int cell = y * kSide + x;
      const int right = x + 1 < kSide ? cell + 1 : cell;
      const int below = y + 1 < kSide ? cell + kSide : cell;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const float here = v(lane, cell);
        const int to_right = compare(here, v(lane, right));
        const int to_below = compare(here, v(lane, below));
        const int votes = (to_right - from_left[lane]) + (to_below - from_above[x][lane]);
        from_left[lane] = to_right;
        from_above[x][lane] = to_below;
        const float target = field(lane, cell) - kPull * static_cast<float>(votes);
        v(lane, cell) = std::nearbyint((1 - rate) * kGrid * here + rate * kGrid * target) / kGrid;
      }
    }
  }
}

}  // namespace

// `planes` is a multiple of kLanes, as the workload has 32 channels.
extern "C" void lateral_planes_forward(int64_t planes, const float* x, float* out) {
#pragma omp parallel for
  for (int64_t group = 0; group < planes / kLanes; ++group) {
    const Group field = Planes::Map(x + group * kGroupSize);
    Group v = field;
    for (int t = 0; t < kSteps; ++t) step(field, t % 2 == 1 ? 0.5F : 0.25F, v);
    Planes::Map(out + group * kGroupSize) = v;
  }
}

extern "C" void lateral_planes_backward(int64_t planes, const float* out, const float* grad,
                                        float* grad_x) {
#pragma omp parallel for
  for (int64_t group = 0; group < planes / kLanes; ++group) {
    const int64_t at = group * kGroupSize;
    Planes::Map(grad_x + at) = Planes::Map(grad + at) * Planes::Map(out + at).logistic();
  }
}
