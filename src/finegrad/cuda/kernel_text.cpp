#include "finegrad/cuda/kernel_text.h"

#include <limits>
#include <sstream>

#include "finegrad/cuda/prelude.h"
#include "finegrad/plan/lowering.h"
#include "finegrad/tensor/error.h"

namespace finegrad::cuda {
namespace {

using Landing = Launch::Landing;
using Turns = Launch::Turns;
using Action = plan::ScalarOp::Action;

constexpr int kBaseShift = 40;
// Every GPU takes 4,096 bytes of arguments.
constexpr size_t kMostWords = 512;
constexpr size_t kInterpreterWords = 4;

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

const char* type_of(DType dtype) {
  constexpr const char* kNames[] = {"bool", "int", "Long", "float", "double"};
  return kNames[static_cast<int>(dtype)];
}

std::string number_of(DType dtype) { return join("Number<", type_of(dtype), '>'); }

int64_t packed(const plan::Address& address) {
  return (int64_t{address.base} << kBaseShift) + address.bytes;
}

}  // namespace

// One kernel's body, and the words that it reads. Operand i starts at `s<i>`, a thread's indices
// are `p<dim>` and those of its turn `q<dim>`, and the formula's names are `v<name>`.
class KernelWriter::Text {
 public:
  Text(KernelWriter& writer, const Launch& launch, size_t step)
      : writer_(writer), launch_(launch), nest_(launch.nest), step_(step) {}

  KernelCall write() {
    const int64_t threads = positions_of(nest_.dimensions);
    if (std::max(threads, positions_of(launch_.serial)) > std::numeric_limits<int32_t>::max())
      fail("a step has more than 2^31 elements");
    line("const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;");
    line("if (thread >= ", word(threads), ") return;");
    take_apart("thread", 'p', nest_.dimensions);
    for (size_t i = 0; i < nest_.operands.size(); ++i) declare(i);
    if (launch_.landing == Landing::Unclaim) {
      line(claim(), " = -1;");
    } else if (launch_.landing == Landing::Claim) {
      line("atomicMax(&", claim(), ", int(thread));");
    } else if (launch_.serial.empty()) {
      compute(false);
    } else {
      take_turns();
    }
    if (words_.size() > kMostWords) fail("a step has more operands than a kernel can take");
    return {writer_.intern(words_.size(), body_.str()), threads, std::move(words_)};
  }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    body_ << indent_;
    (body_ << ... << parts) << '\n';
  }

  // Callers take one word in each statement, as C++ leaves the order of arguments open.
  std::string word(int64_t value) {
    words_.push_back(value);
    return join("w.at[", words_.size() - 1, ']');
  }
  std::string table(const int64_t* entries, int64_t count) {
    return join("w.table(", word(writer_.table_start(entries, count)), ')');
  }

  void take_apart(const std::string& position, char index, std::span<const Dimension> dimensions) {
    std::string rest = position;
    for (size_t dim = dimensions.size(); dim-- > 1;) {
      const std::string count = join("unsigned(", word(dimensions[dim].count), ')');
      line("const unsigned ", index, dim, " = ", rest, " % ", count, ';');
      rest += " / " + count;
    }
    if (!dimensions.empty()) line("const unsigned ", index, "0 = ", rest, ';');
  }

  // How far an operand lies from its start along these dimensions.
  std::string distance(size_t operand, char index, std::span<const Dimension> dimensions) {
    std::string sum;
    for (size_t dim = 0; dim < dimensions.size(); ++dim) {
      const Axis& axis = dimensions[dim].axes[operand];
      if (axis.table == nullptr && axis.stride == 0) continue;
      sum += sum.empty() ? "" : " + ";
      sum += axis.table != nullptr
                 ? join(table(axis.table, dimensions[dim].count), '[', index, dim, ']')
                 : join(index, dim, " * ", word(axis.stride));
    }
    return sum.empty() ? "0" : sum;
  }

  void declare(size_t i) {
    const char* type = type_of(nest_.operands[i].dtype);
    line(type, "* const s", i, " = w.address<", type, ">(", word(packed(nest_.operands[i].start)),
         ");");
    line("const Long at", i, " = ", distance(i, 'p', nest_.dimensions), ';');
  }

  std::string offset(size_t i) {
    std::string sum = join("at", i);
    if (const std::string turn = distance(i, 'q', launch_.serial); turn != "0") sum += " + " + turn;
    const Nest::Operand& operand = nest_.operands[i];
    if (operand.shift == kNoId) return sum;
    sum += " + " + element(operand.shift);
    return sum + " * " + word(operand.shift_scale);
  }
  std::string element(size_t i) { return join('s', i, '[', offset(i), ']'); }
  std::string claim() {
    const std::string start = word(packed(launch_.claims));
    return join("w.address<int>(", start, ")[", offset(0), ']');
  }

