// Chooses how a matrix product runs: by a plain loop, in registers, in packed blocks or in a
// library. An operand whose strides do not suit the choice is copied first.
#include "finegrad/kernels/matmul.h"

#include <algorithm>
#include <optional>

#include "finegrad/kernels/blas.h"
#include "finegrad/kernels/scalar_math.h"
#include "finegrad/kernels/simd/targets.h"
#include "finegrad/kernels/threads.h"
#include "finegrad/tensor/pool.h"

namespace finegrad::kernels {
namespace {

// Counts of multiply-adds. Up to kTiny, copying an operand costs more than SIMD saves; up to kSmall
// the operands stay in the cache; from kLarge on, packing pays. oneDNN spends some 30 ms making
// code on its first call, so it waits for kHuge.
constexpr int64_t kTiny = 64;
constexpr int64_t kSmall = int64_t{1} << 15;
constexpr int64_t kLarge = int64_t{1} << 20;
constexpr int64_t kHuge = int64_t{1} << 23;
// With fewer rows, columns or terms than this, a product is bound by memory.
constexpr int64_t kThin = 16;

Matrix transposed(const Matrix& matrix) {
  return {matrix.data, matrix.column_stride, matrix.row_stride};
}

template <class T>
Matrix from(const Matrix& matrix, int64_t row, int64_t column) {
  T* data = static_cast<T*>(matrix.data) + row * matrix.row_stride + column * matrix.column_stride;
  return {data, matrix.row_stride, matrix.column_stride};
}

template <class T>
Matrix pack(void* to, const Matrix& matrix, int64_t rows, int64_t columns) {
  active.load[static_cast<int>(dtype_of<T>)](to, matrix.data, {rows, matrix.row_stride, nullptr},
                                             {columns, matrix.column_stride, nullptr});
  return {to, columns, 1};
}

template <class T>
pool::Buffer scratch(int64_t count) {
  return pool::Buffer(static_cast<size_t>(count) * sizeof(T));
}

template <class T>
struct Product {
  static constexpr int kDType = static_cast<int>(dtype_of<T>);

  ProductShape shape;
  Matrix out;
  Matrix a;
  Matrix b;
  bool add;

  int64_t work() const { return shape.m * shape.n * shape.k; }
  void run(ProductKernel kernel) const { kernel(shape, out, a, b, add); }

  Product transpose() const {
    return {{shape.n, shape.m, shape.k}, transposed(out), transposed(b), transposed(a), add};
  }

  // Parts of it, cut short at its end.
  Product rows(int64_t begin, int64_t count) const {
    const ProductShape part = {std::min(count, shape.m - begin), shape.n, shape.k};
    return {part, from<T>(out, begin, 0), from<T>(a, begin, 0), b, add};
  }
  Product columns(int64_t begin, int64_t count) const {
    return transpose().rows(begin, count).transpose();
  }
  Product terms(int64_t begin, int64_t count) const {
    const ProductShape part = {shape.m, shape.n, std::min(count, shape.k - begin)};
    return {part, out, from<T>(a, 0, begin), from<T>(b, begin, 0), add || begin > 0};
  }

