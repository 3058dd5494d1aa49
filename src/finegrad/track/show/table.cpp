// The report for a terminal. The user's names come last in a row, where their width shifts nothing.
#include <algorithm>
#include <cmath>
#include <ostream>

#include "finegrad/track/show/show.h"
#include "finegrad/track/show/writers.h"
#include "finegrad/track/units.h"

namespace finegrad::track {
namespace {

constexpr size_t kTensorRows = 15, kPeakRows = 3, kModuleRows = 25, kSlowLines = 8;
constexpr size_t kNameLength = 200, kColumnLength = 32;

bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }

// The controls, and the marks that break a line or reverse what follows them.
bool steers_terminal(char32_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || (c >= 0x2028 && c <= 0x202e) ||
         (c >= 0x2066 && c <= 0x2069);
}

std::string printable(std::string_view raw, size_t length = kNameLength) {
  const std::string text = valid_utf8(raw);
  std::string shown;
  for (auto from = text.begin(); from != text.end(); --length) {
    if (length == 0) return shown + "...";
    const auto until = std::find_if(from + 1, text.end(), starts_character);
    char32_t c = until - from == 1 ? *from : *from & (0x7f >> (until - from));
    for (auto byte = from + 1; byte != until; ++byte) c = c << 6 | (*byte & 0x3f);
    if (steers_terminal(c)) {
      shown += "\\u";
      for (const int shift : {12, 8, 4, 0}) shown += "0123456789abcdef"[c >> shift & 15];
    } else {
      shown.append(from, until);
    }
    from = until;
  }
  return shown;
}

std::string percent(double share) { return std::to_string(std::lround(100 * share)) + "%"; }

std::string percent(int64_t part, int64_t whole) {
  return percent(static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1)));
}

using Row = std::vector<std::string>;

// The first `numbers` columns are aligned to the right.
std::string columns(const std::vector<Row>& rows, size_t numbers) {
  const auto width = [](const std::string& cell) {
    return std::ranges::count_if(cell, starts_character);
  };
  std::vector<ptrdiff_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width(row[i]));
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(i + 1 < row.size() ? widths[i] - width(row[i]) : 0, ' ');
      text += "  " + (i < numbers ? padding + row[i] : row[i] + padding);
    }
    text += '\n';
  }
  return text;
}

std::string more(size_t total, size_t shown) {
  return total > shown ? "  ... and " + std::to_string(total - shown) + " more\n" : "";
}

std::string summary(const Report& report) {
  const auto saved = std::ranges::count_if(report.tensors, &TensorRecord::saved);
  const size_t steps = report.step_ends.size();
  return "Tracked " + (steps > 1 ? std::to_string(steps) + " steps in " : "") +
         format_time(report.duration) + ": " + std::to_string(report.ops.size()) + " ops, " +
         std::to_string(report.tensors.size()) + " tensors, " + std::to_string(saved) +
         " saved for backward\n" +
         (report.truncated ? "Recording stopped at the cap on events: the rest is missing.\n" : "");
}

std::string tensors(const Report& report) {
  std::vector<Row> rows = {{"size", "idle", "kind", "shape", "saved by", "name"}};
  for (const Id id : heaviest_tensors(report, kTensorRows)) {
    const TensorRecord& tensor = report.tensors[id];
    rows.push_back(
        {format_bytes(tensor.nbytes), tensor.idle ? format_time(tensor.idle->length()) : "-",
         std::string(name_of(tensor.kind)), printable(format_shape(tensor), kColumnLength),
         tensor.saved() ? printable(savers(tensor), kColumnLength) : "-", printable(tensor.name)});
  }
  return "\nTensors, largest bytes x idle time first\n" + columns(rows, 2) +
         more(report.tensors.size(), kTensorRows);
}

std::string peak(const Report& report) {
  const Peak& peak = report.peak;
  std::vector<Row> rows;
  const auto add = [&](int64_t bytes, const std::string& what) {
    rows.push_back({format_bytes(bytes), percent(bytes, peak.total()), what});
  };
  const auto bytes_of = [&](Kind kind) { return peak.bytes[static_cast<int>(kind)]; };
  add(peak.saved_bytes, "activations saved for backward");
  add(bytes_of(Kind::Activation) - peak.saved_bytes, "other activations");
  add(bytes_of(Kind::Parameter), "parameters");
  add(bytes_of(Kind::Gradient), "gradients");
  add(bytes_of(Kind::Input), "inputs");
  std::string largest;
  for (size_t i = 0; i < std::min(kPeakRows, peak.tensors.size()); ++i) {
    const TensorRecord& tensor = report.tensors[peak.tensors[i]];
    largest += (i == 0 ? "  largest: " : ", ") + printable(tensor.name, 2 * kColumnLength) + " (" +
               format_bytes(tensor.nbytes) + ")";
  }
  return "\nPeak memory: " + format_bytes(peak.total()) + " on " + printable(report.device) +
         ", at " + format_time(peak.time) + "\n" + columns(rows, 2) +
         (largest.empty() ? "" : largest + "\n");
}

// A module takes at least as long as one within it and comes first, so the longest form a tree.
std::string modules(const Report& report) {
  std::vector<const ModuleTime*> shown;
  for (const ModuleTime& module : report.modules) shown.push_back(&module);
  const auto total = [](const ModuleTime* module) { return module->forward + module->backward; };
  std::ranges::stable_sort(shown, std::greater(), total);
  shown.resize(std::min(shown.size(), kModuleRows));
  std::ranges::sort(shown);

  std::vector<Row> rows = {{"forward", "backward", "share", "module"}};
  for (const ModuleTime* module : shown) {
    const std::string_view path = module->path;
    const std::string indent(2 * std::min<size_t>(std::ranges::count(path, '.') + 1, 8), ' ');
    rows.push_back({format_time(module->forward), format_time(module->backward),
                    percent(total(module), total(shown[0])),
                    path.empty() ? "(all)" : indent + printable(path)});
  }
  return "\nTime by module\n" + columns(rows, 3) + more(report.modules.size(), kModuleRows);
}

std::string slow_lines(const Report& report) {
  // A source in C++ knows no lines, so to say that there are none could be false.
  if (report.slow_lines.empty()) return {};
  std::string text = "\nSlow loops\n";
  for (size_t i = 0; i < std::min(kSlowLines, report.slow_lines.size()); ++i) {
    const SlowLine& slow = report.slow_lines[i];
    text += "  " + printable(slow.line.file, SIZE_MAX) + ":" + std::to_string(slow.line.number) +
            ": " + percent(slow.share) + " of the step, " + slow.finding() + "\n";
    if (!slow.code.empty()) text += "      " + printable(slow.code) + "\n";
    text += "    -> " + printable(slow.advice(), SIZE_MAX) + "\n";
  }
  return text + more(report.slow_lines.size(), kSlowLines);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Report& report) {
  out << summary(report);
  if (report.tensors.empty()) return out;
  return out << tensors(report) << peak(report) << modules(report) << slow_lines(report);
}

}  // namespace finegrad::track
