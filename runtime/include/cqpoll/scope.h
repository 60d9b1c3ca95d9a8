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

// The types that a scope can hold: Connection, Listener, Registration, Memory, Exposure and Owned.
template <class T>
concept Handle = requires(const T& handle) {
  resource_of(handle);
};
template <class T>
concept HandleLike = Handle<T> || requires(const T& pointer) {
  static_cast<bool>(pointer);
  resource_of(*pointer);
};

// The part of Owned<T> that does not depend on T.
class OwnedBase {
 public:
  // Calls the deleter now, unless it has been called already. Throws what the deleter throws, or Error if the deleter
  // returns a failure.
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

// A handle of your own, such as an ibv_cq* or a descriptor, that a scope has adopted. Copies refer to the same handle.
template <class T>
class Owned : public detail::OwnedBase {
 public:
  Owned() = default;

  // Throws Error, with Errc::closed, once the handle has been released.
  const T& get() const {
    if (!*this) throw Error(Errc::closed, "the handle has been released; let it out of its scope to keep it");
    return value_;
  }

 private:
  friend class ResourceScope;
  Owned(T value, std::function<std::error_code()> deleter) : OwnedBase(std::move(deleter)), value_(std::move(value)) {}

  T value_{};
};

// Releases its resources when it closes: nested scopes first, and then the rest, newest first. A handle that is kept
// after its scope has closed is closed too, but is still safe to use. Every call is safe on any thread.
class ResourceScope {
 public:
  // The new scope is nested in this thread's current scope, if there is one.
  ResourceScope();
  explicit ResourceScope(ResourceScope* enclosing);
  ResourceScope(const ResourceScope&) = delete;
  ResourceScope& operator=(const ResourceScope&) = delete;
  // Closes the scope, and logs a failure in place of throwing it.
  ~ResourceScope();

  // Releases every resource, even if a release fails, and then throws the first failure. A resource that joins the
  // scope later is released at once. If close() cannot wait for a running callback, as when it is called from another
  // callback, the remaining deleters run once the running callback has returned.
  void close();

  // Calls `function`, and passes it this scope if it takes an argument. The handles and scopes that this thread opens
  // during the call join this scope. The function's result is passed to let_out(). The function must not suspend a
  // fiber.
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

  // The scope keeps the handle alive, so that the caller need not. The handle leaves any scope that it was in.
  template <detail::Handle Handle>
  std::shared_ptr<Handle> adopt(Handle handle) {
    auto kept = std::make_shared<Handle>(std::move(handle));
    take(resource_of(*kept), kept);
    return kept;
  }

  // Adopts a handle of your own. `deleter(value)` is called at most once. It reports a failure by throwing, or by
  // returning an error_code or an int other than 0. It is not called in a forked child or after the exit handler,
  // because it may call a provider.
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

  // Moves the resources of `value` from this scope to the enclosing scope. Without an enclosing scope, they live as
  // long as their handles do. `value` is a handle, a pointer to a handle, an optional handle, or a tuple or range of
  // any of these.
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
  // Makes a scope this thread's current scope, for as long as the object exists.
  class Current {
   public:
    explicit Current(std::shared_ptr<detail::ScopeCore> scope) noexcept;
    Current(const Current&) = delete;
    ~Current();

   private:
    std::shared_ptr<detail::ScopeCore> scope_;
    detail::ScopeCore* previous_;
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

// Runs `function` in a new scope, and then closes the scope. If the function throws, the scope is closed too, and the
// function's exception is passed on in preference to a failure of the close.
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
