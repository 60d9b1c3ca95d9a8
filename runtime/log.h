#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace cqpoll::detail {

// Any thread. Goes to glog or, at exit, straight to standard error. At most ten lines in ten seconds, and then a count.
void log_warning(const std::string& line);

// The same for what a peer or its traffic can cause at will, with ten lines of its own, so that it crowds out no other.
void log_traffic_warning(const std::string& line);

// The same for what only --v=1 shows, with a hundred lines.
bool wants_details();
void log_detail(const std::string& line);

// Held while a line is written, and around a fork, so that no child inherits glog's locks from one of our threads.
std::mutex& log_mutex();

// A user's or peer's text, quoted and escaped so that it stays one line of plain text, and cut if it is very long.
std::string quoted(std::string_view text);

inline std::string joined(const std::vector<std::string>& items, std::string_view separator) {
  std::string line;
  for (const std::string& item : items) line.append(line.empty() ? "" : separator).append(item);
  return line;
}

}  // namespace cqpoll::detail
