#include "finegrad/track/escape.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace finegrad::track {
namespace {

std::string dumped(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

// Perfetto takes any quote that follows a backslash for a part of the string.
std::string json_string(std::string_view text) {
  std::string quoted = dumped(text);
  if (text.ends_with('\\')) quoted.replace(quoted.size() - 2, 1, "u005c");
  return quoted;
}

std::string script_string(std::string_view text) {
  std::string safe;
  for (const char c : dumped(text)) safe += c == '<' ? "\\u003c" : std::string(1, c);
  return safe;
}

std::string valid_utf8(std::string_view text) {
  const bool is_ascii = std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; });
  return is_ascii ? std::string(text) : nlohmann::json::parse(dumped(text)).get<std::string>();
}

}  // namespace finegrad::track
