#pragma once

#include <string>
#include <vector>

namespace cqpoll::tool {

struct FlagLine {
  int number = 0;
  std::string text;  // "--name=value", with no comment and no quotes
};

// Both throw Error if the file cannot be read, is above 1 MiB, or is not UTF-8.
std::string read_flag_file_as_saved(const std::string& path);
std::vector<FlagLine> read_flag_file(const std::string& path);

}  // namespace cqpoll::tool