  std::string combined(const std::string& old, const std::string& value) {
    if (nest_.write == Write::Store) return value;
    const DType dtype = nest_.operands[0].dtype;
    return join(writer_.function(plan::combining_op(nest_.write), dtype), '(', number_of(dtype),
                '(', old, "), ", value, ')');
  }

  void open_loop() {
    const std::string chooser = join('p', launch_.chooser);
    const int64_t turns = positions_of(launch_.serial);
    const int64_t choices =
        launch_.turns == Turns::All ? 1 : nest_.dimensions[launch_.chooser].count;
    if (launch_.turns == Turns::Group) {
      line("const Long* const starts = ", table(launch_.starts, choices + 1), " + ", chooser, ';');
      line("const unsigned first = starts[0], end = starts[1], step = 1;");
    } else {
      const bool in_chunks = launch_.turns == Turns::Chunk;
      line("const unsigned first = ", in_chunks ? chooser : "0", ", end = ", word(turns), ';');
      line("const unsigned step = ", in_chunks ? word(choices) : "1", ';');
    }
    line("#pragma unroll 4");
    line("for (unsigned turn = first; turn < end; turn += step) {");
    indent_ = "    ";
    const bool is_listed = launch_.turns == Turns::Group;
    take_apart(is_listed ? join("unsigned(", table(launch_.order, turns), "[turn])") : "turn", 'q',
               launch_.serial);
  }

  void take_turns() {
    const bool in_register = launch_.landing != Landing::InTurn;
    const bool is_continued = !nest_.starts_afresh && nest_.write != Write::Store;
    if (in_register)
      line(number_of(nest_.operands[0].dtype), " total = ", is_continued ? "s0[at0];" : "0;");
    open_loop();
    compute(in_register);
    indent_ = "  ";
    line('}');
    if (in_register) line("s0[at0] = total.v;");
  }

  void fail_if(const std::string& condition, bool is_index) {
    const std::string status = word(packed(writer_.status_));
    line("if (", condition, ") w.fail(", status, ", ", word(failure_code(step_, is_index)), ");");
  }

  // An index that is out of range gives the first element, so that the run stays within bounds.
  void resolve_index(Id name, const plan::Formula::Term& term) {
    const Bound& bound = writer_.bounds_[term.bound];
    const std::string given = join("Long(v", term.arguments[0], ".v)");
    line("const Long i", name, " = ", given, " + (", given, " < 0 ? ",
         word(bound.wraps ? bound.size : 0), " : 0);");
    line("const bool bad", name, " = Bits64(i", name, ") >= Bits64(", word(bound.size), ");");
    fail_if(join("bad", name), true);
    line("const Number<Long> v", name, " = bad", name, " ? 0 : i", name, " * ", word(bound.stride),
         ';');
  }

  void apply(Id name, const plan::Formula::Term& term) {
    std::string arguments;
    for (const Id argument : term.arguments) {
      if (argument == kNoId) continue;
      const bool is_condition = term.op == Op::Where && arguments.empty();
      arguments += join(arguments.empty() ? "v" : ", v", argument, is_condition ? ".v" : "");
    }
    if (term.kind == Kind::Check) return fail_if("!same_bits(" + arguments + ')', false);
    line("const ", number_of(term.to), " v", name, " = ", writer_.function(term.op, term.to), '(',
         arguments, ");");
  }

  void compute(bool in_register) {
    const plan::Formula& formula = nest_.formula;
    Id name = 0;
    for (size_t i = formula.results.size(); name < formula.inputs; ++i, ++name)
      line("const ", number_of(nest_.operands[i].dtype), " v", name, " = ", element(i), ';');
    for (const plan::Formula::Term& term : formula.terms)
      term.kind == Kind::Index ? resolve_index(name++, term) : apply(name++, term);
    for (size_t i = 1; i < formula.results.size(); ++i)
      line(element(i), " = v", formula.results[i], ".v;");
    if (!formula.results.empty()) land(join('v', formula.results[0]), in_register);
  }

