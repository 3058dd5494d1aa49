// A row for each tensor, after RFC 4180.
#include <algorithm>

#include "finegrad/track/show/writers.h"

namespace finegrad::track {
namespace {

// A spreadsheet runs a cell that starts like a formula, even a quoted one, unless ' comes first.
std::string cell(std::string_view text) {
  const size_t first = text.find_first_not_of(' ');
  const bool runs = first != std::string_view::npos &&
                    std::string_view("=+-@\t\r\n").find(text[first]) != std::string_view::npos;
  std::string quoted = runs ? "\"'" : "\"";
  for (const char c : valid_utf8(text)) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + "\",";
}

std::string cell(bool is_known, int64_t number) {
  return is_known ? std::to_string(number) + "," : ",";
}

void write_row(const TensorRecord& tensor, const Report& report, Output& out) {
  const bool is_made = !tensor.op.empty(), is_idle = tensor.idle.has_value();
  const Idle idle = tensor.idle.value_or(Idle{});
  const auto reads = std::ranges::count(tensor.accesses, Mode::Read, &Access::mode);
  out << cell(tensor.name) << name_of(tensor.kind) << "," << cell(format_shape(tensor))
      << cell(tensor.dtype) << cell(tensor.device) << tensor.nbytes << "," << cell(tensor.module)
      << cell(tensor.op) << cell(is_made, tensor.started) << cell(is_made, tensor.finished)
      << cell(tensor.freed.has_value(), tensor.freed.value_or(0))
      << (tensor.saved() ? "true," : "false,") << cell(savers(tensor))
      << cell(readers(tensor, report)) << cell(is_idle, idle.from) << cell(is_idle, idle.until)
      << cell(is_idle, idle.length()) << reads << "," << std::ssize(tensor.accesses) - reads
      << "\r\n";
}

}  // namespace

void write_csv(const Report& report, Output& out) {
  out << "name,kind,shape,dtype,device,nbytes,module,op,started_ns,finished_ns,freed_ns,saved,"
         "saved_by,read_by,idle_from_ns,idle_until_ns,idle_ns,reads,writes\r\n";
  for (const TensorRecord& tensor : report.tensors) write_row(tensor, report, out);
}

}  // namespace finegrad::track