  Product with_packed_a(const pool::Buffer& buffer) const {
    return {shape, out, pack<T>(buffer.data(), a, shape.m, shape.k), b, add};
  }
  Product with_packed_b(const pool::Buffer& buffer) const {
    return {shape, out, a, pack<T>(buffer.data(), b, shape.k, shape.n), add};
  }
  // Writes the dense matrix at `result` to `out`.
  void deliver(const void* result, Write write) const {
    active.store[static_cast<int>(write)][kDType](out.data, result,
                                                  {shape.m, out.row_stride, nullptr},
                                                  {shape.n, out.column_stride, nullptr});
  }
};

// kTerms is k if that is known.
template <class T, int kTerms = 0>
void plain_loop(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
                bool add) {
  using Number = Wrapping<T>;
  const int64_t k = kTerms != 0 ? kTerms : shape.k;
  for (int64_t i = 0; i < shape.m; ++i) {
    for (int64_t j = 0; j < shape.n; ++j) {
      const auto* row = static_cast<const Number*>(a.data) + i * a.row_stride;
      const auto* column = static_cast<const Number*>(b.data) + j * b.column_stride;
      auto* to = static_cast<Number*>(out.data) + i * out.row_stride + j * out.column_stride;
      Number sum = 0;
#pragma GCC unroll 4
      for (int64_t t = 0; t < k; ++t) sum += row[t * a.column_stride] * column[t * b.row_stride];
      *to = add ? *to + sum : sum;
    }
  }
}

// Calls `f` on parts of the result, one for each thread.
template <class T>
void share(const Product<T>& p, int threads, void (*f)(const Product<T>&)) {
  if (threads == 1) return f(p);
  constexpr int64_t kUnit = 16;
  const bool by_rows = p.shape.m >= p.shape.n || p.shape.m >= 4 * kUnit * threads;
  const int64_t units = ((by_rows ? p.shape.m : p.shape.n) + kUnit - 1) / kUnit;
  parallel_for(units, threads, [&](int64_t begin, int64_t end) {
    const int64_t count = (end - begin) * kUnit;
    f(by_rows ? p.rows(begin * kUnit, count) : p.columns(begin * kUnit, count));
  });
}

// Gives each thread some of the terms, and adds the results in order.
template <class T>
void share_terms(const Product<T>& p, int threads, void (*f)(const Product<T>&)) {
  const int64_t size = p.shape.m * p.shape.n;
  const pool::Buffer buffer = scratch<T>(size * threads);
  T* results = reinterpret_cast<T*>(buffer.data());
  parallel_for(threads, threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = p.shape.k * i / threads;
      Product<T> part = p.terms(first, p.shape.k * (i + 1) / threads - first);
      part.out = {results + i * size, p.shape.n, 1};
      part.add = false;
      f(part);
    }
  });
  for (int64_t i = 0; i < threads; ++i) {
    p.deliver(results + i * size, p.add || i > 0 ? Write::Add : Write::Store);
  }
}

// Needs contiguous rows in `b`. One that exceeds the cache is read a few whole rows at a time,
// which the prefetcher can follow.
template <class T>
void add_rows(const Product<T>& p) {
  const ProductKernel kernel = active_products.by_rows[p.kDType];
  const auto [m, n, k] = p.shape;
  if (k * n <= 16384) return p.run(kernel);
  const int64_t depth = std::max<int64_t>(8, 4096 / n);
  for (int64_t t = 0; t < k; t += depth) p.terms(t, depth).run(kernel);
}

// Needs contiguous columns in `b`. Long dots go in pieces, to limit their rounding errors.
template <class T>
void take_dots(const Product<T>& p) {
  constexpr int64_t kDepth = 16384;
  if (p.a.column_stride != 1) {
    const pool::Buffer buffer = scratch<T>(p.shape.m * p.shape.k);
    return take_dots(p.with_packed_a(buffer));
  }
  const ProductKernel kernel = active_products.by_dots[p.kDType];
  if (p.shape.k <= kDepth) return p.run(kernel);
  for (int64_t t = 0; t < p.shape.k; t += kDepth) p.terms(t, kDepth).run(kernel);
}

// Whether summing across lanes for each result costs less than transposing `b`.
bool suits_dots(const ProductShape& shape, const Matrix& b) {
  return b.row_stride == 1 && shape.k >= 8 && (5 * shape.m <= shape.k || shape.n < 4);
}

// For a product that is small or thin.
template <class T>
void in_registers(const Product<T>& p) {
  const auto [m, n, k] = p.shape;
  if (suits_dots(p.shape, p.b)) return take_dots(p);
  if (p.b.column_stride == 1 && (n >= 4 || k < 16)) return add_rows(p);
  const pool::Buffer buffer = scratch<T>(k * n);
  if (n >= 4 || k < 16) return add_rows(p.with_packed_b(buffer));
  take_dots(p.transpose().with_packed_a(buffer).transpose());
}

