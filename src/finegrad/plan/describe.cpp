#include <sstream>

#include "finegrad/plan/program.h"

namespace finegrad::plan {
namespace {

std::ostream& operator<<(std::ostream& out, const Axis& axis) {
  return axis.table != nullptr ? out << "table" : out << axis.stride;
}

std::ostream& operator<<(std::ostream& out, const Address& address) {
  if (address.base >= kFirstInput) return out << "base" << address.base << '+' << address.bytes;
  return out << (address.base == kArena ? "arena+" : "constants+") << address.bytes;
}

std::ostream& operator<<(std::ostream& out, const MatrixStream& matrix) {
  return out << matrix.start << '(' << matrix.lanes << "; " << matrix.rows << ", " << matrix.columns
             << ')';
}

void print(std::ostream& out, const LoopStep& step) {
  out << "loop";
  for (size_t dim = 0; dim < step.counts.size(); ++dim) {
    out << (dim == 0 ? " " : " x ") << step.counts[dim]
        << (static_cast<int>(dim) == step.split ? "*" : "");
  }
  out << ", " << step.ops.size() << " tile ops:";
  for (const Stream& stream : step.streams) {
    out << ' ' << stream.start << '(';
    for (const Axis& axis : stream.outer) out << axis << ", ";
    out << stream.rows << ", " << stream.columns << ')';
  }
}

void print(std::ostream& out, const ScalarStep& step) {
  out << "scalars, " << step.ops.size() << " ops";
}

void print(std::ostream& out, const ProductStep& step) {
  out << "product " << step.out.lanes.count << " x [" << step.a.rows.count << ", "
      << step.a.columns.count << "] [" << step.b.rows.count << ", " << step.b.columns.count
      << "]: " << step.out << (step.add ? " += " : " = ") << step.a << ' ' << step.b;
}

void print(std::ostream& out, const CallStep& step) {
  out << "call " << step.lanes << " x " << step.routine->name();
}

}  // namespace

std::string describe(const Program& program) {
  std::ostringstream out;
  out << program.steps.size() << " steps, arena of " << program.arena_bytes << " bytes\n";
  for (const Step& step : program.steps) {
    std::visit([&](const auto& work) { print(out << "  ", work); }, step.work);
    out << '\n';
  }
  return out.str();
}

}  // namespace finegrad::plan
