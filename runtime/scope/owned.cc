// Owned<T>: a handle of the user's own, with its deleter.
#include "cqpoll/scope.h"
#include "runtime/process.h"
#include "runtime/resource.h"

namespace cqpoll::detail {

class Deletion final : public Resource {
 public:
  explicit Deletion(std::function<std::error_code()> deleter)
      : deleter_(std::make_shared<Deleter>(std::move(deleter))) {}
  ~Deletion() { release_and_log(*this); }

  bool is_deleter() const noexcept override { return true; }
  bool is_pending() const { return !released_.load() && !generation_.is_inherited(); }

  void release(const ReleaseToken& /*token*/) override {
    if (released_.exchange(true)) return;
    leave_scope();
    const LibraryCallGuard guard(generation_);
    const std::shared_ptr<Deleter> deleter = std::move(deleter_);
    if (!guard) {
      leak(deleter);
      return;
    }
    if (const std::error_code error = (*deleter)()) throw Error(error, "a handle's deleter failed: " + error.message());
  }

 private:
  using Deleter = std::function<std::error_code()>;

  const ForkGeneration generation_;
  std::shared_ptr<Deleter> deleter_;
  std::atomic<bool> released_{false};
};

OwnedBase::OwnedBase(std::function<std::error_code()> deleter)
    : deletion_(std::make_shared<Deletion>(std::move(deleter))) {}
OwnedBase::operator bool() const noexcept { return deletion_ && deletion_->is_pending(); }
std::shared_ptr<Resource> resource_of(const OwnedBase& handle) { return handle.deletion_; }

void OwnedBase::release() const {
  if (deletion_) deletion_->release({});
}

}  // namespace cqpoll::detail
