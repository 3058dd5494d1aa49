// A file is a little-endian uint64, a JSON header of that many bytes, and then the data. The header
// gives each tensor's dtype, shape and range in the data; the ranges cover it exactly.
#include "finegrad/io/safetensors.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "finegrad/io/files.h"
#include "finegrad/ops/compose.h"
#include "finegrad/ops/record.h"

namespace finegrad {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);
constexpr std::string_view kMetadata = "__metadata__";
constexpr uint64_t kMostHeaderBytes = 100'000'000;  // the format's own limit

float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  const float size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

float from_bfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

template <class To, class From>
To cast(From value) {
  return static_cast<To>(value);
}

// A dtype of the file's, and how its elements are read into one of finegrad's.
struct Encoding {
  std::string_view name;
  DType dtype;
  uint64_t size;
  void (*read)(io::InputFile& file, std::byte* into, int64_t count);
};

template <class To, class From = To, To (*kWiden)(From) = cast<To, From>>
constexpr Encoding encoding(std::string_view name) {
  return {name, dtype_of<To>, sizeof(From),
          [](io::InputFile& file, std::byte* into, int64_t count) {
            file.read(into, count * sizeof(From));
            // From the last, so that no element is overwritten before it is widened.
            for (int64_t i = count - 1; !std::is_same_v<To, From> && i >= 0; --i) {
              From narrow;
              std::memcpy(&narrow, into + i * sizeof(From), sizeof(From));
              const To wide = kWiden(narrow);
              std::memcpy(into + i * sizeof(To), &wide, sizeof(To));
            }
          }};
}

// The first are in the order of DType, and are those written.
constexpr Encoding kEncodings[] = {
    encoding<bool, uint8_t>("BOOL"),
    encoding<int32_t>("I32"),
    encoding<int64_t>("I64"),
    encoding<float>("F32"),
    encoding<double>("F64"),
    encoding<float, uint16_t, from_half>("F16"),
    encoding<float, uint16_t, from_bfloat>("BF16"),
    encoding<int32_t, uint8_t>("U8"),
    encoding<int32_t, int8_t>("I8"),
    encoding<int32_t, int16_t>("I16"),
};

struct Entry {
  std::string name;
  const Encoding* encoding = nullptr;
  Dims shape = {};
  uint64_t begin = 0;
  uint64_t end = 0;
};

// nlohmann would keep the last of two equal keys, and follow any depth of nesting.
Json parse_strictly(const std::string& text) {
  std::vector<std::set<std::string>> keys;
  return Json::parse(text, [&](int depth, Json::parse_event_t event, Json& value) {
    if (depth > 16) fail("its header is nested too deeply");
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key && !keys.back().insert(value.get<std::string>()).second) {
      fail("its header has the key ", value, " twice");
    }
    return true;
  });
}

Json read_header(io::InputFile& file) {
  uint64_t length = 0;
  if (file.left() < sizeof length) fail("it is truncated: it has only ", file.left(), " bytes");
  file.read(&length, sizeof length);
  if (length > kMostHeaderBytes) {
    fail("it is not a safetensors file, or was changed as text: its header would have ", length,
         " bytes");
  }
  if (length > file.left()) {
    fail("it is truncated: its header needs ", length, " bytes, and ", file.left(), " follow");
  }
  std::string text(length, ' ');
  file.read(text.data(), length);
  // nlohmann takes a null for the end of its input.
  if (text.find('\0') != std::string::npos) {
    fail("its header is not JSON in UTF-8: it holds a null byte, as UTF-16 would");
  }
  Json header = parse_strictly(text);
  if (!header.is_object()) fail("its header is a JSON ", header.type_name(), ", not an object");
  return header;
}

const Json& field(const Json& record, const char* key) {
  if (!record.contains(key)) fail("it has no \"", key, '"');
  return record[key];
}

std::vector<int64_t> counts(const Json& record, const char* key) {
  const Json& list = field(record, key);
  const auto is_count = [](const Json& n) {
    return n.is_number_unsigned() && n.get<uint64_t>() <= INT64_MAX;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    fail("expected whole numbers that are not negative as \"", key, "\", got ", list);
  }
  return list.get<std::vector<int64_t>>();
}

