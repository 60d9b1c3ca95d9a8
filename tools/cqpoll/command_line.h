#pragma once

#include <gflags/gflags_declare.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

DECLARE_bool(json);

// gflags holds the flags; its own parser would list and take those of every command, and misread a file from Windows.
namespace cqpoll::tool {

struct Usage {
  std::string_view text;
  std::vector<std::string> flags;  // beside --urma_*, --v and --flagfile
  // Set if the flag files are a service's. What is not ours is then left to that service, and this list gets a line for
  // each way in which the service would misread a file.
  std::vector<std::string>* misreadings = nullptr;
};

// Sets the flags, and starts the log. Returns false if it has printed the help or the version instead. Throws Error.
bool parse_command_line(int argc, char** argv, const Usage& usage);

// Such as 64, 4K or 1MiB. Throws Error, naming `flag`.
std::int64_t parse_size(std::string_view flag, std::string_view text);

std::string_view trimmed(std::string_view text);

// "; did you mean X?", or nothing if none is close.
std::string suggestion(std::string_view typed, const std::vector<std::string>& known, std::string_view prefix = "");

}  // namespace cqpoll::tool
