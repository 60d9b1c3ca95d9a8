#include "tools/cqpoll/gflags_reading.h"

#include <gflags/gflags.h>

#include <map>
#include <sstream>

#include "runtime/log.h"
#include "tools/cqpoll/flag_file.h"

namespace cqpoll::tool {
namespace {

using detail::in_quotes;
using Values = std::map<std::string, std::string>;

Values urma_values() {
  std::vector<gflags::CommandLineFlagInfo> all;
  gflags::GetAllFlags(&all);
  Values values;
  for (const auto& flag : all) {
    if (flag.name.starts_with("urma_")) values[flag.name] = flag.current_value;
  }
  return values;
}

// gflags prints its own reason for a value that it rejects.
bool read_with_gflags(const std::string& text) { return gflags::ReadFlagsFromString(text, "service", false); }

std::vector<std::string> rejected_lines(const std::string& text) {
  const gflags::FlagSaver unchanged;
  std::vector<std::string> problems;
  std::istringstream lines(text);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (read_with_gflags(line)) continue;
    problems.push_back("gflags rejects line " + std::to_string(number) + ", " + in_quotes(line) +
                       ", and the service exits");
  }
  return problems;
}

}  // namespace

// The forgiving read comes first, because it refuses the files on which gflags would exit or recurse for ever.
std::vector<std::string> compare_with_gflags(const std::string& path, const std::function<void()>& read_forgivingly) {
  const Values before = urma_values();
  read_forgivingly();
  const Values intended = urma_values();

  const gflags::FlagSaver keeps_the_intended;
  for (const auto& [name, value] : before) gflags::SetCommandLineOption(name.c_str(), value.c_str());
  const std::string text = read_flag_file_as_saved(path);
  std::vector<std::string> problems = rejected_lines(text);
  if (!problems.empty() || !read_with_gflags(text)) return problems;
  for (const auto& [name, value] : urma_values()) {
    if (value == intended.at(name)) continue;
    problems.push_back("gflags gives the service --" + name + "=" + in_quotes(value) + ", not " +
                       in_quotes(intended.at(name)));
  }
  return problems;
}

}  // namespace cqpoll::tool
