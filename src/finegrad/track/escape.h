// Keeps the user's text from being read as anything else. Bytes that are not UTF-8 become U+FFFD.
#pragma once

#include <string>
#include <string_view>

namespace finegrad::track {

std::string valid_utf8(std::string_view text);
std::string json_string(std::string_view text);
// A JSON string that is also safe inside a page's <script>.
std::string script_string(std::string_view text);

}  // namespace finegrad::track
