#include "cqpoll/scope.h"

#include <cstdlib>
#include <exception>
#include <map>
#include <optional>

#include "runtime/log.h"
#include "runtime/process.h"
#include "runtime/resource.h"

namespace cqpoll {
namespace detail {
namespace {

constinit thread_local ScopeCore* current_scope = nullptr;

// For destructors, which have nobody to throw to.
void release_and_log(Resource& resource) noexcept {
  try {
    resource.release();
  } catch (const std::exception& error) {
    log_warning("a resource could not be released: " + quoted(error.what()));
  } catch (...) {
    log_warning("a resource could not be released");
  }
}

}  // namespace

// The process lock guards who is in which scope. Nothing is released or destroyed under it.
class ScopeCore final : public Resource {
 public:
  struct Entry {
    std::shared_ptr<Resource> resource;
    std::shared_ptr<void> handle;  // if it was adopted
    bool is_scope = false;
  };

  bool is_inherited() const { return birth_.is_inherited(); }

  void take(Entry entry) {
    if (!entry.resource) return;
    std::optional<Entry> earlier;
    std::unique_lock lock = lock_process();
    earlier = extract(*entry.resource);
    if (!closed_) return insert(std::move(entry));
    lock.unlock();
    entry.resource->release();
  }

  void pass_on(Resource& resource) {
    std::optional<Entry> entry;
    const auto lock = lock_process();
    if (resource.scope_.load() != this) return;
    entry = extract(resource);
    if (ScopeCore* enclosing = scope_.load()) enclosing->insert(std::move(*entry));
  }

  void release() override {
    if (is_inherited()) return;
    // An enclosing scope that closes on another thread waits here, so its own resources outlast these.
    const std::lock_guard closing(closing_);
    std::exception_ptr first_failure;
    while (const std::optional<Entry> entry = take_last()) {
      try {
        entry->resource->release();
      } catch (...) {
        if (!first_failure) first_failure = std::current_exception();
      }
    }
    leave_scope();
    if (first_failure) std::rethrow_exception(first_failure);
  }

  // With the process lock held.
  static std::optional<Entry> extract(Resource& resource) {
    ScopeCore* scope = resource.scope_.exchange(nullptr);
    if (scope == nullptr) return std::nullopt;
    return std::move(scope->entries_.extract(resource.place_).mapped());
  }
  static bool holds(const Resource& resource) { return resource.scope_.load() != nullptr; }

 private:
  void insert(Entry entry) {
    Resource& resource = *entry.resource;
    resource.place_ = ++entries_made_ | std::uint64_t{entry.is_scope} << 63;
    entries_.emplace(resource.place_, std::move(entry));
    resource.scope_.store(this);
  }

  std::optional<Entry> take_last() {
    const auto lock = lock_process();
    closed_ = entries_.empty();
    return closed_ ? std::nullopt : extract(*entries_.rbegin()->second.resource);
  }

  const Birth birth_;
  std::recursive_mutex closing_;
  std::map<std::uint64_t, Entry> entries_;  // by age, with nested scopes last
  std::uint64_t entries_made_ = 0;
  bool closed_ = false;
};

void Resource::leave_scope() noexcept {
  if (!ScopeCore::holds(*this)) return;
  std::optional<ScopeCore::Entry> entry;
  const auto lock = lock_process();
  entry = ScopeCore::extract(*this);
}

void join_current_scope(const std::shared_ptr<Resource>& resource) {
  if (current_scope != nullptr) current_scope->take({resource, nullptr});
}

OutsideAnyScope::OutsideAnyScope() noexcept : before_(std::exchange(current_scope, nullptr)) {}
OutsideAnyScope::~OutsideAnyScope() { current_scope = before_; }

class Deletion final : public Resource {
 public:
  explicit Deletion(std::function<std::error_code()> deleter)
      : deleter_(std::make_shared<Deleter>(std::move(deleter))) {}
  ~Deletion() { release_and_log(*this); }

  bool is_pending() const { return !released_.load() && !birth_.is_inherited(); }

  void release() override {
    if (released_.exchange(true)) return;
    leave_scope();
    const Permit permit(birth_);
    const std::shared_ptr<Deleter> deleter = std::move(deleter_);
    if (!permit) return keep_for_ever(deleter);
    if (const std::error_code error = (*deleter)()) throw Error(error, "a handle's deleter failed: " + error.message());
  }

 private:
  using Deleter = std::function<std::error_code()>;

  const Birth birth_;
  std::shared_ptr<Deleter> deleter_;
  std::atomic<bool> released_{false};
};

OwnedBase::OwnedBase(std::function<std::error_code()> deleter)
    : deletion_(std::make_shared<Deletion>(std::move(deleter))) {}
OwnedBase::operator bool() const noexcept { return deletion_ && deletion_->is_pending(); }
std::shared_ptr<Resource> resource_of(const OwnedBase& handle) { return handle.deletion_; }

void OwnedBase::release() const {
  if (deletion_) deletion_->release();
}

}  // namespace detail

using detail::current_scope;

ResourceScope::ResourceScope() : core_(std::make_shared<detail::ScopeCore>()) {
  if (current_scope != nullptr) current_scope->take({core_, nullptr, true});
}

ResourceScope::ResourceScope(ResourceScope* enclosing) : core_(std::make_shared<detail::ScopeCore>()) {
  if (enclosing != nullptr) enclosing->core_->take({core_, nullptr, true});
}

ResourceScope::~ResourceScope() {
  // An inherited scope releases nothing, and its entries still point to it.
  core_->is_inherited() ? detail::keep_for_ever(core_) : detail::release_and_log(*core_);
}

void ResourceScope::close() { std::shared_ptr(core_)->release(); }

void ResourceScope::take(const std::shared_ptr<detail::Resource>& resource, std::shared_ptr<void> handle) {
  core_->take({resource, std::move(handle)});
}

void ResourceScope::pass_on(const std::shared_ptr<detail::Resource>& resource) {
  if (resource) core_->pass_on(*resource);
}

ResourceScope::Current::Current(std::shared_ptr<detail::ScopeCore> scope) noexcept
    : scope_(std::move(scope)), before_(std::exchange(current_scope, scope_.get())) {}

ResourceScope::Current::~Current() {
  if (std::exchange(current_scope, before_) == scope_.get()) return;
  detail::log_warning("a fiber was suspended inside ResourceScope::run(); use adopt() across a suspension");
  std::abort();
}

}  // namespace cqpoll
