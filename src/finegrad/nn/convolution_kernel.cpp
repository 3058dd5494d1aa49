// Calls oneDNN 2 or 3 for float32. It has no float64 on CPUs, so plain loops serve for that.
#include "finegrad/nn/convolution_kernel.h"

#include <omp.h>

#include <dnnl.hpp>
#include <optional>

#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/error.h"
#include "finegrad/tensor/pool.h"

namespace finegrad {
namespace {

using Part = Convolution::Part;
using enum Convolution::Part;
using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

const dnnl::engine& cpu() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

dnnl::memory::dims listed(const Dims& dims) { return {dims.begin(), dims.end()}; }

Desc floats(const Dims& shape, Tag format) {
  return {listed(shape), dnnl::memory::data_type::f32, format};
}

// `hint` is the forward pass's description, which the other two need.
template <class Kind, class... Hint>
typename Kind::primitive_desc describe(const Convolution& c, const Hint&... hint) {
  const auto from = [&](const auto&... arguments) {
#if DNNL_VERSION_MAJOR >= 3
    return typename Kind::primitive_desc(cpu(), arguments..., hint...);
#else
    return typename Kind::primitive_desc(typename Kind::desc(arguments...), cpu(), hint...);
#endif
  };
  const auto after = [&](const auto&... direction) {
    return from(direction..., dnnl::algorithm::convolution_direct,
                floats(c.shapes[kInput], Tag::any), floats(c.shapes[kWeight], Tag::any),
                floats(c.shapes[kOutput], Tag::any), listed(c.stride), listed(c.padding),
                listed(c.padding));
  };
  if constexpr (sizeof...(Hint) == 0) {
    return after(dnnl::prop_kind::forward_training);
  } else {
    return after();
  }
}

// A primitive and, for each part, its argument's number and the format that oneDNN has chosen.
struct Pass {
  dnnl::primitive primitive;
  std::array<int, 3> arguments;
  std::array<Desc, 3> formats;
};

// oneDNN caches the primitives that it has compiled.
Pass prepare(const Convolution& c, Part wanted) {
  const auto forward = describe<dnnl::convolution_forward>(c);
  if (wanted == kInput) {
    const auto pass = describe<dnnl::convolution_backward_data>(c, forward);
    return {dnnl::convolution_backward_data(pass),
            {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST},
            {pass.diff_src_desc(), pass.weights_desc(), pass.diff_dst_desc()}};
  }
  if (wanted == kWeight) {
    const auto pass = describe<dnnl::convolution_backward_weights>(c, forward);
    return {dnnl::convolution_backward_weights(pass),
            {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST},
            {pass.src_desc(), pass.diff_weights_desc(), pass.diff_dst_desc()}};
  }
  return {dnnl::convolution_forward(forward),
          {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST},
          {forward.src_desc(), forward.weights_desc(), forward.dst_desc()}};
}

void run_onednn(const Convolution& c, Part wanted, const std::array<void*, 3>& data) {
  const Pass pass = prepare(c, wanted);
  dnnl::stream stream(cpu());
  std::array<dnnl::memory, 3> plain;
  std::array<dnnl::memory, 3> chosen;
  std::array<std::optional<pool::Buffer>, 3> room;
  std::unordered_map<int, dnnl::memory> arguments;
  for (const Part part : {kInput, kWeight, kOutput}) {
    chosen[part] = plain[part] = dnnl::memory(floats(c.shapes[part], Tag::abcd), cpu(), data[part]);
    if (pass.formats[part] != plain[part].get_desc()) {
      // Only the pool's larger blocks are aligned to a cache line.
      room[part].emplace(std::max(pass.formats[part].get_size(), pool::kSmallLimit + 1));
      chosen[part] = dnnl::memory(pass.formats[part], cpu(), room[part]->data());
      if (part != wanted) {
        dnnl::reorder(plain[part], chosen[part]).execute(stream, plain[part], chosen[part]);
      }
    }
    arguments[pass.arguments[part]] = chosen[part];
  }
  pass.primitive.execute(stream, arguments);
  if (room[wanted]) {
    dnnl::reorder(chosen[wanted], plain[wanted]).execute(stream, chosen[wanted], plain[wanted]);
  }
  stream.wait();
}

// oneDNN takes its thread count from OpenMP, where it belongs to the calling thread.
class ThreadLimit {
 public:
  explicit ThreadLimit(bool threaded) {
    if (!threaded) omp_set_num_threads(1);
  }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

// Calls `f(input, weight, output)` with the offsets of each term that joins three planes.
template <class F>
void for_each_term(const Convolution& c, const F& f) {
  const Dims& in = c.shapes[kInput];
  const Dims& window = c.shapes[kWeight];
  const Dims& out = c.shapes[kOutput];
  for (int64_t y = 0; y < out[2]; ++y) {
    for (int64_t x = 0; x < out[3]; ++x) {
      const int64_t top = y * c.stride[0] - c.padding[0];
      const int64_t left = x * c.stride[1] - c.padding[1];
      for (int64_t i = std::max<int64_t>(0, -top); i < std::min(window[2], in[2] - top); ++i) {
        for (int64_t j = std::max<int64_t>(0, -left); j < std::min(window[3], in[3] - left); ++j) {
          f((top + i) * in[3] + left + j, i * window[3] + j, y * out[3] + x);
        }
      }
    }
  }
}

void run_loops(const Convolution& c, Part wanted, const std::array<void*, 3>& data) {
  const auto plane = [&](Part part, int64_t first, int64_t second) {
    const Dims& shape = c.shapes[part];
    return static_cast<double*>(data[part]) + (first * shape[1] + second) * shape[2] * shape[3];
  };
  for (int64_t sample = 0; sample < c.shapes[kInput][0]; ++sample) {
    for (int64_t to = 0; to < c.shapes[kWeight][0]; ++to) {
      for (int64_t from = 0; from < c.shapes[kWeight][1]; ++from) {
        double* x = plane(kInput, sample, from);
        double* w = plane(kWeight, to, from);
        double* y = plane(kOutput, sample, to);
        for_each_term(c, [&](int64_t i, int64_t k, int64_t o) {
          if (wanted == kOutput) y[o] += x[i] * w[k];
          if (wanted == kInput) x[i] += w[k] * y[o];
          if (wanted == kWeight) w[k] += x[i] * y[o];
        });
      }
    }
  }
}

}  // namespace

int64_t Convolution::work() const {
  int64_t terms = shapes[kOutput][0] * shapes[kOutput][2] * shapes[kOutput][3];
  for (const int64_t size : shapes[kWeight]) terms *= size;
  return (terms + 7) / 8;
}

void Convolution::compute(Part wanted, DType dtype, const std::array<void*, 3>& data) const {
  if (work() == 0) return;
  if (dtype == DType::Float64) return run_loops(*this, wanted, data);
  const ThreadLimit limit(kernels::threads_for(work()) > 1);
  try {
    run_onednn(*this, wanted, data);
  } catch (const dnnl::error& error) {
    fail("conv2d: oneDNN failed on an input of shape ", shapes[kInput], " and a weight of shape ",
         shapes[kWeight], ": ", error.what(), "; check that there is enough memory");
  }
}

}  // namespace finegrad
