#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace cqpoll::detail {

class ScopeCore;

// The state behind a handle, as a ResourceScope sees it. Any thread may call it.
class Resource {
 public:
  // Work that must wait for a resource's callbacks runs when the last copy of the token is destroyed. A token may be
  // null.
  using ReleaseToken = std::shared_ptr<const void>;

  // Ends the resource, even though handles to it remain. If the call cannot wait until the resource's callbacks have
  // returned, it keeps a copy of `token` until they have. It may be called more than once, and may throw.
  virtual void release(const ReleaseToken& token) = 0;

  // True for a user's deleter. A deleter may free what the callbacks of other resources use, so it has to wait for
  // those callbacks.
  virtual bool is_deleter() const noexcept { return false; }

  // Call this when the resource has ended, or is ending, other than through its scope. The caller must hold a
  // shared_ptr to the resource, because the scope drops its own.
  void leave_scope() noexcept;

 protected:
  ~Resource() = default;

 private:
  friend ScopeCore;
  // Both members change only under the process lock.
  std::atomic<ScopeCore*> scope_{nullptr};
  std::uint64_t entry_key_ = 0;  // the key of this resource's entry in the scope
};

// Releases the resource, and logs a failure in place of throwing it. For destructors.
void release_and_log(Resource& resource) noexcept;

// Adds the resource to this thread's current scope. Does nothing unless the thread is inside ResourceScope::run().
void join_current_scope(const std::shared_ptr<Resource>& resource);

// While this object exists, the thread has no current scope. Use it to open a resource that is part of another object.
class OutsideAnyScope {
 public:
  OutsideAnyScope() noexcept;
  OutsideAnyScope(const OutsideAnyScope&) = delete;
  ~OutsideAnyScope();

 private:
  ScopeCore* previous_;
};

}  // namespace cqpoll::detail
