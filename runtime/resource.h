#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace cqpoll::detail {

class ScopeCore;

// The state behind a handle, as a ResourceScope sees it. Any thread.
class Resource {
 public:
  // What must wait for a resource's callbacks happens when the last copy of this goes. May be null.
  using ReleaseToken = std::shared_ptr<const void>;

  // Ends it, though handles remain. If it cannot wait until its callbacks have returned, it keeps `hold` until then.
  // May be called again, and may throw.
  virtual void release(const ReleaseToken& hold) = 0;

  // Then it may free what the callbacks of others use, and has to wait for them.
  virtual bool is_deleter() const noexcept { return false; }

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

// For where there is nobody to throw to.
void release_and_log(Resource& resource) noexcept;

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
