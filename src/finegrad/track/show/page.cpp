// The report as one page: the files of page/, around the data that page/data.js reads.
#include <cmath>
#include <unordered_map>

#include "finegrad/track/show/writers.h"

namespace finegrad::track {
namespace {

constexpr std::string_view kPage =
#include "track_page.inc"
    ;
constexpr std::string_view kPlaceOfData = "{{data}}";

// Every value is a number or a list. A text is its place in `texts`, and what is unknown is -1.
class PageData {
 public:
  PageData(const Report& report, Output& out) : report_(report), out_(out) {}

  void write() {
    const Peak& peak = report_.peak;
    out_ << R"({"summary":)";
    row({report_.duration, report_.truncated, text(report_.device), peak.time, peak.saved_bytes,
         peak.bytes[0], peak.bytes[1], peak.bytes[2], peak.bytes[3]});
    list("ops", report_.ops, [&](const OpRecord& op) {
      row({text(op.name), text(op.module), static_cast<int>(op.phase), op.start,
           op.end - op.start});
    });
    list("tensors", report_.tensors, [&](const TensorRecord& tensor) { write_tensor(tensor); });
    list("accesses", report_.tensors, [&](const TensorRecord& tensor) { write_accesses(tensor); });
    list("memory", memory_curve(report_), [&](const MemoryPoint& point) {
      row({point.time, point.bytes[0], point.bytes[1], point.bytes[2], point.bytes[3]});
    });
    list("modules", report_.modules, [&](const ModuleTime& module) {
      row({text(module.path), module.forward, module.backward});
    });
    list("slowLines", report_.slow_lines, [&](const SlowLine& slow) {
      row({text(slow.line.file), slow.line.number, text(slow.code), std::lround(100 * slow.share),
           text(slow.finding()), text(slow.advice())});
    });
    list("texts", texts_, [&](const std::string* text) { out_ << script_string(*text); });
    out_ << "}";
  }

 private:
  int64_t text(std::string_view value) {
    const auto [place, is_new] = places_.try_emplace(std::string(value), texts_.size());
    if (is_new) texts_.push_back(&place->first);
    return place->second;
  }

  void row(std::initializer_list<int64_t> numbers) {
    Separator comma;
    out_ << "[";
    for (const int64_t number : numbers) out_ << comma() << number;
    out_ << "]";
  }

  void list(std::string_view key, const auto& items, const auto& write_item) {
    Separator comma;
    out_ << ",\n\"" << key << "\":[";
    for (const auto& item : items) {
      out_ << comma();
      write_item(item);
    }
    out_ << "]";
  }

  void write_tensor(const TensorRecord& tensor) {
    const Idle idle = tensor.idle.value_or(Idle{-1, -1});
    row({text(tensor.name), static_cast<int>(tensor.kind), text(format_shape(tensor)),
         text(tensor.dtype), text(tensor.device), tensor.nbytes, text(tensor.module),
         text(tensor.op), tensor.started, tensor.freed.value_or(-1), idle.from, idle.until,
         text(savers(tensor)), text(readers(tensor, report_))});
  }

  // Each is twice its op's id, and one more for a write.
  void write_accesses(const TensorRecord& tensor) {
    Separator comma;
    out_ << "[";
    for (const Access& access : tensor.accesses) {
      out_ << comma() << 2 * int64_t{access.op_id} + (access.mode == Mode::Write ? 1 : 0);
    }
    out_ << "]";
  }

  const Report& report_;
  Output& out_;
  std::unordered_map<std::string, int64_t> places_;
  std::vector<const std::string*> texts_;
};

}  // namespace

void write_page(const Report& report, Output& out) {
  const size_t place = kPage.find(kPlaceOfData);
  out << kPage.substr(0, place);
  PageData(report, out).write();
  out << kPage.substr(place + kPlaceOfData.size());
}

}  // namespace finegrad::track
