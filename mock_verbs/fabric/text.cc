#include "mock_verbs/fabric/text.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {
namespace {

// Returns 0 for anything but k, m and g.
unsigned shift_of_unit(std::string_view unit) {
  if (unit == "k") return 10;
  if (unit == "m") return 20;
  if (unit == "g") return 30;
  return 0;
}

// Returns 0 for anything but s, ms and us.
double nanoseconds_per_unit(std::string_view unit) {
  if (unit == "s") return 1e9;
  if (unit == "ms") return 1e6;
  if (unit == "us") return 1e3;
  return 0;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  // The last two blanks, a no-break space and a byte-order mark, come with text that is pasted from a web page.
  constexpr std::array<std::string_view, 6> kBlanks{" ", "\t", "\r", "\n", "\xc2\xa0", "\xef\xbb\xbf"};
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view blank : kBlanks) {
      if (text.starts_with(blank)) text.remove_prefix(blank.size());
      if (text.ends_with(blank)) text.remove_suffix(blank.size());
    }
  }
  return text;
}

std::string lowered(std::string_view text) {
  std::string lower(text);
  for (char& each : lower) {
    if (each >= 'A' && each <= 'Z') each = static_cast<char>(each - 'A' + 'a');
  }
  return lower;
}

std::string_view take_until(std::string_view& text, char separator) {
  const std::size_t end = std::min(text.find(separator), text.size());
  const std::string_view taken = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return trimmed(taken);
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  std::string shown = "'";
  for (const char each : text.substr(0, kLongest)) {
    const auto byte = static_cast<unsigned char>(each);
    shown += byte >= ' ' && byte <= '~' ? std::string(1, each) : "\\x" + hex(0x100U | byte).substr(3);
  }
  return shown + (text.size() > kLongest ? "...'" : "'");
}

std::string hex(std::uint64_t number) {
  std::array<char, 16> digits{};
  return "0x" + std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), number, 16).ptr);
}

std::uint64_t parse_number(std::string_view text, std::uint64_t least, std::uint64_t most) {
  const bool is_hex = text.starts_with("0x");
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin() + (is_hex ? 2 : 0), text.end(), number, is_hex ? 16 : 10);
  const std::string unit = lowered(trimmed({end, text.end()}));
  const unsigned shift = shift_of_unit(unit);
  if (error != std::errc() || (!unit.empty() && shift == 0) || number > most >> shift || number << shift < least) {
    refuse(EINVAL,
           in_quotes(text) + " is not a whole number from " + std::to_string(least) + " to " + std::to_string(most));
  }
  return number << shift;
}

std::chrono::nanoseconds parse_duration(std::string_view text) {
  double count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  const std::string_view unit = trimmed({end, text.end()});
  const double scale = nanoseconds_per_unit(unit);
  if (error != std::errc() || scale == 0 || !(count >= 0 && count * scale <= 86'400e9)) {
    refuse(EINVAL, in_quotes(text) + " is not a time such as 50us, 1.5ms or 2s, of at most a day");
  }
  return std::chrono::nanoseconds(static_cast<std::int64_t>(count * scale));
}

}  // namespace cqpoll::mock
