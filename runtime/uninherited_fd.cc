#include <unistd.h>

#include <vector>

#include "runtime/process.h"
#include "runtime/system.h"

namespace cqpoll {
namespace {

// Indexed by descriptor, and guarded by the process lock. It is never destroyed.
constinit std::vector<bool>* is_open = nullptr;

// Called in a forked child by the fork handler, which holds the process lock.
void close_all() noexcept {
  if (is_open == nullptr) return;
  for (std::size_t fd = 0; fd < is_open->size(); ++fd) {
    if ((*is_open)[fd]) ::close(static_cast<int>(fd));
  }
  is_open->clear();
}

}  // namespace

UninheritedFd::UninheritedFd(const std::function<int()>& open) {
  detail::reserve_standard_descriptors();
  const auto lock = detail::lock_process();
  detail::UniqueFd opened(open());  // closed again if there is no memory to record it
  if (!opened) return;
  if (is_open == nullptr) {
    is_open = new std::vector<bool>;
    detail::set_descriptor_closer(close_all);
  }
  const auto index = static_cast<std::size_t>(opened.get());
  if (index >= is_open->size()) is_open->resize(2 * index + 1);
  (*is_open)[index] = true;
  fd_ = opened.release();
}

UninheritedFd::~UninheritedFd() {
  if (fd_ < 0 || generation_.is_inherited()) return;
  const auto lock = detail::lock_process();
  (*is_open)[static_cast<std::size_t>(fd_)] = false;
  ::close(fd_);
}

int UninheritedFd::release() {
  const auto lock = detail::lock_process();
  (*is_open)[static_cast<std::size_t>(fd_)] = false;
  return std::exchange(fd_, -1);
}

}  // namespace cqpoll
