#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

// Reading and showing what users type. The parsers throw EINVAL, saying what was expected.
namespace cqpoll::mock {

std::string_view trimmed(std::string_view text);
std::string lowered(std::string_view text);
// Returns what comes before the first `separator`, trimmed, and leaves what comes after it in `text`.
std::string_view take_until(std::string_view& text, char separator);

// In quotes and escaped, so that it stays one line of plain text.
std::string in_quotes(std::string_view text);
std::string hex(std::uint64_t number);

// A whole number, which may end in K, M or G for powers of 1024.
std::uint64_t parse_number(std::string_view text, std::uint64_t least, std::uint64_t most);
// Such as 50us, 1.5ms or 2s, up to a day.
std::chrono::nanoseconds parse_duration(std::string_view text);

template <class List>
std::string listed(const List& names) {
  std::string list;
  for (const auto& name : names) list.append(list.empty() ? "" : ", ").append(name);
  return list;
}

}  // namespace cqpoll::mock
