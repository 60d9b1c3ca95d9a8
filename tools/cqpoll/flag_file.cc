#include "tools/cqpoll/flag_file.h"

#include <boost/algorithm/string/replace.hpp>
#include <fstream>
#include <sstream>

#include "runtime/log.h"
#include "runtime/system.h"
#include "tools/cqpoll/command_line.h"

namespace cqpoll::tool {
namespace {

std::string without_comment_and_quotes(std::string_view line) {
  std::string text;
  char quote = 0;
  for (const char letter : line) {
    if (quote == 0 && letter == '#' && (text.empty() || text.back() == ' ' || text.back() == '\t')) break;
    if (quote != 0 ? letter == quote : letter == '"' || letter == '\'') {
      quote = quote == 0 ? letter : '\0';
    } else {
      text += letter;
    }
  }
  return std::string(trimmed(text));
}

}  // namespace

std::string read_flag_file_as_saved(const std::string& path) {
  constexpr std::size_t kLargest = 1 << 20;
  const auto refusal = [&](const std::string& why) {
    return Error(Errc::invalid_option, "the flag file " + detail::in_quotes(path) + why);
  };
  std::string text(kLargest + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) throw refusal(detail::system_failure(" cannot be read").what());
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (text.size() > kLargest) throw refusal(" is above 1 MiB; is it the right one?");
  if (text.find('\0') != std::string::npos) throw refusal(" is UTF-16 or not text; save it as UTF-8");
  return text;
}

std::vector<FlagLine> read_flag_file(const std::string& path) {
  std::string text = read_flag_file_as_saved(path);
  for (const auto& [saved, plain] : {std::pair{"\r\n", "\n"}, {"\r", "\n"}, {"\uFEFF", ""}, {"\u00A0", " "}})
    boost::replace_all(text, saved, plain);
  std::vector<FlagLine> lines;
  std::istringstream input(text);
  int number = 0;
  for (std::string line; std::getline(input, line);) {
    lines.push_back({++number, without_comment_and_quotes(line)});
    if (lines.back().text.empty()) lines.pop_back();
  }
  return lines;
}

}  // namespace cqpoll::tool
