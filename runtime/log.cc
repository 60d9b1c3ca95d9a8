#include "runtime/log.h"

#include <glog/logging.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <mutex>

#include "runtime/process.h"

namespace cqpoll::detail {

namespace {

void write(google::LogSeverity severity, const std::string& line) {
  // At exit, glog's statics and the host's sinks may be gone.
  if (const Permit permit; permit && !is_exiting()) {
    // glog reads the time zone under a lock of libc's, which ThreadSanitizer cannot see.
    static constinit std::mutex one_at_a_time;
    const std::lock_guard lock(one_at_a_time);
    LOG_AT_LEVEL(severity) << "cqpoll: " << line;
  } else {
    ::dprintf(STDERR_FILENO, "cqpoll: %s\n", line.c_str());
  }
}

template <google::LogSeverity severity, std::uint64_t most>
void write_sparingly(const std::string& line) {
  static std::atomic<std::int64_t> period{0};
  static std::atomic<std::uint64_t> lines{0};
  const std::int64_t now = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::seconds(10);
  if (const std::uint64_t before = period.exchange(now) != now ? lines.exchange(0) : 0; before > most) {
    write(severity, std::to_string(before - most) + " more lines were left out");
  }
  if (lines.fetch_add(1) < most) write(severity, line);
}

}  // namespace

void log_warning(const std::string& line) { write_sparingly<google::GLOG_WARNING, 10>(line); }

bool wants_details() { return FLAGS_v >= 1; }
void log_detail(const std::string& line) { write_sparingly<google::GLOG_INFO, 100>(line); }

std::string quoted(std::string_view text) {
  constexpr std::size_t kLongest = 300;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string out = "'";
  for (const char character : text.substr(0, kLongest)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte >= ' ' && byte <= '~' && byte != '\\') {
      out += character;
    } else {
      out += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  return out + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace cqpoll::detail