void parse_entry(const Json& record, Entry& entry) {
  const Json& dtype = field(record, "dtype");
  const std::string name = dtype.is_string() ? dtype.get<std::string>() : "";
  entry.encoding = std::ranges::find(kEncodings, name, &Encoding::name);
  if (entry.encoding == std::end(kEncodings)) {
    fail("finegrad has no dtype for ", dtype, "; convert it before saving");
  }
  const std::vector<int64_t> shape = counts(record, "shape");
  entry.shape = std::span(shape);
  const std::vector<int64_t> range = counts(record, "data_offsets");
  if (range.size() != 2 || range[0] > range[1]) {
    fail("expected a start and an end as \"data_offsets\", got ", record["data_offsets"]);
  }
  entry.begin = range[0];
  entry.end = range[1];
  const uint64_t count = Layout::contiguous(entry.shape)->numel;
  const uint64_t bytes = entry.end - entry.begin;
  if (bytes % entry.encoding->size != 0 || bytes / entry.encoding->size != count) {
    fail(name, " of shape ", entry.shape, " does not fit its ", bytes, " bytes");
  }
}

// In the order of their data, which has `size` bytes.
std::vector<Entry> entries_of(const Json& header, uint64_t size) {
  std::vector<Entry> entries;
  for (auto record = header.begin(); record != header.end(); ++record) {
    if (record.key() == kMetadata) continue;
    try {
      parse_entry(*record, entries.emplace_back(Entry{record.key()}));
    } catch (const Error& error) {
      fail("tensor \"", record.key(), "\": ", error.what());
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  uint64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      fail("tensor \"", entry.name, "\" ",
           entry.begin < covered ? "overlaps another" : "follows a gap", ": it starts at byte ",
           entry.begin, " of the data, not ", covered);
    }
    covered = entry.end;
  }
  if (covered > size) {
    fail("it is truncated: its tensors need ", covered, " bytes, and ", size, " follow the header");
  }
  if (covered < size) fail("its last ", size - covered, " bytes belong to no tensor");
  return entries;
}

NamedTensors load(const std::string& path) {
  io::InputFile file(path);
  const Json header = read_header(file);
  NamedTensors tensors;
  for (const Entry& entry : entries_of(header, file.left())) {
    const Tensor x = allocate(Layout::contiguous(entry.shape), entry.encoding->dtype);
    entry.encoding->read(file, x.view().data(), x.numel());
    tensors[entry.name] = x;
  }
  return tensors;
}

// Readers map the file into memory. With the widest elements first and the header padded to a
// multiple of 8, every tensor is aligned.
void store(const std::string& path, const NamedTensors& tensors) {
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  for (const auto& [name, x] : ordered) {
    if (name == kMetadata) fail("the format reserves the name \"", name, '"');
    if (!x.defined()) fail("tensor \"", name, "\" is undefined");
  }
  std::ranges::stable_sort(ordered, {}, [](const auto& e) { return -size_of(e.second.dtype()); });
  const auto bytes_of = [](const Tensor& x) { return x.numel() * size_of(x.dtype()); };
  Json header = Json::object();
  int64_t end = 0;
  for (const auto& [name, x] : ordered) {
    Json& record = header[name];
    record["dtype"] = std::string(kEncodings[static_cast<int>(x.dtype())].name);
    record["shape"] = std::vector<int64_t>(x.shape().begin(), x.shape().end());
    record["data_offsets"] = std::vector<int64_t>{end, end + bytes_of(x)};
    end += bytes_of(x);
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t length = text.size();

  io::Replacement file(path);
  file.write(&length, sizeof length);
  file.write(text.data(), length);
  for (const auto& [name, x] : ordered)
    file.write(contiguous(detach(x)).view().data(), bytes_of(x));
  file.commit();
}

// Names the operation and the file in any error. `bad_json` says what nlohmann's errors mean here.
template <class F>
auto on_file(std::string_view op, const std::string& path, std::string_view bad_json, const F& f) {
  refuse_replay("it reads or writes a file");
  const Untraced untraced;
  try {
    return f();
  } catch (const Error& error) {
    fail(op, ": ", path, ": ", error.what());
  } catch (const Json::exception& error) {
    fail(op, ": ", path, ": ", bad_json, ": ", error.what());
  }
}

}  // namespace

void save_safetensors(const std::string& path, const NamedTensors& tensors) {
  on_file("save_safetensors", path, "a name is not UTF-8", [&] { store(path, tensors); });
}

NamedTensors load_safetensors(const std::string& path) {
  return on_file("load_safetensors", path, "its header is not JSON", [&] { return load(path); });
}

}  // namespace finegrad