// Packs a block of `a` for the second cache, and passes it by strips of `b` that fit the first.
template <class T>
void in_blocks(const Product<T>& whole) {
  constexpr int64_t kHeight = 128;
  const int64_t width = active_products.strip_bytes / int64_t{sizeof(T)};
  const auto [m, n, k] = whole.shape;
  const int64_t depth = std::min<int64_t>(k, 192);
  const pool::Buffer block = scratch<T>(kHeight * depth);
  const pool::Buffer strips = scratch<T>(depth * n);
  for (int64_t t = 0; t < k; t += depth) {
    const Product<T> slab = whole.terms(t, depth);
    for (int64_t i = 0; i < m; i += kHeight) {
      const Product<T> band = slab.rows(i, kHeight).with_packed_a(block);
      for (int64_t j = 0; j < n; j += width) {
        Product<T> p = band.columns(j, width);
        T* strip = reinterpret_cast<T*>(strips.data()) + j * depth;
        p.b = i == 0 ? pack<T>(strip, p.b, p.shape.k, p.shape.n) : Matrix{strip, p.shape.n, 1};
        p.run(active_products.by_rows[p.kDType]);
      }
    }
  }
}

// A copy of a matrix's rows with gaps between them, unless they are no trouble where they lie.
class SpacedRows {
 public:
  SpacedRows(const Matrix& matrix, int64_t rows, int64_t columns, int threads) : matrix_(matrix) {
    if (matrix.column_stride != 1 || matrix.row_stride % kCollidingStride != 0) return;
    const int64_t stride = (columns + 31) / 32 * 32 + 16;
    buffer_.emplace(static_cast<size_t>(rows * stride) * sizeof(float));
    matrix_ = {buffer_->data(), stride, 1};
    parallel_for(rows, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        pack<float>(from<float>(matrix_, row, 0).data, from<float>(matrix, row, 0), 1, columns);
      }
    });
  }

  const Matrix& matrix() const { return matrix_; }

 private:
  // Rows that are a multiple of this apart compete for a few sets of the cache.
  static constexpr int64_t kCollidingStride = 512;

  Matrix matrix_;
  std::optional<pool::Buffer> buffer_;
};

// Where the rows of `b` are contiguous, oneDNN walks down both factors without packing them.
void in_onednn(const Product<float>& p, int threads) {
  const auto [m, n, k] = p.shape;
  if (p.b.column_stride != 1) return onednn_product(p.shape, p.out, p.a, p.b, p.add, threads > 1);
  const SpacedRows a(transposed(p.a), k, m, threads);
  const SpacedRows b(p.b, k, n, threads);
  onednn_product(p.shape, p.out, transposed(a.matrix()), b.matrix(), p.add, threads > 1);
}

void in_eigen(const Product<double>& p) { eigen_product(p.shape, p.out, p.a, p.b, p.add); }

template <class T>
void run_large(const Product<T>& p, int threads) {
  const auto [m, n, k] = p.shape;
  // Eigen chooses its vectors when it is compiled, so wider ones outrun it.
  const bool library_pays =
      std::is_same_v<T, float> ? p.work() >= kHuge : active_products.vector_bytes <= 16;
  if (!library_pays) return share(p, threads, in_blocks<T>);
  if (!has_lines(p.a, m, k)) {
    const pool::Buffer buffer = scratch<T>(m * k);
    return run_large(p.with_packed_a(buffer), threads);
  }
  if (!has_lines(p.b, k, n)) {
    const pool::Buffer buffer = scratch<T>(k * n);
    return run_large(p.with_packed_b(buffer), threads);
  }
  if constexpr (std::is_same_v<T, float>) {
    in_onednn(p, threads);
  } else {
    share(p, threads, in_eigen);
  }
}

