#include "cqpoll/scope.h"

#include <chrono>
#include <cstdlib>
#include <exception>
#include <map>
#include <optional>
#include <thread>
#include <utility>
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
    log_warning("a resource could not be released: " + in_quotes(error.what()));
  } catch (...) {
    log_warning("a resource could not be released");
  }
}

// The state behind a ResourceScope. The process lock guards which resource is in which scope. No resource may be
// released or destroyed under that lock, so a variable that receives an entry is declared before the lock.
class ScopeCore final : public Resource, public std::enable_shared_from_this<ScopeCore> {
 public:
  enum class Kind : std::uint8_t { handle, deleter, scope };
  struct Entry {
    std::shared_ptr<Resource> resource;
    std::shared_ptr<void> handle;  // set if the scope has adopted the handle
    Kind kind = Kind::handle;
  };

  bool is_inherited() const { return generation_.is_inherited(); }

  // Moves the resource from any other scope to this scope, or releases it if this scope has closed.
  void take(Entry entry) {
    if (!entry.resource) return;
    std::optional<Entry> previous_entry;
    std::unique_lock lock = lock_process();
    previous_entry = extract(*entry.resource);
    if (!closed_) {
      insert(std::move(entry));
      return;
    }
    lock.unlock();
    entry.resource->release({});
  }

  // If the resource is in this scope, moves it to the enclosing scope, or to no scope.
  void pass_on(Resource& resource) {
    std::optional<Entry> entry;
    const auto lock = lock_process();
    if (resource.scope_.load() != this) return;
    entry = extract(resource);
    if (ScopeCore* enclosing = scope_.load()) enclosing->insert(std::move(*entry));
  }

  void release(const ReleaseToken& token) override {
    if (is_inherited()) return;
    const std::shared_ptr<Closing> closing = begin_closing(token);
    if (!closing) return;
    // A resource whose callback is still running keeps a copy of this token, and so keeps the close unfinished. The
    // token has a reference count of its own, because threads in begin_closing() hold `closing` too.
    const ReleaseToken callback_token = std::make_shared<std::shared_ptr<Closing>>(closing);
    std::exception_ptr first_failure;
    for (;;) {
      std::optional<Entry> entry = take_last();
      if (!entry) break;
      try {
        // A deleter may free what a running callback uses, so it is deferred. Later deleters keep their order behind
        // it.
        if (entry->kind == Kind::deleter && (callback_token.use_count() > 1 || !closing->deferred.empty())) {
          closing->deferred.push_back(std::move(entry->resource));
        } else {
          entry->resource->release(callback_token);
        }
      } catch (...) {
        if (!first_failure) first_failure = std::current_exception();
      }
    }
    if (first_failure) std::rethrow_exception(first_failure);
  }

  // Takes the resource out of its scope, if it has one. The caller must hold the process lock.
  static std::optional<Entry> extract(Resource& resource) {
    ScopeCore* scope = resource.scope_.exchange(nullptr);
    if (scope == nullptr) return std::nullopt;
    return std::move(scope->entries_.extract(resource.entry_key_).mapped());
  }
  static bool is_in_a_scope(const Resource& resource) { return resource.scope_.load() != nullptr; }

 private:
  // A close that is under way. The destructor finishes the close, when the last reference is dropped.
  struct Closing {
    explicit Closing(std::shared_ptr<ScopeCore> closed) : scope(std::move(closed)) {}
    ~Closing() {
      for (const auto& resource : deferred) release_and_log(*resource);
      scope->leave_scope();
    }

    const std::shared_ptr<ScopeCore> scope;
    const std::thread::id thread = std::this_thread::get_id();
    std::vector<std::shared_ptr<Resource>> deferred;
    // The tokens of enclosing scopes, whose deleters must run after the deferred deleters of this scope.
    std::vector<ReleaseToken> enclosing_tokens;
  };

  // Starts a close, which keeps `token` until it has finished. If another close is under way, waits for that close
  // where waiting is safe. If that close is still unfinished, gives `token` to it and returns null.
  std::shared_ptr<Closing> begin_closing(const ReleaseToken& token) {
    const auto deadline = std::chrono::steady_clock::now() + PollerOptions().stuck_timeout;
    for (;;) {
      {
        std::shared_ptr<Closing> closing;
        const auto lock = lock_process();
        closing = closing_.lock();
        if (!closing) {
          closing = std::make_shared<Closing>(shared_from_this());
          closing_ = closing;
          closing->enclosing_tokens.push_back(token);
          return closing;
        }
        const bool may_wait = PollerCore::current == nullptr && closing->thread != std::this_thread::get_id();
        if (!may_wait || std::chrono::steady_clock::now() >= deadline) {
          closing->enclosing_tokens.push_back(token);
          return nullptr;
        }
      }
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  void insert(Entry entry) {
    Resource& resource = *entry.resource;
    constexpr std::uint64_t kNestedScopeBit = std::uint64_t{1} << 63;
    ++entries_made_;
    resource.entry_key_ = entries_made_ | (entry.kind == Kind::scope ? kNestedScopeBit : 0);
    entries_.emplace(resource.entry_key_, std::move(entry));
    resource.scope_.store(this);
  }

  std::optional<Entry> take_last() {
    const auto lock = lock_process();
    closed_ = entries_.empty();
    return closed_ ? std::nullopt : extract(*entries_.rbegin()->second.resource);
  }

  const ForkGeneration generation_;
  std::weak_ptr<Closing> closing_;
  std::map<std::uint64_t, Entry> entries_;  // oldest first, with nested scopes after all other entries
  std::uint64_t entries_made_ = 0;
  bool closed_ = false;
};

void Resource::leave_scope() noexcept {
  if (!ScopeCore::is_in_a_scope(*this)) return;
  std::optional<ScopeCore::Entry> entry;
  const auto lock = lock_process();
  entry = ScopeCore::extract(*this);
}

void join_current_scope(const std::shared_ptr<Resource>& resource) {
  if (current_scope != nullptr) current_scope->take({resource, nullptr});
}

OutsideAnyScope::OutsideAnyScope() noexcept : previous_(std::exchange(current_scope, nullptr)) {}
OutsideAnyScope::~OutsideAnyScope() { current_scope = previous_; }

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
  // A scope that was inherited through a fork releases nothing. Its entries still point to it, so it is leaked.
  if (core_->is_inherited()) {
    detail::leak(core_);
  } else {
    detail::release_and_log(*core_);
  }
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
    : scope_(std::move(scope)), previous_(std::exchange(current_scope, scope_.get())) {}

ResourceScope::Current::~Current() {
  const bool is_innermost = current_scope == scope_.get();
  current_scope = previous_;
  if (is_innermost) return;
  detail::log_warning("a fiber was suspended inside ResourceScope::run(); use adopt() across a suspension");
  std::abort();
}

}  // namespace cqpoll
