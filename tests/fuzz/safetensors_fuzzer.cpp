// `load_safetensors` throws only an Error that names the file, and what it accepts can be saved and
// read again without a change.
#include <cstring>

#include "finegrad/io/safetensors.h"
#include "finegrad/tensor/error.h"
#include "fuzz.h"

namespace finegrad::fuzz {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);

std::string file_of(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + header + data;
}

std::string_view bytes_of(const Tensor& x) {
  return {reinterpret_cast<const char*>(x.view().data()),
          static_cast<size_t>(x.numel() * size_of(x.dtype()))};
}

void check_round_trip(const NamedTensors& tensors) {
  const TemporaryFile copy;
  save_safetensors(copy.path(), tensors);
  const NamedTensors again = load_safetensors(copy.path());
  require(again.size() == tensors.size(), "saving keeps every tensor");
  for (const auto& [name, x] : tensors) {
    const Tensor& y = again.at(name);
    require(x.dtype() == y.dtype() && x.shape() == y.shape() && bytes_of(x) == bytes_of(y),
            "saving keeps dtypes, shapes and bits");
  }
}

bool check_file(const std::string& bytes) {
  const TemporaryFile file(bytes);
  NamedTensors tensors;
  try {
    tensors = load_safetensors(file.path());
  } catch (const Error& error) {
    require(std::string(error.what()).starts_with("load_safetensors: " + file.path() + ": "),
            "an error names the file");
    return false;
  }
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  const std::string data = bytes.substr(kLengthBytes + length);
  size_t loaded = 0;
  for (const auto& [name, x] : tensors) {
    loaded += bytes_of(x).size();
    // Only float32, int32 and bool can come from another encoding.
    require(size_of(x.dtype()) < 8 || data.find(bytes_of(x)) != std::string::npos,
            "the elements are the file's");
  }
  require(data.size() <= loaded && loaded <= 4 * data.size(), "the tensors cover the data");
  check_round_trip(tensors);
  return true;
}

}  // namespace

std::vector<std::string> seeds() {
  return {file_of("{}", ""),
          file_of(R"({"w":{"dtype":"F64","shape":[1,2],"data_offsets":[0,16]},)"
                  R"("none":{"dtype":"I64","shape":[0,3],"data_offsets":[16,16]}}  )",
                  "0123456789abcdef"),
          file_of(R"({"__metadata__":{"format":"pt"},)"
                  R"("h":{"dtype":"F16","shape":[2],"data_offsets":[1,5]},)"
                  R"("\u00e9":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]}})",
                  "12345")};
}

// A change to the header's size would nearly always be refused at once, so its length is also tried
// as that of the text up to the last brace.
bool check(const std::string& bytes) {
  if (check_file(bytes)) return true;
  const size_t end = bytes.rfind('}') + 1;
  if (end > kLengthBytes) {
    check_file(file_of(bytes.substr(kLengthBytes, end - kLengthBytes), bytes.substr(end)));
  }
  return false;
}

}  // namespace finegrad::fuzz
