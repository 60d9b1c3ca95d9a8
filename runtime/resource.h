#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace cqpoll::detail {

class ScopeCore;

// The state behind a handle, as a ResourceScope sees it. Any thread.
class Resource {
 public:
  // Ends it, though handles remain. May be called again, and may throw.
  virtual void release() = 0;

  // It has ended, or is ending, in some other way. The caller holds a share of it.
  void leave_scope() noexcept;

 protected:
  ~Resource() = default;

 private:
  friend ScopeCore;
  // Both change under the process lock.
  std::atomic<ScopeCore*> scope_{nullptr};
  std::uint64_t place_ = 0;
};

// Does nothing unless this thread is inside ResourceScope::run().
void join_current_scope(const std::shared_ptr<Resource>& resource);

// Meanwhile the thread has no current scope, as what it opens is part of something else.
class OutsideAnyScope {
 public:
  OutsideAnyScope() noexcept;
  OutsideAnyScope(const OutsideAnyScope&) = delete;
  ~OutsideAnyScope();

 private:
  ScopeCore* before_;
};

}  // namespace cqpoll::detail
