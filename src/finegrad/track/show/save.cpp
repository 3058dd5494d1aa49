// Chooses a file's format, and gets its text onto the disk.
#include <algorithm>
#include <filesystem>

#include "finegrad/tensor/error.h"
#include "finegrad/tensor/interrupts.h"
#include "finegrad/track/show/show.h"
#include "finegrad/track/show/writers.h"

namespace finegrad::track {
namespace {

using Writer = void (*)(const Report&, Output&);

Writer writer_for(const std::string& path) {
  std::string extension = std::filesystem::path(path).extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (extension == ".json") return write_trace;
  if (extension == ".csv") return write_csv;
  if (extension == ".html") return write_page;
  fail<ValueError>("save: expected a path that ends in .json, .csv or .html, but got ",
                   json_string(path));
}

}  // namespace

Output& Output::operator<<(std::string_view text) {
  pending_ += text;
  if (pending_.size() >= 1 << 16) flush();
  return *this;
}

void Output::flush() {
  check_for_interrupt_if_due();
  file_.write(pending_.data(), pending_.size());
  pending_.clear();
}

void Output::commit() {
  flush();
  file_.commit();
}

void save(const Report& report, const std::string& path) {
  if (path.find('\0') != std::string::npos) fail<ValueError>("save: the path holds a null byte");
  const Writer write = writer_for(path);
  try {
    Output out(path);
    write(report, out);
    out.commit();
  } catch (const Error& error) {
    fail("save: cannot write ", valid_utf8(path), ": ", error.what());
  }
}

}  // namespace finegrad::track
