// What only a C++ program can bring to the outputs. tests/python/track reads the files closely.
#include "finegrad/track/show/show.h"

#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

#include "finegrad/track/log.h"
#include "finegrad/track/units.h"

namespace finegrad::track {
namespace {

using testing::HasSubstr;

Report one_tensor(std::string_view name) {
  Log log;
  const Id id = log.add_tensor(&log, {{1234567}, 1234567, 0, log.intern("cpu")});
  log.set_name(id, name);
  return analyse(log);
}

std::vector<std::string> outputs_of(const Report& report) {
  std::vector<std::string> outputs = {(std::ostringstream() << report).str()};
  for (const char* extension : {".json", ".csv", ".html"}) {
    const std::string path =
        testing::TempDir() + "finegrad_" + std::to_string(getpid()) + extension;
    save(report, path);
    outputs.push_back((std::ostringstream() << std::ifstream(path).rdbuf()).str());
    std::remove(path.c_str());
  }
  return outputs;
}

TEST(Show, ReplacesBytesThatAreNotUtf8) {
  EXPECT_THAT(outputs_of(one_tensor("a\xffz")), testing::Each(HasSubstr("a\uFFFDz")));
}

TEST(Show, WritesNumbersAlikeInEveryLocale) {
  struct Grouped : std::numpunct<char> {
    std::string do_grouping() const override { return "\3"; }
    char do_decimal_point() const override { return ';'; }
  };
  const Report report = one_tensor("x");
  const std::vector<std::string> usual = outputs_of(report);
  const std::locale before = std::locale::global({std::locale(), new Grouped});
  const std::vector<std::string> grouped = outputs_of(report);
  std::locale::global(before);
  EXPECT_EQ(grouped, usual);
}

TEST(Units, RoundIntoTheNextUnit) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(1536), "1.5 KiB");
  EXPECT_EQ(format_bytes((1 << 20) - 1), "1.0 MiB");
  EXPECT_EQ(format_time(999'990), "1.00 ms");
  EXPECT_EQ(format_time(4'000'000'000'000), "4000.0 s");
}

}  // namespace
}  // namespace finegrad::track
