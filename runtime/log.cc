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
  if (const LibraryCallGuard guard; guard && !is_exiting()) {
    // The mutex also hides a false race: glog reads the time zone under a lock of libc's, which ThreadSanitizer cannot
    // see.
    const std::lock_guard lock(log_mutex());
    LOG_AT_LEVEL(severity) << "cqpoll: " << line;
  } else {
    ::dprintf(STDERR_FILENO, "cqpoll: %s\n", line.c_str());
  }
}

class LogRateLimiter {
 public:
  constexpr LogRateLimiter(google::LogSeverity severity, std::uint64_t max_lines)
      : severity_(severity), max_lines_(max_lines) {}

  void log(const std::string& line) {
    const std::int64_t now = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::seconds(10);
    if (period_.exchange(now) != now) {
      const std::uint64_t lines_in_last_period = lines_.exchange(0);
      if (lines_in_last_period > max_lines_) {
        write(severity_, std::to_string(lines_in_last_period - max_lines_) + " more lines were left out");
      }
    }
    if (lines_.fetch_add(1) < max_lines_) write(severity_, line);
  }

 private:
  const google::LogSeverity severity_;
  const std::uint64_t max_lines_;
  std::atomic<std::int64_t> period_{0};
  std::atomic<std::uint64_t> lines_{0};
};

constinit LogRateLimiter warnings(google::GLOG_WARNING, 10);
constinit LogRateLimiter traffic_warnings(google::GLOG_WARNING, 10);
constinit LogRateLimiter details(google::GLOG_INFO, 100);

}  // namespace

std::mutex& log_mutex() { return glog_mutex(); }

void log_warning(const std::string& line) { warnings.log(line); }
void log_traffic_warning(const std::string& line) { traffic_warnings.log(line); }
void log_detail(const std::string& line) { details.log(line); }
bool wants_details() { return FLAGS_v >= 1; }

std::string in_quotes(std::string_view text) {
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
