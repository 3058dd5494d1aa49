// The file formats of a report, and what they share.
#pragma once

#include <concepts>
#include <utility>

#include "finegrad/io/files.h"
#include "finegrad/track/escape.h"
#include "finegrad/track/report.h"

namespace finegrad::track {

// Text on its way to a file. Unlike a stream, it has no locale that could change a number.
class Output {
 public:
  explicit Output(const std::string& path) : file_(path) {}

  Output& operator<<(std::string_view text);
  Output& operator<<(std::integral auto number) { return *this << std::to_string(number); }
  Output& operator<<(char) = delete;
  void commit();

 private:
  void flush();

  io::Replacement file_;
  std::string pending_;
};

// Gives nothing the first time that it is called, and its text from then on.
class Separator {
 public:
  explicit Separator(std::string_view text = ",") : text_(text) {}
  std::string_view operator()() { return std::exchange(next_, text_); }

 private:
  std::string_view text_, next_;
};

void write_trace(const Report& report, Output& out);
void write_csv(const Report& report, Output& out);
void write_page(const Report& report, Output& out);

// "[8, 128]"
std::string format_shape(const TensorRecord& tensor);
// The different ops that saved a tensor, or that unpacked it, in order and with commas.
std::string savers(const TensorRecord& tensor);
std::string readers(const TensorRecord& tensor, const Report& report);
// At most `count` tensors, by bytes x idle time and then by bytes.
std::vector<Id> heaviest_tensors(const Report& report, size_t count);
// The memory curve. A very long one keeps only the highest and lowest point of each stretch.
std::vector<MemoryPoint> memory_curve(const Report& report);
// The ops' ids by their start.
std::vector<Id> ops_in_order(const Report& report);

}  // namespace finegrad::track
