#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

// Helpers to parse and print the text that users type. For bad input, a parser throws EINVAL with a message that says
// what it expected.
namespace cqpoll::mock {

std::string_view trimmed(std::string_view text);
std::string lowered(std::string_view text);
// Returns the trimmed text before the first `separator`, and leaves the text after the separator in `text`.
std::string_view take_until(std::string_view& text, char separator);

// Quotes and escapes `text`, so that it prints as one line of plain text.
std::string in_quotes(std::string_view text);
std::string hex(std::uint64_t number);

// Parses a whole number, which may end in K, M or G for a power of 1024.
std::uint64_t parse_number(std::string_view text, std::uint64_t least, std::uint64_t most);
// Parses a time such as 50us, 1.5ms or 2s. The longest time allowed is one day.
std::chrono::nanoseconds parse_duration(std::string_view text);

template <class List>
std::string listed(const List& names) {
  std::string list;
  for (const auto& name : names) list.append(list.empty() ? "" : ", ").append(name);
  return list;
}

}  // namespace cqpoll::mock
