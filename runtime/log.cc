#include "runtime/log.h"

#include <glog/logging.h>
#include <unistd.h>

#include <cstdio>

#include "runtime/process.h"

namespace cqpoll::detail {

void log_warning(const std::string& line) {
  // At exit, glog's statics and the host's sinks may be gone.
  if (const Permit permit; permit && !is_exiting()) {
    LOG(WARNING) << "cqpoll: " << line;
  } else {
    ::dprintf(STDERR_FILENO, "cqpoll: %s\n", line.c_str());
  }
}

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
