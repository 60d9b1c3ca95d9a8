#pragma once

#include <string>
#include <string_view>

namespace cqpoll::detail {

// Any thread. Goes to glog or, at exit, straight to standard error.
void log_warning(const std::string& line);

// The same for what a peer or a busy loop can cause at will: at most ten lines in ten seconds.
void log_sparingly(const std::string& line);

// A user's or peer's text, quoted and escaped so that it stays one line of plain text, and cut if it is very long.
std::string quoted(std::string_view text);

}  // namespace cqpoll::detail
