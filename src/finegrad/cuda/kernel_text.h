// Writes the CUDA C++ of launches. Counts, strides and addresses are arguments and never text, so
// the steps of a loop share a few kernels, and so do plans for other sizes.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "finegrad/cuda/nest.h"

namespace finegrad::cuda {

// The words that whoever launches a kernel fills in: where the bases and the tables are.
inline constexpr size_t kBasesWord = 0;
inline constexpr size_t kTablesWord = 1;
// Kernel 0 copies its words from the third on into the table of bases. The second is their count.
inline constexpr size_t kSetterWords = 128;

// A launch as the driver takes it.
struct KernelCall {
  size_t kernel;
  int64_t threads;
  std::vector<int64_t> words;
};

inline std::string kernel_name(size_t kernel) { return "finegrad_" + std::to_string(kernel); }

// A failure is noted as twice the number of its step, counted from 1, and 1 more for an index.
constexpr int64_t failure_code(size_t step, bool is_index) {
  return 2 * (static_cast<int64_t>(step) + 1) + (is_index ? 1 : 0);
}

class KernelWriter {
 public:
  // Kernels note their failures in the int64 at `status`.
  KernelWriter(std::span<const Bound> bounds, plan::Address status);

  KernelCall write(const Launch& launch, size_t step);
  // One thread interprets these.
  KernelCall write(std::span<const plan::ScalarOp> ops);

  std::string source() const;
  size_t kernel_count() const { return kernels_.size(); }
  std::vector<int64_t> take_tables() { return std::move(tables_); }

 private:
  class Text;

  size_t intern(size_t words, const std::string& body);
  int64_t table_start(const int64_t* table, int64_t count);
  // The name of the op's function, which the source will then have.
  std::string function(Op op, DType to);
  std::string scalar_statement(const plan::ScalarOp& op);

  std::span<const Bound> bounds_;
  plan::Address status_;
  std::vector<std::string> kernels_;  // each from its parameter on
  std::unordered_map<std::string, size_t> numbers_;
  std::set<Op> ops_;
  std::vector<int64_t> tables_;
  std::map<std::pair<const int64_t*, int64_t>, int64_t> table_starts_;
  std::map<std::string, int64_t> scalar_cases_;
  size_t interpreter_ = 0;  // 0 until there is one
};

}  // namespace finegrad::cuda
