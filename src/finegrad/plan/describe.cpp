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
  return out << '(' << matrix.lanes << "; " << matrix.rows << ", " << matrix.columns << ')';
}

void print(std::ostream& out, const Program& program, const LoopStep& step) {
  const Loop& loop = *step.loop;
  out << "loop";
  for (size_t dim = 0; dim < loop.counts.size(); ++dim) {
    out << (dim == 0 ? " " : " x ") << loop.counts[dim]
        << (static_cast<int>(dim) == loop.split ? "*" : "");
  }
  out << ", " << loop.ops.size() << " tile ops:";
  const Address* start = &program.starts[step.starts];
  for (const Stream& stream : loop.streams) {
    out << ' ' << *start++ << '(';
    for (const Axis& axis : stream.outer) out << axis << ", ";
    out << stream.rows << ", " << stream.columns << ')';
  }
}

void print(std::ostream& out, const Program& /*program*/, const ScalarStep& step) {
  out << "scalars, " << step.end - step.begin << " ops";
}

void print(std::ostream& out, const Program& program, const ProductStep& step) {
  const Product& product = *step.product;
  const Address* starts = &program.starts[step.starts];
  out << "product " << product.out.lanes.count << " x [" << product.a.rows.count << ", "
      << product.a.columns.count << "] [" << product.b.rows.count << ", " << product.b.columns.count
      << "]: " << starts[0] << product.out << (product.add ? " += " : " = ") << starts[1]
      << product.a << ' ' << starts[2] << product.b;
}

void print(std::ostream& out, const Program& /*program*/, const CallStep& step) {
  out << "call " << step.lanes << " x " << step.routine->name();
}

}  // namespace

std::string describe(const Program& program) {
  std::ostringstream out;
  out << program.steps.size() << " steps, arena of " << program.arena_bytes << " bytes\n";
  for (const Step& step : program.steps) {
    std::visit([&](const auto& work) { print(out << "  ", program, work); }, step.work);
    out << '\n';
  }
  return out.str();
}

}  // namespace finegrad::plan
