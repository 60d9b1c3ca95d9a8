#include "cqpoll/scope.h"

#include <cstdlib>
#include <exception>
#include <map>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/log.h"
#include "runtime/poller_core.h"
#include "runtime/process.h"
#include "runtime/resource.h"

namespace cqpoll {
namespace detail {
namespace {

constinit thread_local ScopeCore* current_scope = nullptr;

}  // namespace

void release_and_log(Resource& resource) noexcept {
  try {
    resource.release({});
  } catch (const std::exception& error) {
    log_warning("a resource could not be released: " + quoted(error.what()));
  } catch (...) {
    log_warning("a resource could not be released");
  }
}

// The process lock guards who is in which scope. Nothing is released or destroyed under it.
class ScopeCore final : public Resource, public std::enable_shared_from_this<ScopeCore> {
 public:
  enum class Kind : std::uint8_t { handle, deleter, scope };
  struct Entry {
    std::shared_ptr<Resource> resource;
    std::shared_ptr<void> handle;  // if it was adopted
    Kind kind = Kind::handle;
  };

  bool is_inherited() const { return generation_.is_inherited(); }

  void take(Entry entry) {
    if (!entry.resource) return;
    std::optional<Entry> earlier;
    std::unique_lock lock = lock_process();
    earlier = extract(*entry.resource);
    if (!closed_) return insert(std::move(entry));
    lock.unlock();
    entry.resource->release({});
  }

  void pass_on(Resource& resource) {
    std::optional<Entry> entry;
    const auto lock = lock_process();
    if (resource.scope_.load() != this) return;
    entry = extract(resource);
    if (ScopeCore* enclosing = scope_.load()) enclosing->insert(std::move(*entry));
  }

  void release(const ReleaseToken& hold) override {
    if (is_inherited()) return;
    const std::shared_ptr<Closing> closing = begin_closing(hold);
    if (!closing) return;
    // A resource with a callback still running keeps a share. A deleter may free what that callback uses, so it waits.
    const ReleaseToken share(closing.get(), [closing](const void*) {});
    std::exception_ptr first_failure;
    while (std::optional<Entry> entry = take_last()) {
      try {
        const bool must_wait = entry->kind == Kind::deleter && (share.use_count() > 1 || !closing->deferred.empty());
        must_wait ? closing->deferred.push_back(std::move(entry->resource)) : entry->resource->release(share);
      } catch (...) {
        if (!first_failure) first_failure = std::current_exception();
      }
    }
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
  // A close that is under way. It ends when its last share goes.
  struct Closing {
    explicit Closing(std::shared_ptr<ScopeCore> of) : scope(std::move(of)) {}
    ~Closing() {
      for (const auto& resource : deferred) release_and_log(*resource);
      scope->leave_scope();
    }

    const std::shared_ptr<ScopeCore> scope;
    const std::thread::id thread = std::this_thread::get_id();
    std::vector<std::shared_ptr<Resource>> deferred;
    std::vector<ReleaseToken> holds;  // of enclosing scopes, whose deleters come after these
  };

  // Null if another close is under way. That one is waited for, as far as it is safe to, and then given `hold`.
  std::shared_ptr<Closing> begin_closing(const ReleaseToken& hold) {
    const auto deadline = std::chrono::steady_clock::now() + PollerOptions().stuck_timeout;
    for (;; std::this_thread::sleep_for(std::chrono::microseconds(100))) {
      std::shared_ptr<Closing> closing;
      const auto lock = lock_process();
      closing = closing_.lock();
      const bool is_ours = !closing;
      if (is_ours) closing_ = closing = std::make_shared<Closing>(shared_from_this());
      const bool may_wait = PollerCore::current == nullptr && closing->thread != std::this_thread::get_id();
      if (may_wait && std::chrono::steady_clock::now() < deadline) continue;
      closing->holds.push_back(hold);
      return is_ours ? closing : nullptr;
    }
  }

  void insert(Entry entry) {
    Resource& resource = *entry.resource;
    resource.place_ = ++entries_made_ | std::uint64_t{entry.kind == Kind::scope} << 63;
    entries_.emplace(resource.place_, std::move(entry));
    resource.scope_.store(this);
  }

  std::optional<Entry> take_last() {
    const auto lock = lock_process();
    closed_ = entries_.empty();
    return closed_ ? std::nullopt : extract(*entries_.rbegin()->second.resource);
  }

  const ForkGeneration generation_;
  std::weak_ptr<Closing> closing_;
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

}  // namespace detail

using detail::current_scope;
using Kind = detail::ScopeCore::Kind;

ResourceScope::ResourceScope() : core_(std::make_shared<detail::ScopeCore>()) {
  if (current_scope != nullptr) current_scope->take({core_, nullptr, Kind::scope});
}

ResourceScope::ResourceScope(ResourceScope* enclosing) : core_(std::make_shared<detail::ScopeCore>()) {
  if (enclosing != nullptr) enclosing->core_->take({core_, nullptr, Kind::scope});
}

ResourceScope::~ResourceScope() {
  // An inherited scope releases nothing, and its entries still point to it.
  core_->is_inherited() ? detail::leak(core_) : detail::release_and_log(*core_);
}

void ResourceScope::close() { core_->release({}); }

void ResourceScope::take(const std::shared_ptr<detail::Resource>& resource, std::shared_ptr<void> handle) {
  const Kind kind = resource && resource->is_deleter() ? Kind::deleter : Kind::handle;
  core_->take({resource, std::move(handle), kind});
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
