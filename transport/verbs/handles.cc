#include "transport/verbs/handles.h"

#include <sys/resource.h>

#include <string>

namespace cqpoll::detail {

Error verbs_failure(const char* call, int error, std::size_t bytes) {
  std::string line = std::string(call) + " failed: " + std::generic_category().message(error);
  if (error == ENOMEM || error == EPERM) {
    rlimit limit{};
    ::getrlimit(RLIMIT_MEMLOCK, &limit);
    if (bytes != 0) line += "; it needs " + std::to_string(bytes / 1024) + " KiB more locked memory";
    if (limit.rlim_cur == RLIM_INFINITY) {
      line += "; `ulimit -l` sets no limit, so look at the container's and the device's";
    } else {
      line += "; the limit is " + std::to_string(limit.rlim_cur / 1024) + " KiB: raise `ulimit -l`";
    }
  }
  return {Errc::device_failure, line};
}

}  // namespace cqpoll::detail
