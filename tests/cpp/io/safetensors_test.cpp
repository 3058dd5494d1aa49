// Damaged files and failed saves. tests/python/cpp exchanges files with the safetensors package.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "tensor_testing.h"

namespace finegrad {
namespace {

namespace fs = std::filesystem;

class Safetensors : public testing::Test {
 protected:
  Safetensors() { fs::create_directory(folder); }
  ~Safetensors() override { fs::remove_all(folder); }

  void write(const std::string& header, const std::string& data) const {
    const uint64_t length = header.size();
    std::ofstream(path).write(reinterpret_cast<const char*>(&length), sizeof length)
        << header << data;
  }
  void expect_refused(const std::string& header, size_t data_bytes,
                      const std::string& cause) const {
    write(header, std::string(data_bytes, '\0'));
    expect_error([&] { load_safetensors(path); }, cause);
  }
  auto file_count() const { return std::distance(fs::directory_iterator(folder), {}); }

  const fs::path folder = testing::TempDir() + "finegrad-" + std::to_string(getpid());
  const std::string path = folder / "weights.safetensors";
};

std::string entry(const std::string& name, const std::string& shape, const std::string& range,
                  const std::string& dtype = "\"F32\"") {
  return '"' + name + R"(":{"dtype":)" + dtype + R"(,"shape":)" + shape + R"(,"data_offsets":)" +
         range + '}';
}

TEST_F(Safetensors, SavesViewsInRowMajorOrder) {
  const Tensor x = sample_leaf({3, 4}, 1);
  const NamedTensors views = {
      {"turned", transpose(x, 0, 1)}, {"row", x[2]}, {"wide", expand(x[1][1], {3})}};
  save_safetensors(path, views);
  const NamedTensors loaded = load_safetensors(path);
  for (const auto& [name, view] : views) expect_close(loaded.at(name), view, 0);
}

TEST_F(Safetensors, RefusesAFileCutAtAnyByte) {
  save_safetensors(path, {{"a", ones({2})}, {"b", arange(1)}});
  while (fs::file_size(path) > 0) {
    fs::resize_file(path, fs::file_size(path) - 1);
    expect_error([&] { load_safetensors(path); }, path + ": it is truncated");
  }
}

TEST_F(Safetensors, NamesWhatIsInconsistent) {
  const std::string a = '{' + entry("a", "[2]", "[0,8]");
  expect_refused(a + '}', 9, "last 1 bytes belong to no tensor");
  expect_refused(a, 8, "its header is not JSON");
  expect_refused(a + std::string("}\0x", 3), 8, "null byte");
  expect_refused("[]", 0, "a JSON array, not an object");
  expect_refused(std::string(100000, '['), 0, "nested too deeply");
  expect_refused(a + ',' + entry("a", "[2]", "[0,8]") + '}', 8, "the key \"a\" twice");
  expect_refused(a + ',' + entry("b", "[2]", "[4,12]") + '}', 12, "\"b\" overlaps another");
  expect_refused(a + ',' + entry("b", "[1]", "[12,16]") + '}', 16, "\"b\" follows a gap");
  expect_refused(R"({"a":3})", 0, "tensor \"a\": it has no \"dtype\"");
  const auto one = [&](const std::string& text, const char* cause) {
    expect_refused('{' + text + '}', 8, cause);
  };
  one(entry("a", "[3]", "[0,8]"), "F32 of shape [3] does not fit its 8 bytes");
  one(entry("a", "[-2]", "[0,8]"), "not negative as \"shape\"");
  one(entry("a", "[2.5]", "[0,8]"), "whole numbers");
  one(entry("a", "[2]", "[8,0]"), "a start and an end");
  one(entry("a", "[4294967296,4294967296]", "[0,0]"), "tensor \"a\"");
  one(entry("a", "[1,1,1,1,1,1,1,1,2]", "[0,8]"), "tensor \"a\"");
  one(entry("a", "[250000000000]", "[0,1000000000000]"), "it is truncated");
  one(entry("a", "[1]", "[0,8]", "\"C64\""), "no dtype for \"C64\"");
}

TEST_F(Safetensors, ReadsAHeaderTheSameHoweverItsJsonIsWritten) {
  const std::string plain = '{' + entry("caf\u00e9", "[2]", "[0,2]", "\"U8\"") + '}';
  const std::string spaced =
      " {\r\n\t\"caf\\u00E9\" : {\r\n\"data_offsets\": [ 0, 2 ], \"note\": null,\r\n"
      "\"shape\": [ 2 ], \"dtype\": \"U8\" },\r\n\"__metadata__\": {} }\r\n";
  for (const std::string& header : {plain, "\xef\xbb\xbf" + plain, spaced}) {
    write(header, "\r\n");
    EXPECT_THAT(load_safetensors(path).at("caf\u00e9").values<int32_t>(),
                testing::ElementsAre(13, 10));
  }
  expect_refused(std::string("\xff\xfe{\0}\0", 6), 0, "null byte, as UTF-16 would");
  expect_refused('{' + entry("caf\xe9", "[0]", "[0,0]") + '}', 0, "ill-formed UTF-8");
}

TEST_F(Safetensors, NamesAPathThatItCannotUse) {
  expect_error([&] { load_safetensors(path); }, path + ": No such file");
  expect_error([&] { load_safetensors(folder); }, "not a regular file");
  expect_error([&] { save_safetensors(folder, {}); }, "not a regular file");
  expect_error([&] { save_safetensors(folder / "no" / "file", {}); }, "No such file");
  std::ofstream(path) << "version https://git-lfs";
  expect_error([&] { load_safetensors(path); }, "not a safetensors file");
}

TEST_F(Safetensors, LeavesOnlyTheOldFileWhenASaveFails) {
  save_safetensors(path, {{"old", ones({1})}});
  expect_error([&] { save_safetensors(path, {{"\xff", ones({1})}}); }, "a name is not UTF-8");
  expect_error([&] { save_safetensors(path, {{"__metadata__", ones({1})}}); }, "reserves the name");
  const auto save_to_a_full_disk = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    rlimit before = {};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit small = {1000, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const std::shared_ptr<void> restore(nullptr, [&](void*) { setrlimit(RLIMIT_FSIZE, &before); });
    save_safetensors(path, {{"new", ones({500})}});
  };
  expect_error(save_to_a_full_disk, "File too large");
  EXPECT_TRUE(load_safetensors(path).contains("old"));
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Safetensors, ReplacesTheFileBehindALinkAndKeepsItsPermissions) {
  save_safetensors(path, {});
  fs::permissions(path, fs::perms::owner_all);
  fs::create_symlink(path, folder / "latest");
  save_safetensors(folder / "latest", {{"new", ones({1})}});
  EXPECT_TRUE(load_safetensors(path).contains("new"));
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_all);
  EXPECT_EQ(file_count(), 2);
}

}  // namespace
}  // namespace finegrad
