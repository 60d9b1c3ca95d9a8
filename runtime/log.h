#pragma once

#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace cqpoll::detail {

// Any thread. Writes to glog or, at exit, straight to standard error. At most ten lines are written in ten seconds; the
// number of lines that were left out is reported with the next line after that.
void log_warning(const std::string& line);

// As log_warning(), for events that a peer or its traffic can cause at will. These warnings have a limit of their own,
// so that they cannot crowd out the other warnings.
void log_traffic_warning(const std::string& line);

// As log_warning(), for lines that only --v=1 shows, with a limit of a hundred lines. Check wants_details() first.
bool wants_details();
void log_detail(const std::string& line);

// This mutex is held while a line is written to glog, and around a fork. So no child inherits glog's locks from a
// thread that was logging for cqpoll.
std::mutex& log_mutex();

// Quotes and escapes text from a user or a peer, so that it stays one line of plain text. Very long text is cut short.
std::string in_quotes(std::string_view text);

inline std::string joined(const std::vector<std::string>& items, std::string_view separator) {
  std::string line;
  for (const std::string& item : items) line.append(line.empty() ? "" : separator).append(item);
  return line;
}

}  // namespace cqpoll::detail