  void land(const std::string& value, bool in_register) {
    if (in_register) {
      const std::string first = nest_.starts_afresh ? "turn == first ? " + value + " : " : "";
      return line("total = ", first, combined("total", value), ';');
    }
    line("auto* const target = &", element(0), ';');
    if (launch_.landing == Landing::Atomic) return line("add_atomically(target, ", value, ".v);");
    if (launch_.landing == Landing::IfClaimed) line("if (", claim(), " != int(thread)) return;");
    line("*target = ", nest_.starts_afresh ? value : combined("*target", value), ".v;");
  }

  KernelWriter& writer_;
  const Launch& launch_;
  const Nest& nest_;
  size_t step_;
  std::ostringstream body_;
  const char* indent_ = "  ";
  std::vector<int64_t> words_ = {0, 0};
};

KernelWriter::KernelWriter(std::span<const Bound> bounds, plan::Address status)
    : bounds_(bounds), status_(status) {
  intern(kSetterWords,
         "  if (threadIdx.x < w.at[1]) ((Long*)w.at[0])[threadIdx.x] = w.at[2 + threadIdx.x];\n");
}

size_t KernelWriter::intern(size_t words, const std::string& body) {
  std::string text = join("(const Words<", words, "> w) {\n", body);
  const auto [entry, is_new] = numbers_.try_emplace(text, kernels_.size());
  if (is_new) kernels_.push_back(std::move(text));
  return entry->second;
}

int64_t KernelWriter::table_start(const int64_t* table, int64_t count) {
  const auto [entry, is_new] = table_starts_.try_emplace({table, count}, std::ssize(tables_));
  if (is_new) tables_.insert(tables_.end(), table, table + count);
  return entry->second;
}

std::string KernelWriter::function(Op op, DType to) {
  if (op == Op::Copy) return join("convert<", type_of(to), '>');
  if (op == Op::Where) return "where";
  ops_.insert(op);
  return join("op_", info(op).name);
}

KernelCall KernelWriter::write(const Launch& launch, size_t step) {
  return Text(*this, launch, step).write();
}

std::string KernelWriter::scalar_statement(const plan::ScalarOp& op) {
  const auto read = [&](int role, DType dtype) {
    return join(number_of(dtype), "(*w.address<", type_of(dtype), ">(op[", role + 1, "]))");
  };
  using enum plan::ScalarOp::Role;
  const std::string x = read(kX, op.from);
  const std::string y = read(kY, op.from);
  const std::string z = read(kZ, op.from);
  const auto action =
      static_cast<Action>(op.code / plan::ScalarOp::code_of(Action{1}, false, kOut));
  std::string value;
  if (action == Action::AddProduct || action == Action::SubProduct) {
    value = join(z, action == Action::AddProduct ? " + " : " - ", x, " * ", y);
  } else if (action == Action::Where) {
    value = join("where(", read(kZ, DType::Bool), ".v, ", x, ", ", y, ')');
  } else if (op.op == Op::Where) {
    value = join("where(", read(kX, DType::Bool), ".v, ", y, ", ", z, ')');
  } else {
    value = join(function(op.op, op.to), '(', x, info(op.op).arity == 2 ? ", " + y : "", ')');
  }
  return join("*w.address<", type_of(op.to), ">(op[1]) = (", value, ").v;");
}

// An op is five words of the tables: its case, then the address for each role.
KernelCall KernelWriter::write(std::span<const plan::ScalarOp> ops) {
  if (interpreter_ == 0) interpreter_ = intern(kInterpreterWords, "");
  const int64_t start = std::ssize(tables_);
  for (const plan::ScalarOp& op : ops) {
    tables_.push_back(
        scalar_cases_.try_emplace(scalar_statement(op), std::ssize(scalar_cases_)).first->second);
    for (size_t role = 0; role < op.bases.size(); ++role)
      tables_.push_back(packed({op.bases[role], op.bytes[role]}));
  }
  return {interpreter_, 1, {0, 0, start, std::ssize(tables_)}};
}

std::string KernelWriter::source() const {
  std::string text = "namespace finegrad {\n" + prelude(ops_);
  for (size_t kernel = 0; kernel < kernels_.size(); ++kernel) {
    text += "\nextern \"C\" __global__ void " + kernel_name(kernel) + kernels_[kernel];
    if (kernel != 0 && kernel == interpreter_) {
      text += "  for (const Long* op = w.table(w.at[2]); op != w.table(w.at[3]); op += 5) {\n";
      text += "    switch (op[0]) {\n";
      for (const auto& [statement, number] : scalar_cases_)
        text += join("      case ", number, ": ", statement, " break;\n");
      text += "    }\n  }\n";
    }
    text += "}\n";
  }
  return text + "}\n";
}

}  // namespace finegrad::cuda