// From here on the rows of `out` are contiguous.
template <class T>
void run_oriented(const Product<T>& p) {
  const auto [m, n, k] = p.shape;
  if (p.work() <= kSmall) return in_registers(p);
  const int64_t traffic = m * k + k * n + m * n;
  const int threads = threads_for((p.work() / 8 + traffic) * int64_t{sizeof(T)} / 8);
  if (p.work() >= kLarge && std::min({m, n, k}) >= kThin) return run_large(p, threads);
  // Sharing the terms gives each thread its own rows of `b`, if those are what is contiguous.
  const bool few_results = m * n < kThin * threads || (m < kThin && p.b.column_stride == 1);
  if (threads > 1 && few_results && k >= 4 * kThin * threads) {
    return share_terms(p, threads, in_registers<T>);
  }
  share(p, threads, in_registers<T>);
}

// Whether the transposed product is better: vectors should run along the contiguous side of `out`,
// unless that side is too short to fill one.
template <class T>
bool prefers_transpose(const Product<T>& p) {
  const auto [m, n, k] = p.shape;
  if (m == 1 || n == 1) return m > 1 || (n == 1 && p.b.row_stride != 1);
  if (p.out.column_stride == 1) return n < 4 && m >= kThin && p.a.row_stride == 1;
  return p.out.row_stride == 1 || m > n;
}

template <class T>
void run_real(const Product<T>& given) {
  const Product<T> p = prefers_transpose(given) ? given.transpose() : given;
  const auto [m, n, k] = p.shape;
  if ((p.out.column_stride == 1 || n == 1) && (p.out.row_stride >= n || m == 1)) {
    return run_oriented(p);
  }
  const pool::Buffer result = scratch<T>(m * n);
  run_oriented<T>({p.shape, {result.data(), n, 1}, p.a, p.b, false});
  p.deliver(result.data(), p.add ? Write::Add : Write::Store);
}

// The kernel that can take a small product just as it is, if there is one.
ProductKernel direct_kernel(DType dtype, const ProductShape& shape, const Matrix& out,
                            const Matrix& a, const Matrix& b) {
  if (out.column_stride != 1 && shape.n != 1) return nullptr;
  const int index = static_cast<int>(dtype);
  if (b.column_stride == 1 && shape.n >= 4) return active_products.by_rows[index];
  return a.column_stride == 1 && suits_dots(shape, b) ? active_products.by_dots[index] : nullptr;
}

template <class T>
void multiply(const ProductShape& shape, const Matrix& out, const Matrix& a, const Matrix& b,
              bool add) {
  const int64_t work = shape.m * shape.n * shape.k;
  if constexpr (std::is_floating_point_v<T>) {
    if (work > 0 && work <= kSmall) {
      if (shape.n == 1 && shape.m >= 4) {
        return multiply<T>({1, shape.m, shape.k}, transposed(out), transposed(b), transposed(a),
                           add);
      }
      const ProductKernel kernel = direct_kernel(dtype_of<T>, shape, out, a, b);
      if (kernel != nullptr) return kernel(shape, out, a, b, add);
    }
    if (work > kTiny) return run_real<T>({shape, out, a, b, add});
    if (shape.k == 2) return plain_loop<T, 2>(shape, out, a, b, add);
    if (shape.k == 3) return plain_loop<T, 3>(shape, out, a, b, add);
    if (shape.k == 4) return plain_loop<T, 4>(shape, out, a, b, add);
  } else if (work > kSmall) {
    return share<T>({shape, out, a, b, add}, threads_for(2 * work),
                    [](const Product<T>& part) { part.run(plain_loop<T>); });
  }
  plain_loop<T>(shape, out, a, b, add);
}

}  // namespace

void matmul(DType dtype, const ProductShape& shape, const Matrix& out, const Matrix& a,
            const Matrix& b, bool add) {
  if (dtype == DType::Float32) return multiply<float>(shape, out, a, b, add);
  if (dtype == DType::Float64) return multiply<double>(shape, out, a, b, add);
  if (dtype == DType::Int64) return multiply<int64_t>(shape, out, a, b, add);
  multiply<int32_t>(shape, out, a, b, add);
}

}  // namespace finegrad::kernels
