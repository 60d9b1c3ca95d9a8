#pragma once

#include <cerrno>
#include <functional>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>

#include "cqpoll/error.h"

namespace cqpoll {

namespace detail {

class Deletion;
class Resource;
class ScopeCore;

// Connection, Listener, Registration, Memory, Exposure and Owned.
template <class T>
concept Handle = requires(const T& handle) {
  resource_of(handle);
};
template <class T>
concept HandleLike = Handle<T> || requires(const T& pointer) {
  static_cast<bool>(pointer);
  resource_of(*pointer);
};

// What Owned<T> is, apart from its type.
class OwnedBase {
 public:
  // Calls the deleter now, unless that has happened. Throws what it throws, or Error if it returns a failure.
  void release() const;
  explicit operator bool() const noexcept;

 protected:
  OwnedBase() noexcept = default;
  explicit OwnedBase(std::function<std::error_code()> deleter);

 private:
  friend std::shared_ptr<Resource> resource_of(const OwnedBase& handle);
  std::shared_ptr<Deletion> deletion_;
};

}  // namespace detail

// A handle of your own, such as an ibv_cq* or a descriptor, that a scope has adopted. Copies share it.
template <class T>
class Owned : public detail::OwnedBase {
 public:
  Owned() = default;

  // Throws Error, with Errc::closed, once it has been released.
  const T& get() const {
    if (!*this) throw Error(Errc::closed, "the handle has been released; let it out of its scope to keep it");
    return value_;
  }

 private:
  friend class ResourceScope;
  Owned(T value, std::function<std::error_code()> deleter) : OwnedBase(std::move(deleter)), value_(std::move(value)) {}

  T value_{};
};

// Releases what it holds when it closes: nested scopes first, and then the rest, newest first. A handle that is kept
// past its scope is closed, and safe to use. Every call is safe on any thread.
class ResourceScope {
 public:
  // Nested in this thread's current scope, if there is one.
  ResourceScope();
  explicit ResourceScope(ResourceScope* enclosing);
  ResourceScope(const ResourceScope&) = delete;
  ResourceScope& operator=(const ResourceScope&) = delete;
  // Closes it, and logs a failure.
  ~ResourceScope();

  // Releases everything, even if something fails, and then throws the first failure. What comes later is released at
  // once. Where it cannot wait for a running callback, as inside another, the deleters that are left run once that has
  // returned.
  void close();

  // Calls `function`, with this scope if it takes one. Meanwhile the handles and scopes that this thread opens join the
  // scope. What it returns is let out. It must not suspend a fiber.
  template <class Function>
  auto run(Function&& function) {
    const Current current(core_);
    if constexpr (std::is_void_v<decltype(call(function))>) {
      call(function);
    } else {
      auto result = call(function);
      let_out(result);
      return result;
    }
  }

  // Keeps the handle, so that the caller need not. It leaves any scope that it was in.
  template <detail::Handle Handle>
  std::shared_ptr<Handle> adopt(Handle handle) {
    auto kept = std::make_shared<Handle>(std::move(handle));
    take(resource_of(*kept), kept);
    return kept;
  }

  // `deleter(value)` is called at most once; it fails by throwing, or by returning an error_code or an int other than
  // 0. It is not called in a forked child, nor after the exit handler, as it may call a provider.
  template <class T, class Deleter>
  Owned<T> adopt(T value, Deleter deleter) {
    Owned<T> owned(value, [value, deleter = std::move(deleter)]() mutable -> std::error_code {
      using Result = std::invoke_result_t<Deleter&, T&>;
      if constexpr (std::is_same_v<Result, int>) {
        const int error = deleter(value);
        return {error < 0 ? errno : error, std::generic_category()};
      } else if constexpr (std::is_same_v<Result, std::error_code>) {
        return deleter(value);
      } else {
        deleter(value);
        return {};
      }
    });
    take(resource_of(owned), nullptr);
    return owned;
  }

  // Moves what this scope holds of `value` to the enclosing scope or, without one, leaves it to its handles. `value` is
  // a handle, a pointer to or optional of one, or a tuple or range of those.
  template <class T>
  void let_out(const T& value) {
    if constexpr (detail::Handle<T>) {
      pass_on(resource_of(value));
    } else if constexpr (detail::HandleLike<T>) {
      if (value) let_out(*value);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      std::apply([this](const auto&... each) { (this->let_out(each), ...); }, value);
    } else if constexpr (requires { requires detail::HandleLike<std::decay_t<decltype(*value.begin())>>; }) {
      for (const auto& each : value) let_out(each);
    }
  }

 private:
  class Current {
   public:
    explicit Current(std::shared_ptr<detail::ScopeCore> scope) noexcept;
    Current(const Current&) = delete;
    ~Current();

   private:
    std::shared_ptr<detail::ScopeCore> scope_;
    detail::ScopeCore* before_;
  };

  template <class Function>
  auto call(Function& function) {
    if constexpr (std::is_invocable_v<Function&, ResourceScope&>) {
      return function(*this);
    } else {
      return function();
    }
  }

  void take(const std::shared_ptr<detail::Resource>& resource, std::shared_ptr<void> handle);
  void pass_on(const std::shared_ptr<detail::Resource>& resource);

  std::shared_ptr<detail::ScopeCore> core_;
};

// Runs `function` in a new scope, and closes that: also on an exception, which then is the one that is passed on.
template <class Function>
auto with_scope(Function&& function) {
  ResourceScope scope;
  if constexpr (std::is_void_v<decltype(scope.run(function))>) {
    scope.run(function);
    scope.close();
  } else {
    auto result = scope.run(function);
    scope.close();
    return result;
  }
}

}  // namespace cqpoll
